"""Copies the rows that a resize takes from this shard to their next owners, during training.

The mover scans each table once with a cursor. It also subscribes to the table's change feed, and
resends any row that is written behind the cursor. It sends a row's current value, never a gradient,
so a repeat is harmless. If the resends fall behind, it applies backpressure to clients' writes.

Call every public method on the event loop.
"""

import asyncio
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from shardwell.protocol.chunks import Chunk
from shardwell.protocol.layout import ShardLayout
from shardwell.protocol.resize_requests import MoveRows
from shardwell.runtime.threads import run_by_size
from shardwell.tables.routing import distinct
from shardwell.transport.fan_out import gather_replies
from shardwell.transport.peer import Peer
from shardwell_server.shard.shard import Shard
from shardwell_server.storage.change_feed import KeyLog
from shardwell_server.storage.table import POSITIONS, STEP_ROWS, Keys, Table

# Writes pause while more keys than this wait to be resent, which keeps the final fence short.
_BACKLOG_KEYS_MAX = 1 << 18
_IDLE_S = 0.02


class _OutgoingRows(NamedTuple):
    """Rows for one next owner. If `is_deleted`, the chunk has only keys that it must delete."""

    owner: int
    chunk: Chunk
    is_deleted: bool


class RowMover:
    """One shard's copy for one resize. `peers` are the shards of the `target` layout."""

    def __init__(
        self, shard: Shard, resize_id: str, target: ShardLayout, peers: Mapping[int, Peer]
    ) -> None:
        self.resize_id = resize_id
        self.sent_rows = Counter[str]()  # by table, how many of our rows other shards now hold
        self.has_copied = asyncio.Event()  # set once the scan of every table is complete
        self._shard = shard
        self._target = target
        self._peers = peers
        # By table, the position up to which it has been scanned. A spare has nothing to send.
        self._cursors = dict.fromkeys(shard.catalog.tables if shard.place.is_member else (), 0)
        self._key_counts = {name: shard.catalog.tables[name].key_count for name in self._cursors}
        self._key_logs: dict[str, KeyLog] = {}  # by table, the keys written since the last resend
        self._backlog_keys = 0
        self._is_finishing = False
        self._loop = asyncio.get_running_loop()

    @property
    def share_copied(self) -> float:
        """The fraction of this shard's keys that the scan has passed, from 0 to 1."""
        total = sum(self._key_counts.values())
        scanned = sum(
            count * self._cursors[name] / POSITIONS for name, count in self._key_counts.items()
        )
        return scanned / total if total else float(self.has_copied.is_set())

    async def run(self, rows_per_second: float | None) -> None:
        """Copy the tables, and then follow their change feeds until `finish` is called."""
        feeds = {name: self._shard.catalog.find(name).feed for name in self._cursors}
        for name, feed in feeds.items():
            self._key_logs[name] = KeyLog(on_append=self._count_backlog)
            feed.subscribe(self._key_logs[name])
        try:
            await self._scan_tables(rows_per_second)
            self.has_copied.set()
            while not self._is_finishing:
                if not self._backlog_keys:
                    await asyncio.sleep(_IDLE_S)
                await self._resend_changes()
            await self._resend_changes()
        finally:
            for name, feed in feeds.items():
                feed.unsubscribe(self._key_logs.pop(name))
            self._shard.ownership.throttle.resume_writes()

    def finish(self) -> None:
        """Make `run` send the last changes and return. The caller has blocked all writes."""
        self._is_finishing = True

    def _count_backlog(self, key_count: int) -> None:
        """Count a write, perhaps in its worker thread. A count lost to a race does no harm."""
        self._backlog_keys += key_count + 1
        if self._backlog_keys > _BACKLOG_KEYS_MAX:
            self._loop.call_soon_threadsafe(self._apply_backpressure)

    def _apply_backpressure(self) -> None:
        # By now the backlog may have been sent, or `run` may have ended.
        if self._key_logs and self._backlog_keys > _BACKLOG_KEYS_MAX:
            self._shard.ownership.throttle.pause_writes()

    async def _scan_tables(self, rows_per_second: float | None) -> None:
        """Send every table page by page, and resend changes in the pauses between pages."""
        clock, page_rows = self._loop.time, STEP_ROWS
        if rows_per_second is not None:  # about ten pages a second keep the rate smooth
            page_rows = int(min(STEP_ROWS, rows_per_second / 10 + 1))
        for name in self._cursors:
            while self._cursors[name] < POSITIONS:
                started_at = clock()
                sent_keys = await self._send_page(name, page_rows)
                if rows_per_second is None:
                    next_page_at = clock() + self._shard.backoff_after(clock() - started_at)
                else:
                    next_page_at = started_at + sent_keys / rows_per_second
                await self._resend_changes()
                while clock() < next_page_at:
                    await asyncio.sleep(_IDLE_S)
                    await self._resend_changes()

    async def _send_page(self, name: str, page_rows: int) -> int:
        """Send the rows that leave the table's next page, and return how many they were."""
        positions = self._shard.catalog.find(name).page(self._cursors[name], page_rows)

        def read(table: Table) -> list[_OutgoingRows]:
            # The cursor moves under the read lock, so every later write to the page is behind it.
            self._cursors[name] = positions.stop
            chunks = table.chunks_at(positions, state=True)
            return self._split_by_owner(table, chunks, is_deleted=False)

        async with self._shard.catalog.find(name).prefetched(positions):
            outgoing = await self._shard.read("resize", name, None, read)
        return await self._send(name, outgoing)

    async def _resend_changes(self) -> None:
        """Send the rows that were written behind the cursors since the last call."""
        self._backlog_keys = 0
        self._shard.ownership.throttle.resume_writes()
        writes_by_table = {name: key_log.drain() for name, key_log in self._key_logs.items()}
        for name, writes in writes_by_table.items():
            if not (writes and self._cursors[name]):
                continue
            table, key_count = self._shard.catalog.tables[name], sum(map(len, writes))
            keys = await run_by_size(64 * key_count, self._keys_to_resend, table, writes)
            page_rows = table.page_rows(STEP_ROWS)
            for start in range(0, keys.size, page_rows):
                await self._send_keys(name, keys[start : start + page_rows])

    def _keys_to_resend(self, table: Table, writes: list[Keys]) -> Keys:
        """Return the distinct written keys that leave this shard and that the scan has passed."""
        keys = np.concatenate(writes)
        keys = keys[self._target.owners(keys, table.blocks) != self._shard.place.shard]
        return distinct(keys[table.positions_of(keys) < self._cursors[table.spec.name]]).keys

    async def _send_keys(self, name: str, keys: Keys) -> None:
        """Send the current rows of `keys`, and a deletion for each key that has none."""

        def read(table: Table) -> list[_OutgoingRows]:
            chunks, deleted_keys = table.chunks_of(keys)
            deletions = Chunk.of(deleted_keys, np.empty((deleted_keys.size, 0), np.float32))
            return [
                *self._split_by_owner(table, chunks, is_deleted=False),
                *self._split_by_owner(table, [deletions], is_deleted=True),
            ]

        await self._shard.catalog.find(name).ensure_resident(keys)
        await self._send(name, await self._shard.read("resize", name, None, read))

    def _split_by_owner(
        self, table: Table, chunks: list[Chunk], *, is_deleted: bool
    ) -> list[_OutgoingRows]:
        """Group rows by their next owner, leaving out the rows that stay on this shard."""
        this_shard, outgoing = self._shard.place.shard, []
        for chunk in chunks:
            next_owners = self._target.owners(chunk.keys, table.blocks)
            # Rows that other shards have sent here are not ours to pass on.
            owners = np.where(table.owns(chunk.keys), next_owners, this_shard)
            for owner, rows in chunk.split(owners, skip_owner=this_shard).items():
                outgoing.append(_OutgoingRows(owner, rows, is_deleted))
        return outgoing

    async def _send(self, name: str, outgoing: list[_OutgoingRows]) -> int:
        """Send to all owners concurrently, and return the number of keys sent."""
        calls = {
            index: self._peers[owner].call(MoveRows(self.resize_id, name, *chunk, is_deleted))
            for index, (owner, chunk, is_deleted) in enumerate(outgoing)
        }
        replies = await gather_replies(calls)
        self.sent_rows[name] += sum(reply.rows for reply in replies.values())
        return sum(rows.chunk.keys.size for rows in outgoing)
