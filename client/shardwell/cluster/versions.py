"""Finds a model version that every shard of a read-only cluster can serve."""

from collections.abc import Iterable, Sequence

from shardwell.protocol.errors import ClusterError, InvalidInputError
from shardwell.protocol.shard_requests import GetStanding
from shardwell.transport.fan_out import gather_replies
from shardwell.transport.peer import Peer


def newest_common(by_shard: Sequence[Sequence[str]]) -> str | None:
    """Return the newest version id that is in every shard's list. Each list is newest first."""
    common = [version for version in by_shard[0] if all(version in ids for ids in by_shard)]
    return min(
        common, key=lambda version: sum(ids.index(version) for ids in by_shard), default=None
    )


async def common_version(peers: Iterable[Peer]) -> str:
    """Ask these shards which versions they hold, and return the newest one that all of them do."""
    calls = {number: peer.call(GetStanding()) for number, peer in enumerate(peers)}
    statuses = list((await gather_replies(calls)).values())
    if any(status.role != "follower" for status in statuses):
        raise InvalidInputError("this is for a cluster whose shards were started with --read-only")
    if (version := newest_common([status.holds for status in statuses])) is None:
        served = ", ".join(sorted({status.version or "nothing" for status in statuses}))
        detail = (
            f"the shards have no version in common: they serve {served}. See `shardwell status`"
        )
        raise ClusterError(detail, "version_gone")
    return version
