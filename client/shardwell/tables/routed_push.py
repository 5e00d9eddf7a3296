"""A write that is ready to send, with one row per distinct key, and the merging of such writes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.arrays import is_finite, not_finite
from shardwell.protocol.bundles import COUNT_COLUMNS, Bundle, Floats
from shardwell.protocol.counts import ONE_SHOW
from shardwell.protocol.errors import ClusterError
from shardwell.protocol.layout import ShardLayout
from shardwell.protocol.plans import Plan
from shardwell.runtime.simd import start_of
from shardwell.tables.routing import Routing, route


@dataclass(slots=True, eq=False)
class RoutedPush:
    """A routed write. It owns its arrays, so the caller is free to reuse the ones it gave.

    `values` are flat rows in the routing's order. `counts` and `rates` are as in `Bundle`.
    """

    routing: Routing
    values: Floats
    is_checked: bool = False  # known to be finite; code that changes `values` must reset this
    counts: Floats | None = None
    rates: NDArray[np.float64] | None = None

    def bundles(self) -> Iterator[tuple[int, Bundle, slice]]:
        return self.routing.bundles(self.values, self.counts, self.rates)

    def require_finite(self) -> None:
        """Raise an error that names the table, if any value is NaN or infinite."""
        if not self.is_checked and not is_finite(self.values):
            for _, bundle, run in self.bundles():
                for table, _, words in bundle.spans():
                    if not is_finite(self.values[run][words]):
                        raise not_finite(table.table)


def tables_in(bundles: Sequence[Bundle]) -> tuple[str, ...]:
    """Return the bundles' table names in order of appearance, but with dense tables last.

    Only the leading sparse tables of a request can be sent in half precision.
    """
    plans = dict.fromkeys(bundle.plan for bundle in bundles)
    is_dense = {table.table: table.blocks > 0 for plan in plans for table in plan.tables}
    return tuple(sorted(is_dense, key=is_dense.__getitem__))


def merge(
    bundles: Sequence[Bundle],
    plan: Plan,
    layout: ShardLayout,
    *,
    add: bool = True,
    first_rate: bool,
    counted: bool = False,
) -> RoutedPush:
    """Merge bundles into one write to the tables of `plan`, routed by `layout`.

    With `add`, a key's rows are summed in the order of the bundles. Otherwise its last row wins.
    The caller must check whether a sum has overflowed.

    With `first_rate`, each table takes the learning rate of the first bundle whose plan lists it.
    Otherwise it takes that of the last bundle that has keys for it.

    Set `counted` if any table keeps counts. Each occurrence of a key then counts as one show, even
    if no bundle carries counts.
    """
    indexes = _table_indexes(plan, bundles)
    sizes = np.concatenate([bundle.sizes for bundle in bundles])
    values = [bundle.values for bundle in bundles if bundle.values is not None]
    assert len(values) == len(bundles), "only writes are merged"
    # A span is one table's part of one bundle. Its rows are read in place, by memory address.
    spans_per_bundle = [bundle.sizes.size for bundle in bundles]
    widths, key_starts = plan.widths[indexes], _starts(sizes)
    origins = np.array(list(map(start_of, values))) - 4 * _starts([array.size for array in values])
    addresses = np.repeat(origins, spans_per_bundle) + 4 * _starts(sizes * widths)
    # The spans, and with them their keys, are put in the order of the plan's tables.
    order = np.argsort(indexes, kind="stable")
    items = np.repeat(key_starts[order] - _starts(sizes[order]), sizes[order])
    items += np.arange(items.size)

    keys = np.concatenate([bundle.keys for bundle in bundles])[items]
    totals = np.bincount(indexes, sizes, len(plan.tables)).astype(np.int64)
    routing = route(plan, totals, keys, layout)
    runs = np.stack([sizes, widths, addresses, 4 * widths], axis=1)[order]
    merged = RoutedPush(routing, *routing.combine(runs, add=add))
    if counted or any(bundle.counts is not None for bundle in bundles):
        merged.counts = routing.combine_counts(np.concatenate(list(map(counts_in, bundles)))[items])
    if any(bundle.rates is not None for bundle in bundles):
        rates = np.concatenate(list(map(_rates, bundles)))
        candidates = np.arange(sizes.size) if first_rate else np.flatnonzero(sizes)[::-1]
        tables, chosen = np.unique(indexes[candidates], return_index=True)
        merged.rates = np.full(len(plan.tables), np.nan)
        merged.rates[tables] = rates[candidates[chosen]]
    return merged


def _table_indexes(plan: Plan, bundles: Sequence[Bundle]) -> NDArray[np.int64]:
    """Return, for every table of every bundle in turn, that table's index in `plan`."""
    indexes = {(table.table, table.width, table.blocks): n for n, table in enumerate(plan.tables)}
    try:
        by_plan = {
            source: [indexes[table.table, table.width, table.blocks] for table in source.tables]
            for source in {bundle.plan for bundle in bundles}
        }
    except KeyError as error:
        detail = f"table {error.args[0][0]!r} has another shape than when these rows were pushed"
        raise ClusterError(detail, "table_replaced") from None
    return np.array([index for bundle in bundles for index in by_plan[bundle.plan]], np.int64)


def _starts(sizes: NDArray[np.int64] | list[int]) -> NDArray[np.int64]:
    return np.cumsum(sizes, dtype=np.int64) - sizes


def counts_in(bundle: Bundle) -> Floats:
    """Return a bundle's counts, which default to one show for each key."""
    if bundle.counts is None:
        return np.broadcast_to(ONE_SHOW, (bundle.keys.size, COUNT_COLUMNS))
    return bundle.counts


def _rates(bundle: Bundle) -> NDArray[np.float64]:
    return np.full(bundle.sizes.size, np.nan) if bundle.rates is None else bundle.rates
