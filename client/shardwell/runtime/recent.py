"""Remembers work done on the last few batches of keys: a push usually has a recent pull's."""

import secrets
from collections import deque
from typing import Generic, TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

T = TypeVar("T")

_BATCHES = 12  # more than the steps that a trainer overlaps
KEYS_MIN = 512  # fewer are worked out again as quickly as they are recognised
_KEYS_MAX = 1 << 18
_SEED = secrets.randbits(64)


class RecentBatches(Generic[T]):
    def __init__(self) -> None:
        self._entries: deque[tuple[object, T]] = deque(maxlen=_BATCHES)

    def name(self, keys: NDArray[np.uint64], context: object) -> object:
        """A 128-bit hash stands for the keys: it is quicker than a copy and a comparison."""
        if keys.size > _KEYS_MAX:
            return None
        return xxhash.xxh3_128_intdigest(keys.data, _SEED), context

    def get(self, name: object) -> T | None:
        for known, value in tuple(self._entries):
            if known == name:
                return value
        return None

    def put(self, name: object, value: T) -> None:
        if name is not None:
            self._entries.appendleft((name, value))

    def clear(self) -> None:
        self._entries.clear()
