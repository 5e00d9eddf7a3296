"""Handles to tables whose pulls and pushes go through a communicator."""

from typing import Any, Generic, Protocol, TypeVar, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardwell.protocol.requests import TableAddress
from shardwell.protocol.specs import DenseSpec, SparseSpec
from shardwell.runtime.threads import by_size
from shardwell.tables.gradients import Gradient, dense_gradient, sparse_gradient
from shardwell.tables.handles import DenseTable, S, SparseTable
from shardwell.tables.sightings import Sightings

T = TypeVar("T", SparseTable, DenseTable)


class _Carrier(Protocol):
    async def _pull(
        self, table: SparseTable | DenseTable, *keys: ArrayLike, **options: Any
    ) -> NDArray[np.float32]: ...

    async def _push(self, gradient: Gradient) -> None: ...


class _SharedTable(Generic[T, S]):
    def __init__(self, table: T, communicator: _Carrier) -> None:
        self._communicator = communicator
        self.table: T = table
        self.name: str = table.name

    @property
    def spec(self) -> S:
        return self.table.spec  # type: ignore[return-value]


class SharedSparseTable(_SharedTable[SparseTable, SparseSpec]):
    """A communicator's handle. Its `table` is the plain one."""

    async def pull(self, keys: ArrayLike, *, counts: bool = False) -> NDArray[np.float32]:
        """As the plain handle's; in geo mode, from this trainer's copy."""
        return await self._communicator._pull(self.table, keys, counts=counts)

    async def push(
        self,
        keys: ArrayLike,
        grads: ArrayLike,
        *,
        lr: float | None = None,
        **seen: Unpack[Sightings],
    ) -> None:
        """Queue a copy of the gradients; it waits while the queue is full."""
        size_bytes = getattr(grads, "nbytes", 0)
        gradient = await by_size(size_bytes, sparse_gradient, self.table, keys, grads, seen)
        await self._communicator._push(gradient._replace(lr=TableAddress(self.name, lr=lr).lr))


class SharedDenseTable(_SharedTable[DenseTable, DenseSpec]):
    """A communicator's handle. Its `table` is the plain one."""

    async def pull(self) -> NDArray[np.float32]:
        """As the plain handle's; in geo mode, from this trainer's copy."""
        return await self._communicator._pull(self.table)

    async def push(self, grads: ArrayLike, *, lr: float | None = None) -> None:
        """Queue a copy of the gradient; it waits while the queue is full."""
        gradient = await by_size(getattr(grads, "nbytes", 0), dense_gradient, self.table, grads)
        await self._communicator._push(gradient._replace(lr=TableAddress(self.name, lr=lr).lr))
