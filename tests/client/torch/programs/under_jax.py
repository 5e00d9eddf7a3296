"""The JAX example, beside AdaGrad on whole matrices in JAX."""

import runpy
import sys

import jax
import numpy as np

import shardwell as sw
from support.shards import ROOT

PATH = str(ROOT / "examples/with_jax.py")
example = runpy.run_path(PATH)


@jax.jit
def step(matrices, sums, ids, ratings):
    def loss_of(whole):
        return example["loss_of"]({name: whole[name][ids[name]] for name in ids}, ratings)

    grads = jax.grad(loss_of)(matrices)
    sums = jax.tree.map(lambda total, grad: total + grad**2, sums, grads)
    moves = jax.tree.map(lambda grad, total: grad / (total**0.5 + 1e-3), grads, sums)
    return jax.tree.map(lambda rows, move: rows - example["LR"] * move, matrices, moves), sums


with sw.connect_sync(sys.argv[1]) as ps:
    example["create_tables"](ps)
    matrices = ps.pull(every := dict.fromkeys(example["TABLES"], range(100)))
    sums = jax.tree.map(np.zeros_like, matrices)
    for ids, ratings in example["made_up_ratings"]():
        matrices, sums = step(matrices, sums, ids, ratings)
    sys.argv[1:1] = ["--url"]
    runpy.run_path(PATH, run_name="__main__")
    for name, rows in ps.pull(every).items():
        np.testing.assert_allclose(rows, matrices[name], atol=1e-3)
    assert example["loss_of"](ps.pull(ids), ratings) < 0.1
print("checked")
