"""Caches results for the last few batches of keys, since a push usually repeats a pull's keys."""

import secrets
from collections import deque
from typing import Generic, TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

T = TypeVar("T")

_BATCHES = 12  # more than the steps that a trainer overlaps
KEYS_MIN = 512  # for a smaller batch, recomputing is as fast as a cache lookup
_KEYS_MAX = 1 << 18
_SEED = secrets.randbits(64)


class RecentBatches(Generic[T]):
    """A small first-in, first-out cache. Look an entry up by the result of `name`."""

    def __init__(self) -> None:
        self._entries: deque[tuple[object, T]] = deque(maxlen=_BATCHES)

    def cache_key(self, keys: NDArray[np.uint64], context: object) -> object:
        """Return the cache key for a batch, or None if the batch is too large to cache.

        It holds a 128-bit hash of the keys, which is faster than copying and comparing them.
        """
        if keys.size > _KEYS_MAX:
            return None
        return xxhash.xxh3_128_intdigest(keys.data, _SEED), context

    def get(self, name: object) -> T | None:
        for entry_name, value in tuple(self._entries):
            if entry_name == name:
                return value
        return None

    def put(self, name: object, value: T) -> None:
        if name is not None:
            self._entries.appendleft((name, value))

    def clear(self) -> None:
        self._entries.clear()
