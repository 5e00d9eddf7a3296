"""Gives a `TableOptimizer`'s tables a cache, in one process or on every rank of a group."""

import gc
import secrets
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, get_args

import torch.distributed as dist
import xxhash

from shardwell.cache.replicas import FollowerCache, StepCount, WriterCache
from shardwell.cache.row_cache import RowCache, checked_size
from shardwell.cache.stats import CacheStats
from shardwell.protocol import full_rows
from shardwell.protocol.errors import GroupError, InvalidInputError
from shardwell.sync import SyncSparseTable
from shardwell.torch.distributed.averaging import Averaging
from shardwell.torch.distributed.ranks import Ranks
from shardwell.torch.modules.base import TableModule
from shardwell.torch.rows.cached import CachedStore
from shardwell.torch.rows.request_queue import RequestQueue

_owners = weakref.WeakKeyDictionary[CachedStore, weakref.ref[object]]()


def attach_cache(
    owner: object, modules: Sequence[TableModule], size: int | str | None, averaging: Averaging
) -> CachedStore | None:
    """Cache those of the modules' tables that can be, in `size`. None means no cache.

    Either way, an earlier optimizer's cache of any of these tables is written back and closed. So
    is one whose `owner` has been freed, or a search over many models would keep all their caches.
    """
    size_bytes = None if size is None or not modules else _checked_size(size, modules)
    for queue in dict.fromkeys(module.table_weight.queue for module in modules):
        _close_caches(queue, {m.table.name for m in modules if m.table_weight.queue is queue})
    if size_bytes is None:
        return None
    queue, thread = modules[0].table_weight.queue, modules[0].table.thread
    specs = {module.table.name: module.table.spec for module in modules}
    if not (names := sorted(name for name, spec in specs.items() if full_rows.is_supported(spec))):
        return None
    queue.settle()
    queue.forget_rows()
    ranks = averaging.ranks
    job = f"{int(ranks.gather([secrets.randbits(52)])[0, 0]):x}" if ranks else ""

    def open_cache(stats: CacheStats) -> RowCache:
        arguments = thread, queue.planner, names, size_bytes, stats
        if ranks is None:
            return RowCache(*arguments)
        # After a load, the ranks agree on a new name for the job without having to meet.
        generations = xxhash.xxh3_64_hexdigest(
            queue.planner.connection.plan(tuple(names)).addresses
        )
        group = _ProcessGroup(averaging, ranks, f"{job}-{generations}")
        return (FollowerCache if ranks.rank else WriterCache)(*arguments, group)

    store = CachedStore(queue, thread, names, open_cache, is_writer=not (ranks and ranks.rank))
    queue.store, _owners[store] = store, weakref.ref(owner)
    return store


def _checked_size(size: int | str, modules: Sequence[TableModule]) -> int:
    """Return the size in bytes, or raise if these modules can have no cache."""
    if not all(isinstance(module.table, SyncSparseTable) for module in modules):
        raise InvalidInputError(
            "a cache makes this job the only writer, so it takes no communicator"
        )
    if len(queues := {module.table_weight.queue for module in modules}) > 1:
        raise InvalidInputError("a cache takes the tables of one client")
    return checked_size(size, queues.pop().planner)


def _close_caches(queue: RequestQueue, tables: set[str]) -> None:
    """Close the caches of these tables, and those with no owner. Each is in front of the last."""
    if isinstance(queue.store, CachedStore):
        gc.collect()  # an optimizer is part of a reference cycle
    outer, store = None, queue.store
    while isinstance(store, CachedStore):
        if tables.isdisjoint(store.names) and _owners[store]() is not None:
            outer = store
        else:
            if outer is None:
                queue.store = store.inner
            else:
                outer.inner = store.inner
            queue.forget_rows()
            store.close()
        store = store.inner


class _ProcessGroup:
    """The `CacheGroup` of PyTorch's ranks. Its counts are in their key-value store."""

    def __init__(self, averaging: Averaging, ranks: Ranks, job: str) -> None:
        self._averaging = averaging
        self.job = job
        self._ranks = ranks
        # The clone has its own connection, so that no wait of PyTorch's holds up the event loop.
        group: Any = ranks.group or dist.group.WORLD
        self._store = group.get_group_store().clone()
        self._keys = {count: f"shardwell/{job}/{count}" for count in get_args(StepCount)}
        for key in self._keys.values():
            self._store.add(key, 0)  # creates it, so that `get` never waits

    def meet(self) -> None:
        if self._averaging.is_joined:
            raise InvalidInputError(
                "with a cache, every rank must take every step, so Join cannot be used. Give the "
                "ranks as many batches each"
            )
        if (ranks := self._averaging.ranks) is None or ranks.size != self._ranks.size:
            raise InvalidInputError(
                "a cache's ranks must be those of DDP: build the TableOptimizer from the wrapper"
            )
        self._ranks.gather([0])

    def get(self, count: StepCount) -> int:
        with _as_group_error():
            return int(self._store.get(self._keys[count]))

    def set(self, count: StepCount, steps: int) -> None:
        with _as_group_error():
            self._store.set(self._keys[count], str(steps))


@contextmanager
def _as_group_error() -> Iterator[None]:
    try:
        yield
    except dist.DistError as error:
        raise GroupError(f"the ranks' store is gone: {error}", "member_lost") from error
