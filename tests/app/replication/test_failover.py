"""The failover rule, tested as a pure function over all states of the Lease."""

import itertools
from dataclasses import replace

import pytest

from shardwell_server.replication.failover import (
    HEAD_START_S,
    FailoverDecision,
    StandbyState,
    decide,
    should_create_lease,
)
from shardwell_server.replication.lease_state import LeaseState

LEASE_S = 5
SOON, EXPIRED, LONG_AFTER = 1, LEASE_S + 1, LEASE_S + HEAD_START_S + 1
NAMES = ("", "this", "other")
LEASES = [
    LeaseState(holder, backup, 7, "1", by)
    for holder, backup, by in itertools.product(NAMES, repeat=3)
    if bool(holder) != bool(by) and backup != (holder or by)
]


def decision(lease, unchanged_s, copy_id="this", *, is_complete=True, is_stopping=False, records=0):
    return decide(
        StandbyState(copy_id, is_complete, is_stopping, 100, LEASE_S, records),
        lease,
        100 + unchanged_s,
    )


@pytest.mark.parametrize(
    ("holder", "backup", "handed_over_by", "unchanged_s", "expected"),
    [
        ("other", "this", "", SOON, FailoverDecision.FOLLOW),
        ("other", "this", "", EXPIRED, FailoverDecision.TAKE_OVER),
        ("other", "", "", LONG_AFTER, FailoverDecision.WAIT),
        ("", "this", "other", 0, FailoverDecision.TAKE_OVER),
        ("this", "", "", 0, FailoverDecision.TAKE_OVER),
        ("this", "other", "", EXPIRED, FailoverDecision.WAIT),
        ("this", "other", "", LONG_AFTER, FailoverDecision.TAKE_OVER),
        ("", "other", "this", EXPIRED, FailoverDecision.WAIT),
        ("", "other", "this", LONG_AFTER, FailoverDecision.TAKE_OVER),
    ],
)
def test_the_manual_s_cases(holder, backup, handed_over_by, unchanged_s, expected):
    assert decision(LeaseState(holder, backup, 7, "1", handed_over_by), unchanged_s) is expected


def test_a_replica_that_may_lack_an_acknowledged_write_never_takes_over():
    for lease, unchanged_s in itertools.product(LEASES, (0, SOON, EXPIRED, LONG_AFTER, 1e9)):
        assert decision(lease, unchanged_s, "emptied") is not FailoverDecision.TAKE_OVER
        assert decision(lease, unchanged_s, is_complete=False) is not FailoverDecision.TAKE_OVER
        assert decision(lease, unchanged_s, is_stopping=True) is not FailoverDecision.TAKE_OVER


def test_a_primary_that_has_since_run_alone_gives_its_backup_no_head_start():
    state = StandbyState("this", True, False, 100, LEASE_S, 0, has_unreplicated_records=True)
    for lease in LEASES:
        takes_over = decide(state, lease, 100) is FailoverDecision.TAKE_OVER
        assert takes_over == (
            "this" in (lease.holder or lease.in_sync_backup, lease.handed_over_by)
        )


def test_an_old_copy_of_a_folder_never_takes_over():
    for lease in LEASES:
        counted = replace(lease, records=10)
        assert decision(counted, LONG_AFTER, records=8) is FailoverDecision.WAIT
        assert decision(counted, LONG_AFTER, records=10) is decision(lease, LONG_AFTER)


def test_any_replica_that_the_lease_names_eventually_takes_over():
    for lease in LEASES:
        is_named = "this" in (lease.holder, lease.in_sync_backup, lease.handed_over_by)
        assert (decision(lease, LONG_AFTER) is FailoverDecision.TAKE_OVER) == is_named


def test_with_no_lease_exactly_one_replica_creates_it_and_none_with_fewer_records():
    assert decision(None, 0) is FailoverDecision.COMPARE
    assert decision(None, 0, is_complete=False) is FailoverDecision.START_EMPTY
    for first, second in itertools.product(range(3), repeat=2):
        creates_lease = should_create_lease(first, 0, second), should_create_lease(second, 1, first)
        assert creates_lease == (first >= second, first < second)
