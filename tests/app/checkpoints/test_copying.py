"""A copy of a checkpoint loads to the same bits with nothing but its own folder."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import shardwell as sw
from shardwell_server.checkpoints import repository
from shardwell_server.checkpoints.copying import is_copied, plan_copy
from shardwell_server.checkpoints.reader import CheckpointReader
from shardwell_server.stores.folder import FolderStore
from support.shards import ROOT

SPECS = [
    sw.SparseSpec("plain", 3, sw.Adam()),
    sw.SparseSpec("counted", 2, sw.AdaGrad(), counts=sw.Counts(max_idle=2)),
]


def planned(source, name, destination, new_name=None):
    store = FolderStore(destination) if isinstance(destination, Path) else destination
    return plan_copy(CheckpointReader.of(FolderStore(source), name), store, new_name or name)


def copy(*arguments):
    planned(*arguments).run(lambda size_bytes: None)


def digests(ps):
    return {name: ps.table(name).digest() for name in ps.tables()}


def loaded(store, name):
    with sw.connect_sync("local", checkpoints=store) as ps:
        metadata = ps.load(name)
        return digests(ps), metadata


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def chain(tmp_path):
    """A store with `full`, and `later` on top of it."""
    with sw.connect_sync("local", checkpoints=tmp_path / "source") as ps:
        table = ps.create_table(SPECS[0])
        table.push(np.arange(100), np.ones((100, 3)))
        ps.save("full")
        table.push([1], np.ones((1, 3)))
        ps.save("later", base="full")
    return tmp_path / "source"


@pytest.mark.parametrize("seed", range(6))
def test_any_history_of_saves_is_copied_bit_for_bit(connect, store, tmp_path, name, seed):
    rng, ps = np.random.default_rng(seed), connect(2)
    tables, base = [ps.create_table(spec) for spec in SPECS], None
    dense = ps.create_table(sw.DenseSpec("dense", (70,)))
    for step in range(6):
        for table in tables:
            keys = rng.integers(300, size=rng.integers(1, 80))
            table.push(keys, rng.normal(size=(keys.size, table.spec.dim)))
            table.delete(rng.integers(300, size=10))
        dense.push(rng.normal(size=70))
        if rng.random() < 0.5:
            tables[1].shrink(decay=0.5)
        if rng.random() < 0.2:
            tables[0].clear()  # its rows then start in a later layer than the others'
        last = f"{name}-{rng.integers(3)}"  # so that saves replace their own bases too
        note = rng.bytes(20)
        base = ps.save(last, base=base, metadata={"step": step}, attachments={"note": note}).name
    copy(store, base, tmp_path / "first")
    copy(tmp_path / "first", base, tmp_path / "second", "renamed")
    shutil.copytree(tmp_path / "second/renamed", tmp_path / "alone/renamed")
    assert loaded(tmp_path / "alone", "renamed") == (digests(ps), {"step": 5})
    with sw.connect_sync("local", checkpoints=tmp_path / "alone") as restored:
        assert restored.attachment("renamed", "note") == note
        summary = restored.verify_checkpoint("renamed")
    original = ps.verify_checkpoint(base)
    assert (summary.created, summary.origins) == (original.created, original.origins)


@pytest.mark.parametrize("name", ["version-1", "version-1-increment"])
def test_a_checkpoint_of_the_first_format_is_copied(tmp_path, name):
    source = shutil.copytree(ROOT / "tests/formats", tmp_path / "source")
    copy(source, name, tmp_path / "backup", "copy")
    assert loaded(tmp_path / "backup", "copy") == loaded(source, name)
    assert is_copied(planned(source, name, tmp_path / "backup", "copy"), may_replace=False)


def test_a_kept_checkpoint_is_copied(chain, tmp_path):
    expected = loaded(chain, "later")
    with sw.connect_sync("local", checkpoints=chain) as ps:
        ps.create_table(SPECS[1])
        kept = ps.save("later").kept_as
    copy(chain, kept, tmp_path / "backup")
    assert loaded(tmp_path / "backup", kept) == expected


def test_a_copy_is_trained_on_saved_over_and_deleted_like_any_checkpoint(chain, tmp_path):
    copy(chain, "later", backup := tmp_path / "backup")
    with sw.connect_sync("local", checkpoints=backup) as ps:
        ps.load("later")
        ps.table("plain").push([7], np.ones((1, 3)))
        assert ps.save("later", base="later").kept_as is None
        assert loaded(backup, "later")[0] == digests(ps)
        ps.delete_checkpoint("later")
    assert not (backup / "later").exists()


def test_restoring_a_deleted_base_leaves_the_checkpoints_that_build_on_it(chain, tmp_path):
    expected = loaded(chain, "full"), loaded(chain, "later")
    copy(chain, "full", tmp_path / "backup")
    with sw.connect_sync("local", checkpoints=chain) as ps:
        ps.delete_checkpoint("full")
    copy(tmp_path / "backup", "full", chain)
    assert (loaded(chain, "full"), loaded(chain, "later")) == expected


def test_damage_in_the_source_leaves_nothing_in_the_destination(chain, tmp_path):
    piece = next((chain / "full").rglob("*.rows"))
    piece.write_bytes(piece.read_bytes()[:-1] + b"\xff")
    with pytest.raises(sw.CheckpointError, match="does not match its checksum"):
        copy(chain, "later", tmp_path / "backup")
    assert not (tmp_path / "backup/later").exists()


class FaultyStore(FolderStore):
    """Its write number `at` fails, or stores other bytes."""

    def __init__(self, root, at, fault):
        super().__init__(root)
        self.remaining, self.fault = at, fault

    def put(self, key, parts):
        self.remaining -= 1
        if self.remaining == -1 and self.fault == "fails":
            raise sw.CheckpointError("no space left", "store_failed")
        super().put(key, [memoryview(b"other")] if self.remaining == -1 else parts)


@pytest.mark.parametrize("fault", ["fails", "corrupts"])
@pytest.mark.parametrize("at", range(3))  # two pieces, and an index
def test_a_failed_replacement_leaves_the_earlier_checkpoint(chain, tmp_path, at, fault):
    copy(chain, "full", backup := tmp_path / "backup", "latest")
    before = files_in(backup)
    with pytest.raises(sw.CheckpointError):
        copy(chain, "later", FaultyStore(backup, at, fault), "latest")
    assert files_in(backup) == before


def test_a_copy_deletes_what_a_killed_one_left_long_ago(chain, tmp_path):
    (left := tmp_path / "backup/later/save-1000-abc").mkdir(parents=True)
    (left / "piece-0.rows").touch()
    os.utime(left / "piece-0.rows", (1000, 1000))
    copy(chain, "later", tmp_path / "backup")
    assert not left.exists()


def test_a_source_that_is_pruned_meanwhile_is_not_called_damaged(chain, tmp_path):
    plan = planned(chain, "later", tmp_path / "backup")
    with sw.connect_sync("local", checkpoints=chain) as ps:
        ps.delete_checkpoint("later")
    with pytest.raises(sw.CheckpointError, match="replaced or deleted while it was copied"):
        plan.run(lambda size_bytes: None)


def test_a_save_to_the_destination_meanwhile_is_not_replaced(chain, tmp_path):
    plan, backup = planned(chain, "later", tmp_path / "backup"), tmp_path / "backup"
    with sw.connect_sync("local", checkpoints=backup) as ps:
        ps.create_table(SPECS[1])
        with pytest.raises(sw.CheckpointError, match="in the destination meanwhile"):
            plan.run(lambda size_bytes: ps.save("later"))
    assert list(repository.read(FolderStore(backup), "later").tables) == ["counted"]
