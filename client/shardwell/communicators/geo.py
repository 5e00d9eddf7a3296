"""Geo mode: train a local copy of the rows in use, and trade differences every few steps.

A copy is a table in each of two in-process shards: `live`, which is trained, and `base`, its value
at the last round. A round sends all of `live - base`, so nothing is held back for later.
"""

import asyncio
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwell.client import Client
from shardwell.communicators.delivery import Delivery, Settings
from shardwell.groups.group import Group
from shardwell.network.fan_out import read_all
from shardwell.protocol.arrays import as_keys
from shardwell.protocol.bundles import Floats
from shardwell.protocol.counts import no_counts
from shardwell.protocol.layout import unstamped
from shardwell.protocol.optimizers import AdaGrad, Optimizer, PaddleSummary, RowWiseAdaGrad, Sum
from shardwell.protocol.replies import Changed
from shardwell.protocol.requests import Changes
from shardwell.protocol.specs import DenseSpec, GeoSpec, SparseSpec
from shardwell.runtime.threads import in_thread, uninterrupted
from shardwell.tables.handles import DenseTable, SparseTable
from shardwell.tables.inputs import Given, Keys
from shardwell.tables.outgoing import Outgoing
from shardwell.tables.planner import Planner
from shardwell.tables.routing import Routing, distinct, put_runs, take_runs

_NO_KEYS = np.empty(0, np.uint64)


class _Pace(NamedTuple):
    """A copy's optimizer, the factor for a push's own rate, and the divisor of a round's deltas.

    Within its bounds, a row's divisor is how often the row was pulled and then pushed.
    """

    optimizer: Optimizer
    rate: float = 1
    divisor_min: int = 1
    divisor_max: int = 1


def _pace(optimizer: Optimizer, deltas: str, ranks: int) -> _Pace:
    """A sum overshoots where every rank trains a row to its optimum, and a mean starves rare rows.

    So by default a row moves no further than a mean, or one step of sync mode, would take it.
    """
    if deltas == "mean":
        return _Pace(optimizer, divisor_min=ranks, divisor_max=ranks)
    if deltas == "sum" or isinstance(optimizer, Sum | PaddleSummary):
        return _Pace(optimizer)
    if isinstance(optimizer, AdaGrad | RowWiseAdaGrad):
        # A copy has summed a share of the squares, and moves as far as all ranks together would.
        # AdaGrad's steps shrink where they are too long, so this is safe for it alone.
        rate, first = math.sqrt(ranks), optimizer.initial_accumulator / ranks
        faster = optimizer.changed({"lr": optimizer.lr * rate, "initial_accumulator": first})
        return _Pace(faster, rate, divisor_min=ranks, divisor_max=ranks)
    return _Pace(optimizer, divisor_max=ranks)


class _Rows:
    """One table by its flat keys, which for a dense one are the numbers of its blocks."""

    def __init__(self, planner: Planner, name: str) -> None:
        self.planner = planner
        self.names = (name,)

    async def pull(self, keys: Keys) -> Floats:
        plan = self.planner.connection.plan(self.names)
        rows = await self.planner.fetch_in_order(plan, np.array([keys.size]), keys)
        return rows.reshape(-1, plan.tables[0].width)

    async def contains(self, keys: Keys) -> NDArray[np.bool_]:
        plan = self.planner.connection.plan(self.names, "exists")
        return await self.planner.fetch_in_order(plan, np.array([keys.size]), keys) > 0

    async def push(self, keys: Keys, rows: Floats, rate: float = math.nan) -> None:
        await self.planner.push(await self._prepared(Given(keys, rows, None, rate), add=True))

    async def set(self, keys: Keys, rows: Floats) -> None:
        await self.planner.set(await self._prepared(Given(keys, rows), add=False))

    async def _prepared(self, given: Given, *, add: bool) -> Outgoing:
        plan = self.planner.connection.plan(self.names)
        return await self.planner.prepared(plan, [given], add=add)


class _Copy:
    def __init__(self, remote: _Rows, live: _Rows, base: _Rows, blocks: int, pace: _Pace) -> None:
        self._pace = pace
        self._remote, self._live, self._base = remote, live, base
        self._is_dense = blocks > 0
        self._held = [np.arange(blocks, dtype=np.uint64)]
        self._touched: list[Keys] = []  # the keys of each push since the last round
        self._follows_pull: list[bool] = []  # for each of those pushes
        self._was_pulled = False  # since the last push
        self._versions: dict[int, int] = {}  # by shard: every change up to it has been fetched
        self._versions_of: object = None
        self._generation = self._opened_generation()  # as of the last round

    async def pull(self, keys: Keys, *, zeros: bool) -> Floats:
        await self._hold(keys)
        rows, self._was_pulled = await self._live.pull(keys), True
        if zeros:  # a row that is held here need not have been stored there
            is_stored = await self._remote.contains(keys)
            rows[~is_stored & ~np.isin(keys, np.concatenate([_NO_KEYS, *self._touched]))] = 0
        return rows

    async def train(self, keys: Keys, grads: Floats, rate: float) -> None:
        await self._hold(keys)
        await self._live.push(keys, grads, rate * self._pace.rate)
        self._touched.append(keys)
        self._follows_pull.append(self._was_pulled)
        self._was_pulled = False

    async def send(self) -> None:
        if self._touched:
            touched = distinct(np.concatenate(self._touched))
            rows = await self._live.pull(keys := touched.keys)
            deltas = rows - await self._base.pull(keys)
            await self._remote.push(keys, deltas * self._scales(touched))
            await self._base.set(keys, rows)
            self._touched, self._follows_pull = [], []

    def _scales(self, touched: Routing) -> Floats:
        follows_pull = np.repeat(self._follows_pull, list(map(len, self._touched)))
        turns = np.bincount(touched.inverse, follows_pull, touched.keys.size)
        divisors = np.clip(turns, self._pace.divisor_min, self._pace.divisor_max)
        return np.asarray(1 / divisors[:, None], np.float32)

    async def reopen(self) -> None:
        """What was trained before a load must not be sent on top of the loaded rows."""
        if self._touched and self._generation != self._opened_generation():
            keys = distinct(np.concatenate(self._touched)).keys
            await self._live.set(keys, await self._base.pull(keys))
            self._touched, self._follows_pull = [], []
        await self.receive()

    async def receive(self) -> None:
        """The versions move last, so a lost reply or a failure loses no change."""
        self._generation = self._opened_generation()
        if self._is_dense:
            await self._fetch(self._held[0])
            return
        replies = await self._remote.planner.connection.cluster.across_resizes(self._changes)
        if any(reply.keys is None for reply in replies.values()):
            changed = np.concatenate(self._held)
            self._held = [changed]
        else:
            changed = np.concatenate([as_keys(reply.keys) for reply in replies.values()])
            changed = changed[await self._live.contains(changed)]
        await self._fetch(changed)
        self._versions = {shard: reply.version for shard, reply in replies.items()}

    def _opened_generation(self) -> str:
        return unstamped(self._remote.planner.connection.generation(*self._remote.names))

    async def _changes(self) -> dict[int, Changed]:
        connection, (name,) = self._remote.planner.connection, self._remote.names
        if (generation := connection.generation(name)) != self._versions_of:
            self._versions_of, self._versions = generation, {}  # it counts its versions anew
        return await read_all(
            {
                shard: peer.call(Changes(name, generation, self._versions.get(shard)))
                for shard, peer in enumerate(connection.cluster.peers)
            }
        )

    async def _hold(self, keys: Keys) -> None:
        """Have the rows of these distinct keys here."""
        if not self._is_dense and (new := keys[~await self._live.contains(keys)]).size:
            self._held.append(new)
            await self._fetch(new)

    async def _fetch(self, keys: Keys) -> None:
        """Take the shards' values, and keep on top what was trained here and is not sent yet."""
        theirs = await self._remote.pull(keys)
        unsent = await self._live.pull(keys) - await self._base.pull(keys)
        await self._live.set(keys, theirs + unsent)
        await self._base.set(keys, theirs)


def _rehearse(spec: SparseSpec | DenseSpec) -> None:
    """A shard in this process loads or compiles each kernel when it is first used.

    On the trainer's loop that would stop its heartbeats, on a busy machine for a whole lease.
    """

    async def one_round() -> None:
        small = spec.changed({"shape": (1,)}) if spec.kind == "dense" else spec
        async with Client("local") as live, Client("local") as base:
            await live.create_table(small)
            await base.create_table(small.changed({"optimizer": Sum()}))
            ours, theirs = _Rows(live.planner, spec.name), _Rows(base.planner, spec.name)
            pace, keys = _Pace(spec.optimizer), np.zeros(1, np.uint64)
            copy = _Copy(theirs, ours, theirs, int(spec.kind == "dense"), pace)
            await copy.train(keys, await copy.pull(keys, zeros=False), math.nan)
            await copy.send()

    asyncio.run(one_round())


class Geo(Delivery):
    def __init__(self, client: Client, group: Group, settings: Settings) -> None:
        super().__init__(client, group, settings)
        self._live, self._base = Client("local"), Client("local")
        self._copies: dict[str, _Copy] = {}
        self._turn = asyncio.Lock()

    async def create_table(self, spec: SparseSpec | DenseSpec) -> SparseTable | DenseTable:
        own: SparseSpec | DenseSpec = spec
        if isinstance(spec, SparseSpec):
            fields = {
                name: getattr(spec, name) for name in SparseSpec.model_fields.keys() - {"kind"}
            }
            own, shared = SparseSpec(**fields), GeoSpec(**fields)
            remote: SparseTable | DenseTable = await self._client.create_table(shared)
        else:
            remote = await self._client.create_table(spec.changed({"optimizer": Sum()}))
        async with self._turn:
            if spec.name in self._copies:
                await uninterrupted(self._copies[spec.name].reopen())
            else:
                pace = _pace(own.optimizer, self._settings.deltas, self._group.size)
                own = own.changed({"optimizer": pace.optimizer})
                await in_thread(_rehearse, own)
                await (await self._live).create_table(own)
                await (await self._base).create_table(own.changed({"optimizer": Sum()}))
                clients = self._client, self._live, self._base
                remote_rows, live, base = (_Rows(each.planner, spec.name) for each in clients)
                blocks = own.blocks if own.kind == "dense" else 0
                copy = _Copy(remote_rows, live, base, blocks, pace)
                await copy.receive()
                self._copies[spec.name] = copy
        return remote

    async def fetch(self, routing: Routing) -> Floats:
        rows = np.empty(routing.words, np.float32)
        async with self._turn:
            for table, (keys, words) in zip(routing.plan.tables, routing.by_table(), strict=True):
                if table.select == "counted":
                    raise no_counts(table.table)
                # Cut off between its two tables, a copy would send a fetched row back as a delta.
                pulling = self._copies[table.table].pull(keys, zeros=table.missing == "zeros")
                put_runs(rows, words, await uninterrupted(pulling))
        return rows

    async def accept(self, push: Outgoing) -> None:
        """Trains the copies at once, so only the rounds are queued."""
        routing = push.routing
        async with self._turn:
            for number, (keys, words) in enumerate(routing.by_table()):
                table = routing.plan.tables[number]
                rate = math.nan if push.rates is None else push.rates[number]
                grads = take_runs(push.values, words, table.width)
                await uninterrupted(self._copies[table.table].train(keys, grads, rate))

    async def deliver(self, pushes: list[Outgoing], *, is_step: bool) -> None:
        async def trade(copy: _Copy) -> None:
            await copy.send()
            await copy.receive()

        async with self._turn:
            await uninterrupted(read_all(dict(enumerate(map(trade, self._copies.values())))))

    async def meet(self) -> list[int]:
        ranks = await super().meet()
        await self.deliver([], is_step=False)
        await super().meet()  # or a quick rank's next round could reach a slow one's copy
        return ranks

    async def close(self, *, failed: bool) -> None:
        await self._live.close()
        await self._base.close()
        await super().close(failed=failed)
