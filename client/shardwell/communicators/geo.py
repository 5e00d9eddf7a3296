"""Geo mode: train a local copy of the rows in use, and trade differences every few steps.

A copy is two tables of an in-process shard: `live`, which is trained, and `base`, its value at
the last round. A round sends all of `live - base`, so nothing is held back for later.
"""

import asyncio
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwell.client import Client
from shardwell.communicators.delivery import Delivery, Settings
from shardwell.groups.group import Group
from shardwell.network.cluster import read_all
from shardwell.protocol.arrays import as_keys
from shardwell.protocol.optimizers import Sum
from shardwell.protocol.requests import Changes
from shardwell.protocol.specs import DenseSpec, GeoSpec, SparseSpec
from shardwell.runtime.threads import uninterrupted
from shardwell.tables.bundles import Wanted
from shardwell.tables.gradients import Gradient
from shardwell.tables.handles import DenseTable, SparseTable
from shardwell.tables.routing import distinct

Keys = NDArray[np.uint64]


class _DenseCopy:
    def __init__(self, remote: Any, live: Any, base: Any) -> None:
        self.remote, self.live, self.base = remote, live, base
        self._touched: list[Any] = []  # the keys of each push since the last round

    async def hold(self, *keys: Keys) -> None:
        """Have the rows here."""

    async def train(self, *keys_and_grads: NDArray[Any], lr: float | None) -> None:
        await self.hold(*keys_and_grads[:-1])
        await self.live.push(*keys_and_grads, lr=lr)
        self._touched.append(keys_and_grads[:-1])

    async def send(self, scale: float) -> None:
        if self._touched:
            keys = [_distinct(parts) for parts in zip(*self._touched, strict=True)]
            await self._send_delta(scale, *keys)
            self._touched = []

    async def receive(self) -> None:
        await self._fetch()

    async def _send_delta(self, scale: float, *keys: Keys) -> None:
        rows = await self.live.pull(*keys)
        await self.remote.push(*keys, (rows - await self.base.pull(*keys)) * np.float32(scale))
        await self.base.set(*keys, rows)

    async def _fetch(self, *keys: Keys) -> None:
        """Take the shards' values, and keep on top what was trained here and is not sent yet."""
        theirs = await self.remote.pull(*keys)
        unsent = await self.live.pull(*keys) - await self.base.pull(*keys)
        await self.live.set(*keys, theirs + unsent)
        await self.base.set(*keys, theirs)


class _SparseCopy(_DenseCopy):
    def __init__(self, remote: Any, live: Any, base: Any) -> None:
        super().__init__(remote, live, base)
        self._held: list[Keys] = [np.empty(0, np.uint64)]
        self._versions: dict[int, int] = {}  # by shard: every change up to it has been fetched
        self._address = None

    async def hold(self, *keys: Keys) -> None:
        new = keys[0][~await self.live.contains(keys[0])]
        if new.size:
            self._held.append(_distinct([new]))
            await self._fetch(self._held[-1])

    async def receive(self) -> None:
        """The versions move last, so a lost reply or a failure loses no change."""
        address, peers = self.remote._address(), self.remote._connection.cluster.peers
        if address != self._address:  # it was loaded, and counts its versions anew
            self._address, self._versions = address, {}
        replies = await read_all(
            {
                shard: peer.call(Changes(**address, since=self._versions.get(shard)))
                for shard, peer in enumerate(peers)
            }
        )
        if any(reply.keys is None for reply in replies.values()):
            changed = np.concatenate(self._held)
            self._held = [changed]
        else:
            changed = np.concatenate([as_keys(reply.keys) for reply in replies.values()])
            changed = changed[await self.live.contains(changed)]
        await self._fetch(changed)
        self._versions = {shard: reply.version for shard, reply in replies.items()}


class Geo(Delivery):
    def __init__(self, client: Client, group: Group, settings: Settings) -> None:
        super().__init__(client, group, settings)
        self._local = Client("local")
        self._copies: dict[str, _DenseCopy] = {}
        self._turn = asyncio.Lock()

    async def create_table(self, spec: SparseSpec | DenseSpec) -> SparseTable | DenseTable:
        fields = {
            name: value
            for name, value in spec
            if name in SparseSpec.model_fields and name != "kind"
        }
        sparse = isinstance(spec, SparseSpec)
        shared = GeoSpec(**fields) if sparse else spec.changed({"optimizer": Sum()})
        remote = await self._client.create_table(shared)
        async with self._turn:
            if spec.name not in self._copies:
                await self._local
                own, number = SparseSpec(**fields) if sparse else spec, len(self._copies)
                live = await self._local.create_table(own.changed({"name": f"live-{number}"}))
                still = {"name": f"base-{number}", "optimizer": Sum()}
                base = await self._local.create_table(own.changed(still))
                copy = (_SparseCopy if sparse else _DenseCopy)(remote, live, base)
                await copy.receive()
                self._copies[spec.name] = copy
        return remote

    async def pull(self, table: Any, *keys: Any, **options: Any) -> NDArray[np.float32]:
        copy = self._copies[table.name]
        async with self._turn:
            # Cut off between its two tables, a copy would send a fetched row back as a delta.
            await uninterrupted(copy.hold(*(as_keys(each).reshape(-1) for each in keys)))
            return await super().pull(copy.live, *keys, **options)

    async def pull_all(self, wanted: Sequence[Wanted]) -> list[NDArray[np.float32]]:
        return [await self.pull(each.table, *each.arguments) for each in wanted]

    async def accept(self, gradient: Gradient) -> None:
        """Trains the copy at once, so only the rounds are queued."""
        async with self._turn:
            await uninterrupted(
                self._copies[gradient.table.name].train(*gradient.arguments, lr=gradient.lr)
            )

    async def deliver(self, gradients: list[Gradient], *, is_step: bool) -> None:
        scale = 1 / self._group.size if self._settings.deltas == "mean" else 1

        async def trade(copy: _DenseCopy) -> None:
            await copy.send(scale)
            await copy.receive()

        async with self._turn:
            await uninterrupted(read_all(dict(enumerate(map(trade, self._copies.values())))))

    async def meet(self) -> list[int]:
        ranks = await super().meet()
        await self.deliver([], is_step=False)
        await super().meet()  # or a quick rank's next round could reach a slow one's copy
        return ranks

    async def close(self, *, failed: bool) -> None:
        await self._local.close()
        await super().close(failed=failed)


def _distinct(parts: Sequence[Keys]) -> Keys:
    keys = np.concatenate(parts)
    return distinct(keys).keys.copy()
