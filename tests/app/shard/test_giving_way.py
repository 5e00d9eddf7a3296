"""A long job, such as a resize, leaves a shard's time to its clients."""

import asyncio

import pytest

from shardwell.protocol.layout import ONE_SHARD, Place
from shardwell_server.shard.memory import Memory
from shardwell_server.shard.shard import Shard

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("counter", ["keys_pulled", "keys_pushed"])
async def test_a_job_rests_only_while_clients_come_and_never_for_long(counter):
    shard = Shard(Place(0, ONE_SHARD), Memory(1 << 30))
    assert shard.rest_after(0.01) == 0
    setattr(shard, counter, 1)
    assert shard.rest_after(0.01) > 0.01
    setattr(shard, counter, 2)
    assert 0 < shard.rest_after(3600) < 1
    await asyncio.sleep(0.2)
    assert shard.rest_after(0.01) == 0
