"""The table contract, through a local client and through two real shards."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shardwell as sw

EDGE_KEYS = np.array([0, 1, 2**32, 2**63 - 1, 2**63, 2**64 - 2, 2**64 - 1], np.uint64)


def adder(ps, dim=2, name="t"):
    return ps.create_table(sw.SparseSpec(name, dim, sw.Sum(), sw.Zeros()))


def test_every_64_bit_key_has_its_own_row(ps):
    table, rows = adder(ps), np.arange(14, dtype="f4").reshape(7, 2)
    table.push(EDGE_KEYS, rows)
    assert_array_equal(table.pull(EDGE_KEYS), rows)
    assert_array_equal(table.pull(EDGE_KEYS.view(np.int64)), rows)
    assert_array_equal(table.pull([-1, 2**63, np.int8(-2)]), rows[[6, 4, 5]])
    assert_array_equal(table.pull(np.array([-1, 1], np.int32)), rows[[6, 1]])
    assert table.stats().rows == 7


@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 0), (4, 3, 2)])
def test_a_pull_has_the_shape_and_order_of_its_keys(ps, rng, shape):
    table = adder(ps)
    table.set(np.arange(10), np.arange(10)[:, None] * [1, -1])
    keys = rng.integers(10, size=shape)
    rows = table.pull(keys)
    assert rows.dtype == np.float32
    assert_array_equal(rows, np.asarray(keys)[..., None] * [1, -1])
    table.push(keys, np.zeros_like(rows))


def test_views_and_other_byte_orders_are_read_by_value(ps):
    table = adder(ps)
    keys, rows = np.arange(12).reshape(3, 4).T[::2], np.arange(24.0).reshape(2, 3, 4)[..., ::2]
    table.set(keys.astype(">i8"), rows.astype(">f4"))
    assert_array_equal(table.pull(keys), rows)


def test_a_pull_stores_nothing(ps):
    table = ps.create_table(sw.SparseSpec("t", 4, sw.SGD(lr=1), sw.Uniform(1, 2)))
    first = table.pull([5, 6])
    assert table.stats().rows == 0
    assert_array_equal(table.pull([5, 6], missing="zeros"), np.zeros((2, 4)))
    table.push([5], np.ones((1, 4)))
    assert_array_equal(table.pull([5, 6]), first - [[1], [0]])
    assert_array_equal(table.contains([[5, 6], [6, 5]]), [[True, False], [False, True]])


@pytest.mark.parametrize(
    ("initializer", "mean", "std", "kurtosis"),
    [(sw.Uniform(-1, 3), 1, 4 / 12**0.5, 1.8), (sw.Normal(2, 3), 2, 3, 3)],
)
def test_first_values_have_their_distribution(connect, initializer, mean, std, kurtosis):
    ps = connect("local")
    rows, other_seed = (
        ps.create_table(sw.SparseSpec(f"t{seed}", 8, initializer=initializer, seed=seed))
        .pull(np.arange(50_000))
        .astype(np.float64)
        for seed in (0, 1)
    )
    scaled = (rows - mean) / std
    assert [np.mean(scaled**power) for power in (1, 2, 4)] == pytest.approx(
        [0, 1, kurtosis], abs=0.04
    )
    neighbours = np.corrcoef(np.hstack([rows[1:], rows[:-1], other_seed[1:]]).T)
    assert np.abs(neighbours - np.eye(24)).max() < 0.02


def test_first_values_never_change(connect):
    """Checkpoints omit keys that were never written, so initial values are part of the format."""

    def mix(z):
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    step, key, seed = 0x9E3779B97F4A7C15, 12345, 7
    state = mix(key ^ mix(seed + step))
    draws = [((mix((state + n * step) % 2**64) >> 32) + 0.5) / 2**32 for n in (1, 2, 3)]
    spec = sw.SparseSpec("t", 3, initializer=sw.Uniform(0, 1), seed=seed)
    assert_array_equal(connect("local").create_table(spec).pull(key), np.float32(draws))


def test_repeated_keys_are_summed_then_applied_once(ps):
    table = ps.create_table(sw.SparseSpec("t", 1, sw.AdaGrad(lr=1), sw.Zeros()))
    table.push([7, 7, 7], [[1], [2], [3]])
    assert table.pull(7) == -1  # AdaGrad's first step is lr, whatever the gradient


def test_set_takes_the_last_row_and_keeps_optimizer_state(ps):
    table = ps.create_table(sw.SparseSpec("t", 1, sw.AdaGrad(lr=1), sw.Zeros()))
    table.push([7], [[3]])
    table.set([7, 7], [[1], [10]])
    table.push([7], [[4]])
    assert table.pull(7) == pytest.approx(10 - 4 / 5)


def test_a_pulled_array_is_never_reused(ps):
    table = adder(ps, dim=64)
    keys = np.arange(5000)
    table.set(keys, np.ones((5000, 64)))
    retained = table.pull(keys)[::2]
    for _ in range(3):
        table.push(keys, table.pull(keys))
    assert (retained == 1).all()


def test_keys_changed_in_place_are_routed_afresh(ps):
    table, keys = adder(ps, dim=1), np.array([1, 2, 3])
    table.pull(keys)
    keys[2] = 4
    table.push(keys, np.ones((3, 1)))
    assert table.contains([3, 4]).tolist() == [False, True]


def test_batches_too_big_for_one_request_are_split(connect, rng):
    ps = connect(2, request_bytes_max=1000)
    table, keys = adder(ps, dim=8), rng.integers(500, size=2000)
    table.push(keys, np.ones((2000, 8)))
    assert_array_equal(table.pull(keys)[:, 0], np.bincount(keys)[keys])
    assert_array_equal(table.contains(np.arange(600)), np.isin(np.arange(600), keys))
    dense, weights = ps.create_table(sw.DenseSpec("d", (50, 41))), rng.random((50, 41), "f4")
    dense.set(weights)
    assert_array_equal(dense.pull(), weights)


def test_a_batch_over_the_body_limit_goes_through(connect):
    table, keys = adder(connect(1), dim=1024), np.arange(20_000)  # 82 MB
    table.push(keys, np.broadcast_to(keys[:, None].astype("f4"), (20_000, 1024)))
    assert_array_equal(table.pull(keys)[:, -1], keys)


def test_keys_and_dense_ranges_are_placed_by_the_rule(connect):
    ps = connect(3)
    table = adder(ps)
    table.push([0, 3, 6, 2**64 - 1, 5], np.ones((5, 2)))
    assert table.stats().rows_per_shard == [4, 0, 1]
    assert ps.create_table(sw.DenseSpec("d", (64, 16))).stats().rows_per_shard == [6, 5, 5]


@pytest.mark.parametrize("shape", [(), (1,), (63,), (64,), (5, 13), (3, 64, 2)])
def test_dense_tables_of_any_size(connect, rng, shape):
    table = connect(3).create_table(sw.DenseSpec("d", shape, sw.SGD(lr=1)))
    weights, grads = rng.random((2, *shape), "f4")
    assert_array_equal(table.pull(), np.zeros(shape))
    table.set(weights)
    table.push(grads)
    assert_array_equal(table.pull(), weights - grads)


def test_creating_again_is_a_no_op_or_shows_the_difference(ps):
    spec = sw.SparseSpec("t", 2, sw.SGD(lr=1), sw.Zeros())
    table = ps.create_table(spec)
    table.configure(lr=0.5, clip_value=1)
    table.push([1], [[1, 4]])
    assert ps.create_table(spec).pull(1).tolist() == [-0.5, -0.5]
    table.configure(clip_value=None)
    assert table.stats().optimizer == sw.SGD(lr=0.5)
    with pytest.raises(sw.ConflictError, match=r"dim is 2, not 3; optimizer\.weight_decay is 0"):
        ps.create_table(sw.SparseSpec("t", 3, sw.SGD(lr=2, weight_decay=1), sw.Zeros()))
    with pytest.raises(sw.ConflictError, match="kind is 'sparse', not 'dense'"):
        ps.create_table(sw.DenseSpec("t", (2,)))


def test_a_dropped_table_is_gone(ps):
    table = adder(ps)
    table.push([1], [[1, 1]])
    ps.drop_table("t")
    for call in (lambda: table.pull([1]), lambda: ps.table("t"), lambda: ps.drop_table("t")):
        with pytest.raises(sw.NotFoundError, match="'t'"):
            call()
    assert adder(ps).stats().rows == 0


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda t: t.pull([1.0]), "integers"),
        (lambda t: t.pull(np.array([1.0])), "integers"),
        (lambda t: t.pull(np.array([True])), "integers"),
        (lambda t: t.pull(["a"]), "integers"),
        (lambda t: t.pull([[1], [1, 2]]), "regular array"),
        (lambda t: t.pull([2**64]), "64 bits"),
        (lambda t: t.pull([1], missing="ones"), "missing"),
        (lambda t: t.push([0, 1], np.ones((2, 3))), r"shape \(2, 2\)"),
        (lambda t: t.push([0, 1], np.ones(4)), r"shape \(2, 2\)"),
        (lambda t: t.push([0, 1], [[1, 1], [1, np.nan]]), "NaN"),
        (lambda t: t.set([0, 1], [[1, 1], [1, -np.inf]]), "NaN"),
        (lambda t: t.set([0, 0], [[1, np.nan], [1, 1]]), "NaN"),
        (lambda t: t.push([0, 1], [[1, 1], [1, 1e39]]), "infinity"),
        (lambda t: t.push([0, 1, 1], [[1, 1], [1, 3e38], [1, 3e38]]), "overflows"),
        (lambda t: t.push([0], [["a", "b"]]), "real numbers"),
        (lambda t: t.push([0, 1], np.ones((2, 2)), lr=-1), "lr"),
        (lambda t: t.push([0, 1], np.ones((2, 2)), lr=0.1), "Sum: lr"),
        (lambda t: t.configure(lr=0.1), "Sum: lr"),
        (lambda t: t.configure(dim=3), "dim"),
    ],
)
def test_bad_calls_name_the_cause_and_change_nothing(ps, call, cause):
    table = adder(ps)
    with pytest.raises(sw.InvalidInputError, match=cause):
        call(table)
    assert table.stats().rows == 0


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: sw.SparseSpec("../x", 4), "name"),
        (lambda: sw.SparseSpec("t\n", 4), "name"),
        (lambda: sw.SparseSpec("t", 0), "dim"),
        (lambda: sw.SparseSpec("t", 10**9), "dim"),
        (lambda: sw.SparseSpec("t", 4, name="u"), "once each"),
        (lambda: sw.DenseSpec("t", (2**20, 2**20)), "limit"),
        (lambda: sw.DenseSpec("t", (4,), sw.RowWiseAdaGrad()), "no rows"),
        (lambda: sw.Adam(lr=float("nan")), "lr"),
        (lambda: sw.Adam(betas=(0.9, 1)), "betas"),
        (lambda: sw.SGD(momentum=0.9), "momentum"),
        (lambda: sw.Uniform(1, 0), "above"),
    ],
)
def test_bad_specs_are_refused(make, cause):
    with pytest.raises(sw.InvalidInputError, match=cause):
        make()


@pytest.mark.parametrize("between", ["nothing", "adds", "deletes", "adds and deletes"])
def test_a_push_finds_the_rows_that_came_and_went_since_its_pull(ps, name, between):
    table, keys = ps.create_table(sw.SparseSpec(name, 1, sw.Sum(), sw.Zeros())), np.arange(6000)
    expected = (keys < 3000).astype("f4")[:, None]
    table.set(keys[:3000], expected[:3000])
    table.pull(keys)
    if "adds" in between:
        table.set(keys[4000:4600], np.full((600, 1), 5))
        expected[4000:4600] = 5
    if "deletes" in between:
        table.delete(keys[:600])
        expected[:600] = 0
    for pushes in (1, 2):
        table.push(keys, np.ones((6000, 1)))
        assert np.array_equal(table.pull(keys), expected + pushes)
    assert table.stats().rows == 6000
