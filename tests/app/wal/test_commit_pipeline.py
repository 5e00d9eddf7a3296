"""What a shard accepts it can replay, and what it refuses leaves no trace."""

import asyncio
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwell as sw
from shardwell.protocol import requests
from shardwell.protocol.layout import ONE_SHARD, ShardPlace
from shardwell.protocol.model import Model
from shardwell.protocol.replies import Done
from shardwell.protocol.shard_requests import NoOpRecord
from shardwell_server.shard.records import PushSequence
from shardwell_server.shard.table_writes import as_bundle
from shardwell_server.wal import entries
from shardwell_server.wal.data_dir import DataDir
from shardwell_server.wal.disk import Disk
from support.errors import raises_code
from support.faults import Durable
from support.groups import in_group
from support.nodes import in_process
from support.shards import http, wait_for

FIRST = (0, 0)
MERGED_ROWS = 1_500_000
SPECS = [
    sw.SparseSpec("plain", 2, sw.Adam()),
    sw.SparseSpec("half", 2, sw.SGD(), dtype="bfloat16"),
    sw.SparseSpec("counted", 2, counts=sw.Counts(0.5, min_score=0.1), admission=sw.AdmitByCount(2)),
]


def digests(ps):
    return {name: ps.table(name).digest() for name in ps.tables()}


names = st.sampled_from([*(spec.name for spec in SPECS), "absent"])
keys = st.lists(st.integers(0, 9) | st.just(2**64 - 1), max_size=5)
values = st.sampled_from([0.0, -1.5, 1e-40, 3e38, float("nan")])


@st.composite
def wide_pushes(draw):
    """Draw a multi-table JSON push, which may name a table many times."""
    parts = draw(st.lists(st.tuples(names, keys, values), min_size=1, max_size=3))
    parts *= draw(st.sampled_from([1, 300]))
    arrays = {}
    for number, (_, part_keys, value) in enumerate(parts):
        arrays[f"{number}.keys"] = np.array(part_keys, np.uint64)
        arrays[f"{number}.values"] = np.full((len(part_keys), 2), value, np.float32)
    addresses = [requests.TableAddress(name) for name, _, _ in parts]
    return requests.Pushes(pushes=addresses, arrays=arrays)


async def push_all(node, request):
    """Commit a multi-table push in the form to which the HTTP layer converts it."""
    bundles = [as_bundle(node.shard.catalog, push) for push in request.unpacked()]
    await node.pipeline.commit(PushSequence(bundles))


def on_table(call):
    async def run(name, *arguments, ps):
        await call(await ps.table(name), *arguments)

    return lambda *arguments: lambda ps: run(*arguments, ps=ps)


def rows(keys, value):
    return keys, np.full((len(keys), 2), value)


calls = st.one_of(
    wide_pushes(),
    st.builds(
        lambda parts: lambda ps: ps.push({name: rows(*part) for name, part in parts.items()}),
        st.dictionaries(names, st.tuples(keys, values)),
    ),
    st.builds(on_table(lambda table, *part: table.set(*rows(*part))), names, keys, values),
    st.builds(on_table(lambda table, keys: table.delete(keys)), names, keys),
    st.builds(on_table(lambda table, lr: table.configure(lr=lr)), names, values),
    st.builds(on_table(lambda table: table.shrink()), names),
    st.builds(on_table(lambda table: table.clear()), names),
    st.builds(lambda name: lambda ps: ps.drop_table(name), names),
    st.builds(lambda spec: lambda ps: ps.create_table(spec), st.sampled_from(SPECS)),
    st.just(lambda ps: ps.save("kept")),
    st.builds(lambda merge: lambda ps: ps.load("kept", merge=merge), st.booleans()),
)


@pytest.mark.slow
@settings(max_examples=60)
@given(st.lists(calls, min_size=3, max_size=12))
def test_every_accepted_record_decodes_and_replays(tmp_path_factory, script):
    async def state(ps):
        tables = await ps.tables()
        return {n: (await (await ps.table(n)).digest(), tables[n].optimizer) for n in tables}

    async def run(folder):
        async with in_process(folder / "data", folder / "store") as (ps, node):
            for spec in SPECS:
                await ps.create_table(spec)
            for call in script:
                before = await state(ps)
                try:
                    await (push_all(node, call) if isinstance(call, requests.Pushes) else call(ps))
                except sw.ShardwellError as error:
                    assert 400 <= error.to_problem().status < 500
                    assert await state(ps) == before
            expected, records = await state(ps), node.pipeline.last_lsn
        copy = shutil.copytree(folder / "data", folder / "copy")
        async with in_process(copy, folder / "store") as (ps, node):
            assert (await state(ps), node.pipeline.last_lsn) == (expected, records)

    asyncio.run(run(tmp_path_factory.mktemp("replay")))


@pytest.mark.slow
def test_a_sync_step_and_a_json_push_over_hundreds_of_tables_survive_a_restart(tmp_path):
    def work(ps, member):
        with member.communicator("sync") as communicator:
            for n in range(member.rank, 320, 2):
                table = communicator.create_table(sw.SparseSpec(f"t{n}", 1, counts=sw.Counts()))
                table.push([1, 2], np.ones((2, 1)), clicks=1)
            communicator.step()

    arrays = {f"{n}.keys": [n] for n in range(500)} | {f"{n}.values": [[1]] for n in range(500)}
    with Durable(tmp_path, 1) as cluster, sw.connect_sync(cluster.urls) as ps:
        in_group(cluster.urls, 2, work)
        body = {"pushes": [{"table": "t0"}] * 500, "arrays": arrays}
        http.post(f"{cluster.urls[0]}/v1/push", json=body).raise_for_status()
        before = ps.pull({name: range(500) for name in ps.tables()}, missing="zeros")
        cluster.restart()
        assert [stats.rows for stats in ps.tables().values()] == [500] + [2] * 319
        np.testing.assert_equal(ps.pull(dict.fromkeys(before, range(500)), missing="zeros"), before)


@pytest.mark.slow
def test_a_refused_push_is_never_logged_and_a_full_shard_starts_again(tmp_path):
    grads, rows = np.ones((60_000, 64), "f4"), 0
    with (
        Durable(tmp_path, 1, flags=["--max-memory=512Mi"]) as cluster,
        sw.connect_sync(cluster.urls) as ps,
    ):
        table = ps.create_table(sw.SparseSpec("t", 64, sw.Adam()))
        for size in (20_000, 2_000):
            with pytest.raises(sw.MemoryLimitError):
                while True:
                    table.push(np.arange(rows, rows + size), grads[:size])
                    rows += size
        digest, (log,) = table.digest(), cluster.data(FIRST).glob("log-*")
        written = log.stat().st_mtime_ns
        with pytest.raises(sw.MemoryLimitError):
            table.push(np.arange(rows, rows + 60_000), grads)
        assert log.stat().st_mtime_ns == written
        cluster.restart()
        assert table.digest() == digest


@pytest.mark.anyio
async def test_an_unknown_record_is_an_error(tmp_path):
    class Novel(Model, requests.Record[Done]):
        pass

    async with in_process(tmp_path / "data") as (_, node):
        with pytest.raises(sw.ShardwellError, match="Novel"):
            await node.pipeline.commit(Novel())
        assert node.pipeline.last_lsn == 0


def test_a_log_with_an_unknown_record_is_refused(tmp_path, monkeypatch):
    folder = DataDir(Disk(tmp_path), ShardPlace(0, ONE_SHARD))
    monkeypatch.setitem(entries._STORED_NAMES, NoOpRecord, "Novel")
    folder.log.append(entries.encode(entries.LogEntry(1, NoOpRecord())))
    with raises_code("unsupported_version", sw.InvalidInputError, match="'Novel'"):
        list(folder.recover())


@pytest.fixture
def merging(tmp_path):
    """Yield a shard whose checkpoint has rows of ones. All but 1,000 have since become twos."""
    with Durable(tmp_path, 1, has_wires=False) as cluster, sw.connect_sync(cluster.urls) as ps:
        table, keys = ps.create_table(sw.SparseSpec("big", 4, sw.Sum())), np.arange(MERGED_ROWS)
        table.set(keys, np.ones((keys.size, 4), "f4"))
        ps.save("ones")
        table.set(keys + 1000, np.full((keys.size, 4), 2, "f4"))
        yield cluster, ps


def first_column(ps):
    return ps.table("big").pull(np.arange(MERGED_ROWS + 1000))[:, 0].tolist()


def is_merging(cluster):
    tables = http.get(f"{cluster.urls[0]}/v1/shard").json()["tables"]
    return tables["big"]["generation"].endswith("-0")


@pytest.mark.slow
def test_other_tables_are_pushed_to_during_a_merge(merging):
    cluster, ps = merging
    other, pushes_within = ps.create_table(sw.SparseSpec("other", 1)), 0
    with ThreadPoolExecutor() as pool:
        loading = pool.submit(ps.load, "ones", merge=True)
        while not loading.done():
            had_begun = is_merging(cluster)
            other.push([1], [[1]])
            pushes_within += had_begun and is_merging(cluster)
        loading.result()
    assert pushes_within > 0
    assert first_column(ps) == [1] * MERGED_ROWS + [2] * 1000


@pytest.mark.slow
def test_a_merge_that_is_killed_half_way_is_finished(merging):
    cluster, ps = merging
    with ThreadPoolExecutor() as pool:
        pool.submit(http.post, f"{cluster.urls[0]}/v1/load", json={"name": "ones", "merge": True})
        wait_for(lambda: is_merging(cluster), pause_s=0)
        cluster.restart()
    cluster.wait_until_whole()
    wait_for(lambda: not is_merging(cluster))
    assert first_column(ps) == [1] * MERGED_ROWS + [2] * 1000


@pytest.mark.anyio
async def test_writes_to_other_tables_and_their_wait_for_the_disk_overlap(tmp_path, monkeypatch):
    syncs, sync, is_open = [], Disk.sync, threading.Event()
    async with in_process(tmp_path / "data", syncs_always=True) as (ps, _):
        tables = [await ps.create_table(sw.SparseSpec(f"t{n}", 1, sw.Sum())) for n in range(20)]
        monkeypatch.setattr(Disk, "sync", lambda *args: (syncs.append(is_open.wait()), sync(*args)))
        pushes = [asyncio.create_task(table.push([1], [[1]])) for table in tables]
        try:
            deadline = time.monotonic() + 30
            while sum(stats.rows for stats in (await ps.tables()).values()) < 20:
                assert time.monotonic() < deadline
                await asyncio.sleep(0.01)
            assert not any(push.done() for push in pushes)
            await tables[0].pull([1])
        finally:
            is_open.set()
        await asyncio.gather(*pushes)
        assert len(syncs) <= 2


@pytest.mark.slow
def test_log_files_are_reused_and_their_old_entries_never_come_back(tmp_path):
    with (
        Durable(tmp_path, 1, flags=["--snapshot-after=1MB"]) as cluster,
        sw.connect_sync(cluster.urls) as ps,
    ):
        table, pushes = ps.create_table(sw.SparseSpec("t", 64, sw.Sum(), sw.Zeros())), 0

        def is_reusing():
            nonlocal pushes
            table.push(range(200), np.ones((200, 64)))
            pushes += 1
            time.sleep(0.01)
            logs = list(cluster.data(FIRST).glob("log-*"))
            used = cluster.standing(FIRST)["log_bytes"]
            return len(logs) == 1 and 0 < used < 400_000 and logs[0].stat().st_size > used + 100_000

        wait_for(is_reusing, pause_s=0)
        cluster.restart()
        assert set(table.pull(range(200)).ravel()) == {pushes}
