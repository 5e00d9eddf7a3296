"""Scans all rows of a table, shard by shard, even while the cluster is being resized.

A key's position in scan order does not depend on which shard holds it. So if a resize interrupts
the scan of a shard, the keys that remain are those that the shard used to own, from its cursor on.
They are found by scanning all the new shards from that cursor, and filtering by the old layout.
"""

from collections.abc import AsyncIterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwell.cluster.connection import ClusterConnection
from shardwell.protocol.chunks import Chunk
from shardwell.protocol.errors import ShardwellError
from shardwell.protocol.layout import ShardLayout, without_epoch
from shardwell.protocol.requests import Scan
from shardwell.protocol.specs import DenseSpec

_NO_KEYS = np.empty(0, np.uint64)


class _PendingScan(NamedTuple):
    """Keys still to be scanned: those from position `cursor` on that pass all the `filters`.

    A filter is an earlier layout and a range of its shards. It passes the keys that those owned.
    """

    cursor: int
    filters: tuple[tuple[ShardLayout, range], ...]


async def scan_all(
    connection: ClusterConnection, request: Scan
) -> AsyncIterator[tuple[Chunk, NDArray[np.uint64]]]:
    """Send a scan to every shard, page by page. Yield chunks of rows, each with deleted keys."""
    spec = connection.opened_table(request.table).spec
    generation = without_epoch(connection.generation(request.table))
    blocks, pending = spec.blocks if isinstance(spec, DenseSpec) else 0, [_PendingScan(0, ())]
    while pending:
        scan, layout = pending.pop(), connection.cluster.layout
        shard, cursor = 0, scan.cursor
        while shard in layout.shards and layout is connection.cluster.layout:
            try:
                changes = {"generation": layout.with_epoch(generation), "cursor": cursor}
                page = await connection.call(shard, request.model_copy(update=changes))
            except ShardwellError as error:
                if error.code != "resized":
                    raise
                await connection.cluster.wait_for_new_layout(layout)
                break
            deleted = _NO_KEYS if page.deleted is None else page.deleted
            for number in range(len(page.arrays) // len(Chunk._fields)):
                chunk = Chunk(*(page.arrays[f"{number}.{field}"] for field in Chunk._fields))
                for old_layout, shards in scan.filters:
                    chunk = chunk.take(np.isin(old_layout.owners(chunk.keys, blocks), shards))
                    deleted = deleted[np.isin(old_layout.owners(deleted, blocks), shards)]
                yield chunk, deleted
                deleted = _NO_KEYS
            if page.cursor is None:
                shard, cursor = shard + 1, scan.cursor
            else:
                cursor = page.cursor
        # If a resize ended this pass early, one shard is partly scanned and the later ones are not.
        interrupted, unscanned = layout.shards[shard : shard + 1], layout.shards[shard + 1 :]
        for start, shards in ((scan.cursor, unscanned), (cursor, interrupted)):
            if shards:
                pending.append(_PendingScan(start, (*scan.filters, (layout, shards))))
