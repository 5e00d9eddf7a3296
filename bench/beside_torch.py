"""The PyTorch examples beside themselves on `nn.Embedding`, and the reducer beside stock DDP.

    python bench/beside_torch.py examples DATA_FOLDER
    python bench/beside_torch.py reducer

Each comparison runs in alternating rounds, and prints medians and the range of the ratio.
"""

import json
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import shardwell.torch as swt
from shardwell_server.launcher import local_cluster

EXAMPLES = Path(__file__).parents[1] / "examples"
ROUNDS = 3


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return [sys.executable, "-m", "torch.distributed.run", *flags, *arguments]


def show(what, ours, theirs, unit):
    ratios = [mine / other for mine, other in zip(ours, theirs, strict=True)]
    print(
        f"{what}: {statistics.median(ours):,.1f} to {statistics.median(theirs):,.1f} {unit}, "
        f"ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
        flush=True,
    )


def examples(data):
    def rate(command):
        output = subprocess.check_output(command, stderr=subprocess.DEVNULL)
        return json.loads(output)["examples_per_second"]

    commands = {
        "DeepFM": torchrun(EXAMPLES / "deepfm.py", data / "criteo_10k.tsv", "--epochs=15"),
        "two towers": [
            sys.executable,
            EXAMPLES / "two_towers.py",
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
    elif sys.argv[1] == "reducer":
        subprocess.run(torchrun(__file__, "rank"), check=True)
    else:
        reducer()
