"""A bounded cache for values that are cheap to recompute, such as plans and request headers."""

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class BoundedCache(dict[K, V]):
    """A dictionary that is cleared whenever the total size of its entries would pass `capacity`."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._used = 0

    def put(self, key: K, value: V, size: int) -> V:
        """Store `value` as an entry of the given size, and return it."""
        if not self or self._used + size > self._capacity:
            self.clear()
            self._used = 0
        self._used += size
        self[key] = value
        return value
