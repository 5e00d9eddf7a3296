"""Imports of vectors as Spark, pandas, R and other programs write them."""

import csv
import gzip
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import shardwell as sw

ROWS = np.arange(12, dtype=np.float32).reshape(4, 3) + 0.5


@pytest.fixture
def ps(connect):
    return connect("local")


def vectors(ids):
    return pd.DataFrame({"id": ids, "features": list(ROWS)})


@pytest.mark.parametrize("ids", [[0, 1, 2, 3], [1, 2, 3, 4], [40, 30, 20, 10], [1, 2, 3, 9]])
def test_a_pandas_index_gives_the_keys(ps, tmp_path, ids):
    frame = vectors(ids).set_index("id")
    frame.to_parquet(path := tmp_path / "v.parquet", row_group_size=3)
    assert not ps.import_table("t", path).notes
    assert_array_equal(ps.table("t").pull(ids), ROWS)
    if ids[0]:
        frame.rename_axis(None).to_parquet(path)
        with pytest.raises(sw.InvalidInputError, match=r"__index_level_0__ has the keys"):
            ps.import_table("t", path)
        ps.import_table("u", path, keys="__index_level_0__")
        assert_array_equal(ps.table("u").pull(ids), ROWS)


def test_an_index_that_pandas_lost_is_named(ps, tmp_path):
    frame = pd.DataFrame({"v": list(ROWS), "part": [0, 1, 0, 1]}, pd.RangeIndex(1, 5, name="id"))
    frame.to_parquet(tmp_path / "v", partition_cols=["part"])
    with pytest.raises(sw.InvalidInputError, match="did not store its index id"):
        ps.import_table("t", tmp_path / "v")


@pytest.mark.parametrize("level", ["bucket", "id"])
def test_parts_are_imported_as_one_table(ps, tmp_path, level):
    frame = vectors([7, 3, 10, 5]).assign(bucket=[0, 1, 0, 1])
    frame.to_parquet(folder := tmp_path / "factors", partition_cols=[level], index=False)
    (folder / "_SUCCESS").touch()
    (folder / "schema.pbtxt").write_text("feature {}")
    for path in (folder, f"{folder}/*/*.parquet"):
        assert ps.import_table("t", path).rows == 4
        assert_array_equal(ps.table("t").pull(frame["id"]), ROWS)


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ({"id": [9], "features": [[1.0]]}, "1.parquet: .* does not have 3 values"),
        ({"features": [[1.0, 2, 3]]}, "1.parquet: in row 0, id is missing"),
        ({"id": [9]}, "1.parquet: in row 0, features is missing"),
    ],
)
def test_parts_that_disagree_change_nothing(ps, tmp_path, second, cause):
    vectors(range(4)).to_parquet(tmp_path / "0.parquet")
    pd.DataFrame(second).to_parquet(tmp_path / "1.parquet")
    with pytest.raises(sw.InvalidInputError, match=cause):
        ps.import_table("t", tmp_path)
    assert ps.tables() == {}


def test_parts_without_keys_are_not_numbered(ps, tmp_path):
    for name in ("2.parquet", "10.parquet"):
        pd.DataFrame({"v": list(ROWS)}).to_parquet(tmp_path / name)
    with pytest.raises(sw.InvalidInputError, match="order of several files"):
        ps.import_table("t", tmp_path)


def test_text_parts_are_imported_as_one_table(ps, tmp_path):
    for number, text in enumerate(["", "id a b\n7 0.5 1\n", "id a b\n8 2 3\n"]):
        (tmp_path / f"part-0000{number}-5f2c.txt").write_text(text)
    assert ps.import_table("t", tmp_path).rows == 2
    assert ps.table("t").pull([7, 8]).tolist() == [[0.5, 1], [2, 3]]
    (tmp_path / "wider.txt").write_text("9 1 2 3\n")
    with pytest.raises(sw.InvalidInputError, match=r"wider\.txt, line 1: its vectors have 3"):
        ps.import_table("t", tmp_path)


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_spark_s_text_parts_are_not_taken_for_paddle_s(ps, tmp_path, suffix):
    for number, content in enumerate([b"", b"7 0.5 1.5\n", b"8 2.5 3.5\n"]):
        part = tmp_path / f"part-{number:05d}{suffix}"
        part.write_bytes(gzip.compress(content) if suffix else content)
        (tmp_path / f".{part.name}.crc").write_bytes(b"crc\0\0\0\2\0")
    (tmp_path / "_SUCCESS").touch()
    assert ps.import_table("t", tmp_path).rows == 2
    assert ps.table("t").pull([7, 8]).tolist() == [[0.5, 1.5], [2.5, 3.5]]
    assert ps.import_table("t", part).rows == 1
    for name in ("part-000-00002", "part-002"):  # of a sparse table and of a dense one
        part = part.rename(tmp_path / f"{name}{suffix}")
        with pytest.raises(sw.InvalidInputError, match="--config"):
            ps.import_table("t", part)


@pytest.mark.parametrize("ids", [["fig", "red pear", "7", "é"], ["a 1", "a 2", 'b "3"', "c 4"]])
@pytest.mark.parametrize("separator", ["\t", " "])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC])
@pytest.mark.parametrize("name", ["word", None])
@pytest.mark.parametrize("header", [False, True, ["x", "y", "z"], ["1", "2", "3"]])
def test_what_pandas_writes_as_text(ps, tmp_path, ids, separator, quoting, name, header):
    frame = pd.DataFrame(ROWS, pd.Index(ids, name=name))
    frame.to_csv(tmp_path / "v", sep=separator, quoting=quoting, header=header)
    done = ps.import_table("t", tmp_path / "v", slot="w")
    assert (done.rows, "header" in str(done.notes)) == (4, bool(header))
    assert_array_equal(ps.table("t").pull(sw.hash_ids("w", ids)), ROWS)


@settings(max_examples=40)
@given(
    st.lists(
        st.from_regex(r"[a-c]{1,2}( [a-c1-3]){0,2}", fullmatch=True),
        min_size=4,
        max_size=4,
        unique=True,
    ),
    st.sampled_from([("\t", "\t"), ("\t", " "), (" ", " ")]),
)
def test_text_vectors_are_read_rightly_or_refused_with_a_line(ps, tmp_path, ids, separators):
    after_id, between = separators
    lines = [n + after_id + between.join(map(str, row)) for n, row in zip(ids, ROWS, strict=True)]
    (tmp_path / "v").write_text("\n".join(lines))
    ends_in_number = [name[-1].isdigit() for name in ids]
    if after_id == "\t" or not any(ends_in_number):
        ps.import_table("t", tmp_path / "v", slot="w")
        assert_array_equal(ps.table("t").pull(sw.hash_ids("w", ids)), ROWS)
    else:
        with pytest.raises(sw.InvalidInputError, match=r"line \d"):
            ps.import_table("refused", tmp_path / "v", slot="w")


@pytest.mark.parametrize("slot", [None, "w"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("710:-1.25 0.5 0.75\n205:0 -0.5 2.5\n", "line 1: its id would be '710:-1.25'"),
        ("710:-1.25\t0.5\n205:0.5\t2.5\n", "line 1: its id would be"),
        ("710:1 2 3\n205:4 5 6\n", "line 1: its id would be"),
        ("710: 1.5 2\n205: 4 5\n", "line 1: its id would be"),
        ("fig, 1.5, 2\nplum, 4, 5\n", "line 1: its id would be"),
        ("fig 0.5\t1.5\nplum 2.5\t3.5\n", "line 1: its id would be"),
        ("0 0 0\n0.25 0.5 1\n", "line 2: it starts with '0.25'.* no ids"),
        ("5.0e-01\t1.5e+00\n2.5e+00\t3.5e+00\n", "line 1: .* no ids"),
        ("item 11 0.5 1.5\nitem 12 2.5 3.5\n", "line 1: '11' may be the end of the id"),
        ("gene 0 1\nfig 0.5 1.5\n", "line 1: it looks like a header"),
        ("0 1 2\n7 0.5 1.5\n", "line 1: it looks like a header"),
        ("id 0 1\n7 0.5 1.5\nid 0 1\n8 2 3\n", "line 3: it repeats the header"),
        ("7 0.5\n8 0.5 1.5\n9 2.5 3.5\n", "line 1: it has 1 values after its id, not 2"),
        ("7\t0,5\t1,5\n8\t2,5\t3,5\n", "line 1: a value is '0,5'"),
        ("7\t0.5,1.5\n8\t2.5,3.5\n", "line 1: a value is '0.5,1.5'"),
        ("7\tNA\tNA\n8\t2.5\t3.5\n", "line 1: a value is 'NA'"),
        ("7\t\t\n8\t2.5\t3.5\n", "line 1: it has 0 values"),
        ("7\t0.5\t\t1.5\n8\t\t2.5\t3.5\n", "line 1: a value between two tabs is missing"),
        ("\tid\t0\t1\n0\t5\t0.5\t1.5\n1\t9\t2.5\t3.5\n", "line 1: 'id' would be one of the"),
        ("x y item_id\n0 0.5 1.5 5\n1 2.5 3.5 9\n", "line 1: 'item_id' would be one of the"),
        ("0\t5\t0.5\t1.5\n1\t9\t2.5\t3.5\n", "line 1: '5' may be a second id or a count"),
        ("7 70 0.5 1.5\n8 80 2.5 3.5\n", "line 1: '70' may be a second id or a count"),
        ("0 fig 0.5 1.5\n1 plum 2.5 3.5\n", "line 1: its id would be '0 fig'"),
        (" word 0 1\n0 fig 0.5 1.5\n1 plum 2.5 3.5\n", "line 2: its id would be '0 fig'"),
        ("7 | 0.5 1.5\n8 | 2.5 3.5\n", "line 1: its id would be"),
        ("fig -> 0.5 1.5\nplum -> 2.5 3.5\n", "line 1: its id would be"),
        ("7,6 -6 32\n8,-5 27 18\n", "line 1: its id would be '7,6'"),
        ("fig:6 -6 32\nplum:-5 27 18\n", "line 1: its id would be 'fig:6'"),
        ("7:1 0.5 1.5\n8:0 2.5 3.5\n", "line 1: its id would be '7:1'"),
        ("fig\t2\t0.5 1.5\nplum\t2\t2.5 3.5\n", "line 1: '2' may be a second id or a count"),
        ("".join(f"{n} 0.5 1.5 {n}1\n" for n in range(1, 5)), "line 1: '11' may be a second id"),
        ("movie\t0\t1\nfig\t0\t1.5\nplum\t2.5\t3.5\n", "line 1: it looks like a header"),
        ("1 0.5 1.5\n2 2.5 3.5\n3 0.5 1.5fig 2.5 3.5\n", "line 3: its id would be '3 0.5"),
        ("a 0.5 1.5\nb 2.5 3.5\nc 0.5 1.5fig 2.5 3.5\n", "line 3: it has 4 values"),
        ("7.0 0.5 1.5\n9007199254740992.0 2.5 3.5\n", "line 2: its id is '9007199254740992.0'"),
        ("7 0.5 1.5\n1.23457e+06 2.5 3.5\n", "line 2: its id is .* not exact"),
        ("7 0.5 NA\n8 2.5 3.5\n9 2.5 3.5\n", "line 1: "),
        (b"3 1\n7 0.5\ncaf\xe9 1.5\n9 2.5\n", "line 3: it is not UTF-8"),
    ],
)
def test_unclear_text_is_refused_without_advice_to_hash_it(ps, tmp_path, content, cause, slot):
    (tmp_path / "v").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(sw.InvalidInputError, match=cause) as refusal:
        ps.import_table("t", tmp_path / "v", slot=slot)
    assert "--slot" not in str(refusal.value) and ps.tables() == {}


@pytest.mark.parametrize(
    ("first_line", "ids"),
    [
        ("", ["user:12", "item:7", "user:3", "item:12"]),
        ("", ["3.5", "the", '"', '"the"']),
        ("4 3\n", ["250.01", "401.9", "272.4", "530.81"]),
    ],
)
def test_ids_may_look_like_values(ps, tmp_path, first_line, ids):
    lines = [f"{n} {' '.join(map(str, row))}\n" for n, row in zip(ids, ROWS, strict=True)]
    (tmp_path / "v").write_text(first_line + "".join(lines))
    ps.import_table("t", tmp_path / "v", slot="w")
    assert_array_equal(ps.table("t").pull(sw.hash_ids("w", ids)), ROWS)


@pytest.mark.parametrize("form", ["%g", "%.18e"])
@pytest.mark.parametrize("kind", ["bias", "bits", "one-hot", "int8", "int16"])
def test_a_matrix_whose_first_column_is_whole_is_not_given_ids(ps, tmp_path, kind, form):
    normal = np.random.default_rng(0).normal(size=(20, 4))
    matrix = {
        "bias": np.column_stack([np.ones(20), normal]),
        "bits": normal > 0,
        "one-hot": np.eye(20),
        "int8": (40 * normal).round(),
        "int16": (9000 * normal).round(),
    }[kind]
    np.savetxt(path := tmp_path / "v", matrix, form)
    with pytest.raises(sw.InvalidInputError, match=r"line 1: its first column .* no ids"):
        ps.import_table("t", path)
    for ids, header in [(np.arange(20), ""), (np.arange(20)[::-1], f"20 {matrix.shape[1]}")]:
        np.savetxt(path, np.column_stack([ids, matrix]), form, header=header, comments="")
        ps.import_table("t", path)
        np.testing.assert_allclose(ps.table("t").pull(ids), matrix, rtol=1e-5)


@pytest.mark.parametrize("header", ["id\tvector", "iid:token\temb:float_seq"])
def test_a_header_may_have_one_name_for_the_vector(ps, tmp_path, header):
    (tmp_path / "v").write_text(f"{header}\n7\t0.5 1.5 2\n8\t2.5 3.5 3\n")
    assert ps.import_table("t", tmp_path / "v").rows == 2
    assert ps.table("t").pull([8]).tolist() == [[2.5, 3.5, 3]]


def test_ids_that_lost_digits_are_refused(ps, tmp_path):
    rows = np.column_stack([[7, 100000, 123456, 1234567], ROWS])
    np.savetxt(path := tmp_path / "v", rows, "%g")
    with pytest.raises(sw.InvalidInputError, match=r"line 4: its id is '1\.23457e\+06', not exact"):
        ps.import_table("t", path)
    np.savetxt(path, rows, "%e")
    ps.import_table("t", path)
    assert_array_equal(ps.table("t").pull([1234567]), ROWS[3:])


def test_a_partition_s_ids_are_hashed_as_they_are_written(ps, tmp_path):
    vectors(ids := ["007", "7", "-0", "x"]).to_parquet(tmp_path / "v", partition_cols=["id"])
    ps.import_table("t", tmp_path / "v", slot="w")
    assert_array_equal(ps.table("t").pull(sw.hash_ids("w", ids)), ROWS)


@pytest.mark.parametrize("separator", ["\t", " "])
@pytest.mark.parametrize("first_line", ["", "303 3\n"])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC])
def test_quotes_may_first_be_needed_on_any_line(ps, tmp_path, separator, first_line, quoting):
    ids, rows = [*(f"w{n}" for n in range(300)), "red pear", '12"', '"'], np.resize(ROWS, (303, 3))
    text = pd.DataFrame(rows, ids).to_csv(sep=separator, quoting=quoting, header=False)
    (tmp_path / "v").write_text(first_line + text)
    ps.import_table("t", tmp_path / "v", slot="w")
    assert_array_equal(ps.table("t").pull(sw.hash_ids("w", ids)), rows)


def test_words_keep_their_quotes_where_the_writer_adds_none(ps, tmp_path):
    ids = ["the", '"', '""""', '"a""b"']
    lines = [f"{n} {' '.join(map(str, row))}\n" for n, row in zip(ids, ROWS, strict=True)]
    (tmp_path / "v").write_text("".join(lines))
    ps.import_table("t", tmp_path / "v", slot="w")
    assert_array_equal(ps.table("t").pull(sw.hash_ids("w", ids)), ROWS)


@pytest.mark.parametrize("form", ["%.18e", "%.1f", "%g"])
def test_ids_that_were_doubles_are_hashed_as_integers(ps, tmp_path, form):
    np.savetxt(tmp_path / "v", np.column_stack([[-3, 0, 70, 1000000], ROWS]), form)
    ps.import_table("t", tmp_path / "v", slot="w")
    assert_array_equal(ps.table("t").pull(sw.hash_ids("w", ["-3", "0", "70", "1000000"])), ROWS)


@pytest.mark.parametrize("ids", [["7", "007", "7e12", "12e300"], ["the", "7", "7.0", "7e+00"]])
def test_other_ids_are_hashed_as_they_are_written(ps, tmp_path, ids):
    pd.DataFrame(ROWS, ids).to_csv(tmp_path / "v", sep="\t", header=False)
    ps.import_table("t", tmp_path / "v", slot="w")
    assert_array_equal(ps.table("t").pull(sw.hash_ids("w", ids)), ROWS)


@pytest.mark.parametrize("ids", [[7, 8, 2**62 + 1, 2**64 - 1], [-7, 8, 9, 2**63 - 1]])
def test_large_ids_may_be_decimals_or_partitions(ps, tmp_path, ids):
    decimals = pa.array(map(Decimal, ids), pa.decimal128(38))
    weights = pa.array(list(ROWS)).cast(pa.list_(pa.decimal128(9, 4)))
    pq.write_table(pa.table({"id": decimals, "v": weights}), tmp_path / "v.parquet")
    vectors(ids).to_parquet(tmp_path / "parts", partition_cols=["id"])
    for path in tmp_path.iterdir():
        ps.import_table("t", path)
        assert_array_equal(ps.table("t").pull(np.array([n % 2**64 for n in ids], np.uint64)), ROWS)
        ps.import_table("t", path, slot="w")
        assert_array_equal(ps.table("t").pull(sw.hash_ids("w", list(map(str, ids)))), ROWS)


def test_arrow_s_tensors_are_vectors(ps, tmp_path):
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(ROWS)
    pq.write_table(pa.table({"id": [7, 3, 10, 5], "v": tensors}), tmp_path / "v")
    ps.import_table("t", tmp_path / "v")
    assert_array_equal(ps.table("t").pull([7, 3, 10, 5]), ROWS)


@pytest.mark.parametrize("first", [None, []])
def test_a_missing_first_vector_is_named(ps, tmp_path, first):
    pq.write_table(pa.table({"id": [7, 8], "v": [first, [0.5]]}), tmp_path / "v")
    with pytest.raises(sw.InvalidInputError, match="in row 0, v is missing or empty"):
        ps.import_table("t", tmp_path / "v")
