"""Stores complete rows, with their optimizer state and counts, on the shards that own them."""

from functools import partial

from shardwell.protocol.chunks import Chunk
from shardwell.protocol.layout import ShardLayout
from shardwell.protocol.requests import Restore
from shardwell.protocol.specs import DenseSpec, Spec
from shardwell.runtime.threads import in_thread
from shardwell.transport.cluster import Cluster
from shardwell.transport.fan_out import gather_replies


async def restore_chunk(
    cluster: Cluster,
    spec: Spec,
    generation: str,
    chunk: Chunk,
    shape: tuple[int, ...] | None = None,
) -> None:
    """Send a chunk to its shards. This is idempotent, so it is repeated after a resize.

    `shape` is that of the dense table which the rows come from, if it is not this table's.
    """

    async def send() -> None:
        layout, peers = cluster.layout, cluster.peers
        if shape:
            shares = dict.fromkeys(layout.shards, chunk)
        else:
            shares = await in_thread(_split, chunk, spec, layout)
        request = partial(Restore, spec.name, generation=layout.with_epoch(generation), shape=shape)
        await gather_replies({n: peers[n].call(request(*share)) for n, share in shares.items()})

    await cluster.retry_across_resizes(send)


def _split(chunk: Chunk, spec: Spec, layout: ShardLayout) -> dict[int, Chunk]:
    blocks = spec.blocks if isinstance(spec, DenseSpec) else 0
    return chunk.split(layout.owners(chunk.keys, blocks))
