"""Lookups for callers that neither hash nor route: this shard fetches from the keys' owners."""

import numpy as np

from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.plans import plan_of, planned
from shardwell.protocol.replies import LookedUp
from shardwell.protocol.requests import Lookup
from shardwell.protocol.specs import DenseSpec
from shardwell.runtime.threads import by_size
from shardwell.tables.hashing import hash_ids
from shardwell.tables.inputs import Wanted
from shardwell.tables.planner import Planner
from shardwell_server.shard.shard import Shard

_HASH_WORK_BYTES = 1024  # for each id


async def look_up(shard: Shard, planner: Planner, request: Lookup) -> LookedUp:
    """On a read-only shard, the answer has the id of its version."""
    table = shard.to_pull(request.table, None)
    if isinstance(spec := table.spec, DenseSpec):
        raise InvalidInputError(f"table {request.table!r} is dense: it has no keys to look up")
    if request.keys is not None:
        keys = request.keys
    else:
        assert request.slot is not None and request.ids is not None
        work_bytes = _HASH_WORK_BYTES * len(request.ids)
        keys = await by_size(work_bytes, hash_ids, request.slot, request.ids)
    # One request to each owner, so that a row and its flag are of one instant.
    rows = planned(spec, table.generation, "weights", request.missing)
    flags = planned(spec, table.generation, "exists")
    versions: list[str | None] = []
    values, found = await planner.pull(
        plan_of((rows, flags)),
        [Wanted(keys, keys.shape)] * 2,
        lambda routing: planner.fetch(routing, versions.append),
    )
    return LookedUp(values, np.asarray(found[..., 0] > 0), versions[0] if keys.size else None)
