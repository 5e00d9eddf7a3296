"""The strategy by which a communicator's gradients reach the shards."""

import math
from collections.abc import Iterator
from typing import Literal

from pydantic import ConfigDict, Field

from shardwell.client import Client
from shardwell.groups.group import Group
from shardwell.protocol.bundles import Floats
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.group_requests import StopStepping
from shardwell.protocol.model import Model
from shardwell.protocol.specs import DenseSpec, GeoSpec, SparseSpec
from shardwell.runtime.threads import run_by_size
from shardwell.tables.handles import DenseTable, SparseTable
from shardwell.tables.inputs import Keys
from shardwell.tables.routed_push import RoutedPush
from shardwell.tables.routing import Routing

Mode = Literal["sync", "half-async", "async", "geo"]


class CommunicatorSettings(Model):
    """A communicator's validated options; docs/trainers.md explains them."""

    model_config = ConfigDict(title="communicator")

    mode: Mode
    workers: int = Field(default=1, ge=1)
    queue_max: int = Field(default=4, ge=1)
    age_max_s: float = Field(default=0.05, ge=0)
    steps_per_round: int = Field(default=40, ge=1)
    deltas: Literal["auto", "mean", "sum"] = "auto"
    cache: int | str | None = None


class Delivery:
    """Sends gradients as ordinary pushes, for half-async and async mode.

    The other deliveries override parts of it. Only the communicator's sender task calls `deliver`.
    """

    def __init__(self, client: Client, group: Group, settings: CommunicatorSettings) -> None:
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

    async def warm(self, table: SparseTable, keys: Keys) -> None:
        await table.warm(keys)

    async def accept(self, push: RoutedPush) -> RoutedPush | None:
        """Take a caller's push, and return what to queue for `deliver`, if anything."""
        return push

    async def deliver(self, pushes: list[RoutedPush], *, is_step: bool) -> None:
        """Apply queued pushes. `is_step` says whether a call of `step` has ended the batch."""
        for batch in _split_by_rate(pushes):
            if (merged := await self._merged(batch)) is not None:
                await self._planner.push(merged)

    async def barrier(self) -> list[int]:
        """Wait until all ranks have flushed and see the same rows, and return those ranks."""
        return (await self._group.reduce_at_barrier("communicator", {}, None, stepping=True)).ranks

    async def close(self, *, failed: bool) -> None:
        """Unless this rank has `failed`, tell the shards to stop waiting for its steps."""
        if not failed:
            membership = self._group.membership
            await membership.call_all(StopStepping(**membership.address))

    async def _merged(self, pushes: list[RoutedPush]) -> RoutedPush | None:
        work_bytes = sum(2 * push.values.nbytes for push in pushes)
        return await run_by_size(work_bytes, self._planner.merge_pushes, pushes)


def _split_by_rate(pushes: list[RoutedPush]) -> Iterator[list[RoutedPush]]:
    """Split pushes, in order, into batches in which each table has a single learning rate.

    A merged push has one rate per table, so only such pushes can be merged.
    """
    batch: list[RoutedPush] = []
    batch_rates: dict[str, float | None] = {}
    for push in pushes:
        rates = _rates_by_table(push)
        if any(batch_rates.get(table, rate) != rate for table, rate in rates.items()):
            yield batch
            batch, batch_rates = [], {}
        batch.append(push)
        batch_rates |= rates
    yield batch


def _rates_by_table(push: RoutedPush) -> dict[str, float | None]:
    """Return the push's learning rate for each table. None means the table's configured rate."""
    tables = push.routing.plan.order
    if push.rates is None:
        return dict.fromkeys(tables)
    rates = [None if math.isnan(rate) else rate for rate in push.rates.tolist()]
    return dict(zip(tables, rates, strict=True))
