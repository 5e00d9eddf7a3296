"""With default options, a merge neither invents an example nor loses one."""

import polars as pl
import pytest

import shardwell as sw
from shardwell.data import Dataset, Reader
from support.groups import in_group

# The log has a click for a, and none for b. The patch has lines for a and for an unknown id, z.
FILES = {
    "multislot": ("1 a 1 1 1 7 1 0\n1 b 1 0 1 8 1 0\n", "1 a 1 0 1 0 1 21\n1 z 1 0 1 0 1 22\n"),
    "slot:value": ("id:a click:1 user:7\nid:b click:0 user:8\n", "id:a city:21\nid:z city:22\n"),
    "feasign:slot": ("a:id 1:click 7:user\nb:id 0:click 8:user\n", "a:id 21:city\nz:id 22:city\n"),
    "table": ("id,click,user\na,1,7\nb,0,8\n", "id,click,city\na,0,21\nz,0,22\n"),
    "parquet": ("id,click,user\na,1,7\nb,0,8\n", "id,city\na,21\nz,22\n"),
}


def write_files(folder, form):
    paths = [folder / "log", folder / "patch"]
    for path, text in zip(paths, FILES[form], strict=True):
        if form == "parquet":
            pl.read_csv(text.encode()).write_parquet(path)
        else:
            path.write_text(text)
    return paths


def reader(paths, form):
    if form == "multislot":
        return Reader(paths, form, ["click", "user", "city"], ids=True)
    return Reader(paths, form, ids="id")


def labels(data):
    batch = data.instances
    return dict(zip(map(bytes.decode, batch.ids), batch.dense("click", 1)[:, 0], strict=True))


@pytest.mark.parametrize("form", FILES)
def test_a_patch_line_with_no_partner_is_dropped(tmp_path, form):
    data = Dataset(*(reader(path, form) for path in write_files(tmp_path, form)))
    report = data.merge()
    assert labels(data) == {"a": 1, "b": 0}
    assert (report.merged, report.unmatched, report.dropped) == (1, 2, 1)


def test_a_group_has_the_same_default(tmp_path, clusters):
    readers = [reader(path, "multislot") for path in write_files(tmp_path, "multislot")]

    def merge(ps, member):
        data = Dataset(*readers, rank=member.rank, size=2)
        member.merge_lines(data)
        return labels(data) if len(data.instances) else {}

    first, second = in_group(clusters[1].url, 2, merge)
    assert first | second == {"a": 1, "b": 0}


@pytest.mark.parametrize("form", ["multislot", "slot:value", "feasign:slot", "parquet"])
@pytest.mark.parametrize("order", ["one source", "patch first"])
def test_a_merge_stops_if_it_cannot_tell_the_log_from_the_patch(tmp_path, form, order):
    log, patch = write_files(tmp_path, form)
    sources = [[log, patch]] if order == "one source" else [patch, log]
    data = Dataset(*(reader(paths, form) for paths in sources))
    with pytest.raises(sw.InvalidInputError, match="unmatched=") as raised:
        data.merge()
    assert raised.value.code == "bad_data" and len(data.instances) == 4
    data.merge(unmatched="drop")
    assert labels(data) == {"a": 1}


def test_a_merge_stops_before_it_drops_a_second_log(tmp_path):
    paths = write_files(tmp_path, "slot:value")
    (tmp_path / "more").write_text("id:c click:1 user:9\n")
    data = Dataset(*(reader(path, "slot:value") for path in [*paths, tmp_path / "more"]))
    with pytest.raises(sw.InvalidInputError, match=r"id 'c'.*unmatched="):
        data.merge()


def test_two_patch_lines_in_one_source_do_not_become_an_example(tmp_path):
    (tmp_path / "all").write_text("id:a click:1\nid:a city:21\nid:z city:22\nid:z age:30\n")
    with pytest.raises(sw.InvalidInputError, match=r"id 'z'.*unmatched="):
        Dataset(reader(tmp_path / "all", "slot:value")).merge()


def test_one_source_keeps_its_labelled_lines(tmp_path):
    (tmp_path / "all").write_text("id:a click:1 user:7\nid:b click:0 user:8\nid:a city:21\n")
    data = Dataset(reader(tmp_path / "all", "slot:value"))
    data.merge()
    assert labels(data) == {"a": 1, "b": 0}
