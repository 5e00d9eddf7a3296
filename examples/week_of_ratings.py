"""A week in production: train, save and publish each day, while another process scores.

    python examples/week_of_ratings.py u.data --url http://127.0.0.1:8470 --serving http://127.0.0.1:8480

The data is MovieLens 100K, in order of time and cut into seven days. One day's labels arrive
upside down, so its release is rolled back. docs/serving.md shows how to start the two clusters.
"""

import argparse
import multiprocessing
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

import shardwell as sw
import shardwell.torch as swt

DAYS, BAD_DAY = 7, 5
DIM, BATCH, EPOCHS = 8, 256, 2
AUC_DROP_MAX = 0.03


class Recommender(nn.Module):
    """The same code builds it on the training cluster and on the read-only one."""

    def __init__(self, ps):
        super().__init__()
        counts = sw.Counts(decay=0.8, min_score=0.1)
        users, items = (
            ps.create_table(sw.SparseSpec(name, DIM, sw.AdaGrad(0.1), counts=counts))
            for name in ("viewers", "films")
        )
        self.users, self.items = swt.Embedding(users), swt.Embedding(items)
        self.head = nn.Linear(3 * DIM, 1)

    def forward(self, users, items):
        user, item = self.users(users), self.items(items)
        return self.head(torch.cat([user, item, user * item], 1))[:, 0]


def read_ratings(path):
    """Seven days of (users, items, liked), and a sample of all days that is never trained on."""
    user, item, rating, time = np.loadtxt(path, np.int64, unpack=True)
    columns = [
        torch.from_numpy(sw.hash_ids("user", user).view(np.int64)),
        torch.from_numpy(sw.hash_ids("item", item).view(np.int64)),
        torch.from_numpy(rating >= 4).float(),
    ]
    order = np.argsort(time, kind="stable")
    held_out, rest = order[::20], np.delete(order, slice(None, None, 20))
    days = [[column[rows] for column in columns] for rows in np.array_split(rest, DAYS)]
    return days, [column[held_out] for column in columns]


def score_for_ever(url, sample, pipe):
    """The inference process. It reports each answer that differs from the one before."""
    pipe.recv()  # until there is a first release
    with sw.connect_sync(url) as ps:
        while not (tables := ps.tables()) or any(each.problem for each in tables.values()):
            pipe.poll(0.1)
        served, last = swt.Served(ps, Recommender(ps).eval()), None
        while not pipe.poll(0.01):
            scores = served(*sample[:2]).numpy()
            if last is None or last[0] != served.version or not np.array_equal(last[1], scores):
                pipe.send(last := (served.version, scores))


@contextmanager
def inference(url, sample):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=score_for_ever, args=(url, sample, theirs), daemon=True)
    process.start()
    theirs.close()  # so that an error over there ends a wait here
    yield ours
    ours.send("stop")
    process.join()
    assert process.exitcode == 0


def served_auc(pipe, name, expected, labels):
    """Wait until inference answers from this release. Every answer must be one release's."""
    version = None
    while version != name:
        version, scores = pipe.recv()
        np.testing.assert_allclose(scores, expected[version], atol=1e-5, err_msg="a mixed version")
    tally = sw.Scores()
    tally.add(scores, labels.numpy())
    return tally.auc


def train(model, optimizers, users, items, liked):
    model.train()
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(liked)).split(BATCH):
            logits = model(users[rows], items[rows])
            nn.functional.binary_cross_entropy_with_logits(logits, liked[rows]).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()


def main(options):
    torch.manual_seed(0)
    days, sample = read_ratings(options.data)
    with sw.connect_sync(options.url) as ps, inference(options.serving, sample) as pipe:
        model = Recommender(ps)
        dense = torch.optim.Adam(model.head.parameters(), 0.02)
        optimizers, state = (swt.TableOptimizer(model), dense), {"model": model, "dense": dense}
        good, good_auc, expected = None, 0.0, {}
        for day, (users, items, liked) in enumerate(days, 1):
            name = f"day-{day}"
            train(model, optimizers, users, items, 1 - liked if day == BAD_DAY else liked)
            evicted = model.users.table.shrink() + model.items.table.shrink()
            swt.save(ps, name, state, base=good)
            with torch.no_grad():
                expected[name] = model.eval()(*sample[:2]).numpy()
            ps.publish(name)
            if day == 1:
                pipe.send("start")

            auc = served_auc(pipe, name, expected, sample[2])
            print(f"{name}: {evicted} rows evicted, served with AUC {auc:.3f}", flush=True)
            if auc < good_auc - AUC_DROP_MAX:
                good = ps.rollback().name
                swt.load(ps, good, state)  # training goes back too
                ps.delete_checkpoint(name)
                auc = served_auc(pipe, good, expected, sample[2])
                print(f"rolled back to {good}: served with AUC {auc:.3f}", flush=True)
            else:
                good, good_auc = name, auc
            ps.prune("day-*", keep=3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="user, item, rating and time on each line")
    parser.add_argument("--url", required=True, help="of the training cluster")
    parser.add_argument("--serving", required=True, help="of a cluster that serves channel prod")
    main(parser.parse_args())
