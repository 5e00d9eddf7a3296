"""A background job, such as a resize, backs off while clients use the shard."""

import asyncio

import pytest

from shardwell.protocol.layout import ONE_SHARD, ShardPlace
from shardwell_server.shard.memory import MemoryBudget
from shardwell_server.shard.wiring import make_shard

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("counter", ["keys_pulled", "keys_pushed"])
async def test_a_job_backs_off_only_under_traffic_and_never_for_long(counter):
    shard = make_shard(ShardPlace(0, ONE_SHARD), MemoryBudget(1 << 30))
    assert shard.backoff_after(0.01) == 0
    setattr(shard.activity, counter, 1)
    assert shard.backoff_after(0.01) > 0.01
    setattr(shard.activity, counter, 2)
    assert 0 < shard.backoff_after(3600) < 1
    await asyncio.sleep(0.2)
    assert shard.backoff_after(0.01) == 0
