"""The `/v1` routes that pull, push and set rows, a table at a time, in JSON or version 1 frames.

The service knows rows only as bundles. This module converts these routes' requests to bundles,
and the flat rows that come back to their replies.
"""

import math
from collections.abc import Awaitable, Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol import replies, requests
from shardwell.protocol.bundles import Bundle, Floats, PullBundle, PushBundle, SetBundle
from shardwell.protocol.errors import ShardwellError
from shardwell.protocol.limits import KEYS_PER_REQUEST_MAX
from shardwell.protocol.model import checkpoint_in
from shardwell.protocol.plans import plan_of, plan_table
from shardwell.protocol.specs import DenseSpec
from shardwell_server.service.admission import too_many_keys
from shardwell_server.service.context import RequestContext
from shardwell_server.service.handlers.rows import pushed_but_not_pulled
from shardwell_server.service.requests import InvalidWrite, MultiPush
from shardwell_server.service.service import FindTable, Service
from shardwell_server.shard import table_writes
from shardwell_server.storage.table import Table


class _PullPart:
    """The pull of one table: its entry in a plan, its keys, and the shape of its answer."""

    def __init__(self, table: Table, pull: requests.Pull) -> None:
        planned = plan_table(table.spec, pull.generation, pull.select, pull.missing)
        self.planned = planned._replace(table=pull.table)  # the service adds the namespace
        self._shape: tuple[int, ...]
        if isinstance(table.spec, DenseSpec):
            if pull.select != "weights":
                raise table_writes.dense_has_no_keys(pull.table)
            positions = table_writes.dense_range(table, table.spec, pull, pull.stop)
            self.keys, self._shape = table_writes.blocks_in(positions), (len(positions),)
        else:
            self.keys = table_writes.sparse_keys(pull)
            self._shape = self.keys.size, planned.width
        self.words = self.keys.size * planned.width

    def to_answer(self, rows: Floats) -> NDArray[Any]:
        if self.planned.select == "exists":
            return rows > 0
        return rows[: math.prod(self._shape)].reshape(self._shape)  # less a last block's padding


class _BundledPulls:
    """Pulls of any number of tables as one bundle, so that all are read at the same instant."""

    def __init__(self, pulls: Sequence[requests.Pull], find_table: FindTable) -> None:
        self._parts, key_count = list[_PullPart](), 0
        for (
            pull
        ) in pulls:  # a few bytes name all of a dense table's blocks, so check as they add up
            self._parts.append(part := _PullPart(find_table(pull.table, pull.generation), pull))
            if (key_count := key_count + part.keys.size) > KEYS_PER_REQUEST_MAX:
                raise too_many_keys()
        keys = [part.keys for part in self._parts]
        self.bundle = Bundle(
            plan_of(tuple(part.planned for part in self._parts)),
            np.array([table_keys.size for table_keys in keys], np.int64),
            keys[0] if len(keys) == 1 else np.concatenate([np.empty(0, np.uint64), *keys]),
            sum(part.words for part in self._parts),
        )

    def split(self, rows: Floats) -> dict[str, NDArray[Any]]:
        """Cut the bundle's rows into the answer to each pull, named by the pull's number."""
        ends = accumulate(part.words for part in self._parts)
        return {
            str(number): part.to_answer(rows[end - part.words : end])
            for number, (part, end) in enumerate(zip(self._parts, ends, strict=True))
        }


async def _pull_one(
    service: Service, pull: requests.Pull, context: RequestContext
) -> replies.PullReply:
    answers = await _read(service, [pull], context)
    return replies.PullReply(answers["0"], checkpoint_in(context.served_version))


async def _pull_several(
    service: Service, request: requests.Pulls, context: RequestContext
) -> replies.MultiPullReply:
    answers = await _read(service, requests.pulls_in(request), context)
    return replies.MultiPullReply(answers, checkpoint_in(context.served_version))


async def _read(
    service: Service, pulls: Sequence[requests.Pull], context: RequestContext
) -> dict[str, NDArray[Any]]:
    bundled = _BundledPulls(pulls, await service.tables_for(PullBundle, context))
    return bundled.split(await service.handle(PullBundle(bundled.bundle), context))


async def _write_one(
    service: Service, write: requests.RowWrite, context: RequestContext
) -> replies.Done:
    kind = PushBundle if isinstance(write, requests.Push) else SetBundle
    find_table = await service.tables_for(kind, context)
    try:
        bundle = table_writes.bundle_of(find_table(write.table, write.generation), write)
    except ShardwellError as error:
        return await service.handle(InvalidWrite(error.to_problem()), context)
    await service.handle(kind(bundle), context)
    return replies.Done()


async def _push_several(
    service: Service, request: requests.Pushes, context: RequestContext
) -> replies.MultiPullReply:
    find_table = await service.tables_for(MultiPush, context)
    try:
        pulls = _BundledPulls(requests.pulls_in(request), find_table)
        bundles = [
            table_writes.bundle_of(find_table(push.table, push.generation), push)
            for push in request.unpacked()
        ]
    except ShardwellError as error:
        await service.handle(InvalidWrite(error.to_problem()), context)
        # That has not raised, so this is the retry of a push that was applied.
        if not request.pulls:
            return replies.MultiPullReply()
        try:
            return replies.MultiPullReply(await _read(service, requests.pulls_in(request), context))
        except ShardwellError as pull_error:
            raise pushed_but_not_pulled(pull_error) from pull_error
    push = MultiPush(bundles, pulls.bundle if request.pulls else None)
    return replies.MultiPullReply(pulls.split(await service.handle(push, context)))


ADAPTERS: dict[type, Callable[[Service, Any, RequestContext], Awaitable[replies.Reply]]] = {
    requests.Pull: _pull_one,
    requests.Pulls: _pull_several,
    requests.Push: _write_one,
    requests.Set: _write_one,
    requests.Pushes: _push_several,
}
