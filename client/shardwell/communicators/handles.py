"""Handles to tables whose pulls and pushes go through a communicator."""

from typing import Generic, Protocol, TypeVar, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardwell.protocol.bundles import Floats
from shardwell.protocol.specs import DenseSpec, SparseSpec
from shardwell.tables import inputs
from shardwell.tables.handles import DenseTable, S, SparseTable
from shardwell.tables.outgoing import Outgoing
from shardwell.tables.routing import Routing
from shardwell.tables.sightings import Sightings

T = TypeVar("T", SparseTable, DenseTable)


class Carrier(Protocol):
    """What a handle needs of its communicator."""

    async def fetch(self, routing: Routing) -> Floats: ...

    async def enqueue(self, push: Outgoing) -> None: ...


class _SharedTable(Generic[T, S]):
    def __init__(self, table: T, carrier: Carrier) -> None:
        self.carrier = carrier
        self.table: T = table
        self.name: str = table.name

    @property
    def spec(self) -> S:
        return self.table.spec  # type: ignore[return-value]

    async def _push(self, given: inputs.Given) -> None:
        planner = self.table.planner
        plan = planner.connection.plan((self.name,))
        await self.carrier.enqueue(await planner.prepared(plan, [given]))


class SharedSparseTable(_SharedTable[SparseTable, SparseSpec]):
    """A communicator's handle. Its `table` is the plain one."""

    async def pull(self, keys: ArrayLike, *, counts: bool = False) -> NDArray[np.float32]:
        """As the plain handle's; in geo mode, from this trainer's copy."""
        return await self.table.read(keys, self.carrier.fetch, "counted" if counts else "weights")

    async def push(
        self,
        keys: ArrayLike,
        grads: ArrayLike,
        *,
        lr: float | None = None,
        **seen: Unpack[Sightings],
    ) -> None:
        """Queue a copy of the gradients; it waits while the queue is full."""
        rate = inputs.rate_for(self.spec.optimizer, lr, self.name)
        await self._push(inputs.sparse_rows(self.spec, keys, grads, rate, seen))


class SharedDenseTable(_SharedTable[DenseTable, DenseSpec]):
    """A communicator's handle. Its `table` is the plain one."""

    def __init__(self, table: DenseTable, carrier: Carrier, given: DenseSpec) -> None:
        super().__init__(table, carrier)
        self._optimizer = given.optimizer  # in geo mode, the table's own is Sum

    async def pull(self) -> NDArray[np.float32]:
        """As the plain handle's; in geo mode, from this trainer's copy."""
        return await self.table.read(None, self.carrier.fetch)

    async def push(self, grads: ArrayLike, *, lr: float | None = None) -> None:
        """Queue a copy of the gradient; it waits while the queue is full."""
        rate = inputs.rate_for(self._optimizer, lr, self.name)
        await self._push(inputs.dense_rows(self.spec, grads, rate))
