"""What goes wrong. Each fault begins, lasts a while and ends, and several may overlap."""

import asyncio
from collections import Counter
from contextlib import ExitStack, contextmanager

from simulation.network import API

REFUSING = ("full disk", "failed write", "failed sync", "full memory", "store away")
_OF_ANY = (
    *("kill", "stop", "pause", "power loss"),
    *("partition", "one-way partition", "isolation", "lost messages", "late messages"),
)
_ALONE = ("deleted folder", "lost disk", "deleted Lease", "stop as the backup is lost")
_OF_REPLICAS = (
    "API server away",
    "cut off from Lease and replica",
    "power loss of both",
    *_ALONE[1:],
)
_DISK_FAULTS = {"full disk": "full", "failed write": "write", "failed sync": "sync"}
_STEADY_S = 1.5


def kinds_for(settings):
    return [*_OF_ANY, *REFUSING, "deleted folder", *(_OF_REPLICAS * settings.has_replicas)]


class Faults:
    """`on_power_loss` is called when the manual allows that the last second is lost."""

    def __init__(self, world, kinds, on_power_loss):
        self.counts = Counter()
        self._world, self._rng, self._kinds = world, world.rng, kinds
        self._on_power_loss = on_power_loss
        self._lasting = []

    async def strike(self, count):
        world, rng = self._world, self._rng
        while self.counts.total() < count:
            await asyncio.sleep(rng.choice([0.02, 0.2, 0.5, 2]) * rng.random())
            if rng.random() < 0.05:  # or the cluster might never get anything done
                await self._calm()
            kind = rng.choice(self._kinds)
            machine = rng.choice(rng.choice([world.machines, world.pairs[0]]))
            seconds = rng.choice([0.1, 0.5, 1, 1, 4, 10]) * rng.random()
            if kind in _ALONE:
                if rng.random() < 0.3:  # since they take long
                    await self._calm()
                    await self._alone(kind, machine, seconds)
                    await self._calm()
            else:
                begin = rng.choice([self.begin, self._begin_at_a_step])
                self._lasting.append(begin(kind, machine, seconds))
        await self._calm()

    async def _calm(self):
        await asyncio.gather(*self._lasting)
        self._lasting.clear()
        await self._world.until_whole()

    def _count(self, kind, machine, seconds):
        self.counts[kind] += 1
        self._world.note(f"FAULT {kind}: {machine.name}, {seconds:.2f} s")

    async def _alone(self, kind, machine, seconds):
        """These take a copy away, so the manual promises nothing if another fault comes too."""
        await asyncio.sleep(7 if "late messages" in self._kinds else 1)
        machines = self._world.machines  # a stop waits for a long change, and then kills
        await self._world.until(
            lambda: not any(m.is_stopping for m in machines), "all have stopped"
        )
        await self._world.until_whole()
        self._count(kind, machine, seconds)
        if kind == "deleted Lease":
            del self._world.leases.states[machine.shard]
        elif kind == "stop as the backup is lost":
            await self._lose_the_heir(self._world.primary_of(machine.shard), seconds)
        else:
            if kind == "lost disk":
                machine.kill(seconds)
            machine.drive.delete_folder()
        await asyncio.sleep(_STEADY_S)

    async def _lose_the_heir(self, primary, seconds):
        """The backup dies with its disk just as the primary has stepped down for it."""
        backup, node = self._world.pairs[primary.shard][primary.replica - 1], primary.node
        primary.terminate(seconds)
        while node.availability.is_primary() and primary.node is node:
            await asyncio.sleep(0.0005)
        if not backup.node.availability.is_primary():
            backup.kill(seconds)
            backup.drive.delete_folder()

    def begin(self, kind, machine, seconds):
        """It strikes at once, and gives a task that lasts as long as it does."""
        stack = ExitStack()
        if kind in ("kill", "stop", "power loss", "power loss of both"):
            self._end(kind, machine, seconds)
        elif (lasting := self._lasting_fault(kind, machine)) is not None:
            self._count(kind, machine, seconds)
            stack.enter_context(lasting)

        async def last():
            with stack:
                await asyncio.sleep(seconds)

        return self._world.process.spawn(last())

    def _begin_at_a_step(self, kind, machine, seconds):
        """Steps are many where much is going on, so this strikes in the midst of that."""
        return asyncio.create_task(self._at_a_step(kind, machine, seconds))

    async def _at_a_step(self, kind, machine, seconds):
        left, begun = self._rng.choice([5, 20, 80]) * self._rng.random(), []

        def on_step(what):
            nonlocal left
            if (left := left - 1) < 0:
                self._world.note(f"before {what}:")
                machine.on_steps.remove(on_step)
                begun.append(self.begin(kind, machine, seconds))

        machine.on_steps.append(on_step)
        await asyncio.sleep(2)
        if not begun:
            machine.on_steps.remove(on_step)
        await asyncio.gather(*begun)

    def _end(self, kind, machine, seconds):
        world, is_power = self._world, kind.startswith("power")
        victims = world.pairs[machine.shard] if kind.endswith("both") else [machine]
        if is_power and not world.settings.syncs_always:
            # A process that does not run does not sync, so its last second is longer ago.
            if not all(m.is_running and m.steady_since < world.now - _STEADY_S for m in victims):
                return
            self._on_power_loss()
        if is_power or machine.process.is_alive:
            self._count(kind, machine, seconds)
        for each in victims:
            end = each.lose_power if is_power else each.terminate if kind == "stop" else each.kill
            end(seconds)

    def _lasting_fault(self, kind, machine):
        network, name = self._world.network, machine.name
        others = [each for each in (*network.hosts, "client", API) if each != name]
        partner = self._world.pairs[machine.shard][machine.replica - 1].name
        other = self._rng.choice(
            [self._rng.choice(others), partner if partner != name else "client"]
        )
        match kind:
            case "pause" if machine.process.is_alive and not machine.process.is_paused:
                return self._paused(machine)
            case "partition":
                return _among(network.cuts, (name, other), (other, name))
            case "one-way partition":
                return _among(network.cuts, self._rng.choice([(name, other), (other, name)]))
            case "isolation":
                cut_off = [each for each in others if each != "client" or self._rng.random() < 0.5]
                return _among(network.cuts, *(p for o in cut_off for p in ((name, o), (o, name))))
            case "cut off from Lease and replica":
                return _among(network.cuts, (name, API), (name, partner), (partner, name))
            case "API server away":
                return _among(network.cuts, *((each, API) for each in network.hosts))
            case "lost messages":
                return _among(network.lossy, name)
            case "late messages":
                return _among(network.slow, name)
            case "full memory" if not machine.is_memory_full:
                return _set(machine, "is_memory_full", True)
            case "store away" if not machine.is_store_away:
                return _set(machine, "is_store_away", True)
            case _ if kind in _DISK_FAULTS and machine.drive.fault is None:
                return _set(machine.drive, "fault", _DISK_FAULTS[kind])
        return None

    @contextmanager
    def _paused(self, machine):
        process = machine.process
        process.is_paused = True
        yield
        process.resume()
        machine.steady_since = self._world.now


@contextmanager
def _among(items, *added):
    items += added
    yield
    for each in added:
        items.remove(each)


@contextmanager
def _set(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    yield
    setattr(owner, name, before)
