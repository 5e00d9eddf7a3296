"""A host that runs one real node, and starts it again when it ends."""

import asyncio
import sys
from functools import partial
from types import SimpleNamespace

import httpx

from shardwell.protocol.bundles import PushBundle
from shardwell.protocol.errors import MemoryLimitError, ShardwellError
from shardwell.protocol.layout import ShardLayout, ShardPlace
from shardwell.protocol.model import EVERY_NAMESPACE
from shardwell.transport.http import HttpClient, HttpLink
from shardwell.transport.peer import RetryPolicy
from shardwell_server.http.endpoint import Endpoint
from shardwell_server.http.middleware import RequestMiddleware
from shardwell_server.node.config import NodeConfig
from shardwell_server.node.failures import FailureCounts
from shardwell_server.node.node import Node
from shardwell_server.shard.memory import FROM_DISK, REPLAY, MemoryBudget
from shardwell_server.wal.data_dir import DataDir
from shardwell_server.wal.write_ahead_log import WriteAheadLog
from simulation.clock import Process
from simulation.network import FakeLease, Transport
from simulation.storage import Drive, FakeDisk, FakeStore

_MIDDLEWARE = RequestMiddleware(None, SimpleNamespace(observe=lambda *_: None))
_LOG_BYTES_MIN = 8 << 10
_GRACE_S = 30


class _Memory(MemoryBudget):
    def __init__(self, machine):
        super().__init__(sys.maxsize)
        self._machine = machine

    def require_available(self, size_bytes, use):
        # A recovery reads cold rows under the same limit as it replays them.
        is_replay = use is REPLAY or (use is FROM_DISK and not self._machine.is_running)
        if self._machine.is_memory_full and not is_replay:
            raise MemoryLimitError(use.refusal, use.code)


class Machine:
    def __init__(self, world, shard, replica):
        self.world, self.shard, self.replica = world, shard, replica
        self.name = f"shard-{shard}{'ab'[replica]}"
        self.drive = Drive(world.rng)
        self.process = self.node = self.log = None
        self.is_memory_full = self.is_store_away = False
        self.may_refuse_to_start, self.refusal = False, None  # the error of its last start
        self.down_s = 0.1  # after it has ended
        self.steady_since = 0.0  # when it last started or went on
        self.on_steps = []  # called at each change to its disk, and each request and answer
        self._is_listening = False

    @property
    def is_running(self):
        return self._is_listening and self.node.availability.is_ready and not self.process.is_paused

    def start(self):
        self.process = process = Process(self.name)
        self.is_stopping = False
        process.spawn(self._run(process))

    def kill(self, down_s=0.1):
        if self.process.is_alive:
            self.world.note(f"{self.name} ends")
            self.process.kill()
            self._is_listening, self.node, self.down_s = False, None, down_s
            self.world.process.spawn(self._start_again())

    def lose_power(self, down_s=0.1):
        self.kill(down_s)
        self.drive.lose_power()

    def terminate(self, down_s=0.1):
        """As the server does on SIGTERM."""

        async def shut_down(process, node):
            try:
                async with asyncio.timeout(_GRACE_S):
                    await node.lifecycle.drain()
            except TimeoutError:
                pass
            if process.is_alive:
                self.kill(down_s)

        if self._is_listening and self.node.availability.is_ready:
            self.is_stopping = True
            self.process.spawn(shut_down(self.process, self.node))
        else:
            self.kill(down_s)

    def connect(self, call):
        """What happens when the call arrives: only the process that listens now can take it."""
        process, was_listening = self.process, self._is_listening

        async def arrive():
            if not was_listening:
                return httpx.ConnectError("refused")
            if process.is_alive:
                self._step(f"request {call.kind.__name__}")
            if process.is_alive:
                await asyncio.wait([process.spawn(self._serve(self.node, call))])
            if process.is_alive:
                self._step(f"answer {call.kind.__name__}")
            return call.response if process.is_alive else httpx.ReadError("reset")

        return arrive

    async def _serve(self, node, call):
        world, process = self.world, Process.current()
        lease, term = world.leases.states.get(self.shard), node.replica and node.replica.term
        is_new = call.kind is PushBundle and call.body not in world.pushes_seen
        if is_new:
            world.pushes_seen.add(call.body)
        await _MIDDLEWARE.guard(call, Endpoint(node.service, call.kind, dict(call.params)).serve)
        if is_new and lease and term and term < lease.term and call.status == 200:
            world.require(
                not process.is_alive or (node.replica.term or 0) > term,
                f"two primaries: {self.name} answered a write after its term had ended",
            )

    async def _run(self, process):
        errors = self.drive.errors
        try:
            self.node = node = self._make_node(process)
            self._is_listening = True
            await node.lifecycle.recover()
            errors, self.steady_since, self.refusal = None, self.world.now, None
            await node.lifecycle.run_background_tasks()
        except Exception as error:
            if process.is_alive:
                if (
                    self.may_refuse_to_start
                    and errors is not None
                    and isinstance(error, ShardwellError)
                ):
                    self.refusal = str(error)
                else:  # only a disk that fails during the start is an excuse
                    self.world.require(errors not in (None, self.drive.errors), error)
                self.kill(0.5)

    def _make_node(self, process):
        world, settings = self.world, self.world.settings
        place = ShardPlace(self.shard, ShardLayout(0, tuple(world.urls[: settings.shards])))
        disk = FakeDisk(self.drive, process, self._step)
        folder = DataDir(disk, place, is_standalone=not settings.has_replicas)
        failures = FailureCounts()
        self.log = WriteAheadLog(
            folder, syncs_always=settings.syncs_always, on_failure=failures.record
        )
        lease = FakeLease(world.leases, self.shard, world.network, self.name, process)
        config = NodeConfig(
            wal=self.log,
            log_bytes_min=_LOG_BYTES_MIN,
            lease=lease if settings.has_replicas else None,
            replica=self.replica,
            url=world.urls[self.shard],
            url_of=world.urls.__getitem__,
            retry_policy=RetryPolicy(deadline_s=settings.peer_deadline_s),
            failures=failures,
            **settings.duties,
        )
        store = FakeStore(world.stored, lambda: self.is_store_away or not process.is_alive)
        transport = Transport(world.network, self.name, process)
        http = HttpClient(transport, lambda: None, namespace=EVERY_NAMESPACE)
        return Node(place, store, _Memory(self), partial(HttpLink, http), config)

    async def _start_again(self):
        await asyncio.sleep(self.down_s)
        self.start()

    def _step(self, what):
        for on_step in list(self.on_steps):
            on_step(what)
