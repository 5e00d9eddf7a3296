"""With a cache of a few hundred rows, every answer is that of a shard that has all in memory."""

import asyncio

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shardwell as sw
from shardwell.protocol import optimizers
from shardwell.protocol.specs import GeoSpec, PaddleSpec
from shardwell_server.shard import maintenance, row_loader
from shardwell_server.shard.maintenance import cache_budget, evictor
from shardwell_server.storage.lsm import runs
from support.spill import do_step, evict_all, facts_of, files_of, scanned, spilling

pytestmark = pytest.mark.anyio

COUNTS = sw.Counts(0.8, min_score=0.15, max_idle=3)
KINDS = {
    "plain": sw.SparseSpec("t", 5, sw.Adam(0.1)),
    "wide": sw.SparseSpec("t", 1100, sw.SGD(0.1)),
    "float16": sw.SparseSpec("t", 7, sw.RowWiseAdaGrad(0.1), dtype="float16"),
    "bfloat16": sw.SparseSpec("t", 8, sw.SGD(0.1), dtype="bfloat16", counts=COUNTS),
    "admitted": sw.SparseSpec("t", 4, sw.AdaGrad(0.1), counts=COUNTS, admission=sw.AdmitByCount(2)),
    "geo": GeoSpec("t", 3, sw.SGD(0.1)),
    "paddle": PaddleSpec(
        "t", 6, counts=COUNTS, embedx_threshold=1.5, admission=sw.AdmitByProbability(0.7)
    ),
}
SPARSE_OPTIMIZERS = [
    *(sw.SGD, sw.AdaGrad, sw.RowWiseAdaGrad, sw.Adam, sw.AdamW, sw.Ftrl, sw.Sum),
    *(optimizers.PaddleSGD, optimizers.PaddleAdaGrad, optimizers.PaddleAdaGradV2),
    *(optimizers.PaddleStdAdaGrad, optimizers.PaddleAdam, optimizers.PaddleSharedAdam),
]


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    """Give small tables many slices, and read them in many windows."""
    monkeypatch.setattr(cache_budget, "_STEP_BYTES_MIN", 24_000)
    monkeypatch.setattr(cache_budget, "_SLICE_BYTES_MIN", 100_000)
    monkeypatch.setattr(runs, "WINDOW_BYTES", 16_000)
    monkeypatch.setattr(row_loader, "_PART_KEYS", 100)


@pytest.fixture
async def plain(tmp_path):
    async with sw.connect("local", checkpoints=tmp_path / "plain") as ps:
        yield ps


async def do_steps(table, model, steps, key_count=3000):
    for step in steps:
        assert await do_step(table, step, key_count) == await do_step(model, step, key_count), step
    assert await facts_of(table) == await facts_of(model)


@pytest.mark.parametrize("kind", KINDS)
async def test_every_kind_of_table_keeps_its_bits_through_restarts(kind, plain, tmp_path):
    model, data = await plain.create_table(KINDS[kind]), tmp_path / "data"
    key_count = 30 if kind == "wide" else 3000
    for start in (0, 25):
        async with spilling(data) as (ps, node):
            table = await ps.create_table(KINDS[kind])
            assert await facts_of(table) == await facts_of(model)
            await do_steps(table, model, range(start, start + 15), key_count)
            await node.snapshotter.take_snapshot()
            await do_steps(table, model, range(start + 15, start + 25), key_count)
            for own, expected in zip(await scanned(table), await scanned(model), strict=True):
                assert_array_equal(own, expected)
            use, described = node.status.describe().disk, await table.describe(seconds=60)
            assert described.norms == (await model.describe(seconds=60)).norms
    assert use.rows_on_disk > use.rows_in_memory


async def test_every_optimizer_keeps_its_bits_when_tables_share_requests(plain, tmp_path):
    specs = [sw.SparseSpec(f"t{n}", 3, each()) for n, each in enumerate(SPARSE_OPTIMIZERS)]
    specs += [KINDS["admitted"], sw.DenseSpec("dense", (70,), sw.Adam())]

    async def train(ps):
        tables, rng = [await ps.create_table(spec) for spec in specs], np.random.default_rng(0)
        for _ in range(5):
            keys = {spec.name: rng.integers(600, size=300) for spec in specs[:-1]}
            rows = await ps.pull(keys | {"dense": None})
            grads = {name: (own, rows[name] - 1) for name, own in keys.items()}
            await ps.push(grads | {"dense": rows["dense"] - 1})
        return [await table.digest() for table in tables]

    async with spilling(tmp_path / "data") as (ps, node):
        assert await train(ps) == await train(plain)
        assert all(
            each.caches[-1].cold_rows for each in list(node.shard.catalog.tables.values())[:-1]
        )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "paddle"])
async def test_saves_loads_and_merges_go_both_ways(kind, plain, tmp_path):
    model = await plain.create_table(KINDS[kind])
    async with spilling(tmp_path / "data", tmp_path / "own") as (ps, _):
        table = await ps.create_table(KINDS[kind])
        for number in range(3):
            await do_steps(table, model, range(7 * number, 7 * number + 7))
            base = f"save-{number - 1}" if number else None
            saved, expected = [await each.save(f"save-{number}", base=base) for each in (ps, plain)]
            assert saved.tables == expected.tables
            assert saved.bytes == pytest.approx(expected.bytes, abs=5000)
        async with sw.connect("local", checkpoints=tmp_path / "own") as other:
            await other.load("save-2")
            assert await facts_of(await other.table("t")) == await facts_of(model)
        for options in ({"merge": True, "weights_only": True}, {"merge": True}, {}):
            await do_steps(table, model, range(40, 44))
            for each in (ps, plain):
                await each.load_table("t", "save-1", **options)
            table, model = await ps.table("t"), await plain.table("t")
            assert await facts_of(table) == await facts_of(model)


async def test_an_incremental_save_has_only_the_changes_wherever_they_lie(tmp_path):
    async with spilling(tmp_path / "data", tmp_path / "own") as (ps, node):
        table = await ps.create_table(sw.SparseSpec("t", 64, sw.Sum()))
        await table.push(range(3000), np.ones((3000, 64)))
        await ps.save("first")
        await table.push(range(1000), np.ones((1000, 64)))
        await evict_all(node)
        await node.snapshotter.take_snapshot()
        assert (await ps.save("second", base="first")).bytes == pytest.approx(264_000, rel=0.02)
    # The dirty epochs on disk are those of the previous process.
    async with spilling(tmp_path / "data", tmp_path / "own") as (ps, node):
        table = await ps.table("t")
        await ps.save("third")
        await table.pull(range(50))
        await table.push(range(2000, 2100), np.ones((100, 64)))
        assert (await ps.save("fourth", base="third")).bytes == pytest.approx(26_400, rel=0.1)


@pytest.mark.slow
async def test_writers_saves_and_snapshots_overlap_with_eviction_and_compaction(plain, tmp_path):
    """Each writer has its own keys, so the result does not depend on how they interleave."""

    async def write(table, rank):
        rng = np.random.default_rng(rank)
        for step in range(10):
            keys = rng.integers(800, size=150) * 4 + rank
            await table.push(keys, await table.pull(keys) - step)
            await table.delete(keys[: 30 * (step % 2)])

    model = await plain.create_table(KINDS["plain"])
    async with spilling(tmp_path / "data", has_duties=True) as (ps, node):
        table = await ps.create_table(KINDS["plain"])
        writing = asyncio.gather(*(write(table, rank) for rank in range(4)))
        while not writing.done():
            await asyncio.gather(node.snapshotter.take_snapshot(), table.warm(range(3200)))
        await writing
        await asyncio.gather(*(write(model, rank) for rank in range(4)))
        assert await facts_of(table) == await facts_of(model)
    async with spilling(tmp_path / "data") as (ps, _):
        assert await facts_of(await ps.table("t")) == await facts_of(model)


@pytest.mark.parametrize("kind", ["plain", "admitted"])
async def test_a_digest_is_of_one_instant_whatever_follows(kind, plain, tmp_path):
    model = await plain.create_table(KINDS[kind])
    async with spilling(tmp_path / "data") as (ps, node):
        table = await ps.create_table(KINDS[kind])
        await do_steps(table, model, range(20))
        expected, own = await model.digest(), node.shard.catalog.tables["t"]
        steps = node.shard.run_steps("digest", own, own.digest_steps(None))
        await do_steps(table, model, range(20, 40))
        await ps.drop_table("t")
        await node.snapshotter.take_snapshot()
        assert f"{sum([term async for term in steps]) % 2**64:016x}" == expected
        del own, steps
        await node.shard.storage.maintenance.disk_budget.delete_obsolete_files()
        assert not files_of(tmp_path / "data")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "paddle"])
async def test_a_folder_is_switched_on_and_off(kind, plain, tmp_path):
    model, data = await plain.create_table(KINDS[kind]), tmp_path / "data"
    for number, is_on in enumerate([False, True, False, True]):
        async with spilling(data, **({} if is_on else {"spill": None})) as (ps, node):
            table = await ps.create_table(KINDS[kind])
            await do_steps(table, model, range(20 * number, 20 * number + 14))
            await node.snapshotter.take_snapshot()
            assert bool(files_of(data)) == is_on
            await do_steps(table, model, range(20 * number + 14, 20 * number + 20))


@pytest.mark.parametrize("keys", [300, 3000])
async def test_a_pull_that_has_to_read_the_disk_is_counted_once(keys, tmp_path):
    async with spilling(tmp_path) as (ps, node):
        table = await ps.create_table(KINDS["plain"])
        await table.push(range(keys), np.ones((keys, 5)))
        await evict_all(node)
        await table.pull(range(2 * keys))
        found, info = await table.describe(), node.status.describe()
    assert (found.pulled, found.missing_share, info.keys_pulled) == (2 * keys, 0.5, 2 * keys)
    assert keys <= info.disk.keys_missed < 1.1 * keys


async def test_a_pull_never_waits_for_an_eviction_that_is_failing(tmp_path, monkeypatch):
    async with spilling(tmp_path) as (ps, node):
        table = await ps.create_table(KINDS["plain"])
        await table.set(range(3000), rows := np.arange(15_000).reshape(-1, 5))
        await evict_all(node)
        monkeypatch.setattr(evictor.Evictor, "is_stuck", True)
        monkeypatch.setattr(
            maintenance.LsmMaintenance, "enforce_limits", lambda _: asyncio.Event().wait()
        )
        assert_array_equal(await asyncio.wait_for(table.pull(range(3000)), 30), rows)
        assert node.status.describe().disk.rows_in_memory == 0
