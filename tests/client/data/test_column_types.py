"""A column's type comes from all of its values, and a layout from evidence."""

import csv
import datetime
import decimal
import io
import json
import multiprocessing
import re
from itertools import permutations

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwell as sw
from shardwell.data import Reader, Schema, fields, text
from support.slots import records


@pytest.fixture
def reader(tmp_path):
    def reader(*contents, **options):
        paths = [tmp_path / f"log{number}" for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            if isinstance(content, str):
                path.write_text(content)
            else:
                pq.write_table(pa.table(content), path)
        return Reader(paths, **options)

    return reader


def column(cells, separator=","):
    return f"label{separator}x\n" + "".join(f"1{separator}{cell}\n" for cell in cells)


def values(log, name="x"):
    return [row[name] for row in records(log)]


def keys(texts, name="x"):
    return sw.hash_ids(name, texts)[:, None].tolist()


@pytest.mark.parametrize(
    "mark", ["", "NA", "N/A", "NaN", "null", "None", "\\N", "#N/A", "<NA>", "?"]
)
def test_a_missing_mark_leaves_an_amount_out(reader, mark):
    assert values(reader(column([mark, "2.5", mark, "3"]))) == [[], [2.5], [], [3]]


@pytest.mark.parametrize(
    ("content", "separator"),
    [
        ({"label": [1] * 4, "x": [[None, 2.5], [1.5, None], [np.nan, None], [1.5, 2.5]]}, None),
        ({"label": [1] * 4, "x": [["NA", "2.5"], ["1.5", None], None, ["1.5", "2.5"]]}, None),
        ({"label": [1] * 4, "x": [[None, 2.5], [1.5], None, [1.5, 2.5]]}, "^"),
        ({"label": [1] * 4, "x": ["NA^2.5", "1.5^", None, "1.5^2.5"]}, "^"),
        (column(["^2.5", "1.5^nan", "^", "1.5^2.5^"]), "^"),
        (column(["[nan  2.5]", "[1.5 nan]", "[]", "[ 1.5  2.5]"]), " "),
    ],
)
def test_amounts_keep_their_places_in_a_list_with_gaps(reader, content, separator):
    (batch,) = reader(content, numeric="x", lists=separator and {"x": separator})
    np.testing.assert_array_equal(batch["x"].values, [np.nan, 2.5, 1.5, 1.5, 2.5])
    assert batch["x"].offsets.tolist() == [0, 2, 3, 3, 5]
    assert batch.take([0, 2, 3]).dense("x").tolist() == [[0, 2.5], [0, 0], [1.5, 2.5]]


def test_truths_are_one_id_in_any_letter_case(reader):
    log = reader(column(["True", "FALSE", "true", ""]), column(["TRUE", "false"]))
    assert values(log) == keys(["True", "False", "True", "", "True", "False"])


@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_a_header_among_rows_without_labels_is_named(reader, mark):
    log = reader(f"line,x,y\na,x,y\nline,c,y\n{mark}line,x,y\nc,d,e\n", ids="line")
    with pytest.raises(sw.InvalidInputError, match="line 4: it repeats the header"):
        list(log)


@pytest.mark.parametrize("block_characters", [1, 1000])
@pytest.mark.parametrize(
    "part", ["1::10::5::978300760\n2::11::3::978300761\n", "1,a,b\n0,c,d\n", "click:1 a:7\n"]
)
def test_joined_files_lose_their_byte_order_marks(reader, monkeypatch, part, block_characters):
    monkeypatch.setattr(fields, "_BLOCK_CHARACTERS", block_characters)
    monkeypatch.setattr(text, "_SCANNED_CHARACTERS", block_characters)
    clean = records(reader(part * 3))
    assert len(clean) == 3 * part.count("\n")
    assert records(reader("".join(f"\ufeff{each}" for each in [part, part, "", part, ""]))) == clean


@pytest.mark.parametrize("cell", ["2.500000e+00", "25e-1", "+2.5", ".25E1", "0.0025e3", "2.50"])
def test_one_fraction_in_any_file_makes_amounts(reader, monkeypatch, cell):
    monkeypatch.setattr(fields, "_BLOCK_CHARACTERS", 500)
    whole, late = column(["0.0", "1e2"] * 150), column(["7"] * 250 + [cell])
    assert values(reader(whole, late)) == [[0], [100]] * 150 + [[7]] * 250 + [[2.5]]
    assert values(reader(late, whole)) == [[7]] * 250 + [[2.5]] + [[0], [100]] * 150


@settings(max_examples=60)
@given(
    st.lists(st.floats(-1e30, 1e30), max_size=5),
    st.sampled_from(["{!r}", "{:.18e}", "{:+f}", "{:G}"]),
    st.sampled_from(".,"),
)
def test_amounts_are_python_s(reader, numbers, form, point):
    cells = [form.format(each) for each in [0.5, *numbers]]
    if point == "," and any(re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", each) for each in cells):
        return  # it may set off thousands
    log = reader(column([each.replace(".", point) for each in cells], "\t"))
    assert values(log) == np.float32([[float(each)] for each in cells]).tolist()


@given(st.lists(st.integers(-(2**53) + 1, 2**53 - 1), min_size=1, max_size=4))
@settings(max_examples=30)
def test_ids_that_went_through_doubles_keep_their_keys(reader, ids):
    for form in ("{}", "{}.0", "{:.2f}", "{:.18e}"):
        assert values(reader(column(map(form.format, ids)))) == keys(ids)


@pytest.mark.parametrize(
    "cells",
    [
        ["3e814130", "68fd1e64", "12345678", "00000e00"],
        ["3e814130", "10e21234"],
        ["007", "7", "seven", "NA", ""],
        ["1.2.3.4", "10.0.0.1", "2024-01-02", "-"],
        [str(2**64 + 1), str(2**64 + 2)],
    ],
)
def test_other_ids_are_their_text(reader, cells):
    assert values(reader(column(cells))) == keys(cells)


@pytest.mark.parametrize(
    "contents",
    [
        (column([7]), column([2.5])),
        ({"label": [1], "x": [7]}, {"label": [1], "x": [2.5]}),
        ("label:1 x:7\n", "label:1 x:2.5\n"),
    ],
)
def test_a_schema_can_be_inferred_in_parts_and_stored(reader, contents):
    first, second = (reader(*contents, infer=False) for _ in range(2))
    assert [*first.scan([0]), *second.scan([1])]
    first.infer_schema(json.loads(json.dumps(second.stats)))
    assert first.schema == reader(*contents).schema
    stored = Schema.model_validate_json(first.schema.model_dump_json())
    (batch,) = reader(contents[0], schema=stored)  # alone, its 7 would be an id
    assert (batch["x"].values.tolist(), batch["x"].values.dtype) == ([7], np.float32)


def test_amounts_among_words_are_an_error_that_a_flag_settles(reader):
    amounts, word = ["1.5", "2.25", "NA"], ["3", "call us"]
    for contents in permutations([amounts, word]):
        place = f"log{contents.index(word)}, line 3"
        with pytest.raises(sw.InvalidInputError, match=f"{place}: x is 'call us'.*--categorical x"):
            reader(*map(column, contents))
    with pytest.raises(sw.InvalidInputError, match=r"line 4: x is '9\.1', among words"):
        reader(column(["beta", "10.3.1", "9.1"]))
    assert values(reader(column(amounts + word), categorical="x")) == keys(amounts + word)


@pytest.mark.parametrize("cell", ["$2.50", "2,50 €", "12.5%", "1,234.50", "1.234,50", "1 234,5"])
def test_dressed_amounts_do_not_become_ids(reader, cell):
    with pytest.raises(sw.InvalidInputError, match=r"line 2: .*write amounts plainly"):
        reader(column([cell], "\t"))


@pytest.mark.parametrize("content", [column(["1.23457E+11"]), {"label": [1], "x": [2.0**60]}])
def test_ids_that_their_writer_rounded_are_reported(reader, caplog, content):
    assert reader(content).slots[1].type == "uint64"
    assert re.search(r"line \d: x is .* rounded", caplog.text)


def test_columns_that_are_left_out_are_named(reader, caplog):
    log = reader(",id,label,x,y\n0,a,1,b,c\n", ignore="y")
    assert [slot.name for slot in log.slots] == ["label", "x"]
    assert list(log.left_out) == ["", "id", "y"]
    assert "'id' is left out: a row's own id" in caplog.text and "'y'" not in caplog.text
    now = datetime.datetime(2024, 1, 2)
    log = reader({"label": [1], "x": [1], "at": [now], "raw": [b"a"], "none": [None]})
    assert log.left_out == {
        "at": "it is timestamp[us], which is neither ids nor amounts",
        "raw": "it is binary, which is neither ids nor amounts",
        "none": "it has no values",
    }


def test_slot_text_is_typed_by_all_its_lines(reader, monkeypatch):
    monkeypatch.setattr(text, "_SCANNED_CHARACTERS", 20)
    assert values(reader("1 0 1 3\n1 1 1 4\n" * 200 + "1 0 1 2.5\n"), "1")[-2:] == [[4], [2.5]]
    assert values(reader("click:1 x:30000001.0\nclick:0 x:7.0\n")) == [[30_000_001], [7]]


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ([[3e7 + 1, None], [30_000_003]], [[30_000_001], [], [30_000_003]]),
        ([[2.0, float("nan")]], [[2], []]),
        ([[3e7 + 1]], [[30_000_001]]),
        ([[None], ["a"]], [[], *keys(["a"])]),
        ([[7], ["7", "b"], [7.0]], keys([7, 7, "b", 7])),
        ([[decimal.Decimal(10**20 + 1)]], keys([10**20 + 1])),
        ([[1], [2.0, None], [0.5]], [[1.0], [2.0], [], [0.5]]),
        ([[2.0, 3.0]], [[2.0], [3.0]]),
    ],
    ids=str,
)
def test_a_parquet_column_has_one_type_in_any_order_of_the_files(reader, parts, expected):
    for order in permutations(parts):
        found = values(reader(*({"label": [1] * len(each), "x": each} for each in order)))
        assert sorted(map(repr, found)) == sorted(map(repr, expected))


def test_parquet_files_that_disagree(reader):
    with pytest.raises(sw.InvalidInputError, match="--categorical x"):
        reader({"label": [1], "x": [0.5]}, {"label": [1], "x": ["a"]})
    with pytest.raises(sw.InvalidInputError, match=r"log0: x is date32.*log1"):
        reader({"label": [1], "x": [datetime.date.min]}, {"label": [1], "x": ["a"]})
    log = reader({"label": [1], "City": ["a"]}, {"Label": [0], "city": ["a"], "new": [3]})
    assert records(log) == [
        {"label": [1], "city": keys(["a"], "city")[0], "new": []},
        {"label": [0], "city": keys(["a"], "city")[0], "new": [3]},
    ]
    assert values(reader({"label": [1, 1], "x": ["2.5", "NA"]}, numeric="x")) == [[2.5], []]


def test_a_partitioned_folder_has_the_columns_that_pyarrow_finds(tmp_path):
    folder = tmp_path / "run=9"
    table = {"label": [0, 1, 1], "n": [0, 1, 2], "day": [3, 3, 10], "shop": ["a/b c", "d", None]}
    pq.write_to_dataset(pa.table(table), folder, partition_cols=["label", "day", "shop"])
    for given_as in (folder, f"{folder}/label=*"):
        rows = sorted(records(Reader(given_as)), key=lambda row: row["n"])
        assert list(rows[0]) == ["n", "label", "day", "shop"]
        assert [row["label"] + row["day"] for row in rows] == [[0, 3], [1, 3], [1, 10]]
        assert [row["shop"] for row in rows] == [*keys(["a/b c", "d"], "shop"), []]


@pytest.mark.parametrize("width", [2, 3, 4, 15, 20, 40, 50])
@pytest.mark.parametrize(("step", "end"), [(1, "\n"), (0.5, "\n"), (1, ",\n")])
def test_a_table_with_no_header_has_the_label_first(reader, width, step, end):
    labels = [1, 0, 0, 1, 1, 0]
    rows = [[y, *(1 + step * ((i + j) % 4) for j in range(1, width))] for i, y in enumerate(labels)]
    log = reader("".join(",".join(f"{x:g}" for x in row) + end for row in rows))
    assert [slot.name for slot in log.slots] == ["label", *map(str, range(1, width))]
    assert values(log, "label") == [[y] for y in labels]
    last = [row[-1] for row in rows]
    assert values(log, str(width - 1)) == (
        keys(last, str(width - 1)) if step == 1 else [[x] for x in last]
    )


@pytest.mark.parametrize(
    "content",
    [
        "5.1,3.5,1.4,0.2\n4.9,3.0,1.4,0.2\n",
        "7,12,3,9\n8,13,4,2\n",
        "0,1,2,3\n1,5,6,7\n0,8,9,9\n",
        "0,12,3\n1,13,4\n",
        "y,a\n1,a\n0,b\n",
        "5,7,1\n6,8,1\n9,7,1\n3,3,0\n",
        "5\t7\t1\t881250949\n6\t8\t1\t881250950\n",
    ],
)
def test_other_tables_with_no_header_are_asked_for_one(reader, content):
    with pytest.raises(sw.InvalidInputError, match="Give it a header"):
        reader(content)


def test_a_last_column_that_starts_empty_is_a_column(reader):
    parts = "1,a,\n" * 250, "0,b,2.5\n1,c,3\n"
    for contents in (["".join(parts)], parts, parts[::-1]):
        assert sorted(values(reader(*contents), "2")) == [[]] * 250 + [[2.5], [3]]
    assert len(reader("1,a,\n", "0,b\n").slots) == len(reader("0,b\n", "1,a,\n").slots) == 2
    with pytest.raises(sw.InvalidInputError, match="differ in column '2'"):
        reader("1,a\n", "0,b,c\n")


def test_ratings_of_0_and_1_are_labels(reader):
    assert values(reader("user_id,item_id,rating\n5,7,1\n6,8,0\n"), "rating") == [[1], [0]]
    assert values(reader("user_id,item_id,rating\n5,7,1\n6,8,4\n"), "rating") == [[0], [1]]


def test_whole_doubles_with_no_gap_are_amounts_with_a_warning(reader, caplog):
    reader({"label": [1.0, 0.0], "x": [2.0, 3.0], "y": [2.0, 0.5]})
    assert re.findall(r"--categorical (\w+)", caplog.text) == ["x"]


def test_two_parquet_columns_of_one_name_are_refused(tmp_path):
    pq.write_table(pa.table([[1], [2], [3]], names=["label", "x", "x"]), tmp_path / "log")
    with pytest.raises(sw.InvalidInputError, match="two columns are named 'x'"):
        Reader(tmp_path)


@pytest.mark.parametrize(("joint", "separator"), [(", ", ","), (" ", " ")])
def test_a_list_as_pandas_writes_it(reader, caplog, joint, separator):
    content = column([f'"[11{joint}12]"', "[]", "[12]"])
    first, second = keys([11, 12])
    assert values(reader(content, lists={"x": separator})) == [first + second, [], second]
    reader(content)
    assert f"--list 'x={separator}'" in caplog.text


def test_ratings_that_start_with_one_user_s(reader):
    for separator in ("\t", "::"):
        rows = (separator.join(map(str, [1, n, 3 + n % 2, 978300760])) for n in range(250))
        assert values(reader("\n".join(rows)), "rating") == [[0], [1]] * 125


def test_recbole_s_header_gives_types_and_lists(reader):
    header = "user_id:token\titem_id:token\trating:float"
    header += "\tos:token\tage:float\ttags:token_seq\tv:float_seq"
    log = reader(f"{header}\n1\t70\t5\t9.1\t33\ta b\t1 2\n2\t71\t2\tx\t\t\t0.5 3\n")
    first, second = records(log)
    assert (first["rating"], first["age"], first["v"]) == ([1], [33], [1, 2])
    assert (second["rating"], second["age"], second["tags"]) == ([0], [], [])
    assert [first["user"], first["os"]] == keys([1], "user") + keys(["9.1"], "os")
    assert first["tags"] == sw.hash_ids("tags", ["a", "b"]).tolist()
    assert values(reader("x:token\tlabel:float\n5\t1.0\n")) == keys([5])


@pytest.mark.parametrize("separator", ["^", " ", "||"])
def test_a_list_in_a_cell(reader, caplog, separator):
    lists = [["11", "12"], [], ["13", "", "11", "é"]]
    cells, expected = list(map(separator.join, lists)), [["11", "12"], [], ["13", "11", "é"]]
    for content in (column(cells), {"label": [1] * 3, "x": cells}):
        found = values(reader(content, lists={"X": separator}))
        assert found == [sw.hash_ids("x", each).tolist() for each in expected]
    assert values(reader(column(["1^2.5"]), lists={"x": "^"}, numeric="x")) == [[1, 2.5]]
    reader(column(["11^12"]))
    assert "--list 'x=^'" in caplog.text
    for lists, cause in (
        ({"y": "^"}, "no column 'y'"),
        ({"x": ""}, "separator"),
        ("x", "separator"),
    ):
        with pytest.raises(sw.InvalidInputError, match=cause):
            reader(column(cells), lists=lists)


@settings(max_examples=150)
@given(st.text('a," \n\t\xa0\u3000é', max_size=30))
def test_lines_are_cut_as_the_csv_module_cuts_them(tmp_path, monkeypatch, content):
    monkeypatch.setattr(fields, "_CELLS_MAX", 40)
    (path := tmp_path / "log").write_text(content)
    try:
        rows = list(csv.reader(io.StringIO(content), skipinitialspace=True, strict=True))
    except csv.Error:
        return
    expected = [([*map(str.strip, row)] + [""] * 32)[:32] for row in rows]
    found = [
        [strings[row].as_py() for strings in block.columns]
        for block in fields.read_rows(path, ",", 32, 0)
        for row in range(block.lines.size)
    ]
    assert found == [row for row in expected if any(row)]


def _work(paths):
    words = pa.array([f"u{n}" for n in range(5000)])
    return int(sw.hash_ids("u", words).sum()), [records(Reader(path))[-1] for path in paths]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_reads_and_hashes(reader, tmp_path):
    paths = [tmp_path / "log.csv", tmp_path / "log.parquet"]
    paths[0].write_text(column(["0.5"] * 5000))
    pq.write_table(pa.table({"label": [1] * 5000, "x": ["a"] * 5000}), paths[1])
    expected = _work(paths)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(_work, [paths]).get(120) == expected
