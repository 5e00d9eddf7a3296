"""A two-tower model on MovieLens ratings, with its embeddings in Shardwell.

    python examples/rating_towers.py u.data --url http://127.0.0.1:8470

Without --url it trains the same model on `torch.nn.Embedding`, to compare speeds.
"""

import argparse
import json
import time
from contextlib import ExitStack

import numpy as np
import torch
from torch import nn

import shardwell as sw
import shardwell.torch as swt
from shardwell.data import Dataset

DIM, LR = 32, 0.05


class TwoTowers(nn.Module):
    def __init__(self, users, items):
        super().__init__()
        self.users, self.items = users, items
        self.towers = nn.ModuleList(
            nn.Sequential(
                nn.Linear(DIM, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, DIM)
            )
            for _ in range(2)
        )

    def forward(self, users, items):
        return (self.towers[0](self.users(users)) * self.towers[1](self.items(items))).sum(1)


def main(options, stack):
    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    log = Dataset(options.data).instances
    users, items = (torch.from_numpy(log[name].values.view(np.int64)) for name in ("user", "item"))
    liked, cut = torch.from_numpy(log.dense("rating")[:, 0]), len(log) * 4 // 5
    if options.url:
        ps = stack.enter_context(sw.connect_sync(options.url))
        specs = (
            sw.SparseSpec(f"{options.name}.{side}", DIM, sw.AdaGrad(LR), sw.Normal(0, 0.1))
            for side in ("users", "items")
        )
        model = TwoTowers(*(swt.Embedding(ps.create_table(spec)) for spec in specs))
        tables = swt.TableOptimizer(model)
    else:
        users, items = (each.unique(return_inverse=True)[1] for each in (users, items))
        weights = (0.1 * torch.randn(int(each.max()) + 1, DIM) for each in (users, items))
        model = TwoTowers(
            *(nn.Embedding.from_pretrained(each, freeze=False, sparse=True) for each in weights)
        )
        tables = torch.optim.Adagrad([model.users.weight, model.items.weight], LR)
    optimizers = tables, torch.optim.Adam(model.towers.parameters(), 1e-3)

    start = time.perf_counter()
    for _ in range(options.epochs):
        batches = (
            (users[rows], items[rows], liked[rows])
            for rows in torch.randperm(cut).split(options.batch)
        )
        if options.url:
            batches = swt.Prefetcher(batches)
        for *inputs, labels in batches:
            nn.functional.binary_cross_entropy_with_logits(model(*inputs), labels).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    seconds, scores = time.perf_counter() - start, sw.Scores()
    with torch.no_grad():
        scores.add(model(users[cut:], items[cut:]), liked[cut:].numpy())
    print(
        json.dumps(
            {"auc": scores.auc, "examples_per_second": round(cut * options.epochs / seconds)}
        )
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--url")
    parser.add_argument("--name", default="towers")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch", type=int, default=1024)
    parser.add_argument("--threads", type=int, default=1, help="PyTorch's")
    with ExitStack() as stack:
        main(parser.parse_args(), stack)
