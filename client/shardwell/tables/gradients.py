"""A checked copy of one push, and several merged into one per table."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardwell.protocol.arrays import as_keys, as_values, require_finite, require_shape
from shardwell.protocol.requests import Push, RowWrite
from shardwell.tables.handles import DenseTable, SparseTable
from shardwell.tables.sightings import Sightings, counts_of


class Gradient(NamedTuple):
    table: Any  # a SparseTable if there are keys, else a DenseTable
    keys: NDArray[np.uint64] | None
    values: NDArray[np.float32]
    counts: NDArray[np.float32] | None = None  # for a table that keeps them
    lr: float | None = None

    @property
    def arguments(self) -> tuple[NDArray[Any], ...]:
        return (self.values,) if self.keys is None else (self.keys, self.values)

    def by_shard(self) -> dict[int, RowWrite]:
        return self.table._writes(*self.arguments, **self._options)  # type: ignore[no-any-return]

    async def push(self) -> None:
        await self.table._send(Push, *self.arguments, **self._options)

    @property
    def _options(self) -> dict[str, Any]:
        return {"lr": self.lr} | ({} if self.counts is None else {"counts": self.counts})


def sparse_gradient(
    table: SparseTable, keys: ArrayLike, grads: ArrayLike, seen: Sightings
) -> Gradient:
    keys, grads, dim = as_keys(keys), as_values(grads), table.spec.dim
    require_shape(grads, (*keys.shape, dim), table.name)
    require_finite(grads)
    return Gradient(
        table, keys.flatten(), grads.reshape(-1, dim).copy(), counts_of(table.spec, keys, seen)
    )


def dense_gradient(table: DenseTable, grads: ArrayLike) -> Gradient:
    grads = as_values(grads)
    require_shape(grads, table.spec.shape, table.name)
    require_finite(grads)
    return Gradient(table, None, grads.copy())


def merge(gradients: Iterable[Gradient]) -> list[Gradient]:
    """Sparse ones are only joined: a push sums a repeated key's. The last `lr` holds."""
    by_table: dict[str, list[Gradient]] = {}
    for gradient in gradients:
        by_table.setdefault(gradient.table.name, []).append(gradient)
    merged = []
    for first, *rest in by_table.values():
        values = [first.values, *(each.values for each in rest)]
        if not rest:
            merged.append(first)
        elif first.keys is None:
            merged.append(rest[-1]._replace(values=np.asarray(np.sum(values, axis=0))))
        else:
            columns = list(zip(first, *rest, strict=True))[1:4]
            joined: list[Any] = [
                None if each[0] is None else np.concatenate(each) for each in columns
            ]
            merged.append(Gradient(first.table, *joined)._replace(lr=rest[-1].lr))
    return merged
