"""The shelves of several plain tables, which are read and trained with no Python for each.

A plain shelf has float32 rows of one segment, and no counts.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.bundles import Bundle, Floats
from shardwell.protocol.optimizers import Optimizer
from shardwell.protocol.plans import Plan
from shardwell.runtime.jit import DoubleRows, Ints, Keys, VectorOut, kernel
from shardwell.runtime.recent import KEYS_MIN, RecentBatches
from shardwell.runtime.simd import address_of, copy_floats, int64_at, uint64_at
from shardwell_server.tables.rows import row_store
from shardwell_server.tables.rows.card import COUNT, KEY_WORDS, WORDS
from shardwell_server.tables.rows.first_values import draw, recipes
from shardwell_server.tables.rows.index import ABSENT, row_at
from shardwell_server.tables.rows.row_store import NO_ROWS, Claim
from shardwell_server.tables.rows.rules import Updater
from shardwell_server.tables.rows.shelf import Shelf

# A push usually has the keys of a recent pull. All tables share this, so it does not grow.
recent_lookups = RecentBatches[NDArray[np.int64]]()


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

    def read(self, bundle: Bundle, out: Floats) -> None:
        sizes, keys = bundle.sizes, bundle.keys
        found, absent = row_store.find(self.cards, sizes, self._widths, keys, out)
        if absent:
            _draw_absent(self.cards, self._for_absent, sizes, self._widths, keys, found, out)
        elif keys.size >= KEYS_MIN:
            recent_lookups.put(self._name(bundle), found)

    def find(self, bundle: Bundle) -> tuple[NDArray[np.int64], int]:
        """Each key's row number or ABSENT, and how many are absent."""
        keys = bundle.keys
        name = self._name(bundle) if keys.size >= KEYS_MIN else None
        if (known := recent_lookups.get(name)) is not None:
            return known, 0
        found, absent = row_store.find(self.cards, bundle.sizes, self._widths, keys, NO_ROWS)
        if not absent:
            recent_lookups.put(name, found)
        return found, absent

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

    def _name(self, bundle: Bundle) -> object:
        context = row_store.numbering_of(self.cards), bundle.sizes.tobytes()
        return recent_lookups.name(bundle.keys, context)


def _blank_of(shelf: Shelf | None) -> int:
    """The address of a new row's state, or 0 if that is all zeros."""
    return shelf.blank.ctypes.data if shelf is not None and shelf.blank.any() else 0


@kernel
def _draw_absent(
    cards: Ints,
    first_values: DoubleRows,
    sizes: Ints,
    widths: Ints,
    keys: Keys,
    found: Ints,
    out: VectorOut,
) -> None:
    start, target = 0, address_of(out)
    for table in range(cards.size):
        for i in range(start, start + sizes[table]):
            if cards[table] and found[i] == ABSENT:
                draw(first_values, table, keys[i], target, widths[table])
            target += 4 * widths[table]
        start += sizes[table]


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
