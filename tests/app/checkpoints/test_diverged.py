"""The last finite checkpoint of a run that has diverged survives saves and pruning."""

from unittest import mock

import numpy as np
import pytest

import shardwell as sw
from shardwell_server.checkpoints.reader import CheckpointReader
from support.shards import Shards, wait_for

SPEC = sw.SparseSpec("t", 1, sw.SGD(lr=10), sw.Zeros())


@pytest.fixture
def ps(tmp_path):
    with sw.connect_sync("local", checkpoints=tmp_path) as ps:
        ps.create_table(SPEC).set([1, 2], [[1], [2]])
        yield ps


def diverge(ps):
    ps.table("t").push([1], [[1e38]])
    assert not np.isfinite(ps.table("t").pull([1])).any()


@pytest.mark.parametrize("base", [None, "latest"])
def test_a_diverged_save_keeps_the_finite_checkpoint_once(ps, base):
    ps.save("latest")
    diverge(ps)
    with mock.patch.object(CheckpointReader, "read_rows", side_effect=AssertionError):
        kept = ps.save("latest", base=base).kept_as
    assert ps.save("latest", base=base).kept_as is None
    ps.load(kept)
    assert ps.table("t").pull([1]).item() == 1
    assert ps.save("latest", base=base).kept_as is None


@pytest.mark.parametrize("is_incremental", [False, True])
def test_prune_retains_the_last_finite_checkpoint_until_the_run_recovers(ps, is_incremental):
    def save(day):
        ps.save(f"day-{day}", base=f"day-{day - 1}" if is_incremental and day > 1 else None)

    save(1), save(2)
    diverge(ps)
    save(3), save(4), save(5)
    assert ps.prune("day-*", keep=2) == ["day-1", "day-3"]
    ps.table("t").set([1], [[1]])
    save(6)
    assert ps.prune("day-*", keep=1) == ["day-2", "day-4", "day-5"]


@pytest.mark.slow
def test_a_schedule_retains_the_last_finite_checkpoint(tmp_path):
    def wait_for_saves(count):
        for _ in range(count):
            seen = {saved.name for saved in ps.checkpoints()}
            wait_for(lambda seen=seen: {saved.name for saved in ps.checkpoints()} - seen)

    flags = ["--save-every=0.1", "--keep=1"]
    with Shards(1, tmp_path, flags) as shards, sw.connect_sync(shards.url) as ps:
        ps.create_table(SPEC).set([1], [[1]])
        wait_for_saves(2)
        diverge(ps)
        wait_for_saves(4)
        assert ps.load_table("t", ps.checkpoints()[0].name, into="copy").pull([1]).item() == 1
