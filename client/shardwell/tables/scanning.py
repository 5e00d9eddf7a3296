"""Goes through all of a table's rows, shard by shard, also while the cluster is resized.

A key has the same position on every shard. So after a resize, the keys that were left of one shard
are those of its old share, from its cursor on, wherever they now are.
"""

from collections.abc import AsyncIterator
from typing import NamedTuple

import numpy as np

from shardwell.cluster.connection import Connection
from shardwell.protocol.chunks import Chunk
from shardwell.protocol.errors import ShardwellError
from shardwell.protocol.layout import Layout, unstamped
from shardwell.protocol.requests import Scan
from shardwell.protocol.specs import DenseSpec


class _Left(NamedTuple):
    """Keys that are still to be scanned: those from position `cursor` on that are in all `shares`.

    A share is the keys that some shards of an earlier layout held.
    """

    cursor: int
    shares: tuple[tuple[Layout, range], ...]


async def scan_all(
    connection: Connection, name: str, rows: int, *, state: bool
) -> AsyncIterator[Chunk]:
    spec, generation = connection.opened(name).spec, unstamped(connection.generation(name))
    blocks, work = spec.blocks if isinstance(spec, DenseSpec) else 0, [_Left(0, ())]
    while work:
        left, layout = work.pop(), connection.cluster.layout
        shard, cursor = 0, left.cursor
        while shard in layout.shards and layout is connection.cluster.layout:
            try:
                page = await connection.call(
                    shard, Scan(name, layout.stamped(generation), cursor, rows, state)
                )
            except ShardwellError as error:
                if error.code != "resized":
                    raise
                await connection.cluster.relocate(layout)
                break
            for number in range(len(page.arrays) // len(Chunk._fields)):
                chunk = Chunk(*(page.arrays[f"{number}.{each}"] for each in Chunk._fields))
                for earlier, shards in left.shares:
                    chunk = chunk.take(np.isin(earlier.owners(chunk.keys, blocks), shards))
                yield chunk
            if page.cursor is None:
                shard, cursor = shard + 1, left.cursor
            else:
                cursor = page.cursor
        # If a resize has ended the pass, one shard was cut off, and the later ones not begun.
        cut_off, not_begun = layout.shards[shard : shard + 1], layout.shards[shard + 1 :]
        for start, shards in ((left.cursor, not_begun), (cursor, cut_off)):
            if shards:
                work.append(_Left(start, (*left.shares, (layout, shards))))
