"""Matrix factorization in JAX: pull outside `jit`, differentiate by the rows, and push.

shardwell up &
python examples/with_jax.py --url http://127.0.0.1:8470
"""

import argparse

import jax
import numpy as np

import shardwell as sw

TABLES = "jax.users", "jax.items"
LR = 0.2


def made_up_ratings():
    """Batches of ids by table, with their ratings."""
    random = np.random.default_rng(0)
    tastes, flavours = random.normal(size=(100, 2)), random.normal(size=(50, 2))
    for _ in range(200):
        users, items = random.integers(100, size=256), random.integers(50, size=256)
        ratings = (tastes[users] * flavours[items]).sum(1)
        yield dict(zip(TABLES, (users, items), strict=True)), ratings


def loss_of(rows, ratings):
    users, items = (rows[name] for name in TABLES)
    return (((users * items).sum(1) - ratings) ** 2).mean()


def create_tables(ps):
    for seed, name in enumerate(TABLES):
        ps.create_table(sw.SparseSpec(name, 8, sw.AdaGrad(LR, 1e-3), sw.Normal(0, 0.1), seed))


def train(ps, batches):
    step = jax.jit(jax.value_and_grad(loss_of))
    for ids, ratings in batches:  # ids stay in NumPy, since JAX would cut them to 32 bits
        loss, grads = step(ps.pull(ids), ratings)
        ps.push({name: (ids[name], grads[name]) for name in ids})  # a repeated id's are summed
    return float(loss)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="local")
    with sw.connect_sync(parser.parse_args().url) as ps:
        create_tables(ps)
        print("last batch's loss:", train(ps, made_up_ratings()))
