"""Which version the shards of a read-only cluster can all answer from."""

from collections.abc import Iterable, Sequence

from shardwell.network.fan_out import read_all
from shardwell.network.peer import Peer
from shardwell.protocol.errors import ClusterError, InvalidInputError
from shardwell.protocol.shard_requests import GetStanding


def newest_common(holds: Sequence[Sequence[str]]) -> str | None:
    """From each shard's ids, which have the one that it serves first."""
    common = [version for version in holds[0] if all(version in each for each in holds)]
    return min(common, key=lambda version: sum(each.index(version) for each in holds), default=None)


async def common_version(peers: Iterable[Peer]) -> str:
    calls = {number: peer.call(GetStanding()) for number, peer in enumerate(peers)}
    standings = list((await read_all(calls)).values())
    if any(each.role != "follower" for each in standings):
        raise InvalidInputError("this is for a cluster whose shards were started with --read-only")
    if (version := newest_common([each.holds for each in standings])) is None:
        served = ", ".join(sorted({each.version or "nothing" for each in standings}))
        detail = (
            f"the shards have no version in common: they serve {served}. See `shardwell status`"
        )
        raise ClusterError(detail, "version_gone")
    return version
