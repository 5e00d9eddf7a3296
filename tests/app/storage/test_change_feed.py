"""A change feed reports every kind of write, and a resize that lags it applies backpressure."""

import asyncio

import numpy as np
import pytest

import shardwell as sw
from shardwell.protocol import requests
from shardwell_server.resizing import mover
from shardwell_server.storage.change_feed import KeyLog
from support.nodes import in_process

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("counts", [None, sw.Counts()], ids=["plain", "counted"])
async def test_a_subscriber_gets_the_keys_of_each_write_to_its_table(counts, tmp_path):
    async with in_process(tmp_path) as (ps, node):
        table = await ps.create_table(sw.SparseSpec("t", 1, counts=counts))
        other = await ps.create_table(sw.SparseSpec("other", 1))
        await table.push([1], [[1]])
        feed, log = node.shard.catalog.find("t").feed, KeyLog()
        feed.subscribe(log)
        await table.push([2, 3], [[1], [1]])
        await other.push([4], [[1]])
        await table.pull([5])
        await table.set([6], [[1]])
        await table.delete([1])
        await node.link.send(requests.Restore("t", [7], [[1]]))
        feed.unsubscribe(log)
        await table.push([8], [[1]])
    assert [sorted(keys.tolist()) for keys in log.drain()] == [[2, 3], [6], [1], [7]]


async def test_writes_are_throttled_while_a_mover_is_behind(tmp_path, monkeypatch):
    async def stall(*_):
        await asyncio.Event().wait()

    monkeypatch.setattr(mover, "_BACKLOG_KEYS_MAX", 100)
    monkeypatch.setattr(mover.RowMover, "_send", stall)
    async with in_process(tmp_path) as (ps, node):
        table, shard = await ps.create_table(sw.SparseSpec("t", 1)), node.shard
        moving = asyncio.create_task(mover.RowMover(shard, "id", shard.place.layout, {}).run(None))
        await asyncio.sleep(0)
        for is_throttled in (False, True):
            await table.push(range(60), np.ones((60, 1)))
            await asyncio.sleep(0)
            assert shard.ownership.throttle.is_throttled == is_throttled
        moving.cancel()
        await asyncio.wait([moving])
        assert not shard.ownership.throttle.is_throttled
        assert not shard.catalog.find("t").feed.subscribers
