"""Brings rows that were pulled early up to date, by pulling only those written since."""

from collections.abc import Callable
from concurrent.futures import Future

import numpy as np
import xxhash
from numpy.typing import NDArray

from shardwell.cache.slots import copy_rows
from shardwell.protocol.bundles import Floats
from shardwell.protocol.plans import PLANNED_TABLES_MAX, Plan
from shardwell.runtime.cache import BoundedCache
from shardwell.runtime.jit import (
    Bytes,
    BytesOut,
    IntRows,
    Ints,
    IntsOut,
    Keys,
    KeysOut,
    inlined,
    kernel,
    mix,
)
from shardwell.tables.planner import Planner
from shardwell.tables.routing import Routing

_BITS_PER_KEY = 32  # a key that is taken for a written one is only pulled again
_salts = BoundedCache[Plan, NDArray[np.uint64]](PLANNED_TABLES_MAX)


class Patch:
    """The second pull of rows that a step has written. It starts at once, behind any held push."""

    def __init__(
        self,
        early: Routing,
        writes: list[Routing],
        planner: Planner,
        start_pull: Callable[[Routing], Future[Floats]],
    ) -> None:
        bits = _BITS_PER_KEY * sum(routing.keys.size for routing in writes)
        marks = np.zeros(1 << (bits // 8).bit_length(), np.uint8)
        for routing in writes:
            _mark(routing.keys, routing.sizes, _salts_of(routing.plan), marks)
        keys, targets = np.empty_like(early.keys), np.empty(early.keys.size, np.int64)
        self._sizes = early.sizes.sum(0)
        count = _choose(
            marks, _salts_of(early.plan), early.keys, early.places, early.offsets,
            self._sizes, keys, targets,
        )  # fmt: skip
        self._targets = targets[:count]
        self._routing = planner.route_uncached(early.plan, self._sizes.tolist(), keys[:count])
        self._rows = start_pull(self._routing)

    def apply(self, rows: Floats) -> None:
        routing, fresh = self._routing, self._rows.result()
        copy_rows(fresh, routing.offsets, self._sizes, routing.plan.widths, self._targets, rows)


def _salts_of(plan: Plan) -> NDArray[np.uint64]:
    """Return a salt for each table, since tables often have the same ids."""
    if (salts := _salts.get(plan)) is None:
        hashes = [xxhash.xxh3_64_intdigest(table.table.encode()) for table in plan.tables]
        salts = _salts.put(plan, np.array(hashes, np.uint64), len(hashes))
    return salts


@inlined
def _place(key: np.uint64, salt: np.uint64, size: int) -> tuple[np.uint64, np.uint8]:
    bits = mix(key ^ salt)
    return (bits >> np.uint64(3)) & np.uint64(size - 1), np.uint8(
        1 << np.int64(bits & np.uint64(7))
    )


@kernel
def _mark(keys: Keys, sizes: IntRows, salts: Keys, marks: BytesOut) -> None:
    start = 0
    for shard in range(sizes.shape[0]):
        for table in range(sizes.shape[1]):
            for i in range(start, start + sizes[shard, table]):
                byte, bit = _place(keys[i], salts[table], marks.size)
                marks[byte] |= bit
            start += sizes[shard, table]


@kernel
def _choose(
    marks: Bytes,
    salts: Keys,
    keys: Keys,
    places: Ints,
    offsets: Ints,
    sizes: IntsOut,
    chosen: KeysOut,
    targets: IntsOut,
) -> int:
    """List the marked keys, and where their rows belong. Return how many there are.

    `sizes` counts each table's keys, and afterwards its chosen ones.
    """
    start = count = 0
    for table in range(sizes.size):
        stop, first_chosen = start + sizes[table], count
        for n in range(start, stop):
            byte, bit = _place(keys[places[n]], salts[table], marks.size)
            if marks[byte] & bit:
                chosen[count], targets[count] = keys[places[n]], offsets[n]
                count += 1
        start, sizes[table] = stop, count - first_chosen
    return count
