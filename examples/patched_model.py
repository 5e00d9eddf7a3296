"""A trained model gets a new feature: patched data, a grown layer, and join and update phases.

    python examples/patched_model.py [URL]

It writes its own data: a log of users and ads, and a patch with each line's context.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import shardwell as sw
from shardwell.data import Dataset, Network, Reader, Slot

DIM, ROWS = 4, 12_000


def write_data(folder):
    rng = np.random.default_rng(0)
    users, ads, contexts = (first + rng.integers(40, size=(ROWS, 2)) for first in (100, 200, 300))
    appeal = rng.normal(size=400)
    logits = appeal[users[:, 0]] + appeal[ads].sum(1) + 1.5 * appeal[contexts[:, 0]]
    clicks = (rng.logistic(size=ROWS) < logits).astype(int)
    for part, rows in (("train", range(10_000)), ("test", range(10_000, ROWS))):
        log = (f"1 line{n} 1 {clicks[n]} 1 {users[n, 0]} 2 {ads[n, 0]} {ads[n, 1]}\n" for n in rows)
        (folder / f"{part}.log").write_text("".join(log))
        patch = (f"line:line{n} context:{contexts[n, 0]}\n" for n in rng.permutation(rows))
        (folder / f"{part}.patch").write_text("".join(patch))


def dataset(folder, part, *, patched):
    log = Reader(folder / f"{part}.log", slots=[Slot("click", dense=True), "user", "ads"])
    if not patched:
        return Dataset(log).load()
    data = Dataset(log, Reader(folder / f"{part}.patch", ids="line"))
    report = data.merge(unmatched="error")
    print(f"{part}: merged {report.lines} lines into {report.instances} instances")
    return data


class Model:
    """One weight for each column of each slot's pooled row."""

    def __init__(self, ps, name, slots, frozen=()):
        self.network = Network(slots, "click", frozen=frozen)
        self.table = ps.create_table(
            sw.SparseSpec("features", DIM, sw.AdaGrad(0.1), sw.Normal(0, 0.1), counts=sw.Counts())
        )
        self.layer = ps.create_table(sw.DenseSpec(name, (len(slots), DIM), sw.AdaGrad(0.1)))

    def forward(self, batch):
        feed = self.network.feed(batch)
        pooled, weights = feed.pool(self.table.pull(feed.keys)), self.layer.pull()
        return feed, pooled, weights, (pooled * weights).sum(2).sum(1)

    def train(self, data, passes=2):
        for _ in range(passes):
            for batch in data.batches(200, self.network.inputs, shuffle=True):
                feed, pooled, weights, logits = self.forward(batch)
                errors = (1 / (1 + np.exp(-logits)) - feed.labels)[:, None, None]
                feed.push(self.table, errors * weights)
                self.layer.push((errors * pooled).sum(0))

    def test(self, data):
        (feed, *_, logits), scores = self.forward(data.instances), sw.Scores()
        scores.add(logits, feed.labels)
        return logits, scores.auc


def main(url, folder):
    write_data(folder)
    options = {"checkpoints": folder / "checkpoints"} if url == "local" else {}
    with sw.connect_sync(url, **options) as ps:
        old = Model(ps, "join", ["user", "ads"])
        old.train(dataset(folder, "train", patched=False))
        before, auc = old.test(dataset(folder, "test", patched=False))
        print(f"old model: AUC {auc:.3f}")
        ps.save("before-context", tables=["features", "join"])

        train, test = (dataset(folder, part, patched=True) for part in ("train", "test"))
        ps.drop_table("join")
        join = Model(ps, "join", ["user", "ads", "context"], frozen=["user"])
        ps.load("before-context", resize=True)
        print(f"grown layer predicts as before: {np.array_equal(join.test(test)[0], before)}")

        join.train(train)
        contexts = np.arange(300, 340)
        rows = join.table.pull(contexts, counts=True)
        Model(ps, "update", ["user", "ads"]).train(train, passes=1)
        untouched = np.array_equal(join.table.pull(contexts, counts=True), rows)
        print(f"update phase left the context rows alone: {untouched}")
        join.train(train, passes=1)
        print(f"patched model: AUC {join.test(test)[1]:.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1] if sys.argv[1:] else "local", Path(scratch))
