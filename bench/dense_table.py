"""A push and a pull of a dense table with Adam, beside one step of PyTorch's fused Adam.

python bench/dense_table.py
"""

import itertools

import numpy as np
import torch
from report import in_turns, show

import shardwell as sw
from shardwell_server.launcher import local_cluster

WEIGHTS = 1 << 22


def repeating(step):
    def take_steps(batches):
        for _ in batches:
            step()

    return take_steps


def main():
    grads = np.random.default_rng(0).standard_normal(WEIGHTS, np.float32)
    parameter = torch.nn.Parameter(torch.zeros(WEIGHTS))
    parameter.grad = torch.from_numpy(grads)
    optimizer = torch.optim.Adam([parameter], fused=True)
    with local_cluster(2) as cluster, sw.connect_sync(cluster.urls) as ps:
        ps.create_table(sw.DenseSpec("dense", (WEIGHTS,), sw.Adam()))
        systems = {
            "ours": repeating(lambda: ps.push({"dense": grads}, then_pull={"dense": None})),
            "theirs": repeating(optimizer.step),
        }
        taken = in_turns(systems, itertools.repeat(None), rounds=5)
    show("Two in-memory shards over fused Adam", taken["ours"], taken["theirs"], "ms")


if __name__ == "__main__":
    main()
