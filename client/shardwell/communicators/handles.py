"""Handles to tables whose pulls and pushes go through a communicator."""

from typing import Generic, Protocol, TypeVar, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardwell.protocol.bundles import Floats
from shardwell.protocol.specs import DenseSpec, SparseSpec
from shardwell.tables import inputs
from shardwell.tables.handles import DenseTable, S, SparseTable
from shardwell.tables.routed_push import RoutedPush
from shardwell.tables.routing import Routing
from shardwell.tables.show_click_counts import ShowClickCounts

T = TypeVar("T", SparseTable, DenseTable)


class PushQueue(Protocol):
    """The part of `Communicator` that a handle uses."""

    async def fetch(self, routing: Routing) -> Floats: ...

    async def warm(self, table: SparseTable, keys: inputs.Keys) -> None: ...

    async def enqueue(self, push: RoutedPush) -> None: ...


class _SharedTable(Generic[T, S]):
    def __init__(self, table: T, carrier: PushQueue) -> None:
        self.communicator = carrier
        self.table: T = table
        self.name: str = table.name

    @property
    def spec(self) -> S:
        return self.table.spec  # type: ignore[return-value]

    async def _push(self, given: inputs.PushInput) -> None:
        planner = self.table.planner
        plan = planner.connection.plan((self.name,))
        await self.communicator.enqueue(await planner.prepare_write(plan, [given]))


class SharedSparseTable(_SharedTable[SparseTable, SparseSpec]):
    """A handle that goes through a communicator. Its `table` is the direct handle."""

    async def pull(self, keys: ArrayLike, *, counts: bool = False) -> NDArray[np.float32]:
        """Return the keys' rows. In geo mode they come from this trainer's local copy."""
        return await self.table.read(
            keys, self.communicator.fetch, "counted" if counts else "weights"
        )

    async def warm(self, keys: ArrayLike) -> None:
        """Get rows ready for later pulls: in the communicator's cache, or else on the shards."""
        await self.communicator.warm(self.table, inputs.pull_input(self.spec, keys).keys)

    async def push(
        self,
        keys: ArrayLike,
        grads: ArrayLike,
        *,
        lr: float | None = None,
        **count_inputs: Unpack[ShowClickCounts],
    ) -> None:
        """Queue a copy of the gradients, waiting while the queue is full."""
        rate = inputs.rate_for(self.spec.optimizer, lr, self.name)
        await self._push(inputs.sparse_rows(self.spec, keys, grads, rate, count_inputs))


class SharedDenseTable(_SharedTable[DenseTable, DenseSpec]):
    """A handle that goes through a communicator. Its `table` is the direct handle."""

    def __init__(self, table: DenseTable, carrier: PushQueue, user_spec: DenseSpec) -> None:
        super().__init__(table, carrier)
        self._optimizer = user_spec.optimizer  # in geo mode, the shards' table has Sum instead

    async def pull(self) -> NDArray[np.float32]:
        """Return the weights. In geo mode they come from this trainer's local copy."""
        return await self.table.read(None, self.communicator.fetch)

    async def push(self, grads: ArrayLike, *, lr: float | None = None) -> None:
        """Queue a copy of the gradient, waiting while the queue is full."""
        rate = inputs.rate_for(self._optimizer, lr, self.name)
        await self._push(inputs.dense_rows(self.spec, grads, rate))
