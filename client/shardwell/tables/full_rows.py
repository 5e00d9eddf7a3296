"""Sends full rows to their shards. They are read as any rows are, by the planner."""

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.bundles import Floats, SetBundle
from shardwell.protocol.errors import (
    RELOCATED_CODES,
    InvalidInputError,
    ShardwellError,
    UnavailableError,
)
from shardwell.protocol.plans import Plan
from shardwell.runtime import buffers
from shardwell.runtime.jit import Ints, Vector, VectorOut, kernel
from shardwell.runtime.simd import address_of, copy_floats
from shardwell.runtime.threads import run_by_size
from shardwell.tables.inputs import Keys
from shardwell.tables.planner import KEY_WORK_BYTES, Planner, Queues
from shardwell.tables.routing import route
from shardwell.transport.fan_out import gather_outcomes


async def write_full_rows(
    planner: Planner, plan: Plan, sizes: NDArray[np.int64], keys: Keys, rows: Floats
) -> None:
    """Store flat rows of distinct keys, of which table `n` has the next `sizes[n]`.

    If this raises, some shards may have stored theirs. After a resize, it raises for the caller to
    send them all again, which does no harm because they are values and not gradients.
    """
    cluster = planner.connection.cluster
    layout, peers = cluster.layout, cluster.peers

    def route_rows() -> Queues:
        routing, routed = route(plan, sizes, keys, layout), buffers.flat(rows.size, np.float32)
        if routing.keys.size != keys.size or routing.words != rows.size:
            raise InvalidInputError("a write takes distinct keys, and one full row for each")
        _place_rows(rows, sizes, plan.widths, routing.offsets, routed)
        return {
            shard: [SetBundle(piece) for piece in planner.split_bundle(bundle)]
            for shard, bundle, _ in routing.bundles(routed)
        }

    queues = await run_by_size(KEY_WORK_BYTES * keys.size + rows.nbytes, route_rows)

    async def send(shard: int) -> None:
        for request in queues[shard]:
            await peers[shard].call(request)

    _, failures = await gather_outcomes({shard: send(shard) for shard in queues})
    if failures:
        raise max(failures.values(), key=_severity)


def _severity(error: ShardwellError) -> tuple[bool, bool]:
    """Rank first an error that leaves a write's outcome unknown, and last that of a resize."""
    return isinstance(error, UnavailableError), error.code not in RELOCATED_CODES


@kernel
def _place_rows(rows: Vector, sizes: Ints, widths: Ints, offsets: Ints, out: VectorOut) -> None:
    """Copy row `i` to `out[offsets[i]:]`, bit for bit, which `routing.combine` does not for NaN."""
    start, source = 0, address_of(rows)
    for table in range(sizes.size):
        for i in range(start, start + sizes[table]):
            copy_floats(address_of(out) + 4 * offsets[i], source, widths[table])
            source += 4 * widths[table]
        start += sizes[table]
