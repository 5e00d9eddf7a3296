"""The storage engine that keeps cold rows on disk, in an LSM tree under a cache of hot rows.

A request prefetches its rows before it takes its locks. Afterwards it waits, if it must, until
eviction has brought the cache back within its size.
"""

import time
import traceback
from collections.abc import Iterable
from functools import partial
from typing import Any

from shardwell.protocol import requests, shard_requests
from shardwell.protocol.bundles import Bundle, Floats, PushBundle, SetBundle
from shardwell.protocol.errors import DiskFullError, MemoryLimitError
from shardwell.protocol.replies import DiskUse
from shardwell.protocol.requests import Record
from shardwell.runtime.threads import in_thread, run_by_size
from shardwell_server.shard.activity import ClientActivity
from shardwell_server.shard.catalog import TableCatalog
from shardwell_server.shard.engine import AfterRead, FindTables, StorageEngine
from shardwell_server.shard.locks import TableLocks
from shardwell_server.shard.maintenance import LsmMaintenance
from shardwell_server.shard.memory import CACHE, REPLAY, MemoryBudget, Reservation, trim_heap
from shardwell_server.shard.records import PushSequence, adds_rows
from shardwell_server.shard.row_loader import RowLoader
from shardwell_server.shard.throttle import WriteThrottle
from shardwell_server.storage.lsm.cache import CacheMiss, NotInMemoryError
from shardwell_server.storage.lsm.folder import RunFile
from shardwell_server.storage.spilled_set import SpilledTableSet
from shardwell_server.storage.table import Table
from shardwell_server.storage.table_set import TableSet

_PULL_ATTEMPTS = 3  # the last reads the disk under its lock, so it cannot miss
_WRITE_ATTEMPTS = 4
_GROWTH_MAX = 8  # the assumed cache growth per byte of request, including optimizer state
# Of the memory for rows: what a served version's old values may take, since they cannot be evicted.
_SNAPSHOT_SHARE_MAX = 1 / 8


class SpillingEngine(StorageEngine):
    """A storage engine for --spill. See `StorageEngine` for the contracts of its methods."""

    write_timeout_s = 10.0  # a write may first have to read all of its rows

    def __init__(
        self,
        locks: TableLocks,
        memory: MemoryBudget,
        activity: ClientActivity,
        catalog: TableCatalog,
        throttle: WriteThrottle,
        maintenance: LsmMaintenance,
        quantizes: bool,
    ) -> None:
        super().__init__(locks, memory, activity, maintenance.folder, quantizes)
        self.maintenance = maintenance
        self._catalog = catalog
        self._throttle = throttle
        self._loader = RowLoader(maintenance.folder, memory, catalog, self._count_growth)
        self._keys_missed = 0
        # An estimate of how much the caches have grown since they were measured, and its limit.
        self._unmeasured_bytes = self._unmeasured_max = 0

    async def start(self) -> None:
        await self.maintenance.start()

    async def run(self) -> None:
        await self.maintenance.run()

    async def pull(
        self,
        bundle: Bundle,
        into: Floats | None,
        find_tables: FindTables,
        after_read: AfterRead | None,
        *,
        wait_forever: bool,
    ) -> Floats:
        """Read from memory. On a miss, release the lock, prefetch the cold rows and try again."""
        asked_at, has_prefetched = time.perf_counter(), False
        for attempt in range(1, _PULL_ATTEMPTS + 1):
            async with self._locks.read_lock(bundle.plan.names, wait_forever=wait_forever):
                tables, started_at = find_tables(bundle.plan), time.perf_counter()
                try:
                    rows = await _read(tables, bundle, into, attempt)
                except NotInMemoryError as error:
                    misses = error.misses
                    traceback.clear_frames(error.__traceback__)  # they hold the reply buffer
                else:
                    self._count_pull(tables, bundle, asked_at, started_at)
                    if after_read is not None:
                        after_read(rows)
                    break
            if attempt == 1:
                self._keys_missed += sum(miss.keys.size for miss in misses)
                self.maintenance.compactor.note_missed_pull()
            if not self.maintenance.evictor.is_stuck:
                await self._prefetch(tables, misses, find_tables)
                has_prefetched = True
            misses.clear()  # so that files which are compacted meanwhile can be deleted
            if self._throttle.is_blocked and not wait_forever:
                await self._throttle.wait_until_admitted(writes=False)
        if has_prefetched:
            await self._fit_caches(bundle)
        return rows

    async def before_write(self, record: Record[Any], *, is_from_client: bool) -> None:
        """Check capacity, and prefetch the rows of a client's write or of a merging load.

        No other record waits for a prefetch here, so the others keep their order.
        """
        # Small writes skip the capacity check until `_fit_caches` next measures the caches.
        skips_check = isinstance(record, PushBundle | SetBundle) and self._unmeasured_bytes
        if not skips_check and adds_rows(record) and (refusal := self.maintenance.write_refusal()):
            raise refusal
        if self.maintenance.folder.has_files:
            if is_from_client:
                await self._prefetch_for_client(record)
            elif isinstance(record, shard_requests.MergeRange):
                await self._prefetch_for_merge(record)
        self._require_unfenced(record, is_from_client)

    def new_reservation(self, *, is_replay: bool = False) -> Reservation:
        return Reservation(self._memory, REPLAY if is_replay else CACHE)

    def can_evict_for(self, refusal: MemoryLimitError, attempt: int) -> bool:
        if isinstance(refusal, DiskFullError) or attempt == _WRITE_ATTEMPTS:
            return False
        evictable_bytes = self.maintenance.cache_budget.used_bytes
        return attempt == 1 or self._memory.shortfall_bytes <= evictable_bytes

    async def evict_for(self, record: Record[Any], attempt: int, *, is_from_client: bool) -> None:
        """Evict twice the shortfall, and at least a share of the cache that grows per attempt."""
        cached_bytes = self.maintenance.cache_budget.used_bytes
        eviction_bytes = max(2 * self._memory.shortfall_bytes, cached_bytes * attempt // 4)
        await self.maintenance.evictor.evict_to(max(0, cached_bytes - eviction_bytes))
        await in_thread(trim_heap)
        self._require_unfenced(record, is_from_client)

    async def after_write(self, record: Record[Any]) -> None:
        if isinstance(record, PushBundle | SetBundle):
            await self._fit_caches(record.bundle)
        elif not isinstance(record, shard_requests.NoOpRecord):
            await self._fit_caches(None)

    def run_files(self) -> frozenset[RunFile]:
        return self.maintenance.disk_budget.live_files()

    async def rewrite_runs(self) -> None:
        await (
            self.maintenance.evictor.wait_for_flush()
        )  # it may have copied a row before its delete
        await self.maintenance.compactor.rewrite_all()

    def wants_snapshot(self, log_bytes: int) -> bool:
        return self.maintenance.wants_snapshot(log_bytes)

    def reserved_disk_bytes(self, tables: Iterable[Table]) -> int:
        budget = self.maintenance.cache_budget
        snapshot_bytes = budget.used_bytes + budget.dense_bytes
        return snapshot_bytes + self.maintenance.disk_budget.working_bytes()

    @property
    def snapshot_bytes_max(self) -> float:
        return _SNAPSHOT_SHARE_MAX * self._memory.rows_bytes

    def describe_disk(self) -> DiskUse:
        return self.maintenance.describe(self._keys_missed)

    def _backing(self) -> RowLoader:
        return self._loader

    def _require_unfenced(self, record: Record[Any], is_from_client: bool) -> None:
        """Refuse a client's write if a resize has fenced the shard while it waited for the disk."""
        if is_from_client and isinstance(record, requests.DataWrite):
            self._throttle.require_unblocked()

    def _count_growth(self, size_bytes: int) -> None:
        self._unmeasured_bytes += size_bytes

    async def _fit_caches(self, bundle: Bundle | None) -> None:
        """Evict down to the limit. Small requests share one check, since measuring is slow."""
        if bundle is not None:
            self._unmeasured_bytes += _GROWTH_MAX * bundle.nbytes
            if self._unmeasured_bytes < self._unmeasured_max:
                return
        await self.maintenance.enforce_limits()
        self._unmeasured_bytes = 0
        cache_budget = self.maintenance.cache_budget
        self._unmeasured_max = min(cache_budget.step_bytes, cache_budget.limit_bytes // 32)

    async def _prefetch_for_client(self, record: Record[Any]) -> None:
        if isinstance(record, PushBundle | SetBundle):
            await self._prefetch_bundle(record.bundle)
        elif isinstance(record, PushSequence):
            for bundle in record.bundles:
                await self._prefetch_bundle(bundle)
        elif isinstance(record, requests.Delete | requests.Restore):
            await self._catalog.find(record.table, record.generation).ensure_resident(record.keys)

    async def _prefetch_for_merge(self, record: shard_requests.MergeRange) -> None:
        """Prefetch the live rows that the staged table's rows are about to replace."""
        staged_table, live_table = (
            self._catalog.staged[record.table],
            self._catalog.find(record.table),
        )
        positions = range(record.start, record.stop)
        async with self._catalog.locked(staged_table):
            chunks = await in_thread(partial(staged_table.chunks_at, positions, state=False))
        while chunks:
            await live_table.ensure_resident(chunks.pop().keys)

    async def _prefetch_bundle(self, bundle: Bundle) -> None:
        async with self._locks.read_lock(bundle.plan.names, wait_forever=False):
            if not isinstance(tables := self._catalog.table_set_for(bundle.plan), SpilledTableSet):
                return
            misses = await tables.misses(bundle)
        if misses:
            await self._prefetch(tables, misses, self._catalog.table_set_for)

    async def _prefetch(
        self, tables: TableSet, misses: list[CacheMiss], find_tables: FindTables
    ) -> None:
        write_lock = partial(self._locks.write_lock, tables.plan.names)
        await self._loader.prefetch(misses, write_lock, lambda: find_tables(tables.plan) is tables)


async def _read(tables: TableSet, bundle: Bundle, into: Floats | None, attempt: int) -> Floats:
    """Make one attempt at a pull. Only the first counts as a use of the rows, for eviction."""
    work_bytes = tables.work_bytes(bundle)
    if not isinstance(tables, SpilledTableSet):
        return await run_by_size(work_bytes, tables.read, bundle, into)
    if attempt == _PULL_ATTEMPTS:
        return await in_thread(tables.read, bundle, into)
    return await run_by_size(work_bytes, tables.read_resident, bundle, into, attempt == 1)
