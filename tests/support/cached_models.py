"""Seeded training runs of small models, with or without a row cache. It needs torch."""

from contextlib import nullcontext

import torch
from torch import nn

import shardwell as sw
import shardwell.torch as swt
from shardwell.protocol.specs import PaddleSpec

ROWS = 400


class Collected(nn.Module):
    """Two of its modules share a table. If it `is_mixed`, two tables cannot be cached."""

    def __init__(self, ps, is_mixed):
        super().__init__()
        specs = {
            "users": sw.SparseSpec("users", 4, sw.Adam(0.05), sw.Normal(0, 1)),
            "items": sw.SparseSpec("items", 8, sw.RowWiseAdaGrad(0.1), counts=sw.Counts()),
            "tags": sw.SparseSpec("tags", 3, sw.AdaGrad(0.1), admission=sw.AdmitByCount(2)),
        }
        if is_mixed:
            specs["half"] = sw.SparseSpec("half", 4, sw.SGD(0.1), dtype="bfloat16")
            specs["paddle"] = PaddleSpec("paddle", 5, embedx_threshold=0.2)
        modules = {name: swt.Embedding(ps.create_table(spec)) for name, spec in specs.items()}
        modules["history"] = swt.EmbeddingBag(modules["items"].table, padding_idx=0)
        self.features = swt.EmbeddingCollection(modules)
        self.head = nn.Linear(8 + sum(spec.dim for spec in specs.values()), 1)

    def forward(self, ids):
        by_name = {name: ids[:, n] for n, name in enumerate(self.features)} | {"history": ids}
        return self.head(self.features(by_name, joined=True))


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(ROWS, 4, padding_idx=0), nn.Embedding(ROWS, 4)
        self.history, self.head = nn.EmbeddingBag(ROWS, 4, mode="sum"), nn.Linear(4, 1)
        self.history.weight = self.items.weight

    def forward(self, ids):
        users = self.users(ids[:, 0]) + self.users(ids[:, 1])
        history = self.history(ids, None, self.head.bias.expand(ids.shape))
        return self.head(users * self.items(ids[:, 2]) + history)


def draw_ids(count, seed=0):
    uniform = torch.rand((count, 24, 6), generator=torch.Generator().manual_seed(seed))
    return list((ROWS * uniform**2).long())


class Run:
    def __init__(self, ps, kind, cache, *, is_parallel=False):
        torch.manual_seed(0)
        self.ps = ps
        if kind == "offloaded":
            self.model = swt.offload(Plain(), ps, optimizer=sw.AdaGrad(0.1))
        else:
            self.model = Collected(ps, kind == "mixed")
        self.wrapped = (
            nn.parallel.DistributedDataParallel(self.model) if is_parallel else self.model
        )
        dense = torch.optim.Adam(self.model.head.parameters(), 0.01)
        self.optimizer = swt.TableOptimizer(self.wrapped, dense, cache=cache)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.99)
        self.state = {"model": self.model, "optimizer": self.optimizer, "rates": self.scheduler}

    def train(self, batches, prefetches=False):
        """Return the losses. Every fourth batch is accumulated, and some steps are clipped."""
        losses, no_sync = [], getattr(self.wrapped, "no_sync", nullcontext)
        for number, ids in enumerate(swt.Prefetcher(batches) if prefetches else batches):
            with no_sync() if number % 4 == 2 else nullcontext():
                loss = (self.wrapped(ids) - 1).square().mean()
                loss.backward()
            losses.append(loss.item())
            if number % 4 == 2:
                continue
            if number % 2:
                self.optimizer.clip_grad_norm_(0.5)
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
            if number % 8 == 7:
                with torch.no_grad():
                    losses.append(self.model.eval()(ROWS - 1 - ids).sum().item())
                self.model.train()
        return losses

    def digests(self):
        return {name: self.ps.table(name).digest() for name in self.ps.tables()}
