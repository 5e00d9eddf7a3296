"""Rows on their way to the shards: checked, one for each key, and grouped by shard."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.arrays import is_finite, not_finite
from shardwell.protocol.bundles import COUNT_COLUMNS, Bundle, Floats
from shardwell.protocol.counts import ONE_SHOW
from shardwell.protocol.errors import ClusterError
from shardwell.protocol.layout import Layout
from shardwell.protocol.plans import Plan
from shardwell.runtime.simd import start_of
from shardwell.tables.routing import Routing, route


@dataclass(slots=True, eq=False)
class Outgoing:
    """Its arrays are its own. `counts` and `rates` are as in a bundle."""

    routing: Routing
    values: Floats
    is_checked: bool = False  # found finite; whoever changes the values at will must unset it
    counts: Floats | None = None
    rates: NDArray[np.float64] | None = None

    def bundles(self) -> Iterator[tuple[int, Bundle, slice]]:
        return self.routing.bundles(self.values, self.counts, self.rates)

    def require_finite(self) -> None:
        if not self.is_checked and not is_finite(self.values):
            for _, bundle, run in self.bundles():
                for table, _, words in bundle.spans():
                    if not is_finite(self.values[run][words]):
                        raise not_finite(table.table)


def tables_in(bundles: Sequence[Bundle]) -> tuple[str, ...]:
    """In order of first sight, but with dense ones last, so that the others can be halved."""
    plans = dict.fromkeys(bundle.plan for bundle in bundles)
    is_dense = {each.table: each.blocks > 0 for plan in plans for each in plan.tables}
    return tuple(sorted(is_dense, key=is_dense.__getitem__))


def merge(
    bundles: Sequence[Bundle],
    plan: Plan,
    layout: Layout,
    *,
    add: bool = True,
    first_rate: bool,
    counted: bool = False,
) -> Outgoing:
    """Several writes as one of `plan`'s tables, in which a key's rows are summed in this order.

    With `first_rate`, a table gets the rate of the first bundle that names it. Without, it gets
    that of the last that has keys of it. If any table is `counted`, each occurrence of a key is a
    show even where no bundle has counts. A sum may overflow, which is for the caller to check.
    """
    numbers = _numbers_in(plan, bundles)
    sizes = np.concatenate([bundle.sizes for bundle in bundles])
    values = [bundle.values for bundle in bundles if bundle.values is not None]
    assert len(values) == len(bundles), "only writes are merged"
    # A span is one table's run in one bundle. Its rows are read where they are, by their address.
    spans = [bundle.sizes.size for bundle in bundles]
    widths, key_starts = plan.widths[numbers], _starts(sizes)
    origins = np.array([start_of(each) for each in values]) - 4 * _starts([v.size for v in values])
    addresses = np.repeat(origins, spans) + 4 * _starts(sizes * widths)
    # The spans, and with them their keys, are put in the order of the plan's tables.
    order = np.argsort(numbers, kind="stable")
    items = np.repeat(key_starts[order] - _starts(sizes[order]), sizes[order])
    items += np.arange(items.size)

    keys = np.concatenate([bundle.keys for bundle in bundles])[items]
    totals = np.bincount(numbers, sizes, len(plan.tables)).astype(np.int64)
    routing = route(plan, totals, keys, layout)
    runs = np.stack([sizes, widths, addresses, 4 * widths], axis=1)[order]
    merged = Outgoing(routing, *routing.combine(runs, add=add))
    if counted or any(bundle.counts is not None for bundle in bundles):
        merged.counts = routing.combine_counts(np.concatenate(list(map(counts_in, bundles)))[items])
    if any(bundle.rates is not None for bundle in bundles):
        rates = np.concatenate(list(map(_rates, bundles)))
        used = np.arange(sizes.size) if first_rate else np.flatnonzero(sizes)[::-1]
        tables, chosen = np.unique(numbers[used], return_index=True)
        merged.rates = np.full(len(plan.tables), np.nan)
        merged.rates[tables] = rates[used[chosen]]
    return merged


def _numbers_in(plan: Plan, bundles: Sequence[Bundle]) -> NDArray[np.int64]:
    """For each table of each bundle, its number in `plan`."""
    numbers = {(each.table, each.width, each.blocks): n for n, each in enumerate(plan.tables)}
    try:
        by_plan = {
            own: [numbers[each.table, each.width, each.blocks] for each in own.tables]
            for own in {bundle.plan for bundle in bundles}
        }
    except KeyError as error:
        detail = f"table {error.args[0][0]!r} has another shape than when these rows were pushed"
        raise ClusterError(detail, "table_replaced") from None
    return np.array([number for bundle in bundles for number in by_plan[bundle.plan]], np.int64)


def _starts(sizes: NDArray[np.int64] | list[int]) -> NDArray[np.int64]:
    return np.cumsum(sizes, dtype=np.int64) - sizes


def counts_in(bundle: Bundle) -> Floats:
    if bundle.counts is None:
        return np.broadcast_to(ONE_SHOW, (bundle.keys.size, COUNT_COLUMNS))
    return bundle.counts


def _rates(bundle: Bundle) -> NDArray[np.float64]:
    return np.full(bundle.sizes.size, np.nan) if bundle.rates is None else bundle.rates
