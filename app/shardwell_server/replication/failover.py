"""The failover rule: a pure function that decides what a replica does while it is not the primary.

A takeover is a compare-and-swap of the Lease, so it is harmless if both replicas decide on one. The
rule must only be safe, by never choosing a replica that lacks an acknowledged write, and live, by
eventually choosing a replica that has them all.
"""

from dataclasses import dataclass
from enum import Enum, auto

from shardwell_server.replication.lease_state import LeaseState

# Once the Lease has expired, an in-sync backup has this long before the old primary may reclaim it.
HEAD_START_S = 2


@dataclass(frozen=True)
class StandbyState:
    """What a replica that is not the primary knows about itself."""

    copy_id: str  # of its data folder
    is_complete: bool  # False while it has only a part of a primary's snapshot
    is_stopping: bool
    # When it last saw the Lease change, or failed to read it. Expiry is measured from here, on the
    # local clock, so the replicas' clocks need not agree.
    unchanged_since: float
    lease_s: float
    records: int  # its last LSN
    # Whether it took writes while it ran without a Lease. The other replica lacks those.
    has_unreplicated_records: bool = False
    is_damaged: bool = False  # whether its recovery has lost writes to some table


class FailoverDecision(Enum):
    WAIT = auto()
    FOLLOW = auto()  # the other replica holds the Lease, and is renewing it
    TAKE_OVER = auto()
    START_EMPTY = auto()  # there is no Lease, so no primary will finish this replica's partial copy
    COMPARE = auto()  # there is no Lease, and the replica with more records creates it


def decide(state: StandbyState, lease: LeaseState | None, now: float) -> FailoverDecision:
    """Return what the replica does next. `lease` is None if the Lease does not exist."""
    unchanged_s, copy_id = now - state.unchanged_since, state.copy_id
    has_expired = unchanged_s > state.lease_s
    if lease is not None and lease.holder not in ("", copy_id) and not has_expired:
        return FailoverDecision.FOLLOW
    if state.is_stopping:
        return FailoverDecision.WAIT
    if lease is None:
        return FailoverDecision.COMPARE if state.is_complete else FailoverDecision.START_EMPTY
    # A folder with fewer records than the Lease says was restored from an old copy. One record may
    # be missing, because recovery drops a damaged last record.
    if not state.is_complete or state.records + 1 < lease.records:
        return FailoverDecision.WAIT
    if state.is_damaged and lease.in_sync_backup:
        return FailoverDecision.WAIT  # a takeover would erase the other replica's intact copy
    if copy_id == lease.in_sync_backup:
        return FailoverDecision.TAKE_OVER  # the primary has handed over, or stopped renewing
    # If no term has begun since this replica was the primary, it has every acknowledged write.
    was_primary = copy_id == (lease.holder or lease.handed_over_by)
    has_no_successor = not lease.in_sync_backup or state.has_unreplicated_records
    if was_primary and (has_no_successor or unchanged_s > state.lease_s + HEAD_START_S):
        return FailoverDecision.TAKE_OVER
    return FailoverDecision.WAIT


def should_create_lease(last_lsn: int, replica_number: int, other_last_lsn: int) -> bool:
    """Return True on exactly one of the two replicas: that with more records, or else replica 0."""
    return last_lsn > other_last_lsn or (last_lsn == other_last_lsn and replica_number == 0)
