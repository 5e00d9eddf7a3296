"""After any faults end, the steps of docs/recovery.md bring the cluster back.

Here bits flip and folders are put back from old copies, among the other faults, while the tables
are trained and changed. Any call may fail meanwhile, but no table may lose a write in silence.

    PYTHONPATH=tests python -m simulation.remedy SEED

replays one run, and prints its history.
"""

import asyncio
import copy
import random
import sys
from collections import Counter
from contextlib import suppress
from unittest import mock

import numpy as np

import shardwell as sw
from shardwell_server.shard.maintenance import SpillConfig, cache_budget
from simulation.faults import REFUSING, Faults
from simulation.world import BrokenPromiseError, Settings, simulate

_ORDINARY = ("kill", "stop", "pause", "power loss", "partition", "lost messages", *REFUSING)
_KEYS = np.arange(300)
_SPECS = [
    sw.SparseSpec("ledger", 1, sw.Sum(), sw.Zeros()),
    sw.SparseSpec("counted", 8, sw.SGD(0.5), counts=sw.Counts(0.9)),
    sw.SparseSpec("plain", 8, sw.AdaGrad(0.5)),
    sw.DenseSpec("dense", (300,), sw.SGD(0.5)),
]
_CHECKPOINTS = ("newer", "older")  # of the same rows. Only the first is ever damaged


def remedy_run(seed, faults=12, **given):
    """Raise if a promise is broken. Return counts of the faults and remedies, and the history.

    The seed chooses `spills` and `has_replicas`, unless they are given.
    """
    rng = random.Random(f"remedy {seed}")
    chosen = {"spills": rng.random() < 0.7, "has_replicas": rng.random() < 0.3} | given
    duties = {"spill": SpillConfig(cache_bytes=3000)} if chosen["spills"] else {}
    settings = Settings(rng.randint(1, 3), 1, chosen["has_replicas"], True, 5, duties)
    with mock.patch.object(cache_budget, "_STEP_BYTES_MIN", 4000):
        return simulate(lambda world: _Story(world).play(faults), settings, seed)


class _Story:
    def __init__(self, world):
        self.world, self.rng, self.counts = world, world.rng, Counter()
        self.is_calm = False
        self.acknowledged = []  # keys of the ledger
        self.copies, self.harmed, self.restored = {}, set(), set()

    async def play(self, fault_count):
        world = self.world
        await world.until_whole()
        async with world.connect(deadline_s=10) as trainer, world.connect(deadline_s=10) as ps:
            for spec in _SPECS:
                await _train(await trainer.create_table(spec))
            for name in _CHECKPOINTS:
                await ps.save(name)
            digests, ledger = await _digests(ps), await trainer.table("ledger")
            for machine in world.machines:
                machine.may_refuse_to_start = True
            work = asyncio.gather(self._write(ledger), self._change(ps))
            await self._strike(fault_count)
            self.is_calm = True
            await self._bring_up_shards()
            await work
            await self._require_no_silent_loss(ledger)
        async with world.connect() as ps:
            await self._restore_tables(ps)
            await self._require_healthy(ps, digests)
        return self.counts, world.history

    # The work.

    async def _write(self, ledger):
        key = _KEYS.size
        while not self.is_calm:
            await self.world.think()
            with suppress(sw.ShardwellError):
                keys = np.arange(key, key := key + 4)
                await ledger.push(keys, np.ones((4, 1)))
                self.acknowledged += keys.tolist()

    async def _change(self, ps):
        async def on(name, work):
            await work(await ps.table(name))

        names = ["counted", "plain", "dense"]
        changes = {
            "train": lambda: on(self.rng.choice(names), _train),
            "shrink": lambda: on("counted", lambda table: table.shrink()),
            "clear": lambda: on("plain", lambda table: table.clear()),
            "merge": lambda: ps.load("older", tables=names, merge=True),
            "load": lambda: ps.load("older", tables=[self.rng.choice(names)]),
            "drop": lambda: ps.drop_table(self.rng.choice(names)),
            "create": lambda: ps.create_table(sw.SparseSpec("later", 1)),
            "save": lambda: ps.save("meanwhile"),
            "resize": lambda: ps.resize(self.rng.randint(1, len(self.world.urls))),
        }
        while not self.is_calm:
            await asyncio.sleep(self.rng.random())
            self.world.note(f"the operator begins: {(name := self.rng.choice(list(changes)))}")
            try:
                await changes[name]()
            except sw.ShardwellError as error:
                self.world.note(f"the operator's {name}: {error!r}")

    # The faults.

    async def _strike(self, count):
        world, rng, lasting = self.world, self.rng, []
        ordinary, kinds = Faults(world, [], lambda: None), rng.sample(_ORDINARY, 3)
        for _ in range(count):
            await asyncio.sleep(2 * rng.random())
            machine = rng.choice(world.machines)
            if (luck := rng.random()) < 0.5:
                lasting.append(ordinary.begin(rng.choice(kinds), machine, 3 * rng.random()))
            elif luck < 0.55:
                key = rng.choice([key for key in world.stored if key.startswith("newer/")])
                world.stored[key] = bytes(_flip(bytearray(world.stored[key]), rng))
                self._count("flipped bit in the store", key)
            elif machine not in self.harmed and machine.drive.names:
                self._harm(machine, is_flip=luck < 0.75 or world.settings.has_replicas)
        await asyncio.gather(*lasting)
        await asyncio.sleep(4)

    def _harm(self, machine, *, is_flip):
        """Each folder is harmed once, since a second fault could erase the sign of the first."""
        drive, rng = machine.drive, self.rng
        if is_flip:
            files = [name for name, inode in sorted(drive.names.items()) if inode.cached]
            weights = [1 + 4 * ("-" in name) for name in files]  # logs, snapshots and runs
            inode = drive.names[name := rng.choices(files, weights)[0]]
            inode.durable = _flip(inode.cached, rng).copy()
            self._count(f"flipped bit in {name.partition('-')[0]}", f"{machine.name} {name}")
            if rng.random() < 0.5:
                machine.kill()
        elif machine in self.copies and len(self.restored) + 1 < len(self.world.machines):
            self.restored.add(machine)
            machine.kill()
            drive.names = self.copies[machine]
            drive.histories = [dict(drive.names)]
            self._count("old copy", machine.name)
        else:
            self.copies[machine] = copy.deepcopy(drive.names)
            return
        self.harmed.add(machine)

    def _count(self, what, where):
        self.counts[what] += 1
        self.world.note(f"{what.upper()}: {where}")

    # The remedy, which uses only what the shards say.

    async def _bring_up_shards(self):
        world = self.world
        for _ in range(4):
            await asyncio.sleep(25)
            refusing = [each for each in world.machines if each.refusal is not None]
            for machine in refusing:
                if "Move the folder away" not in machine.refusal:
                    raise BrokenPromiseError(f"there is no way on from: {machine.refusal}")
                machine.kill()
                machine.drive.delete_folder()
                machine.refusal = None
                self._count("folder moved away", machine.name)
            for shard in [] if refusing else list(world.leases.states):
                if world.primary_of(shard) is None:
                    del world.leases.states[shard]
                    self._count("Lease deleted", shard)
            if all(map(world.is_whole, range(len(world.pairs)))):
                return
        raise BrokenPromiseError("some shard never came back")

    async def _require_no_silent_loss(self, ledger):
        if self.counts["Lease deleted"]:  # after which the manual says to load
            return
        try:
            found = (await ledger.pull(self.acknowledged))[:, 0]
        except sw.ShardwellError:
            self.counts["the ledger was refused"] += 1
        else:
            if (found != 1).any():
                raise BrokenPromiseError(f"the ledger was served with {set(found.tolist())}")

    async def _restore_tables(self, ps):
        for name in (await ps.tables()).keys() - {spec.name for spec in _SPECS}:
            await ps.drop_table(name)
        try:
            await ps.load(_CHECKPOINTS[0])
        except sw.CheckpointError as error:
            self._count("earlier checkpoint loaded", error)
            await ps.load(_CHECKPOINTS[1])

    async def _require_healthy(self, ps, digests):
        world = self.world
        await world.until_settled()
        await ps.resize(ps.num_shards % len(world.urls) + 1)
        await ps.save("after")
        for machine in world.machines:  # which replaces any log or snapshot with unseen damage
            await machine.node.snapshotter.take_snapshot()
        moved_count = self.counts["folder moved away"]
        for machine in world.machines:
            machine.lose_power()
        await self._bring_up_shards()
        if self.counts["folder moved away"] > moved_count:  # it had a damaged shard.json
            await ps.load("after")
        problems = [stats.problem for stats in (await ps.tables()).values() if stats.problem]
        if problems or await _digests(ps) != digests:
            raise BrokenPromiseError(f"the remedy did not bring the model back: {problems}")
        for spec in _SPECS:
            await _train(await ps.table(spec.name))


async def _train(table):
    if isinstance(table.spec, sw.DenseSpec):
        await table.push(np.ones(table.spec.shape))
    else:
        await table.push(_KEYS, np.ones((_KEYS.size, table.spec.dim)))


async def _digests(ps):
    return [await (await ps.table(spec.name)).digest() for spec in _SPECS]


def _flip(content, rng):
    content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
    return content


if __name__ == "__main__":
    try:
        print(*remedy_run(int(sys.argv[1]))[1], sep="\n")
    except Exception as error:
        print(*error.history, sep="\n")
        error.__notes__ = [error.__notes__[-1].partition("\n")[0]]
        raise
