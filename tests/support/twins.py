"""One small model twice: on `torch.nn`'s embeddings, and offloaded. It needs torch."""

import copy
import itertools

import torch
from torch import nn

import shardwell as sw
import shardwell.torch as swt

ROWS, DIM, LR = 24, 4, 0.1
_prefixes = (f"twin{number}." for number in itertools.count())


class Scorer(nn.Module):
    """It calls one module twice, and has a bag whose weight is tied to another's."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.users, self.items = nn.Embedding(ROWS, DIM, padding_idx=0), nn.Embedding(ROWS, DIM)
        self.history, self.head = nn.EmbeddingBag(ROWS, DIM), nn.Linear(DIM, 1)
        self.history.weight = self.items.weight

    def forward(self, ids):
        users = self.users(ids[:, 0]) + self.users(ids[:, 1])
        return self.head(users * self.items(ids[:, 2]) + self.history(ids))[:, 0]

    def ids_of(self, ids):
        return {self.users: (ids[:, 0], ids[:, 1]), self.items: ids[:, 2], self.history: ids}


def twins(ps, optimizer=None, model=None, *, apart=False, **options):
    """With `apart`, the tied modules share only their table, as those that are made by hand do."""
    theirs = model or Scorer()
    optimizer, prefix = optimizer or sw.AdaGrad(LR, 1e-3), next(_prefixes)
    ours = swt.offload(copy.deepcopy(theirs), ps, optimizer=optimizer, prefix=prefix, **options)
    if apart:
        ours.history = swt.EmbeddingBag(ours.items.table)
        ours.history.num_embeddings = ROWS
    return ours, theirs


def optimizer_for(model, kind=None):
    """AdaGrad, whose rows without a gradient stay as they are in PyTorch too."""
    parameters = model.parameters()
    stock = kind(parameters, LR) if kind else torch.optim.Adagrad(parameters, LR, eps=1e-3)
    return swt.TableOptimizer(model, stock) if is_ours(model) else stock


def held_by(optimizer):
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def train_both(pair, loop, kind=torch.optim.SGD):
    """Run `loop(model, optimizer)` on both twins, and compare its results and their weights."""
    results = [loop(model, optimizer_for(model, kind)) for model in pair]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-6)
    assert_same(*pair)


def is_ours(model):
    return any(isinstance(each, swt.Embedding | swt.EmbeddingBag) for each in model.modules())


def batches(count, size=8, seed=1):
    return torch.randint(ROWS, (count, size, 3), generator=torch.Generator().manual_seed(seed))


def loss_of(scores):
    return (scores.float() - 1).square().mean()


def train(model, optimizer, some):
    for ids in some:
        optimizer.zero_grad()
        loss_of(model(ids)).backward()
        optimizer.step()


def weights_of(model):
    """By name, with a table's rows under its module's `weight`."""
    found = {}
    for name, module in model.named_modules():
        if isinstance(module, swt.Embedding | swt.EmbeddingBag):
            rows = module.table.pull(range(module.num_embeddings))
            found[f"{name}.weight".lstrip(".")] = torch.from_numpy(rows)
        else:
            own = module.named_parameters(name, recurse=False)
            found |= {key: each.detach().float().cpu().clone() for key, each in own}
    return found


def assert_same(ours, theirs, tolerance=1e-5):
    found = [each if isinstance(each, dict) else weights_of(each) for each in (ours, theirs)]
    torch.testing.assert_close(*found, rtol=10 * tolerance, atol=tolerance)
