"""The embedding part of a training step, on a model with a table for each feature.

    python bench/model_step.py [--tables 26] [--only WORD,WORD] [--paddle-python P] [BATCH ...]

A step looks up one id in each table, runs backward and updates. The tables hold 2,080,000 rows of
16 floats in all, on two shards. The optimizer is row-wise AdaGrad, or AdaGrad for `nn.Embedding`.
FBGEMM is TorchRec's kernel, and needs the package fbgemm-gpu-cpu. Paddle, installed as peers.py
says, has the same ids in one table, and takes its turns after the others.
"""

import argparse
import importlib.util
import itertools
import json
import subprocess
from pathlib import Path

import numpy as np
import torch
from report import in_turns, show
from torch import nn

import shardwell as sw
import shardwell.torch as swt
from shardwell_server.launcher import local_cluster

ROWS, DIM = 2_080_000, 16
COMPARED = [
    ("collection", "FBGEMM"),
    ("prefetched", "FBGEMM"),
    ("prefetched exactly", "FBGEMM"),
    ("collection", "Paddle"),
    ("collection", "one table"),
    ("collection", "nn.Embedding"),
    ("offloaded", "nn.Embedding"),
    ("offloaded, prefetched", "nn.Embedding"),
    ("preload", "nn.Embedding"),
    ("modules swapped", "nn.Embedding"),
]


def filled(ps, name, rows):
    table = ps.create_table(sw.SparseSpec(name, DIM, sw.RowWiseAdaGrad()))
    table.set(np.arange(rows), np.zeros((rows, DIM), "f4"))
    return swt.Embedding(table)


class Fields(nn.Module):
    def __init__(self, tables, rows):
        super().__init__()
        self.fields = nn.ModuleList(nn.Embedding(rows, DIM, sparse=True) for _ in range(tables))

    def forward(self, ids):
        return torch.cat([field(own) for field, own in zip(self.fields, ids, strict=True)], 1)


def systems(ps, tables, batch):
    """By name, a function that takes some steps. Each step's ids have a row for each table."""
    rows, names = ROWS // tables, [f"t{number}" for number in range(tables)]
    grads, starts = torch.randn(batch, tables * DIM), torch.arange(tables)[:, None] * rows
    one = filled(ps, "one", ROWS)
    features = swt.EmbeddingCollection({name: filled(ps, name, rows) for name in names})
    twin = Fields(tables, rows)
    offloaded = swt.offload(Fields(tables, rows), ps, optimizer=sw.RowWiseAdaGrad(), resume=True)
    modules = list(features.values())
    for_one, for_many = swt.TableOptimizer(one), swt.TableOptimizer(features)

    def loop(forward, optimizer):
        def steps(batches):
            for ids in batches:
                optimizer.zero_grad()
                forward(ids).backward(grads)
                optimizer.step()

        return steps

    def by_module(modules, ids):
        return torch.cat([module(own) for module, own in zip(modules, ids, strict=True)], 1)

    def preloaded(ids):
        swt.preload(dict(zip(modules, ids, strict=True)))
        return by_module(modules, ids)

    def by_name(batches):
        return (dict(zip(names, ids, strict=True)) for ids in batches)

    def prefetched(batches, exact):
        return swt.Prefetcher(by_name(batches), lambda ids: {features: ids}, exact=exact)

    joined = loop(lambda ids: features(ids, joined=True), for_many)
    one_line = loop(offloaded, swt.TableOptimizer(offloaded))
    found = {
        "offloaded": one_line,
        "offloaded, prefetched": lambda batches: one_line(swt.Prefetcher(batches)),
        "collection": lambda batches: joined(by_name(batches)),
        "prefetched": lambda batches: joined(prefetched(batches, False)),
        "prefetched exactly": lambda batches: joined(prefetched(batches, True)),
        "one table": loop(lambda ids: one((ids + starts).T).flatten(1), for_one),
        "preload": loop(preloaded, for_many),
        "modules swapped": loop(lambda ids: by_module(modules, ids), for_many),
        "nn.Embedding": loop(twin, torch.optim.Adagrad(twin.parameters())),
    }
    if importlib.util.find_spec("fbgemm_gpu"):
        found["FBGEMM"] = fbgemm(tables, rows, grads)
    return found


def fbgemm(tables, rows, grads):
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

    fused = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, DIM, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)] * tables,
        optimizer=ops.OptimType.EXACT_ROWWISE_ADAGRAD,
        device="cpu",
    )
    offsets = torch.arange(len(grads) * tables + 1)

    def steps(batches):
        for ids in batches:
            fused(ids.flatten(), offsets).backward(grads)

    return steps


def paddle_ms(python, batch, slots):
    """The better of its two ways to merge pushes."""
    script = Path(__file__).with_name("paddle_bench.py")
    command = [python, script, f"--batch={batch}", f"--slots={slots}", "--seconds=3"]
    outputs = [subprocess.check_output([*command, f"--merge-limit={limit}"]) for limit in (12, 1)]
    best = max(json.loads(each.splitlines()[-1])["ids_per_s"] for each in outputs)
    return 1000 * batch * slots / best


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("batches", type=int, nargs="*", default=[512, 4096])
    parser.add_argument("--tables", type=int, default=26)
    parser.add_argument("--only", default="")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--paddle-python")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.sparse.check_sparse_tensor_invariants.disable()
    with local_cluster(2) as cluster, sw.connect_sync(cluster.urls) as ps:
        for batch in args.batches:
            pool = itertools.cycle(torch.randint(ROWS // args.tables, (41, args.tables, batch)))
            chosen = {
                name: steps
                for name, steps in systems(ps, args.tables, batch).items()
                if not args.only or name in args.only.split(",")
            }
            print(f"batch {batch}, {args.tables} tables")
            taken = in_turns(chosen, pool, args.rounds)
            if args.paddle_python:
                taken["Paddle"] = [paddle_ms(args.paddle_python, batch, args.tables)] * args.rounds
            for ours, theirs in COMPARED:
                if ours in taken and theirs in taken:
                    show(f"  {ours}, beside {theirs}", taken[ours], taken[theirs], "ms")


if __name__ == "__main__":
    main()
