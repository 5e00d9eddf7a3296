"""Trains a two-tower model on MovieLens with sampled negatives, publishes it, and recommends films.

    python examples/two_towers.py u.data --url http://127.0.0.1:8470 --serving http://127.0.0.1:8480

The first cluster trains. The second is read-only, and serves the channel `prod` of the same store.
Without --serving, the first one answers the searches. The program prints Recall@20 on each user's
latest ratings, beside that of the most popular films and of the same model in plain PyTorch.
"""

import argparse
import json
import time

import numpy as np
import torch
from torch import nn

import shardwell as sw
import shardwell.torch as swt

DIM, LR, TEMPERATURE, POWER, K = 32, 0.1, 0.2, 0.75, 20


class Tower(nn.Module):
    """Maps an id to a vector of unit length."""

    def __init__(self, embedding):
        super().__init__()
        self.embedding = embedding
        self.layers = nn.Sequential(nn.Linear(DIM, 64), nn.ReLU(), nn.Linear(64, DIM))

    def forward(self, ids):
        rows = self.embedding(ids)
        return nn.functional.normalize(rows + self.layers(rows), dim=-1)


class TwoTowers(nn.Module):
    """`vectors` has the film tower's outputs. As a part of the model, it is saved with it."""

    def __init__(self, users, films, vectors=None):
        super().__init__()
        self.users, self.films, self.vectors = Tower(users), Tower(films), vectors

    def forward(self, users, films, film_chances, negatives, negative_chances):
        """Return the sampled softmax loss, with the logQ correction."""
        queries = self.users(users) / TEMPERATURE
        positive = (queries * self.films(films)).sum(1) - film_chances.log()
        negative = queries @ self.films(negatives).T - negative_chances.log()
        negative = negative.masked_fill(films[:, None] == negatives, -torch.inf)
        logits = torch.cat([positive[:, None], negative], dim=1)
        return -logits.log_softmax(1)[:, 0].mean()

    @torch.no_grad()
    def recommend(self, users, seen):
        """Return each user's best unseen films."""
        queries = self.users(torch.from_numpy(users))
        return self.vectors.table.search(queries, k=K, exclude=seen).keys.view(np.int64)


def split_ratings(path):
    """Return the pairs of user and film to train on, and each user's latest fifth to test on."""
    log = np.loadtxt(path, np.int64)
    log = log[np.lexsort((log[:, 3], log[:, 0]))]
    _, starts, counts = np.unique(log[:, 0], return_index=True, return_counts=True)
    is_early = np.arange(len(log)) < np.repeat(starts + counts * 4 // 5, counts)
    return log[is_early, :2], log[~is_early, :2]


def train(model, table_optimizer, draw_negatives, pairs, options):
    """Train for some epochs. `draw_negatives(step)` returns films and their probabilities."""
    towers = [*model.users.layers.parameters(), *model.films.layers.parameters()]
    optimizers = table_optimizer, torch.optim.Adam(towers, 1e-3)
    chances, step = torch.from_numpy(popularity(pairs)).float(), 0
    for _ in range(options.epochs):
        for batch in torch.from_numpy(pairs)[torch.randperm(len(pairs))].split(options.batch):
            negatives, negative_chances = map(torch.from_numpy, draw_negatives(step := step + 1))
            users, films = batch.T.contiguous()
            model(users, films, chances[films], negatives, negative_chances.float()).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()


def popularity(pairs):
    """Return, by film id, its probability of being drawn as a negative."""
    weights = np.bincount(pairs[:, 1]) ** POWER
    return weights / weights.sum()


def train_and_publish(ps, pairs, options):
    def embedding(name, seed=0):
        spec = sw.SparseSpec(f"{options.name}.{name}", DIM, sw.AdaGrad(LR), sw.Normal(0, 0.1))
        return swt.Embedding(ps.create_table(spec.with_changes({"seed": seed})))

    # The sampler draws by shows. This table has each film's count, and takes no gradient.
    shown = ps.create_table(sw.SparseSpec(f"{options.name}.shown", 1, counts=sw.Counts()))
    shown.clear()
    shown.push(pairs[:, 1], np.zeros((len(pairs), 1)))

    def draw_negatives(step):
        keys, probabilities = shown.sample(options.negatives, power=POWER, seed=step)
        return keys.view(np.int64), probabilities

    model = TwoTowers(embedding("users", seed=1), embedding("films", seed=2))
    tables = swt.TableOptimizer(model)
    train(model, tables, draw_negatives, pairs, options)
    tables.flush()

    # A search compares queries with a tower's outputs, so those get a table of their own.
    model.vectors = embedding("vectors").requires_grad_(False)
    films = np.unique(pairs[:, 1])
    with torch.no_grad():
        model.vectors.table.set(films, model.films(torch.from_numpy(films)))
    swt.save(ps, release := f"{options.name}-{time.time_ns()}", {"model": model})
    ps.publish(release)
    return model, release


def recommend_from(serving, release, users, seen, options):
    """Answer as a serving process would, from the read-only cluster alone."""
    while {shard.standing.version for shard in serving.shards()} != {release}:
        time.sleep(0.05)
    tables = (serving.table(f"{options.name}.{part}") for part in ("users", "films", "vectors"))
    served = swt.Served(serving, TwoTowers(*map(swt.Embedding, tables)).eval())
    # The user tower and the search then answer from the same release.
    return served.recommend(users, seen)


def recommend_in_plain_pytorch(pairs, users, seen, options):
    embeddings = [nn.Embedding(int(ids.max()) + 1, DIM, sparse=True) for ids in pairs.T]
    for embedding in embeddings:
        nn.init.normal_(embedding.weight, 0, 0.1)
    model, chances = TwoTowers(*embeddings), popularity(pairs)

    def draw_negatives(step):
        films = np.random.default_rng(step).choice(chances.size, options.negatives, p=chances)
        return films, chances[films]

    tables = torch.optim.Adagrad([embedding.weight for embedding in embeddings], LR)
    train(model, tables, draw_negatives, pairs, options)
    with torch.no_grad():
        scores = model.users(torch.from_numpy(users)) @ model.films(torch.arange(chances.size)).T
    return best_unseen(np.where(chances > 0, scores, -np.inf), seen)


def best_unseen(scores, seen):
    for user_scores, films in zip(scores, seen, strict=True):
        user_scores[films] = -np.inf
    return np.argsort(-scores, axis=1)[:, :K]


def main(options):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.sparse.check_sparse_tensor_invariants.disable()  # the default, but then without a warning
    pairs, held_out = split_ratings(options.data)
    users = np.unique(pairs[:, 0])
    seen = [pairs[pairs[:, 0] == user, 1] for user in users]
    wanted = [held_out[held_out[:, 0] == user, 1] for user in users]

    with sw.connect_sync(options.url) as ps:
        model, release = train_and_publish(ps, pairs, options)
        if options.serving:
            with sw.connect_sync(options.serving) as serving:
                recommended = recommend_from(serving, release, users, seen, options)
        else:
            recommended = model.recommend(users, seen)
    assert not any(np.isin(*films).any() for films in zip(recommended, seen, strict=True))

    answers = {
        "shardwell": recommended,
        "plain_pytorch": recommend_in_plain_pytorch(pairs, users, seen, options),
        "most_popular": best_unseen(np.tile(popularity(pairs), (users.size, 1)), seen),
    }
    recalls = {
        name: np.mean([np.isin(*films).mean() for films in zip(wanted, answer, strict=True)])
        for name, answer in answers.items()
    }
    print(json.dumps({name: round(recall, 4) for name, recall in recalls.items()}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="MovieLens 100K's u.data")
    parser.add_argument("--url", default="http://127.0.0.1:8470")
    parser.add_argument("--serving")
    parser.add_argument("--name", default="towers")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--batch", type=int, default=1024)
    parser.add_argument("--negatives", type=int, default=256)
    main(parser.parse_args())
