"""Storms on shards whose caches hold some dozens of rows."""

import pytest

import shardwell as sw
from shardwell_server.shard.maintenance import SpillConfig, cache_budget
from shardwell_server.storage.lsm.folder import RunFolder
from simulation.storm import storm
from simulation.world import BrokenPromiseError

SPILL = {"spill": SpillConfig(cache_bytes=3000)}
ALONE = {"shards": 1, "spares": 0, "has_replicas": False, "syncs_always": True}


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr(cache_budget, "_STEP_BYTES_MIN", 4000)


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "has_replicas"), [(0, False), (1, True), (2, False)])
def test_no_storm_breaks_a_promise(seed, has_replicas):
    outcome = storm(seed, 20, has_replicas=has_replicas, duties=SPILL)
    assert outcome.work["acknowledged pushes"] > 0


def _never_sync(folder, file, data):
    folder.disk.write(file.handle, [data], file.size_bytes)
    file.size_bytes += len(data)


def _keep_nothing(folder, _):
    folder.snapshot_files = frozenset()


@pytest.mark.slow
@pytest.mark.parametrize("bug", [("append", _never_sync), ("set_snapshot_files", _keep_nothing)])
def test_it_finds_rows_that_a_snapshot_needs_and_the_disk_lacks(bug, monkeypatch):
    options = {"kinds": ["power loss mid-step", "power loss"], "duties": SPILL, **ALONE}
    found = BrokenPromiseError, sw.ShardwellError
    with monkeypatch.context() as patch, pytest.raises(found, match="is damaged"):
        patch.setattr(RunFolder, *bug)
        for seed in range(20):
            storm(seed, 10, **options)
    storm(seed, 10, **options)
