"""How queued gradients reach the shards. This plain way serves half-async and async mode."""

from typing import Literal

from pydantic import Field

from shardwell.client import Client
from shardwell.groups.group import Group
from shardwell.protocol.bundles import Floats
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.group_requests import StopStepping
from shardwell.protocol.model import Model
from shardwell.protocol.specs import DenseSpec, GeoSpec, SparseSpec
from shardwell.runtime.threads import by_size
from shardwell.tables.handles import DenseTable, SparseTable
from shardwell.tables.outgoing import Outgoing
from shardwell.tables.routing import Routing

Mode = Literal["sync", "half-async", "async", "geo"]


class Settings(Model):
    mode: Mode
    workers: int = Field(default=1, ge=1)
    queue_max: int = Field(default=4, ge=1)
    age_max_s: float = Field(default=0.05, ge=0)
    steps_per_round: int = Field(default=40, ge=1)
    deltas: Literal["auto", "mean", "sum"] = "auto"


class Delivery:
    def __init__(self, client: Client, group: Group, settings: Settings) -> None:
        self._client = client
        self._planner = client.planner
        self._group = group
        self._settings = settings

    async def create_table(self, spec: SparseSpec | DenseSpec) -> SparseTable | DenseTable:
        if isinstance(spec, GeoSpec):
            raise InvalidInputError(f"a GeoSpec is for geo mode, not {self._settings.mode}")
        return await self._client.create_table(spec)

    async def fetch(self, routing: Routing) -> Floats:
        return await self._planner.fetch(routing)

    async def accept(self, push: Outgoing) -> Outgoing | None:
        """What to queue for a push."""
        return push

    async def deliver(self, pushes: list[Outgoing], *, is_step: bool) -> None:
        if (merged := await self._merged(pushes)) is not None:
            await self._planner.push(merged)

    async def meet(self) -> list[int]:
        """After a flush: return, with the ranks, once all have flushed and see the same tables."""
        return (await self._group.meet("communicator", {}, None, stepping=True)).ranks

    async def close(self, *, failed: bool) -> None:
        if not failed:
            membership = self._group.membership
            await membership.ask_all(StopStepping(**membership.address))

    async def _merged(self, pushes: list[Outgoing]) -> Outgoing | None:
        work_bytes = sum(2 * each.values.nbytes for each in pushes)
        return await by_size(work_bytes, self._planner.merged, pushes)
