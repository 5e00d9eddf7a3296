"""Imports of NumPy's files, word2vec and GloVe text, and ids that are text."""

import gzip
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

import shardwell as sw
from shardwell.exchange import source, text_vectors
from support.faults import Durable
from support.shards import run

VECTORS = np.float32([[0.5, -1, 2], [0.25, 0, -3e-5], [1, 2, 3]])
WORDS = ["the", "café\xa0x", ". . ."]


@pytest.fixture
def ps(connect, monkeypatch):
    monkeypatch.setattr(source, "CHUNK_BYTES", 40)
    monkeypatch.setattr(text_vectors, "_BLOCK_CHARACTERS", 10)
    return connect("local")


def lines(ids):
    return "".join(f"{n} {' '.join(map(str, row))}\n" for n, row in zip(ids, VECTORS, strict=True))


@pytest.mark.parametrize("array", [VECTORS, np.asfortranarray(VECTORS), VECTORS.astype(">f8")])
def test_npy(ps, tmp_path, monkeypatch, array):
    np.save(tmp_path / "v.npy", array)
    ps.import_table("rows", tmp_path / "v.npy")
    monkeypatch.undo()
    ps.import_table("layer", tmp_path / "v.npy", kind="dense")
    assert_array_equal(ps.table("rows").pull(range(3)), VECTORS)
    assert_array_equal(ps.table("layer").pull(), VECTORS)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(ps, tmp_path, save):
    save(tmp_path / "v.npz", vectors=VECTORS, ids=np.array([9, -1, 2**60 + 1], ">i8"))
    ps.import_table("t", tmp_path / "v.npz")
    assert_array_equal(ps.table("t").pull([9, -1, 2**60 + 1]), VECTORS)


@pytest.mark.parametrize("ids", [[9.0, -1.0, 2.0**40], [[9], [-1], [2**40]]])
@pytest.mark.parametrize(
    ("name", "options"), [("ids", {}), ("ids", {"variable": "vectors"}), ("no", {"keys": "no"})]
)
def test_keys_may_be_doubles_or_a_column(ps, tmp_path, ids, name, options):
    np.savez(tmp_path / "v.npz", vectors=VECTORS, **{name: ids})
    ps.import_table("t", tmp_path / "v.npz", **options)
    assert_array_equal(ps.table("t").pull([9, -1, 2**40]), VECTORS)


@pytest.mark.parametrize(
    "ids", [[1, 2, 2.5], [1, 2, np.nan], [1, 2, 2.0**53], np.float32([2**24] * 3)]
)
@pytest.mark.parametrize("slot", [None, "w"])
def test_floats_that_may_not_be_the_keys_are_refused(ps, tmp_path, ids, slot):
    np.savez(tmp_path / "v.npz", vectors=VECTORS, ids=ids)
    with pytest.raises(sw.InvalidInputError, match=r"ids has .* no exact id: save ids as integers"):
        ps.import_table("t", tmp_path / "v.npz", variable="vectors", slot=slot)


@pytest.mark.parametrize("header", ["", "3 3\n"])
@pytest.mark.parametrize(
    "saved_as",
    [
        str.encode,
        lambda s: gzip.compress(s.encode()),
        lambda s: ("\ufeff\n" + s.replace("\n", " \r\n\r\n")).encode(),
        lambda s: s.replace(" ", "\t").rstrip().encode(),
    ],
)
def test_word2vec_and_glove(ps, tmp_path, header, saved_as):
    content = saved_as(header + lines([40, 2**64 - 1, 7]))
    (path := tmp_path / ("v.gz" if content[0] == 0x1F else "v.txt")).write_bytes(content)
    assert ps.import_table("t", path).rows == 3
    assert_array_equal(ps.table("t").pull(np.uint64([40, 2**64 - 1, 7])), VECTORS)


@pytest.mark.parametrize("ids", [WORDS, [7, 8, 2**60 + 1]])
@pytest.mark.parametrize("form", ["txt", "npz", "parquet"])
def test_a_slot_hashes_the_ids(ps, tmp_path, form, ids):
    (tmp_path / "v.txt").write_text(lines(ids))
    np.savez(tmp_path / "v.npz", word=ids, vector=VECTORS)
    pq.write_table(pa.table({"word": ids, "vector": list(VECTORS)}), tmp_path / "v.parquet")
    ps.import_table("t", tmp_path / f"v.{form}", slot="word")
    assert_array_equal(ps.table("t").pull(sw.hash_ids("word", ids)), VECTORS)


def test_a_byte_order_mark_starts_an_id_only_if_the_rows_are_counted(ps, tmp_path):
    ids = ["the", "\ufeffthe", "\ufeff"]
    (path := tmp_path / "v.txt").write_text(lines(ids))
    with pytest.raises(sw.InvalidInputError, match="line 2: it starts with a byte order mark"):
        ps.import_table("t", path, slot="word")
    assert ps.tables() == {}

    path.write_text("3 3\n" + lines(ids))
    ps.import_table("t", path, slot="word")
    assert_array_equal(ps.table("t").pull(sw.hash_ids("word", ids)), VECTORS)


def test_repeated_ids_and_bad_rows_are_counted(ps, tmp_path):
    (tmp_path / "v").write_text("1 0.5\n2 nan\n1 2\n1 3\n")
    done = ps.import_table("t", tmp_path / "v", skip_nonfinite=True)
    assert ps.table("t").pull(1) == 3
    assert [note[:10] for note in done.notes] == ["2 rows hav", "left out 1"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lines(WORDS), "line 1: its id is 'the', not a 64-bit integer: --slot"),
        ("4 3\n" + lines([1, 2, 3]), "3 rows, and its first line says 4"),
        ("3 2\n" + lines([1, 2, 3]), "line 2: it has 3 values after its id, not 2"),
        (lines([1, 2, 3]) + "4 1 2", "line 4: it has 2 values after its id, not 3"),
        (lines([1, 2, 3]) + "4 1 2 3,5", "line 4: a value is '3,5'"),
        (lines([1, 2, 3]) + "4 1 2 inf", "line 4: it holds NaN or infinity"),
        *(
            (each, "safetensors, Parquet, NumPy .* word2vec")
            for each in ("", "id,a\n1,2\n", '{"a": 1}', b"2 3\nthe \x00\x00\x80\xbf", b"\x89HDF")
        ),
    ],
    ids=lambda value: repr(value[-12:]),
)
def test_a_bad_text_file_changes_nothing(ps, tmp_path, content, cause):
    (tmp_path / "v").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(sw.InvalidInputError, match=cause):
        ps.import_table("t", tmp_path / "v")
    assert ps.tables() == {}


def test_bad_arrays_change_nothing(ps, tmp_path):
    np.savez(tmp_path / "objects.npz", ids=np.array(WORDS, object), v=VECTORS)
    np.savez(tmp_path / "short.npz", ids=[1, 2], v=VECTORS)
    np.save(tmp_path / "whole.npy", VECTORS)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "whole.npy").read_bytes()[:-1])
    (tmp_path / "cut.npz").write_bytes((tmp_path / "short.npz").read_bytes()[:-30])
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("model/data.pkl", "")
    for file, slot, cause in [
        ("objects.npz", "s", "Python objects"),
        ("short.npz", None, "not a row for each key"),
        ("whole.npy", "s", "no ids for --slot"),
        ("cut.npy", None, "cut off"),
        ("cut.npz", None, "not a zip file"),
        ("model.pt", None, "torch.save, and in none of the formats"),
        ("", None, "only Parquet and text may have parts"),
    ]:
        with pytest.raises(sw.InvalidInputError, match=cause):
            ps.import_table("t", tmp_path / file, slot=slot)
    assert ps.tables() == {}


def test_the_command_takes_a_slot_and_a_namespace(connect, clusters, tmp_path):
    assert connect(2).tables() == {}
    (tmp_path / "v").write_text(lines(WORDS))
    flags = ["--table=t", "--slot=w", "--namespace=words", "--url", clusters[2].url]
    assert "imported 3 rows" in run("import", tmp_path / "v", *flags).stdout
    with sw.connect_sync(clusters[2].url, namespace="words") as ps:
        assert_array_equal(ps.table("t").pull(sw.hash_ids("w", WORDS)), VECTORS)
        ps.drop_table("t")


@pytest.mark.slow
def test_an_import_goes_on_through_resizes(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "CHUNK_BYTES", 1200)
    np.save(tmp_path / "v.npy", rows := np.arange(300, dtype="f4")[:, None])
    counts = [4, 3, 2]

    def resize(*_):
        other.resize(cluster.all_urls[: counts.pop()])

    with (
        Durable(tmp_path, 1, spares=3, has_wires=False) as cluster,
        sw.connect_sync(cluster.urls[0]) as ps,
        sw.connect_sync(cluster.urls[0]) as other,
    ):
        ps.import_table("t", tmp_path / "v.npy", progress=resize)
        assert not counts
        assert_array_equal(ps.table("t").pull(range(300)), rows)
