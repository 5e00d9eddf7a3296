"""How a shard works out a resize's outcome without being told: pure functions of two placements.

Normally the coordinator sends every participant the commit or the abort. A shard can miss that
message, and one without a write-ahead log forgets past resizes when it restarts. Shards therefore
compare their placement with the coordinator's from time to time, and act on `decide`.

The rules rest on three guarantees of the coordinator:

1. Shard 0 logs a resize's plan before any other shard does, and reports the resize until it has
   applied the decision itself.
2. Only a commit raises the layout's epoch.
3. No resize begins until every member of the current layout has applied the last one's decision.
   Spares and retired shards are not waited for, so they may miss any number of resizes.
"""

from dataclasses import dataclass
from enum import Enum, auto

from shardwell.protocol.layout import ShardLayout, ShardPlace
from shardwell.protocol.resize_requests import Placement


@dataclass(frozen=True)
class ParticipantState:
    """What a shard knows about itself."""

    shard: int
    placement: Placement
    has_tables: bool


@dataclass(frozen=True)
class CoordinatorState:
    """What shard 0 reports: its layout, and the id of the resize that it has yet to decide."""

    layout: ShardLayout
    resize: str | None


class ResizeDecision(Enum):
    """What a shard should do after comparing its placement with the coordinator's."""

    DO_NOTHING = auto()
    COMMIT = auto()  # finish this shard's resize in the target layout
    ABORT = auto()  # finish this shard's resize in the old layout
    ADOPT_LAYOUT = auto()  # this shard is empty and behind, so it takes the coordinator's layout
    INFORM_COORDINATOR = auto()  # shard 0 has forgotten a resize, so it is sent this shard's layout


class LayoutOfferDecision(Enum):
    """What a shard should do with a layout that it has learned from another shard."""

    IGNORE = auto()
    ADOPT = auto()
    REFUSE = auto()  # the layout is newer, but this shard's rows were placed by its old one


def decide(state: ParticipantState, coordinator: CoordinatorState) -> ResizeDecision:
    """Return what a shard must do to agree with the coordinator."""
    placement = state.placement
    is_member = ShardPlace(state.shard, placement.layout).is_member
    is_behind = placement.epoch < coordinator.layout.epoch

    if placement.resize is not None:
        if placement.resize == coordinator.resize:
            return ResizeDecision.DO_NOTHING
        # For a member, a later epoch proves the commit: it would have been told of an abort before
        # another resize began. A spare may have missed an abort and then later resizes.
        is_target_current = list(coordinator.layout.peers) == placement.target
        is_committed = is_behind and (is_member or is_target_current)
        return ResizeDecision.COMMIT if is_committed else ResizeDecision.ABORT

    if is_behind:
        # A shard that remembers a resize would also remember being added by a later one. So if
        # the coordinator's layout has its number, that number now belongs to another process.
        is_replaced = (
            placement.epoch > 0 and not is_member and state.shard in coordinator.layout.shards
        )
        if is_replaced or state.has_tables:
            return ResizeDecision.DO_NOTHING
        return ResizeDecision.ADOPT_LAYOUT

    # A retired shard's layout may be outdated too. But if shard 0 takes it for a member, no other
    # shard may be left to say otherwise.
    urls_at_coordinator = coordinator.layout.peers[state.shard : state.shard + 1]
    is_expected = is_member or any(url in placement.retired for url in urls_at_coordinator)
    if is_expected and placement.epoch > coordinator.layout.epoch:
        return ResizeDecision.INFORM_COORDINATOR
    return ResizeDecision.DO_NOTHING


def decide_on_offer(state: ParticipantState, offered_epoch: int) -> LayoutOfferDecision:
    """Return whether a shard may switch to another shard's layout without moving any rows."""
    if offered_epoch <= state.placement.epoch or state.placement.resize is not None:
        return LayoutOfferDecision.IGNORE
    return LayoutOfferDecision.REFUSE if state.has_tables else LayoutOfferDecision.ADOPT


def placement_after_decision(placement: Placement, *, is_committed: bool) -> Placement:
    """Return the placement in which a shard deletes the rows that a finished resize left on it."""
    changes: dict[str, object] = {"stage": "cleaning", "target": None}
    if is_committed:
        layout = placement.next_layout
        changes |= {
            "epoch": layout.epoch,
            "peers": layout.peers,
            "retired": placement.peers[layout.count :],
            "counts": sorted({*placement.counts, layout.count}),
        }
    return placement.with_changes(changes)
