"""Which shard holds what. Key `k` lives on shard `k % shards`; dense tables are cut here."""

from typing import NamedTuple

DENSE_BLOCK = 64  # values that are stored, placed and saved together


class Place(NamedTuple):
    shard: int
    shards: int


def dense_range(size: int, place: Place) -> range:
    """The flat positions that one shard holds: whole blocks, and perhaps none."""
    blocks = -(-size // DENSE_BLOCK)
    start, stop = (-(-blocks * edge // place.shards) for edge in (place.shard, place.shard + 1))
    return range(min(size, start * DENSE_BLOCK), min(size, stop * DENSE_BLOCK))
