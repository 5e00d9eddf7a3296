"""Validates a caller's keys and rows, and converts them to the flat form that the planner takes."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardwell.protocol.arrays import as_keys, as_values, require_shape
from shardwell.protocol.bundles import Floats
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.layout import DENSE_BLOCK
from shardwell.protocol.optimizers import Optimizer, checked_rate
from shardwell.protocol.requests import Missing
from shardwell.protocol.specs import DenseSpec, SparseSpec, Spec
from shardwell.tables.show_click_counts import ShowClickCounts, counts_of

Keys = NDArray[np.uint64]


class PullInput(NamedTuple):
    """One table's part of a pull: flat keys, and the shape in which to return the rows.

    For a sparse table, `shape` is that of the caller's keys, and the result has one more axis.
    """

    keys: Keys
    shape: tuple[int, ...]


class PushInput(NamedTuple):
    """One table's part of a write: flat keys, each with a row of `values` and maybe of `counts`.

    `rate` is the learning rate for this push. NaN means the table's configured rate.
    """

    keys: Keys
    values: Floats
    counts: Floats | None = None
    rate: float = math.nan


def pull_input(spec: Spec, keys: ArrayLike | None) -> PullInput:
    """Validate the keys of a pull. A dense table takes None, and its keys are its block numbers."""
    if isinstance(spec, DenseSpec):
        if keys is not None:
            raise InvalidInputError(f"table {spec.name!r} is dense: give None in place of keys")
        return PullInput(np.arange(spec.blocks, dtype=np.uint64), spec.shape)
    if keys is None:
        raise InvalidInputError(f"table {spec.name!r} is sparse: it needs keys")
    keys = as_keys(keys)
    return PullInput(keys.reshape(-1), keys.shape)


def sparse_rows(
    spec: SparseSpec,
    keys: ArrayLike,
    values: ArrayLike,
    rate: float = math.nan,
    count_inputs: ShowClickCounts | None = None,
) -> PushInput:
    """Validate a write to a sparse table. For a set, `count_inputs` is None."""
    keys, values = as_keys(keys), as_values(values)
    require_shape(values, (*keys.shape, spec.dim), spec.name)
    counts = None
    if count_inputs is not None and (count_inputs or spec.counts):
        counts = counts_of(spec, keys, count_inputs)
    return PushInput(keys.reshape(-1), values.reshape(-1, spec.dim), counts, rate)


def dense_rows(spec: DenseSpec, values: ArrayLike, rate: float = math.nan) -> PushInput:
    """Validate a write to a dense table, and cut it into blocks, padding the last with zeros."""
    values = as_values(values)
    require_shape(values, spec.shape, spec.name)
    flat = values.reshape(-1)
    if padding := -flat.size % DENSE_BLOCK:
        flat = np.concatenate([flat, np.zeros(padding, np.float32)])
    return PushInput(
        np.arange(spec.blocks, dtype=np.uint64), flat.reshape(-1, DENSE_BLOCK), None, rate
    )


def checked_missing(missing: Missing) -> Missing:
    if missing not in ("initial", "zeros"):
        raise InvalidInputError(f"missing must be 'initial' or 'zeros', not {missing!r}")
    return missing


def rate_for(optimizer: Optimizer, lr: float | None, table: str) -> float:
    """Validate a push's learning rate. Return NaN if there is none."""
    return math.nan if lr is None else checked_rate(optimizer, lr, table)


def gradients_by_table(
    specs: list[Spec],
    grads: Mapping[str, object],
    lr: float | Mapping[str, float | None] | None,
    count_inputs: Mapping[str, Mapping[str, ArrayLike] | None],
) -> list[PushInput]:
    """Validate the arguments of `Client.push`, and return each table's part in `specs` order."""
    rates = lr if isinstance(lr, Mapping) else dict.fromkeys(() if lr is None else grads, lr)
    counts_by_table: dict[str, ShowClickCounts] = {}
    for setting, by_table in [("lr", rates), *count_inputs.items()]:
        if by_table is None:
            continue
        if not isinstance(by_table, Mapping):
            raise InvalidInputError(f"{setting} must map the names of tables to their values")
        if unknown_tables := by_table.keys() - grads.keys():
            raise InvalidInputError(
                f"{setting} names {unknown_tables.pop()!r}, which is not pushed to"
            )
        for name, values in by_table.items() if setting != "lr" else ():
            counts_by_table.setdefault(name, {})[setting] = values  # type: ignore[literal-required]
    parts = []
    for spec in specs:
        name = spec.name
        entry, rate = grads[name], rate_for(spec.applied_optimizer, rates.get(name), name)
        if isinstance(spec, DenseSpec):
            if name in counts_by_table:
                raise InvalidInputError(f"table {name!r} is dense: it keeps no shows or clicks")
            parts.append(dense_rows(spec, entry, rate))  # type: ignore[arg-type]
        elif isinstance(entry, tuple) and len(entry) == 2:
            parts.append(sparse_rows(spec, *entry, rate, counts_by_table.get(name, {})))
        else:
            raise InvalidInputError(f"table {name!r} is sparse: give it a tuple (keys, grads)")
    return parts
