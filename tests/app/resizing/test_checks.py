"""Refusals of a resize whose causes are hard to bring about on real shards."""

import pytest

import shardwell as sw
from shardwell.cluster.state import ClusterState
from shardwell.protocol.layout import ShardLayout
from shardwell.protocol.replies import ReplicaStatus, ShardInfo, TablePart
from shardwell_server.resizing.checks import require_ready
from support.errors import raises_code

GIB = 1 << 30
URLS = ("http://a", "http://b")
SPEC = sw.SparseSpec("t", 1)


def shard_info(shard, **fields):
    defaults = {"shards": 1, "peers": URLS[:1], "boot": "", "keys_pulled": 0, "keys_pushed": 0}
    defaults |= {"resident_bytes": 0, "limit_bytes": 100 * GIB, "free_disk_bytes": 100 * GIB}
    defaults |= {"tables": {}, "release": "0.2", "standing": ReplicaStatus(log_bytes=0)}
    return ShardInfo(shard=shard, **{"store_id": "a"} | defaults | fields)


def check(**spare_fields):
    """Check a resize from one shard with 10 GiB of rows to two."""
    part = TablePart(
        spec=SPEC, optimizer=SPEC.optimizer, generation="g", rows=1, bytes=10 * GIB, seconds={}
    )
    cluster_state = ClusterState([shard_info(0, tables={"t": part})])
    require_ready(cluster_state, [shard_info(1, **spare_fields)], ShardLayout(1, URLS))


@pytest.mark.parametrize(
    ("spare", "error", "code", "named"),
    [
        ({"release": "0.3"}, sw.ConflictError, "resize_refused", r"http://b.* 0\.3.* 0\.2"),
        ({"standing": ReplicaStatus()}, sw.ConflictError, "resize_refused", "//b.* --data-dir"),
        ({"store_id": None}, sw.ConflictError, "resize_refused", "http://b.* --checkpoints"),
        ({"store_id": "b"}, sw.ConflictError, "resize_refused", "http://b.* --checkpoints"),
        ({"staged": "g"}, sw.ConflictError, "resize_refused", "http://b.* load"),
        ({"limit_bytes": 3 * GIB}, sw.MemoryLimitError, "out_of_memory", "memory.* 4 shards"),
        ({"free_disk_bytes": 6 * GIB}, sw.DiskFullError, "disk_full", r"disk.* \d shards"),
    ],
)
def test_an_unsuitable_spare_is_named(spare, error, code, named):
    check()
    with raises_code(code, error, match=named):
        check(**spare)
