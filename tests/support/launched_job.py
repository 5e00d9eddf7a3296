"""A training program for `sw.launch`, as one process or as the ranks of a job.

Every rank adds 1 to the rows of 8 keys, so their value counts the pushes that the job ever made.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np

import shardwell as sw

KEYS = np.arange(8)


def push_once(ps):
    """Push once, and return the table."""
    table = ps.create_table(sw.SparseSpec("pushes", 1, sw.Sum(), sw.Zeros()))
    table.push(KEYS, np.ones((KEYS.size, 1)))
    return table


def report(ps, table):
    (count,) = set(table.pull(KEYS).ravel().tolist())
    urls = ps.shards()[0].peers
    print(json.dumps({"pushes": count, "urls": urls}), flush=True)


def train_under_ddp(ps):
    """Check three steps against one process that trains `nn.Embedding` on the joined batches."""
    import copy

    import torch
    import torch.distributed as dist

    import shardwell.torch as swt

    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(30, 4), torch.nn.Linear(4, 1))
    single, prefix = copy.deepcopy(model), f"after-{len(ps.tables())}."
    dist.barrier()
    swt.offload(model, ps, optimizer=sw.SGD(lr=0.1), prefix=prefix)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    ours = swt.TableOptimizer(parallel, torch.optim.SGD(model.parameters(), 0.1))
    theirs = torch.optim.SGD(single.parameters(), 0.1)
    for ids in torch.randint(30, (3, 8)):
        for module, optimizer, batch in (parallel, ours, ids[rank::size]), (single, theirs, ids):
            optimizer.zero_grad()
            module(batch).square().mean().backward()
            optimizer.step()
    rows = torch.from_numpy(ps.table(f"{prefix}0").pull(range(30)))
    torch.testing.assert_close(rows, single[0].weight.detach())


def as_one_process(options):
    with sw.launch(**options) as ps:
        table = push_once(ps)
        if os.environ.get("HANG") and os.fork() == 0:  # a loader's worker, which has all our pipes
            time.sleep(400)
            os._exit(0)
        report(ps, table)
        if os.environ.get("HANG"):
            time.sleep(400)
        sys.exit(0)


def under_torchrun(options):
    """Rank 1 is killed in the first attempt."""
    import torch.distributed as dist

    killed = Path(options["checkpoints"]).with_name("killed")
    is_first_attempt = not killed.exists()
    with sw.launch(**options) as ps:
        table = push_once(ps)
        with sw.SyncMember(ps, f"g{is_first_attempt}", *_place("RANK", "WORLD_SIZE")) as group:
            group.barrier()
            if is_first_attempt and group.rank == 1:
                killed.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(100 * is_first_attempt)
        dist.init_process_group("gloo")
        train_under_ddp(ps)
        report(ps, table)
    dist.destroy_process_group()


def under_slurm(options):
    with sw.launch(**options) as ps:
        table = push_once(ps)
        with sw.SyncMember(ps, "g", *_place("SLURM_PROCID", "SLURM_NTASKS")) as group:
            group.barrier()
        report(ps, table)


def under_ray(options):
    """The first attempt fails, and Ray Train starts the workers again."""
    import ray
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    folder = Path(options["checkpoints"]).parent

    def train():
        import torch.distributed as dist

        is_first_attempt = not (folder / "failed").exists()
        with sw.launch(**options) as ps:
            table = ps.create_table(sw.SparseSpec("pushes", 1, sw.Sum(), sw.Zeros()))
            table.push([7], [[1]])
            dist.barrier()
            if is_first_attempt:
                (folder / "failed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            (folder / f"pushes-{dist.get_rank()}").write_text(str(table.pull([7]).item()))

    ray.init(num_cpus=2, include_dashboard=False, object_store_memory=80 << 20)
    TorchTrainer(
        train,
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(
            "ranker", str(folder / "ray"), failure_config=FailureConfig(max_failures=1)
        ),
    ).fit()
    ray.shutdown()


def _place(*variables):
    return [int(os.environ[name]) for name in variables]


if __name__ == "__main__":
    globals()[sys.argv[1]](json.loads(os.environ["OPTIONS"]))
