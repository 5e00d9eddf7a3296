"""A release costs what changed, in the calls and bytes that reach the store."""

import asyncio
import shutil
import weakref
from collections import Counter
from functools import partial

import numpy as np
import pytest

import shardwell as sw
from shardwell.protocol.model import new_save_id
from shardwell.tables import planner
from shardwell_server.checkpoints import repository
from shardwell_server.checkpoints.copying import plan_copy
from shardwell_server.checkpoints.manifest import Manifest, SavedTable
from shardwell_server.checkpoints.reader import CheckpointReader
from shardwell_server.coordinator import saves
from shardwell_server.node.config import NodeConfig
from shardwell_server.serving import follower
from shardwell_server.storage import change_feed
from shardwell_server.stores import folder
from shardwell_server.stores.folder import FolderStore
from support.nodes import in_process
from support.readers import reading

pytestmark = pytest.mark.anyio

ROWS, DIM = 20_000, 8
MODEL_BYTES = ROWS * (8 + 4 * DIM)
KEYS = np.arange(ROWS + 100)


@pytest.fixture
def traffic(monkeypatch):
    """Counts the store's calls, the bytes of all files, and those of pieces and of manifests."""
    counts = Counter()

    def counted(name):
        method = getattr(FolderStore, name)

        def count(store, key, *parts):
            result = method(store, key, *parts)
            size = sum(map(len, parts[0])) if parts else len(result or "") * (name == "get")
            counts.update(calls=1, bytes=size)
            counts[f"{name} pieces"] += size * key.endswith((".rows", ".update"))
            counts["manifests"] += name == "get" and key.endswith("manifest.json")
            return result

        monkeypatch.setattr(FolderStore, name, count)

    for name in ("get", "put", "delete", "files", "folders", "signature"):
        counted(name)
    monkeypatch.setattr(folder.os, "fsync", lambda _: None)
    return counts


class Run:
    """A training run of one table, which changes a few rows between its releases."""

    def __init__(self, ps, table):
        self.ps, self.table, self.names = ps, table, []
        self._rng = np.random.default_rng(0)

    async def train(self):
        await self.table.delete(self._rng.choice(KEYS, 3))
        await self.table.push(self._rng.choice(KEYS, 20), self._rng.random((20, DIM)))

    async def save(self, back=1):
        """Save over the checkpoint that is `back` saves old, or with no base if that is 0."""
        await self.train()
        base = self.names[-back] if 0 < back <= len(self.names) else None
        self.names.append(f"v{len(self.names)}")
        return await self.ps.save(self.names[-1], base=base)

    async def release(self, back=1):
        await self.ps.publish((await self.save(back)).name)

    async def is_served_by(self, client):
        served = await client.pull({"t": KEYS})
        rows = (await client.tables())["t"].rows, (await self.table.stats()).rows
        return np.array_equal(served["t"], await self.table.pull(KEYS)) and rows[0] == rows[1]


@pytest.fixture
async def run(tmp_path, traffic, rng):
    async with sw.connect("local", checkpoints=tmp_path) as ps:
        table = await ps.create_table(sw.SparseSpec("t", DIM, sw.AdaGrad()))
        await table.set(KEYS[:ROWS], rng.random((ROWS, DIM)))
        await (run := Run(ps, table)).release()
        yield run


def served_tables(readers):
    return [node.shard.catalog.find("t") for node in readers.nodes]


@pytest.mark.slow
@pytest.mark.parametrize("follow", [None, "v0"])
async def test_the_60th_release_costs_what_the_10th_did(run, tmp_path, traffic, follow):
    costs = []
    async with reading(tmp_path, 1, follow) as (client, readers):
        for _ in range(60):
            traffic.clear()
            await run.release()
            await readers.catch_up()
            await run.ps.prune("v*", keep=3)
            costs.append(traffic.copy())
        assert await run.is_served_by(client)
    assert max(cost["calls"] for cost in costs[50:]) <= min(c["calls"] for c in costs[8:12]) + 2
    assert max(cost["bytes"] for cost in costs) < MODEL_BYTES / 5
    for cost in costs:  # once to publish, and once to serve
        assert cost["get pieces"] == 2 * cost["put pieces"] < MODEL_BYTES / 200


async def test_a_follower_reads_only_the_manifest_that_is_new(run, tmp_path, traffic):
    for _ in range(20):
        await run.save()
    async with reading(tmp_path, 1, "v0") as (client, readers):
        await run.save()
        traffic.clear()
        await readers.catch_up()
        assert traffic["manifests"] <= 2 and traffic["calls"] <= 6
        assert await run.is_served_by(client)


@pytest.mark.parametrize("content", [b"0123456789abcdef", None])
async def test_a_follower_does_not_depend_on_the_change_log(run, tmp_path, content):
    async with reading(tmp_path, 1, "v0") as (client, readers):
        await run.save()
        log = tmp_path / ".changed"
        log.write_bytes(content) if content else log.unlink()
        await readers.catch_up()
        assert await run.is_served_by(client)


@pytest.mark.parametrize("back", [0, 1])
@pytest.mark.parametrize("position", [0, 5, -1])
async def test_a_delete_reads_few_of_the_other_manifests(run, tmp_path, traffic, back, position):
    await run.ps.drop_table("t")
    run.table, first = await run.ps.create_table(sw.SparseSpec("t", DIM)), len(run.names)
    digests = {}
    for number in range(first, first + 12):
        await run.train()
        base = f"v{number - 1}" if back and digests else None
        await run.ps.save(f"v{number}", base=base, attachments={"state": b"%d" % number})
        digests[f"v{number}"] = await run.table.digest()
    traffic.clear()
    await run.ps.delete_checkpoint(deleted := list(digests)[position])
    assert traffic["manifests"] <= 3
    assert (tmp_path / deleted).exists() == (back == 1 and position != -1)
    for name in digests.keys() - {deleted}:
        assert await (await run.ps.load_table("t", name)).digest() == digests[name]


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_text("")])
async def test_a_base_outlives_its_checkpoint_without_its_used_by_file(run, tmp_path, damage):
    await run.save(0), await run.save()
    damage(next(tmp_path.glob("v1/*/used-by")))
    await run.ps.delete_checkpoint("v1")
    await run.ps.verify_checkpoint("v2")


async def test_a_copied_folder_outlives_the_original_with_its_attachments(run, tmp_path):
    await run.ps.save("original", attachments={"state": b"1"})
    shutil.copytree(tmp_path / "original", tmp_path / "copy")
    await run.ps.delete_checkpoint("original")
    assert not (tmp_path / "original").exists()
    assert await run.ps.attachment("copy", "state") == b"1"


async def test_a_listing_sees_what_another_cluster_or_a_person_has_changed(run, tmp_path):
    async def listed():
        return {checkpoint.name: checkpoint.metadata for checkpoint in await run.ps.checkpoints()}

    await run.save(), await run.save(), await run.save(), await listed()
    await run.ps.delete_checkpoint("v1")
    assert await listed() == {"v0": {}, "v2": {}, "v3": {}}
    async with sw.connect("local", checkpoints=tmp_path) as other:
        await other.load("v3")
        for name in ("v1", "v2"):
            await other.save(name, metadata={"by": "other"})
    shutil.rmtree(tmp_path / "v3")
    assert await listed() == {"v0": {}, "v1": {"by": "other"}, "v2": {"by": "other"}}


@pytest.mark.parametrize("back", [0, 1, 2], ids=["full", "one chain", "two chains"])
@pytest.mark.parametrize("every", [1, 3])
async def test_a_new_base_reaches_serving_as_its_changes(
    run, tmp_path, traffic, monkeypatch, back, every
):
    monkeypatch.setattr(saves, "_LAYERS_MAX", 3)
    monkeypatch.setattr(change_feed, "_EPOCH_MAX", 7)
    async with reading(tmp_path, 2) as (client, readers):
        tables, sizes = served_tables(readers), []
        for _ in range(12 // every):
            sizes += [(await run.save(back)).bytes for _ in range(every)]
            await run.ps.publish(run.names[-1])
            traffic.clear()
            await readers.catch_up()
            if back == 1 or every == 1:  # otherwise no chain may lead from the served save
                assert traffic["get pieces"] < MODEL_BYTES / 20
            assert await run.is_served_by(client) and served_tables(readers) == tables
    assert sum(size > MODEL_BYTES for size in sizes) >= 3


@pytest.mark.parametrize("share", [0.01, 0.9])
async def test_after_a_load_in_training_only_a_much_changed_table_is_copied(
    run, tmp_path, monkeypatch, share
):
    monkeypatch.setattr(planner, "_VERSION_PIN_S", 0)
    async with reading(tmp_path, 2) as (client, readers):
        tables, before = served_tables(readers), await client.pull({"t": KEYS})
        await run.ps.load("v0")
        run.table, changed = await run.ps.table("t"), KEYS[: int(share * ROWS)]
        await run.table.push(changed, np.ones((changed.size, DIM)))
        await run.save(), await run.release()
        await readers.catch_up(0)
        np.testing.assert_equal(await client.pull({"t": KEYS}), before)
        await readers.catch_up(1)
        assert await run.is_served_by(client)
        assert (served_tables(readers) == tables) == (share < 0.5)


async def test_the_copy_of_a_format_1_increment_is_served_with_its_last_rows(run, tmp_path):
    """Its manifest lists the pieces of all saves, so a key may be in several of them."""
    await run.table.push(KEYS[:10], np.ones((10, DIM)))
    await run.table.delete(KEYS[10:100])
    await run.ps.save("changes", base="v0")
    reader = CheckpointReader.of(store := FolderStore(tmp_path), "changes")
    pieces = [
        piece.with_changes({"folder": save.folder.split("/")})
        for save in reader.saves(["t"])
        for piece in save.pieces
    ]
    saved = reader.manifest.tables["t"]
    table = SavedTable(pieces, saved.spec, saved.optimizer, saved.rows)
    manifest = Manifest(new_save_id(), reader.manifest.created, 1, {"t": table}, {})
    repository.put(store, "old", manifest)
    plan_copy(CheckpointReader.of(store, "old"), store, "copy").run(lambda size_bytes: None)
    await run.ps.publish("old")
    async with reading(tmp_path, 1) as (client, readers):
        await run.ps.publish("copy"), await readers.catch_up()
        assert readers.versions == ["copy"] and await run.is_served_by(client)


async def test_8_bit_rows_are_compared_as_they_are_stored(run, tmp_path, monkeypatch):
    monkeypatch.setattr("support.readers.NodeConfig", partial(NodeConfig, quantizes=True))
    async with reading(tmp_path, 1) as (client, readers):
        tables = served_tables(readers)
        await run.ps.load("v0")
        run.table = await run.ps.table("t")
        await run.release()
        await readers.catch_up()
        assert served_tables(readers) == tables
        updated = await client.pull({"t": KEYS})
        await readers.restart(0)
        np.testing.assert_equal(updated, await client.pull({"t": KEYS}))


async def test_a_running_shard_frees_an_old_version_before_it_builds_the_next(run, tmp_path):
    async def release_and_wait():
        await run.release()
        while readers.versions != run.names[-1:]:
            await asyncio.sleep(0.005)

    async with reading(tmp_path, 1) as (_, readers), asyncio.timeout(60):
        (node,), was_held = readers.nodes, []
        first = weakref.ref(node.follower.versions.current)
        following = asyncio.create_task(node.follower.run())
        await release_and_wait()
        node.store.fails = lambda key: key.endswith(".rows") and was_held.append(bool(first()))
        await release_and_wait()
        following.cancel()
    assert set(was_held) == {False}


async def test_a_dense_table_is_read_only_where_it_has_changed(run, tmp_path, traffic):
    dense = await run.ps.create_table(sw.DenseSpec("d", (100_000,), sw.SGD(1.0)))
    small = await run.ps.create_table(sw.DenseSpec("small", (100,), sw.SGD(1.0)))
    await run.release()
    async with reading(tmp_path, 2) as (client, readers):
        for _ in range(5):
            await small.push(np.ones(100))
            await run.release()
            traffic.clear()
            await readers.catch_up()
            assert traffic["get pieces"] < 8000
            served = await client.pull({"d": None, "small": None})
            np.testing.assert_equal(served, {"d": await dense.pull(), "small": await small.pull()})


async def test_a_publish_reads_the_layers_that_no_release_has_had(run, tmp_path):
    other = await run.ps.create_table(sw.SparseSpec("other", 1))
    await other.set([1], [[1]])
    await run.save()
    await run.ps.save("part", tables=["t"], base="v1")
    await run.ps.publish("part")
    await run.save()
    (saved,) = CheckpointReader.of(FolderStore(tmp_path), "v1").manifest.tables["other"].pieces
    piece = next(tmp_path.glob(f"v1/*/{saved.file}"))  # in a layer of "part", which lacks it
    piece.write_bytes(piece.read_bytes()[:-1] + b"?")
    with pytest.raises(sw.CheckpointError, match="does not match its checksum"):
        await run.ps.publish("v2")


async def test_a_publish_notices_that_a_released_layer_has_gone(run, tmp_path):
    await run.save()
    next(tmp_path.glob("v0/*/*.rows")).unlink()
    with pytest.raises(sw.CheckpointError, match="is missing"):
        await run.ps.publish("v1")


async def test_frequent_saves_do_not_make_the_background_check_frequent(tmp_path, monkeypatch):
    checked = []
    monkeypatch.setattr(CheckpointReader, "verify_sample", lambda *_: checked.append(None))
    async with in_process(tmp_path / "data", tmp_path / "store") as (ps, node):
        run = Run(ps, await ps.create_table(sw.SparseSpec("t", DIM)))
        scrubbing = asyncio.create_task(node.coordinator.saves.scrub_loop(print))
        for _ in range(6):
            await run.save()
        scrubbing.cancel()
    assert len(checked) == 1


@pytest.mark.parametrize("follow", [None, "v0"])
async def test_a_shard_learns_of_a_release_between_its_polls(run, tmp_path, monkeypatch, follow):
    monkeypatch.setattr(follower, "_POLL_S", 3600)
    async with reading(tmp_path, 1, follow) as (_, readers), asyncio.timeout(60):
        following = asyncio.create_task(readers.nodes[0].follower.run())
        for _ in range(3):
            await run.release()
            while readers.versions != run.names[-1:]:
                await asyncio.sleep(0.005)
        following.cancel()
