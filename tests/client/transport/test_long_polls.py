"""Requests that wait on a shard take no connection from the others."""

import asyncio

import pytest

from shardwell.protocol.errors import ShardwellError
from shardwell.protocol.lease_requests import RenewTables
from shardwell.protocol.requests import DropTable
from shardwell.transport.connection_pool import DirectTransport
from shardwell.transport.http import HttpClient, HttpLink


@pytest.mark.anyio
async def test_a_request_passes_a_hundred_long_polls():
    arrivals, writers = asyncio.Queue(), []

    async def never_answer(reader, writer):
        writers.append(writer)
        arrivals.put_nowait((await reader.readline()).split()[0])

    async with await asyncio.start_server(never_answer, "127.0.0.1", 0, backlog=200) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        link = HttpLink(HttpClient(DirectTransport(), lambda: None), url)
        requests = [*[RenewTables("a" * 32, 0, waits=True)] * 100, DropTable("t")]
        calls = asyncio.gather(*map(link.send, requests), return_exceptions=True)
        async with asyncio.timeout(30):
            methods = [await arrivals.get() for _ in requests]
        assert sorted(methods) == [b"DELETE", *[b"POST"] * 100]
        for writer in writers:
            writer.close()
        assert all(isinstance(outcome, ShardwellError) for outcome in await calls)
        await link.close()
