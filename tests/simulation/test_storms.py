"""Seeded storms of faults. `bench/faults.py` runs many more."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest

import shardwell as sw
from shardwell.protocol.errors import DiskFullError
from shardwell.runtime.threads import in_thread
from shardwell_server.coordinator.transaction_log import TransactionLog
from shardwell_server.replication import failover, replica
from shardwell_server.replication.sender import ReplicationSender
from shardwell_server.wal.data_dir import DataDir
from shardwell_server.wal.write_ahead_log import WriteAheadLog
from simulation.storm import storm
from simulation.world import BrokenPromiseError
from support.shards import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("has_replicas", [False, True])
@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in (2, 3))])
def test_no_storm_breaks_a_promise(seed, has_replicas):
    outcome = storm(seed, 30, has_replicas=has_replicas)
    assert outcome.faults.total() >= 30
    assert outcome.work["acknowledged pushes"] > 0
    assert outcome.work["cluster changes"] > 0


def test_a_seed_has_one_history():
    first, second, other = (
        storm(seed, 5, shards=2, spares=0, has_replicas=True) for seed in (4, 4, 5)
    )
    assert first == second
    assert first.history != other.history


@pytest.mark.slow
def test_a_seed_has_that_history_in_any_process():
    def history(hash_seed):
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        command = [sys.executable, "-m", "simulation.storm", "6"]
        return subprocess.check_output(command, env=environment, cwd=ROOT)

    assert history("1") == history("2")


async def _forget_the_failure(_, work):
    try:
        await in_thread(work)
    except DiskFullError:
        return False  # and the next sync succeeds
    return True


async def _record_nothing(*_):
    pass


def _leave_it_to_the_backup(state, lease, now):
    return failover.decide(state, lease and replace(lease, handed_over_by=""), now)


async def _answer_at_once(_):
    pass


ALONE = {"shards": 1, "spares": 0, "has_replicas": False, "syncs_always": True}
PAIR = ALONE | {"has_replicas": True}
BUGS = {
    "a failed sync is tried again": (
        (WriteAheadLog, "_succeeds", _forget_the_failure),
        {"kinds": ["failed sync", "failed sync", "power loss"], **ALONE},
        "was lost|is damaged|is missing|not one of",
    ),
    "recovery takes pages out of order for damage": (
        (DataDir, "_read_mark", lambda _: None),
        {"kinds": ["power loss"], **ALONE, "syncs_always": False},
        "is damaged at byte",
    ),
    "a change to the cluster is not recorded": (
        (TransactionLog, "_write_pending", _record_nothing),
        {"kinds": ["power loss", "full disk"], **ALONE, "shards": 2},
        "half done|not one of",
    ),
    "a handover to a dead backup strands the Lease": (
        (replica, "decide", _leave_it_to_the_backup),
        {"kinds": ["stop as the backup is lost"], **PAIR},
        "never came to pass|gave up",
    ),
    "a primary does not wait for its backup": (
        (ReplicationSender, "wait_replicated", _answer_at_once),
        {"kinds": ["isolation", "pause"], **PAIR},
        "two primaries|was lost|is at sync step",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("bug", BUGS)
def test_it_finds_a_bug_that_is_put_back(bug, monkeypatch):
    patch, options, symptoms = BUGS[bug]
    monkeypatch.setattr(*patch)
    with pytest.raises((BrokenPromiseError, sw.UnavailableError, sw.GroupError), match=symptoms):
        for seed in range(40):
            storm(seed, 10, **options)
    monkeypatch.undo()
    storm(seed, 10, **options)  # so it was the bug that broke the promise
