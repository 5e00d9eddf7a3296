"""Strikes simulated clusters with faults, and counts the promises that were broken.

    python bench/faults.py [--faults 10000] [--first-seed 0] [--every-step | --remedy]

The shards, their routes and the clients are the real ones; tests/simulation has the rest.
"""

import argparse
import itertools
import os
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from simulation.changes import Operator
from simulation.remedy import remedy_run
from simulation.steps import at_every_step
from simulation.storm import FAULTS, storm


def one_storm(seed):
    try:
        return *storm(seed)[:2], None
    except Exception as error:
        return Counter(), Counter(), f"seed {seed}: {error!r}"


def one_remedy(seed):
    try:
        return Counter(runs=1), remedy_run(seed)[0], None
    except Exception as error:
        return Counter(), Counter(), f"seed {seed} of simulation.remedy: {error!r}"


def one_change(case):
    change, has_replicas = case
    name = f"{change.rstrip('_')}{', with replicas' * has_replicas}"
    try:
        endings = at_every_step(change, has_replicas=has_replicas)
    except Exception as error:
        return Counter(), Counter(), f"{name}: {error!r}"
    return Counter({name: endings.total()}), Counter(ended_old=endings["old"]), None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=10_000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--every-step", action="store_true", help="of each change, not storms")
    parser.add_argument("--remedy", action="store_true", help="after flipped bits and old folders")
    options, began = parser.parse_args(), time.monotonic()
    seeds = range(options.first_seed, options.first_seed - (-options.faults // FAULTS))
    cases = itertools.product(Operator.CHANGES, (False, True))
    one_seed = one_remedy if options.remedy else one_storm
    run, inputs = (one_change, cases) if options.every_step else (one_seed, seeds)
    faults, work, broken = Counter(), Counter(), []
    with ProcessPoolExecutor(options.processes) as pool:
        for struck, done, failure in pool.map(run, inputs):
            faults, work = faults + struck, work + done
            broken += filter(None, [failure])
    for name, count in [*faults.most_common(), ("faults in all", faults.total()), *work.items()]:
        print(f"{count:>9,}  {name.replace('_', ' ')}")
    print(
        f"{len(broken):>9,}  broken promises, in {time.monotonic() - began:.0f} s",
        *broken,
        sep="\n",
    )
    sys.exit(bool(broken))


if __name__ == "__main__":
    main()
