"""A communicator's cache, beside the same steps taken on the shards."""

import secrets
from contextlib import contextmanager

import numpy as np
import pytest

import shardwell as sw
from support.cached import clicks_of, draw_batches, gradient_of
from support.errors import raises_code


@contextmanager
def communicator(ps, mode="sync", size=1, **options):
    with (
        sw.SyncMember(ps, secrets.token_hex(8), 0, size) as group,
        group.communicator(mode, **options) as comm,
    ):
        yield comm


def train(ps, prefix, optimizer, between=lambda step, comm: None, **options):
    """Return the tables' digests and the counts that were read. Some steps are large."""
    counted = {"counts": sw.Counts(), "admission": sw.AdmitByCount(2)}
    with communicator(ps, **options) as comm:
        plain = comm.create_table(sw.SparseSpec(f"{prefix}.plain", 5, optimizer))
        dense = comm.create_table(sw.DenseSpec(f"{prefix}.dense", (20, 7), optimizer))
        admitting = comm.create_table(sw.SparseSpec(f"{prefix}.counted", 3, optimizer, **counted))
        for step, (keys, others) in enumerate(draw_batches(range(2), 30)):
            keys = np.arange(2000) if step == 20 else keys
            rate = 0.01 * (1 + step % 3) if step % 2 else None
            if step % 7 == 0:
                plain.warm(keys)
            plain.push(keys, gradient_of(plain.pull(keys), step), lr=rate)
            plain.push(others, gradient_of(plain.pull(others), step), lr=rate)
            dense.push(gradient_of(dense.pull(), step), lr=rate)
            admitting.push(keys, gradient_of(admitting.pull(keys), step), clicks=clicks_of(keys))
            comm.step()
            between(step, comm)
        counts = admitting.pull(keys, counts=True).tolist()
    return [each.table.digest() for each in (plain, dense, admitting)], counts


@pytest.mark.parametrize(
    ("optimizer", "cache"),
    [(sw.AdaGrad(), "1Gi"), (sw.Adam(), 40_000), (sw.SGD(0.1), 20_000), (sw.Ftrl(), 100)],
)
def test_results_are_bit_identical_at_any_size(ps, optimizer, cache):
    assert train(ps, "cached", optimizer, cache=cache) == train(ps, "shards", optimizer)


def test_a_save_has_every_step_of_sparse_and_dense_tables(ps, name):
    def saver(checkpoint):
        return lambda step, comm: step == 11 and comm.save(checkpoint)

    digests = []
    for checkpoint, cache in ((f"{name}-cached", "1Gi"), (name, None)):
        train(ps, "t", sw.Adam(), saver(checkpoint), cache=cache)
        ps.load(checkpoint)
        digests.append({table: ps.table(table).digest() for table in ps.tables()})
        for table in ps.tables():
            ps.drop_table(table)
    assert digests[0] == digests[1]


def test_it_is_the_only_writer_until_it_closes(connect):
    ps, other = connect(2), connect(2)
    with communicator(ps, cache="1Mi") as comm:
        dense = comm.create_table(sw.DenseSpec("dense", (3,), sw.SGD(1)))
        dense.push(np.ones(3))
        comm.step()
        with raises_code("table_leased", sw.ConflictError):
            other.table("dense").push(np.ones(3))
        comm.flush()
        assert other.table("dense").pull().tolist() == [-1] * 3
    other.table("dense").push(np.ones(3))
    assert other.table("dense").pull().tolist() == [-2] * 3


def test_what_cannot_be_cached_is_refused(connect):
    ps = connect(2)
    for client, options, cause in [
        (ps, {"mode": "async", "cache": "1Mi"}, "sync mode"),
        (ps, {"size": 2, "cache": "1Mi"}, "single rank"),
        (ps, {"cache": "lots"}, "a size such as"),
        (connect(2, transfer="float16"), {"cache": "1Mi"}, "exact rows"),
    ]:
        with pytest.raises(sw.InvalidInputError, match=cause), communicator(client, **options):
            pass
    with communicator(ps, cache="1Mi") as comm, pytest.raises(sw.InvalidInputError, match="cached"):
        comm.create_table(sw.SparseSpec("half", 4, dtype="float16"))
    assert not ps.tables()
