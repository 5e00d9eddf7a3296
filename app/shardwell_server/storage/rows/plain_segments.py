"""The fast path of pulls and pushes: one kernel call per phase, for any number of plain tables.

A plain table has one segment of float32 rows, and no counts. `descriptor` explains the kernels'
parameters.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.bundles import Bundle, Floats
from shardwell.protocol.optimizers import Optimizer
from shardwell.protocol.plans import Plan
from shardwell.rows.initial_values import draw, initializer_params
from shardwell.rows.rules import Updater
from shardwell.runtime.jit import DoubleRows, Int, Ints, Keys, VectorOut, kernel
from shardwell.runtime.recent import KEYS_MIN, RecentBatches
from shardwell.runtime.simd import address_of, copy_floats, int64_at, uint64_at
from shardwell_server.storage.rows import row_store
from shardwell_server.storage.rows.descriptor import COUNT, KEY_WORDS, PULLED, PULLED_MISSING, WORDS
from shardwell_server.storage.rows.index import ABSENT, row_at
from shardwell_server.storage.rows.row_segment import RowSegment
from shardwell_server.storage.rows.row_store import NO_ROWS, ReserveMemory


class _CachedLookup(NamedTuple):
    """The result of a lookup.

    Its absent keys stay absent while the stores have `row_count` rows.
    """

    rows: NDArray[np.int64]
    absent: int
    row_count: int


# A push usually has the keys of a recent pull. One cache for all tables bounds the memory.
recent_lookups = RecentBatches[_CachedLookup]()


class PlainSegments:
    """The plain tables of one plan.

    `members` has the segment and the optimizer of each of the plan's tables, or None for one that
    is not plain.
    """

    def __init__(self, plan: Plan, members: Sequence[tuple[RowSegment, Optimizer] | None]) -> None:
        self._segments = segments = [member[0] if member else None for member in members]
        self._stores = [segment.store if segment else None for segment in segments]
        self.descriptors = np.array(
            [store.descriptors[0] if store else 0 for store in self._stores], np.int64
        )
        self._widths = plan.widths
        self._initial_states = np.array(
            [_initial_state_address(segment) for segment in segments], np.int64
        )
        weight_groups = [segment.weight_groups[0] if segment else None for segment in segments]
        self._initializer_params = initializer_params(weight_groups)
        self._absent_key_params = initializer_params(
            [
                group if table.missing == "initial" else None
                for group, table in zip(weight_groups, plan.tables, strict=True)
            ]
        )
        targets = [member[0].target(0, member[1]) if member else None for member in members]
        self._updater = Updater(targets, plan.widths)

    def find(self, bundle: Bundle, out: Floats = NO_ROWS) -> tuple[NDArray[np.int64], int]:
        """Return each key's row number or ABSENT, and the number of absent keys.

        A pull passes `out` for the weights. A push does not, and may reuse a pull's lookup.
        """
        descriptors, sizes, keys = self.descriptors, bundle.sizes, bundle.keys
        if keys.size < KEYS_MIN:
            return row_store.find(descriptors, sizes, self._widths, keys, out)
        numbering = row_store.numbering_of(descriptors)
        cache_key = recent_lookups.cache_key(keys, (numbering, sizes.tobytes()))
        row_count = _total_rows(descriptors)
        lookup = None if out.size else recent_lookups.get(cache_key)
        if lookup is None or (lookup.absent and lookup.row_count != row_count):
            rows, absent = row_store.find(descriptors, sizes, self._widths, keys, out)
            lookup = _CachedLookup(rows, absent, row_count)
            recent_lookups.put(cache_key, lookup)
        return lookup.rows, lookup.absent

    def finish_read(
        self, bundle: Bundle, rows: NDArray[np.int64], absent: int, out: Floats
    ) -> None:
        """Complete a pull after `find`: give absent keys their initial weights, and count keys."""
        sizes, keys = bundle.sizes, bundle.keys
        _finish_read(
            self.descriptors, self._absent_key_params, sizes, self._widths, keys, rows, absent, out
        )

    def prepare_push(
        self, bundle: Bundle, grads: Floats, reserve_memory: ReserveMemory
    ) -> Callable[[], None]:
        """Reserve memory for a push, and return the function that applies it.

        Each table's keys must be distinct.
        """
        stores, descriptors, sizes, keys = self._stores, self.descriptors, bundle.sizes, bundle.keys
        rows, absent = self.find(bundle)
        if absent:
            row_store.reserve(stores, descriptors, sizes, keys, rows, reserve_memory)

        def apply() -> None:
            if absent:
                first_new_rows = row_store.add(descriptors, sizes, keys, rows)
                _initialize_rows(
                    descriptors,
                    first_new_rows,
                    self._initializer_params,
                    self._initial_states,
                    self._widths,
                )
            row_store.before_write(stores, descriptors, sizes, rows)
            self._updater.run(sizes, rows, grads, bundle.rates)

        return apply


def _initial_state_address(segment: RowSegment | None) -> int:
    """Return the address of a new row's optimizer state, or 0 if it is all zeros."""
    return (
        segment.initial_state.ctypes.data
        if segment is not None and segment.initial_state.any()
        else 0
    )


@kernel
def _total_rows(descriptors: Ints) -> int:
    row_count = 0
    for descriptor in descriptors:
        row_count += int64_at(descriptor)[COUNT] if descriptor else 0
    return row_count


@kernel
def _finish_read(
    descriptors: Ints,
    initializer_params: DoubleRows,
    sizes: Ints,
    widths: Ints,
    keys: Keys,
    rows: Ints,
    absent: Int,
    out: VectorOut,
) -> None:
    """Draw initial weights into `out` for the absent keys, and update the pull counters."""
    start, target = 0, address_of(out)
    for table in range(descriptors.size):
        descriptor, width = descriptors[table], widths[table]
        if descriptor:
            int64_at(descriptor)[PULLED] += sizes[table]
            for i in range(sizes[table] if absent else 0):
                if rows[start + i] == ABSENT:
                    draw(initializer_params, table, keys[start + i], target + 4 * width * i, width)
                    int64_at(descriptor)[PULLED_MISSING] += 1
        start, target = start + sizes[table], target + 4 * width * sizes[table]


@kernel
def _initialize_rows(
    descriptors: Ints,
    first_new_rows: Ints,
    initializer_params: DoubleRows,
    initial_states: Ints,
    widths: Ints,
) -> None:
    """Give each store's rows from `first_new_rows` on their initial weights and state."""
    for table in range(descriptors.size):
        descriptor, width = descriptors[table], widths[table]
        for number in range(
            first_new_rows[table], int64_at(descriptor)[COUNT] if descriptor else 0
        ):
            row = row_at(descriptor, number)
            draw(initializer_params, table, uint64_at(row)[0], row + 4 * KEY_WORDS, width)
            if initial_states[table]:
                state_words = int64_at(descriptor)[WORDS] - KEY_WORDS - width
                copy_floats(row + 4 * (KEY_WORDS + width), initial_states[table], state_words)
