"""The shelves of several plain tables, which are read and trained with no Python for each.

A plain shelf has float32 rows of one segment, and no counts.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.bundles import Bundle, Floats
from shardwell.protocol.optimizers import Optimizer
from shardwell.protocol.plans import Plan
from shardwell.runtime.jit import DoubleRows, Int, Ints, Keys, VectorOut, kernel
from shardwell.runtime.recent import KEYS_MIN, RecentBatches
from shardwell.runtime.simd import address_of, copy_floats, int64_at, uint64_at
from shardwell_server.tables.rows import row_store
from shardwell_server.tables.rows.card import COUNT, KEY_WORDS, PULLED, PULLED_MISSING, WORDS
from shardwell_server.tables.rows.first_values import draw, recipes
from shardwell_server.tables.rows.index import ABSENT, row_at
from shardwell_server.tables.rows.row_store import NO_ROWS, Claim
from shardwell_server.tables.rows.rules import Updater
from shardwell_server.tables.rows.shelf import Shelf


class _Lookup(NamedTuple):
    """Its absent keys stay so for as long as the stores have as many `rows`."""

    found: NDArray[np.int64]
    absent: int
    rows: int


# A push usually has the keys of a recent pull. All tables share this, so it does not grow.
recent_lookups = RecentBatches[_Lookup]()


class PlainShelves:
    """For each of the plan's tables, its shelf and its optimizer; or None, to pass it over."""

    def __init__(self, plan: Plan, members: Sequence[tuple[Shelf, Optimizer] | None]) -> None:
        self._shelves = shelves = [member[0] if member else None for member in members]
        self._stores = [shelf.store if shelf else None for shelf in shelves]
        self.cards = np.array([store.cards[0] if store else 0 for store in self._stores], np.int64)
        self._widths = plan.widths
        self._blanks = np.array([_blank_of(shelf) for shelf in shelves], np.int64)
        segments = [shelf.segments[0] if shelf else None for shelf in shelves]
        self._first_values = recipes(segments)
        is_drawn = [table.missing == "initial" for table in plan.tables]
        self._for_absent = recipes(
            [s if d else None for s, d in zip(segments, is_drawn, strict=True)]
        )
        targets = [member[0].target(0, member[1]) if member else None for member in members]
        self._updater = Updater(targets, plan.widths)

    def find(self, bundle: Bundle, out: Floats = NO_ROWS) -> tuple[NDArray[np.int64], int]:
        """Each key's row number or ABSENT, and how many are absent. `out` gets the weights."""
        cards, sizes, keys = self.cards, bundle.sizes, bundle.keys
        if keys.size < KEYS_MIN:
            return row_store.find(cards, sizes, self._widths, keys, out)
        name = recent_lookups.name(keys, (row_store.numbering_of(cards), sizes.tobytes()))
        rows, known = _rows_in(cards), None if out.size else recent_lookups.get(name)
        if known is None or (known.absent and known.rows != rows):
            known = _Lookup(*row_store.find(cards, sizes, self._widths, keys, out), rows)
            recent_lookups.put(name, known)
        return known.found, known.absent

    def finish_read(
        self, bundle: Bundle, found: NDArray[np.int64], absent: int, out: Floats
    ) -> None:
        """After `find`: give absent keys their first weights, and count the pull."""
        sizes, keys = bundle.sizes, bundle.keys
        _finish_read(self.cards, self._for_absent, sizes, self._widths, keys, found, absent, out)

    def prepare_push(self, bundle: Bundle, grads: Floats, claim: Claim) -> Callable[[], None]:
        """Each table's keys must be distinct."""
        stores, cards, sizes, keys = self._stores, self.cards, bundle.sizes, bundle.keys
        found, absent = self.find(bundle)
        if absent:
            row_store.reserve(stores, cards, sizes, keys, found, claim)

        def apply() -> None:
            if absent:
                firsts = row_store.add(cards, sizes, keys, found)
                _start_rows(cards, firsts, self._first_values, self._blanks, self._widths)
            row_store.about_to_change(stores, cards, sizes, found)
            self._updater.run(sizes, found, grads, bundle.rates)

        return apply


def _blank_of(shelf: Shelf | None) -> int:
    """The address of a new row's state, or 0 if that is all zeros."""
    return shelf.blank.ctypes.data if shelf is not None and shelf.blank.any() else 0


@kernel
def _rows_in(cards: Ints) -> int:
    rows = 0
    for card in cards:
        rows += int64_at(card)[COUNT] if card else 0
    return rows


@kernel
def _finish_read(
    cards: Ints,
    first_values: DoubleRows,
    sizes: Ints,
    widths: Ints,
    keys: Keys,
    found: Ints,
    absent: Int,
    out: VectorOut,
) -> None:
    start, target = 0, address_of(out)
    for table in range(cards.size):
        card, width = cards[table], widths[table]
        if card:
            int64_at(card)[PULLED] += sizes[table]
            for i in range(sizes[table] if absent else 0):
                if found[start + i] == ABSENT:
                    draw(first_values, table, keys[start + i], target + 4 * width * i, width)
                    int64_at(card)[PULLED_MISSING] += 1
        start, target = start + sizes[table], target + 4 * width * sizes[table]


@kernel
def _start_rows(
    cards: Ints, firsts: Ints, first_values: DoubleRows, blanks: Ints, widths: Ints
) -> None:
    for table in range(cards.size):
        card, width = cards[table], widths[table]
        for number in range(firsts[table], int64_at(card)[COUNT] if card else 0):
            row = row_at(card, number)
            draw(first_values, table, uint64_at(row)[0], row + 4 * KEY_WORDS, width)
            if blanks[table]:
                state_words = int64_at(card)[WORDS] - KEY_WORDS - width
                copy_floats(row + 4 * (KEY_WORDS + width), blanks[table], state_words)
