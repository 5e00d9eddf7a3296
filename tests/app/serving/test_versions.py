"""Read-only shards answer from exactly one published version, whenever each of them switches."""

import asyncio
import itertools

import numpy as np
import pytest

import shardwell as sw
from shardwell.protocol.specs import GeoSpec, PaddleSpec
from shardwell.tables import planner
from shardwell_server.serving import follower
from support.readers import reading
from support.spill import HastyDisk, evict_all

pytestmark = pytest.mark.anyio

KEYS = np.arange(300)
SPECS = [
    sw.SparseSpec("plain", 3, sw.Adam(), counts=sw.Counts(max_idle=0)),
    sw.SparseSpec("half", 3, sw.SGD(0.5), dtype="float16"),
    sw.SparseSpec("admitted", 2, admission=sw.AdmitByCount(2), counts=sw.Counts(max_idle=1)),
    PaddleSpec("paddle", 4, embedx_threshold=0.15),
    GeoSpec("geo", 2),
    sw.DenseSpec("dense", (200,), sw.Adam()),
]
ASKED = {spec.name: None if spec.kind == "dense" else KEYS for spec in SPECS}


@pytest.fixture(autouse=True)
def clients_never_stay_behind(monkeypatch):
    monkeypatch.setattr(planner, "_VERSION_PIN_S", 0)


@pytest.fixture
async def trainer(tmp_path):
    async with sw.connect("local", checkpoints=tmp_path) as ps:
        yield ps


@pytest.fixture
async def release(trainer):
    """Publish table `t` with one value in every row, as a checkpoint named after that value."""
    table, names = await trainer.create_table(sw.SparseSpec("t", 1, sw.Sum(), sw.Zeros())), [None]

    async def release(value, *, full=False):
        await table.set(KEYS, np.full((KEYS.size, 1), value))
        await trainer.save(name := f"v{value}", base=None if full else names[-1])
        await trainer.publish(name)
        names.append(name)

    return release


async def served(client):
    """Return the value that all rows have, which must match the version that the reply names."""
    (value,) = np.unique((await client.pull({"t": KEYS}))["t"])
    assert client.version == f"v{value:.0f}"
    return value


async def train(ps, rng):
    for spec in SPECS:
        table, keys = await ps.table(spec.name), rng.choice(KEYS, 80)
        if spec.kind == "dense":
            await table.push(rng.random(spec.shape))
        elif rng.random() < 0.8:
            await table.delete(rng.choice(KEYS, 20))
            await table.push(keys, rng.random((80, spec.dim)))
            if spec.counts and rng.random() < 0.3:
                await table.shrink()
        elif rng.random() < 0.3:
            await table.clear()


@pytest.fixture
def disks(request, tmp_path_factory):
    disks_made = [HastyDisk(tmp_path_factory.mktemp("rows")) for _ in range(request.param)]
    yield disks_made
    for disk in disks_made:
        disk.leave()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "disks"),
    [(0, 0), (1, 0), (2, 0), pytest.param(0, 3, id="spilling", marks=pytest.mark.slow)],
    indirect=["disks"],
)
async def test_every_answer_is_one_release_through_random_history(
    trainer, tmp_path, monkeypatch, seed, disks
):
    monkeypatch.setattr(follower, "_CHANGED_ROWS", follower._StepSizes(8, 16))
    monkeypatch.setattr(follower, "_NEW_ROWS", follower._StepSizes(64, 128))
    monkeypatch.setattr(follower, "_RETRY_AFTER_S", 0)
    rng, expected, numbers = np.random.default_rng(seed), {}, itertools.count()

    async def save():
        await train(trainer, rng)
        bases = [None, *list(expected)[-2:], *list(expected)[-1:] * 3]
        await trainer.save(name := f"v{next(numbers)}", base=bases[rng.integers(len(bases))])
        expected[name] = await trainer.pull(ASKED)
        return name

    async def check():
        rows = await client.pull(ASKED)
        np.testing.assert_equal(rows, expected[client.version])

    async def move(shard):
        reads, store = itertools.count(), readers.nodes[shard].store
        last = rng.choice([3, 6, 10, 1000, 1000])
        store.fails = lambda key: next(reads) > last
        moving = asyncio.create_task(readers.catch_up(shard))
        while not moving.done():
            await check()
            await asyncio.sleep(0)
        await moving
        store.fails = lambda key: False

    for spec in SPECS:
        await trainer.create_table(spec)
    await trainer.publish(await save())
    async with reading(tmp_path, 3, deadline_s=2, disks=disks) as (client, readers):
        for _ in range(5 if disks else 14):
            action = rng.choice(["new", "new", "new", "old", "back"])
            if action == "back" and len(await trainer.releases()) > 1:
                await trainer.rollback()
            elif action == "old":
                await trainer.publish(str(rng.choice(list(expected))), force=True)
            else:
                await trainer.publish(await save(), force=True)  # a table may be empty
            for shard in rng.permutation(3)[: rng.integers(1, 4)]:
                await move(shard)
            if rng.random() < 0.4:
                await readers.catch_up()
                await check()
                assert client.version == (await trainer.releases())[-1].name
                saved = {entry.name: entry.tables for entry in await trainer.checkpoints()}
                rows = {name: entry.rows for name, entry in (await client.tables()).items()}
                for name in ("plain", "half", "geo", "dense"):
                    assert rows[name] == saved[client.version][name]


@pytest.mark.parametrize("full", [False, True])
async def test_a_shard_that_falls_far_behind_holds_the_cluster_back_without_errors(
    release, tmp_path, full
):
    await release(1)
    async with reading(tmp_path, 3, deadline_s=2) as (client, readers):
        for value in range(2, 7):
            await release(value, full=full)
            await readers.catch_up(0, *[1] * (value < 4))
            assert await served(client) == 1
        assert readers.versions == ["v6", "v3", "v1"]
        assert len(readers.nodes[0].status.replica_status.holds) == 3
        await readers.catch_up()
        assert await served(client) == 6


async def test_during_a_switch_a_client_sends_few_pulls_twice(release, tmp_path, monkeypatch):
    monkeypatch.setattr(planner, "_VERSION_PIN_S", 3600)
    await release(1)
    async with reading(tmp_path, 2) as (client, readers):
        await release(2)
        await readers.catch_up(0)
        assert [await served(client) for _ in range(10)] == [1] * 10
        assert readers.nodes[1].shard.activity.keys_pulled == 11 * KEYS.size // 2
        for value in (3, 4):
            await release(value)
            await readers.catch_up()
        assert await served(client) == 4


async def test_a_full_copy_is_released_only_once_no_shard_needs_it(release, tmp_path, monkeypatch):
    monkeypatch.setattr(follower, "_LARGE_COPY_GRACE_S", 0)
    monkeypatch.setattr(follower, "_POLL_S", 0.01)
    await release(1)
    async with reading(tmp_path, 2) as (client, readers):
        await release(2, full=True)
        ahead = readers.nodes[0]
        running = asyncio.create_task(ahead.follower.run())
        while ahead.store.read.count(".channels/prod") < 5:
            await asyncio.sleep(0.01)
        assert readers.versions == ["v2", "v1"] and await served(client) == 1
        await readers.catch_up(1)
        while len(ahead.status.replica_status.holds) > 1:
            await asyncio.sleep(0.01)
        running.cancel()
        assert await served(client) == 2


async def test_a_release_reads_only_its_changes_and_a_rollback_reads_nothing(trainer, tmp_path):
    table = await trainer.create_table(sw.SparseSpec("t", 1))
    await table.set(KEYS, np.ones((KEYS.size, 1)))
    await trainer.save("monday")
    await trainer.publish("monday")
    async with reading(tmp_path, 1) as (client, readers):
        store = readers.nodes[0].store

        async def folders_read():
            store.read.clear()
            await readers.catch_up()
            return {key.partition("/")[0] for key in store.read if key.endswith(".rows")}

        await table.set([1, 1000], [[2], [2]])
        await trainer.save("tuesday", base="monday")
        await trainer.save("wednesday", base="monday")  # as the other line of a schedule is
        for name in ("tuesday", "wednesday"):
            await trainer.publish(name)
            assert await folders_read() == {name}
        await trainer.rollback()
        assert await folders_read() == set()
        await trainer.rollback()
        await readers.catch_up()
        served_table = await client.table("t")
        assert (await served_table.pull([1, 1000], missing="zeros")).tolist() == [[1], [0]]


async def test_a_switch_that_fails_is_undone_and_reported(release, trainer, tmp_path):
    await release(1)
    async with reading(tmp_path, 1) as (client, readers):
        node, table = readers.nodes[0], await client.table("t")
        digest = await table.digest()
        await release(2)
        await release(3)
        node.store.fails = lambda key: key.startswith("v3/") and key.endswith(".rows")
        await readers.catch_up()
        assert await served(client) == 1 and "cannot read" in node.status.replica_status.problem
        node.status.require_caught_up()
        await trainer.publish("v1")
        await readers.catch_up()
        assert await table.digest() == digest and node.status.replica_status.problem is None


async def test_a_shard_that_cannot_read_its_first_release_is_not_ready(release, tmp_path):
    await release(1)
    async with reading(tmp_path, 2, deadline_s=0.1) as (client, readers):
        await served(client)
        piece = next(tmp_path.glob("v1/*/*.rows"))
        piece.rename(tmp_path / "away")
        await readers.restart(1)
        with pytest.raises(sw.UnavailableError, match="is missing"):
            readers.nodes[1].status.require_caught_up()
        with pytest.raises(sw.UnavailableError):
            await served(client)
        (tmp_path / "away").rename(piece)
        await readers.catch_up()
        assert await served(client) == 1


@pytest.mark.parametrize("follow", [None, "v1"])
async def test_a_store_that_has_gone_does_not_pass_for_an_empty_one(release, tmp_path, follow):
    await release(1)
    async with reading(tmp_path, 2, follow) as (client, readers):
        away = tmp_path.rename(f"{tmp_path}-away")
        await readers.restart(1)
        await readers.catch_up()
        assert not readers.nodes[0].status.replica_status.in_step
        with pytest.raises(sw.UnavailableError, match="though shard 0 serves"):
            readers.nodes[1].status.require_caught_up()
        away.rename(tmp_path)
        await readers.catch_up()
        assert await served(client) == 1 and all(
            node.status.replica_status.in_step for node in readers.nodes
        )


async def test_a_checkpoint_that_has_a_base_is_followed_too(release, trainer, tmp_path):
    await release(1), await release(2)
    async with reading(tmp_path, 2, "v2") as (client, readers):
        await release(3), await release(4)
        await trainer.save("a-branch", base="v1")
        await readers.catch_up()
        assert await served(client) == 4


async def test_a_table_that_a_release_lacks_is_back_after_a_rollback(release, trainer, tmp_path):
    await release(1)
    async with reading(tmp_path, 2) as (client, readers):
        await served(client)
        await trainer.create_table(sw.SparseSpec("other", 1))
        await trainer.save("partial", tables=["other"])
        await trainer.publish("partial", force=True)
        await readers.catch_up()
        with pytest.raises(sw.NotFoundError, match="'partial', which has no table 't'"):
            await served(client)
        await trainer.rollback()
        await readers.catch_up()
        assert await served(client) == 1


async def test_a_switch_does_not_count_as_pulls(release, tmp_path):
    await release(1)
    async with reading(tmp_path, 2) as (client, readers):
        table = await client.table("t")
        await table.pull([1, 1000])
        await release(2)
        await readers.catch_up()
        description = await table.describe()
        assert (description.pulled, description.missing_share) == (2, 0.5)


async def test_training_s_spec_opens_a_served_table(trainer, tmp_path):
    for spec in SPECS:
        await trainer.create_table(spec)
    await (await trainer.table("plain")).configure(lr=0.5)
    await trainer.save("v1")
    await trainer.publish("v1")
    async with reading(tmp_path, 2) as (client, _):
        for spec in SPECS:
            assert (await client.create_table(spec)).spec.layout == spec.layout
        with pytest.raises(sw.ConflictError, match="seed is 0, not 1"):
            await client.create_table(SPECS[0].with_changes({"seed": 1}))
        with pytest.raises(sw.ConflictError, match="only serves"):
            await client.create_table(sw.SparseSpec("new", 1))


class TestFollow:
    @pytest.fixture
    async def save(self, trainer):
        tables = {name: await trainer.create_table(sw.SparseSpec(name, 1)) for name in "ab"}

        async def save(name, base=None, **values):
            for table, value in values.items():
                await tables[table].set([0, 1], [[value], [value]])
            await trainer.save(name, base=base, tables=list(values))

        await save("line", a=1, b=1)
        return save

    @staticmethod
    async def values(client):
        rows = await client.pull({"a": [0, 1], "b": [0, 1]})
        return {name: np.unique(table_rows).item() for name, table_rows in rows.items()}

    async def test_it_leaves_a_deleted_checkpoint(self, save, trainer, tmp_path):
        await save("bad", "line", a=666)
        await save("later", "line", b=2)
        async with reading(tmp_path, 2, "line") as (client, readers):
            assert await self.values(client) == {"a": 666, "b": 2}
            await trainer.delete_checkpoint("bad")
            await readers.catch_up(1)
            assert await self.values(client) == {"a": 666, "b": 2}
            await readers.catch_up(0)
            await trainer.delete_checkpoint("later")
            assert await self.values(client) == {"a": 1, "b": 2}
            await readers.catch_up()
            assert await self.values(client) == {"a": 1, "b": 1} and client.version == "line"

    async def test_a_store_that_fails_does_not_send_it_back(self, save, tmp_path):
        await save("newer", "line", a=2, b=2)
        async with reading(tmp_path, 1, "line") as (client, readers):
            readers.nodes[0].store.fails = lambda key: key.startswith("newer/")
            await save("unrelated", a=3)
            await readers.catch_up()
            assert await self.values(client) == {"a": 2, "b": 2}

    async def test_a_shard_that_cannot_get_what_the_others_serve_is_not_mixed_in(
        self, save, trainer, tmp_path
    ):
        await save("part", "line", a=2)
        async with reading(tmp_path, 2, "line", deadline_s=0.2) as (client, readers):
            await save("part", "line", b=2)
            _, older, _ = await trainer.checkpoints()
            await trainer.delete_checkpoint(older.name)
            await readers.catch_up()
            assert await self.values(client) == {"a": 2, "b": 2}
            await readers.restart(1)  # the store no longer has the newer `a`
            with pytest.raises(sw.ClusterError, match="no version in common"):
                await self.values(client)


@pytest.mark.parametrize("disks", [1], indirect=True)
async def test_a_pull_that_waits_for_the_disk_through_two_switches_gets_the_newest(
    release, tmp_path, disks, monkeypatch
):
    await release(1)
    async with reading(tmp_path, 1, disks=disks) as (client, readers):
        (node,) = readers.nodes

        async def switch_twice(*_):
            monkeypatch.undo()
            for value in (2, 3):
                await release(value, full=True)
                await readers.catch_up(0)

        await evict_all(node)
        monkeypatch.setattr(node.shard.storage, "_prefetch", switch_twice)
        assert await served(client) == 3
