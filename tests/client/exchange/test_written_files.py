"""Who can read checkpoints and exports, and what an export does to a file in its way."""

import os
import stat
from contextlib import ExitStack

import numpy as np
import polars as pl
import pytest
import safetensors.numpy

import shardwell as sw
from support.shards import Shards


@pytest.fixture
def umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def ps():
    with sw.connect_sync("local") as ps:
        ps.create_table(sw.SparseSpec("users", 2)).set([7], [[1, 2]])
        ps.create_table(sw.DenseSpec("layer", (2,))).set([3, 4])
        yield ps


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode) & 0o777


def modes_under(folder):
    return {(path.is_dir(), mode_of(path)) for path in folder.rglob("*")}


@pytest.mark.parametrize("where", ["local", pytest.param("process", marks=pytest.mark.slow)])
@pytest.mark.parametrize("mask", [0o022, 0o002, 0o077], ids=oct)
def test_only_the_owner_and_the_group_get_access(tmp_path, umask, where, mask):
    tmp_path.chmod(0o755)
    os.umask(mask)
    store = tmp_path / "new/store"
    with ExitStack() as stack:
        if where == "local":
            ps = stack.enter_context(sw.connect_sync("local", checkpoints=store))
        else:
            shards = stack.enter_context(Shards(1, store, umask=mask))
            ps = stack.enter_context(sw.connect_sync(shards.url))
        ps.create_table(sw.SparseSpec("users", 2)).set([7], [[1, 2]])
        ps.create_table(sw.DenseSpec("layer", (2,)))
        ps.save("model")
        ps.publish("model")
        for table in ("users", "layer"):
            for suffix in (".safetensors", ".parquet", ""):
                ps.export_table(table, tmp_path / f"out/deep/{table}{suffix}")
    assert modes_under(tmp_path) == {(True, 0o770 & ~mask), (False, 0o660 & ~mask)}
    assert mode_of(tmp_path) == 0o755 and os.umask(mask) == mask


def test_an_export_keeps_the_mode_of_a_folder_and_never_widens_a_file_s(tmp_path, umask, ps):
    (tmp_path / "parts").mkdir(0o755)
    ps.export_table("layer", tmp_path / "parts")
    assert mode_of(tmp_path / "parts") == 0o755
    assert modes_under(tmp_path / "parts") == {(False, 0o640)}
    for before, after in ((0o600, 0o600), (0o644, 0o640)):
        (path := tmp_path / f"{before}.parquet").touch(before)
        assert not ps.export_table("users", path).notes
        assert mode_of(path) == after


@pytest.mark.parametrize("suffix", [".safetensors", ".parquet"])
def test_an_export_replaces_only_an_earlier_export(tmp_path, ps, suffix):
    path, contents = tmp_path / f"model{suffix}", []
    writers = [
        lambda: safetensors.numpy.save_file({"weights": np.ones(3)}, path),
        lambda: pl.DataFrame({"click": [1]}).write_parquet(path),
        lambda: path.write_text("notes"),
    ]
    for write in writers:
        write()
        contents.append(path.read_bytes())
        (note,) = ps.export_table("users", path).notes
        assert (tmp_path / note.split()[-1]).read_bytes() == contents[-1]
    ps.table("users").set([7], [[5, 6]])
    assert not ps.export_table("users", path).notes
    assert sorted(kept.read_bytes() for kept in tmp_path.iterdir() if kept != path) == sorted(
        contents
    )
    ps.import_table("copy", path)
    assert ps.table("copy").pull([7]).tolist() == [[5, 6]]
