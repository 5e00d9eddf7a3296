"""Clients that write through the faults, and know what must come of it."""

import asyncio

import numpy as np

import shardwell as sw
from simulation.world import BrokenPromiseError

_KEYS_PER_ENTRY = 4
_ON_ONE_SHARD = 12  # keys that differ by a multiple are together on up to four shards
_SYNCED_WITHIN_S = 1.4  # a second, and the time that a sync takes


class Ledger:
    """Each push adds 1 to keys of its own. So a lost one leaves 0, and a doubled one 2."""

    def __init__(self, world, ps):
        self._world, self._ps = world, ps
        self._allowed, self._answered_at = [], {}

    @property
    def acknowledged(self):
        return len(self._answered_at)

    async def begin(self):
        spec = sw.SparseSpec("ledger", 1, sw.Sum(), sw.Zeros())
        self._table = await self._ps.create_table(spec)

    async def work(self, keeps_on):
        while keeps_on():
            await self._world.think()
            number = len(self._allowed)
            keys = _KEYS_PER_ENTRY * number + np.arange(_KEYS_PER_ENTRY)
            self._allowed.append(allowed := set())  # and 0, if the power fails meanwhile
            try:
                await self._table.push(keys, np.ones((keys.size, 1)))
                allowed.add(1)
                self._answered_at[number] = self._world.now
            except sw.MemoryLimitError:
                allowed.add(0)
            except sw.PartialWriteError:
                allowed |= {0, 1}

    def forgive_the_last_second(self):
        since = self._world.now - _SYNCED_WITHIN_S
        for number, allowed in enumerate(self._allowed):
            if not allowed or self._answered_at.get(number, 0) > since:
                allowed.add(0)

    async def check(self):
        keys = np.arange(_KEYS_PER_ENTRY * len(self._allowed))
        found = (await self._table.pull(keys)).reshape(-1, _KEYS_PER_ENTRY).astype(int).tolist()
        for number, (sums, allowed) in enumerate(zip(found, self._allowed, strict=True)):
            if not allowed.issuperset(sums):
                fate = "doubled" if max(sums) > 1 else "lost" if 1 in allowed else "not refused"
                when = self._answered_at.get(number)
                raise BrokenPromiseError(f"push {number}, answered at {when}, was {fate}: {sums}")
        if (rows := (await self._table.stats()).rows) != np.count_nonzero(found):
            raise BrokenPromiseError(f"the ledger counts {rows} rows of {np.count_nonzero(found)}")


class Trainer:
    """Each gradient depends on what was pulled, so that any slip shows in the final bits.

    A push goes to one shard, so one that is refused can be sent again.
    """

    SPEC = sw.SparseSpec(
        "model",
        8,
        sw.Adam(0.05),
        dtype="bfloat16",
        counts=sw.Counts(0.9, max_idle=2),
        admission=sw.AdmitByCount(2),
    )

    def __init__(self, world, ps, *, shrinks):
        self._world, self._ps, self._shrinks = world, ps, shrinks
        self.steps = 0

    async def begin(self):
        self._table = await self._ps.create_table(self.SPEC)

    async def work(self, keeps_on):
        while keeps_on():
            await self._world.think()
            try:
                await self._step(self._table, self.steps)
                self.steps += 1
            except sw.MemoryLimitError:
                pass

    async def check(self, undisturbed):
        table = await undisturbed.create_table(self.SPEC)
        for step in range(self.steps):
            await self._step(table, step)
        if await table.digest() != await self._table.digest():
            raise BrokenPromiseError("the trainer's bits are not those of an undisturbed run")

    async def _step(self, table, step):
        keys = np.random.default_rng(step).integers(12, size=16) * _ON_ONE_SHARD + step % 5
        if step % 17 == 16 and self._shrinks:
            await table.shrink()
        elif step % 7 == 6:
            await table.delete(keys[:3])
        else:
            await table.push(keys, await table.pull(keys) - keys[:, None] % 3)


class Ranks:
    """Two ranks in sync mode, who add known amounts to a dense table that all shards share."""

    def __init__(self, world):
        self._world, self.steps = world, 0

    async def work(self, keeps_on):
        await asyncio.gather(self._rank(0, keeps_on), self._rank(1, keeps_on))

    async def check(self, ps):
        if (found := set(await (await ps.table("sums")).pull())) != {3 * self.steps}:
            raise BrokenPromiseError(f"{self.steps} sync steps of 3 add up to {found}")

    async def _rank(self, rank, keeps_on):
        spec = sw.DenseSpec("sums", (256,), sw.Sum(), sw.Zeros())
        async with (
            self._world.connect() as ps,
            sw.Member(ps, "ranks", rank, 2, lease_s=300) as member,
            member.communicator("sync") as communicator,
        ):
            table = await communicator.create_table(spec)
            while await member.sum(keeps_on()) == 2:
                await self._world.think()
                await table.push(np.full(256, rank + 1))
                await communicator.step()
                self.steps += rank
            await communicator.barrier()
