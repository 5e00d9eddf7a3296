"""A network that loses, delays and cuts, under the real client and the real routes; and Leases."""

import asyncio
import functools
import itertools
from dataclasses import replace

import httpx
import numpy as np
from starlette.routing import compile_path

from shardwell.protocol.errors import UnavailableError
from shardwell.protocol.routes import ROUTES
from shardwell.transport.connection_pool import BufferStream
from shardwell_server.http.call import HttpCall
from simulation.clock import Process

API = "api"  # the host of the Leases
_LATE_S = 6
_LEASE_TIMEOUT_S = 2


class Network:
    """`cuts` are pairs of hosts, from and to. Those in `lossy` lose messages, and `slow` delay."""

    def __init__(self, rng):
        self.rng = rng
        self.cuts, self.lossy, self.slow = [], [], []
        self.hosts = {}  # by name, what takes its requests
        self.wire = Process("network")

    async def carry(self, source, target):
        """Whether a message arrives. TCP may bring one that a partition has held up."""
        rng, ends = self.rng, {source, target}
        is_late = not ends.isdisjoint(self.slow) and rng.random() < 0.3
        await asyncio.sleep(rng.random() * (_LATE_S if is_late else 0.002))
        while (source, target) in self.cuts:
            if rng.random() < 0.2:
                return False
            await asyncio.sleep(0.5)
        return source == target or ends.isdisjoint(self.lossy) or rng.random() > 0.2

    async def exchange(self, process, source, target, serve):
        """What `serve` gives at the target. It goes on there even if the caller gives up."""
        loop = asyncio.get_running_loop()
        answer = loop.create_future()

        async def there_and_back():
            if await self.carry(source, target):
                outcome = await serve()
                if await self.carry(target, source) and not answer.done():
                    answer.set_result(outcome)

        if process.is_alive:
            self.wire.spawn(there_and_back())
        return await answer


class FakeCall(HttpCall):
    def __init__(self, request):
        headers = {name.lower(): value for name, value in request.headers.raw}
        headers[b"host"] = (
            b"localhost"  # the machines share one middleware, which knows no other name
        )
        self.body = b"".join(request.stream.parts)
        super().__init__(request.method, headers, len(self.body), None)
        self.kind, self.params = _route_of(request.method, request.url.path)
        self.response = httpx.ReadError("the connection was reset")

    async def read(self, size):
        return _aligned(self.body)

    async def respond(self, status, media_type, parts):
        self.status, headers = status, [(b"content-type", media_type), *self.response_headers]
        body = BufferStream([_aligned(b"".join(parts))])
        self.response = httpx.Response(status, headers=headers, stream=body)


class Transport(httpx.AsyncBaseTransport):
    def __init__(self, network, host, process):
        self._network, self._host, self._process = network, host, process

    async def handle_async_request(self, request):
        target = request.url.host
        serve = self._network.hosts[target].connect(FakeCall(request))
        outcome = await self._network.exchange(self._process, self._host, target, serve)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


def _aligned(data):
    return np.frombuffer(data, np.uint8).copy().data


@functools.cache
def _route_of(method, path):
    for kind, route in ROUTES.items():
        if route.method == method and (match := compile_path(route.path)[0].match(path)):
            return kind, match.groupdict()
    raise AssertionError(f"there is no route {method} {path}")


class Leases:
    """By shard. As in Kubernetes, a swap of one that was deleted makes it again."""

    def __init__(self):
        self.states = {}
        self._versions = itertools.count(1)

    def swap(self, shard, state):
        if shard in self.states and self.states[shard].version != state.version:
            return None
        self.states[shard] = replace(state, version=str(next(self._versions)))
        return self.states[shard]


class FakeLease:
    duration_s = 3

    def __init__(self, leases, shard, network, host, process):
        self._leases, self._shard = leases, shard
        self._exchange = functools.partial(network.exchange, process, host, API)

    async def read(self):
        return await self._ask(lambda: self._leases.states.get(self._shard))

    async def compare_and_swap(self, state):
        return await self._ask(lambda: self._leases.swap(self._shard, state))

    async def close(self):
        pass

    async def _ask(self, work):
        async def serve():
            return work()

        try:
            async with asyncio.timeout(_LEASE_TIMEOUT_S):
                return await self._exchange(serve)
        except TimeoutError:
            raise UnavailableError("the Kubernetes API did not answer") from None
