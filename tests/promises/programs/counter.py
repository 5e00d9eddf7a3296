"""Adds ones, alone and in sync steps, until its input closes. It prints each step's number."""

import select
import sys

import numpy as np

import shardwell as sw

with (
    sw.connect_sync(sys.argv[1], deadline_s=120) as ps,
    sw.SyncMember(ps, "counters", 0, 1, lease_s=120) as member,
    member.communicator("sync") as communicator,
):
    alone = ps.create_table(sw.SparseSpec("alone", 8, sw.Sum(), sw.Zeros()))
    synced = communicator.create_table(sw.SparseSpec("synced", 8, sw.Sum(), sw.Zeros()))
    dense = communicator.create_table(sw.DenseSpec("dense", (100,), sw.Sum()))
    steps = 0
    while not select.select([sys.stdin], [], [], 0.005)[0]:
        alone.push(np.arange(500), np.ones((500, 8)))
        synced.push(np.arange(500), np.ones((500, 8)))
        dense.push(np.ones(100))
        communicator.step()
        print(steps := steps + 1, flush=True)
