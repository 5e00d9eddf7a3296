"""Discovers the shards of a cluster, and keeps the list of them current across resizes."""

import asyncio
import weakref
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from itertools import chain
from urllib.parse import urlsplit

from shardwell.protocol.errors import (
    RELOCATED_CODES,
    ClusterError,
    InvalidInputError,
    ShardwellError,
)
from shardwell.protocol.layout import ShardLayout
from shardwell.protocol.replies import ClusterInfo
from shardwell.protocol.requests import GetCluster, R, Request
from shardwell.transport.fan_out import gather_replies
from shardwell.transport.http import HttpClient, HttpLink
from shardwell.transport.link import Link, replica_urls
from shardwell.transport.peer import Peer, RetryPolicy

_LAYOUT_POLL_S = 0.01
_PROBE_TIMEOUT_S = 1.0


class Cluster:
    """The current `layout` of a cluster, and its `peers`, indexed by shard number.

    `dial` opens a link to a shard that a resize adds. `advertised_urls` are the URLs that the
    shards know themselves by. They differ from those of `links` if the client uses tunnels.
    """

    def __init__(
        self,
        links: Sequence[Link],
        retry_policy: RetryPolicy,
        dial: Callable[[str], Link] | None = None,
        epoch: int = 0,
        advertised_urls: Sequence[str] = (),
    ) -> None:
        self.retry_policy = retry_policy
        self.layout = ShardLayout(epoch, tuple(link.url for link in links))
        self._reachable_urls = dict(zip(advertised_urls, self.layout.peers, strict=False))
        self._dial = dial
        self._retired_peers = weakref.WeakSet[Peer]()  # removed by a resize, but still being called
        self._peers_by_address = {
            (shard, link.url): self._new_peer(link, shard) for shard, link in enumerate(links)
        }
        self.peers = list(self._peers_by_address.values())

    def peers_at(self, urls: Sequence[str]) -> list[Peer]:
        """Return the peers for a list of URLs indexed by shard number, creating the new ones."""
        for shard, url in enumerate(urls):
            if (shard, url) not in self._peers_by_address:
                assert self._dial is not None, "a local shard has no peers"
                self._peers_by_address[shard, url] = self._new_peer(self._dial(url), shard)
        return [self._peers_by_address[address] for address in enumerate(urls)]

    def set_layout(self, layout: ShardLayout) -> None:
        """Switch to a new layout. Shards that remain keep their peers, and so their sessions."""
        old_peers, self.peers, self.layout = self.peers, self.peers_at(layout.peers), layout
        for shard, peer in enumerate(old_peers):
            if peer not in self.peers:
                self._retired_peers.add(self._peers_by_address.pop((shard, peer.link.url)))

    async def call_all(self, request: Request[R]) -> list[R]:
        """Send a request to every shard, and return the replies or raise the first error."""
        calls = {shard: peer.call(request) for shard, peer in enumerate(self.peers)}
        return list((await gather_replies(calls)).values())

    async def probe(self, url: str, request: Request[R]) -> R:
        """Call a shard that may be down or outside the layout, with a short deadline."""
        assert self._dial is not None, "a local shard has no peers"
        policy = RetryPolicy(deadline_s=_PROBE_TIMEOUT_S, waits_for_start=False)
        return await Peer(self._dial(url), None, policy).call(request)

    async def retry_across_resizes(self, work: Callable[[], Awaitable[R]]) -> R:
        """Run the idempotent `work`, and rerun it on the new layout if a resize interrupts it."""
        while True:
            layout = self.layout
            try:
                return await work()
            except ShardwellError as error:
                if error.code not in RELOCATED_CODES:
                    raise
            await self.wait_for_new_layout(layout)

    async def wait_for_new_layout(self, stale: ShardLayout) -> None:
        """Poll shard 0 for the successor of a layout that some shard has rejected as stale.

        Shards do not switch at the same instant, so shard 0 may briefly still report the old one.
        """
        clock = asyncio.get_running_loop().time
        deadline = clock() + self.retry_policy.deadline_s
        while self.layout is stale:
            await self.refresh_layout()
            if self.layout is stale and clock() > deadline:
                raise ClusterError(
                    "a shard reports that the cluster was resized, but shard 0 has the old layout"
                )
            await asyncio.sleep(_LAYOUT_POLL_S if self.layout is stale else 0)

    async def refresh_layout(self) -> None:
        """Ask shard 0 for the layout, and adopt it if it is newer."""
        self._adopt_if_newer(await self.peers[0].call(GetCluster()))

    async def close(self) -> None:
        for peer in self._peers_by_address.values():
            await peer.link.close()

    def _adopt_if_newer(self, info: ClusterInfo) -> None:
        if info.epoch > self.layout.epoch:
            # Shard 0 never changes. After a shrink and a growth, any other shard number may belong
            # to a different process, so the others are matched by URL.
            other_urls = (self._reachable_urls.get(url, url) for url in info.peers[1:])
            self.set_layout(ShardLayout(info.epoch, (self.layout.peers[0], *other_urls)))

    def _new_peer(self, link: Link, shard: int) -> Peer:
        return Peer(link, shard, self.retry_policy, self._link_for_retry if shard else None)

    async def _link_for_retry(self, peer: Peer) -> Link:
        """Return the link on which to retry a call to a shard that did not reply.

        If a resize has removed the shard, its retries go to shard 0, which has taken over its
        deduplication table and so knows which of its writes were applied.
        """
        if peer in self.peers:
            with suppress(ShardwellError, TimeoutError):
                async with asyncio.timeout(min(_PROBE_TIMEOUT_S, self.retry_policy.timeout_s)):
                    self._adopt_if_newer(await self.peers[0].link.send(GetCluster()))
        return self.peers[0].link if peer in self._retired_peers else peer.link


async def discover_cluster(
    target: str | Sequence[str], http: HttpClient, retry_policy: RetryPolicy
) -> Cluster:
    """Connect to a cluster, given any one shard's URL or the list of all their URLs."""
    links = [HttpLink(http, url) for url in ([target] if isinstance(target, str) else target)]
    if not links:
        raise InvalidInputError("the list of shard URLs is empty")
    given_urls = [link.url for link in links]

    def dial(url: str) -> HttpLink:
        _forbid_tls_downgrade(given_urls, url)
        return HttpLink(http, url)

    calls = {n: Peer(link, None, retry_policy).call(GetCluster()) for n, link in enumerate(links)}
    infos = list((await gather_replies(calls)).values())
    info, shards = infos[0], [reply.shard for reply in infos]
    # A spare may report an outdated layout, and a list of URLs may date from before a resize.
    # Only shard 0 is sure to have the current one.
    may_be_stale = info.shard >= info.shards or (
        info.epoch > 0 and sorted(shards) != list(range(info.shards))
    )
    if may_be_stale:
        info = await Peer(dial(info.peers[0]), 0, retry_policy).call(GetCluster())
    if may_be_stale or (isinstance(target, str) and _may_be_shared(given_urls[0], info.peers)):
        return Cluster(list(map(dial, info.peers)), retry_policy, dial, info.epoch, info.peers)
    check_one_cluster(given_urls, infos)
    ordered_links = [link for _, link in sorted(zip(shards, links, strict=True))]
    return Cluster(ordered_links, retry_policy, dial, info.epoch, info.peers)


def check_one_cluster(urls: Sequence[str], infos: Sequence[ClusterInfo]) -> None:
    """Raise unless the URLs, whose replies are `infos`, are exactly the shards of one cluster."""
    first = infos[0]
    url_by_shard: dict[int, str] = {}
    for url, info in zip(urls, infos, strict=True):
        if info.peers != first.peers:
            raise ClusterError(
                f"the URLs are from two clusters: {urls[0]} is a shard of {first.peers}, "
                f"and {url} of {info.peers}"
            )
        if info.shard in url_by_shard:
            raise ClusterError(f"{url_by_shard[info.shard]} and {url} are both shard {info.shard}")
        url_by_shard[info.shard] = url
    if missing := [shard for shard in range(first.shards) if shard not in url_by_shard]:
        raise ClusterError(
            f"the URL list is incomplete: of {first.shards} shards it lacks {missing}. "
            "Give every URL, or one as a plain string"
        )


def _forbid_tls_downgrade(given_urls: Sequence[str], url: str) -> None:
    """Raise if a user who connected with TLS would send a token and rows to `url` without it."""
    is_encrypted = all(replica.startswith("https:") for replica in replica_urls(url))
    if given_urls[0].startswith("https:") and not is_encrypted and url not in given_urls:
        raise ClusterError(
            f"{given_urls[0]} advertises a shard at {url}, without TLS. Give every shard an "
            "https URL, or connect with the list of all the shards' URLs"
        )


def _may_be_shared(url: str, advertised_urls: Sequence[str]) -> bool:
    """Return whether `url` may lead to several processes, as a load balancer's does.

    The client must then use the advertised URLs. With a single shard it keeps `url`, unless that
    names the shard's Kubernetes Service, which spares can join later.
    """
    first_url, *other_urls = chain(*map(replica_urls, advertised_urls))
    if other_urls:
        return True
    service = (urlsplit(url).hostname or "").partition(".")[0]
    labels = (urlsplit(first_url).hostname or "").split(".")  # pod.service.namespace.svc
    return labels[1:4:2] == [service, "svc"]
