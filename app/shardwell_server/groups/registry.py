"""This shard's groups by name, and the dispatch of their requests.

With a write-ahead log, a group's members, sync steps and barrier results survive a restart.
Messages do not, so a group that may have lost some gets an error instead of waiting forever.
"""

import asyncio
import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from shardwell.protocol import group_requests as requests
from shardwell.protocol import replies
from shardwell.protocol.bundles import StepBundle
from shardwell.protocol.errors import ClusterError, ConflictError, InvalidInputError
from shardwell.protocol.layout import ShardLayout
from shardwell.protocol.limits import GROUPS_MAX
from shardwell.protocol.requests import array_bytes
from shardwell.protocol.resize_requests import MoveMessage
from shardwell.protocol.shard_requests import NoOpRecord
from shardwell_server.groups.barriers import Barriers
from shardwell_server.groups.mailboxes import Mailboxes
from shardwell_server.groups.roster import RankLease, Roster
from shardwell_server.groups.steps import SyncSteps
from shardwell_server.shard.dedup import POLL_S
from shardwell_server.shard.memory import GROUPS
from shardwell_server.wal.commit_pipeline import CommitPipeline
from shardwell_server.wal.entries import MetadataEntry

_STEP_ALIGNMENT_TIMEOUT_S = 10
_HAS_MESSAGES = "messages"  # a metadata key, present once the group has used mailboxes
# Idleness is measured in checks instead of seconds, because all members look dead just after the
# shard itself was paused.
_IDLE_CHECKS_MAX = 20


class _GroupState:
    """One group's state on this shard, recovered from the log's metadata if there is any."""

    def __init__(self, name: str, size: int, pipeline: CommitPipeline) -> None:
        self._pipeline = pipeline
        self._topic = _topic(name)
        group_metadata = pipeline.metadata_store.get_topic(self._topic)
        self.roster = Roster(name, size)
        for key, metadata in group_metadata.items():
            if key.startswith("seat/"):
                self.roster.restore(
                    metadata["rank"], RankLease(**metadata["seat"]), is_alive=metadata["is_alive"]
                )
        self.barriers = Barriers(self.roster, self.persist, group_metadata)
        self.steps = SyncSteps(self.roster, pipeline, self._topic)
        self.mailboxes = Mailboxes(self.roster, pipeline.shard.place.layout.epoch)
        self.holds_arrays = False
        self.idle_checks = 0
        # If the group used mailboxes before this object existed, those messages are lost.
        self.lost_messages = self.has_messages = _HAS_MESSAGES in group_metadata

    async def persist(self, key: str, content: dict[str, Any]) -> None:
        await self._pipeline.commit_metadata(MetadataEntry(self._topic, key, content))

    async def persist_lease(self, rank: int) -> None:
        lease, size = self.roster.leases[rank], self.roster.size
        metadata = {
            "rank": rank,
            "size": size,
            "seat": asdict(lease),
            "is_alive": not lease.is_dead,
        }
        await self.persist(f"seat/{rank}", metadata)

    async def record_has_messages(self) -> None:
        if not self.has_messages:
            await self.persist(_HAS_MESSAGES, {})
            self.has_messages = True

    def release(self) -> None:
        """Free the group's gradients and messages.

        A rank that returns is asked for its gradients again, and gets an error if messages were
        lost.
        """
        self.lost_messages |= self.mailboxes.clear()
        for rank in self.roster.leases:
            self.steps.forget(rank)
            self.barriers.forget(rank)
        self.holds_arrays = False

    def leave(self, request: requests.Leave) -> replies.LeaveReply:
        lease = self.roster.renew_lease(request)
        lease.has_left, lease.alive_until = not request.failed, 0
        self.mailboxes.acknowledge(request.rank, request.received)
        self.barriers.forget(request.rank)
        self.barriers.advance()
        self.steps.advance()
        return replies.LeaveReply(self.mailboxes.unread(request.rank))


class GroupRegistry:
    """Owns this shard's groups, handles their requests, and moves them through a resize."""

    def __init__(self, pipeline: CommitPipeline) -> None:
        self._pipeline = pipeline
        self._shard = pipeline.shard
        self._groups: dict[str, _GroupState] = {}
        self._staged_messages: dict[str, list[MoveMessage]] = {}  # by group, until a resize commits
        self._join_lock = asyncio.Lock()
        self._steps_are_paused = False
        self._epoch = self._shard.place.layout.epoch

    def clear(self) -> None:
        """Drop all groups from memory. Each is rebuilt from the log's metadata when next used."""
        self._groups.clear()
        self._staged_messages.clear()

    def release_abandoned(self) -> None:
        """Free the gradients and messages of groups whose members have all gone."""
        for group in self._groups.values():
            is_idle = group.holds_arrays and group.roster.is_abandoned
            group.idle_checks = group.idle_checks + 1 if is_idle else 0
            if group.idle_checks > _IDLE_CHECKS_MAX:
                group.release()
                self._shard.memory.schedule_trim()

    async def hold_steps(self, wanted: Mapping[str, int]) -> dict[str, int]:
        """Pause sync steps for a resize, and return the number of each live group's open step.

        A group in `wanted` first advances to that step number, so that all shards pause at the same
        one.
        """
        self._steps_are_paused, clock = True, asyncio.get_running_loop().time
        names = [
            topic.partition("/")[2]
            for topic in self._pipeline.metadata_store.topics_in_family("group")
        ]
        live_groups = {
            name: group
            for name in names
            if (group := self._find(name)) and not group.roster.has_no_live_members
        }
        for name, group in self._groups.items():
            group.steps.limit = max(group.steps.number, wanted.get(name, 0))
            group.steps.advance()
        deadline = clock() + _STEP_ALIGNMENT_TIMEOUT_S
        for name, group in self._groups.copy().items():
            while group.steps.is_applying or (
                name in live_groups and group.steps.number < wanted.get(name, 0)
            ):
                if clock() > deadline:
                    detail = f"a sync step of group {name!r} has reached only some shards"
                    raise ConflictError(detail, "resize_failed")
                await asyncio.sleep(0.002)
        return {name: group.steps.number for name, group in live_groups.items()}

    def outgoing_messages(self, resize: str, target: ShardLayout) -> list[MoveMessage]:
        """Return the messages whose mailboxes are on other shards in the layout `target`."""
        (shard, layout), messages = self._shard.place, list[MoveMessage]()
        for name, group in self._groups.items():
            messages += [
                MoveMessage(
                    resize, name, to, type, message.sender or 0, message.number, message.arrays
                )
                for to, type, message in group.mailboxes.pending_messages()
            ]
            if group.lost_messages and not group.roster.has_no_live_members:
                ranks = [
                    rank for rank in range(group.roster.size) if layout.mailbox_shard(rank) == shard
                ]
                one_rank_per_shard = {target.mailbox_shard(rank): rank for rank in ranks}.values()
                messages += [
                    MoveMessage(resize, name, to, "_", 0, 0, is_lost=True)
                    for to in one_rank_per_shard
                ]
        return [message for message in messages if target.mailbox_shard(message.to) != shard]

    async def stage_message(self, message: MoveMessage) -> None:
        """Keep a message that a resize moves here, until the resize commits.

        The group need not exist yet, because shard 0 may still be sending its metadata.
        """
        self._shard.memory.require_available(array_bytes(message), GROUPS)
        if message.group not in self._staged_messages:
            await self._pipeline.commit_metadata(
                MetadataEntry(_topic(message.group), _HAS_MESSAGES, {})
            )
        arrays = {name: array.copy() for name, array in message.arrays.items()}
        self._staged_messages.setdefault(message.group, []).append(
            message.with_changes({"arrays": arrays})
        )

    def on_placement_changed(self) -> None:
        """Resume sync steps once a resize has committed or failed.

        After a commit, the ranks must send their gradients again, split for the new layout.
        """
        before, self._epoch = self._epoch, self._shard.place.layout.epoch
        if self._shard.placement.stage in ("copying", "fenced"):
            return
        self._steps_are_paused = False
        if self._epoch != before:
            self._enter_new_layout()
        self._staged_messages.clear()
        for group in self._groups.values():
            group.steps.limit = math.inf
            group.steps.advance()

    async def handle(
        self, request: requests.MemberRequest[Any], piece: StepBundle | None = None
    ) -> replies.Reply:
        """Handle a member's request. A sync step may come with one `piece` of its gradients."""
        # Barriers are on shard 0 in every layout, so a resize does not affect them.
        is_barrier = isinstance(request, requests.Meet)
        self._shard.ownership.require_epoch(None if is_barrier else request.epoch)
        if isinstance(request, requests.Join):
            async with self._join_lock:
                return await self._join(request)
        group = self._find(request.group)
        may_have_ended = self._pipeline.wal is not None or self._epoch > 0
        if group is None and isinstance(request, requests.Leave) and may_have_ended:
            return replies.LeaveReply(0)  # all had left before the restart, or the resize
        if group is None:
            raise ClusterError(
                f"the shard does not know group {request.group!r}: it has restarted", "group_lost"
            )
        if isinstance(request, requests.Send | requests.Receive) and group.lost_messages:
            detail = f"the shard may have lost messages of group {request.group!r}: "
            detail += "it has restarted, or no rank was left"
            raise ClusterError(detail, "group_lost")
        lease = group.roster.renew_lease(request)
        if request_bytes := array_bytes(request) + (piece.bundle.nbytes if piece else 0):
            self._shard.memory.require_available(request_bytes, GROUPS)
            group.holds_arrays = True
        match request:
            case requests.Leave():
                reply = group.leave(request)
                await group.persist_lease(request.rank)
                if not group.roster.expected_ranks():
                    await self._pipeline.commit_metadata(MetadataEntry(_topic(request.group)))
                return reply
            case requests.Heartbeat():
                group.mailboxes.acknowledge(request.rank, request.received)
            case requests.Meet():
                return await group.barriers.arrive(request)
            case requests.Step():
                return await group.steps.contribute(request, piece)
            case requests.StopStepping():
                lease.is_stepping = False
                await group.persist_lease(request.rank)
                group.steps.advance()
                group.barriers.advance()
            case requests.Send():
                group.roster.require_rank(request.to)
                await group.record_has_messages()
                return await group.mailboxes.send(request)
            case requests.Receive():
                return await group.mailboxes.receive(request)
        return replies.Done()

    def _enter_new_layout(self) -> None:
        """Deliver the staged messages, and drop gradients that were split for the old layout."""
        for name in self._staged_messages.keys() - self._groups.keys():
            if (new_group := self._find(name)) is not None:  # None if the group has ended
                new_group.lost_messages = False  # it has had none here but the staged ones
        for name, group in self._groups.items():
            arrived = self._staged_messages.get(name, [])
            group.lost_messages |= any(message.is_lost for message in arrived)
            group.holds_arrays |= bool(arrived)
            messages = [message for message in arrived if not message.is_lost]
            group.mailboxes.apply_resize(self._shard.place, messages)
            for rank in group.roster.leases:
                group.steps.forget(rank)

    def _find(self, name: str) -> _GroupState | None:
        """Return a group, rebuilding it from the log's metadata if it is not in memory."""
        if name not in self._groups:
            group_metadata = self._pipeline.metadata_store.get_topic(_topic(name)).values()
            if size := next(
                (metadata["size"] for metadata in group_metadata if "size" in metadata), None
            ):
                self._start(name, size)
        return self._groups.get(name)

    async def _join(self, request: requests.Join) -> replies.JoinReply:
        if request.rank >= request.size:
            raise InvalidInputError(f"a group of {request.size} has no rank {request.rank}")
        group = self._find(request.group)
        if group is None or group.roster.is_new_run(request):
            self._evict_ended_groups()
            if self._pipeline.metadata_store.get_topic(_topic(request.group)):
                await self._pipeline.commit(
                    NoOpRecord(), metadata=MetadataEntry(_topic(request.group))
                )
            group = self._start(request.group, request.size)
        if group.roster.admit(request):
            group.barriers.forget(request.rank)
            group.steps.forget(request.rank)
            # The entire job may have been killed and restarted, so drop what silent ranks have
            # contributed. A live rank polls constantly, and at worst sends its part again.
            for rank, lease in group.roster.leases.items():
                if lease.silent_s > 1.5 * POLL_S:
                    group.barriers.cancel_waits(rank)
                    group.steps.forget(rank)
        await group.persist_lease(request.rank)
        return replies.JoinReply(group.steps.number)

    def _start(self, name: str, size: int) -> _GroupState:
        group = self._groups[name] = _GroupState(name, size, self._pipeline)
        if self._steps_are_paused:
            group.steps.limit = group.steps.number
        return group

    def _evict_ended_groups(self) -> None:
        """At the limit on groups, drop those without live members, or raise if there are none."""
        if len(self._groups) >= GROUPS_MAX:
            groups = self._groups.items()
            self._groups = {
                name: group for name, group in groups if not group.roster.has_no_live_members
            }
        if len(self._groups) >= GROUPS_MAX:
            raise InvalidInputError(f"a cluster is limited to {GROUPS_MAX} groups", "too_large")


def _topic(group: str) -> str:
    return f"group/{group}"
