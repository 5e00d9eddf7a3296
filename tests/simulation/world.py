"""One simulated cluster, and how a story is run in it."""

import asyncio
import functools
import gc
import logging
import random
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from importlib import import_module
from unittest import mock

import shardwell as sw
from shardwell.protocol.half_precision import dtype_named
from shardwell_server.coordinator import table_jobs
from shardwell_server.replication import stream
from shardwell_server.resizing import mover, participant
from shardwell_server.storage.table_set import clear_lookup_cache
from shardwell_server.wal.snapshots import Snapshotter
from simulation.clock import Process, seeded_loop
from simulation.machine import Machine
from simulation.network import Leases, Network, Transport

_PATIENCE_S = 300
_STORY_S_MAX = 1000
_HURRY_S = 0.25
# So that tiny tables are moved, merged and copied in several steps, and snapshots are frequent.
_SMALLER = [
    *((module, "STEP_ROWS", 32) for module in (table_jobs, mover, participant)),
    (stream, "_FRAGMENT_BYTES", 4096),
    (Snapshotter, "_log_bytes_max", lambda snapshots: 8 * snapshots._log_bytes_min),
]


class BrokenPromiseError(AssertionError):
    pass


@dataclass(frozen=True)
class Settings:
    shards: int = 2
    spares: int = 0
    has_replicas: bool = False
    syncs_always: bool = True
    peer_deadline_s: float = 30
    duties: dict = field(default_factory=dict)  # further fields of each node's Duties


class World(logging.Handler):
    def __init__(self, seed, settings):
        super().__init__()
        self.settings, self.rng = settings, random.Random(seed)
        self.network, self.leases = Network(self.rng), Leases()
        self.stored, self.pushes_seen, self.history = {}, set(), []
        self.process = Process("client")
        self._loop = asyncio.get_running_loop()
        self._broken = self._loop.create_future()
        self._hurried, self._hurried_until = asyncio.Event(), 0
        shards = range(settings.shards + settings.spares)
        self.pairs = [
            [Machine(self, shard, replica) for replica in range(1 + settings.has_replicas)]
            for shard in shards
        ]
        self.machines = [machine for pair in self.pairs for machine in pair]
        self.urls = ["|".join(f"http://{each.name}" for each in pair) for pair in self.pairs]
        self.network.hosts = {each.name: each for each in self.machines}

    @property
    def now(self):
        return self._loop.time()

    def connect(self, **options):
        transport = Transport(self.network, "client", self.process)
        options = {"deadline_s": _PATIENCE_S, "namespace": "", "token": None} | options
        return sw.connect(self.urls[0], transport=transport, **options)

    def hurry(self):
        """Have the trainers write as fast as they can, for a moment."""
        self._hurried_until = self.now + _HURRY_S
        self._hurried.set()
        self._hurried.clear()

    async def think(self):
        """A trainer's time between two writes."""
        with suppress(TimeoutError):
            longest_s = 0.05 if self.now < self._hurried_until else 2
            async with asyncio.timeout(self.rng.uniform(0, longest_s)):
                await self._hurried.wait()

    def note(self, text):
        self.history.append(f"{self.now:9.4f} {text}")

    def require(self, holds, cause):
        if not holds and not self._broken.done():
            error = BrokenPromiseError(repr(cause) if isinstance(cause, Exception) else cause)
            error.__cause__ = cause if isinstance(cause, Exception) else None
            self._broken.set_exception(error)

    def emit(self, record):
        if (process := Process.current()) is not None and process.is_alive:
            operation = getattr(record, "fields", {}).get("operation", "")
            self.note(f"{process.name}: {operation} {record.getMessage()}")
            self.require(not record.exc_info, record.exc_info and record.exc_info[1])

    def primary_of(self, shard):
        """None unless there is exactly one, as far as they themselves know."""
        found = [
            each
            for each in self.pairs[shard]
            if each.is_running and each.node.availability.is_primary()
        ]
        return found[0] if len(found) == 1 else None

    def is_whole(self, shard):
        """Whether its processes all run and have sound logs, and any backup is in step."""
        pair = self.pairs[shard]
        if not all(each.is_running and not each.log.is_broken for each in pair):
            return False
        standings = [each.node.status.replica_status for each in pair]
        return len(pair) == 1 or (
            self.primary_of(shard) is not None and all(each.in_step for each in standings)
        )

    def is_settled(self):
        """Whether no change to the cluster is under way or half done."""
        primaries = [self.primary_of(shard) for shard in range(len(self.pairs))]
        if not all(primaries):
            return False
        nodes, coordinator = [each.node for each in primaries], primaries[0].node.coordinator
        return not (
            coordinator.transactions.pending
            or coordinator._lock.locked()
            or any(node.shard.catalog.staged or node.shard.placement.resize for node in nodes)
        )

    async def until(self, condition, what, within_s=_PATIENCE_S):
        deadline = self.now + within_s
        while not condition():
            if self.now > deadline:
                raise BrokenPromiseError(f"it never came to pass that {what}")
            await asyncio.sleep(0.1)

    async def until_whole(self):
        shards = range(len(self.pairs))
        await self.until(lambda: all(map(self.is_whole, shards)), "every shard is whole")

    async def until_settled(self):
        await self.until(self.is_settled, "no change is half done")

    async def _play(self, story):
        for machine in self.machines:
            machine.start()
        telling = self.process.spawn(story(self))
        try:
            either = [telling, self._broken]
            await asyncio.wait(either, timeout=_STORY_S_MAX, return_when=asyncio.FIRST_COMPLETED)
            self.require(telling.done(), "it goes on for ever")
            return (self._broken if self._broken.done() else telling).result()
        finally:
            self._broken.cancel()
            for process in self.process, self.network.wire, *(m.process for m in self.machines):
                process.kill()
            while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
                for task in tasks:
                    task.cancel()
                await asyncio.sleep(0.01)


def simulate(story, settings=Settings(), seed=0):
    """What `await story(world)` gives. An error carries the seed and the end of the history."""
    _import_lazy_modules()
    clear_lookup_cache()  # an earlier run with this seed had tables that would pass for these
    logger, worlds = logging.getLogger("shardwell"), []

    async def begin():
        worlds.append(world := World(seed, settings))
        logger.handlers = [world]
        return await world._play(story)

    with ExitStack() as stack:
        loop = stack.enter_context(seeded_loop(seed))
        loop.set_exception_handler(lambda *_: None)  # of the dead processes' tasks
        for change in *_SMALLER, (logger, "handlers", []), (logger, "propagate", False):
            stack.enter_context(mock.patch.object(*change))
        try:
            return loop.run_until_complete(begin())
        except Exception as error:
            error.history = worlds[0].history
            error.add_note("\n".join([f"seed {seed}, {settings}", *error.history[-40:]]))
            raise
        finally:
            gc.collect(1)


@functools.cache
def _import_lazy_modules():
    """One that is imported during a run would keep the real clock."""
    import_module("shardwell.exchange.importing")
    dtype_named("bfloat16")
