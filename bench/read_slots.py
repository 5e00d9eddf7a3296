"""How fast slot text is parsed on one core, and in how much memory.

    python bench/read_slots.py [MEGABYTES]

Each format is read in a process of its own, once at this size and once at ten times it. The rows
have the shape of Criteo's: a label, 13 floats and 26 ids. `found` includes the pass that finds
the slots; `given` is with the slots declared.
"""

import multiprocessing
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from shardwell.data import Reader, Slot

ROWS = 2000


def lines(form, rng):
    labels, floats = rng.integers(2, size=ROWS), rng.random((ROWS, 13)).round(6)
    ids = rng.integers(1, 2**64 if form == "feasign:slot" else 10**6, (ROWS, 26), dtype=np.uint64)
    for label, amounts, own in zip(labels, floats, ids, strict=True):
        numbered = list(enumerate(own, 1))
        yield " ".join(
            {
                "multislot": [f"1 {label} 13", *map(str, amounts), *(f"1 {key}" for key in own)],
                "slot:value": [
                    f"click:{label}",
                    *(f"dense:{x}" for x in amounts),
                    *(f"{n}:{key}" for n, key in numbered),
                ],
                "feasign:slot": [f"{label}:0", *(f"{key}:{n}" for n, key in numbered)],
                "libsvm": [str(label), *(f"{key}:1" for key in own)],
                "libffm": [str(label), *(f"{n}:{key}:0.3651" for n, key in numbered)],
            }[form]
        )


def measure(path, form):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    slots, rates = next(iter(Reader(path.with_suffix(".small"), form))).slots, []
    for given in (None, [Slot(**vars(slot)) for slot in slots]):
        start = time.perf_counter()
        sum(map(len, Reader(path, form, given)))
        rates.append(path.stat().st_size / 1e6 / (time.perf_counter() - start))
    return rates, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main(megabytes):
    print(f"{'format':14}{'MB':>6}{'found MB/s':>12}{'given MB/s':>12}{'peak MiB':>10}")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log")
        for form in ("multislot", "slot:value", "feasign:slot", "libsvm", "libffm"):
            text = "\n".join(lines(form, np.random.default_rng(0))) + "\n"
            path.with_suffix(".small").write_text(text)
            for size in (megabytes, 10 * megabytes):
                with path.open("w") as file:
                    file.writelines([text] * (size * 10**6 // len(text)))
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    (found, given), peak = pool.apply(measure, (path, form))
                print(f"{form:14}{size:6}{found:12.0f}{given:12.0f}{peak:10.0f}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 50)
