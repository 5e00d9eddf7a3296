"""Checkpoints in a real S3 server."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shardwell as sw
from support.errors import raises_code
from support.s3 import SECRET
from support.shards import Shards, run, wait_for

SPEC = sw.SparseSpec("t", 128, sw.AdaGrad())


def environment(s3, **changes):
    own = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    return own | s3.environment | {"SHARDWELL_STORE_DEADLINE": "10"} | changes


def fill(ps, rows):
    ps.create_table(SPEC).push(np.arange(rows), np.ones((rows, 128), "f4"))
    return ps.table("t").digest()


def test_save_list_replace_load_and_delete(s3):
    with (
        Shards(2, "s3://models/team/a", env=environment(s3)) as two,
        Shards(3, "s3://models/team/a/", env=environment(s3)) as three,
        sw.connect_sync(two.url) as old,
        sw.connect_sync(three.url) as new,
    ):
        fill(old, 10)
        old.save("day-1")
        old.save("day-10")
        digest = fill(old, 30_000)
        saved = old.save("day-1", metadata={"step": 2})
        assert [each.name for each in new.checkpoints()] == ["day-10", "day-1"]
        assert len({key.split("/")[3] for key in s3.keys("team/a/day-1")}) == 2
        assert new.load("day-1") == saved.metadata
        assert new.table("t").digest() == digest

        *_, piece = (key for key in s3.keys("team/a/day-1") if key.endswith(".rows"))
        s3.bucket.put(piece, b"damaged")
        with raises_code("checkpoint_damaged", sw.CheckpointError, match="'day-1'"):
            new.load("day-1")
        new.delete_checkpoint("day-1")
        assert s3.keys("team/a/day-1") == []
        with pytest.raises(sw.NotFoundError):
            new.load("day-1")
        new.load("day-10")


def test_a_bucket_that_does_not_exist_is_no_empty_channel(s3):
    done = run("releases", "--checkpoints=s3://modls/x", env=environment(s3), check=False)
    assert done.returncode and "NoSuchBucket" in done.stderr


def test_a_server_that_dies_in_mid_save_costs_only_that_save(s3):
    with (
        Shards(2, "s3://models/crash", env=environment(s3)) as shards,
        sw.connect_sync(shards.url) as ps,
        ThreadPoolExecutor() as pool,
    ):
        first = fill(ps, 10)
        ps.save("model")
        earlier, second = len(s3.keys("crash")), fill(ps, 300_000)
        saving = pool.submit(ps.save, "model")
        wait_for(lambda: len(s3.keys("crash")) > earlier)
        s3.process.kill()
        with raises_code("store_failed", sw.CheckpointError):
            saving.result()
        assert ps.table("t").digest() == second
        s3.start()
        assert ps.load_table("t", "model", into="earlier").digest() == first
        ps.save("model")
        assert ps.load_table("t", "model").digest() == second


def test_wrong_credentials_stop_the_start_and_are_not_shown(s3, tmp_path):
    wrong = environment(s3, AWS_SECRET_ACCESS_KEY=f"{SECRET}-wrong")
    flags = ["--port=0", "--checkpoints=s3://models/x"]
    # The folder must be new, because a restart does not probe the store.
    done = run("serve", *flags, env=wrong, check=False, timeout=120, cwd=tmp_path)
    assert done.returncode == 1 and "s3://models/x is not usable" in done.stderr
    assert SECRET not in done.stderr
