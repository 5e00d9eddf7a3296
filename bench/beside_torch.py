"""Shardwell beside `nn.Embedding`, and its reducer beside stock DDP.

    python bench/beside_torch.py local
    python bench/beside_torch.py examples DATA_FOLDER
    python bench/beside_torch.py reducer

Each comparison runs in alternating rounds, and prints medians and the range of the ratio.
"""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import uvloop
from report import show
from torch import nn

import shardwell as sw
import shardwell.torch as swt
from shardwell_jobs.benchmark.measure import filled_table, time_steps
from shardwell_jobs.benchmark.workload import Workload, draw_batches
from shardwell_server.launcher import local_cluster

EXAMPLES = Path(__file__).parents[1] / "examples"
ROUNDS = 3


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return [sys.executable, "-m", "torch.distributed.run", *flags, *arguments]


def examples(data):
    def rate(command):
        output = subprocess.check_output(command, stderr=subprocess.DEVNULL)
        return json.loads(output)["examples_per_second"]

    commands = {
        "DeepFM": torchrun(EXAMPLES / "deepfm.py", data / "criteo_10k.tsv", "--epochs=15"),
        "two towers": [
            sys.executable,
            EXAMPLES / "rating_towers.py",
            data / "ml-100k/u.data",
            "--epochs=4",
        ],
    }
    with local_cluster(2) as cluster:
        for what, command in commands.items():
            rounds = [
                (rate([*command, "--url", cluster.urls[0]]), rate(command)) for _ in range(ROUNDS)
            ]
            show(what, *zip(*rounds, strict=True), "examples/s")


async def local():
    """Lookup and AdaGrad update of 4096 x 26 ids among 2 M, in this process, on one core."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    torch.sparse.check_sparse_tensor_invariants.disable()
    rows = np.arange(2_000_000, dtype=np.uint64)
    embedding = nn.Embedding(rows.size, 16, sparse=True)
    optimizer, grads = torch.optim.Adagrad(embedding.parameters()), torch.randn(4096, 26, 16) / 1e3

    def theirs(batches):
        start = time.perf_counter()
        for ids in torch.from_numpy(batches.astype(np.int64)):
            optimizer.zero_grad()
            embedding(ids).backward(grads)
            optimizer.step()
        return batches.size / (time.perf_counter() - start)

    async with (
        sw.connect("local") as ps,
        filled_table(ps, 16, rows, optimizer=sw.AdaGrad()) as (table, _),
    ):
        for distribution in ("uniform", "zipf"):
            batches = draw_batches(Workload(4096, 16, distribution), rows)
            theirs(batches)
            rounds = [
                ((await time_steps(table, batches, 2, 1))["ids_per_second"], theirs(batches))
                for _ in range(5)
            ]
            show(distribution, *np.array(rounds).T / 1e6, "M ids/s")


def reducer():
    """Steps of uniform ids on each of two ranks, with SGD."""
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())

    def stepper(wrapper, sparse):
        table = nn.EmbeddingBag(1_000_000, 64, mode="sum", sparse=sparse)
        model = wrapper(nn.Sequential(table, nn.Linear(64, 1)))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)

        def steps_per_second(batch, steps):
            ids = torch.randint(1_000_000, (steps, batch, 26))
            dist.barrier()
            start = time.perf_counter()
            for own in ids:
                optimizer.zero_grad()
                model(own).square().mean().backward()
                optimizer.step()
            return steps / (time.perf_counter() - start)

        steps_per_second(64, 2)
        return steps_per_second

    stock = nn.parallel.DistributedDataParallel
    ours, sparse, dense = (
        stepper(swt.DataParallel, True),
        stepper(stock, True),
        stepper(stock, False),
    )
    for batch in (512, 4096):
        rounds = [(ours(batch, 20), sparse(batch, 20), dense(batch, 3)) for _ in range(ROUNDS)]
        mine, *others = zip(*rounds, strict=True)
        for what, theirs in zip(("sparse", "dense"), others, strict=True):
            if dist.get_rank() == 0:
                show(f"{batch} x 26 ids, beside DDP's {what} path", mine, theirs, "steps/s")
    dist.destroy_process_group()


if __name__ == "__main__":
    if sys.argv[1] == "examples":
        examples(Path(sys.argv[2]))
    elif sys.argv[1] == "local":
        uvloop.run(local())
    elif sys.argv[1] == "reducer":
        subprocess.run(torchrun(__file__, "rank"), check=True)
    else:
        reducer()
