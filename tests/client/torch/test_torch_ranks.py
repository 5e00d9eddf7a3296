"""Real processes under torchrun: the reducer, tables under DDP, and the examples."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import needs
from support.launching import launch
from support.shards import ROOT, free_ports


def python(*arguments, ranks=0):
    needs.module("torch")
    launcher = [
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        "--master-addr=127.0.0.1",
    ]
    command = [sys.executable, *([*launcher, f"--master-port={free_ports(1)[0]}"] if ranks else [])]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [*command, *arguments], capture_output=True, text=True, env=environment, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_equal_one_process_on_the_joined_batch(connect, clusters, ranks):
    connect(2)
    assert (
        python(ROOT / "tests/support/ranks.py", clusters[2].url, ranks=ranks).count("checked")
        == ranks
    )


@pytest.mark.slow
def test_pytorch_s_tools_and_join_under_ddp(connect, clusters):
    connect(2)
    program = Path(__file__).parent / "programs/under_ddp.py"
    assert launch(program, clusters[2].url, ranks=2).count("checked") == 2


@pytest.mark.parametrize(
    ("example", "data", "ranks", "auc_min"),
    [("deepfm.py", "criteo_10k.tsv", 2, 0.7), ("rating_towers.py", "ml-100k/u.data", 0, 0.76)],
)
def test_the_examples_learn(connect, clusters, example, data, ranks, auc_min):
    connect(2)
    output = python(
        ROOT / "examples" / example, needs.public_data(data), "--url", clusters[2].url, ranks=ranks
    )
    assert json.loads(output)["auc"] > auc_min
