"""One table in from, and out to, other programs' files."""

import gzip
import json
import os
import pickle
import shutil

import ml_dtypes
import numpy as np
import polars as pl
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import shardwell as sw
import shardwell.paddle as swp
from support.golden import GOLDEN, as_keys, assert_rows, read_lines, recorded, write_lines
from support.shards import run

MODEL = GOLDEN / "checkpoints/ctr"
EXPECTED = recorded(MODEL / "expected.json")
EMB = EXPECTED["tables"]["emb_a"]
DENSE = recorded("dense/expected.json")
SHAPES = {name: tensor["shape"] for name, tensor in EXPECTED["dense"].items()}


def array(tensor):
    return np.array(tensor["values"], tensor["dtype"]).reshape(tensor["shape"])


@pytest.mark.parametrize(
    ("path", "names", "expected"),
    [
        ("dense/separate", None, DENSE["tensors"]),
        ("dense/separate", ["half"], {"half": DENSE["tensors"]["half"]}),
        ("dense/combined", list(DENSE["tensors"]), DENSE["tensors"]),
        ("dense/static.pdparams", None, DENSE["tensors"]),
        ("dense/dygraph.pdparams", None, DENSE["dygraph"]),
        ("dense/with_lod", None, {"with_lod": DENSE["with_lod"]}),
        ("checkpoints/ctr/dense_params", list(SHAPES), EXPECTED["dense"]),
    ],
)
def test_dense_parameters(path, names, expected):
    found = swp.read_dense(GOLDEN / path, names)
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert_array_equal(found[name], array(tensor), strict=True)


@pytest.mark.parametrize("protocol", [2, 3, 4])
def test_pdparams_of_every_protocol(tmp_path, protocol):
    arrays = {
        "f": np.arange(6.0).reshape(2, 3).T,
        "big": np.array([1, 2], ">i4"),
        "none": np.ones(0),
    }
    (tmp_path / "p").write_bytes(pickle.dumps(arrays | {"named": ("w", arrays["f"])}, protocol))
    found = swp.read_dense(tmp_path / "p")
    for name, expected in (arrays | {"named": arrays["f"]}).items():
        assert_array_equal(found[name], expected)


def test_a_pickle_can_build_only_arrays(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    for value in (Call(), np.array([Call()]), {1, 2}, "text"):
        (tmp_path / "p").write_bytes(pickle.dumps({"w": value}, 4))
        with pytest.raises(sw.InvalidInputError, match="array"):
            swp.read_dense(tmp_path / "p")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("file", ["combined", "with_lod", "dygraph.pdparams"])
@settings(max_examples=150)
@given(st.lists(st.tuples(st.integers(0, 400), st.binary(max_size=2)), min_size=1, max_size=3))
def test_damaged_parameters_are_read_or_refused(tmp_path, file, edits):
    content = bytearray((GOLDEN / "dense" / file).read_bytes())
    for at, new in edits:
        content[at : at + 1] = new
    (tmp_path / file).write_bytes(content)
    try:
        found = swp.read_dense(
            tmp_path / file, DENSE["combined_order"] if file == "combined" else None
        )
    except sw.InvalidInputError as error:
        assert file in str(error)
    else:
        assert sum(each.nbytes for each in found.values()) <= 2 * len(content)


@pytest.mark.parametrize("accessor", ["ctr", "sparse"])
def test_a_dense_table_trains_on_from_its_saved_moments(connect, tmp_path, accessor):
    ps, folder = connect(3), GOLDEN / "checkpoints" / accessor / "mode0/002"
    expected = recorded(folder / "../../expected.json")
    config = expected["dense_table"] | {"learning_rate": 0.01}
    for name, tensor in expected["dense"].items():
        ps.import_table(name, folder, config=config | {"shapes": SHAPES})
        assert_allclose(ps.table(name).pull(), array(tensor), rtol=1e-5)
    ps.import_table("all", folder, config=config)
    saved = np.concatenate([np.loadtxt(part) for part in sorted(folder.iterdir())])
    ps.export_table("all", tmp_path / "out")
    assert_array_equal(np.loadtxt(tmp_path / "out/part-000.gz"), saved)
    (w, m, v), g, r = saved.T, np.linspace(-1, 1, len(saved)), np.sqrt(1 - 0.999**2)
    ps.table("all").push(g)
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    assert_allclose(
        ps.table("all").pull(), w - 0.01 * r / (1 - 0.9**2) * m / (np.sqrt(v) + 1e-8 * r), rtol=1e-5
    )


def test_pslib_s_field_order(connect, tmp_path):
    ps, config = connect("local"), EMB["config"] | {"accessor_class": "DownpourCtrAccessor"}
    pslib = {
        key: [*row[1:7], row[0], *row[7:][-1:], *row[7:-1]] for key, row in EMB["mode0"].items()
    }
    ps.import_table("t", write_lines(tmp_path / "part", pslib), config=config)
    ps.export_table("t", tmp_path / "paddle")
    ps.export_table("t", tmp_path / "pslib", config=config)
    assert_rows(read_lines(tmp_path / "paddle"), EMB["mode0"])
    assert_rows(read_lines(tmp_path / "pslib"), pslib)
    with pytest.raises(sw.InvalidInputError, match="accessor_class"):
        ps.import_table("t", tmp_path / "part", config=EMB["config"])


def edit_last_part(change):
    def edit(folder):
        part = folder / "part-001-00009.gz"
        part.write_bytes(gzip.compress(change(gzip.decompress(part.read_bytes()))))

    return edit


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (
            edit_last_part(lambda text: b"\n9 1 2\n" + text),
            "00009.gz, line 2: it has 2 values .* 7 or 15",
        ),
        (
            edit_last_part(lambda text: b"9 7 0 0 1 0 x 1\n" + text),
            "line 1: a value is 'x', not a number",
        ),
        (edit_last_part(lambda text: b"9.5 7 0 0 1 0 1 1\n" + text), "key is '9.5', not a 64-bit"),
        (edit_last_part(lambda text: b"9 7 0 0 1 0 1 -nan\n" + text), "line 1: it holds NaN"),
        (
            lambda folder: os.truncate(folder / "part-001-00009.gz", 200),
            "00009.gz: Truncated compressed",
        ),
        (edit_last_part(lambda text: text + b"9 7 0 0 1 0 1 1.2"), "00009.gz: .* cut off"),
        (lambda folder: (folder / "part-000-00003.gz").unlink(), "part 3 is missing"),
        (lambda folder: (folder / "part-001-00009.gz").unlink(), "9 parts, but shard_num is 10"),
        (lambda folder: (folder / "part-002-00009.gz").touch(), "two saves"),
    ],
)
def test_a_bad_file_changes_nothing(connect, tmp_path, damage, cause):
    ps, folder = connect(2), shutil.copytree(MODEL / "mode0/000", tmp_path / "000")
    table = ps.create_table(swp.table_spec("t", EMB["config"]))
    table.push([1, 9], np.ones((2, 8)))
    before = table.digest()
    damage(folder)
    for merge in (False, True):
        with pytest.raises(sw.InvalidInputError, match=cause):
            ps.import_table("t", folder, config=EMB["config"], merge=merge)
    assert (table.digest(), list(ps.tables())) == (before, ["t"])


def test_missing_last_parts_are_noticed_without_shard_num(connect, tmp_path):
    ps, folder = connect("local"), shutil.copytree(MODEL / "mode0/000", tmp_path / "000")
    config = {name: value for name, value in EMB["config"].items() if name != "shard_num"}
    assert ps.import_table("t", folder, config=config).rows == len(EMB["mode0"])
    (folder / "part-001-00009.gz").unlink()
    with pytest.raises(sw.InvalidInputError, match="last parts missing"):
        ps.import_table("t", folder, config=config)
    assert ps.table("t").stats().rows == len(EMB["mode0"])


def test_a_dense_table_s_missing_last_part_is_noticed_without_shapes(connect, tmp_path):
    ps, config = connect("local"), {"optimizer": "sum"}
    for number, size in enumerate([4, 4, 2]):  # as three servers save ten values
        (tmp_path / f"part-00{number}").write_text("1\n" * size)
    assert ps.import_table("d", tmp_path, config=config).rows == 10
    (tmp_path / "part-002").unlink()
    with pytest.raises(sw.InvalidInputError, match="parts missing"):
        ps.import_table("other", tmp_path, config=config)


def test_files_as_people_keep_them(connect, tmp_path):
    ps, folder = connect("local"), shutil.copytree(MODEL / "mode0/000", tmp_path / "000")
    ps.import_table("clean", folder, config=EMB["config"])
    (folder / "_SUCCESS").touch()
    edit_last_part(
        lambda t: b"\xef\xbb\xbf\n" + t.replace(b" ", b"\t ").replace(b"\n", b" \r\n\r\n")
    )(folder)
    edit_last_part(lambda text: text + b"9 7 0 0 1 0 -10 nan")(folder)
    done = ps.import_table("t", folder, config=EMB["config"], skip_nonfinite=True)
    assert ps.table("t").digest() == ps.table("clean").digest()
    assert "is it cut off?" in done.notes[0]
    assert done.notes[1] == "left out 1 rows that hold NaN or infinity"


def test_a_key_s_last_line_wins_and_a_replaced_spec_is_reported(connect, tmp_path):
    (tmp_path / "rows").write_text(f"5 7 0 0 1 0 1 1{' 2' * 8}\n5 7 0 0 1 0 3 1\n")
    ps = connect("local")
    ps.create_table(swp.table_spec("t", EMB["config"], seed=5))
    done = ps.import_table("t", tmp_path / "rows", config=EMB["config"])
    assert (done.rows, ps.table("t").pull(5).tolist()) == (1, [3, *[0] * 7])
    assert "seed is 5, not 0" in done.notes[0]
    plain = ps.create_table(sw.SparseSpec("plain", 8))
    ps.import_table("plain", tmp_path / "rows", config=EMB["config"], weights_only=True)
    assert (plain.spec, plain.pull(5).tolist()) == (sw.SparseSpec("plain", 8), [3, *[0] * 7])


def test_a_merge_of_weights_keeps_live_counts_and_rows(connect, tmp_path, name):
    ps = connect(2)
    table = ps.create_table(
        sw.SparseSpec("t", 1, sw.SGD(1), sw.Zeros(), admission=sw.AdmitByCount(3))
    )
    table.push([1], [[1]])
    ps.save(name)
    table.push([1, 2], [[1], [1]], shows=50)
    ps.load_table("t", name, merge=True, weights_only=True)
    pl.DataFrame({"key": [2], "v": [[7.0]]}).write_parquet(tmp_path / "v")
    ps.import_table("t", tmp_path / "v", merge=True)
    assert table.pull([1, 2], counts=True).tolist() == [[51, 0, -1], [50, 0, 7]]


@pytest.mark.parametrize("source", ["checkpoint", "file"])
@pytest.mark.parametrize("shape", [(40, 30), (25, 45), (10, 50), (3, 2)])
def test_a_resized_layer_keeps_each_weight_in_its_place(
    connect, tmp_path, rng, name, caplog, source, shape
):
    old_ps, ps, grad = connect("local"), connect(3), rng.standard_normal((40, 50), "f4")
    old = old_ps.create_table(sw.DenseSpec("fc", (25, 30), sw.Adam(), sw.Normal(0, 1)))
    old.push(grad[:25, :30])
    old_ps.save(name)
    old_ps.export_table("fc", tmp_path / "fc.safetensors")
    new = ps.create_table(sw.DenseSpec("fc", shape, sw.Adam(), sw.Uniform(5, 6)))
    expected, kept = new.pull(), np.s_[: min(25, shape[0]), : min(30, shape[1])]

    def load(**options):
        if source == "file":
            return ps.import_table("fc", tmp_path / "fc.safetensors", **options).notes[0]
        ps.load_table("fc", name, **options)
        return caplog.text

    with pytest.raises(sw.ConflictError, match=rf"{shape[0]}, {shape[1]}.*25, 30"):
        load()
    assert f"kept {expected[kept].size} weights" in load(resize=True)
    expected[kept] = old.pull()[kept]
    assert_array_equal(new.pull(), expected)
    if source == "checkpoint":  # which has the optimizer's state too
        old.push(-2 * grad[:25, :30])
        new.push(-2 * grad[: shape[0], : shape[1]])
        assert_array_equal(new.pull()[kept], old.pull()[kept])


def test_with_zeros_for_new_features_predictions_are_the_old_ones(connect, rng):
    ps, features = connect(2), rng.standard_normal((9, 8))
    layer = ps.create_table(sw.DenseSpec("fc_0.w_0", (8, 6)))
    ps.import_table("fc_0.w_0", MODEL / "dense_params", names=list(SHAPES), resize=True)
    assert_allclose(features @ layer.pull(), features[:, :5] @ array(EXPECTED["dense"]["fc_0.w_0"]))


@pytest.mark.parametrize("form", ["safetensors", "parquet"])
@pytest.mark.parametrize("rows", [0, 500])
def test_array_files_hold_what_a_pull_gives(connect, tmp_path, rng, form, rows):
    ps, other, path = connect(3), connect("local"), tmp_path / f"t.{form}"
    table = ps.create_table(sw.SparseSpec("t", 3, sw.Adam(), seed=4, counts=sw.Counts(0.5)))
    keys = rng.integers(2**64, size=rows, dtype="u8")
    table.push(keys, rng.standard_normal((rows, 3)), clicks=keys % 2)
    dense = ps.create_table(sw.DenseSpec("d", (2, 5, 30), initializer=sw.Normal()))
    assert ps.export_table("t", path).rows == rows
    read = safetensors.numpy.load_file if form == "safetensors" else pl.read_parquet
    found = read(path)
    assert sorted(found["keys"]) == sorted(keys)
    assert_array_equal(np.asarray(found["weights"]), table.pull(np.asarray(found["keys"])))
    other.import_table("t", path)
    assert other.table("t").spec == table.spec
    assert_array_equal(other.table("t").pull(keys, counts=True), table.pull(keys, counts=True))
    ps.export_table("d", path)
    other.import_table("d", path)
    assert_array_equal(other.table("d").pull(), dense.pull())
    assert os.listdir(tmp_path) == [path.name]  # noqa: PTH208


def test_pretrained_vectors_get_into_a_live_table(connect, tmp_path):
    ps, vectors = connect(2), np.arange(12).reshape(4, 3)
    table = ps.create_table(sw.SparseSpec("t", 3, sw.SGD(1)))
    table.configure(lr=0.5)
    tensors = {"embedding.weight": vectors.astype(ml_dtypes.bfloat16), "bias": np.ones(3)}
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    pl.DataFrame({"item": [-1, 2], "vector": [[1.0, 2, 3], [4.0, 5, 6]]}).write_parquet(
        tmp_path / "more"
    )
    with pytest.raises(sw.InvalidInputError, match=r"choose among bias, embedding\.weight"):
        ps.import_table("t", tmp_path / "model.safetensors")
    ps.import_table("t", tmp_path / "model.safetensors", variable="embedding.weight")
    ps.import_table("t", tmp_path / "more", keys="item", merge=True)
    table.push([1], [[2, 2, 2]])
    assert table.pull([1, 2, 3, -1]).tolist() == [[2, 3, 4], [4, 5, 6], [9, 10, 11], [1, 2, 3]]


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"id": ["a"], "v": [[1.0]]}, "hash_ids"),
        ({"id": [1, None], "v": [[1.0], [2.0]]}, "row 1, id is missing"),
        ({"id": [1, 2], "v": [[1.0], [2.0, 3.0]]}, "row 1, v .* 1 values"),
        ({"id": [1], "v": [[np.inf]]}, "row 0 holds NaN"),
        ({"id": [1], "v": [["a"]]}, "not real numbers"),
        ({"a": [1], "b": [1], "v": [[1.0]]}, "which of a, b"),
        ({"label": [1], "v": [[1.0]]}, "which of label"),
        ({"id": [1], "v": [1.0]}, "vector per row"),
    ],
)
def test_bad_parquet(connect, tmp_path, columns, cause):
    pl.DataFrame(columns).write_parquet(tmp_path / "t.parquet")
    with pytest.raises(sw.InvalidInputError, match=cause):
        (ps := connect("local")).import_table("t", tmp_path / "t.parquet")
    assert ps.tables() == {}


@pytest.mark.slow
def test_the_commands(connect, clusters, tmp_path):
    ps, flags = connect(2), ["--table=emb", "--url", clusters[2].url]
    (config := tmp_path / "emb.json").write_text(json.dumps(EMB["config"]))
    assert "--config" in run("import", MODEL / "mode0/000", *flags, check=False).stderr
    done = run("import", MODEL / "mode0/000", "--config", config, *flags)
    assert f"imported {len(EMB['mode0'])} rows" in done.stdout and "100%" in done.stderr
    assert_array_equal(
        ps.table("emb").pull(as_keys(EMB["pulled"]), counts=True),
        np.float32(list(EMB["pulled"].values())),
    )
    assert json.loads(run("export", tmp_path / "000", "--json", *flags).stdout)["rows"] == len(
        EMB["mode0"]
    )
    assert_rows(read_lines(tmp_path / "000"), EMB["mode0"])
    assert len(list((tmp_path / "000").iterdir())) == EMB["config"]["shard_num"]


@pytest.mark.parametrize(
    "options", [{"merge": "no"}, {"names": "w"}, {"kind": "wide"}, {"mrege": 1}]
)
def test_an_option_of_the_wrong_name_or_type_is_refused(connect, options):
    with pytest.raises(sw.InvalidInputError, match=min(options)):
        connect("local").import_table("t", "absent", **options)
