"""Handles reads and writes of this shard's rows."""

from collections.abc import Awaitable, Iterable
from typing import Any, NoReturn

import numpy as np

from shardwell.protocol import replies, requests, shard_requests
from shardwell.protocol.bundles import Floats, PullBundle, PushBundle, SetBundle
from shardwell.protocol.errors import (
    RELOCATED_CODES,
    ClusterError,
    PartialWriteError,
    ShardwellError,
    from_problem,
)
from shardwell_server.coordinator import table_jobs
from shardwell_server.service.context import RequestContext
from shardwell_server.service.dispatch import HandlerTable
from shardwell_server.service.recalls import RecallManager
from shardwell_server.service.requests import InvalidWrite, MultiPush
from shardwell_server.serving.versions import VersionManager
from shardwell_server.shard.records import PushSequence
from shardwell_server.wal.commit_pipeline import CommitPipeline

_NO_ROWS = np.empty(0, np.float32)


class RowHandlers:
    """`versions` is None unless the shard is read-only."""

    def __init__(
        self, pipeline: CommitPipeline, versions: VersionManager | None, recalls: RecallManager
    ) -> None:
        self._pipeline = pipeline
        self._recalls = recalls
        self._shard = pipeline.shard
        self._versions = versions

    def register(self, handlers: HandlerTable) -> None:
        handlers.add(self._pull if self._versions is None else self._pull_version, PullBundle)
        handlers.add(self._push, PushBundle, MultiPush, follow_up=self._pull_after_push)
        handlers.add(self._set, SetBundle, follow_up=self._answer_no_rows)
        handlers.add(self._delete, requests.Delete)
        handlers.add(self._commit, requests.Restore)
        handlers.add(self._reject, InvalidWrite)
        handlers.add(self._changes, requests.Changes)
        handlers.add(self._describe, requests.DescribeRows)
        handlers.add(self._digest, shard_requests.DigestPart)

    def _pull(self, request: PullBundle, _: RequestContext) -> Awaitable[Floats]:
        return self._shard.pull(request.bundle, request.into)

    async def _pull_version(self, request: PullBundle, context: RequestContext) -> Floats:
        assert self._versions is not None
        request.version = request.version or context.version
        rows = await self._versions.pull(request)
        context.served_version = request.version
        return rows

    def _push(
        self, request: PushBundle | MultiPush, context: RequestContext
    ) -> Awaitable[replies.Reply]:
        if (pull := request.then_pull) is not None:  # a bad pull must not leave the push applied
            self._shard.catalog.table_set_for(pull.plan).check_keys(pull)
        if isinstance(request, PushBundle) and request.bundle.plan.has_tokens:
            return self._commit_recalled(request, request.bundle.plan.names, context)
        record = request if isinstance(request, PushBundle) else PushSequence(request.bundles)
        return self._pipeline.commit(record, context.write_id, wait_forever=False)

    async def _pull_after_push(self, request: PushBundle | MultiPush, _: RequestContext) -> Floats:
        if request.then_pull is None:
            return _NO_ROWS
        into = request.into if isinstance(request, PushBundle) else None
        try:
            return await self._shard.pull(request.then_pull, into, wait_forever=True)
        except ShardwellError as error:
            raise pushed_but_not_pulled(error) from error

    def _set(self, request: SetBundle, context: RequestContext) -> Awaitable[replies.Reply]:
        plan = request.bundle.plan
        if plan.has_tokens and not plan.is_full:
            return self._commit_recalled(request, plan.names, context)
        return self._commit(request, context)

    def _delete(self, request: requests.Delete, context: RequestContext) -> Awaitable[object]:
        return self._commit_recalled(request, [request.table], context)

    async def _commit_recalled(
        self, record: requests.Record[Any], tables: Iterable[str], context: RequestContext
    ) -> replies.Reply:
        """Commit a change to rows that a trainer may have cached."""
        async with self._recalls.for_change(tables):
            return await self._commit(record, context)

    def _commit(
        self, record: requests.Record[Any], context: RequestContext
    ) -> Awaitable[replies.Reply]:
        return self._pipeline.commit(record, context.write_id, wait_forever=False)

    async def _answer_no_rows(self, *_: object) -> Floats:
        return _NO_ROWS

    async def _reject(self, request: InvalidWrite, _: RequestContext) -> NoReturn:
        raise from_problem(request.problem)

    def _changes(
        self, request: requests.Changes, _: RequestContext
    ) -> Awaitable[replies.ChangesReply]:
        address = request.table, request.generation
        return self._shard.read("changes", *address, lambda table: table.changes(request.since))

    def _describe(self, request: requests.DescribeRows, _: RequestContext) -> Awaitable[object]:
        return table_jobs.describe(self._shard, request)

    def _digest(
        self, request: shard_requests.DigestPart, _: RequestContext
    ) -> Awaitable[replies.Digest]:
        return table_jobs.digest(self._pipeline, request)


def pushed_but_not_pulled(cause: ShardwellError) -> ShardwellError:
    """Build the error for a push that was applied, though the pull that it carried failed."""
    if cause.code in RELOCATED_CODES:
        detail = "the push was applied, and the keys of the pull have since moved"
        return ClusterError(detail, "pull_moved")
    return PartialWriteError(f"the push was applied, but the pull after it failed: {cause}")
