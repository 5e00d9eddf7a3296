"""How fast training files are parsed on one core, and in how much memory.

    python bench/read_slots.py [MEGABYTES [FORMAT...]]

Each format is read in a process of its own, once at this size and once at ten times it. The rows
have the shape of Criteo's: a label, 13 amounts and 26 ids. `first` includes the pass that finds
the slots and their types, and `later` is any further pass. Rates are by the processor's time.
"""

import multiprocessing
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from shardwell.data import Reader

ROWS = 2000
FORMATS = ("criteo", "csv", "multislot", "slot:value", "feasign:slot", "libsvm", "libffm")
HEADER = ["label", *(f"amount{n}" for n in range(13)), *(f"id{n}" for n in range(26))]


def line(form, label, amounts, ids):
    numbered = list(enumerate(ids, 1))
    hexadecimal = [f"{key * 4099:08x}" for key in ids]
    fields = {
        "criteo": [label, *(int(100 * x) for x in amounts), *hexadecimal],
        "csv": [label, *amounts, *hexadecimal],
        "multislot": [f"1 {label} 13", *amounts, *(f"1 {key}" for key in ids)],
        "slot:value": [
            f"click:{label}",
            *(f"dense:{x}" for x in amounts),
            *(f"{n}:{key}" for n, key in numbered),
        ],
        "feasign:slot": [f"{label}:0", *(f"{key}:{n}" for n, key in numbered)],
        "libsvm": [label, *(f"{key}:1" for key in ids)],
        "libffm": [label, *(f"{n}:{key}:0.3651" for n, key in numbered)],
    }
    return {"criteo": "\t", "csv": ","}.get(form, " ").join(map(str, fields[form])) + "\n"


def some_lines(form):
    rng = np.random.default_rng(0)
    labels, amounts = rng.integers(2, size=ROWS), rng.random((ROWS, 13)).round(6)
    ids = rng.integers(1, 2**64 if form == "feasign:slot" else 10**6, (ROWS, 26), dtype=np.uint64)
    rows = zip(labels.tolist(), amounts.tolist(), ids.tolist(), strict=True)
    return "".join(line(form, *row) for row in rows)


def measure(path):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    sum(map(len, Reader(path.with_suffix(".small"))))  # loads the kernels
    start = time.process_time()
    reader = Reader(path)
    opened = time.process_time()
    sum(map(len, reader))
    end, megabytes = time.process_time(), path.stat().st_size / 1e6
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return megabytes / (end - start), megabytes / (end - opened), peak


def main(megabytes, forms):
    print(f"{'format':14}{'MB':>6}{'first MB/s':>12}{'later MB/s':>12}{'peak MiB':>10}")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log")
        for form in forms:
            header, text = (",".join(HEADER) + "\n") * (form == "csv"), some_lines(form)
            path.with_suffix(".small").write_text(header + text)
            for size in (megabytes, 10 * megabytes):
                with path.open("w") as file:
                    file.writelines([header, *[text] * max(1, size * 10**6 // len(text))])
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    first, later, peak = pool.apply(measure, (path,))
                print(f"{form:14}{size:6}{first:12.0f}{later:12.0f}{peak:10.0f}", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 50, sys.argv[2:] or FORMATS)
