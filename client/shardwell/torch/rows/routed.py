"""Rows and gradients in the order of the shards, as requests carry them."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.bundles import Floats
from shardwell.protocol.layout import ShardLayout
from shardwell.protocol.plans import Plan
from shardwell.runtime import buffers
from shardwell.tables.inputs import Keys
from shardwell.tables.planner import Planner
from shardwell.tables.routed_push import RoutedPush
from shardwell.tables.routing import Routing, combine, route
from shardwell.torch.rows.pooling import ADDRESS, ITEMS, STRIDE
from shardwell.torch.rows.store import Gradients, Rows


def routed_rows(routing: Routing, values: Callable[[], Floats]) -> Rows:
    """Return the `Rows` of a routing, given its flat rows."""

    def keys() -> Keys:
        return routing.keys[routing.places[: routing.keys.size]]

    return Rows(values, routing.offsets, routing.inverse, routing.sizes.sum(0), keys, routing)


def routed_push(gradients: Gradients, planner: Planner) -> RoutedPush:
    """Copy gradients into a push, which is not yet checked to be finite."""
    routing = gradients.rows and gradients.rows.origin
    if isinstance(routing, Routing) and planner.is_current(routing):
        size, values = routing.keys.size, buffers.flat(routing.words, np.float32)
        numbers = _numbers(size.bit_length())[:size]
        is_finite = combine(gradients.runs, numbers, routing.offsets, False, values)
        push = RoutedPush(routing, values, is_finite, rates=gradients.rates)
        if gradients.counts is not None:
            push.counts = np.empty_like(gradients.counts)
            push.counts[routing.places[:size]] = gradients.counts
        return push
    plan = planner.connection.plan(tuple(dict.fromkeys(gradients.tables)))
    return routed_by(gradients, plan, planner.connection.cluster.layout)


def routed_by(gradients: Gradients, plan: Plan, layout: ShardLayout) -> RoutedPush:
    """Route gradients anew. The plan has their tables in the same order, and perhaps others."""
    totals = dict.fromkeys(plan.order, 0)
    for table, size in zip(gradients.tables, gradients.sizes.tolist(), strict=True):
        totals[table] += size
    routing = route(plan, np.array(list(totals.values())), gradients.keys(), layout)
    push = RoutedPush(routing, *routing.combine(gradients.runs, add=True))
    if gradients.counts is not None:
        push.counts = routing.combine_counts(gradients.counts)
    rates = dict(zip(gradients.tables, gradients.rates.tolist(), strict=True))
    push.rates = np.array([rates.get(table, np.nan) for table in plan.order])
    return push


def share_of(gradients: Gradients, rank: int, rank_count: int) -> Gradients:
    """Return the gradients of the keys that one of several ranks pushes, with a run for each."""
    keys, ends = gradients.keys(), gradients.sizes.cumsum()
    places = np.flatnonzero(ShardLayout.of_size(rank_count).owners(keys, 0) == rank)
    tables = np.searchsorted(ends, places, "right")
    runs = gradients.runs[tables]
    runs[:, ITEMS] = 1
    runs[:, ADDRESS] += (places - (ends - gradients.sizes)[tables]) * runs[:, STRIDE]
    return replace(
        gradients,
        sizes=np.bincount(tables, minlength=ends.size),
        runs=runs,
        rows=None,
        keys=lambda: keys[places],
        counts=None if gradients.counts is None else gradients.counts[places],
    )


@lru_cache(4)
def _numbers(bits: int) -> NDArray[np.int64]:
    return np.arange(1 << bits)
