"""A caller's keys and rows for one table, checked, and in the one form that the planner takes."""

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
from shardwell.tables.sightings import Sightings, counts_of

Keys = NDArray[np.uint64]


class Wanted(NamedTuple):
    """Flat keys, and the shape of the answer. A sparse table's has one more axis, for the row."""

    keys: Keys
    shape: tuple[int, ...]


class Given(NamedTuple):
    """Flat keys, with a row of `values`, and perhaps of `counts`, for each."""

    keys: Keys
    values: Floats
    counts: Floats | None = None
    rate: float = math.nan


def wanted(spec: Spec, keys: ArrayLike | None) -> Wanted:
    if isinstance(spec, DenseSpec):
        if keys is not None:
            raise InvalidInputError(f"table {spec.name!r} is dense: give None in place of keys")
        return Wanted(np.arange(spec.blocks, dtype=np.uint64), spec.shape)
    if keys is None:
        raise InvalidInputError(f"table {spec.name!r} is sparse: it needs keys")
    keys = as_keys(keys)
    return Wanted(keys.reshape(-1), keys.shape)


def sparse_rows(
    spec: SparseSpec,
    keys: ArrayLike,
    values: ArrayLike,
    rate: float = math.nan,
    seen: Sightings | None = None,
) -> Given:
    """With `seen`, which may be empty, they are gradients."""
    keys, values = as_keys(keys), as_values(values)
    require_shape(values, (*keys.shape, spec.dim), spec.name)
    counts = counts_of(spec, keys, seen) if seen or (spec.counts and seen is not None) else None
    return Given(keys.reshape(-1), values.reshape(-1, spec.dim), counts, rate)


def dense_rows(spec: DenseSpec, values: ArrayLike, rate: float = math.nan) -> Given:
    values = as_values(values)
    require_shape(values, spec.shape, spec.name)
    flat = values.reshape(-1)
    if padding := -flat.size % DENSE_BLOCK:
        flat = np.concatenate([flat, np.zeros(padding, np.float32)])
    return Given(np.arange(spec.blocks, dtype=np.uint64), flat.reshape(-1, DENSE_BLOCK), None, rate)


def checked_missing(missing: Missing) -> Missing:
    if missing not in ("initial", "zeros"):
        raise InvalidInputError(f"missing must be 'initial' or 'zeros', not {missing!r}")
    return missing


def rate_for(optimizer: Optimizer, lr: float | None, table: str) -> float:
    return math.nan if lr is None else checked_rate(optimizer, lr, table)


def gradients_by_table(
    specs: list[Spec],
    grads: Mapping[str, object],
    lr: float | Mapping[str, float | None] | None,
    seen: Mapping[str, Mapping[str, ArrayLike] | None],
) -> list[Given]:
    """The arguments of the client's `push`."""
    rates = lr if isinstance(lr, Mapping) else dict.fromkeys(() if lr is None else grads, lr)
    sightings: dict[str, Sightings] = {}
    for setting, by_table in [("lr", rates), *seen.items()]:
        if by_table is None:
            continue
        if not isinstance(by_table, Mapping):
            raise InvalidInputError(f"{setting} must map the names of tables to their values")
        if strangers := by_table.keys() - grads.keys():
            raise InvalidInputError(f"{setting} names {strangers.pop()!r}, which is not pushed to")
        for name, values in by_table.items() if setting != "lr" else ():
            sightings.setdefault(name, {})[setting] = values  # type: ignore[literal-required]
    given = []
    for spec in specs:
        name = spec.name
        own, rate = grads[name], rate_for(spec.applied_optimizer, rates.get(name), name)
        if isinstance(spec, DenseSpec):
            if name in sightings:
                raise InvalidInputError(f"table {name!r} is dense: it keeps no shows or clicks")
            given.append(dense_rows(spec, own, rate))  # type: ignore[arg-type]
        elif isinstance(own, tuple) and len(own) == 2:
            given.append(sparse_rows(spec, *own, rate, sightings.get(name, {})))
        else:
            raise InvalidInputError(f"table {name!r} is sparse: give it a tuple (keys, grads)")
    return given
