"""One seed's run: a cluster, some kinds of fault, and all the work that can be judged under them.

    PYTHONPATH=tests python -m simulation.storm SEED

replays one, and prints its history.
"""

import asyncio
import random
import sys
from collections import Counter
from typing import NamedTuple

import shardwell as sw
from simulation.changes import Operator
from simulation.faults import REFUSING, Faults, kinds_for
from simulation.trainers import Ledger, Ranks, Trainer
from simulation.world import Settings, simulate

FAULTS = 50


class Outcome(NamedTuple):
    faults: Counter
    work: Counter
    history: list


def storm(seed, faults=FAULTS, kinds=None, **settings):
    """It raises if a promise is broken. What is not given is chosen by the seed."""
    rng = random.Random(f"storm {seed}")
    shards = rng.randint(1, 3)
    chosen = {
        "shards": shards,
        "spares": rng.randint(0, min(2, 4 - shards)),
        "has_replicas": rng.random() < 0.5,
        "syncs_always": rng.random() < 0.5,
        "peer_deadline_s": rng.choice([5, 30]),
    }
    settings = Settings(**chosen | settings)
    if kinds is None:
        # A few kinds at a time meet each other far more often than all would.
        kinds = rng.sample(kinds_for(settings), rng.choice([3, 5, 8, 14]))
        if not settings.syncs_always and any(each.startswith("power") for each in kinds):
            kinds = [each for each in kinds if each != "failed sync"]  # which stretches a second
    return simulate(lambda world: _story(world, kinds, faults), settings, seed)


async def _story(world, kinds, count):
    loses_seconds = not world.settings.syncs_always and any(k.startswith("power") for k in kinds)
    refuses = not {*REFUSING, "deleted folder"}.isdisjoint(kinds)
    await world.until_whole()
    async with world.connect() as ps, world.connect() as own, sw.connect("local") as undisturbed:
        ledger, operator, ranks = Ledger(world, ps), Operator(world, own), Ranks(world)
        trainer = Trainer(world, ps, shrinks=not refuses and world.settings.peer_deadline_s >= 30)
        for each in ledger, trainer, operator:
            await each.begin()
        await asyncio.sleep(2)
        faults = Faults(world, kinds, ledger.forgive_the_last_second)
        striking = asyncio.create_task(faults.strike(count))

        def keeps_on():
            return not striking.done()

        work = [ledger.work(keeps_on), ledger.work(keeps_on)]
        work.append(operator.work(keeps_on, is_lazy=loses_seconds))
        work += [] if loses_seconds else [trainer.work(keeps_on)]
        has_ranks = not (loses_seconds or refuses) and world.settings.peer_deadline_s >= 30
        await asyncio.gather(striking, *work, *([ranks.work(keeps_on)] if has_ranks else []))

        for when in "at the end", "after a last power loss":
            await world.until_whole()
            await world.until_settled()
            await ledger.check()
            await operator.require([operator.state], when)
            await trainer.check(undisturbed)
            await undisturbed.drop_table(Trainer.SPEC.name)
            if has_ranks:
                await ranks.check(ps)
            await asyncio.sleep(2)
            for machine in world.machines:  # any backup then takes over
                machine.lose_power()
    done = {
        "acknowledged pushes": ledger.acknowledged,
        "trainer's steps": trainer.steps,
        "sync steps": ranks.steps,
        "cluster changes": len(operator.outcomes),
        "simulated seconds": round(world.now),
    }
    return Outcome(faults.counts, Counter(done), world.history)


if __name__ == "__main__":
    try:
        print(*storm(int(sys.argv[1])).history, sep="\n")
    except Exception as error:
        print(*error.history, sep="\n")
        error.__notes__ = [error.__notes__[-1].partition("\n")[0]]
        raise
