"""Refusals of a resize whose causes are hard to bring about on real shards."""

import pytest

import shardwell as sw
from shardwell.cluster.catalog import Catalog
from shardwell.protocol.layout import Layout
from shardwell.protocol.replies import ShardInfo, Standing, TablePart
from shardwell_server.resizing.checks import require_ready

GIB = 1 << 30
URLS = ("http://a", "http://b")
SPEC = sw.SparseSpec("t", 1)


def info(shard, **fields):
    known = {"shards": 1, "peers": URLS[:1], "boot": "", "keys_pulled": 0, "keys_pushed": 0}
    known |= {"resident_bytes": 0, "limit_bytes": 100 * GIB, "free_disk_bytes": 100 * GIB}
    known |= {"tables": {}, "release": "0.2", "standing": Standing(log_bytes=0)}
    return ShardInfo(shard=shard, **{"store_id": "a"} | known | fields)


def check(**of_the_spare):
    """From one shard with 10 GiB of rows to two."""
    part = TablePart(
        spec=SPEC, optimizer=SPEC.optimizer, generation="g", rows=1, bytes=10 * GIB, seconds={}
    )
    require_ready(
        Catalog([info(0, tables={"t": part})]), [info(1, **of_the_spare)], Layout(1, URLS)
    )


@pytest.mark.parametrize(
    ("spare", "error", "cause"),
    [
        ({"release": "0.3"}, sw.ConflictError, "http://b runs release 0.3, and shard 0 0.2"),
        ({"standing": Standing()}, sw.ConflictError, "http://b has no --data-dir"),
        ({"store_id": None}, sw.ConflictError, "http://b lacks the --checkpoints"),
        ({"store_id": "b"}, sw.ConflictError, "http://b lacks the --checkpoints"),
        ({"staged": "g"}, sw.ConflictError, "has not finished"),
        ({"limit_bytes": 3 * GIB}, sw.MemoryLimitError, "more memory.* 4 shards would fit"),
        ({"free_disk_bytes": 6 * GIB}, sw.DiskFullError, r"more disk.* \d shards would fit"),
    ],
)
def test_a_spare_that_will_not_do_is_named(spare, error, cause):
    check()
    with pytest.raises(error, match=cause):
        check(**spare)
