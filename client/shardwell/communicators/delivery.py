"""How queued gradients reach the shards. This plain way serves half-async and async mode."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from shardwell.client import Client
from shardwell.groups.group import Group
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.group_requests import StopStepping
from shardwell.protocol.model import Model
from shardwell.protocol.specs import DenseSpec, GeoSpec, SparseSpec
from shardwell.runtime.threads import by_size
from shardwell.tables.bundles import Wanted, pull_all, push_all
from shardwell.tables.gradients import Gradient, merge
from shardwell.tables.handles import DenseTable, SparseTable

Mode = Literal["sync", "half-async", "async", "geo"]


class Settings(Model):
    mode: Mode
    workers: int = Field(default=1, ge=1)
    queue_max: int = Field(default=4, ge=1)
    age_max_s: float = Field(default=0.05, ge=0)
    steps_per_round: int = Field(default=40, ge=1)
    deltas: Literal["mean", "sum"] = "sum"


class Delivery:
    def __init__(self, client: Client, group: Group, settings: Settings) -> None:
        self._client = client
        self._group = group
        self._settings = settings

    async def create_table(self, spec: SparseSpec | DenseSpec) -> SparseTable | DenseTable:
        if isinstance(spec, GeoSpec):
            raise InvalidInputError(f"a GeoSpec is for geo mode, not {self._settings.mode}")
        return await self._client.create_table(spec)

    async def pull(self, table: Any, *keys: Any, **options: Any) -> NDArray[np.float32]:
        return await table.pull(*keys, **options)  # type: ignore[no-any-return]

    async def pull_all(self, wanted: Sequence[Wanted]) -> list[NDArray[np.float32]]:
        return await pull_all(wanted)

    async def accept(self, gradient: Gradient) -> Gradient | None:
        """What to queue for a push."""
        return gradient

    async def deliver(self, gradients: list[Gradient], *, is_step: bool) -> None:
        await push_all(
            await by_size(sum(each.values.nbytes for each in gradients), merge, gradients)
        )

    async def meet(self) -> list[int]:
        """After a flush: return, with the ranks, once all have flushed and see the same tables."""
        return (await self._group._meet("communicator", {}, None, stepping=True)).ranks

    async def close(self, *, failed: bool) -> None:
        if not failed:
            membership = self._group._membership
            await membership.cluster.ask_all(StopStepping(**membership.address))
