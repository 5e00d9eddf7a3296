"""A pull of 100 keys beside an empty FastAPI route, on the same uvicorn set-up."""

import socket
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import AsyncExitStack

import httpx
import numpy as np
import uvicorn
import uvloop
from fastapi import FastAPI, Response
from report import show

import shardwell as sw
from shardwell.transport.connection_pool import DirectTransport
from shardwell.transport.http import HttpClient
from shardwell_jobs.benchmark.measure import filled_table
from shardwell_jobs.benchmark.workload import all_keys
from shardwell_server.launcher import listen, local_cluster, url_of

ROUNDS, CALLS = 15, 500


def serve_empty():
    app = FastAPI()

    @app.get("/")
    async def empty():
        return Response()

    options = {"access_log": False, "proxy_headers": False, "log_level": "error"}
    options |= {"server_header": False, "date_header": False}
    uvicorn.Server(uvicorn.Config(app, **options)).run([socket.socket(fileno=0)])


async def main():
    keys, rng, calls = all_keys(2_000_000), np.random.default_rng(0), {}
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(listen("127.0.0.1", 0))
        server = subprocess.Popen([sys.executable, __file__, "serve"], stdin=listener.fileno())
        stack.enter_context(server)
        stack.callback(server.kill)
        url = httpx.URL(url_of(listener))
        for name, transport in {"our transport": DirectTransport(), "stock httpx": None}.items():
            http = httpx.AsyncClient(transport=transport, trust_env=False)
            await stack.enter_async_context(http)
            calls[name] = lambda _, http=http: http.get(url)
        bare = await stack.enter_async_context(HttpClient(DirectTransport(), lambda: None))
        request = httpx.Request("GET", url)
        calls["our transport and a ready request"] = lambda _: bare.send(request)
        ways = list(calls)
        for shards in (2, 1):
            urls = stack.enter_context(local_cluster(shards)).urls
            ps = await stack.enter_async_context(sw.connect(urls))
            table, _ = await stack.enter_async_context(filled_table(ps, 16, keys))
            calls[shards] = table.pull
        medians = defaultdict(list)
        for _ in range(ROUNDS):
            for name, call in calls.items():
                taken = []
                for batch in keys[rng.integers(keys.size, size=(CALLS, 100))]:
                    start = time.perf_counter()
                    await call(batch)
                    taken.append(time.perf_counter() - start)
                medians[name].append(1000 * np.median(taken))
    for shards in (2, 1):
        for way in ways:
            show(
                f"{shards} shards, beside the empty route by {way}",
                medians[shards],
                medians[way],
                "ms",
            )


if __name__ == "__main__":
    serve_empty() if sys.argv[1:] else uvloop.run(main())
