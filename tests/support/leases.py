"""The smallest job that caches rows under a table lease."""

import asyncio

import numpy as np

import shardwell as sw
from shardwell.protocol.full_rows import STORED
from shardwell.tables.lease import TableLease


def counter_spec(name):
    return sw.SparseSpec(name, 1, sw.Sum(), sw.Zeros(), counts=sw.Counts())


class CachingJob:
    """Each step adds 1 to the cached weight of every key, in tables made from `counter_spec`."""

    def __init__(self, ps, names=("t",), keys=range(12), **options):
        self.lease = TableLease(ps.planner, names, self._on_recall, **options)
        self.steps, self.recalls = 0, []
        self._sizes = np.full(len(names), len(keys))
        self._keys = np.tile(np.array(keys, np.uint64), len(names))
        self._rows, self._is_dirty = None, False
        self._flushing, self._between_steps = asyncio.Lock(), asyncio.Lock()

    async def __aenter__(self):
        await self.lease.acquire()
        return self

    async def __aexit__(self, *_):
        await self.lease.release()

    async def step(self, count=1):
        while count:
            if self._rows is None:
                rows = await self.lease.read(self._sizes, self._keys)
                self._rows = rows.reshape(self._keys.size, -1)
            async with self._between_steps:
                self.lease.check()
                if self._rows is not None:
                    self._rows[:, 0] += 1
                    self._rows[:, -1] = STORED
                    self._is_dirty, self.steps, count = True, self.steps + 1, count - 1

    async def flush(self):
        async with self._flushing:
            steps = self.steps
            while self._is_dirty:
                try:
                    await self.lease.write(self._sizes, self._keys, self._rows.flatten())
                    self._is_dirty = self.steps > steps
                    return
                except sw.MemoryLimitError:
                    await asyncio.sleep(0.2)

    async def _on_recall(self, forgets):
        async with self._between_steps:
            await self.flush()
            self.recalls.append(forgets)
            if forgets:
                self._rows = None
