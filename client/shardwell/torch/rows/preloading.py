"""Rows that were pulled ahead of the lookups that need them."""

import math
import time
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.layout import ShardLayout
from shardwell.protocol.plans import Plan, PlannedTable
from shardwell.tables.inputs import Keys
from shardwell.tables.routing import distinct, route
from shardwell.torch.rows.routed import routed_rows
from shardwell.torch.rows.store import Rows


class Preloaded:
    """The rows of one request, which serve any lookup whose keys are all among them.

    With a `lifetime_s`, they expire after that time or once they have served as many ids as were
    requested, so that a process which never steps does not serve them for ever.
    """

    def __init__(
        self, plan: Plan, sizes: list[int], ids: Keys, rows: Rows, lifetime_s: float | None = None
    ) -> None:
        self._plan = plan
        self._sizes = sizes
        self._ids = ids
        self._rows = rows
        self._expiry = math.inf if lifetime_s is None else time.monotonic() + lifetime_s
        self._ids_left = None if lifetime_s is None else dict(zip(plan.tables, sizes, strict=True))

    def serve(self, plan: Plan, sizes: list[int], ids: Keys, layout: ShardLayout) -> Rows | None:
        is_alike = sizes == self._sizes and plan.text == self._plan.text
        is_same = is_alike and np.array_equal(ids, self._ids)
        rows = self._rows if is_same else self._select(plan, sizes, ids, layout)
        if rows is None or (ids_left := self._ids_left) is None:
            return rows
        if time.monotonic() > self._expiry or any(
            size and ids_left[table] <= 0 for table, size in zip(plan.tables, sizes, strict=True)
        ):
            return None
        for table, size in zip(plan.tables, sizes, strict=True):
            ids_left[table] -= size
        return rows

    @cached_property
    def _by_table(self) -> dict[PlannedTable, tuple[Keys, NDArray[np.int64]]]:
        rows, spans = self._rows, spans_of(self._rows.sizes.tolist())
        return {
            table: (rows.keys[span], rows.offsets[span])
            for table, span in zip(self._plan.tables, spans, strict=True)
        }

    def _select(self, plan: Plan, sizes: list[int], ids: Keys, layout: ShardLayout) -> Rows | None:
        if not all(table in self._by_table for table in plan.tables):
            return None
        rows = routed_rows(route(plan, np.array(sizes, np.int64), ids, layout), self._rows.values)
        wanted_keys, table_offsets = rows.keys, []
        for table, span in zip(plan.tables, spans_of(rows.sizes.tolist()), strict=True):
            keys, offsets = self._by_table[table]
            if not np.array_equal(keys, wanted_keys[span]):
                numbers = distinct(np.concatenate([keys, wanted_keys[span]])).inverse[keys.size :]
                if numbers.max(initial=-1) >= keys.size:
                    return None
                offsets = offsets[numbers]
            table_offsets.append(offsets)
        rows.offsets = np.concatenate(table_offsets)
        return rows


def spans_of(sizes: list[int]) -> list[slice]:
    """Return the slices of consecutive runs of these sizes."""
    return [slice(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]
