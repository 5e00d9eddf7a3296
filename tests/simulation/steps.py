"""One change to a cluster, with one fault at a chosen step of one process.

A step is a change to its disk, a request that arrives, or an answer that leaves. The seed is always
the same, so each run is the one before it up to the fault.
"""

import asyncio
from collections import Counter
from functools import partial

from simulation.changes import Operator
from simulation.faults import Faults
from simulation.world import Settings, simulate

# Each fault, and the steps at which it can make a difference.
FAULTS = {
    "power loss": ("",),
    "kill": ("write", "sync", "answer"),
    "full disk": ("write",),
    "failed sync": ("sync",),
    "full memory": ("request",),
    "isolation": ("request", "answer"),
}
_PEER_DEADLINE_S = 4
_BRIEF = {"power loss": 0.1, "kill": 0.1, "failed sync": 0.3}  # the others outlast that deadline


def at_every_step(change, faults=FAULTS, *, has_replicas=False, every=1):
    """How many runs ended in each way. With `every`, only each so many steps is tried."""
    settings = Settings(2, int(change == "grow"), has_replicas, False, _PEER_DEADLINE_S)
    steps = simulate(lambda world: _story(world, change, None, None), settings)[1]
    cases = [
        (fault, step)
        for fault in faults
        for step, what in enumerate(steps)
        if what.startswith(FAULTS[fault])
    ]
    endings = Counter()
    for fault, step in cases[every // 2 :: every]:
        ending, taken = simulate(lambda w, f=fault, s=step: _story(w, change, f, s), settings)
        assert taken[: step + 1] == steps[: step + 1], "the run was another before the fault"
        endings[ending] += 1
    return endings


async def _story(world, change, fault, at_step):
    await world.until_whole()
    async with world.connect() as ps:
        await (operator := Operator(world, ps)).begin()
        await asyncio.sleep(1.5)  # until its rows are synced
        steps, lasting, old = [], [], operator.state
        faults = Faults(world, [], lambda: None)

        def on_step(machine, what):
            steps.append(what)
            if len(steps) - 1 == at_step:
                world.note(f"before {what}:")
                lasting.append(faults.begin(fault, machine, _BRIEF.get(fault, 6)))

        for machine in world.machines:
            machine.on_steps.append(partial(on_step, machine))

        async def once_answered():
            for machine in world.machines:
                machine.on_steps.clear()
            await asyncio.gather(*lasting)

        await operator.carry_out(change, once_answered)
        await world.until_whole()
        if operator.state.tables:
            await ps.save("after")  # which nothing that is left over may stop
        await operator.require([operator.state], "a moment later")
    return "old" if operator.state == old else "new", steps
