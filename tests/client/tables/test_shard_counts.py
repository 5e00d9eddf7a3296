"""Random calls give the same bits on 1, 2 and 3 shards and locally, and agree with a dict."""

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import shardwell as sw

KEYS = [0, 1, 2, 3, 6, 12, 2**32, 2**63, 2**64 - 1]
OPTIMIZERS = [
    sw.SGD(0.1, weight_decay=0.1),
    sw.AdaGrad(0.1, clip_value=0.5),
    sw.Adam(0.1),
    sw.Ftrl(0.1, l1=0.1),
    sw.RowWiseAdaGrad(0.1),
]
keys = st.lists(st.sampled_from(KEYS) | st.integers(0, 2**64 - 1), max_size=12)
seeds = st.integers(0, 2**32)
rates = st.none() | st.sampled_from([0.01, 1.0])


def values(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, "f4")


@pytest.mark.slow
def test_results_do_not_depend_on_the_shards(connect, name):
    clients = [connect("local"), connect(1), connect(2, request_bytes_max=256), connect(3)]

    class Calls(RuleBasedStateMachine):
        @initialize(
            sparse=st.sampled_from(OPTIMIZERS),
            dense=st.sampled_from(OPTIMIZERS[:-1]),
            dim=st.sampled_from([1, 3, 37]),
            size=st.sampled_from([1, 64, 200]),
            seed=seeds,
        )
        def create(self, sparse, dense, dim, size, seed):
            self.dim, self.size, self.sums, self.saved = dim, size, {}, None
            specs = [
                sw.SparseSpec("sparse", dim, sparse, sw.Normal(0, 1), seed),
                sw.DenseSpec("dense", (size,), dense, sw.Uniform(-1, 1), seed),
                sw.SparseSpec("sums", dim, sw.Sum(), sw.Zeros()),
            ]
            self.sparse, self.dense, self.adders = (
                [ps.create_table(spec) for ps in clients] for spec in specs
            )

        @rule(keys=keys, seed=seeds, lr=rates)
        def push(self, keys, seed, lr):
            grads = values(seed, len(keys), self.dim)
            for table, adder in zip(self.sparse, self.adders, strict=True):
                table.push(keys, grads, lr=lr)
                adder.push(keys, np.rint(10 * grads))
            for key, grad in zip(keys, np.rint(10 * grads), strict=True):
                self.sums[key] = self.sums.get(key, 0) + grad

        @rule(keys=keys, seed=seeds)
        def set(self, keys, seed):
            rows = np.rint(10 * values(seed, len(keys), self.dim))
            for table in self.sparse + self.adders:
                table.set(keys, rows)
            self.sums.update(zip(keys, rows, strict=True))

        @rule(seed=seeds, lr=rates, overwrite=st.booleans())
        def write_dense(self, seed, lr, overwrite):
            given = values(seed, self.size)
            for table in self.dense:
                table.set(given) if overwrite else table.push(given, lr=lr)

        @rule(lr=st.sampled_from([0.3, 0.003]), decay=st.sampled_from([0, 0.5]))
        def configure(self, lr, decay):
            for table in self.sparse + self.dense:
                table.configure(lr=lr, weight_decay=decay)

        @rule(source=st.sampled_from(range(4)))
        def save(self, source):
            clients[source].save(name)
            self.saved = dict(self.sums)

        @precondition(lambda self: self.saved is not None)
        @rule(merge=st.booleans())
        def load(self, merge):
            for ps in clients:
                ps.load(name, merge=merge)
            self.sums = (self.sums if merge else {}) | self.saved

        @invariant()
        def all_agree(self):
            probes = [*KEYS, *self.sums]
            assert len({table.pull(probes).tobytes() for table in self.sparse}) == 1
            assert len({table.pull().tobytes() for table in self.dense}) == 1
            expected = [self.sums.get(key, np.zeros(self.dim)).tolist() for key in probes]
            for table, adder in zip(self.sparse, self.adders, strict=True):
                assert adder.pull(probes).tolist() == expected
                assert table.contains(probes).tolist() == [key in self.sums for key in probes]

        def teardown(self):
            for ps in clients:
                for table in ps.tables():
                    ps.drop_table(table)

    run_state_machine_as_test(Calls, settings=settings(max_examples=8, stateful_step_count=15))
