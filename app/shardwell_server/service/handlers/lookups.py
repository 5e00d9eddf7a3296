"""Handles lookups, for callers that neither hash ids nor route keys.

The shard acts as a client, and fetches the rows from the shards that own them.
"""

import numpy as np

from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.model import checkpoint_in
from shardwell.protocol.plans import plan_of, plan_table
from shardwell.protocol.replies import LookupReply
from shardwell.protocol.requests import Lookup
from shardwell.protocol.specs import DenseSpec
from shardwell.runtime.threads import run_by_size
from shardwell.tables.hashing import hash_ids
from shardwell.tables.inputs import PullInput
from shardwell.tables.planner import Planner
from shardwell_server.service.context import RequestContext
from shardwell_server.service.dispatch import HandlerTable
from shardwell_server.service.tables import TableFinder

_HASH_WORK_BYTES = 1024  # hashing one id takes about as long as copying this many bytes


class LookupHandler:
    def __init__(self, tables: TableFinder, planner: Planner) -> None:
        self._tables = tables
        self._planner = planner

    def register(self, handlers: HandlerTable) -> None:
        handlers.add(self._look_up, Lookup)

    async def _look_up(self, request: Lookup, context: RequestContext) -> LookupReply:
        table = self._tables.find(request.table, None, context.version)
        if isinstance(spec := table.spec, DenseSpec):
            raise InvalidInputError(f"table {request.table!r} is dense: it has no keys to look up")
        if request.keys is not None:
            keys = request.keys
        else:
            assert request.slot is not None and request.ids is not None
            work_bytes = _HASH_WORK_BYTES * len(request.ids)
            keys = await run_by_size(work_bytes, hash_ids, request.slot, request.ids)
        # One plan asks for both, so that a row and its `found` flag are read at the same instant.
        rows = plan_table(spec, table.generation, "weights", request.missing)
        flags = plan_table(spec, table.generation, "exists")
        versions: list[str | None] = []
        values, exists = await self._planner.pull(
            plan_of((rows, flags)),
            [PullInput(keys, keys.shape)] * 2,
            lambda routing: self._planner.fetch(routing, versions.append, version=context.version),
        )
        context.served_version = versions[0] if keys.size else None
        checkpoint = checkpoint_in(context.served_version)
        return LookupReply(values, np.asarray(exists[..., 0] > 0), checkpoint)
