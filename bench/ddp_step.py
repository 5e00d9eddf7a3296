"""A step under DistributedDataParallel: a collection of 26 tables and one dense layer.

    python bench/ddp_step.py [--batch 512] [--steps 100] [--cache 1Gi] [RANKS ...]

Each rank is a process of this machine, with its own batch. The tables are on two shards in memory.
The steps are timed first as they are, and then with PyTorch's clipping. A cache starts with
every row.
"""

import argparse
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn

import shardwell as sw
import shardwell.torch as swt
from shardwell_server.launcher import local_cluster

TABLES, ROWS, DIM = 26, 80_000, 16


class Model(nn.Module):
    def __init__(self, ps):
        super().__init__()
        specs = [sw.SparseSpec(f"t{n}", DIM, sw.RowWiseAdaGrad()) for n in range(TABLES)]
        modules = {spec.name: swt.Embedding(ps.create_table(spec)) for spec in specs}
        self.features, self.head = swt.EmbeddingCollection(modules), nn.Linear(TABLES * DIM, 1)

    def forward(self, ids):
        return self.head(self.features(dict(zip(self.features, ids, strict=True)), joined=True))


def train(rank, ranks, meeting, urls, args):
    torch.set_num_threads(1), torch.manual_seed(rank)
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=ranks)
    with sw.connect_sync(urls) as ps:
        model = nn.parallel.DistributedDataParallel(Model(ps))
        dense = torch.optim.SGD(model.parameters(), 0.01)
        optimizer = swt.TableOptimizer(model, dense, cache=args.cache)
        with torch.no_grad():
            for ids in torch.arange(ROWS).split(8000) if args.cache else ():
                model(ids.expand(TABLES, -1))
        for clips in (False, True):
            times = []
            for ids in torch.randint(ROWS, (args.steps, TABLES, args.batch)):
                start = time.perf_counter()
                optimizer.zero_grad()
                model(ids).square().mean().backward()
                if clips:
                    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                times.append(1000 * (time.perf_counter() - start))
            if rank == 0:
                print(
                    f"{ranks} ranks, {clips=}: {sorted(times)[len(times) // 2]:.1f} ms", flush=True
                )
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", type=int, nargs="*", default=[2, 4, 8])
    parser.add_argument("--batch", type=int, default=512)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--cache")
    args = parser.parse_args()
    torch.optim.SGD([torch.zeros(1)])  # imports the compiler once, before the ranks are forked
    with local_cluster(2) as cluster, tempfile.TemporaryDirectory() as folder:
        for ranks in args.ranks:
            arguments = ranks, f"{folder}/{ranks}", cluster.urls, args
            torch.multiprocessing.start_processes(train, arguments, ranks, start_method="fork")


if __name__ == "__main__":
    main()
