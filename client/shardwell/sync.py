"""The blocking client, which runs the async client on an event loop in a background thread.

Each class here wraps an async one, and has the same methods without `await`.
"""

import asyncio
import functools
import os
import threading
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future
from typing import (
    Any,
    Concatenate,
    Generic,
    NoReturn,
    ParamSpec,
    Self,
    TypeVar,
    Unpack,
    cast,
    overload,
)

import uvloop

from shardwell.client import Client
from shardwell.cluster.options import ConnectOptions
from shardwell.communicators.communicator import (
    Communicator,
    CommunicatorOptions,
)
from shardwell.communicators.delivery import Mode
from shardwell.communicators.handles import SharedDenseTable, SharedSparseTable
from shardwell.groups.stages import RemoteWorker
from shardwell.member import Member
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.specs import DenseSpec, SparseSpec
from shardwell.tables.handles import DenseTable, Page, S, ScanOptions, SparseTable

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")
H = TypeVar("H", SparseTable, DenseTable, SharedSparseTable, SharedDenseTable)
Shared = TypeVar("Shared", SharedSparseTable, SharedDenseTable)


class LoopThread:
    """A daemon thread with an event loop, on which other threads run coroutines."""

    def __init__(self) -> None:
        self._runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)
        self._loop = self._runner.get_loop()
        self._process = os.getpid()
        self.thread = threading.Thread(target=self._serve, name="shardwell", daemon=True)
        self.thread.start()
        self.is_running = True
        # `shardwell.torch` adds hooks here that flush its deferred push, so later calls see it.
        self.before_call: list[Callable[[], None]] = []
        self.before_stop: list[Callable[[], None]] = []

    @property
    def is_usable(self) -> bool:
        return self.is_running and os.getpid() == self._process

    def require_usable(self) -> None:
        if not self.is_usable:
            raise InvalidInputError(
                "the client is closed, or belongs to the process that this one was forked from"
            )

    def start(self, coroutine: Coroutine[Any, Any, R]) -> Future[R]:
        """Schedule a coroutine on the loop, without waiting for it."""
        if not self.is_usable:
            coroutine.close()
            self.require_usable()
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def run(self, coroutine: Coroutine[Any, Any, R]) -> R:
        """Run a coroutine on the loop, and block until it returns."""
        if threading.current_thread() is self.thread:  # blocking here would deadlock
            coroutine.close()
            raise InvalidInputError("a callback cannot use the client that calls it")
        try:
            for prepare in self.before_call if os.getpid() == self._process else ():
                prepare()
        except BaseException:
            coroutine.close()
            raise
        future = self.start(coroutine)
        try:
            return future.result()
        finally:
            future.cancel()  # has an effect only if Ctrl-C interrupted the wait

    def stop(self) -> None:
        self.is_running = False
        self._loop.call_soon_threadsafe(self._loop.stop)
        self.thread.join()

    def _serve(self) -> None:
        with self._runner:
            self._loop.run_forever()


class _Blocking(Generic[T]):
    """The base of the blocking wrappers: an async object, and the thread that runs its calls."""

    def __init__(self, wrapped: T, thread: LoopThread) -> None:
        self.wrapped = wrapped
        self.thread = thread

    def __repr__(self) -> str:
        return repr(self.wrapped)

    def __reduce__(self) -> NoReturn:
        raise InvalidInputError(
            "a handle cannot be pickled: connect anew, or use shardwell.torch.save"
        )

    def __deepcopy__(self, _: object) -> Self:
        return self  # a copy of a model refers to the same tables


def _blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]],
) -> Callable[Concatenate[_Blocking[Any], P], R]:
    """Turn an async method into a blocking one, which also wraps any table handle it returns."""

    @functools.wraps(method)
    def call(self: _Blocking[Any], /, *args: P.args, **kwargs: P.kwargs) -> R:
        result = self.thread.run(method(self.wrapped, *args, **kwargs))
        handle = _SYNC_HANDLES.get(type(result))
        return result if handle is None else cast(R, handle(result, self.thread))

    return call


def _blocking_table_opener(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, SparseTable | DenseTable]],
) -> Callable[Concatenate[_Blocking[Any], P], "SyncSparseTable | SyncDenseTable"]:
    """Do what `_blocking` does, with the return type of a method that opens a table."""
    return cast(Any, _blocking(method))  # type: ignore[no-any-return]


class _SyncHandle(_Blocking[H], Generic[H, S]):
    @property
    def name(self) -> str:
        return self.wrapped.name

    @property
    def spec(self) -> S:
        return self.wrapped.spec  # type: ignore[return-value]


class _SyncTable(_SyncHandle[H, S]):
    stats = _blocking(SparseTable.stats)
    digest = _blocking(SparseTable.digest)
    describe = _blocking(SparseTable.describe)
    configure = _blocking(SparseTable.configure)
    clear = _blocking(SparseTable.clear)


class SyncSparseTable(_SyncTable[SparseTable, SparseSpec]):
    pull = _blocking(SparseTable.pull)
    contains = _blocking(SparseTable.contains)
    warm = _blocking(SparseTable.warm)
    push = _blocking(SparseTable.push)
    set = _blocking(SparseTable.set)
    delete = _blocking(SparseTable.delete)
    shrink = _blocking(SparseTable.shrink)
    search = _blocking(SparseTable.search)
    sample = _blocking(SparseTable.sample)

    def scan(self, page_rows: int = 65_536, **options: Unpack[ScanOptions]) -> Iterator[Page]:
        """Iterate over the table's rows in pages, as `SparseTable.scan` does."""
        pages = self.wrapped.scan(page_rows, **options)

        async def next_page() -> Page | None:
            return await anext(pages, None)

        while (page := self.thread.run(next_page())) is not None:
            yield page


class SyncDenseTable(_SyncTable[DenseTable, DenseSpec]):
    pull = _blocking(DenseTable.pull)
    push = _blocking(DenseTable.push)
    set = _blocking(DenseTable.set)


class _BlockingContext(_Blocking[T]):
    def __enter__(self) -> Self:
        self.thread.run(cast(Any, self.wrapped).__aenter__())
        return self

    def __exit__(self, *failure: object) -> None:
        self.thread.run(cast(Any, self.wrapped).__aexit__(*failure))


class _SyncSharedTable(_SyncHandle[Shared, S], Generic[Shared, S, T]):
    @property
    def table(self) -> T:
        plain = self.wrapped.table
        return cast(T, _SYNC_HANDLES[type(plain)](plain, self.thread))


class SyncSharedSparseTable(_SyncSharedTable[SharedSparseTable, SparseSpec, SyncSparseTable]):
    pull = _blocking(SharedSparseTable.pull)
    warm = _blocking(SharedSparseTable.warm)
    push = _blocking(SharedSparseTable.push)


class SyncSharedDenseTable(_SyncSharedTable[SharedDenseTable, DenseSpec, SyncDenseTable]):
    pull = _blocking(SharedDenseTable.pull)
    push = _blocking(SharedDenseTable.push)


class SyncCommunicator(_BlockingContext[Communicator]):
    step = _blocking(Communicator.step)
    worker_done = _blocking(Communicator.worker_done)
    flush = _blocking(Communicator.flush)
    barrier = _blocking(Communicator.barrier)
    save = _blocking(Communicator.save)

    @overload
    def create_table(self, spec: SparseSpec) -> SyncSharedSparseTable: ...
    @overload
    def create_table(self, spec: DenseSpec) -> SyncSharedDenseTable: ...
    def create_table(self, spec: Any) -> Any:
        return _blocking(Communicator.create_table)(self, spec)


class SyncRemoteWorker(_Blocking[RemoteWorker]):
    call = _blocking(RemoteWorker.call)
    start_profiler = _blocking(RemoteWorker.start_profiler)
    stop_profiler = _blocking(RemoteWorker.stop_profiler)
    stop = _blocking(RemoteWorker.stop)


class SyncMember(_BlockingContext[Member]):
    """The blocking form of `Member`, for a client from `connect_sync`. Use it with `with`."""

    barrier = _blocking(Member.barrier)
    sum = _blocking(Member.sum)
    merge = _blocking(Member.merge)
    send = _blocking(Member.send)
    receive = _blocking(Member.receive)
    shuffle = _blocking(Member.shuffle)
    merge_lines = _blocking(Member.merge_lines)
    serve = _blocking(Member.serve)

    def __init__(
        self, client: "SyncClient", name: str, rank: int, size: int, **limits: float
    ) -> None:
        if not isinstance(client, SyncClient):
            raise InvalidInputError("SyncMember takes a client from connect_sync: else use Member")
        super().__init__(Member(client.wrapped, name, rank, size, **limits), client.thread)
        self.rank, self.size = rank, size

    def communicator(self, mode: Mode, **options: Unpack[CommunicatorOptions]) -> SyncCommunicator:
        return SyncCommunicator(self.wrapped.communicator(mode, **options), self.thread)

    def worker(self, rank: int) -> SyncRemoteWorker:
        return SyncRemoteWorker(self.wrapped.worker(rank), self.thread)


_SYNC_HANDLES: dict[type, type[_Blocking[Any]]] = {
    SparseTable: SyncSparseTable,
    DenseTable: SyncDenseTable,
    SharedSparseTable: SyncSharedSparseTable,
    SharedDenseTable: SyncSharedDenseTable,
}


class SyncClient(_Blocking[Client]):
    table = _blocking_table_opener(Client.table)
    pull = _blocking(Client.pull)
    push = _blocking(Client.push)
    tables = _blocking(Client.tables)
    shards = _blocking(Client.shards)
    start_profiler = _blocking(Client.start_profiler)
    stop_profiler = _blocking(Client.stop_profiler)
    stop_shards = _blocking(Client.stop_shards)
    drop_table = _blocking(Client.drop_table)
    accept_loss = _blocking(Client.accept_loss)
    save = _blocking(Client.save)
    load = _blocking(Client.load)
    load_table = _blocking_table_opener(Client.load_table)
    import_table = _blocking(Client.import_table)
    export_table = _blocking(Client.export_table)
    checkpoints = _blocking(Client.checkpoints)
    checkpoint = _blocking(Client.checkpoint)
    verify_checkpoint = _blocking(Client.verify_checkpoint)
    delete_checkpoint = _blocking(Client.delete_checkpoint)
    attachment = _blocking(Client.attachment)
    resize = _blocking(Client.resize)
    cancel_resize = _blocking(Client.cancel_resize)
    prune = _blocking(Client.prune)
    purge = _blocking(Client.purge)
    publish = _blocking(Client.publish)
    rollback = _blocking(Client.rollback)
    releases = _blocking(Client.releases)

    @overload
    def create_table(self, spec: SparseSpec) -> SyncSparseTable: ...
    @overload
    def create_table(self, spec: DenseSpec) -> SyncDenseTable: ...
    def create_table(self, spec: Any) -> SyncSparseTable | SyncDenseTable:
        """Create a table, or open the one that has an equal spec: every trainer may call this."""
        return _blocking_table_opener(Client.create_table)(self, spec)

    @property
    def num_shards(self) -> int:
        return self.wrapped.num_shards

    @property
    def namespace(self) -> str:
        return self.wrapped.namespace

    @property
    def version(self) -> str | None:
        return self.wrapped.version

    @property
    def traffic(self) -> tuple[int, int]:
        return self.wrapped.traffic

    def close(self) -> None:
        if self.thread.is_running:
            try:
                for finish in self.thread.before_stop:
                    finish()
            finally:
                self.thread.run(self.wrapped.close())
                self.thread.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def connect_sync(target: str | Sequence[str], **options: Unpack[ConnectOptions]) -> SyncClient:
    """Return a blocking client that is already open. It also works inside an event loop."""
    client, thread = Client(target, **options), LoopThread()
    try:
        thread.run(client.__aenter__())
    except BaseException:
        thread.stop()
        raise
    return SyncClient(client, thread)
