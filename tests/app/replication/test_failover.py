"""The rule of failover, as the pure function that it is."""

import itertools
from dataclasses import replace

import pytest

from shardwell_server.replication.failover import (
    HEAD_START_S,
    Decision,
    Standby,
    decide,
    founds_the_lease,
)
from shardwell_server.replication.lease_state import LeaseState

LEASE_S = 5
SOON, RUN_OUT, LONG_AFTER = 1, LEASE_S + 1, LEASE_S + HEAD_START_S + 1
NAMES = ("", "own", "other")
LEASES = [
    LeaseState(holder, in_step, 7, "1", by)
    for holder, in_step, by in itertools.product(NAMES, repeat=3)
    if bool(holder) != bool(by) and in_step != (holder or by)
]


def decision(lease, quiet_s, copy_id="own", *, is_whole=True, is_stopping=False, records=0):
    return decide(
        Standby(copy_id, is_whole, is_stopping, 100, LEASE_S, records), lease, 100 + quiet_s
    )


@pytest.mark.parametrize(
    ("holder", "in_step", "handed_over_by", "quiet_s", "expected"),
    [
        ("other", "own", "", SOON, Decision.FOLLOW),
        ("other", "own", "", RUN_OUT, Decision.TAKE_OVER),
        ("other", "", "", LONG_AFTER, Decision.WAIT),
        ("", "own", "other", 0, Decision.TAKE_OVER),
        ("own", "", "", 0, Decision.TAKE_OVER),
        ("own", "other", "", RUN_OUT, Decision.WAIT),
        ("own", "other", "", LONG_AFTER, Decision.TAKE_OVER),
        ("", "other", "own", RUN_OUT, Decision.WAIT),
        ("", "other", "own", LONG_AFTER, Decision.TAKE_OVER),
    ],
)
def test_the_manual_s_cases(holder, in_step, handed_over_by, quiet_s, expected):
    assert decision(LeaseState(holder, in_step, 7, "1", handed_over_by), quiet_s) is expected


def test_a_replica_that_may_lack_an_answered_write_never_takes_over():
    for lease, quiet_s in itertools.product(LEASES, (0, SOON, RUN_OUT, LONG_AFTER, 1e9)):
        assert decision(lease, quiet_s, "emptied") is not Decision.TAKE_OVER
        assert decision(lease, quiet_s, is_whole=False) is not Decision.TAKE_OVER
        assert decision(lease, quiet_s, is_stopping=True) is not Decision.TAKE_OVER


def test_a_primary_that_has_since_run_alone_gives_its_backup_no_head_start():
    state = Standby("own", True, False, 100, LEASE_S, 0, has_lone_records=True)
    for lease in LEASES:
        takes_over = decide(state, lease, 100) is Decision.TAKE_OVER
        assert takes_over == ("own" in (lease.holder or lease.in_step, lease.handed_over_by))


def test_an_old_copy_of_a_folder_never_takes_over():
    for lease in LEASES:
        counted = replace(lease, records=10)
        assert decision(counted, LONG_AFTER, records=8) is Decision.WAIT
        assert decision(counted, LONG_AFTER, records=10) is decision(lease, LONG_AFTER)


def test_any_replica_that_the_lease_names_takes_over_in_the_end():
    for lease in LEASES:
        is_named = "own" in (lease.holder, lease.in_step, lease.handed_over_by)
        assert (decision(lease, LONG_AFTER) is Decision.TAKE_OVER) == is_named


def test_with_no_lease_exactly_one_replica_makes_it_and_none_with_fewer_records():
    assert decision(None, 0) is Decision.COMPARE
    assert decision(None, 0, is_whole=False) is Decision.START_EMPTY
    for first, second in itertools.product(range(3), repeat=2):
        founders = founds_the_lease(first, 0, second), founds_the_lease(second, 1, first)
        assert founders == (first >= second, first < second)
