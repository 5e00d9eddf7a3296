"""A pass over a store's rows that other requests may interrupt."""

from collections import deque

import numpy as np
from numpy.typing import NDArray


class Walk:
    """It yields each key that was there at its start exactly once, as some write left it.

    The store calls `set_aside` for rows that are about to move or go.
    """

    def __init__(self, count: int) -> None:
        self._next = 0
        self._is_aside = np.zeros(count, np.bool_)  # resident only where written
        self._aside: deque[NDArray[np.float32]] = deque()

    @property
    def is_over(self) -> bool:
        return self._next == self._is_aside.size and not self._aside

    def set_aside(self, slab: NDArray[np.float32], rows: NDArray[np.int64]) -> None:
        rows = np.unique(rows[(rows >= self._next) & (rows < self._is_aside.size)])
        if (rows := rows[~self._is_aside[rows]]).size:
            self._is_aside[rows] = True
            self._aside.append(slab[rows])

    def take(
        self, slab: NDArray[np.float32], count: int
    ) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        """Up to `count` rows, as a matrix and their numbers in it. Copy them within this turn."""
        stop = min(self._next + count, self._is_aside.size)
        if self._aside and (stop == self._next or sum(map(len, self._aside)) >= count):
            rows = np.concatenate(self._aside) if len(self._aside) > 1 else self._aside[0]
            self._aside = deque([rows[count:]] if len(rows) > count else [])
            return rows, np.arange(min(count, len(rows)))
        start, self._next = self._next, stop
        return slab, start + np.flatnonzero(~self._is_aside[start:stop])
