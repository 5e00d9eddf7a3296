"""Remembers work done on the last few batches of keys: a push usually has a recent pull's."""

from collections import deque
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardwell.runtime import buffers
from shardwell.runtime.jit import Keys, kernel

T = TypeVar("T")

_BATCHES = 4
_KEYS_MAX = 1 << 18


class RecentBatches(Generic[T]):
    def __init__(self) -> None:
        self._entries: deque[tuple[object, NDArray[np.uint64], T]] = deque(maxlen=_BATCHES)

    def get(self, keys: NDArray[np.uint64], owner: object = None) -> T | None:
        for whose, seen, value in tuple(self._entries):
            if whose is owner and seen.size == keys.size and _same(seen, keys):
                return value
        return None

    def clear(self) -> None:
        self._entries.clear()

    def put(self, keys: NDArray[np.uint64], value: T, owner: object = None) -> None:
        if keys.size <= _KEYS_MAX:
            seen = buffers.empty(keys.shape, np.uint64)
            seen[:] = keys  # the caller may reuse its array
            self._entries.appendleft((owner, seen, value))


@kernel
def _same(left: Keys, right: Keys) -> bool:
    if left.size and left[0] != right[0]:  # as it nearly always is for another batch
        return False
    differences = np.uint64(0)
    for i in range(left.size):
        differences |= left[i] ^ right[i]
    return bool(differences == 0)
