"""A flipped bit in a stored file is noticed, and never changes what the file means."""

import numpy as np
import orjson
import pytest

import shardwell as sw
from shardwell.protocol.layout import ShardLayout, ShardPlace
from shardwell_server.checkpoints import channels, manifest
from shardwell_server.cli.stable_ports import choose_first_port, remember_first_port
from shardwell_server.storage.rows import snapshot
from shardwell_server.stores.folder import FolderStore
from shardwell_server.wal.data_dir import DataDir
from shardwell_server.wal.disk import Disk
from shardwell_server.wal.identity import read_identity
from support.errors import raises_code


def flipped(content, bit):
    damaged = bytearray(content)
    damaged[bit // 8] ^= 1 << bit % 8
    return bytes(damaged)


def every_flip(content):
    return (flipped(content, bit) for bit in range(8 * len(content)))


@pytest.fixture
def released(tmp_path):
    """A client whose store has five checkpoints, of which the first two were published."""
    with sw.connect_sync("local", checkpoints=tmp_path) as ps:
        table = ps.create_table(sw.SparseSpec("t", 4))
        for day in range(1, 6):
            table.set([day], np.ones((1, 4)))
            ps.save(f"day-{day}")
            if day <= 2:
                ps.publish(f"day-{day}")
        yield ps


def test_every_flip_in_a_channel_or_a_manifest_is_damage(released, tmp_path):
    for decode, path in (
        (channels._decode, ".channels/prod"),
        (manifest.decode, "day-1/manifest.json"),
    ):
        for content in every_flip((tmp_path / path).read_bytes()):
            with raises_code("checkpoint_damaged", sw.CheckpointError):
                decode("name", content)


@pytest.mark.parametrize("field", [b"day-2", b"save-"])
def test_a_damaged_channel_keeps_its_release_and_its_advice_works(released, tmp_path, field):
    path = tmp_path / ".channels/prod"
    path.write_bytes(flipped(content := path.read_bytes(), 8 * (content.rindex(field) + 2)))
    for attempt in (lambda: released.prune("day-*", keep=1), lambda: released.save("day-2")):
        with raises_code("checkpoint_damaged", sw.CheckpointError):
            attempt()
    released.save("day-5")
    path.unlink()
    released.publish("day-2")
    assert released.prune("day-*", keep=1) == ["day-1", "day-3", "day-4"]


def test_a_channel_without_a_checksum_opens_and_gets_one(released, tmp_path):
    path = tmp_path / ".channels/prod"
    fields = orjson.loads(path.read_bytes()) | {"version": 1}
    del fields["checksum"]
    path.write_bytes(orjson.dumps(fields))
    released.publish("day-3")
    assert len(channels.read(FolderStore(tmp_path), "prod").releases) == 3
    assert "checksum" in orjson.loads(path.read_bytes())


def test_every_flip_in_a_folder_s_identity_is_damage(tmp_path):
    DataDir(disk := Disk(tmp_path), ShardPlace(0, ShardLayout.of_size(1)))
    with (tmp_path / "shard.json").open("r+b", buffering=0) as file:
        for content in every_flip(file.read()):
            file.seek(0)
            file.write(content)
            with pytest.raises(sw.InvalidInputError, match="is damaged"):
                read_identity(disk)


def test_a_damaged_port_is_not_used(tmp_path):
    remember_first_port(tmp_path, 40_000)
    (tmp_path / "shard-1").mkdir()
    assert choose_first_port(tmp_path, 1) == 40_000
    path = tmp_path / "port"
    path.write_bytes(path.read_bytes().replace(b":40000", b":40001"))
    assert choose_first_port(tmp_path, 1) < 40_000


def test_a_flip_in_the_rows_that_a_save_has_set_aside_fails_it(monkeypatch):
    monkeypatch.setattr(snapshot, "_QUEUED_BYTES_MAX", 0)
    slab, iterator = np.ones((10, 4), np.float32), snapshot.SnapshotIterator(10, None, None)
    iterator.copy_on_write(slab, np.arange(10))
    iterator._file.seek(50)
    iterator._file.write(b"\x81")
    with raises_code("disk_failed", sw.DiskFullError):
        while not iterator.is_exhausted:
            iterator.next_batch(slab, 10)


@pytest.mark.parametrize("suffix", ["safetensors", "parquet"])
def test_a_flip_in_the_rows_of_an_export_fails_its_import(connect, tmp_path, rng, suffix):
    ps, path = connect("local"), tmp_path / f"t.{suffix}"
    ps.create_table(sw.SparseSpec("t", 8)).set(range(500), rng.normal(size=(500, 8)))
    ps.export_table("t", path)
    content = path.read_bytes()
    for bit in rng.integers(8 * len(content) // 4, 8 * len(content) * 3 // 4, 5):
        path.write_bytes(flipped(content, bit))
        with raises_code("bad_data", sw.InvalidInputError):
            ps.import_table("copy", path)
