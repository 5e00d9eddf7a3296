"""When a replica that is not the primary becomes it: a function of state, Lease and time.

A takeover is then a compare-and-swap of the Lease, so these rules need not exclude each other.
They must only never choose a replica that lacks an answered write, and in time choose one.
"""

from dataclasses import dataclass
from enum import Enum, auto

from shardwell_server.replication.lease_state import LeaseState

# A backup that may take over gets this long to do so, before the old primary comes back.
HEAD_START_S = 2


@dataclass(frozen=True)
class Standby:
    """`unchanged_since` is when this replica last saw the Lease change, or could not see it."""

    copy_id: str
    is_whole: bool  # whether its tables are all that its folder has
    is_stopping: bool
    unchanged_since: float
    lease_s: float
    records: int
    has_lone_records: bool = False  # from a run without the Lease, which the other replica lacks


class Decision(Enum):
    WAIT = auto()
    FOLLOW = auto()  # another replica holds the Lease, and is alive
    TAKE_OVER = auto()
    START_EMPTY = auto()  # there is no Lease, so nobody will finish the copy that it was sent
    COMPARE = auto()  # there is no Lease, and the replica that has more records makes one


def decide(state: Standby, lease: LeaseState | None, now: float) -> Decision:
    quiet_s, own = now - state.unchanged_since, state.copy_id
    has_run_out = quiet_s > state.lease_s
    if lease is not None and lease.holder not in ("", own) and not has_run_out:
        return Decision.FOLLOW
    if state.is_stopping:
        return Decision.WAIT
    if lease is None:
        return Decision.COMPARE if state.is_whole else Decision.START_EMPTY
    # A start passes over a last record that is damaged.
    if not state.is_whole or state.records + 1 < lease.records:
        return Decision.WAIT
    if own == lease.in_step:
        return Decision.TAKE_OVER  # the primary has handed over, or gone silent
    # No term has begun since this folder was the primary's, so it has every answered write.
    was_primary = own == (lease.holder or lease.handed_over_by)
    has_no_heir = not lease.in_step or state.has_lone_records
    if was_primary and (has_no_heir or quiet_s > state.lease_s + HEAD_START_S):
        return Decision.TAKE_OVER
    return Decision.WAIT


def founds_the_lease(own_records: int, own_number: int, other_records: int) -> bool:
    """Exactly one of the two replicas gets True."""
    return own_records > other_records or (own_records == other_records and own_number == 0)
