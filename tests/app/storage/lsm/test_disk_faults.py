"""Damaged, missing, slow and full disks under a shard that spills."""

import asyncio
import errno
import os
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shardwell as sw
from shardwell.protocol.errors import DiskFullError
from shardwell_server.shard.maintenance import SpillConfig
from shardwell_server.storage.lsm import snapshot
from shardwell_server.wal import direct_disk
from support.errors import raises_code
from support.spill import HastyDisk, evict_all, files_of, scanned, spilling

pytestmark = pytest.mark.anyio

SPEC = sw.SparseSpec("t", 16, sw.Sum(), sw.Uniform(5, 6))
KEYS = np.arange(2000)


def rows_of(keys):
    return np.repeat(np.asarray(keys, "f4")[:, None], 16, axis=1)


async def on_disk(ps, node, spec=SPEC):
    table = await ps.create_table(spec)
    await table.set(KEYS, rows_of(KEYS))
    await evict_all(node)
    return table


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


DAMAGE = {
    "a bit": lambda path: overwrite(path, 4096 + 99, bytes([path.read_bytes()[4096 + 99] ^ 1])),
    "zeros": lambda path: overwrite(path, 4096, bytes(4096)),
    "another block": lambda path: overwrite(path, 4096, path.read_bytes()[:4096]),
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_damaged_block_is_named_and_never_a_wrong_or_fresh_row(damage, tmp_path):
    async with spilling(tmp_path / "data", tmp_path / "store") as (ps, node):
        table = await on_disk(ps, node)
        await ps.save("good")
        (path,), records = files_of(tmp_path / "data"), node.pipeline.last_lsn
        DAMAGE[damage](path)
        calls = [
            *(table.pull(KEYS), table.contains(KEYS), table.digest(), anext(table.scan())),
            *(table.push(KEYS, rows_of(KEYS)), table.set(KEYS, rows_of(KEYS)), table.delete(KEYS)),
        ]
        for call in [*calls, ps.save("bad")]:
            with pytest.raises(DiskFullError, match=f"block 1 of {path.name} .* is damaged"):
                await call
        assert node.pipeline.last_lsn == records
        lost = 0
        for key in KEYS[:200]:
            try:
                assert_array_equal(await table.pull([key]), rows_of([key]))
            except DiskFullError:
                lost += 1
        assert 0 < lost < 20
        await ps.load("good")
        assert_array_equal(await (await ps.table("t")).pull(KEYS), rows_of(KEYS))


@pytest.mark.parametrize("way_out", ["load", "drop"])
async def test_a_shrink_that_cannot_end_does_not_block_the_way_out(way_out, tmp_path):
    spec = SPEC.with_changes({"counts": sw.Counts(0.5)})
    async with spilling(tmp_path / "data", tmp_path / "store") as (ps, node):
        table = await on_disk(ps, node, spec)
        await ps.save("good")
        DAMAGE["zeros"](files_of(tmp_path / "data")[0])
        for call in (table.shrink(min_score=1), ps.load("good", merge=True)):
            with pytest.raises(sw.PartialWriteError, match="is damaged"):
                await call
        if way_out == "load":
            await ps.load("good")
        else:
            await ps.drop_table("t")
            await on_disk(ps, node, spec)
        await node.coordinator.transactions.finish_pending()
        assert node.coordinator.transactions.pending == []
        assert_array_equal(await (await ps.table("t")).pull(KEYS), rows_of(KEYS))


async def test_a_large_pull_reads_each_block_about_once_and_names_a_damaged_one(tmp_path):
    keys = np.arange(50_000)
    async with spilling(tmp_path, spill=SpillConfig(cache_bytes=1 << 25)) as (ps, node):
        table = await ps.create_table(SPEC)
        await table.set(keys, rows_of(keys))
        await evict_all(node)
        assert_array_equal(await table.pull(keys), rows_of(keys))
        (path,) = files_of(tmp_path)
        assert 0.9 < node.shard.storage.folder.blocks_read / (path.stat().st_size / 4096) < 1.1
        await evict_all(node)
        DAMAGE["zeros"](path)
        with pytest.raises(DiskFullError, match=f"block 1 of {path.name}"):
            await table.pull(keys)


async def test_compaction_continues_around_a_damaged_run(tmp_path):
    async with spilling(tmp_path) as (ps, node):
        table = await on_disk(ps, node)
        DAMAGE["zeros"](files_of(tmp_path)[0])
        for start in range(10_000, 22_000, 400):
            # The run's filter lets a few new keys through, and one may lead to the damaged block.
            with suppress(DiskFullError):
                await table.set(keys := np.arange(start, start + 400), rows_of(keys))
            await evict_all(node)
        assert (await table.stats()).rows >= KEYS.size + 15 * 400
        assert node.failures["disk_failed"] == 1
        assert len(files_of(tmp_path)) <= 11
        with pytest.raises(DiskFullError, match="block 1 of"):
            await table.digest()


@pytest.mark.parametrize("spill", [{}, {"spill": None}], ids=["on", "off"])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (
            lambda path: overwrite(path, path.stat().st_size - 4096, b"x" * 8),
            "index of rows-.*damaged",
        ),
        (lambda path: os.truncate(path, 8192), "index of rows-.* is damaged"),
        (lambda path: path.unlink(), "index of rows-.* is damaged"),
    ],
)
async def test_a_start_names_a_file_that_is_not_whole(damage, cause, spill, tmp_path):
    async with spilling(tmp_path) as (ps, node):
        await on_disk(ps, node)
        await (await ps.create_table(SPEC.with_changes({"name": "other"}))).set([1], rows_of([1]))
        await node.snapshotter.take_snapshot()
    (path,) = files_of(tmp_path)
    damage(path)
    if not path.exists():  # it may yet be put back, so nothing is given up until the operator says
        with pytest.raises(DiskFullError, match=f"{path.name} .* No such file.* an empty file"):
            async with spilling(tmp_path, **spill):
                pass
        path.touch()
    async with spilling(tmp_path, **spill) as (ps, _):
        with raises_code("table_lost", sw.ClusterError, match=cause):
            await ps.table("t")
        assert_array_equal(await (await ps.table("other")).pull([1]), rows_of([1]))


async def test_a_newer_format_is_refused_and_left_alone(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(snapshot, "VERSION", 2)
        async with spilling(tmp_path) as (ps, node):
            await on_disk(ps, node)
            await node.snapshotter.take_snapshot()
    with pytest.raises(sw.InvalidInputError, match="written by a newer Shardwell"):
        async with spilling(tmp_path):
            pass
    assert files_of(tmp_path)


async def test_a_snapshot_copies_the_rows_of_a_file_that_somebody_deleted(tmp_path):
    async with spilling(tmp_path) as (ps, node):
        digest = await (await on_disk(ps, node)).digest()
        files_of(tmp_path)[0].unlink()
        await node.snapshotter.take_snapshot()
    async with spilling(tmp_path) as (ps, _):
        assert await (await ps.table("t")).digest() == digest


async def test_a_restart_reads_only_what_the_log_touches_and_drops_unlisted_files(tmp_path):
    roomy = SpillConfig(cache_bytes=1 << 20)
    async with spilling(tmp_path, spill=roomy) as (ps, node):
        table = await on_disk(ps, node)
        await table.push(KEYS[:500], rows_of(KEYS[:500]))
        await node.snapshotter.take_snapshot()
        listed = files_of(tmp_path)
        await table.push([1999], rows_of([1]))
        await evict_all(node)
        assert files_of(tmp_path) != listed
    async with spilling(tmp_path, spill=roomy) as (ps, node):
        assert (node.shard.storage.folder.blocks_read, files_of(tmp_path)) == (1, listed)
        assert node.status.describe().disk.rows_in_memory == 501
        assert_array_equal(await (await ps.table("t")).pull([3, 1999]), rows_of([6, 2000]))


class GatedDisk(HastyDisk):
    """The first read of blocks has its data, and then waits to be let through."""

    def __init__(self, path):
        super().__init__(path)
        self.is_waiting, self.gate = threading.Event(), threading.Event()

    def read_blocks(self, *arguments):
        super().read_blocks(*arguments)
        if not self.is_waiting.is_set():
            self.is_waiting.set()
            assert self.gate.wait(60)


async def held_up(node, call):
    task = asyncio.ensure_future(call)
    assert await asyncio.to_thread(node.shard.storage.folder.disk.is_waiting.wait, 60)
    return task


@pytest.mark.parametrize("slow", ["pull", "push"])
async def test_a_slow_read_holds_up_no_request_whose_rows_are_in_memory(slow, tmp_path):
    async with spilling(tmp_path, kind=GatedDisk) as (ps, node):
        table = await on_disk(ps, node)
        call = table.pull([7]) if slow == "pull" else table.push([7], rows_of([1]))
        task = await held_up(node, call)
        await table.set([-1], rows_of([2]))
        await table.push([-1], rows_of([3]))
        assert_array_equal(await table.pull([-1]), rows_of([5]))
        assert not task.done()
        node.shard.storage.folder.disk.gate.set()
        await task
        assert_array_equal(await table.pull([7]), rows_of([7 + (slow == "push")]))


class WatchedDisk(HastyDisk):
    """No read of rows ends before `meanwhile` has."""

    meanwhile = None

    def read(self, *arguments):
        self.meanwhile and self.meanwhile()
        return super().read(*arguments)

    def read_blocks(self, *arguments):
        self.meanwhile and self.meanwhile()
        super().read_blocks(*arguments)


JOBS = {
    "delete": lambda ps, table: table.delete(KEYS[::2]),
    "scan": lambda ps, table: scanned(table),
    "describe": lambda ps, table: table.describe(seconds=60),
    "shrink": lambda ps, table: table.shrink(),
    "digest": lambda ps, table: table.digest(),
    "save": lambda ps, table: ps.save("later"),
    "merge": lambda ps, table: ps.load_table("t", "first", merge=True),
}


@pytest.mark.parametrize("job", JOBS)
async def test_no_job_reads_the_disk_while_it_holds_up_the_table(job, tmp_path):
    roomy, loop, was_free = SpillConfig(cache_bytes=8 << 20), asyncio.get_running_loop(), []

    async def take_turn():
        with suppress(TimeoutError):
            async with asyncio.timeout(2), node.shard.locks.write_lock(frozenset(["t"])):
                return True
        return False

    async with spilling(tmp_path / "data", tmp_path / "own", roomy, kind=WatchedDisk) as (ps, node):
        table = await ps.create_table(SPEC.with_changes({"counts": sw.Counts(0.5)}))
        await table.push(KEYS, rows_of(KEYS))
        await ps.save("first")
        await evict_all(node)
        node.shard.storage.folder.disk.meanwhile = lambda: was_free.append(
            asyncio.run_coroutine_threadsafe(take_turn(), loop).result()
        )
        await JOBS[job](ps, table)
    assert was_free and all(was_free)


@pytest.mark.parametrize("flushes", [0, 1, 20])
async def test_a_slow_read_never_brings_back_an_older_row(flushes, tmp_path):
    async with spilling(tmp_path, kind=GatedDisk) as (ps, node):
        table = await on_disk(ps, node)
        task = await held_up(node, table.warm([7, 8, 9]))
        await table.push([7], rows_of([100]))
        await table.delete([8])
        for number in range(flushes):
            await table.set([5000 + number], rows_of([0]))
            await evict_all(node)
        node.shard.storage.folder.disk.gate.set()
        await task
        assert_array_equal(await table.pull([7, 8, 9], missing="zeros"), rows_of([107, 0, 9]))
        assert (await table.stats()).rows == 1999 + flushes


async def test_a_write_that_waited_for_the_disk_does_not_pass_a_resize_fence(tmp_path):
    async with spilling(tmp_path, kind=GatedDisk) as (ps, node):
        table = await on_disk(ps, node)
        task, records = await held_up(node, table.push([7], rows_of([1]))), node.pipeline.last_lsn
        node.shard.ownership.throttle.block_all()
        node.shard.storage.folder.disk.gate.set()
        await asyncio.wait([task], timeout=0.5)
        assert node.pipeline.last_lsn == records
        node.shard.ownership.throttle.unblock_all()
        await task
        assert_array_equal(await table.pull([7]), rows_of([8]))


async def test_warm_brings_rows_in_and_stores_nothing_new(tmp_path):
    async with spilling(tmp_path) as (ps, node):
        table = await on_disk(ps, node)
        await table.warm([*range(100), 123_456])
        missed = node.status.describe().disk.keys_missed
        assert_array_equal(await table.pull(range(100)), rows_of(range(100)))
        use = node.status.describe().disk
        assert (use.rows_in_memory, use.rows_on_disk, use.keys_missed) == (100, 1900, missed)


async def test_the_rows_in_use_stay_in_memory(tmp_path):
    async with spilling(tmp_path) as (ps, node):
        table = await on_disk(ps, node)
        for start in range(100, 2000, 50):
            before = node.status.describe().disk.keys_missed
            await table.pull(range(50))
            assert start == 100 or node.status.describe().disk.keys_missed == before
            await table.pull(range(start, start + 50))


async def test_blocks_are_read_one_by_one_where_there_is_no_aio(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "no such call")

    monkeypatch.setattr(direct_disk, "_call", refuse)
    async with spilling(tmp_path) as (ps, node):
        assert_array_equal(await (await on_disk(ps, node)).pull(KEYS), rows_of(KEYS))


class SmallDisk(HastyDisk):
    """It tells nothing of how full it is, until a write of rows fails."""

    is_full = False

    def write(self, file, parts, offset):
        if self.is_full and "rows-" in Path(f"/proc/self/fd/{file}").readlink().name:
            raise OSError(errno.ENOSPC, "No space left on device")
        super().write(file, parts, offset)


async def test_a_flush_that_finds_no_room_loses_nothing_and_stops_writes(tmp_path):
    async with spilling(tmp_path / "data", tmp_path / "store", kind=SmallDisk) as (ps, node):
        table, disk = await on_disk(ps, node), node.shard.storage.folder.disk
        disk.is_full, expected = True, rows_of(KEYS)
        await table.push(KEYS[:1000], rows_of(KEYS[:1000]))
        expected[:1000] *= 2
        with pytest.raises(DiskFullError, match="the disk is full"):
            await table.push(KEYS, rows_of(KEYS))
        assert_array_equal(await table.pull(KEYS), expected)
        assert node.status.describe().disk.rows_in_memory == 1000
        assert await table.delete(KEYS[-10:]) == 10
        assert (await ps.save("full")).tables == {"t": 1990}
        assert len(files_of(tmp_path / "data")) == 1
        disk.is_full = False
        await node.shard.storage.maintenance.enforce_limits()  # as background work would
        await table.push([1], rows_of([1]))


async def until_under(data, size_bytes):
    """Wait for background compaction, which frees space only while the disk is short of it."""
    async with asyncio.timeout(120):
        while True:
            with suppress(FileNotFoundError):
                if sum(path.stat().st_size for path in files_of(data)) <= size_bytes:
                    return
            await asyncio.sleep(0.05)


@pytest.mark.slow
async def test_max_disk_refuses_writes_and_leaves_room_to_shrink_delete_and_save(tmp_path):
    limit, data = 2 << 20, tmp_path / "data"
    settings = SpillConfig(limit, 100_000)
    async with spilling(data, tmp_path / "store", settings, has_duties=True) as (ps, node):
        table, held = await ps.create_table(SPEC.with_changes({"counts": sw.Counts(0.5)})), 0
        with pytest.raises(DiskFullError, match="--max-disk") as refusal:
            while held < 100_000:
                await table.push(np.arange(held, held + 1000), np.ones((1000, 16)))
                held += 1000
                if held % 5000 == 0:
                    await node.snapshotter.take_snapshot()
                assert node.status.describe().disk.used_bytes <= limit
        assert refusal.value.code == "disk_full"
        assert held * 100 > 0.6 * limit
        assert (await ps.save("full")).tables == {"t": held}
        assert await table.shrink() == 0
        assert await table.delete(range(held // 2)) == held // 2
        for start in range(0, held // 4, 500):
            await table.push(np.arange(start, start + 500), np.ones((500, 16)))
        await until_under(data, limit)


def hurry_maintenance(monkeypatch):
    for interval in (
        "shard.maintenance.scheduler._POLL_INTERVAL_S",
        "shard.maintenance.compactor._SNAPSHOT_POLL_S",
        "wal.snapshots._POLL_INTERVAL_S",
    ):
        monkeypatch.setattr(f"shardwell_server.{interval}", 0.005)


async def filled_up(table, start=0):
    with pytest.raises(DiskFullError, match="--max-disk"):
        for held in range(start, 500_000, 2000):
            await table.set(keys := np.arange(held, held + 2000), rows_of(keys))
    return held


@pytest.mark.slow
@pytest.mark.parametrize("cache_bytes", [2 << 20, 10 << 20, 40 << 20])
async def test_a_shrink_fits_a_full_disk_whatever_is_only_in_the_cache(
    tmp_path, monkeypatch, cache_bytes
):
    hurry_maintenance(monkeypatch)
    settings = SpillConfig(limit := 16 << 20, cache_bytes)
    async with spilling(tmp_path, spill=settings, has_duties=True) as (ps, node):
        table = await ps.create_table(SPEC.with_changes({"counts": sw.Counts(0.5)}))
        held = await filled_up(table)
        assert 0.6 * limit < held * 100 < limit
        assert await table.shrink() == 0
        await evict_all(node)
        assert node.status.describe().disk.used_bytes <= limit
        assert await table.delete(range(held // 2)) == held // 2
        assert 1.3 * held < await filled_up(table, held) < 1.7 * held
        assert_array_equal(await table.pull(keys := np.arange(held // 2, held)), rows_of(keys))


@pytest.mark.slow
async def test_nothing_waits_for_the_files_that_a_long_save_keeps(tmp_path, monkeypatch):
    monkeypatch.setattr("shardwell_server.shard.maintenance.compactor._SNAPSHOT_WAIT_S", 10_000)
    settings, keys = SpillConfig(limit := 4 << 20, 200_000), np.arange(25_000)
    async with spilling(tmp_path, spill=settings, has_duties=True) as (ps, node):
        table = await ps.create_table(SPEC)
        for part in np.split(keys, 25):
            await table.set(part, rows_of(part))
        async with node.pipeline.block_writes():
            saving = node.shard.catalog.tables["t"].digest_steps(None)
        async with asyncio.timeout(120):
            for part in np.split(keys, 25) * 3:
                with suppress(DiskFullError):
                    await table.set(part, rows_of(part))
                assert_array_equal(await table.pull(part[::-9]), rows_of(part[::-9]))
        assert 0.9 * limit < node.status.describe().disk.used_bytes <= limit
        del saving


class MeasuredDisk(HastyDisk):
    """It remembers the most that the files of rows ever took."""

    peak_bytes = 0

    def write(self, file, parts, offset):
        super().write(file, parts, offset)
        with suppress(FileNotFoundError):
            size_bytes = sum(path.stat().st_size for path in files_of(self.path))
            self.peak_bytes = max(self.peak_bytes, size_bytes)


@pytest.mark.slow
@pytest.mark.parametrize(("table_count", "cache_bytes"), [(1, 8 << 20), (3, 500_000)])
async def test_max_disk_holds_at_every_write_of_a_full_shard(
    tmp_path, monkeypatch, table_count, cache_bytes
):
    hurry_maintenance(monkeypatch)
    settings, rng = SpillConfig(limit := 4 << 20, cache_bytes), np.random.default_rng(0)
    options = {"spill": settings, "kind": MeasuredDisk, "has_duties": True}
    counted = SPEC.with_changes({"counts": sw.Counts(0.5)})
    async with spilling(tmp_path, **options) as (ps, node):
        specs = [counted.with_changes({"name": f"t{n}"}) for n in range(table_count)]
        tables, held = [await ps.create_table(spec) for spec in specs], 0
        with pytest.raises(DiskFullError):
            while held < 100_000:
                for table in tables:
                    await table.set(keys := np.arange(held, held + 500), rows_of(keys))
                held += 500
        for table in tables:
            await table.shrink()
            await table.delete(range(held // 4))
        saving = node.shard.catalog.tables["t0"].digest_steps(None)  # which pins files for a while
        for step in range(60):
            saving = saving if step < 20 else None
            keys = np.unique(rng.integers(held // 4, held, size=500))
            with suppress(DiskFullError):
                await tables[step % table_count].set(keys, rows_of(keys))
        await evict_all(node)
        await tables[0].set([held - 1], rows_of([held - 1]))
        assert 0.7 * limit < node.shard.storage.folder.disk.peak_bytes <= limit
    async with spilling(tmp_path, **options) as (ps, node):
        assert node.shard.storage.folder.disk.peak_bytes <= limit
        keys = np.arange(held // 4, held, 7)
        assert_array_equal(await (await ps.table("t0")).pull(keys), rows_of(keys))


@pytest.mark.slow
async def test_files_that_are_over_max_disk_at_a_start_can_be_brought_under_it(tmp_path):
    async with spilling(tmp_path, spill=SpillConfig(2 << 20, 100_000), has_duties=True) as (
        ps,
        node,
    ):
        held = await filled_up(await ps.create_table(SPEC))
        await node.snapshotter.take_snapshot()
    async with spilling(tmp_path, spill=SpillConfig(1 << 20, 100_000), has_duties=True) as (
        ps,
        node,
    ):
        table = await ps.table("t")
        with pytest.raises(DiskFullError, match="--max-disk"):
            await table.set([0], rows_of([0]))
        assert await table.delete(range(2000, held)) == held - 2000
        await until_under(tmp_path, 1 << 20)
        async with asyncio.timeout(120):  # a failed eviction is retried after a pause
            while node.status.describe().disk.refusal:
                await asyncio.sleep(0.05)
        await table.set([0], rows_of([0]))
        assert_array_equal(await table.pull(KEYS), rows_of(KEYS))


@pytest.mark.slow
async def test_steady_churn_takes_at_most_twice_the_rows_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr("shardwell_server.shard.maintenance.cache_budget._SLICE_BYTES_MIN", 200_000)
    settings, count, used = SpillConfig(cache_bytes=200_000), 20_000, []
    async with spilling(tmp_path, spill=settings) as (ps, node):
        table, rng = await ps.create_table(SPEC), np.random.default_rng(0)
        for step in range(30):
            keys = np.arange(2000) + 2000 * step if step < 10 else rng.integers(count, size=2000)
            await table.push(keys, np.ones((2000, 16)))
            while await node.shard.storage.maintenance.compactor.compact_next(is_disk_low=False):
                pass
            if node.shard.storage.maintenance.wants_snapshot(0):
                await node.snapshotter.take_snapshot()
            used.append(sum(path.stat().st_size for path in files_of(tmp_path)))
        assert max(used[10:]) < 2 * count * (8 + 4 * 16)
