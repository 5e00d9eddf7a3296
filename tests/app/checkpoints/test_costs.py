"""What checkpoints cost with ten times the namespaces, checkpoints or releases, in operations."""

import asyncio
from collections import Counter

import numpy as np
import pytest

import shardwell as sw
from shardwell.protocol import requests
from shardwell.protocol.model import split_name
from shardwell_server.coordinator.schedule import SaveSchedule
from shardwell_server.storage.row_table import RowTable
from shardwell_server.stores import folder
from shardwell_server.stores.folder import FolderStore
from support.errors import raises_code
from support.nodes import in_process
from support.readers import reading

pytestmark = pytest.mark.anyio


@pytest.fixture
def work(monkeypatch):
    """Counts the store's requests and listed entries, and the tables that were described."""
    counts = Counter()

    def counted(owner, name):
        method = getattr(owner, name)

        def count(*arguments):
            result = method(*arguments)
            counts[name] += 1 + (len(result) if name in ("files", "folders") else 0)
            return result

        monkeypatch.setattr(owner, name, count)

    for name in ("get", "put", "delete", "files", "folders"):
        counted(FolderStore, name)
    counted(RowTable, "describe")
    monkeypatch.setattr(folder.os, "fsync", lambda _: None)
    return counts


async def add_namespaces(node, numbers):
    for number in numbers:
        await node.cluster.peers[0].call(
            requests.CreateTable(sw.SparseSpec("t", 2).with_changes({"name": f"t@n{number}"}))
        )


async def run_rounds(node, schedule, count):
    errors = []
    for _ in range(count):
        await asyncio.sleep(0.002)  # names have milliseconds
        errors += await schedule.save_all(node.cluster)
    return errors


async def saves_by_namespace(node):
    listing = await node.cluster.peers[0].call(requests.ListCheckpoints())
    return Counter(split_name(checkpoint.name).namespace for checkpoint in listing.checkpoints)


@pytest.mark.slow
async def test_a_round_of_scheduled_saves_costs_the_same_for_each_namespace(tmp_path, work):
    costs, schedule = [], SaveSchedule(1, "auto", keep=2, channel="prod")
    for count in (3, 30):
        async with in_process(tmp_path / f"data{count}", tmp_path / f"store{count}") as (_, node):
            await add_namespaces(node, range(count))
            assert await run_rounds(node, schedule, 3) == []
            work.clear()
            assert await run_rounds(node, schedule, 1) == []
            costs.append({kind: total / count for kind, total in work.items()})
            assert await saves_by_namespace(node) == {f"n{n}": 2 for n in range(count)}
    for kind, cost in costs[1].items():
        assert cost <= 1.1 * costs[0][kind], kind


async def test_a_damaged_channel_stops_the_pruning_of_its_own_namespace_only(tmp_path, work):
    schedule = SaveSchedule(1, "auto", keep=1)
    async with in_process(tmp_path / "data", store := tmp_path / "store") as (_, node):
        await add_namespaces(node, range(3))
        (store / ".channels").mkdir(parents=True)
        (store / ".channels/prod@n1").write_text("damaged")
        errors = await run_rounds(node, schedule, 2)
        assert [error.code for error in errors] == ["checkpoint_damaged"] * 2
        assert await saves_by_namespace(node) == {"n0": 1, "n1": 2, "n2": 1}


async def test_a_client_neither_pays_for_nor_prunes_other_namespaces(tmp_path, work):
    async with in_process(tmp_path / "data", tmp_path / "store") as (ps, node):
        await add_namespaces(node, range(3))
        await run_rounds(node, SaveSchedule(1, "auto", keep=1), 1)
        work.clear()
        assert await ps.checkpoints() == [] and await ps.tables() == {}
        with raises_code("table_not_found", sw.NotFoundError):
            await ps.table("t")
        prune = requests.Prune("*", 0, namespaces=["n0"])
        assert (await ps._connection.cluster.peers[0].call(prune)).names == []
        assert (work["get"], work["describe"]) == (0, 0)


async def test_a_prune_costs_the_same_for_each_checkpoint(tmp_path, work):
    costs = []
    for count in (5, 50):
        async with sw.connect("local", checkpoints=tmp_path / str(count)) as ps:
            await (await ps.create_table(sw.SparseSpec("t", 2))).set([1], np.ones((1, 2)))
            for number in range(count + 1):
                await ps.save(f"day-{number}")
            work.clear()
            assert len(await ps.prune("day-*", keep=1)) == count
            costs.append(work.total() / count)
    assert costs[1] <= 1.1 * costs[0]


async def test_following_a_release_takes_one_read_for_each_changed_table(tmp_path, work):
    async with sw.connect("local", checkpoints=tmp_path) as ps:
        tables = [await ps.create_table(sw.SparseSpec(f"t{n}", 2)) for n in range(20)]

        async def save(name, base, value):
            for table in tables:
                await table.set([1], np.full((1, 2), value))
            await ps.save(name, base=base)

        await save("monday", None, 1)
        await ps.publish("monday")
        async with reading(tmp_path, 1) as (client, readers):
            await save("tuesday", "monday", 2)
            await save("wednesday", "tuesday", 3)
            await ps.publish("wednesday")
            work.clear()
            await readers.catch_up()
            assert work["get"] <= 2 * len(tables) + 5  # a piece of each save, and what lists them
            assert (await client.pull({"t19": [1]}))["t19"].tolist() == [[3, 3]]


async def test_a_save_of_one_table_describes_no_other(tmp_path, work):
    async with sw.connect("local", checkpoints=tmp_path) as ps:
        for number in range(20):
            await ps.create_table(sw.SparseSpec(f"t{number}", 2))
        await ps.save("all")
        work.clear()
        assert (await ps.save("one", tables=["t3"], base="all")).tables == {"t3": 0}
        assert work["describe"] <= 2  # of the 20 tables, only its own
