"""A table outlives changes to the code that defines it: another rate, or a load into a new spec."""

import itertools

import numpy as np
import pytest

import shardwell as sw
from shardwell.protocol.specs import PaddleSpec
from support.shards import Shards


def spec_with(lr):
    return sw.SparseSpec("t", 2, sw.SGD(lr), sw.Zeros())


def step_size(table):
    before = table.pull([1, 2])
    table.push([1, 2], np.ones((2, 2)))
    return set((before - table.pull([1, 2])).ravel().tolist())


def keep_spec(ps, table):
    ps.wrapped.planner.connection.kept_specs.add(table.name)


def test_a_table_trains_at_the_rate_that_it_was_last_opened_with(ps):
    for lr in (1, 2, 1, 0, 4):
        assert step_size(ps.create_table(spec_with(lr))) == {lr}
    assert ps.table("t").pull([1]).tolist() == [[-8, -8]]


def test_a_new_rate_leaves_the_other_configured_settings(ps):
    ps.create_table(spec_with(1)).configure(lr=8, clip_value=0.5)
    assert step_size(ps.create_table(spec_with(1))) == {4}
    assert step_size(ps.create_table(spec_with(2))) == {1}


def test_dense_and_paddle_tables_take_a_new_rate(ps):
    for lr in (1, 2):
        dense = ps.create_table(sw.DenseSpec("d", (2,), sw.SGD(lr)))
        dense.push([1, 1])
        clicks = PaddleSpec("p", 3, sw.PaddleSGD(1), embed_optimizer=sw.PaddleSGD(lr))
        ps.create_table(clicks).push([1], [[1, 0, 0]])
    assert dense.pull().tolist() == [-3, -3]
    assert ps.table("p").pull([1])[0, 0] == -3


@pytest.mark.slow
def test_a_new_rate_survives_a_crash(tmp_path):
    with Shards(1, flags=["--data-dir", str(tmp_path)]) as shards:
        with sw.connect_sync(shards.url) as ps:
            ps.create_table(spec_with(1))
            ps.create_table(spec_with(2))
        shards.restart(0)
        with sw.connect_sync(shards.url) as ps:
            assert step_size(ps.table("t")) == {2}
            assert step_size(ps.create_table(spec_with(1))) == {1}


FIELDS = [
    {},
    {"dtype": "float16"},
    {"counts": sw.Counts(max_idle=3)},
    {"admission": sw.AdmitByCount(2)},
    {"admission": sw.AdmitByProbability(1), "dtype": "bfloat16"},
]


@pytest.mark.parametrize("kind", [sw.SGD, sw.AdaGrad])
def test_a_kept_spec_takes_the_saved_weights_and_state(connect, name, kind):
    ps = connect("local")
    for old_fields, new_fields in itertools.permutations(FIELDS, 2):
        old = ps.create_table(sw.SparseSpec("t", 2, kind(1), sw.Zeros(), **old_fields))
        old.push([1, 1], [[1, 1], [2, 2]])
        ps.save(name, tables=["t"])
        ps.drop_table("t")
        wanted = sw.SparseSpec("t", 2, kind(5), sw.Zeros(), **new_fields)
        keep_spec(ps, table := ps.create_table(wanted))
        ps.load(name)
        table.push([1], [[4, 4]])
        expected = -3 - 5 * 4 if kind is sw.SGD else -1 - 5 * 4 / np.hypot(3, 4)
        assert table.stats().spec == wanted
        np.testing.assert_allclose(table.pull([1]), expected, rtol=0.01)
        ps.drop_table("t")
        ps.delete_checkpoint(name)


def test_a_kept_spec_with_another_optimizer_starts_its_state_afresh(ps, name, caplog):
    ps.create_table(sw.SparseSpec("t", 2, sw.Adam(1), sw.Zeros())).push([1], [[3, 3]])
    ps.save(name)
    ps.drop_table("t")
    keep_spec(ps, table := ps.create_table(sw.SparseSpec("t", 2, sw.AdaGrad(2), sw.Zeros())))
    ps.load(name)
    table.push([1], [[4, 4]])
    np.testing.assert_allclose(table.pull([1]), -1 - 2, rtol=1e-5)
    assert "starts afresh" in caplog.text


@pytest.mark.parametrize("namespace", ["", "trial"])
def test_a_load_can_rename_several_tables_at_once(connect, name, namespace):
    ps = connect(2, namespace=namespace)
    for table, value in (("a", 1), ("b", 2)):
        ps.create_table(sw.SparseSpec(table, 1)).set([7], [[value]])
    ps.save(name)
    keep_spec(ps, kept := ps.create_table(sw.SparseSpec("c", 1, dtype="float16")))
    ps.load(name, tables={"a": "b", "b": "a", "c": "a"})
    assert [ps.table(table).pull(7)[0] for table in "abc"] == [2, 1, 1]
    assert kept.stats().spec.dtype == "float16"
    with pytest.raises(sw.NotFoundError):
        ps.load(name, tables={"a": "a", "b": "absent"})
    assert ps.table("a").pull(7)[0] == 2
