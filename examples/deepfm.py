"""DeepFM on a Criteo log, with its embeddings in Shardwell.

    shardwell up &
    torchrun --nproc-per-node 2 examples/deepfm.py criteo.tsv --url http://127.0.0.1:8470

Without --url it trains the same model on `torch.nn.Embedding`, to compare speeds.
"""

import argparse
import json
import time
from contextlib import ExitStack

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import shardwell as sw
import shardwell.torch as swt
from shardwell.data import Dataset

DIM, LR = 16, 0.02
IDS, NUMBERS = [f"c{n}" for n in range(1, 27)], [f"i{n}" for n in range(1, 14)]


class DeepFM(nn.Module):
    def __init__(self, linear, factors):
        super().__init__()
        self.linear, self.factors = linear, factors
        self.numbers = nn.Linear(len(NUMBERS), 1)
        widths = [len(IDS) * DIM + len(NUMBERS), 400, 400, 400]
        layers = [each for width in widths[:-1] for each in (nn.Linear(width, 400), nn.ReLU())]
        self.deep = nn.Sequential(*layers, nn.Linear(400, 1))

    def forward(self, ids, numbers):
        factors = self.factors(ids)
        pairs = (factors.sum(1).square() - factors.square().sum(1)).sum(1, keepdim=True) / 2
        deep = self.deep(torch.cat([factors.flatten(1), numbers], 1))
        return (self.linear(ids) + self.numbers(numbers) + pairs + deep).squeeze(1)


def read(path):
    log = Dataset(path).instances
    ids = np.stack([log[name].values for name in IDS], 1).view(np.int64)
    numbers = np.log1p(np.hstack([log.dense(name, 1) for name in NUMBERS]).clip(0)) / 4
    return map(torch.from_numpy, (ids, numbers, log.dense("label")[:, 0]))


def on_shardwell(ps, name):
    linear = ps.create_table(sw.SparseSpec(f"{name}.linear", 1, sw.AdaGrad(LR), sw.Zeros()))
    factors = ps.create_table(
        sw.SparseSpec(f"{name}.factors", DIM, sw.AdaGrad(LR / 10), sw.Normal(0, 0.01))
    )
    model = DeepFM(swt.EmbeddingBag(linear, mode="sum"), swt.Embedding(factors))
    return model, [swt.TableOptimizer(model, torch.optim.Adam(model.parameters(), 1e-3))]


def on_torch(rows):
    model = DeepFM(
        nn.EmbeddingBag(rows, 1, mode="sum", sparse=True), nn.Embedding(rows, DIM, sparse=True)
    )
    nn.init.zeros_(model.linear.weight)
    nn.init.normal_(model.factors.weight, std=0.01)
    tables = [{"params": model.linear.weight}, {"params": model.factors.weight, "lr": LR / 10}]
    dense = [*model.numbers.parameters(), *model.deep.parameters()]
    return model, [torch.optim.Adagrad(tables, LR), torch.optim.Adam(dense, 1e-3)]


def main(options, stack):
    dist.init_process_group("gloo")
    stack.callback(dist.destroy_process_group)
    torch.manual_seed(0)
    ids, numbers, labels = read(options.data)
    if options.url:
        model, optimizers = on_shardwell(
            stack.enter_context(sw.connect_sync(options.url)), options.name
        )
    else:
        distinct, ids = ids.unique(return_inverse=True)
        model, optimizers = on_torch(len(distinct))
    parallel, cut = nn.parallel.DistributedDataParallel(model), len(ids) * 4 // 5
    mine = torch.arange(cut - cut % dist.get_world_size())[dist.get_rank() :: dist.get_world_size()]
    batches = [
        (ids[rows], numbers[rows], labels[rows]) for rows in mine.split(options.batch)
    ] * options.epochs
    if options.url:
        batches = swt.Prefetcher(batches)

    dist.barrier()
    start = time.perf_counter()
    for *inputs, clicks in batches:
        nn.functional.binary_cross_entropy_with_logits(parallel(*inputs), clicks).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    dist.barrier()
    seconds = time.perf_counter() - start

    if dist.get_rank() == 0:
        scores = sw.Scores()
        with torch.no_grad():
            scores.add(model(ids[cut:], numbers[cut:]), labels[cut:].numpy())
        print(
            json.dumps(
                {"auc": scores.auc, "examples_per_second": round(cut * options.epochs / seconds)}
            )
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--url")
    parser.add_argument("--name", default="deepfm")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch", type=int, default=512, help="examples per step of one trainer")
    with ExitStack() as stack:
        main(parser.parse_args(), stack)
