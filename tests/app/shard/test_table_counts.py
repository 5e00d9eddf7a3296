"""A spilling shard's budgets are for the shard, however many tables share them."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shardwell as sw
from shardwell.protocol.limits import TABLES_MAX
from shardwell_server.shard.maintenance import SpillConfig
from support.shards import Shards, peak_bytes, wait_for
from support.spill import evict_all, files_of, spilling

LIMIT = 400 << 20


@pytest.mark.slow
def test_a_spilling_shard_follows_a_release_that_changes_all_of_26_tables(tmp_path):
    keys, store = np.arange(2500), tmp_path / "store"
    flags = ["--read-only", "--channel=prod", "--spill", f"--max-memory={LIMIT}"]
    with sw.connect_sync("local", checkpoints=store) as ps:
        tables = [ps.create_table(sw.SparseSpec(f"t{n}", 1024, sw.Sum())) for n in range(26)]
        for name, base, value in [("monday", None, 1), ("tuesday", "monday", 2)]:
            for table in tables:
                table.set(keys, np.full((keys.size, 1024), value, np.float32))
            ps.save(name, base=base)
        for table in tables:
            ps.drop_table(table.spec.name)
        ps.publish("monday")
        with (
            Shards(1, store, [*flags, f"--data-dir={tmp_path}/data"]) as shards,
            sw.connect_sync(shards.url) as reader,
        ):
            ps.publish("tuesday")

            def is_served():
                standing = reader.shards()[0].standing
                assert standing.problem is None
                return standing.version == "tuesday"

            wait_for(is_served, pause_s=0.2)
            rows = reader.pull({f"t{n}": keys[::50] for n in range(26)})
            assert set(np.concatenate(list(rows.values())).flat) == {2}
            assert peak_bytes(shards.processes[0]) < LIMIT


@pytest.mark.slow
def test_a_spilling_shard_takes_the_most_tables_that_a_cluster_may_have(tmp_path):
    """A shard of this size takes them without --spill, too."""
    flags = ["--spill", "--max-memory=512Mi", "--fsync=second", f"--data-dir={tmp_path}"]
    with Shards(1, flags=flags) as shards, sw.connect_sync(shards.url) as ps:
        for n in range(TABLES_MAX):
            table = ps.create_table(sw.SparseSpec(f"t{n}", 4))
            table.set(range(20), np.full((20, 4), n))
        for start in range(0, 30_000_000, 100_000):
            table.set(np.arange(start + 20, start + 100_020), np.ones((100_000, 4), np.float32))
            if ps.shards()[0].disk.rows_on_disk:
                break
        assert ps.shards()[0].disk.rows_on_disk
        for n in range(0, TABLES_MAX, 93):
            assert_array_equal(ps.table(f"t{n}").pull(range(20)), np.full((20, 4), n))
        assert peak_bytes(shards.processes[0]) < 512 << 20


@pytest.mark.anyio
async def test_checking_the_budgets_takes_as_many_calls_with_ten_times_the_tables(tmp_path):
    async def calls_of_a_check():
        maintenance, calls = node.shard.storage.maintenance, []
        await evict_all(node)
        await maintenance.enforce_limits()
        node.shard.catalog.tables["t0"].caches[0].plan_compactions()  # as after a flush
        sys.setprofile(lambda *event: calls.append(event[1]))
        try:
            await maintenance.enforce_limits()
            maintenance.write_refusal()
            maintenance.wants_snapshot(0)
            maintenance.describe(0)
        finally:
            sys.setprofile(None)
        return len(calls)

    async with spilling(tmp_path, spill=SpillConfig(1 << 30, 1 << 20)) as (ps, node):
        counts = []
        for numbers in (range(6), range(6, 60)):
            for n in numbers:
                await (await ps.create_table(sw.SparseSpec(f"t{n}", 4))).set([1], np.ones((1, 4)))
            counts.append(await calls_of_a_check())
        assert counts[1] == counts[0]


@pytest.mark.anyio
async def test_the_totals_follow_tables_that_come_and_go(tmp_path):
    rng, rows = np.random.default_rng(0), {}
    async with spilling(tmp_path, spill=SpillConfig(cache_bytes=20_000)) as (ps, node):
        for _ in range(40):
            if (name := f"t{rng.integers(5)}") in rows and rng.random() < 0.4:
                await ps.drop_table(name)
                del rows[name]
            else:
                table = await ps.create_table(sw.SparseSpec(name, 8))
                start, rows[name] = rows.get(name, 0), rows.get(name, 0) + 300
                await table.set(range(start, start + 300), np.ones((300, 8)))
            use, maintenance = (await ps.shards())[0].disk, node.shard.storage.maintenance
            assert use.rows_in_memory + use.rows_on_disk == sum(rows.values())
            await maintenance.disk_budget.delete_obsolete_files()
            on_disk_bytes = sum(path.stat().st_size for path in files_of(tmp_path))
            assert maintenance.cache_budget.sizes.file_bytes() == on_disk_bytes
