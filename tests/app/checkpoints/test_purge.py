"""A purge leaves a row only in the checkpoints that were saved while it existed."""

import itertools
import os
import shutil
import threading
from unittest import mock

import numpy as np
import pytest

import shardwell as sw
from shardwell_server.checkpoints import change_log, purge, repository
from shardwell_server.checkpoints.reader import CheckpointReader
from shardwell_server.coordinator import saves
from shardwell_server.serving import follower
from shardwell_server.stores import folder
from shardwell_server.stores.folder import FolderStore
from shardwell_server.stores.locations import open_store
from support.erasure import files_with
from support.errors import raises_code
from support.readers import reading
from support.shards import ROOT

KEYS = np.arange(60)
SECRET = np.array([[123.456, 789.012, 345.678, 901.234]], np.float32)


@pytest.fixture(autouse=True)
def hasty_store(monkeypatch):
    monkeypatch.setattr(folder.os, "fsync", lambda _: None)
    monkeypatch.setattr(purge, "_QUIET_S", 0)


class History:
    """Random writes and saves, with a record of which checkpoints may hold each written row."""

    def __init__(self, ps, seed):
        self.ps, self.rng, self.saved = ps, np.random.default_rng(seed), {}
        self.written = []  # each row that was ever set
        self.live = {name: {} for name in "ab"}  # by key, its rows since it was last created
        for name in self.live:
            ps.create_table(sw.SparseSpec(name, 4, sw.AdaGrad(), counts=sw.Counts()))

    def write(self):
        for name, live in self.live.items():
            table, deleted = self.ps.table(name), self.rng.choice(KEYS, 8)
            if self.rng.random() < 0.05:
                table.clear(), live.clear()
            table.delete(deleted)
            for key in deleted:
                live.pop(key, None)
            keys = self.rng.choice(KEYS, 10, replace=False)
            table.set(keys, rows := self.rng.random((10, 4), np.float32))
            for key, row in zip(keys, rows, strict=True):
                live.setdefault(key, []).append(len(self.written))
                self.written.append(row)

    def save(self, name, base, tables="ab"):
        self.write()
        kept_as = self.ps.save(name, base=base, tables=list(tables)).kept_as
        if kept_as:
            self.saved[kept_as] = self.saved[name]
        self.saved.pop(name, None)
        self.saved[name] = {
            table: {key: list(numbers) for key, numbers in self.live[table].items()}
            for table in tables
        }

    def delete(self, name):
        self.ps.delete_checkpoint(name)
        del self.saved[name]

    def erased_rows(self):
        allowed = {
            number
            for tables in self.saved.values()
            for rows in tables.values()
            for number in itertools.chain(*rows.values())
        }
        return [row for number, row in enumerate(self.written) if number not in allowed]

    def require_loadable(self, store):
        with sw.connect_sync("local", checkpoints=store) as reader:
            for name, tables in self.saved.items():
                reader.verify_checkpoint(name), reader.load(name)
                for table, rows in tables.items():
                    expected = np.zeros((KEYS.size, 4), np.float32)
                    for key, numbers in rows.items():
                        expected[key] = self.written[numbers[-1]]
                    loaded = reader.table(table).pull(KEYS, missing="zeros")
                    np.testing.assert_equal(loaded, expected)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_after_any_history_only_rows_of_stored_checkpoints_remain(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(saves, "_LAYERS_MAX", 6)
    with sw.connect_sync("local", checkpoints=tmp_path) as ps:
        history, removed = History(ps, seed), 0
        rng = history.rng
        for step in range(40):
            names = list(history.saved)
            base = str(rng.choice(names[-2:] + names[-1:] * 3)) if names else None
            tables = "ab" if rng.random() < 0.85 else "a"
            history.save(f"s{rng.integers(12)}", base if rng.random() < 0.95 else None, tables)
            while len(history.saved) > 4:
                history.delete(str(rng.choice(list(history.saved)[:-1])))
            if step % 5 == 4:
                removed += len(files_with(tmp_path, history.erased_rows()))
                ps.purge()
                assert files_with(tmp_path, history.erased_rows()) == []
                history.require_loadable(tmp_path)
        assert removed


@pytest.mark.slow
def test_a_purge_that_dies_at_any_write_loses_nothing_and_can_be_repeated(tmp_path):
    class DyingStore(FolderStore):
        def put(self, key, parts):
            self._count(), super().put(key, parts)

        def delete(self, key):
            self._count(), super().delete(key)

        def _count(self):
            if next(writes) == last_write:
                raise KeyboardInterrupt

    with sw.connect_sync("local", checkpoints=(original := tmp_path / "original")) as ps:
        history = History(ps, 0)
        for name, base in zip("abcdef", [None, *"abcbd"], strict=True):
            history.save(name, base)
        for name in "abc":
            history.delete(name)
    for last_write in itertools.count():
        writes, store = itertools.count(), shutil.copytree(original, tmp_path / str(last_write))
        try:
            purge.purge(DyingStore(store))
            break
        except KeyboardInterrupt:
            history.require_loadable(store)
        purge.purge(FolderStore(store))
        assert files_with(store, history.erased_rows()) == []
        history.require_loadable(store)
    assert last_write > 15


@pytest.fixture
def erased(tmp_path):
    """A client whose only checkpoint builds on a deleted one that has the deleted row."""
    with sw.connect_sync("local", checkpoints=tmp_path) as ps:
        table = ps.create_table(sw.SparseSpec("t", 4))
        table.set(KEYS, np.ones((KEYS.size, 4)))
        table.set([7], SECRET)
        ps.save("monday")
        table.delete([7])
        ps.save("tuesday", base="monday")
        ps.delete_checkpoint("monday")
        assert files_with(tmp_path, SECRET)
        yield ps


def test_a_second_purge_changes_nothing_and_saves_stay_incremental(erased, tmp_path):
    erased.purge()
    assert files_with(tmp_path, SECRET) == []
    files = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    erased.purge()
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == files
    assert erased.save("wednesday", base="tuesday").bytes == 0
    assert erased.load_table("t", "wednesday", into="copy").digest() == erased.table("t").digest()


def test_what_a_crashed_save_left_goes_but_an_upload_and_other_files_stay(erased, tmp_path):
    for name in ("crashed/save-1-0a/table0.rows", "tuesday/save-1-0b/.table0.rows.0badf00d"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_bytes(SECRET.tobytes())
    others = [tmp_path / "notes/my.rows", tmp_path / "next/save-9999999999-0c/attachment-0"]
    for path in others:
        path.parent.mkdir(parents=True)
        path.write_text("?")
    erased.purge()
    assert files_with(tmp_path, SECRET) == [] and all(path.exists() for path in others)


def test_it_waits_for_another_cluster_s_save_and_that_builds_on_the_purged_layers(erased, tmp_path):
    """The save has read its base and written its pieces when the purge begins."""
    is_waiting, is_saved, reopened = threading.Event(), threading.Event(), saves._reopened
    purging = threading.Thread(target=purge.purge, args=[FolderStore(tmp_path)])

    def wait_for_save(*_):
        is_waiting.set()
        assert is_saved.wait(60)

    def purge_meanwhile(base):
        purging.start()
        assert is_waiting.wait(60)
        return reopened(base)

    erased.table("t").set([8], [[2] * 4])
    with (
        mock.patch.object(saves, "_reopened", purge_meanwhile),
        mock.patch.object(purge, "_wait_until_quiet", wait_for_save),
    ):
        erased.save("wednesday", base="tuesday")
        is_saved.set()
        purging.join()
    assert files_with(tmp_path, SECRET) == []
    assert erased.load_table("t", "wednesday", into="copy").digest() == erased.table("t").digest()


@pytest.mark.parametrize("cleanup", ["purge", "abandoned"])
def test_a_chain_survives_whose_checkpoints_are_pruned_before_a_cleanup_reads_them(
    erased, tmp_path, monkeypatch, cleanup
):
    """Another cluster saves and prunes between each listing of the store and the reads after it."""
    table, names = erased.table("t"), ["tuesday"]

    class SlowStore(FolderStore):
        def folders(self, folder):
            listing = super().folders(folder)
            if not folder:
                table.set([8], [[len(names)] * 4])
                names.append(erased.save(f"v{len(names)}", base=names[-1]).name)
                erased.delete_checkpoint(names[-2])
            return listing

    if cleanup == "purge":
        purge.purge(SlowStore(tmp_path))
        assert files_with(tmp_path, SECRET) == []
    else:
        monkeypatch.setattr(repository, "_ABANDONED_AFTER_S", -1)
        repository.delete_abandoned(SlowStore(tmp_path), ["monday"], [])
    assert erased.verify_checkpoint(names[-1]).bytes < SECRET.nbytes * KEYS.size
    assert erased.load_table("t", names[-1], into="copy").digest() == table.digest()


def test_it_deletes_nothing_from_a_store_that_changes_faster_than_it_reads(erased, tmp_path):
    class BusyStore(FolderStore):
        def get(self, key):
            if key.endswith("manifest.json"):
                change_log.append(FolderStore(tmp_path), "other")
            return super().get(key)

    with raises_code("store_failed", sw.CheckpointError, match="keep changing"):
        purge.purge(BusyStore(tmp_path))
    assert files_with(tmp_path, SECRET)


def test_a_damaged_manifest_stops_it_before_any_change(erased, tmp_path):
    erased.save("wednesday", base="tuesday")
    (tmp_path / "wednesday/manifest.json").write_text("?")
    files = set(tmp_path.rglob("*"))
    with raises_code("checkpoint_damaged", sw.CheckpointError, match="'wednesday'.*delete it"):
        erased.purge()
    assert set(tmp_path.rglob("*")) == files
    erased.delete_checkpoint("wednesday"), erased.purge()
    assert files_with(tmp_path, SECRET) == []


def test_a_publish_that_a_purge_overtakes_succeeds(erased, tmp_path):
    verify = CheckpointReader.verify

    def after_a_purge(*arguments):
        purge.purge(FolderStore(tmp_path))
        verify(*arguments)

    with mock.patch.object(CheckpointReader, "verify", after_a_purge):
        assert erased.publish("tuesday").name == "tuesday"


@pytest.mark.anyio
@pytest.mark.parametrize("follow", [None, "monday"])
async def test_a_shard_whose_first_load_a_purge_overtakes_recovers(tmp_path, monkeypatch, follow):
    monkeypatch.setattr(follower, "_RETRY_AFTER_S", 0)
    async with (
        sw.connect("local", checkpoints=tmp_path) as ps,
        reading(tmp_path, 1, follow) as (client, readers),
    ):
        table = await ps.create_table(sw.SparseSpec("t", 4))
        await table.set([7, 8], [SECRET[0], [1] * 4])
        await ps.save("monday"), await table.delete([7]), await ps.save("tuesday", base="monday")
        await ps.publish("tuesday"), await ps.delete_checkpoint("monday")
        readers.nodes[0].store.fails = lambda key: key.endswith(".rows")
        await readers.catch_up()
        readers.nodes[0].store.fails = lambda key: False
        await ps.purge()
        await readers.catch_up()
        served = await client.table("t")
        assert (await served.pull([7, 8], missing="zeros")).tolist() == [[0] * 4, [1] * 4]


def test_a_format_1_increment_loses_its_deleted_row_and_loads_the_same(tmp_path):
    name = "version-1-increment"  # in which key 2 was admitted, and then deleted
    shutil.copytree(ROOT / "tests/formats" / name, tmp_path / name)

    def stored_keys():
        reader = CheckpointReader.of(FolderStore(tmp_path), name)
        pieces = [piece for piece in reader.manifest.pieces if not piece.deleted]
        assert len(list(tmp_path.rglob("*.rows"))) == len(reader.manifest.pieces)
        return {key for piece in pieces for key in reader.read_rows(reader.folder, piece).keys}

    with sw.connect_sync("local", checkpoints=tmp_path) as ps:
        digest, keys = ps.load_table("emb", name).digest(), stored_keys()
        ps.purge()
        assert ps.load_table("emb", name).digest() == digest
        assert keys - stored_keys() == {2}


@pytest.mark.slow
def test_a_bucket_is_purged(s3, name, monkeypatch):
    for variable in [variable for variable in os.environ if variable.startswith("AWS_")]:
        monkeypatch.delenv(variable)
    for variable, value in s3.environment.items():
        monkeypatch.setenv(variable, value)
    with sw.connect_sync("local", checkpoints=f"s3://models/{name}") as ps:
        table = ps.create_table(sw.SparseSpec("t", 4))
        table.set([7, 8], [SECRET[0], [1] * 4])
        ps.save("model"), table.delete([7]), ps.save("model", base="model")
        store = open_store(f"s3://models/{name}")

        def holders():
            keys = [key.partition("/")[2] for key in s3.keys(name)]
            return [key for key in keys if SECRET.tobytes() in bytes(store.get(key))]

        assert holders()
        ps.purge()
        assert holders() == []
        assert ps.load_table("t", "model", into="copy").digest() == table.digest()
