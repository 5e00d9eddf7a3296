"""Sends the rows that a resize takes from this shard to their next owners, while they are trained.

It goes through each table once, and sends again any row that is written behind it. What is sent is
a row as it is then, never a gradient, so sending one twice does no harm.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np

from shardwell.network.fan_out import read_all
from shardwell.network.peer import Peer
from shardwell.protocol.bundles import Bundle
from shardwell.protocol.chunks import Chunk
from shardwell.protocol.layout import Layout
from shardwell.protocol.resize_requests import MoveRows
from shardwell.runtime.threads import by_size
from shardwell.tables.routing import distinct
from shardwell_server.shard.shard import Shard
from shardwell_server.tables.table import POSITIONS, STEP_ROWS, Keys, Table

_BACKLOG_KEYS_MAX = 1 << 18  # beyond which writes wait, so that the fence is short
_IDLE_S = 0.02

Shares = list[tuple[int, Chunk, bool]]  # an owner, and its rows, or with True its keys that went


class Mover:
    def __init__(
        self, shard: Shard, resize: str, target: Layout, peers: Mapping[int, Peer]
    ) -> None:
        self.resize = resize
        self.sent_rows = Counter[str]()  # by table, that other shards now hold of this one's
        self.has_copied = asyncio.Event()
        self._shard = shard
        self._target = target
        self._peers = peers
        self._cursors = dict.fromkeys(shard.tables if shard.place.is_member else (), 0)
        self._sizes = {name: shard.tables[name].keys_held for name in self._cursors}
        self._written: list[Bundle] = []
        self._backlog = 0
        self._is_last = asyncio.Event()

    @property
    def share_copied(self) -> float:
        total = sum(self._sizes.values())
        done = sum(size * self._cursors[name] / POSITIONS for name, size in self._sizes.items())
        return done / total if total else float(self.has_copied.is_set())

    def note(self, written: Bundle) -> None:
        """The shard calls this with the keys of each write."""
        self._written.append(Bundle(written.plan, written.sizes.copy(), written.keys.copy(), 0))
        self._backlog += written.keys.size + written.sizes.size
        if self._backlog > _BACKLOG_KEYS_MAX:
            self._shard.valve.slow_down()

    async def run(self, rows_per_second: float | None) -> None:
        """Until `finish`."""
        clock = asyncio.get_running_loop().time
        rows = (
            STEP_ROWS if rows_per_second is None else int(min(STEP_ROWS, rows_per_second / 10 + 1))
        )
        for name in self._cursors:
            while self._cursors[name] < POSITIONS:
                began = clock()
                moved = await self._send_page(name, rows)
                if rows_per_second is None:
                    next_at = clock() + self._shard.rest_after(clock() - began)
                else:
                    next_at = began + moved / rows_per_second
                await self._send_written()
                while clock() < next_at:
                    await asyncio.sleep(_IDLE_S)
                    await self._send_written()
        self.has_copied.set()
        while not self._is_last.is_set():
            if not self._written:
                await asyncio.sleep(_IDLE_S)
            await self._send_written()
        await self._send_written()

    def finish(self) -> None:
        """No more is written."""
        self._is_last.set()

    async def _send_page(self, name: str, rows: int) -> int:
        positions = self._shard.find(name, None).page(self._cursors[name], rows)

        def read(table: Table) -> Shares:
            self._cursors[name] = positions.stop
            return self._shares(table, table.chunks_at(positions, state=True), False)

        async with self._shard.holding(self._shard.find(name, None), positions):
            shares = await self._shard.read("resize", name, None, read)
        return await self._send(name, shares)

    async def _send_written(self) -> None:
        written, self._written, self._backlog = self._written, [], 0
        self._shard.valve.speed_up()
        by_table = defaultdict[str, list[Keys]](list)
        for bundle in written:
            for wanted, run, _ in bundle.spans():
                if self._cursors.get(wanted.table):
                    by_table[wanted.table].append(bundle.keys[run])
        for name, parts in by_table.items():
            table = self._shard.tables[name]
            keys = await by_size(64 * sum(map(len, parts)), self._to_send_again, table, parts)
            for start in range(0, keys.size, step := table.page_rows(STEP_ROWS)):
                await self._send_keys(name, keys[start : start + step])

    def _to_send_again(self, table: Table, parts: list[Keys]) -> Keys:
        keys = np.concatenate(parts)
        keys = keys[self._target.owners(keys, table.blocks) != self._shard.place.shard]
        return distinct(keys[table.positions_of(keys) < self._cursors[table.spec.name]]).keys

    async def _send_keys(self, name: str, keys: Keys) -> None:
        def read(table: Table) -> Shares:
            chunks, gone = table.chunks_of(keys)
            nothing = Chunk.of(gone, np.empty((gone.size, 0), np.float32))
            return self._shares(table, chunks, False) + self._shares(table, [nothing], True)

        await self._shard.warm(self._shard.find(name, None), keys)
        await self._send(name, await self._shard.read("resize", name, None, read))

    def _shares(self, table: Table, chunks: list[Chunk], is_deleted: bool) -> Shares:
        own, shares = self._shard.place.shard, Shares()
        for chunk in chunks:
            owners = np.where(
                table.owns(chunk.keys), self._target.owners(chunk.keys, table.blocks), own
            )
            shares += [(n, rows, is_deleted) for n, rows in chunk.split(owners, but=own).items()]
        return shares

    async def _send(self, name: str, shares: Shares) -> int:
        calls = {
            number: self._peers[owner].call(MoveRows(self.resize, name, *chunk, is_deleted))
            for number, (owner, chunk, is_deleted) in enumerate(shares)
        }
        self.sent_rows[name] += sum(reply.rows for reply in (await read_all(calls)).values())
        return sum(chunk.keys.size for _, chunk, _ in shares)
