"""All the shards of one cluster: finding them, and calling them at once."""

from collections.abc import Callable, Sequence
from itertools import chain

from shardwell.network.fan_out import read_all, write_all
from shardwell.network.http import HttpClient, HttpLink
from shardwell.network.link import Link, replica_urls
from shardwell.network.peer import Patience, Peer
from shardwell.protocol.errors import ClusterError, InvalidInputError
from shardwell.protocol.layout import Layout
from shardwell.protocol.replies import ClusterInfo
from shardwell.protocol.requests import GetCluster, R, Request, Write


class Cluster:
    """`peers` are in the order of the `layout`'s shards. `dial` gives a link to a new one."""

    def __init__(
        self, links: Sequence[Link], patience: Patience, dial: Callable[[str], Link] | None = None
    ) -> None:
        self.layout = Layout(0, tuple(link.url for link in links))
        self.peers = [Peer(link, shard, patience) for shard, link in enumerate(links)]
        self.patience = patience
        self._dial = dial

    async def ask_all(self, request: Request[R]) -> list[R]:
        """Every shard's reply, or the first shard's error once all have ended."""
        calls = {shard: peer.call(request) for shard, peer in enumerate(self.peers)}
        return list((await read_all(calls)).values())

    async def apply_on_all(self, record: Write[R]) -> list[R]:
        return await write_all({shard: peer.call(record) for shard, peer in enumerate(self.peers)})

    async def relocate(self, stale: Layout) -> None:
        """Take the layout that shard 0 has now, since a shard has refused the `stale` one."""
        urls = tuple((await self.peers[0].call(GetCluster())).peers)
        if self.layout is not stale:  # another call has done it meanwhile
            return
        if urls == stale.peers or self._dial is None:
            raise ClusterError("a shard says that the cluster was resized, and shard 0 does not")
        known = {(peer.shard, peer.link.url): peer for peer in self.peers}
        self.peers = [
            known.get((shard, url)) or Peer(self._dial(url), shard, self.patience)
            for shard, url in enumerate(urls)
        ]
        self.layout = Layout(stale.epoch + 1, urls)

    async def close(self) -> None:
        for peer in self.peers:
            await peer.link.close()


async def locate(target: str | Sequence[str], http: HttpClient, patience: Patience) -> list[Link]:
    """Links in shard order, from any one shard's URL or from a list of them all."""
    links = [HttpLink(http, url) for url in ([target] if isinstance(target, str) else target)]
    if not links:
        raise InvalidInputError("the list of shard URLs is empty")
    calls = {i: Peer(link, None, patience).call(GetCluster()) for i, link in enumerate(links)}
    infos = list((await read_all(calls)).values())
    if isinstance(target, str) and len(urls := list(chain(*map(replica_urls, infos[0].peers)))) > 1:
        if target.startswith("https:") and not all(url.startswith("https:") for url in urls):
            raise ClusterError(f"{target} gives its peers as {infos[0].peers}, without TLS")
        # The URL given may be a name that all shards share, so each is reached by its own.
        return [HttpLink(http, url) for url in infos[0].peers]
    check_one_cluster([link.url for link in links], infos)
    return [link for _, link in sorted(zip((info.shard for info in infos), links, strict=True))]


def check_one_cluster(urls: Sequence[str], infos: Sequence[ClusterInfo]) -> None:
    first = infos[0]
    seen: dict[int, str] = {}
    for url, info in zip(urls, infos, strict=True):
        if info.peers != first.peers:
            raise ClusterError(
                f"the URLs are from two clusters: {urls[0]} is a shard of {first.peers}, "
                f"and {url} of {info.peers}"
            )
        if info.shard in seen:
            raise ClusterError(f"{seen[info.shard]} and {url} are both shard {info.shard}")
        seen[info.shard] = url
    if missing := [shard for shard in range(first.shards) if shard not in seen]:
        raise ClusterError(
            f"the URL list is incomplete: of {first.shards} shards it lacks {missing}. "
            "Give every URL, or one as a plain string"
        )
