"""One shard's components, and the ways to read its tables.

Reads take read locks, so they may run concurrently with each other and with writes to other tables.
Writes do not come through here: they are records, which the commit pipeline passes to
`record_handlers`.
"""

import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import TypeVar

from shardwell.protocol.bundles import Bundle, Floats
from shardwell.protocol.layout import ShardPlace
from shardwell.protocol.resize_requests import Placement
from shardwell.runtime.threads import in_thread
from shardwell_server.shard.activity import ClientActivity
from shardwell_server.shard.catalog import TableCatalog
from shardwell_server.shard.engine import StorageEngine
from shardwell_server.shard.locks import TableLocks
from shardwell_server.shard.memory import LONG_READ, MemoryBudget
from shardwell_server.shard.ownership import Ownership
from shardwell_server.storage.table import LockFreeStep, Table

R = TypeVar("R")


@dataclass(frozen=True, eq=False)
class Shard:
    """The parts of a shard, and the operations that need several of them. See `make_shard`."""

    ownership: Ownership
    catalog: TableCatalog
    locks: TableLocks
    memory: MemoryBudget
    activity: ClientActivity
    storage: StorageEngine
    on_placement: Callable[[], None]

    @property
    def place(self) -> ShardPlace:
        return self.ownership.place

    @property
    def placement(self) -> Placement:
        return self.ownership.placement

    def set_placement(self, placement: Placement) -> None:
        self.ownership.adopt(placement)
        self.catalog.on_placement_changed()
        self.on_placement()

    def backoff_after(self, worked_s: float) -> float:
        """Return how many seconds a background job should pause after a step of `worked_s`."""
        return self.activity.backoff_after(worked_s, self.place.layout.count)

    def pull(
        self, bundle: Bundle, into: Floats | None = None, *, wait_forever: bool = False
    ) -> Awaitable[Floats]:
        """Read a bundle's rows from the live tables."""
        return self.storage.pull(
            bundle, into, self.catalog.table_set_for, None, wait_forever=wait_forever
        )

    async def read(
        self, phase: str, name: str, generation: str | None, work: Callable[[Table], R]
    ) -> R:
        """Run `work` in a thread under the table's read lock, and count its time as `phase`."""
        async with self.locks.read_lock(frozenset([name]), wait_forever=False):
            table = self.catalog.find_for_client(name, generation)
            return await timed(table, phase, lambda: work(table))

    @contextmanager
    def reserved_for_read(self, size_bytes: int) -> Iterator[None]:
        """Reserve memory for a read that builds something as large as a table's keys, or raise."""
        self.memory.reserve(size_bytes, LONG_READ)
        try:
            yield
        finally:
            self.memory.release_reservation(size_bytes)

    async def run_steps(
        self, phase: str, table: Table, steps: Iterator[Callable[[], R]]
    ) -> AsyncIterator[R]:
        """Run the steps that read a snapshot of a table, and let writes through between them.

        The table may have been dropped or renamed since the snapshot.
        """
        for step in steps:
            async with (
                nullcontext() if isinstance(step, LockFreeStep) else self.catalog.locked(table)
            ):
                result = await timed(table, phase, step)
            yield result
            del result  # free it before the next step allocates


async def timed(table: Table, phase: str, work: Callable[[], R], *, is_quick: bool = False) -> R:
    """Run `work` in a thread, and add its time to the table's statistics for `phase`.

    If it `is_quick`, the table may choose to run it on the event loop instead.
    """
    started = time.perf_counter()
    try:
        return await (table.run_quick(work) if is_quick else in_thread(work))
    finally:
        table.seconds[phase] += time.perf_counter() - started
