"""The shards of `up` fit their machine before, during and after a resize."""

import pytest

import shardwell as sw
from shardwell.protocol.layout import ShardLayout
from shardwell.protocol.replies import ReplicaStatus, ShardInfo, TablePart
from shardwell.protocol.resize_requests import Placement
from shardwell_server.resizing.machine_share import MachineShare
from shardwell_server.shard.memory import MemoryBudget
from support.errors import raises_code

GIB = 1 << 30
SPEC = sw.SparseSpec("t", 1)


@pytest.fixture(autouse=True)
def leave_this_process_s_pool_alone(monkeypatch):
    monkeypatch.setattr("shardwell.runtime.buffers.limit_idle", lambda _: None)


def on_machine(gib, *, spills=False):
    memory = MemoryBudget(gib * GIB)
    memory.idle_bytes = GIB // 4
    return MachineShare(memory, gib * GIB, None, spills=spills), memory


def placement_of(count, target=None, stage="copying"):
    peers = [f"http://{n}" for n in range(max(count, target or 0))]
    resize = {"resize": "r", "stage": stage, "target": peers[:target]} if target else {}
    return Placement(0, peers[:count], [count], **resize)


def holding(gib, shard, count):
    part = TablePart(
        spec=SPEC, optimizer=SPEC.optimizer, generation="g", rows=1, bytes=gib * GIB, seconds={}
    )
    return ShardInfo(
        shard=shard,
        shards=count,
        peers=[],
        boot="",
        keys_pulled=0,
        keys_pushed=0,
        resident_bytes=gib * GIB + GIB // 4,
        limit_bytes=100 * GIB,
        tables={"t": part},
        standing=ReplicaStatus(),
    )


@pytest.mark.parametrize(
    ("placement", "spills", "expected_gib"),
    [
        (placement_of(4), False, [6, 6, 6, 6]),
        (placement_of(2, 4), True, [6, 6, 6, 6]),
        (placement_of(4, 2), True, [6, 6, 6, 6]),
        (placement_of(2, 4), False, [12, 12, 6, 6]),  # the members still hold all the rows
        (placement_of(4, 2), False, [12, 12]),
    ],
)
def test_each_shard_s_limit(placement, spills, expected_gib):
    share, memory = on_machine(24, spills=spills)
    for shard, gib in enumerate(expected_gib):
        share.follow(shard, placement)
        assert memory.limit_bytes == gib * GIB
        announced = share.during_resize(holding(0, shard, len(placement.peers)), placement)
        assert announced.limit_bytes == memory.rows_limit_bytes


def test_more_shards_than_the_machine_can_run_are_refused():
    share, _ = on_machine(2)
    share.require_space_for_shards(6)
    with raises_code("out_of_memory", sw.MemoryLimitError):
        share.require_space_for_shards(7)


def test_a_copy_that_the_machine_cannot_hold_is_refused_unless_the_rows_spill():
    def check(gib, *, spills=False):
        shards = [holding(gib * (shard < 2), shard, 2) for shard in range(4)]
        on_machine(24, spills=spills)[0].require_space_for_copy(shards, ShardLayout.of_size(4))

    check(6)
    check(9, spills=True)
    with raises_code("out_of_memory", sw.MemoryLimitError):
        check(9)  # 18 GiB of rows, and 9 of copies
