"""The map from the keys of one step to the rows of a parameter's gradient."""

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.bundles import COUNT_COLUMNS, Floats
from shardwell.protocol.counts import CLICKS, ONE_SHOW, SHOWS
from shardwell.tables.inputs import Keys
from shardwell.tables.routing import distinct
from shardwell.torch.rows.store import Rows

_NO_KEYS = np.empty(0, np.uint64)


class Slots:
    """The slots of a step's keys: 0, 1, 2 and so on, in the order in which gradients arrive.

    In the usual step a table has one lookup, and its keys keep the numbers that they have in that
    lookup's `rows`. Nothing is then hashed or copied, here or for the push.
    """

    __slots__ = ("_keys", "count", "counts", "is_exposed", "rows", "table", "unused")

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.count = 0
        self.rows: Rows | None = None
        self.table = 0  # the number of the table in `rows`
        self.is_exposed = False  # whether user code may have kept a gradient in this order
        self.unused: NDArray[np.bool_] | None = None  # the first slots, after `zero_grad`
        # Slots, and a row of shows and clicks for each, by the call that they come from.
        self.counts: dict[object, tuple[NDArray[np.int64], Floats]] = {}
        self._keys = _NO_KEYS

    @property
    def keys(self) -> Keys:
        if (rows := self.rows) is not None and self._keys.size != self.count:
            self._keys = rows.keys[rows.sizes[: self.table].sum() :][: self.count]
        return self._keys

    def assign(self, keys: Keys) -> NDArray[np.int64]:
        """Return the slots of these distinct keys, adding those that are new."""
        if self.count:
            union = distinct(np.concatenate([self.keys, keys]))
            slots, keys = union.inverse[self.count :], union.keys
        else:
            slots = np.arange(keys.size)
        self._keys, self.count, self.rows = keys, keys.size, None
        if self.unused is not None:
            self.unused[slots[slots < self.unused.size]] = False
        return slots

    def zero(self) -> None:
        """Forget the gradient. The order stays if user code may yet put a gradient back."""
        if self.is_exposed:
            self.unused, self.counts = np.ones(self.count, np.bool_), {}
        elif self.count:
            self.clear()

    def total_counts(self, size: int) -> Floats:
        """Return the shows and clicks of the first `size` slots, as a push takes them."""
        totals = np.empty((size, COUNT_COLUMNS), np.float32)
        totals[:], totals[:, SHOWS] = ONE_SHOW, 0
        for slots, counts in self.counts.values():
            for column in (SHOWS, CLICKS):
                totals[:, column] += np.bincount(slots, counts[:, column], size)
        return totals
