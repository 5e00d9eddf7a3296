import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import shardwell as sw
from shardwell.protocol import half_precision
from support.shards import Shards, http
from support.wire import FRAME, frame, unframe

TYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
SPACING = {"float16": 2**-10, "bfloat16": 2**-7}  # at 1
pytestmark = pytest.mark.parametrize("dtype", TYPES)


def rounded(values, dtype):
    return np.float32(values).astype(TYPES[dtype]).astype("f4")


def test_casts_are_numpy_s_but_stay_finite(dtype, rng):
    every = np.arange(1 << 16, dtype="u2").view(TYPES[dtype])
    with np.errstate(all="ignore"):
        assert_array_equal(half_precision.widen(every), wide := every.astype("f4"))
        ties = np.float32((wide[:-1].astype("f8") + wide[1:]) / 2).view("u4")
        bits = [wide.view("u4"), ties, ties - 1, ties + 1, rng.integers(1 << 32, size=10**6)]
        values = np.concatenate(bits).astype("u4").view("f4")
        largest = np.float32(ml_dtypes.finfo(TYPES[dtype]).max)
        kept = np.where(np.isfinite(values), values.clip(-largest, largest), values)
        assert_array_equal(half_precision.narrow(values, dtype).astype("f4"), rounded(kept, dtype))


@pytest.mark.parametrize("dim", [1, 7, 16])
def test_a_row_is_its_float32_twin_rounded(ps, dtype, dim, rng):
    spec = sw.SparseSpec("full", dim, sw.AdaGrad(lr=0.1), sw.Normal(0, 1))
    full, half = map(ps.create_table, (spec, spec.with_changes({"name": "half", "dtype": dtype})))
    keys, grads = np.arange(5000), rng.standard_normal((5000, dim), "f4")
    first = half.pull(keys)
    assert_array_equal(first, rounded(full.pull(keys), dtype))
    assert not half.pull(keys, missing="zeros").any()
    for _ in range(3):  # which shows that the state is kept in full
        full.set(keys, half.pull(keys))
        full.push(keys, grads)
        half.push(keys, grads)
        assert_allclose(half.pull(keys), full.pull(keys), rtol=SPACING[dtype], atol=1e-7)
    assert full.stats().bytes - half.stats().bytes == pytest.approx(5000 * 4 * (dim // 2), abs=3000)
    half.set(keys, grads)
    assert_array_equal(half.pull(keys), rounded(grads, dtype))
    assert all((page.rows == half.pull(page.keys)).all() for page in half.scan())


@pytest.mark.parametrize("start", [1.0, -1.0, 0.0])
@pytest.mark.parametrize("optimizer", [sw.SGD(lr=1), sw.AdaGrad(lr=1), sw.RowWiseAdaGrad(lr=1)])
def test_steps_far_below_the_spacing_add_up(connect, dtype, optimizer, start):
    table = connect("local").create_table(sw.SparseSpec("emb", 8, optimizer, dtype=dtype))
    keys, step = np.arange(2000), SPACING[dtype] / 50 if start else 1e-8
    table.push(keys, np.ones((2000, 8)))  # after which the accumulator hardly moves, or not at all
    table.set(keys, np.full((2000, 8), start))
    for _ in range(200):
        table.push(keys, np.full((2000, 8), -step))
    moved = table.pull(keys).astype("f8") - start
    assert moved.mean() == pytest.approx(200 * step, rel=0.03)
    assert abs(np.corrcoef(moved[:, 0], moved[:, 1])[0, 1]) < 0.1


@pytest.mark.parametrize("admission", [None, sw.AdmitByCount(2)])
def test_bits_depend_on_neither_shards_nor_a_reload(connect, dtype, admission, name, rng):
    spec = sw.SparseSpec("emb", 5, sw.SGD(lr=0.1), dtype=dtype, admission=admission)
    steps = [(rng.integers(300, size=200), rng.standard_normal((200, 5))) for _ in range(6)]
    straight, before, after = connect("local"), connect(2), connect(3)
    for ps, some in ((straight, steps), (before, steps[:3])):
        for step in some:
            ps.create_table(spec).push(*step)
    before.save(name)
    after.load(name)
    for step in steps[3:]:
        after.table("emb").push(*step)
    assert after.table("emb").digest() == straight.table("emb").digest()


def test_a_float32_checkpoint_gives_its_weights_to_a_half_table(connect, dtype, name, rng):
    ps, keys, rows = connect(2), np.arange(100), rng.standard_normal((100, 4), "f4")
    ps.create_table(sw.SparseSpec("full", 4)).set(keys, rows)
    ps.save(name)
    ps.create_table(sw.SparseSpec("half", 4, dtype=dtype))
    with pytest.raises(sw.ConflictError, match=f"in {dtype}"):
        ps.load_table("full", name, into="half", merge=True)
    half = ps.load_table("full", name, into="half", weights_only=True)
    assert_array_equal(half.pull(keys), rounded(rows, dtype))


def test_transfer_halves_sparse_pulls_and_pushes_alone(connect, dtype, rng):
    exact, ps = connect(2), connect(2, transfer=dtype, request_bytes_max=100_000)
    spec = sw.SparseSpec("emb", 64, sw.Sum(), sw.Zeros(), counts=sw.Counts())
    table, keys, rows = (
        ps.create_table(spec),
        np.arange(2000),
        rng.standard_normal((2000, 64), "f4"),
    )
    before = np.array(ps.traffic)
    table.push(keys, rows, shows=np.full(2000, 4097))
    table.pull(keys)
    assert (ps.traffic - before < 0.65 * rows.nbytes).all()  # keys and counts stay whole
    assert_array_equal(exact.table("emb").pull(keys), rounded(rows, dtype))
    table.set(keys, rows)
    assert_array_equal(table.pull(keys), rounded(rows, dtype))
    assert_array_equal(table.pull(keys, counts=True), np.c_[[4097] * 2000, [0] * 2000, rows])
    dense = ps.create_table(sw.DenseSpec("dense", rows.shape, sw.Sum()))
    dense.push(rows)
    assert_array_equal(dense.pull(), rows)


def test_rows_too_large_for_a_half_travel_whole(connect, dtype):
    table = connect(2, transfer=dtype).create_table(sw.SparseSpec("emb", 1, sw.Sum(), sw.Zeros()))
    table.push([1], [[3.4e38]])
    assert table.pull([1]) == np.float32(3.4e38)


def test_halves_on_the_wire(clusters, connect, dtype):
    connect(1).create_table(sw.SparseSpec("emb", 2, sw.Sum(), sw.Zeros()))
    url, keys = f"{clusters[1].url}/v1/tables/emb", np.uint64([7])

    def post(route, transfer, **arrays):
        headers = FRAME | {"shardwell-transfer": transfer}
        return http.post(f"{url}/{route}", content=frame(keys=keys, **arrays), headers=headers)

    assert post("push", "int8", values=np.ones((1, 2), "f4")).status_code == 422
    assert post("push", dtype, values=np.array([[1, np.inf]], TYPES[dtype])).status_code == 422
    assert post("push", dtype, values=np.array([[1, -0.5]], TYPES[dtype])).status_code == 200
    values = unframe(post("pull", dtype).content)["values"]
    assert (values.dtype, values.tolist()) == (TYPES[dtype], [[1, -0.5]])


def test_a_follower_serves_the_same_halves(tmp_path, dtype):
    with sw.connect_sync("local", checkpoints=tmp_path) as ps:
        table = ps.create_table(sw.SparseSpec("emb", 3, dtype=dtype))
        table.push([1], [[1, 2, 3]])
        ps.save("prod")
        with (
            Shards(1, tmp_path, ["--read-only", "--follow=prod"]) as serving,
            sw.connect_sync(serving.url) as reader,
        ):
            assert_array_equal(reader.table("emb").pull([1, 2]), table.pull([1, 2]))
