"""A trainer that uses only the first release's calls, so that any release can run it.

It prints the tables' digests at each stage.
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import shardwell as sw
import shardwell.paddle as swp

url, folder = sys.argv[1], Path(sys.argv[2])
SPECS = [
    sw.SparseSpec("plain", 5, sw.Adam(0.1), sw.Normal()),
    sw.SparseSpec("float16", 3, sw.SGD(0.1), dtype="float16"),
    sw.SparseSpec("bfloat16", 4, sw.RowWiseAdaGrad(0.1), dtype="bfloat16"),
    sw.SparseSpec("counted", 4, sw.Ftrl(), counts=sw.Counts(0.9, max_idle=1)),
    sw.SparseSpec("admitted", 4, sw.AdaGrad(0.1), admission=sw.AdmitByProbability(0.3)),
    swp.PaddleSpec("paddle", 4, embedx_threshold=1),
]
rng, stages = np.random.default_rng(0), {}


def note(stage):
    stages[stage] = {name: ps.table(name).digest() for name in ps.tables()}


def train(steps):
    for _ in range(steps):
        for table in sparse:
            keys = rng.zipf(1.2, 300) % 2000
            seen = {"clicks": keys % 2} if table.spec.counts else {}
            table.push(keys, table.pull(keys) - keys[:, None] % 3, **seen)
        dense.push(dense.pull() - 1, lr=0.2)


def in_group(rank, mode):
    with (
        sw.connect_sync(url) as own,
        sw.SyncMember(own, f"{folder.name}-{mode}", rank, 2) as member,
        member.communicator(mode) as communicator,
    ):
        rows = communicator.create_table(sw.SparseSpec(mode, 2, sw.SGD(1), sw.Zeros()))
        totals = communicator.create_table(sw.DenseSpec(f"{mode}-dense", (70,), sw.SGD(1)))
        for step in range(3):
            rows.push([step, rank, 9], np.ones((3, 2)))
            totals.push(np.ones(70))
            communicator.step()
        communicator.barrier()
        member.send(1 - rank, "note", b"%d" % rank)
        assert member.receive("note").data == b"%d" % (1 - rank)
        assert member.sum(rank + 1) == 3


with sw.connect_sync(url) as ps, ThreadPoolExecutor() as pool:
    sparse = list(map(ps.create_table, SPECS))
    dense = ps.create_table(sw.DenseSpec("dense", (13, 11), sw.Adam(), sw.Uniform()))
    train(5)
    for mode in ("sync", "half-async", "async", "geo"):
        list(pool.map(in_group, range(2), [mode] * 2))
    ps.save("whole")
    note("whole")

    train(2)
    sparse[0].set([1, 2], np.ones((2, 5)))
    sparse[0].delete(range(20, 60))
    sparse[0].configure(lr=0.01)
    sparse[3].shrink()
    ps.save("changes", base="whole")
    note("changes")

    # A log that is far larger than the tables leads to a snapshot.
    wide = ps.create_table(sw.SparseSpec("wide", 512, sw.Sum()))
    for _ in range(50):
        wide.push(range(50), np.ones((50, 512)))
    time.sleep(0.5)

    for suffix in ("safetensors", "parquet"):
        ps.export_table("plain", folder / f"plain.{suffix}")
    ps.import_table("imported", folder / "plain.safetensors")
    ps.load("whole", tables=["plain", "admitted"], merge=True)
    ps.load_table("float16", "whole", into="dropped").clear()
    ps.drop_table("dropped")
    train(2)
    assert sum(page.keys.size for page in sparse[0].scan()) == sparse[0].stats().rows
    note("end")
print(json.dumps(stages))
