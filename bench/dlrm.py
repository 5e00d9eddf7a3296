"""A whole DLRM on two shards, beside its twins on `nn.Embedding` and on FBGEMM, TorchRec's kernel.

    python bench/dlrm.py [BATCH ...]

It has 13 amounts and 26 tables of mixed sizes and dims, with 2.6 M rows in all. Each table's rows
are projected to 16 values for the pairwise products. Both use AdaGrad for everything.
"""

import argparse
import itertools

import numpy as np
import torch
from report import in_turns, show
from torch import nn

import shardwell as sw
import shardwell.torch as swt
from shardwell_server.launcher import local_cluster

AMOUNTS, WIDTH = 13, 16
# As in Criteo's log, a few features have most of the ids. Those get the wider rows.
SHAPES = [(500_000, 64)] * 4 + [(100_000, 32)] * 5 + [(10_000, 16)] * 9 + [(100, 8)] * 8
NAMES = [f"c{number}" for number in range(len(SHAPES))]


class Local(nn.ModuleDict):
    def __init__(self):
        pairs = zip(NAMES, SHAPES, strict=True)
        super().__init__({name: nn.Embedding(*shape, sparse=True) for name, shape in pairs})

    def forward(self, ids):
        return {name: module(ids[name]) for name, module in self.items()}


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        features = len(SHAPES) + 1
        self.pairs = torch.triu_indices(features, features, 1)
        self.bottom = layers(AMOUNTS, 512, 256, 64, WIDTH)
        self.projections = nn.ModuleList(
            nn.Identity() if dim == WIDTH else nn.Linear(dim, WIDTH, bias=False)
            for _, dim in SHAPES
        )
        self.top = nn.Sequential(layers(WIDTH + self.pairs.shape[1], 512, 256), nn.Linear(256, 1))

    def forward(self, amounts, rows):
        own = self.bottom(amounts)
        projected = [project(each) for project, each in zip(self.projections, rows, strict=True)]
        stacked = torch.stack([own, *projected], 1)
        products = (stacked @ stacked.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([own, products], 1)).squeeze(1)


def layers(*widths):
    steps = ((nn.Linear(*pair), nn.ReLU()) for pair in itertools.pairwise(widths))
    return nn.Sequential(*itertools.chain.from_iterable(steps))


def remote(ps, prefix):
    modules = {}
    for name, (rows, dim) in zip(NAMES, SHAPES, strict=True):
        table = ps.create_table(sw.SparseSpec(prefix + name, dim, sw.AdaGrad()))
        table.set(np.arange(rows), table.pull(np.arange(rows)))
        modules[name] = swt.Embedding(table)
    return swt.EmbeddingCollection(modules)


def fused():
    """Return a lookup whose backward pass updates the rows. It needs fbgemm-gpu-cpu."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

    tables = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(*shape, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU) for shape in SHAPES],
        optimizer=ops.OptimType.EXACT_ADAGRAD,
        device="cpu",
    )

    def features(ids):
        flat = torch.cat(list(ids.values()))
        rows = tables(flat, torch.arange(len(flat) + 1)).split([dim for _, dim in SHAPES], 1)
        return dict(zip(NAMES, rows, strict=True))

    return features


def trainer(features, *sparse_optimizers):
    dense = Dense()
    optimizers = [*sparse_optimizers, torch.optim.Adagrad(dense.parameters())]

    def steps(batches):
        for amounts, ids, labels in batches:
            for optimizer in optimizers:
                optimizer.zero_grad()
            logits = dense(amounts, features(ids).values())
            nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()
            for optimizer in optimizers:
                optimizer.step()
        for optimizer in optimizers:
            if isinstance(optimizer, swt.TableOptimizer):
                optimizer.flush()

    return steps


def drawn(batch):
    pairs = zip(NAMES, SHAPES, strict=True)
    ids = {name: torch.randint(rows, (batch,)) for name, (rows, _) in pairs}
    return torch.rand(batch, AMOUNTS), ids, torch.rand(batch).round()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("batches", type=int, nargs="*", default=[256, 2048])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # random labels drive gradients towards zero
    torch.sparse.check_sparse_tensor_invariants.disable()
    with (
        local_cluster(2) as cluster,
        sw.connect_sync(cluster.urls) as ps,
        sw.connect_sync(cluster.urls) as other,
    ):
        features, cached, twin = remote(ps, ""), remote(other, "cached."), Local()
        ours = trainer(features, swt.TableOptimizer(features))
        with_cache = trainer(cached, swt.TableOptimizer(cached, cache="2Gi"))
        systems = {
            "collection": ours,
            "prefetched": lambda all_: ours(swt.Prefetcher(all_, lambda b: {features: b[1]})),
            "cached": lambda all_: with_cache(swt.Prefetcher(all_, lambda b: {cached: b[1]})),
            "FBGEMM": trainer(fused()),
            "nn.Embedding": trainer(twin, torch.optim.Adagrad(twin.parameters())),
        }
        for batch in args.batches:
            pool = itertools.cycle([drawn(batch) for _ in range(41)])
            with_cache(itertools.islice(pool, 41))
            taken = in_turns(systems, pool, args.rounds)
            rates = {name: [1000 * batch / ms for ms in own] for name, own in taken.items()}
            for name, peer in itertools.product(
                ["collection", "prefetched", "cached"], ["nn.Embedding", "FBGEMM"]
            ):
                show(f"batch {batch}, {name} beside {peer}", rates[name], rates[peer], "examples/s")


if __name__ == "__main__":
    main()
