"""A checked copy of one push, and several merged into one per table."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardwell.protocol.arrays import as_keys, as_values, require_finite, require_shape
from shardwell.protocol.requests import RowWrite
from shardwell.tables import DenseTable, SparseTable


class Gradient(NamedTuple):
    table: Any  # a SparseTable if there are keys, else a DenseTable
    keys: NDArray[np.uint64] | None
    values: NDArray[np.float32]

    @property
    def arguments(self) -> tuple[NDArray[Any], ...]:
        return (self.values,) if self.keys is None else (self.keys, self.values)

    def by_shard(self) -> dict[int, RowWrite]:
        return self.table._writes(*self.arguments)  # type: ignore[no-any-return]


def sparse_gradient(table: SparseTable, keys: ArrayLike, grads: ArrayLike) -> Gradient:
    keys, grads, dim = as_keys(keys), as_values(grads), table.spec.dim
    require_shape(grads, (*keys.shape, dim), table.name)
    require_finite(grads)
    return Gradient(table, keys.flatten(), grads.reshape(-1, dim).copy())


def dense_gradient(table: DenseTable, grads: ArrayLike) -> Gradient:
    grads = as_values(grads)
    require_shape(grads, table.spec.shape, table.name)
    require_finite(grads)
    return Gradient(table, None, grads.copy())


def merge(gradients: Iterable[Gradient]) -> list[Gradient]:
    """Sparse ones are only joined: a push sums a repeated key's."""
    by_table: dict[str, list[Gradient]] = {}
    for gradient in gradients:
        by_table.setdefault(gradient.table.name, []).append(gradient)
    merged = []
    for first, *rest in by_table.values():
        values = [first.values, *(each.values for each in rest)]
        if not rest:
            merged.append(first)
        elif first.keys is None:
            merged.append(first._replace(values=np.asarray(np.sum(values, axis=0))))
        else:
            keys = [each.keys for each in (first, *rest) if each.keys is not None]
            merged.append(Gradient(first.table, np.concatenate(keys), np.concatenate(values)))
    return merged
