"""What a cache reports."""

from dataclasses import dataclass


@dataclass
class CacheStats:
    """A trainer's cache so far. A key counts once in each lookup, however often it is repeated.

    `rows` and `bytes` are what the cache holds now. The others only grow.
    """

    hits: int = 0
    misses: int = 0
    rows: int = 0
    bytes: int = 0
    rows_written: int = 0
    bytes_written: int = 0
    bytes_fetched: int = 0

    @property
    def hit_rate(self) -> float:
        """The share of keys that needed no fetch, or 0 before the first lookup."""
        return self.hits / max(1, self.hits + self.misses)
