"""The same client with blocking calls: each runs on an event loop in a thread of its own."""

import asyncio
import functools
import os
import threading
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, Unpack, cast, overload

import uvloop

from shardwell.client import Client
from shardwell.options import Options
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.specs import DenseSpec, SparseSpec
from shardwell.tables import DenseTable, SparseTable

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")


class _LoopThread:
    def __init__(self) -> None:
        self._runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)
        self._loop = self._runner.get_loop()
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._serve, name="shardwell", daemon=True)
        self._thread.start()
        self.is_running = True

    def run(self, coroutine: Coroutine[Any, Any, R]) -> R:
        if not self.is_running or os.getpid() != self._process:
            coroutine.close()
            raise InvalidInputError(
                "the client is closed, or belongs to the process that this one was forked from"
            )
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C

    def stop(self) -> None:
        self.is_running = False
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def _serve(self) -> None:
        with self._runner:
            self._loop.run_forever()


class _Blocking(Generic[T]):
    def __init__(self, wrapped: T, thread: _LoopThread) -> None:
        self._wrapped = wrapped
        self._thread = thread

    def __repr__(self) -> str:
        return repr(self._wrapped)


def _blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]],
) -> Callable[Concatenate[_Blocking[Any], P], R]:
    @functools.wraps(method)
    def call(self: _Blocking[Any], /, *args: P.args, **kwargs: P.kwargs) -> R:
        result = self._thread.run(method(self._wrapped, *args, **kwargs))
        handle = _HANDLES.get(type(result))
        return result if handle is None else cast(R, handle(result, self._thread))

    return call


def _opening(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, SparseTable | DenseTable]],
) -> Callable[Concatenate[_Blocking[Any], P], "SyncSparseTable | SyncDenseTable"]:
    return cast(Any, _blocking(method))  # type: ignore[no-any-return]


class SyncSparseTable(_Blocking[SparseTable]):
    pull = _blocking(SparseTable.pull)
    contains = _blocking(SparseTable.contains)
    push = _blocking(SparseTable.push)
    set = _blocking(SparseTable.set)
    stats = _blocking(SparseTable.stats)
    digest = _blocking(SparseTable.digest)
    configure = _blocking(SparseTable.configure)

    @property
    def name(self) -> str:
        return self._wrapped.name

    @property
    def spec(self) -> SparseSpec:
        return self._wrapped.spec


class SyncDenseTable(_Blocking[DenseTable]):
    pull = _blocking(DenseTable.pull)
    push = _blocking(DenseTable.push)
    set = _blocking(DenseTable.set)
    stats = _blocking(DenseTable.stats)
    digest = _blocking(DenseTable.digest)
    configure = _blocking(DenseTable.configure)

    @property
    def name(self) -> str:
        return self._wrapped.name

    @property
    def spec(self) -> DenseSpec:
        return self._wrapped.spec


_HANDLES: dict[type, type[_Blocking[Any]]] = {
    SparseTable: SyncSparseTable,
    DenseTable: SyncDenseTable,
}


class SyncClient(_Blocking[Client]):
    table = _opening(Client.table)
    tables = _blocking(Client.tables)
    shards = _blocking(Client.shards)
    drop_table = _blocking(Client.drop_table)
    save = _blocking(Client.save)
    load = _blocking(Client.load)
    load_table = _opening(Client.load_table)
    checkpoints = _blocking(Client.checkpoints)
    delete_checkpoint = _blocking(Client.delete_checkpoint)

    @overload
    def create_table(self, spec: SparseSpec) -> SyncSparseTable: ...
    @overload
    def create_table(self, spec: DenseSpec) -> SyncDenseTable: ...
    def create_table(self, spec: Any) -> SyncSparseTable | SyncDenseTable:
        """Create a table, or open the one that has an equal spec: every trainer may call this."""
        return _opening(Client.create_table)(self, spec)

    @property
    def num_shards(self) -> int:
        return self._wrapped.num_shards

    def close(self) -> None:
        if self._thread.is_running:
            self._thread.run(self._wrapped.close())
            self._thread.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def connect_sync(target: str | Sequence[str], **options: Unpack[Options]) -> SyncClient:
    """As `connect`, but connected at once and blocking. It also works inside a running loop."""
    client, thread = Client(target, **options), _LoopThread()
    try:
        thread.run(client.__aenter__())
    except BaseException:
        thread.stop()
        raise
    return SyncClient(client, thread)
