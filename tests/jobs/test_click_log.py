import csv
import gzip
import io
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwell as sw
from shardwell.data import Reader, fields
from shardwell_jobs.training.split import DataSplit, FileStats
from support.slots import records

TABLE = "id,click,site,ad,price\n1,0,a,17,0.5\n2,1,b,,12.25\n3,1,a,18,\n"
CRITEO = "".join(
    "\t".join([str(row % 2), *map(str, range(row, row + 13)), *["68fd1e64"] * 20, *[""] * 6]) + "\n"
    for row in range(3)
)
RATINGS = "196\t242\t3\t881250949\n186\t302\t4\t891717742\n22\t377\t5\t878887116\n"


@pytest.fixture(params=["one block", "many blocks"])
def read(request, tmp_path, monkeypatch):
    if request.param == "many blocks":
        monkeypatch.setattr(fields, "_BLOCK_CHARACTERS", 7)

    def read(*contents, **options):
        paths = [tmp_path / f"log{number}" for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        reader, stats = Reader(paths, "table", **options), FileStats()
        list(stats.collect(reader, range(len(paths)), None))
        split = DataSplit(reader, [stats])
        rows = records([*split.training_rows(), *split.held_out_rows()])
        return [row["label"][0] for row in rows], *(
            [row[name] for row in rows] for name in ("keys", "numbers")
        )

    return read


def test_a_table_s_labels_ids_and_numbers(read):
    labels, keys, numbers = read(TABLE)
    assert labels == [0, 1, 1]
    assert np.uint64(keys).T[:2].tolist() == [
        sw.hash_ids("site", ["a", "b", "a"]).tolist(),
        sw.hash_ids("ad", [17, None, 18]).tolist(),
    ]
    assert np.ravel(numbers) == pytest.approx([math.log(1.5), math.log(13.25), 0])


def test_counts_share_a_key_when_they_share_a_bucket(read):
    counts = ["", -1, 0, 1, 2, 3, 4, 5, 100, 101, 120]
    _, keys, _ = read("label,I1\n" + "".join(f"0,{count}\n" for count in counts), numeric="I1")
    assert [keys.index(key) for key in keys] == [0, 1, 2, 3, 4, 5, 5, 7, 8, 8, 10]


def test_ratings_of_four_or_more_are_positive(read):
    labels, keys, _ = read(RATINGS)
    assert labels == [0, 1, 1]
    assert keys[0] == [sw.hash_ids("user", 196), sw.hash_ids("item", 242)]
    assert read(RATINGS.replace("\t", "::")) == read(RATINGS)
    assert read("userId,movieId,rating,timestamp\n" + RATINGS.replace("\t", ",")) == read(RATINGS)


def test_criteo_with_and_without_a_header(read):
    header = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
    assert read(CRITEO) == read(",".join(header) + "\n" + CRITEO.replace("\t", ","))
    assert np.shape(read(CRITEO)[1]) == (3, 39)


def each_field(content, change):
    separator = "\t" if "\t" in content else ","
    rows = [line.split(separator) for line in content.splitlines()]
    return "".join(separator.join(map(change, row)) + "\n" for row in rows)


@pytest.mark.parametrize("clean", [TABLE, CRITEO, RATINGS], ids=["table", "criteo", "ratings"])
@pytest.mark.parametrize(
    "saved_as",
    [
        lambda s: s.replace("\n", "\r\n"),
        lambda s: s.replace("\n", "\r"),
        lambda s: "\ufeff" + s.rstrip("\n"),
        lambda s: "\n" + s.replace("\n", "\n\n  \n"),
        lambda s: "Clicks of March\n\n" + s,
        lambda s: s.replace("\t", ";").replace(",", ";").replace(".", ","),
        lambda s: s.replace("\t", "|").replace(",", "|").replace("\n", "|||\n"),
        lambda s: s.replace("click", " Click ").replace("site", "SITE"),
        lambda s: "".join(line.rstrip("\t,") + "\n" for line in s.splitlines()),
        lambda s: each_field(s, lambda field: f"{field}.0" if field.isdigit() else field),
        lambda s: each_field(s, lambda field: f"{int(field):.18e}" if field.isdigit() else field),
        lambda s: each_field(s, lambda field: f'"{field}"'),
        lambda s: each_field(s, lambda field: f' "{field}"'),
        lambda s: each_field(s, lambda field: f" {field} "),
    ],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(read, clean, saved_as):
    assert read(saved_as(clean)) == read(clean)


def test_any_text_in_a_field_is_read_as_the_csv_module_wrote_it(read):
    @settings(max_examples=30)
    @given(st.lists(st.text('ab," \n;é'), min_size=2, max_size=6))
    def check(values):
        content = io.StringIO()
        rows = [("label", "x"), *((1, value) for value in values)]
        csv.writer(content, lineterminator="\n").writerows(rows)
        expected = sw.hash_ids("x", [value.strip() for value in values])
        assert read(content.getvalue())[1] == expected[:, None].tolist()

    check()


def test_several_files_may_order_their_columns_differently(read):
    labels, keys, _ = read("label,a,b\n1,x,y\n", "B,click,A\ny,0,x\n")
    assert labels == [1, 0] and keys[0] == keys[1]
    with pytest.raises(sw.InvalidInputError, match="differ in column 'b'"):
        read("label,a,b\n1,x,y\n", "label,a\n1,x\n")


def test_options_name_the_columns(read):
    content = "Bought,age,noise\nyes,33,a\nno,34,b\n"
    labels, keys, _ = read(content, label="bought", numeric=["AGE"], ignore=["noise"])
    assert labels == [1, 0] and keys[0] == keys[1]
    keys = read("label,os\n1,9.1\n0,10.3\n", categorical=["os"])[1]
    assert keys == sw.hash_ids("os", [["9.1"], ["10.3"]]).tolist()


def test_a_list_of_amounts_is_never_cut_short(read):
    def table(width):
        return "label,x\n0,0.5\n1," + "^".join(["0.5"] * width) + "\n"

    assert len(read(table(1024), lists={"x": "^"}, numeric=["x"])[2][1]) == 1024
    with pytest.raises(sw.InvalidInputError, match="line 3") as refusal:
        read(table(1025), lists={"x": "^"}, numeric=["x"])
    assert refusal.value.code == "bad_data"


def test_gzip_is_read_and_a_cut_one_is_named(tmp_path):
    path = tmp_path / "log.csv.gz"
    path.write_bytes(gzip.compress(TABLE.encode()))
    assert [block["click"].values.tolist() for block in Reader(path)] == [[0, 1, 1]]
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(sw.InvalidInputError, match=r"log\.csv\.gz: Truncated compressed"):
        Reader(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TABLE + "\n4,2,a,1,1\n", "line 6: click is '2', not 0 or 1"),
        (TABLE + "4,,a,1,1\n", "line 5: click is ''"),
        (TABLE + "4,1,a,1,1,,9\n", "line 5: it has 7 fields, not 5"),
        (TABLE + '4,1,"a\nb",1,1\n5,x,a,1,1\n', "line 7: click is 'x'"),
        (TABLE + '4,1,"a,1,1\n5,1,a,1,1\n', "line 5: its quoting is broken"),
        (TABLE.encode() + b"4,1,caf\xe9,1,1\n", "line 5: it is not UTF-8"),
        (TABLE.encode("utf-16"), "line 1: it is not UTF-8"),
        (CRITEO + "1\tmany\n", "line 4: i1 is 'many'"),
        (CRITEO + "1\tinf\n", "line 4: i1 is 'inf'"),
        (CRITEO + "1\t1,382\n", "line 4: i1 is '1,382'"),
        ("label;x\n1;1.382\n", "line 2: x is '1.382', not clear"),
        (RATINGS + "1\t2\t9\t3\n", "line 4: rating is '9'"),
        ("label,click,a\n1,1,a\n", "choose with --label"),
        ("label,a,A\n1,1,a\n", "two columns are named 'a'"),
        ("y,a\n1,a\n", "--label"),
        ("user,event,bought\n1,view,0\n2,click,1\n", "--label"),
        ('label\tx\n1\t"big tv\n0\tradio\n1\ttv 55"\n', "line 2: a quote that opens here"),
        ("\n\n", "empty"),
        ("label,a\n1," + "x" * 6_000_000, "line 2: it is longer"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_bad_file_is_named_with_its_line(read, content, cause):
    with pytest.raises(sw.InvalidInputError, match=f"log0.*{cause}"):
        read(content)


def test_auc_is_the_share_of_pairs_in_order(rng):
    labels = rng.integers(2, size=500).astype("f4")
    logits = (rng.normal(size=500) + labels).round(1).astype("f4")  # with ties
    scores = sw.Scores()
    assert scores.auc is None
    scores.add(logits[:100], labels[:100])
    scores.add(logits[100:], labels[100:])
    gaps = logits[labels == 1][:, None] - logits[labels == 0]
    assert scores.auc == pytest.approx(np.mean(gaps > 0) + np.mean(gaps == 0) / 2)
    chances = 1 / (1 + np.exp(-logits))
    assert scores.log_loss == pytest.approx(-np.log(np.where(labels, chances, 1 - chances)).mean())
