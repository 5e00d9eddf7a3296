"""Data sets as Spark, Hive, pandas and other programs write them."""

import bz2
import csv
import gzip
import io
import lzma
import struct
import tarfile
import zipfile
import zlib

import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.feather
import pyarrow.orc
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwell as sw
from shardwell.data import Network, Reader, fields
from support.slots import records

UUID = "019d3c25-7e58-7cfd-a1ea-d83222a57b7a"
CSV = "label,user\n1,7\n0,8\n"
TABLE = pa.table({"label": [1, 0], "user": [7, 8]})


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, pa.Table):
        pq.write_table(content, path)
    else:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def column(reader, name):
    return [row[name] for row in records(reader)]


def keys(name, ids):
    return sw.hash_ids(name, ids)[:, None].tolist()


@pytest.mark.parametrize(
    ("log", "name"),
    [
        ("_delta_log/00000000000000000000.json", "Delta Lake"),
        ("metadata/00001-5f2c.metadata.json", "Iceberg"),
        ("metadata/v1.gz.metadata.json", "Iceberg"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("snapshot/snapshot-1", "Paimon"),
    ],
)
def test_a_table_format_is_never_read_as_loose_files(tmp_path, connect, log, name):
    table, ps = tmp_path / "lake/clicks", connect("local")
    write(table / log, "{}")
    with pytest.raises(sw.InvalidInputError, match=name):
        Reader(table)
    part = write(table / "data/day=3/part-0.parquet", TABLE)
    (link := tmp_path / "link").symlink_to(part.parent)
    for path in (table, table.parent, part.parent, part, link, f"{table}/**/*.parquet"):
        for read in (Reader, lambda path: ps.import_table("t", path)):
            with pytest.raises(sw.InvalidInputError, match=f"clicks: it is a table in the {name}"):
                read(path)
    assert column(Reader(write(tmp_path / "lake/other.parquet", TABLE)), "user") == [[7], [8]]


@pytest.mark.parametrize("partition", ["", "day=3/"])
def test_a_transactional_hive_table_is_refused(tmp_path, partition):
    for folder in ("base_0000002", "delta_0000001_0000001_0000"):
        write(tmp_path / f"clicks/{partition}{folder}/000000_0", CSV)
    with pytest.raises(sw.InvalidInputError, match="Hive ACID"):
        Reader(tmp_path / "clicks")


@pytest.mark.parametrize(("name", "content"), [("part-0.csv", CSV), ("part-0.parquet", TABLE)])
def test_side_files_are_skipped(tmp_path, caplog, name, content):
    expected = records(Reader(write(tmp_path / name, content)))
    for side in ("_SUCCESS", "_metadata", f".{name}.crc", "_committed_12", "day_$folder$"):
        write(tmp_path / side, "x")
    assert records(Reader(tmp_path)) == expected and not caplog.text
    for side in ("schema.pbtxt", "_file_list.txt", "README.md", "dataset_info.json", "manifest"):
        write(tmp_path / side, "x")
    for paths in (tmp_path, f"{tmp_path}/*", list(tmp_path.iterdir())):
        assert records(Reader(paths)) == expected
    assert "schema.pbtxt" in caplog.text


def test_a_file_that_may_hold_rows_is_not_skipped(tmp_path):
    write(tmp_path / "a.parquet", TABLE)
    other = write(tmp_path / "b.csv", CSV)
    with pytest.raises(sw.InvalidInputError, match=r"b\.csv: it is not Parquet.*\*\.parquet"):
        Reader(tmp_path)
    other.unlink()
    (tmp_path / "c.parquet").symlink_to(tmp_path / "absent")
    with pytest.raises(sw.InvalidInputError, match=r"c\.parquet: No such file"):
        Reader(tmp_path)


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [
        (".GZ", lambda content: gzip.compress(content[:9]) + gzip.compress(content[9:])),
        (".bz2", bz2.compress),
        (".deflate", zlib.compress),
        (".zst", lambda content: pa.compress(content, "zstd", asbytes=True)),
        (".lz4", lambda content: pa.compress(content, "lz4", asbytes=True)),
        (".br", lambda content: pa.compress(content, "brotli", asbytes=True)),
    ],
)
def test_compressed_text_is_read_unless_it_is_cut_off(tmp_path, connect, suffix, compress):
    for text in (CSV + "1,9\n" * 300, "1 3:0.5\n0 4:1\n" * 300):
        path = write(tmp_path / f"log{suffix}", packed := compress(text.encode()))
        assert records(Reader(path)) == records(Reader(write(tmp_path / "log", text)))
        with pytest.raises(sw.InvalidInputError, match=f"log{suffix}: "):
            list(Reader(write(path, packed[:-3])))
    (ps := connect("local")).import_table("t", write(path, compress(b"7 0.5 1.5\n8 2.5 3.5\n")))
    assert ps.table("t").pull([8]).tolist() == [[2.5, 3.5]]


@pytest.mark.parametrize("levels", [["site"], ["label"], ["day", "site", "label"]])
def test_csv_partitions_give_what_one_file_does(tmp_path, levels):
    rows = {"label": [1, 0, 1], "n": [0.5, 1.5, 2.5], "user": [7, 8, 9]}
    table = pa.table(rows | {"day": [3, 3, 10], "site": ["a/b c", "é", None]})
    ds.write_dataset(
        table, tmp_path / "parts", format="csv", partitioning=levels, partitioning_flavor="hive"
    )
    table.to_pandas().to_csv(tmp_path / "all.csv", index=False)
    for path in (tmp_path / "parts", f"{tmp_path}/parts/{levels[0]}=*/**/*.csv"):
        found = sorted(records(Reader(path)), key=lambda row: row["n"])
        assert found == records(Reader(tmp_path / "all.csv"))


@pytest.mark.parametrize(
    "text", ["1 3:0.5\n", "1 0:3:0.5\n", "click:1 ad:5\n", "1 1 2 5 6\n", "1,a,2.5\n"]
)
def test_any_text_format_has_partition_columns(tmp_path, text):
    paths = [write(tmp_path / f"day={d}/site={s}/part", text * 2) for d, s in ("3a", "4b")]
    reader, plain = Reader(tmp_path), Reader(paths)
    days = keys("day", [3, 3, 4, 4]) if reader.format == "table" else [[3], [3], [4], [4]]
    assert records(reader) == [
        row | {"day": day, "site": site}
        for row, day, site in zip(records(plain), days, keys("site", list("aabb")), strict=True)
    ]
    if reader.format == "libsvm":
        assert next(iter(reader))["features"].weights.tolist() == [0.5, 0.5]
    assert records(Reader(tmp_path, ignore=["day", "site"])) == records(plain)


def test_a_slot_goes_before_a_partition_of_its_name(tmp_path):
    write(tmp_path / "day=monday/part", "click:1 day:5\n")
    assert column(Reader(tmp_path), "day") == [[5]]


def test_a_label_in_the_folders_needs_a_header(tmp_path):
    write(tmp_path / "label=1/part-0.csv", "0,7,a\n1,8,b\n")
    with pytest.raises(sw.InvalidInputError, match="Give it a header"):
        Reader(tmp_path)


@pytest.mark.parametrize("users", [range(3), range(5, 8), range(30, 0, -10), [1, 2, 9]])
def test_a_pandas_index_is_a_column_however_it_is_stored(tmp_path, users):
    frame = pd.DataFrame({"label": [1, 0, 1]}, pd.Index(users, name="user"))
    frame.to_parquet(tmp_path / "log", row_group_size=2)
    assert column(Reader(tmp_path / "log"), "user") == [[user] for user in users]
    frame.rename_axis(None).to_parquet(tmp_path / "log")
    assert [slot.name for slot in Reader(tmp_path / "log").slots] == ["label"]


@pytest.mark.parametrize(
    ("name", "values", "labels"),
    [
        ("click", [1, -1, 1], [1, 0, 1]),
        ("click", [1.0, -1.0, 0.0], [1, 0, 0]),
        ("click", [True, False, True], [1, 0, 1]),
        ("click", ["yes", "No", "+1"], [1, 0, 1]),
        ("rating", [4.5, 2.0, 4.0], [1, 0, 1]),
        ("rating", [5, 3, 1], [1, 0, 0]),
        ("rating", ["5", "3.5", "4"], [1, 0, 1]),
        ("rating", [1, 0, -1], [1, 0, 0]),
    ],
)
@pytest.mark.parametrize("is_named", [False, True])
def test_labels_mean_the_same_in_csv_and_parquet(tmp_path, name, values, labels, is_named):
    frame = pd.DataFrame({"userId": [1, 1, 2], "movieId": [31, 50, 31], name: values})
    frame.to_csv(tmp_path / "log.csv", index=False)
    frame.to_parquet(tmp_path / "log.parquet")
    frame.to_parquet(tmp_path / "parts", partition_cols=[name], index=False)
    for path in ("log.csv", "log.parquet", "parts"):
        reader = Reader(tmp_path / path, label=name if is_named else None)
        found, expected = column(reader, reader.label), [[label] for label in labels]
        assert found == expected or (path == "parts" and sorted(found) == sorted(expected))


def test_ratings_leave_out_their_time_and_can_stay_numbers(tmp_path):
    frame = pd.DataFrame({"user": [1, 2], "item": [3, 4], "rating": [4.5, 2], "timestamp": [9, 9]})
    frame.to_csv(tmp_path / "log.csv", index=False)
    frame.to_parquet(tmp_path / "log.parquet")
    for path in tmp_path.iterdir():
        assert list(Reader(path).left_out) == ["timestamp"]
        assert column(Reader(path, label="rating", numeric="rating"), "rating") == [[4.5], [2]]


@pytest.mark.parametrize("line", ["{} 3:1", "{} 0:3:1", "click:{} ad:3", "{}:click 3:ad"])
def test_minus_one_is_the_label_0_in_slot_text(tmp_path, line):
    def labels(*values, **options):
        text = "".join(line.format(value) + "\n" for value in values)
        (batch,) = reader = Reader(write(tmp_path / "log", text), **options)
        return Network([reader.slots[1].name], reader.label).feed(batch).labels.tolist()

    assert labels("+1", -1, 1) == [1, 0, 1]
    assert labels(3, -1, 1) == [3, -1, 1]
    assert labels(1, -1, numeric="click" if "click" in line else "label") == [1, -1]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_name_decides_a_type_only_in_criteo_s_layout(tmp_path, suffix):
    def types(*names):
        frame = pd.DataFrame(dict.fromkeys(["label", *names], (0, 1)))
        getattr(frame, f"to_{suffix}")(path := tmp_path / "log", index=False)
        return [slot.type for slot in Reader(path).slots[1:]]

    assert types("i1", "I2", "item1") == ["uint64"] * 3
    criteo = [*(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
    assert types(*criteo, "i14") == ["float"] * 13 + ["uint64"] * 27


def spark_field(text):
    """Quote as Spark does by default: only where needed, and with backslashes inside."""
    if text and not set(text) & set('",\n'):
        return text
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


@settings(max_examples=100)
@given(st.lists(st.text('a\\",\n', max_size=5), max_size=4), st.sampled_from([7, 1000]))
def test_spark_s_backslashes_and_doubled_quotes_give_the_same(tmp_path, monkeypatch, titles, size):
    monkeypatch.setattr(fields, "_BLOCK_CHARACTERS", size)
    titles = [*titles, '12", black', 'a "b" c']
    spark = "label,title,n\n" + "".join(f"1,{spark_field(title)},7\n" for title in titles)
    standard = io.StringIO()
    csv.writer(standard).writerows([("label", "title", "n"), *((1, title, 7) for title in titles)])
    for text in (spark, standard.getvalue()):
        found = column(Reader(write(tmp_path / "log", text)), "title")
        assert found == keys("title", [title.strip() for title in titles])


def test_spark_s_quoting_without_a_header(tmp_path):
    reader = Reader(write(tmp_path / "log", '1,"12\\", black",7\n0,C:\\new,8\n'))
    assert len(reader.slots) == 3 and column(reader, "1") == keys("1", ['12", black', "C:\\new"])


@pytest.mark.parametrize("separator", ",\t|")
@pytest.mark.parametrize("header", [[], [("label", "title", "tag")]])
@pytest.mark.parametrize(("rows_before", "tag"), [(1, "x"), (1, ""), (300, "x"), (300, "")])
def test_an_escaped_separator_shifts_no_column(tmp_path, separator, header, rows_before, tag):
    """MySQL and Hive write separators so, and so does pandas when it may not quote."""
    rows = [*header, *[(0, "a", "y")] * rows_before, (1, f"b{separator}c", tag)]
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=csv.QUOTE_NONE, escapechar="\\").writerows(rows)
    with pytest.raises(sw.InvalidInputError, match=f"line {len(rows)}: a backslash"):
        list(Reader(write(tmp_path / "log", text.getvalue())))


@pytest.mark.parametrize("header", ["", "label,1,2\n"])
@pytest.mark.parametrize("other", ["D:\\", "e"])
def test_a_field_may_end_in_a_backslash(tmp_path, header, other):
    reader = Reader(write(tmp_path / "log", f"{header}1,C:\\,7\n0,{other},8\n"))
    assert column(reader, "1") == keys("1", ["C:\\", other])
    assert column(reader, "2") == keys("2", [7, 8])


@pytest.mark.parametrize(
    ("name", "other", "title"),
    [
        ("part-00000-af9114ff-e91d.c000.csv", "x", "a,b\\"),
        ("part-00000-af9114ff-e91d-c000.csv", '"a ""b"""', "a,b\\\\"),
        ("clicks.csv", "x", "a,b\\\\"),
    ],
)
def test_a_doubled_backslash_is_one_in_spark_s_parts(tmp_path, name, other, title):
    """A part may have no escaped quote, and must still give the keys that the others do."""
    reader = Reader(write(tmp_path / name, f'label,title\n1,"a,b\\\\"\n0,{other}\n'))
    assert column(reader, "title")[:1] == keys("title", [title])


def test_the_last_block_may_change_a_type(tmp_path, monkeypatch):
    monkeypatch.setattr(fields, "_BLOCK_CHARACTERS", 50)

    def read(usual, last):
        text = "label,x\n" + f"1,{usual}\n" * 400 + f"0,{last}\n"
        return column(Reader(write(tmp_path / "log", text)), "x")[-1]

    assert read("7", "25e-1") == [2.5]
    for usual, last in [("ab", "25e-1"), ("ab", "2.5"), ("2.5", "ab"), ("2.5", "1.2.3")]:
        with pytest.raises(sw.InvalidInputError, match=f"line 402: x is '{last}'"):
            read(usual, last)


@pytest.mark.parametrize(
    "line",
    [
        "{} |n age:20 price:1.5 |c site1 ad2",
        "{} | price:.23 sqft:.25",
        "{} | 3:1 10:0.5",
        "{} |user u7",
        "{} 'row1|f a",
        "{} 2.5 | a",
        "{}|f height:1.5",
        "{} | red car",
        "|f a b",
        "{} | a",
        "{}| a",
        "{}|u 7|i 9",
        "{}|user u7|item i9",
        "{}|u 7| x",
    ],
)
def test_vowpal_wabbit_is_refused_by_name(tmp_path, line):
    text = "".join(line.format(label) + "\n" for label in (1, -1, 1))
    with pytest.raises(sw.InvalidInputError, match="Vowpal Wabbit"):
        Reader(write(tmp_path / "log", text))


@pytest.mark.parametrize("line", ["1 | a", "1|u 7|i 9"])
def test_a_line_that_may_be_either_is_a_table_only_on_request(tmp_path, line):
    with pytest.raises(sw.InvalidInputError, match=r"Vowpal Wabbit.*--format table"):
        Reader(path := write(tmp_path / "log", f"{line}\n"))
    expected = keys("1", [line.split("|")[1].strip()])
    assert column(Reader(path, "table"), "1") == expected
    header = "|".join(["label", "1", "2"][: line.count("|") + 1])
    assert column(Reader(write(path, f"{header}\n{line}\n")), "1") == expected


@pytest.mark.parametrize(
    "text",
    [
        "1|New York|San Jose",
        "1|New York|San Jose\n0|San Jose|New York\n1|New York|Las Vegas",
        "1 | New York | 12:30",
        "1| a| b",
        "1|a\n0|b",
        "1|2024-01-10 12:30\n0|2024-01-10 12:31",
        "1|iPhone 15|7\n0|iPhone 16|9",
    ],
)
def test_a_table_with_bars_is_not_taken_for_vowpal_wabbit(tmp_path, text):
    reader = Reader(write(tmp_path / "log", f"{text}\n"))
    cells = [line.split("|")[1].strip() for line in text.splitlines()]
    assert column(reader, "1") == keys("1", cells)


def written_by(save):
    save(buffer := io.BytesIO())
    return buffer.getvalue()


def zipped(buffer):
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("log.csv", CSV)


def tarred(buffer):
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("log.csv"))


TFRECORD = (
    struct.pack("<Q", 18) + b"\x25\x67\x33\x07\n\x10\n\x0e\n\x05label\x12\x05\x1a\x03\n\x01\x01"
)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("part-r-00000", TFRECORD, "TFRecord"),
        ("train.gz", gzip.compress(TFRECORD), "TFRecord"),
        ("part-0", written_by(lambda file: pyarrow.orc.write_table(TABLE, file)), "ORC"),
        ("log", written_by(lambda file: pyarrow.feather.write_feather(TABLE, file)), "Feather"),
        ("log", b"Obj\x01\x04\x14avro.codec", "Avro"),
        ("log.xlsx", written_by(zipped), "zip archive"),
        ("log.tar.gz", gzip.compress(written_by(tarred)), "tar archive"),
        ("log.xz", lzma.compress(CSV.encode()), "xz"),
        ("log.csv", gzip.compress(CSV.encode()), "not named .gz"),
        ("log.json", '{"label":1,"user":7}\n', "JSON"),
        ("log", '[\n  {"label": 1}\n]\n', "JSON"),
        ("log.csv", "version https://git-lfs.github.com/spec/v1\nsize 12\n", "Git LFS"),
        ("log", written_by(TABLE.to_pandas().to_pickle), "binary"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_programs_files_are_refused_by_name(tmp_path, connect, name, content, cause):
    write(tmp_path / name, content)
    for form in (None, "table", "libsvm"):
        with pytest.raises(sw.InvalidInputError, match=f"{name}: it is .*{cause}"):
            list(Reader(tmp_path, form))
    if cause != "binary":  # Paddle's parameters are a pickle too
        with pytest.raises(sw.InvalidInputError, match=f"{name}: it is .*{cause}"):
            connect("local").import_table("t", tmp_path / name)


OLD, NEW = "part-00000-tid-11-5f2c-c000.csv", "part-00000-tid-12-77aa-c000.csv"


@pytest.mark.parametrize(
    "logs",
    [
        {"_spark_metadata/0": f'v1\n{{"path":"file:///out/day=3/{NEW}","action":"add"}}'},
        {"day=3/_started_11": "", "day=3/_started_12": "", "day=3/_committed_12": "{}"},
        {
            "day=3/_committed_11": f'{{"added":["{OLD}"],"removed":[]}}',
            "day=3/_committed_12": f'{{"added":["{NEW}"],"removed":["{OLD}"]}}',
        },
    ],
)
def test_a_part_that_spark_has_not_committed_is_refused(tmp_path, logs):
    for name, content in {f"day=3/{OLD}": CSV, f"day=3/{NEW}": CSV, **logs}.items():
        write(tmp_path / name, content)
    for path in (tmp_path, tmp_path / "day=3", f"{tmp_path}/*/*.csv"):
        with pytest.raises(sw.InvalidInputError, match=f"{OLD}: by Spark's commit log"):
            Reader(path)
    (tmp_path / "day=3" / OLD).unlink()
    assert column(Reader(tmp_path), "label") == [[1], [0]]


def test_a_partition_s_name_may_start_with_an_underscore(tmp_path):
    for name in ("day=1/_hour=5/0.parquet", "day=2/_hour=6/0.parquet", "_old/0.parquet"):
        write(tmp_path / name, TABLE)
    for path in (tmp_path, f"{tmp_path}/**/*.parquet"):
        assert column(Reader(path), "_hour") == [[5], [5], [6], [6]]


def test_unfinished_output_is_skipped_even_if_a_shell_lists_it(tmp_path):
    for name in ("part-0.csv", "_temporary/0/part-0.csv"):
        write(tmp_path / name, CSV)
    assert len(records(Reader(sorted(tmp_path.iterdir())))) == 2
    write(tmp_path / "part-1.csv._COPYING_", CSV)
    assert len(records(Reader(tmp_path))) == 2


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize(("last", "labels"), [(0, [1, 0]), (1, [1, 1]), (5, [0, 1])])
def test_the_last_row_may_tell_likes_from_stars(tmp_path, suffix, last, labels):
    frame = pd.DataFrame({"userId": range(301), "movieId": 5, "rating": [1] * 300 + [last]})
    getattr(frame, f"to_{suffix}")(path := tmp_path / f"r.{suffix}", index=False)
    assert column(Reader(path), "rating")[-2:] == [[label] for label in labels]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("name", ["Unnamed: 0", "__index_level_0__", "__null_dask_index__"])
def test_an_unnamed_index_is_left_out_in_both_formats(tmp_path, suffix, name):
    frame = TABLE.to_pandas().assign(**{name: [0, 1]})
    getattr(frame, f"to_{suffix}")(path := tmp_path / f"t.{suffix}", index=False)
    assert [slot.name for slot in Reader(path).slots] == ["label", "user"]


def test_hive_s_default_separator_is_read(tmp_path):
    reader = Reader(write(tmp_path / "000000_0", "1\x017\x01a,b\n0\x018\x01c\n"))
    assert column(reader, "2") == keys("2", ["a,b", "c"])


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"0.csv": CSV, "1.csv": "0,3\n1,4\n"}, "only one has a header"),
        ({"0.csv.snappy": b"\0\0\0\x0c\0\0\0\x0e\x0c\x2clabel,u\n1,2\n"}, "Snappy"),
        ({"0.csv.lz4": b"\0\0\0\x0c\0\0\0\x0d\xc0label,u\n1,2\n"}, "Hadoop's blocks"),
        ({"0.txt": "click user\n1 7\n"}, "no tabs or commas separate its fields"),
        ({"0.svm": "0,1 1:1.5\n1,2 0:2 2:3\n"}, "line 1: .*'label' is '0,1'"),
        ({"0.csv": 'label,n\n1,"1,337.3"\n0,"2,100.5"\n1,2.5\n'}, "line 2: .* amounts plainly"),
        ({"0.parquet": TABLE, "1.parquet": ""}, "1.parquet: it is empty"),
        ({"0.csv": CSV, "part-1.json": '{"label":1,"user":7}'}, "part-1.json: it is JSON"),
        ({f"t/ducklake-{UUID}.parquet": TABLE}, "t: .* DuckLake"),
        ({f"t/00000-0-{UUID}.parquet": TABLE}, "t: .* Iceberg"),
        ({f"t/00003-17-{UUID}-0-00001.parquet": TABLE}, "t: .* Iceberg"),
        ({f"t/{UUID}-0_0-25-31_20240131120000123.parquet": TABLE}, "t: .* Hudi"),
        ({"v.bin": b"1 2\ncat " + struct.pack("<2f", 0.5, 0.1)}, "word2vec's binary format"),
    ],
)
def test_the_cause_of_a_refusal_is_named(tmp_path, files, cause):
    with pytest.raises(sw.InvalidInputError, match=cause):
        list(Reader([write(tmp_path / name, content) for name, content in files.items()]))


@pytest.mark.parametrize("odd", ["", "8", "80", "-8.0", ".0", "8/8.0", "8.8.0", "x.0"])
def test_whole_doubles_are_integer_ids_beside_any_other_cell(tmp_path, odd):
    reader = Reader(write(tmp_path / "t.csv", f"label,user\n1,7.0\n0,{odd}\n1,90.0\n"))
    assert column(reader, "user") == keys("user", ["7", odd.replace("-8.0", "-8"), "90"])


def test_a_url_is_not_called_a_missing_file():
    with pytest.raises(sw.InvalidInputError, match="only local files"):
        Reader("s3://bucket/clicks")


@pytest.mark.parametrize("suffix", ["~", ".bak", ".tmp", ".gz"])
def test_a_copy_beside_its_original_is_not_read_twice(tmp_path, suffix):
    original = write(tmp_path / "log.csv", CSV)
    write(tmp_path / "log.csv.1", CSV)  # as logs are rotated
    write(tmp_path / f"log.csv{suffix}", gzip.compress(CSV.encode()) if suffix == ".gz" else CSV)
    with pytest.raises(sw.InvalidInputError, match=f"csv{suffix}: it looks like a copy of"):
        Reader(tmp_path)
    original.unlink()
    assert len(records(Reader(tmp_path))) == 4


@pytest.mark.parametrize(
    "name",
    ["_temporary/0/a.csv", ".ipynb_checkpoints/a.csv", ".spark-staging-7/a.csv", "a.csv._COPYING_"],
)
def test_a_recursive_listing_gives_the_folder_s_files(tmp_path, name):
    part, _ = write(tmp_path / "a.csv", CSV), write(tmp_path / name, CSV)
    assert Reader(sorted(tmp_path.rglob("*.csv*"))).files == [part]


def test_a_job_that_wrote_nothing_but_unfinished_output_is_refused(tmp_path):
    write(tmp_path / "_temporary/0/part-0.csv", CSV)
    with pytest.raises(sw.InvalidInputError, match="unfinished output"):
        Reader(list(tmp_path.iterdir()))


def test_a_link_to_a_partition_does_not_hide_its_value(tmp_path):
    for day in (1, 2):
        write(tmp_path / f"day={day}/part", TABLE)
    (tmp_path / "current").symlink_to("day=2")
    assert column(Reader(tmp_path), "day") == [[1], [1], [2], [2]]


@pytest.mark.parametrize("content", [CSV, TABLE, "label:1 user:7\nlabel:0 user:8\n"])
def test_partitions_in_the_given_paths_are_reported_and_can_be_kept(tmp_path, content):
    days = [write(tmp_path / f"year=1/day={day}/part", content).parent for day in (3, 4, 5)]
    expected = [3, 3, 4, 4, 5, 5]
    expected = keys("day", expected) if content is CSV else [[day] for day in expected]
    assert list(Reader(days).left_out) == ["day"] and not Reader(days[0]).left_out
    assert column(Reader(days, categorical=["day"]), "day") == expected
    assert "as asked" in Reader(days, ignore=["day"]).left_out["day"]
    # As with --data and --test, one path shows the column, and the other is one of its folders.
    assert column(Reader([f"{tmp_path}/year=1/day=[34]", days[2]]), "day") == expected


@pytest.mark.parametrize("form", ["csv", "parquet"])
@pytest.mark.parametrize(("ratings", "labels"), [([0, 1, 1], [0, 1, 1]), ([0, 1, 5], [0, 0, 1])])
def test_all_parts_tell_likes_from_stars(tmp_path, form, ratings, labels):
    table = pa.table({"userId": [1, 2, 3], "movieId": [4, 5, 6], "rating": ratings})
    options = {"format": form, "partitioning_flavor": "hive"}
    ds.write_dataset(table, tmp_path / "folders", partitioning=["rating"], **options)
    ds.write_dataset(table, tmp_path / "rows", max_rows_per_file=1, max_rows_per_group=1, **options)
    ds.write_dataset(table, tmp_path / "one", **options)
    expected = records(Reader(tmp_path / "one"))
    assert [row["rating"] for row in expected] == [[label] for label in labels]
    assert records(Reader(tmp_path / "folders")) == records(Reader(tmp_path / "rows")) == expected


@pytest.mark.parametrize("kind", [pa.string(), pa.decimal128(38)])
def test_a_label_s_other_numbers_are_never_hashed(tmp_path, kind):
    table = pa.table({"label": pa.array([0, 1, 2]).cast(kind), "user": [7, 8, 9]})
    assert column(Reader(write(tmp_path / "log", table)), "label") == [[0], [1], [2]]


def test_a_rating_s_name_may_have_spaces_around_it(tmp_path):
    table = pa.table({"user": [1, 2], " item": [3, 4], " rating": [1, 5]})
    assert column(Reader(write(tmp_path / "log", table)), " rating") == [[0], [1]]


@pytest.mark.parametrize("cell", ["2001:db8::1", "Action|Comedy"])
@pytest.mark.parametrize("header", ["", "label\t1\t2\n"])
def test_a_cell_between_tabs_may_hold_another_separator(tmp_path, cell, header):
    reader = Reader(write(tmp_path / "log", f"{header}1\t{cell}\t7\n0\t{cell}\t8\n"))
    assert column(reader, "1") == keys("1", [cell] * 2) and len(reader.slots) == 3
