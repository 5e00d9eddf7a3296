"""Geo mode (local SGD): train a local copy of the rows in use, and exchange deltas periodically.

The local copy of a table lives in two in-process shards. `live` is trained, and `base` holds its
values as of the last round. A round pushes the scaled delta `live - base` to the cluster, and then
pulls the rows that other trainers have changed. No part of a delta is carried to a later round.
"""

import asyncio
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwell.client import Client
from shardwell.communicators.delivery import CommunicatorSettings, Delivery
from shardwell.groups.group import Group
from shardwell.protocol.arrays import as_keys
from shardwell.protocol.bundles import Floats
from shardwell.protocol.counts import no_counts_error
from shardwell.protocol.layout import without_epoch
from shardwell.protocol.optimizers import AdaGrad, Optimizer, PaddleSummary, RowWiseAdaGrad, Sum
from shardwell.protocol.replies import ChangesReply
from shardwell.protocol.requests import Changes
from shardwell.protocol.specs import DenseSpec, GeoSpec, SparseSpec
from shardwell.runtime.threads import in_thread, run_to_completion
from shardwell.tables.handles import DenseTable, SparseTable
from shardwell.tables.inputs import Keys, PushInput
from shardwell.tables.planner import Planner
from shardwell.tables.routed_push import RoutedPush
from shardwell.tables.routing import Routing, distinct, put_runs, take_runs
from shardwell.transport.fan_out import gather_replies

_NO_KEYS = np.empty(0, np.uint64)


class _DeltaScaling(NamedTuple):
    """How a local copy is trained, and how its deltas are scaled.

    `rate_factor` multiplies a learning rate given with a push. A row's delta is divided by the
    number of local steps that trained it in this round, clipped to the two bounds.
    """

    optimizer: Optimizer
    rate_factor: float = 1
    divisor_min: int = 1
    divisor_max: int = 1


def _scaling_for(optimizer: Optimizer, deltas: str, ranks: int) -> _DeltaScaling:
    """Return the scaling for the option `deltas`.

    Summing deltas overshoots when every rank trains a row to its optimum. Averaging them slows the
    rows that few ranks see. With "auto", a common row therefore moves by the mean, and a rare row
    as it would in one step of sync mode.
    """
    if deltas == "mean":
        return _DeltaScaling(optimizer, divisor_min=ranks, divisor_max=ranks)
    if deltas == "sum" or isinstance(optimizer, Sum | PaddleSummary):
        return _DeltaScaling(optimizer)
    if isinstance(optimizer, AdaGrad | RowWiseAdaGrad):
        # A copy sees 1/ranks of the gradients, and so of their summed squares. These settings make
        # it move as far as one trainer with all the gradients would, and the deltas are averaged.
        # That is only safe for AdaGrad, whose steps shrink by themselves when they are too long.
        factor, initial = math.sqrt(ranks), optimizer.initial_accumulator / ranks
        faster = optimizer.with_changes(
            {"lr": optimizer.lr * factor, "initial_accumulator": initial}
        )
        return _DeltaScaling(faster, factor, divisor_min=ranks, divisor_max=ranks)
    return _DeltaScaling(optimizer, divisor_max=ranks)


class _FlatTable:
    """Reads and writes one table by flat keys. A dense table's keys are its block numbers."""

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
        await self.planner.push(await self._prepared(PushInput(keys, rows, None, rate), add=True))

    async def set(self, keys: Keys, rows: Floats) -> None:
        await self.planner.set(await self._prepared(PushInput(keys, rows), add=False))

    async def _prepared(self, given: PushInput, *, add: bool) -> RoutedPush:
        plan = self.planner.connection.plan(self.names)
        return await self.planner.prepare_write(plan, [given], add=add)


class _LocalCopy:
    """This trainer's copy of the rows that it uses in one table. Calls must not overlap."""

    def __init__(
        self,
        remote: _FlatTable,
        live: _FlatTable,
        base: _FlatTable,
        blocks: int,
        scaling: _DeltaScaling,
    ) -> None:
        self._scaling = scaling
        self._remote, self._live, self._base = remote, live, base
        self._is_dense = blocks > 0
        self._copied_keys = [np.arange(blocks, dtype=np.uint64)]
        self._pushed_keys: list[Keys] = []  # the keys of each push since the last round
        # For each of those pushes, whether a pull preceded it. Such a push counts as a new step.
        self._follows_pull: list[bool] = []
        self._was_pulled = False  # since the last push
        self._cursors: dict[int, int] = {}  # by shard, how far its change log has been read
        self._cursor_generation: str | None = None  # the generation that those cursors belong to
        self._generation = self._opened_generation()  # as of the last round

    async def pull(self, keys: Keys, *, zeros: bool) -> Floats:
        await self._ensure_copied(keys)
        rows, self._was_pulled = await self._live.pull(keys), True
        if zeros:  # a row in the copy may be just an initial value, which the shards never stored
            is_stored = await self._remote.contains(keys)
            rows[~is_stored & ~np.isin(keys, np.concatenate([_NO_KEYS, *self._pushed_keys]))] = 0
        return rows

    async def train(self, keys: Keys, grads: Floats, rate: float) -> None:
        await self._ensure_copied(keys)
        await self._live.push(keys, grads, rate * self._scaling.rate_factor)
        self._pushed_keys.append(keys)
        self._follows_pull.append(self._was_pulled)
        self._was_pulled = False

    async def push_deltas(self) -> None:
        """Push the deltas of the rows trained since the last round."""
        if self._pushed_keys:
            pushed = distinct(np.concatenate(self._pushed_keys))
            rows = await self._live.pull(keys := pushed.keys)
            deltas = rows - await self._base.pull(keys)
            await self._remote.push(keys, deltas * self._scales(pushed))
            await self._base.set(keys, rows)
            self._pushed_keys, self._follows_pull = [], []

    def _scales(self, pushed: Routing) -> Floats:
        follows_pull = np.repeat(self._follows_pull, list(map(len, self._pushed_keys)))
        steps = np.bincount(pushed.inverse, follows_pull, pushed.keys.size)
        divisors = np.clip(steps, self._scaling.divisor_min, self._scaling.divisor_max)
        return np.asarray(1 / divisors[:, None], np.float32)

    async def reopen(self) -> None:
        """Refresh the copy. If a load has replaced the table, discard the unsent deltas first.

        They were computed from the old rows, and must not be added to the loaded ones.
        """
        if self._pushed_keys and self._generation != self._opened_generation():
            keys = distinct(np.concatenate(self._pushed_keys)).keys
            await self._live.set(keys, await self._base.pull(keys))
            self._pushed_keys, self._follows_pull = [], []
        await self.pull_changes()

    async def pull_changes(self) -> None:
        """Pull the rows of the copy that have changed on the shards.

        The cursors advance last, so after a failure the next call sees the same changes again.
        """
        self._generation = self._opened_generation()
        if self._is_dense:
            await self._refresh(self._copied_keys[0])
            return
        replies = await self._remote.planner.connection.cluster.retry_across_resizes(
            self._read_change_logs
        )
        if any(reply.keys is None for reply in replies.values()):  # its log does not reach back
            changed = np.concatenate(self._copied_keys)
            self._copied_keys = [changed]
        else:
            changed = np.concatenate([as_keys(reply.keys) for reply in replies.values()])
            changed = changed[await self._live.contains(changed)]
        await self._refresh(changed)
        self._cursors = {shard: reply.version for shard, reply in replies.items()}

    def _opened_generation(self) -> str:
        return without_epoch(self._remote.planner.connection.generation(*self._remote.names))

    async def _read_change_logs(self) -> dict[int, ChangesReply]:
        connection, (name,) = self._remote.planner.connection, self._remote.names
        if (generation := connection.generation(name)) != self._cursor_generation:
            self._cursor_generation, self._cursors = generation, {}  # its change log starts over
        return await gather_replies(
            {
                shard: peer.call(Changes(name, generation, self._cursors.get(shard)))
                for shard, peer in enumerate(connection.cluster.peers)
            }
        )

    async def _ensure_copied(self, keys: Keys) -> None:
        """Add to the copy any of these distinct keys that it lacks."""
        if not self._is_dense and (new := keys[~await self._live.contains(keys)]).size:
            self._copied_keys.append(new)
            await self._refresh(new)

    async def _refresh(self, keys: Keys) -> None:
        """Replace rows by the shards' values, plus any local delta that has not been sent."""
        remote_rows = await self._remote.pull(keys)
        unsent = await self._live.pull(keys) - await self._base.pull(keys)
        await self._live.set(keys, remote_rows + unsent)
        await self._base.set(keys, remote_rows)


def _warm_up_kernels(spec: SparseSpec | DenseSpec) -> None:
    """Load the kernels that `spec` needs, by running one round on throwaway tables in a thread.

    An in-process shard loads or compiles a kernel on first use. On the trainer's event loop, that
    would block the heartbeats, on a busy machine for long enough to lose the lease.
    """

    async def one_round() -> None:
        small = spec.with_changes({"shape": (1,)}) if spec.kind == "dense" else spec
        async with Client("local") as live, Client("local") as base:
            await live.create_table(small)
            await base.create_table(small.with_changes({"optimizer": Sum()}))
            live_rows, base_rows = (
                _FlatTable(live.planner, spec.name),
                _FlatTable(base.planner, spec.name),
            )
            scaling, keys = _DeltaScaling(spec.optimizer), np.zeros(1, np.uint64)
            copy = _LocalCopy(base_rows, live_rows, base_rows, int(spec.kind == "dense"), scaling)
            await copy.train(keys, await copy.pull(keys, zeros=False), math.nan)
            await copy.push_deltas()

    asyncio.run(one_round())


class GeoDelivery(Delivery):
    """Serves pulls and pushes from local copies. Each `deliver` is one round."""

    def __init__(self, client: Client, group: Group, settings: CommunicatorSettings) -> None:
        super().__init__(client, group, settings)
        self._live, self._base = Client("local"), Client("local")
        self._copies: dict[str, _LocalCopy] = {}
        self._lock = asyncio.Lock()

    async def create_table(self, spec: SparseSpec | DenseSpec) -> SparseTable | DenseTable:
        """Create the cluster's table, which only sums deltas, and the local copy that trains."""
        local_spec: SparseSpec | DenseSpec = spec
        if isinstance(spec, SparseSpec):
            fields = {
                name: getattr(spec, name) for name in SparseSpec.model_fields.keys() - {"kind"}
            }
            local_spec, remote_spec = SparseSpec(**fields), GeoSpec(**fields)
            remote: SparseTable | DenseTable = await self._client.create_table(remote_spec)
        else:
            remote = await self._client.create_table(spec.with_changes({"optimizer": Sum()}))
        async with self._lock:
            if spec.name in self._copies:
                await run_to_completion(self._copies[spec.name].reopen())
            else:
                scaling = _scaling_for(
                    local_spec.optimizer, self._settings.deltas, self._group.size
                )
                local_spec = local_spec.with_changes({"optimizer": scaling.optimizer})
                await in_thread(_warm_up_kernels, local_spec)
                await (await self._live).create_table(local_spec)
                await (await self._base).create_table(local_spec.with_changes({"optimizer": Sum()}))
                clients = self._client, self._live, self._base
                remote_rows, live, base = (
                    _FlatTable(client.planner, spec.name) for client in clients
                )
                blocks = local_spec.blocks if local_spec.kind == "dense" else 0
                copy = _LocalCopy(remote_rows, live, base, blocks, scaling)
                await copy.pull_changes()
                self._copies[spec.name] = copy
        return remote

    async def fetch(self, routing: Routing) -> Floats:
        rows = np.empty(routing.words, np.float32)
        async with self._lock:
            for table, (keys, words) in zip(routing.plan.tables, routing.by_table(), strict=True):
                if table.select == "counted":
                    raise no_counts_error(table.table)
                # If this were cancelled between updating `live` and `base`, the next round would
                # send the fetched row back as a delta.
                pulling = self._copies[table.table].pull(keys, zeros=table.missing == "zeros")
                put_runs(rows, words, await run_to_completion(pulling))
        return rows

    async def accept(self, push: RoutedPush) -> None:
        """Apply the push to the local copies now. Nothing is queued."""
        routing = push.routing
        async with self._lock:
            for number, (keys, words) in enumerate(routing.by_table()):
                table = routing.plan.tables[number]
                rate = math.nan if push.rates is None else push.rates[number]
                grads = take_runs(push.values, words, table.width)
                await run_to_completion(self._copies[table.table].train(keys, grads, rate))

    async def deliver(self, pushes: list[RoutedPush], *, is_step: bool) -> None:
        async def exchange(copy: _LocalCopy) -> None:
            await copy.push_deltas()
            await copy.pull_changes()

        async with self._lock:
            await run_to_completion(
                gather_replies(dict(enumerate(map(exchange, self._copies.values()))))
            )

    async def barrier(self) -> list[int]:
        ranks = await super().barrier()
        await self.deliver([], is_step=False)
        # Wait again. Otherwise a fast rank's next round could reach a slow rank's refresh above.
        await super().barrier()
        return ranks

    async def close(self, *, failed: bool) -> None:
        await self._live.close()
        await self._base.close()
        await super().close(failed=failed)
