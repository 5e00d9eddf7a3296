"""Compaction leaves the disk to pulls that miss, as far as the runs and their garbage allow."""

import asyncio

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shardwell as sw
from shardwell_server.shard.maintenance import SpillConfig, compactor, scheduler
from support.spill import evict_all, files_of, spilling

pytestmark = pytest.mark.anyio

SPEC = sw.SparseSpec("t", 16, sw.Sum(), sw.Zeros())
KEYS = np.arange(20_000)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


@pytest.fixture
async def paused(tmp_path, monkeypatch):
    """A table and its node, whose compaction is in a pause that never ends while pulls miss."""
    monkeypatch.setattr(scheduler, "_POLL_INTERVAL_S", 0.002)
    monkeypatch.setattr(compactor, "_BUSY_FOR_S", 1e9)
    monkeypatch.setattr(compactor, "_PAUSE_PER_WORK", 1e12)
    settings = SpillConfig(cache_bytes=8 << 20)
    async with spilling(tmp_path, spill=settings, has_duties=True) as (ps, node):
        table = await ps.create_table(SPEC)
        await flush(table, node, KEYS)
        await table.pull(KEYS[:1])
        yield table, node


async def flush(table, node, keys):
    await table.push(keys, np.ones((keys.size, 16)))
    await evict_all(node)


async def test_due_compactions_wait_while_pulls_miss(paused, tmp_path, monkeypatch):
    table, node = paused
    for number in range(12):
        await flush(table, node, KEYS[:1000] + KEYS.size + 1000 * number)
    await asyncio.sleep(0.1)
    assert len(files_of(tmp_path)) == 13 and node.status.describe().disk.backlog_bytes
    monkeypatch.setattr(compactor, "_BUSY_FOR_S", 0)
    await until(lambda: len(files_of(tmp_path)) == 1)
    assert_array_equal(await table.pull(np.arange(32_000)), np.ones((32_000, 16)))


async def test_too_many_runs_are_merged_all_the_same(paused, tmp_path):
    table, node = paused
    (oldest,) = files_of(tmp_path)
    for number in range(20):
        await flush(table, node, KEYS[:600] + KEYS.size + 600 * number)
    await until(lambda: len(files_of(tmp_path)) <= 16)
    assert oldest.exists()  # the cheap merge leaves it alone


async def test_too_many_old_records_are_dropped_all_the_same(paused, tmp_path):
    table, node = paused
    await flush(table, node, KEYS)
    await until(lambda: len(files_of(tmp_path)) == 1)
    assert_array_equal(await table.pull(KEYS), np.full((KEYS.size, 16), 2))
