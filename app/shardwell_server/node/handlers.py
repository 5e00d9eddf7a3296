"""What a shard does with each kind of request, whether it came by HTTP or from this process."""

import asyncio
from collections.abc import Awaitable, Callable
from enum import Enum, auto
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwell.cluster.catalog import settled_survey
from shardwell.protocol import group_requests, replies, requests, resize_requests, shard_requests
from shardwell.protocol.bundles import Floats, PullBundle, PushBundle, SetBundle, StepBundle
from shardwell.protocol.errors import (
    MOVED,
    ClusterError,
    InvalidInputError,
    MemoryLimitError,
    PartialWriteError,
    ShardwellError,
)
from shardwell.protocol.requests import DataWrite, Request, Write, WriteId
from shardwell.protocol.routes import READ, ROUTES
from shardwell.runtime.threads import in_thread
from shardwell.tables.planner import held_version
from shardwell_server.checkpoints import attachments, channels, library, pieces
from shardwell_server.checkpoints.contents import Contents
from shardwell_server.cluster import table_jobs
from shardwell_server.node import lookups
from shardwell_server.replication.replica import Replica
from shardwell_server.resizing.participant import Participant
from shardwell_server.shard.changes import DONE
from shardwell_server.shard.version_1 import Asked

if TYPE_CHECKING:
    from shardwell_server.node.node import Node

Id = WriteId | None
Answer = Callable[["Node", Any, Id], Awaitable[Any]]
_NO_ROWS = np.empty(0, np.float32)


class Pace(Enum):
    AT_ONCE = auto()  # a read, or a write whose handler sees to it that it is done once
    QUICK = auto()  # done once, and waited for
    SLOW = auto()  # done once, and polled


class Handler(NamedTuple):
    answer: Answer
    pace: Pace
    writes: bool  # so a cluster that only serves refuses it
    is_for_any_replica: bool
    is_placed: bool  # whether it depends on where rows are, and so waits while a resize switches


HANDLERS: dict[type, Handler] = {}
_PLACED = (
    *(DataWrite, PullBundle, StepBundle, requests.Pull, requests.Pulls, requests.Scan),
    *(
        requests.Changes,
        requests.DescribeRows,
        shard_requests.DigestPart,
        group_requests.FromMember,
    ),
)


def _handles(
    *kinds: type[Request[Any]], pace: Pace | None = None, any_replica: bool = False
) -> Callable[[Answer], Answer]:
    def register(answer: Answer) -> Answer:
        for kind in kinds:
            usual = Pace.QUICK if issubclass(kind, DataWrite) else Pace.SLOW
            own = pace or (usual if issubclass(kind, Write) else Pace.AT_ONCE)
            writes = ROUTES[kind].scope > READ and kind is not shard_requests.StopShard
            HANDLERS[kind] = Handler(answer, own, writes, any_replica, issubclass(kind, _PLACED))
        return answer

    return register


# Rows.


@_handles(PullBundle)
def _pull(node: "Node", request: PullBundle, _: Id) -> Awaitable[Floats]:
    if node.follower is None:
        return node.shard.pull(request.bundle, request.into)
    return node.follower.versions.pull(request)


@_handles(PushBundle, SetBundle, pace=Pace.AT_ONCE)
async def _write(node: "Node", request: PushBundle | SetBundle, write_id: Id) -> Floats:
    """Rows are too large to remember for a retry, so they are read after each attempt."""
    commit = partial(node.journal.commit, request, write_id, patient=False)
    if isinstance(request, SetBundle) or (pull := request.then_pull) is None:
        await node.once(write_id, commit, slow=False)
        return _NO_ROWS

    def check_and_commit() -> Awaitable[replies.Reply]:
        node.shard.set_for(pull.plan).check_keys(pull)
        return commit()

    await node.once(write_id, check_and_commit, slow=False)
    try:
        return await node.shard.pull(pull, request.into, patient=True)
    except ShardwellError as error:
        raise _pushed_but_not_pulled(error) from error


@_handles(requests.Pull)
async def _pull_one(node: "Node", request: requests.Pull, _: Id) -> replies.Rows:
    (rows,), version = await _answer(node, [request], patient=False)
    return replies.Rows(rows, version)


@_handles(requests.Lookup)
def _look_up(node: "Node", request: requests.Lookup, _: Id) -> Awaitable[replies.LookedUp]:
    return lookups.look_up(node.shard, node.planner, request)


@_handles(requests.DescribeRows)
def _describe_rows(node: "Node", request: requests.DescribeRows, _: Id) -> Awaitable[object]:
    return table_jobs.describe(node.shard, request)


@_handles(requests.Pulls)
async def _pull_several(node: "Node", request: requests.Pulls, _: Id) -> replies.Pulled:
    return await _answer_pulls(node, request, patient=False)


@_handles(requests.Pushes, pace=Pace.AT_ONCE)
async def _push_several(node: "Node", request: requests.Pushes, write_id: Id) -> replies.Pulled:
    def check_and_commit() -> Awaitable[replies.Reply]:
        for pull in requests.pulls_in(request):
            bundle = Asked(node.shard, pull).bundle
            node.shard.set_for(bundle.plan).check_keys(bundle)
        return node.journal.commit(request, write_id, patient=False)

    await node.once(write_id, check_and_commit, slow=False)
    try:
        return await _answer_pulls(node, request, patient=True)
    except ShardwellError as error:
        raise _pushed_but_not_pulled(error) from error


@_handles(requests.Push, requests.Set, requests.Delete, requests.Restore)
@_handles(shard_requests.AddPart, shard_requests.DropPart)
@_handles(shard_requests.ConfigurePart)
def _commit(node: "Node", record: requests.Record[Any], write_id: Id) -> Awaitable[replies.Reply]:
    return node.journal.commit(record, write_id, patient=False)


@_handles(requests.Changes)
def _changes(node: "Node", request: requests.Changes, _: Id) -> Awaitable[replies.Changed]:
    address = request.table, request.generation
    return node.shard.read("changes", *address, lambda table: table.changes(request.since))


@_handles(requests.Scan)
async def _scan(node: "Node", request: requests.Scan, _: Id) -> replies.Scanned:
    shard, address = node.shard, (request.table, request.generation)
    table = shard.current(*address)
    async with shard.holding(table, table.page(request.cursor, request.rows)):
        return await shard.read("scan", *address, lambda table: table.scan(request))


# Groups.


@_handles(group_requests.Send, pace=Pace.QUICK)
def _send(node: "Node", request: group_requests.Send, _: Id) -> Awaitable[object]:
    return asyncio.create_task(node.groups.answer(request))  # its timeouts need one of its own


@_handles(group_requests.Join, group_requests.Heartbeat, group_requests.Leave)
@_handles(group_requests.Meet, group_requests.Receive)
@_handles(group_requests.Step, group_requests.StopStepping)
def _group(node: "Node", request: group_requests.FromMember[Any], _: Id) -> Awaitable[object]:
    return node.groups.answer(request)


@_handles(StepBundle)
def _step(node: "Node", request: StepBundle, _: Id) -> Awaitable[object]:
    return node.groups.answer(request.step, request)


# The cluster.


@_handles(requests.CreateTable, requests.DropTable, requests.Configure, requests.Clear)
@_handles(requests.Shrink, requests.Adopt, requests.AdoptIfNew)
@_handles(requests.Save, requests.Load, requests.DeleteCheckpoint)
@_handles(requests.Prune, requests.Publish, requests.Rollback, resize_requests.Resize)
def _coordinate(node: "Node", request: requests.ClusterWrite[Any], write_id: Id) -> Awaitable[Any]:
    if node.shard.place.shard == 0:
        return node.coordinator.carry_out(request, write_id)
    return node.cluster.peers[0].call(request)


@_handles(requests.GetCluster, any_replica=True)
async def _cluster(node: "Node", *_: object) -> replies.ClusterInfo:
    shard, layout = node.shard.place
    return replies.ClusterInfo(shard, layout.count, list(layout.peers), epoch=layout.epoch)


@_handles(requests.ListTables, any_replica=True)
async def _tables(node: "Node", *_: object) -> replies.Tables:
    return replies.Tables((await settled_survey(node.cluster)).tables)


@_handles(requests.GetTable, any_replica=True)
async def _table(node: "Node", request: requests.GetTable, _: Id) -> replies.TableStats:
    return (await settled_survey(node.cluster, request.table)).known(request.table)


@_handles(requests.ListCheckpoints, any_replica=True)
async def _checkpoints(node: "Node", *_: object) -> replies.Checkpoints:
    return await in_thread(library.list_all, node.store)


@_handles(requests.ListReleases, any_replica=True)
async def _releases(node: "Node", request: requests.ListReleases, _: Id) -> replies.Releases:
    channel = await in_thread(channels.read, node.store, request.channel)
    return replies.Releases(channel.releases, channel.is_held)


@_handles(requests.VerifyCheckpoint)
async def _verify(node: "Node", request: requests.VerifyCheckpoint, _: Id) -> replies.Checkpoint:
    contents = await in_thread(Contents.of, node.store, request.name)
    await in_thread(contents.verify)
    return contents.manifest.summary(request.name)


@_handles(requests.Attach)
async def _attach(node: "Node", request: requests.Attach, _: Id) -> replies.Piece:
    return await in_thread(attachments.put, node.store, request)


@_handles(requests.ReadAttachment, any_replica=True)
async def _attachment(node: "Node", request: requests.ReadAttachment, _: Id) -> replies.Attached:
    contents = await in_thread(Contents.of, node.store, request.name)
    return await in_thread(attachments.read, contents, request)


@_handles(shard_requests.Reconcile)
async def _reconcile(node: "Node", *_: object) -> replies.Done:
    node.coordinator.is_due = True
    return DONE


# This shard.


@_handles(requests.OpenSession)
async def _open_session(node: "Node", request: requests.OpenSession, _: Id) -> replies.Done:
    await node.journal.confirm_primary()  # so that the client learns the present term
    node.journal.sessions.open(request.client)
    return DONE


@_handles(shard_requests.DescribeShard)
async def _describe(node: "Node", *_: object) -> replies.ShardInfo:
    return node.describe()


@_handles(shard_requests.DescribePart)
async def _describe_one(node: "Node", request: shard_requests.DescribePart, _: Id) -> object:
    return node.describe(request.table)


@_handles(shard_requests.GetStanding, any_replica=True)
async def _standing(node: "Node", *_: object) -> replies.Standing:
    return node.standing


@_handles(shard_requests.StopShard, any_replica=True)
async def _stop(node: "Node", *_: object) -> replies.Done:
    node.on_stop()
    return DONE


@_handles(shard_requests.DigestPart)
def _digest(node: "Node", request: shard_requests.DigestPart, _: Id) -> Awaitable[replies.Digest]:
    return table_jobs.digest(node.journal, request)


@_handles(shard_requests.SavePart)
def _save(node: "Node", request: shard_requests.SavePart, _: Id) -> Awaitable[replies.SavedPieces]:
    return pieces.save(node.journal, node.store, request)


@_handles(shard_requests.Fence, pace=Pace.QUICK)
async def _fence(node: "Node", request: shard_requests.Fence, _: Id) -> replies.Done:
    node.shard.fence(request.problems, request.generations)
    return DONE


@_handles(shard_requests.ClearPart)
async def _clear(node: "Node", request: shard_requests.ClearPart, write_id: Id) -> replies.Removed:
    async with node.long_job:
        return await table_jobs.clear(node.journal, request, write_id)


@_handles(shard_requests.ShrinkPart)
async def _shrink(node: "Node", request: shard_requests.ShrinkPart, _: Id) -> replies.Removed:
    async with node.long_job:
        return await table_jobs.shrink(node.journal, request)


@_handles(shard_requests.StageLoad)
async def _stage(node: "Node", request: shard_requests.StageLoad, _: Id) -> replies.Done:
    async with node.long_job:
        await table_jobs.finish_merge(node.journal)
        try:
            await pieces.stage(node.journal, node.store, request)
            return DONE
        except MemoryLimitError:
            if node.snapshots is None or not node.snapshots.turn.locked():
                raise
        # The snapshot may hold the very tables that were dropped to make room.
        await node.journal.commit(shard_requests.DiscardLoad())
        async with node.snapshots.turn:
            node.memory.give_back_soon()
        await pieces.stage(node.journal, node.store, request)
    return DONE


@_handles(shard_requests.StageImport, shard_requests.DiscardLoad)
async def _restage(node: "Node", record: requests.Record[Any], write_id: Id) -> replies.Reply:
    async with node.long_job:
        await table_jobs.finish_merge(node.journal)
        return await node.journal.commit(record, write_id)


@_handles(shard_requests.CommitLoad)
async def _commit_load(node: "Node", request: shard_requests.CommitLoad, write_id: Id) -> object:
    async with node.long_job:
        shard = node.shard
        # It may have finished a merge by itself, after a restart.
        if shard.staged or request.generation not in {t.generation for t in shard.tables.values()}:
            await table_jobs.commit_load(node.journal, request, write_id)
    await node.journal.until_safe(is_synced=True)
    return DONE


# A resize.


@_handles(resize_requests.CancelResize)
async def _cancel_resize(node: "Node", request: resize_requests.CancelResize, _: Id) -> object:
    if node.shard.place.shard != 0:
        return await node.cluster.peers[0].call(request)
    node.coordinator.resizer.cancel()
    return DONE


def _in_resize(method: Callable[[Participant, Any], Awaitable[object]]) -> Answer:
    async def answer(node: "Node", request: object, _: Id) -> object:
        return await method(node.participant, request) or DONE

    return answer


_handles(resize_requests.PlanResize)(_in_resize(Participant.plan))
_handles(resize_requests.CopyRows)(_in_resize(Participant.copy))
_handles(resize_requests.HoldSteps)(_in_resize(Participant.hold_steps))
_handles(resize_requests.FenceRows)(_in_resize(Participant.fence))
_handles(resize_requests.ConfirmResize)(_in_resize(Participant.confirm))
_handles(resize_requests.EndResize)(_in_resize(Participant.end))
_handles(resize_requests.TakeLayout)(_in_resize(Participant.take_layout))
_handles(resize_requests.MoveRows)(_in_resize(Participant.take_rows))
_handles(resize_requests.MoveMemos)(_in_resize(Participant.take_memos))
_handles(resize_requests.MoveMessage)(_in_resize(Participant.take_message))


# The other replica.


@_handles(shard_requests.Replicate, any_replica=True)
def _replicate(node: "Node", request: shard_requests.Replicate, _: Id) -> Awaitable[object]:
    return _replica_of(node).receive(request)


@_handles(shard_requests.Nudge, any_replica=True)
async def _nudge(node: "Node", *_: object) -> replies.Progress:
    return _replica_of(node).nudge()


def _replica_of(node: "Node") -> Replica:
    if node.replica is None:
        raise InvalidInputError("this shard has no replicas")
    return node.replica


async def _answer_pulls(
    node: "Node", request: requests.Pulls | requests.Pushes, *, patient: bool
) -> replies.Pulled:
    rows, version = await _answer(node, requests.pulls_in(request), patient=patient)
    return replies.Pulled({str(number): each for number, each in enumerate(rows)}, version)


async def _answer(
    node: "Node", pulls: list[requests.Pull], *, patient: bool
) -> tuple[list[NDArray[Any]], str | None]:
    """Pulls of version 1, and the id of the version that a read-only shard has answered from."""
    every = [Asked(node.shard, pull) for pull in pulls]
    if node.follower is None:
        return [a.answer(await node.shard.pull(a.bundle, patient=patient)) for a in every], None
    versions = node.follower.versions
    held = held_version.get() or versions.current.id
    rows = [each.answer(await versions.pull(PullBundle(each.bundle, None, held))) for each in every]
    return rows, held or None


def _pushed_but_not_pulled(cause: ShardwellError) -> ShardwellError:
    if cause.code in MOVED:
        detail = "the push was applied, and the keys of the pull have since moved"
        return ClusterError(detail, "pull_moved")
    return PartialWriteError(f"the push was applied, but the pull after it failed: {cause}")


assert HANDLERS.keys() == ROUTES.keys(), "every route has a handler"
