"""A storm of faults around jobs that cache one table, while others write, delete and resize.

    PYTHONPATH=tests python -m simulation.table_leases FIRST_SEED COUNT

A job's step adds 1 to every key, and another client's push adds `_PUSH` to one. So a weight shows
whether a push was overwritten, a step lost, or a deleted row revived.
"""

import asyncio
import random
import sys
from collections import Counter
from contextlib import suppress

import numpy as np

import shardwell as sw
from simulation.clock import Process
from simulation.faults import Faults, kinds_for
from simulation.network import Transport
from simulation.world import BrokenPromiseError, Settings, simulate
from support.leases import CachingJob, counter_spec

KEYS = np.arange(12)
_PUSH = 10_000
_SHORT_LEASE_S, _LONG_LEASE_S = 4, 300


class Run:
    """One job in a process of its own, which can be paused and killed."""

    def __init__(self, world, **options):
        self.process, self.job, self.error = Process("job"), None, None
        self.written_steps, self.is_stopping = 0, False
        self._world = world
        self.task = self.process.spawn(self._train({"holder": "the job"} | options))

    @property
    def steps(self):
        return self.job.steps if self.job else 0

    async def _train(self, options):
        world = self._world
        transport = Transport(world.network, "client", self.process)
        settings = {"deadline_s": 300, "namespace": "", "token": None}
        try:
            async with (
                sw.connect(world.urls[0], transport=transport, **settings) as ps,
                CachingJob(ps, **options) as self.job,
            ):
                while not (self.is_stopping and self.written_steps == self.steps):
                    await world.think()
                    await self.job.step()
                    if world.rng.random() < 0.5:
                        await self.job.flush()
                        self.written_steps = self.steps
        except sw.ShardwellError as error:
            self.error = error


class Rival:
    """Another client, and the bounds on each key's weight that follow from what it has done."""

    def __init__(self, world, ps, table, duration_s):
        self.work = Counter()
        self._world, self._ps, self._table, self._duration_s = world, ps, table, duration_s
        self._weights = np.zeros(KEYS.size)

    async def contest_one_run(self):
        world, rng = self._world, self._world.rng
        self._run = run = Run(world, duration_s=self._duration_s)
        # By key, the least and the most steps that a delete has removed.
        self._deleted = np.zeros((2, KEYS.size))
        actions = [self._push, self._push, self._delete, self._delete, self._save, self._resize]
        actions += [self._pause] * (self._duration_s == _SHORT_LEASE_S)
        for _ in range(rng.randint(3, 12)):
            await world.think()
            with suppress(sw.MemoryLimitError):
                await rng.choice(actions)(rng.randrange(KEYS.size))
        if self._duration_s == _SHORT_LEASE_S and rng.random() < 0.3:
            world.note("the job is killed")
            run.process.kill()
            self.work["kills"] += 1
        run.is_stopping = True
        await asyncio.wait([run.task])
        await self._check(run)

    async def _check(self, run):
        self._world.note(f"the job has ended after {run.steps} steps: {run.error!r}")
        if run.error is not None and not isinstance(run.error, sw.MemoryLimitError):
            if (run.error.code, self._duration_s) != ("lease_expired", _SHORT_LEASE_S):
                raise run.error
            self.work["expiries"] += 1
        while (await self._table.stats()).leased_to:  # until then, a write may still arrive
            await asyncio.sleep(1)
        found = (await self._table.pull(KEYS))[:, 0]
        least = self._weights + np.maximum(0, run.written_steps - self._deleted[1])
        most = self._weights + run.steps - self._deleted[0]
        if not ((least <= found) & (found <= most)).all():
            raise BrokenPromiseError(f"the weights are {found}, not from {least} to {most}")
        self._weights = found.astype(float)
        self.work["steps"] += run.steps

    async def _push(self, key):
        try:
            await self._table.push([key], [[_PUSH]])
        except sw.ConflictError as error:
            assert error.code == "table_leased", error
            self.work["refused pushes"] += 1
        else:
            self._world.note(f"pushed to {key}")
            self._weights[key] += _PUSH
            self.work["pushes"] += 1

    async def _delete(self, key):
        steps_before = self._run.steps
        await self._table.delete([key])
        self._world.note(f"deleted {key}, between steps {steps_before} and {self._run.steps}")
        self._weights[key], self._deleted[:, key] = 0, (steps_before, self._run.steps)
        self.work["deletes"] += 1

    async def _save(self, _):
        with suppress(sw.ShardwellError):
            await self._ps.save("latest")
            self.work["saves"] += 1

    async def _resize(self, key):
        with suppress(sw.ShardwellError):
            await self._ps.resize(1 + key % len(self._world.urls))
            self._world.note(f"resized to {self._ps.num_shards}")
            self.work["resizes"] += 1

    async def _pause(self, _):
        process, seconds = self._run.process, self._world.rng.uniform(0, 3 * _SHORT_LEASE_S)
        self._world.note(f"the job is paused for {seconds:.2f} s")
        process.is_paused = True
        asyncio.get_running_loop().call_later(seconds, process.resume)


def lease_storm(seed, faults=30, kinds=None, **settings):
    """Return a count of the work that was done. It raises if a promise is broken."""
    rng = random.Random(f"table leases {seed}")
    shards = rng.randint(1, 3)
    chosen = {"shards": shards, "spares": 3 - shards, "has_replicas": rng.random() < 0.5}
    settings = Settings(**chosen | settings)
    kinds = kinds or rng.sample(kinds_for(settings), rng.choice([3, 5, 8, 14]))
    duration_s = rng.choice([_SHORT_LEASE_S, _SHORT_LEASE_S, _LONG_LEASE_S])

    async def story(world):
        await world.until_whole()
        async with world.connect() as ps:
            rival = Rival(world, ps, await ps.create_table(counter_spec("t")), duration_s)
            striking = asyncio.create_task(Faults(world, kinds, None).strike(faults))
            while not striking.done():
                await rival.contest_one_run()
            await striking
        return rival.work

    return simulate(story, settings, seed)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    print(sum(map(lease_storm, range(first, first + count)), Counter()))
