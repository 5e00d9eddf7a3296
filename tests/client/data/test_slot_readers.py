"""Every format of slot data, against plain Python and against Paddle's reader."""

import gzip
import json
import tracemalloc

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwell as sw
from shardwell.data import Batch, Reader, Slot, text
from support import needs
from support.golden import GOLDEN, recorded
from support.shards import run
from support.slots import records

SLOTS = [Slot("label", dense=True), Slot("1"), Slot("20"), Slot("3", "float", True)]
IDS = st.lists(st.integers(1, 2**64 - 1), max_size=3)
FLOATS = st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), max_size=3)
FIRST = {"label": [1], "1": [2**63], "20": [7], "3": [0.5]}
ROWS = st.lists(
    st.fixed_dictionaries({"label": st.sampled_from([[0], [1]]), "1": IDS, "20": IDS, "3": FLOATS}),
    max_size=6,
).map(lambda rows: [FIRST, *(FIRST | row for row in rows)])
WRITERS = {
    "multislot": lambda row: [
        f"{len(v)} {' '.join(map(str, v))}" if v or n == "3" else "1 0" for n, v in row.items()
    ],
    "slot:value": lambda row: sorted(
        (f"{n}:{x}" for n, v in row.items() for x in v), key=lambda t: t[0]
    ),
    "feasign:slot": lambda row: [f"{x}:{n}" for n, v in row.items() for x in v],
}
CLEAN = {
    "multislot": "1 0 2 11 12 1 0.5\n1 1 1 0 1 2.5\n",
    "slot:value": "click:0 a:11 a:12 x:0.5\nclick:1 x:2.5\n",
    "feasign:slot": "0:1 9000000011:2 12:2\n1:1 9000000013:3\n",
    "libsvm": "-1 3:1 10:0.5\n+1 4:2\n",
    "libffm": "0 0:3:1 2:10:0.5\n1 2:4:2\n",
}


@pytest.fixture
def reader(tmp_path):
    def reader(content, *arguments, **options):
        (tmp_path / "log").write_bytes(content if isinstance(content, bytes) else content.encode())
        return Reader(tmp_path / "log", *arguments, **options)

    return reader


@pytest.mark.parametrize("form", WRITERS)
@settings(max_examples=40)
@given(rows=ROWS)
def test_what_is_written_is_read(reader, monkeypatch, form, rows):
    monkeypatch.setattr(text, "_SCANNED_CHARACTERS", 100)
    content = "\n".join(" ".join(WRITERS[form](row)) for row in rows)
    assert records(reader(content, form, SLOTS)) == rows


@settings(max_examples=20)
@given(rows=ROWS)
def test_parquet_gives_the_same(reader, tmp_path, rows):
    types = {
        "label": pl.Boolean,
        "1": pl.List(pl.UInt64),
        "20": pl.List(pl.UInt64),
        "3": pl.List(pl.Float32),
    }
    columns = [row | {"label": bool(row["label"][0]), "1": row["1"] or None} for row in rows]
    pl.DataFrame(columns, types).write_parquet(tmp_path / "p", row_group_size=2)
    (tmp_path / "p.gz").write_bytes(gzip.compress((tmp_path / "p").read_bytes()))
    assert records(Reader(tmp_path / "p")) == records(Reader(tmp_path / "p.gz")) == rows


def test_parquet_text_is_hashed_and_nulls_are_empty(tmp_path):
    columns = {
        "id": ["a", "b"],
        "City": ["Oslo", None],
        "age": [float("nan"), 3.5],
        "n": [-1, None],
    }
    pl.DataFrame(columns).write_parquet(tmp_path / "p")
    (batch,) = Reader(tmp_path / "p", ids="id")
    assert batch.ids.tolist() == [b"a", b"b"]
    oslo = int(sw.hash_ids("city", "Oslo"))
    assert records(batch) == [
        {"City": [oslo], "age": [], "n": [2**64 - 1]},
        {"City": [], "age": [3.5], "n": []},
    ]


def test_libsvm_and_libffm_keep_weights_and_index_zero(reader):
    (batch,) = reader("# made by hand\n+1 qid:3 0:1 10:-2.5e-1 # a remark\n-1\n")
    assert records(batch) == [{"label": [1], "features": [0, 10]}, {"label": [0], "features": []}]
    assert batch["features"].weights.tolist() == [1, -0.25]
    (batch,) = reader("1 7:3:1 0:0:0.5 7:4:2\n0 0:9:1\n")
    assert records(batch)[0] == {"label": [1], "0": [0], "7": [3, 4]}
    assert (batch["7"].offsets.tolist(), batch["7"].weights.tolist()) == ([0, 2, 2], [1, 2])


def test_multislot_is_read_as_paddle_reads_it():
    expected = recorded("dataset/expected.json")
    batch = Batch.join(list(Reader(GOLDEN / "dataset/multislot.txt", slots=expected["slots"])))
    found = [{name: values or [0] for name, values in each.items()} for each in records(batch)]
    assert found == [
        {n: [int(x) if isinstance(x, str) else x for x in v] for n, v in each.items()}
        for each in expected["unmerged"]
    ]
    assert batch.ids.tolist() == [f"ins{each['uid'][0]}".encode() for each in found]


def test_paddle_s_other_prefixes_are_passed_over(reader):
    (batch,) = reader("1 77 1 a:b 2 5 6\n", "multislot", [Slot("content", "text"), "a"], ids=True)
    assert (batch.ids.tolist(), records(batch)) == ([b"77"], [{"a": [5, 6]}])


@pytest.mark.parametrize(
    ("file", "form", "rows", "positives"),
    [
        ("paddle_slot_criteo.txt", "slot:value", 80, 23),
        ("paddle_slot_bst.txt", "slot:value", 99, 49),
        ("paddle_feasign_slot.txt", "feasign:slot", 10, 4),
        ("paddle_multislot_criteo.txt", "multislot", 80, 23),
        ("paddle_multislot_demo.txt", "multislot", 100, 46),
        ("criteo_small.ffm", "libffm", 200, 48),
        ("agaricus_train.libsvm", "libsvm", 6513, 3140),
    ],
)
def test_real_files(file, form, rows, positives):
    log = Reader(path := needs.public_data(file))
    batch = Batch.join(list(log))
    assert (log.format, len(batch), batch.dense(log.label).sum()) == (form, rows, positives)
    if form == "feasign:slot":
        pairs = [
            sorted(token.split(":") for token in line.split())
            for line in path.read_text().splitlines()
        ]
        assert [
            sorted([str(x), n] for n, v in each.items() for x in v) for each in records(batch)
        ] == pairs
    if file == "paddle_multislot_criteo.txt":
        named = Reader(path, slots=["click", *range(1, 27), "dense_feature"])
        assert records(named) == records(Reader(needs.public_data("paddle_slot_criteo.txt")))


@pytest.mark.parametrize("form", CLEAN)
@pytest.mark.parametrize(
    "saved_as",
    [
        lambda s: s.replace("\n", " \r\n"),
        lambda s: s.replace("\n", "\r"),
        lambda s: "\ufeff" + s.rstrip("\n"),
        lambda s: "\ufeff" + s.replace("\n", "\n\ufeff"),
        lambda s: "\n" + s.replace("\n", "\n\n  \n"),
        lambda s: s.replace(" ", "\t"),
        lambda s: s.replace(" ", "   "),
    ],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(reader, form, saved_as):
    assert reader(saved_as(CLEAN[form])).format == form
    assert records(reader(saved_as(CLEAN[form]))) == records(reader(CLEAN[form]))


def test_files_folders_and_globs(tmp_path):
    for number, name in enumerate(
        ["day1/b.gz", "day1/a", "day2/deep/c", "day2/_SUCCESS", "day2/.c.crc", "day2/_temporary/c"]
    ):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        content = f"n:{number} s{number}:1\n".encode()
        path.write_bytes(gzip.compress(content) if name.endswith("gz") else content)
    (tmp_path / "day1/0-empty").touch()
    for paths in (
        tmp_path,
        f"{tmp_path}/day*",
        [tmp_path / "day1", tmp_path / "day1/a", f"{tmp_path}/**/c"],
    ):
        assert [each["n"] + each["s2"] for each in records(Reader(paths))] == [[1], [0], [2, 1]]
    with pytest.raises(sw.InvalidInputError, match=r"day3\*: there is no such file"):
        Reader(f"{tmp_path}/day3*")


@pytest.mark.parametrize(
    ("content", "arguments", "cause"),
    [
        (CLEAN["multislot"] + "\n1 1 3 5 6\n", (), "line 4: it ends before slot '1' does"),
        (CLEAN["multislot"] + "1 1 x 5\n", (), "line 3: slot '1' starts with 'x', not a count"),
        (CLEAN["multislot"], (None, ["a", "b"]), "line 1: it goes on after the last slot, 'b'"),
        (CLEAN["multislot"], (None, list("abcd")), "line 1: it ends before slot 'd'"),
        (
            CLEAN["multislot"],
            (None, [Slot(n) for n in "abc"]),
            "line 1: .* slot 'c' is '0.5', not a 64-bit id",
        ),
        (CLEAN["slot:value"] + "a:18446744073709551616", (), "line 3: .* not a 64-bit id"),
        (CLEAN["slot:value"] + "x:nan", (), "line 3: .* 'nan', not a finite number"),
        (CLEAN["slot:value"] + "x:1,5", (), "line 3: .* '1,5'"),
        (CLEAN["slot:value"] + "a:1 lonely", (), "line 3: 'lonely' is not slot:value"),
        (CLEAN["slot:value"], (None, ["a", "b"]), "it has no column 'b'"),
        ("1:5 2:7\n", (), "slot:value or feasign:slot"),
        (CLEAN["libsvm"] + "1 4:1e99", (), "line 3: '4:1e99' is not index:value"),
        (CLEAN["libffm"] + "1 4:1", (), "line 3: '4:1' is not field:index:value"),
        (CLEAN["libffm"].encode() + b"1 \xe9:1:1", (), "line 3: it is not UTF-8"),
        (" ".join(f"s{n}:1" for n in range(20_000)), (), "limit of 16384 slots"),
        (b"PAR1 and no more", (), ""),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_bad_file_is_named_with_its_line(reader, content, arguments, cause):
    with pytest.raises(sw.InvalidInputError, match=f"log.*{cause}"):
        list(reader(content, *arguments))


DIGITS = st.text("0123456789", max_size=22)
SIGNS = st.sampled_from(["", "+", "-"])
EXPONENTS = st.builds(
    "{}{}{}".format, st.sampled_from("eE"), SIGNS, st.text("0123456789", max_size=3)
)


@pytest.mark.slow
@settings(max_examples=200)
@given(
    st.builds(
        "{}{}{}{}".format,
        SIGNS,
        DIGITS,
        st.just("") | DIGITS.map(".{}".format),
        st.just("") | EXPONENTS,
    )
)
def test_numbers_are_python_s(reader, number):
    for slot, convert in ((Slot("x", "float"), float), (Slot("x"), int)):
        try:
            (found,) = records(reader(f"x:{number}", "slot:value", [slot]))[0]["x"]
        except sw.InvalidInputError:
            with pytest.raises((ValueError, AssertionError)):
                assert (
                    abs(convert(number)) < 3.4e38
                    if convert is float
                    else -(2**63) <= int(number) < 2**64
                )
        else:
            exact = int(number) if number.lstrip("+-").isdecimal() else int(float(number))
            assert found == (np.float32(float(number)) if convert is float else exact % 2**64)


@pytest.mark.parametrize("form", CLEAN)
@settings(max_examples=80)
@given(
    st.lists(
        st.tuples(st.integers(0, 45), st.text(" \n:.-eq#019é\0", max_size=4)),
        min_size=1,
        max_size=5,
    )
)
def test_any_damage_is_read_or_refused(reader, form, edits):
    content = CLEAN[form]
    for at, new in edits:
        content = content[:at] + new + content[at + 1 :]
    try:
        batches = list(reader(content, form))
    except sw.InvalidInputError as error:
        assert "log" in str(error)
    else:
        assert sum(map(len, batches)) <= content.count("\n") + 1
        assert all(
            np.all(np.diff(each.offsets) >= 0) and each.offsets[-1] <= each.words.size
            for each in batches
        )


def test_memory_does_not_grow_with_the_file(reader):
    peaks = []
    for repeats in (30_000, 300_000):
        log = reader(CLEAN["slot:value"] * repeats)
        tracemalloc.start()
        assert sum(map(len, log)) == 2 * repeats
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


@pytest.mark.slow
def test_train_learns_from_multi_valued_and_empty_slots(tmp_path, clusters, connect, rng):
    connect(2)
    tags = [rng.integers(1, 30, rng.integers(4)) for _ in range(3000)]
    rows = [{"label": [int(any(each % 5 == 0))], "1": each.tolist(), "3": [0.5]} for each in tags]
    (tmp_path / "log").write_text("\n".join(" ".join(WRITERS["multislot"](row)) for row in rows))
    report = json.loads(run("train", "--json", "--data", tmp_path, "--url", clusters[2].url).stdout)
    assert report["positives"] == sum(row["label"][0] for row in rows)
    assert report["auc"] > 0.99
