"""TorchRec's own DLRM on a Criteo log, with a row for every distinct id.

shardwell up &
python examples/with_torchrec.py criteo.tsv --url http://127.0.0.1:8470
"""

import argparse

import numpy as np
import torch
import torchrec
from torchrec.models.dlrm import DLRM

import shardwell as sw
import shardwell.torch as swt
from shardwell.data import Dataset

DIM, BATCH = 16, 128
IDS, NUMBERS = [f"c{n}" for n in range(1, 27)], [f"i{n}" for n in range(1, 14)]


def read(path):
    """Each example's 64-bit ids, numbers and label."""
    log = Dataset(path).instances
    ids = np.stack([log[name].values for name in IDS], 1).view(np.int64)
    numbers = np.log1p(np.hstack([log.dense(name, 1) for name in NUMBERS]).clip(0)) / 4
    return list(map(torch.from_numpy, (ids, numbers, log.dense("label"))))


def batches_of(ids, numbers, labels):
    for own, *rest in zip(*(each.split(BATCH) for each in (ids, numbers, labels)), strict=True):
        lengths = torch.ones(own.numel(), dtype=torch.int32)
        yield torchrec.KeyedJaggedTensor(IDS, own.T.flatten(), lengths=lengths), *rest


def dlrm(rows=1000):
    torch.manual_seed(0)
    configs = [torchrec.EmbeddingBagConfig(rows, DIM, name) for name in IDS]
    return DLRM(torchrec.EmbeddingBagCollection(configs), len(NUMBERS), [64, DIM], [64, 1])


def train(model, optimizer, batches):
    for features, numbers, labels in batches:
        optimizer.zero_grad()
        scores = model(numbers, features)
        torch.nn.functional.binary_cross_entropy_with_logits(scores, labels).backward()
        optimizer.step()


def main(ps, path):
    columns = read(path)
    cut = len(columns[0]) * 4 // 5
    model = swt.offload(dlrm(), ps, optimizer=sw.AdaGrad(lr=0.02))
    optimizer = swt.TableOptimizer(model, torch.optim.Adam(model.parameters(), 3e-3))
    bags = model.sparse_arch.embedding_bag_collection
    batches = swt.Prefetcher(
        batches_of(*(each[:cut] for each in columns)),
        lambda batch: {bags.collection: bags.ids(batch[0])},
        exact=True,
    )
    train(model, optimizer, batches)
    scores = sw.Scores()
    with torch.no_grad():
        for features, numbers, labels in batches_of(*(each[cut:] for each in columns)):
            scores.add(model(numbers, features)[:, 0], labels[:, 0])
    print("held-out AUC:", scores.auc)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--url", default="local")
    options = parser.parse_args()
    with sw.connect_sync(options.url) as ps:
        main(ps, options.data)
