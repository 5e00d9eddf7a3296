"""A client that connected with TLS never sends its token to a shard's plain HTTP URL."""

import httpx
import pytest

import shardwell as sw
from support.faults import Durable

pytestmark = pytest.mark.anyio
TOKEN = "a-token-for-this-test"


class TlsTerminator(httpx.AsyncHTTPTransport):
    """Stands in for a proxy that ends TLS in front of a shard. It records all other requests."""

    def __init__(self):
        super().__init__()
        self.plain_requests = []

    async def handle_async_request(self, request):
        if request.url.scheme == "https":
            request.url = request.url.copy_with(scheme="http")
        else:
            self.plain_requests.append(request.url)
        return await super().handle_async_request(request)


async def test_advertised_plain_urls_are_refused_at_connect(clusters):
    transport, url = TlsTerminator(), clusters[2].url.replace("http:", "https:")
    with pytest.raises(sw.ClusterError) as raised:
        await sw.connect(url, token=TOKEN, transport=transport)
    assert raised.value.code == "cluster_mismatch" and not transport.plain_requests


@pytest.mark.slow
async def test_a_plain_url_that_a_resize_adds_is_refused(tmp_path):
    with Durable(tmp_path, 1, spares=1, has_log=False, has_wires=False) as cluster:
        transport, url = TlsTerminator(), cluster.urls[0].replace("http:", "https:")
        async with sw.connect(url, token=TOKEN, transport=transport) as ps:
            table = await ps.create_table(sw.SparseSpec("t", 1))
            async with sw.connect(cluster.urls[0]) as operator:
                await operator.resize(cluster.all_urls)
            with pytest.raises(sw.ClusterError) as raised:
                await table.pull([0, 1])
    assert raised.value.code == "cluster_mismatch" and not transport.plain_requests
