"""A cache whose entries have sizes, for what is worked out once per set of tables."""

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Cache(dict[K, V]):
    """It is read as a dictionary, and starts again empty once it is full."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._used = 0

    def keep(self, key: K, value: V, size: int) -> V:
        if not self or self._used + size > self._capacity:
            self.clear()
            self._used = 0
        self._used += size
        self[key] = value
        return value
