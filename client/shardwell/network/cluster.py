"""All the shards of one cluster: finding them, and calling them at once."""

import asyncio
import weakref
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from urllib.parse import urlsplit

from shardwell.network.fan_out import read_all
from shardwell.network.http import HttpClient, HttpLink
from shardwell.network.link import Link, replica_urls
from shardwell.network.peer import Patience, Peer
from shardwell.protocol.errors import MOVED, ClusterError, InvalidInputError, ShardwellError
from shardwell.protocol.layout import Layout
from shardwell.protocol.replies import ClusterInfo
from shardwell.protocol.requests import GetCluster, R, Request

_SWITCH_POLL_S = 0.01
_PROBE_S = 1.0


class Cluster:
    """`peers` are in the order of the `layout`'s shards. `dial` gives a link to a new one."""

    def __init__(
        self,
        links: Sequence[Link],
        patience: Patience,
        dial: Callable[[str], Link] | None = None,
        epoch: int = 0,
        own_urls: Sequence[str] = (),
    ) -> None:
        self.patience = patience
        self.layout = Layout(epoch, tuple(link.url for link in links))
        # The URL that reaches a shard from here need not be the one that it knows itself by.
        self._reached_at = dict(zip(own_urls, self.layout.peers, strict=False))
        self._dial = dial
        self._retired = weakref.WeakSet[Peer]()
        self._known = {(n, link.url): self._peer(link, n) for n, link in enumerate(links)}
        self.peers = list(self._known.values())

    def peers_at(self, urls: Sequence[str]) -> list[Peer]:
        """For these URLs, in the order of their shards."""
        for shard, url in enumerate(urls):
            if (shard, url) not in self._known:
                assert self._dial is not None, "a local shard has no peers"
                self._known[shard, url] = self._peer(self._dial(url), shard)
        return [self._known[each] for each in enumerate(urls)]

    def adopt(self, layout: Layout) -> None:
        before, self.peers, self.layout = self.peers, self.peers_at(layout.peers), layout
        for shard, peer in enumerate(before):
            if peer not in self.peers:
                self._retired.add(self._known.pop((shard, peer.link.url)))

    async def ask_all(self, request: Request[R]) -> list[R]:
        """Every shard's reply, or the first shard's error once all have ended."""
        calls = {shard: peer.call(request) for shard, peer in enumerate(self.peers)}
        return list((await read_all(calls)).values())

    async def probe(self, url: str, request: Request[R]) -> R:
        """A brief call to a shard that need not be in the cluster or alive."""
        assert self._dial is not None, "a local shard has no peers"
        once = Patience(deadline_s=_PROBE_S, waits_for_start=False)
        return await Peer(self._dial(url), None, once).call(request)

    async def across_resizes(self, work: Callable[[], Awaitable[R]]) -> R:
        """`work` must be safe to do again, after a shard has said that the layout is another."""
        while True:
            layout = self.layout
            try:
                return await work()
            except ShardwellError as error:
                if error.code not in MOVED:
                    raise
            await self.relocate(layout)

    async def relocate(self, stale: Layout) -> None:
        """A shard has refused the `stale` layout. Shard 0 may take a moment longer to switch."""
        clock = asyncio.get_running_loop().time
        deadline = clock() + self.patience.deadline_s
        while self.layout is stale:
            await self.catch_up()
            if self.layout is stale and clock() > deadline:
                raise ClusterError(
                    "a shard says that the cluster was resized, and shard 0 does not"
                )
            await asyncio.sleep(_SWITCH_POLL_S * (self.layout is stale))

    async def catch_up(self) -> None:
        self._take(await self.peers[0].call(GetCluster()))

    async def close(self) -> None:
        for peer in self._known.values():
            await peer.link.close()

    def _take(self, first: ClusterInfo) -> None:
        if first.epoch > self.layout.epoch:
            # After two resizes, any number but 0 may be another process's.
            others = (self._reached_at.get(url, url) for url in first.peers[1:])
            self.adopt(Layout(first.epoch, (self.layout.peers[0], *others)))

    def _peer(self, link: Link, shard: int) -> Peer:
        peer = Peer(link, shard, self.patience)
        if shard:
            peer.on_silence = self._ask_if_retired
        return peer

    async def _ask_if_retired(self, peer: Peer) -> None:
        """Shard 0 is the heir of a retired shard: it knows which of its writes were applied."""
        if peer in self.peers:
            with suppress(ShardwellError, TimeoutError):
                async with asyncio.timeout(min(_PROBE_S, self.patience.timeout_s)):
                    self._take(await self.peers[0].link.send(GetCluster()))
        if peer in self._retired:
            peer.link = self.peers[0].link


async def locate(target: str | Sequence[str], http: HttpClient, patience: Patience) -> Cluster:
    """From any one shard's URL or from a list of them all."""
    links = [HttpLink(http, url) for url in ([target] if isinstance(target, str) else target)]
    if not links:
        raise InvalidInputError("the list of shard URLs is empty")
    calls = {i: Peer(link, None, patience).call(GetCluster()) for i, link in enumerate(links)}
    infos = list((await read_all(calls)).values())
    first, dial = infos[0], partial(HttpLink, http)
    # A spare may know an earlier layout, and so may a list of URLs that was right until a resize.
    is_indirect = first.shard >= first.shards or (
        first.epoch > 0 and sorted(each.shard for each in infos) != list(range(first.shards))
    )
    if is_indirect or (isinstance(target, str) and _may_be_shared(links[0].url, first.peers)):
        if links[0].url.startswith("https:") and not all(
            url.startswith("https:") for url in chain(*map(replica_urls, first.peers))
        ):
            raise ClusterError(f"{target} gives its peers as {first.peers}, without TLS")
        if is_indirect:
            first = await Peer(dial(first.peers[0]), 0, patience).call(GetCluster())
        # The URL given may be a name that all shards share, so each is reached by its own.
        return Cluster(list(map(dial, first.peers)), patience, dial, first.epoch, first.peers)
    check_one_cluster([link.url for link in links], infos)
    ordered = [link for _, link in sorted(zip((info.shard for info in infos), links, strict=True))]
    return Cluster(ordered, patience, dial, first.epoch, first.peers)


def _may_be_shared(url: str, peers: Sequence[str]) -> bool:
    """A lone shard is reached as it was named, unless spares may join it behind a Service."""
    first, *others = chain(*map(replica_urls, peers))
    if others:
        return True
    given, own = (urlsplit(each).hostname or "" for each in (url, first))
    return own.split(".")[1:4:2] == [given.partition(".")[0], "svc"]  # pod.service.namespace.svc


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
