"""A shard's storage engine: the behavior that depends on whether its rows fit in memory.

`StorageEngine` keeps every row in memory, so most of its hooks do nothing. Its subclass
`spill.SpillingEngine` keeps cold rows on disk. The rest of the server uses both through the same
methods, which it calls on the event loop.
"""

import math
import time
from collections.abc import Callable, Iterable
from typing import Any

from shardwell.protocol.bundles import Bundle, Floats
from shardwell.protocol.errors import InvalidInputError, MemoryLimitError
from shardwell.protocol.layout import ShardPlace
from shardwell.protocol.plans import Plan
from shardwell.protocol.replies import DiskUse
from shardwell.protocol.requests import Record
from shardwell.protocol.shard_requests import AddPart
from shardwell.runtime.threads import in_thread, run_by_size
from shardwell_server.shard.activity import ClientActivity
from shardwell_server.shard.locks import TableLocks
from shardwell_server.shard.memory import REPLAY, MemoryBudget, Reservation
from shardwell_server.storage.factory import make_table
from shardwell_server.storage.lsm.folder import RunFile, RunFolder
from shardwell_server.storage.lsm.record import DiskRows
from shardwell_server.storage.spilled import DiskBacking
from shardwell_server.storage.table import ReserveMemory, Table
from shardwell_server.storage.table_set import TableSet

FindTables = Callable[[Plan], TableSet]
AfterRead = Callable[[Floats], None]


class StorageEngine:
    """An engine that keeps all rows in memory.

    It may still have a `folder`, to recover the rows that an earlier start with --spill left there.
    If it `quantizes`, sparse rows are kept as 8-bit codes, which only a read-only shard may do.
    """

    write_timeout_s = 2.0  # the longest that a healthy shard takes to apply a write

    def __init__(
        self,
        locks: TableLocks,
        memory: MemoryBudget,
        activity: ClientActivity,
        folder: RunFolder | None,
        quantizes: bool,
    ) -> None:
        self.folder = folder
        self._quantizes = quantizes
        self._locks = locks
        self._memory = memory
        self._activity = activity

    async def start(self) -> None:
        """Finish starting up, once the log has been replayed."""

    async def run(self) -> None:
        """Do the engine's background work, if it has any, until cancelled."""

    def make_table(
        self, definition: AddPart, place: ShardPlace, reserve_memory: ReserveMemory
    ) -> Table:
        """Build an empty table that is stored by this engine."""
        return make_table(
            definition.spec,
            definition.optimizer or definition.spec.optimizer,
            definition.generation,
            place,
            reserve_memory,
            salt=definition.salt,
            expected_rows=definition.expected_rows,
            backing=self._backing(),
            quantizes=self._quantizes,
        )

    def _backing(self) -> DiskBacking | None:
        return None

    # Pulls.

    async def pull(
        self,
        bundle: Bundle,
        into: Floats | None,
        find_tables: FindTables,
        after_read: AfterRead | None,
        *,
        wait_forever: bool,
    ) -> Floats:
        """Read a bundle's rows. Both callbacks run under the same read lock as the read."""
        asked_at = time.perf_counter()
        async with self._locks.read_lock(bundle.plan.names, wait_forever=wait_forever):
            tables, started_at = find_tables(bundle.plan), time.perf_counter()
            rows = await run_by_size(tables.work_bytes(bundle), tables.read, bundle, into)
            self._count_pull(tables, bundle, asked_at, started_at)
            if after_read is not None:
                after_read(rows)
            return rows

    def _count_pull(
        self, tables: TableSet, bundle: Bundle, asked_at: float, started_at: float
    ) -> None:
        tables.record_timing(
            bundle, "pull", time.perf_counter() - started_at, started_at - asked_at
        )
        self._activity.keys_pulled += bundle.keys.size

    # Writes. The commit pipeline calls these, with no lock held.

    async def before_write(self, record: Record[Any], *, is_from_client: bool) -> None:
        """Refuse a new record if there is no space for its rows, and prefetch those it needs."""

    def new_reservation(self, *, is_replay: bool = False) -> Reservation:
        """Return an empty reservation, with the memory limit that applies to this write."""
        return Reservation(self._memory, REPLAY if is_replay else None)

    def can_evict_for(self, refusal: MemoryLimitError, attempt: int) -> bool:
        """Return whether a write that was refused memory is worth another attempt."""
        return False

    async def evict_for(self, record: Record[Any], attempt: int, *, is_from_client: bool) -> None:
        """Free memory before the next attempt at a write."""

    async def after_write(self, record: Record[Any]) -> None:
        """Make the writer wait, as backpressure, if the write has overfilled memory."""

    # Snapshots and recovery.

    def run_files(self) -> frozenset[RunFile]:
        """Return the run files that a snapshot can refer to, instead of copying their rows."""
        return frozenset()

    async def rewrite_runs(self) -> None:
        """Replace every run by one without the rows that were deleted or overwritten by now."""

    def wants_snapshot(self, log_bytes: int) -> bool:
        """Return whether the engine needs a snapshot, for example to release old run files."""
        return self.folder is not None and bool(self.folder.snapshot_files)

    async def recover(self, table: Table, record: DiskRows, reserve_memory: ReserveMemory) -> None:
        """Give a table the rows that a snapshot refers to in this shard's folder."""
        if self.folder is None:
            raise InvalidInputError(
                "only a snapshot in the shard's own data folder can refer to rows on disk"
            )
        await in_thread(table.recover, record, self.folder, reserve_memory)

    # Capacity.

    def reserved_disk_bytes(self, tables: Iterable[Table]) -> int:
        """Return the disk space that the log must leave free for a snapshot of the live tables."""
        return sum(table.nbytes for table in tables)

    @property
    def snapshot_bytes_max(self) -> float:
        """The memory for the old values of all tables that a read-only shard updates in place."""
        return math.inf

    def free_disk_bytes(self) -> int | None:
        return None if self.folder is None else self.folder.available_bytes()

    def describe_disk(self) -> DiskUse | None:
        """Return statistics about the rows on disk, or None if the engine does not spill."""
        return None
