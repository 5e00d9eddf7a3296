"""The rules by which a shard works out a resize's outcome from shard 0's layout."""

import random
from collections import Counter

import pytest

from shardwell.protocol.layout import ShardLayout
from shardwell.protocol.resize_requests import Placement
from shardwell_server.resizing.outcome import (
    CoordinatorState,
    LayoutOfferDecision,
    ParticipantState,
    ResizeDecision,
    decide,
    decide_on_offer,
    placement_after_decision,
)

URLS = [f"http://shard-{shard}" for shard in range(6)]


def placement(epoch, count, target=None, resize="r"):
    """Return an idle placement, or one that is fenced in a resize to `target` shards."""
    if target is None:
        return Placement(epoch, URLS[:count], [count])
    return Placement(epoch, URLS[:count], [count], resize, "fenced", URLS[:target])


def coordinator(epoch, count, resize=None):
    return CoordinatorState(ShardLayout(epoch, tuple(URLS[:count])), resize)


GROWING, SHRINKING = placement(0, 2, target=3), placement(0, 3, target=2)
# The shard's number and placement, whether it has tables, shard 0's state, and the decision.
CASES = {
    "both agree": (1, placement(1, 2), True, coordinator(1, 2), "DO_NOTHING"),
    "the resize is under way": (1, GROWING, True, coordinator(0, 2, "r"), "DO_NOTHING"),
    "shard 0 is still cleaning": (1, GROWING, True, coordinator(1, 3, "r"), "DO_NOTHING"),
    "a member missed the commit": (1, GROWING, True, coordinator(1, 3), "COMMIT"),
    "a member missed the abort": (1, GROWING, True, coordinator(0, 2), "ABORT"),
    "a spare missed the commit": (2, GROWING, True, coordinator(1, 3), "COMMIT"),
    "a spare missed the abort": (2, GROWING, True, coordinator(0, 2), "ABORT"),
    "a spare missed the abort, and the next resize began":
        (2, GROWING, True, coordinator(0, 2, "next"), "ABORT"),
    "a spare missed the abort and a later commit": (2, GROWING, True, coordinator(1, 1), "ABORT"),
    "a retired shard missed the commit and a later one":
        (2, SHRINKING, True, coordinator(2, 1), "COMMIT"),
    "a member restarted empty with old flags":
        (1, placement(0, 2), False, coordinator(1, 3), "ADOPT_LAYOUT"),
    "an added shard restarted empty with a spare's flags":
        (2, placement(0, 2), False, coordinator(1, 3), "ADOPT_LAYOUT"),
    "a retired shard missed a resize":
        (2, placement(1, 2), False, coordinator(2, 1), "ADOPT_LAYOUT"),
    "a retired shard's number went to another process":
        (2, placement(1, 2), False, coordinator(2, 3), "DO_NOTHING"),
    "a shard that is behind has rows": (1, placement(0, 2), True, coordinator(1, 3), "DO_NOTHING"),
    "shard 0 forgot a resize":
        (1, placement(1, 3), True, coordinator(0, 2), "INFORM_COORDINATOR"),
    "only a retired shard remembers a resize":
        (2, placement(1, 2), False, coordinator(0, 3), "DO_NOTHING"),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_the_decision_in_each_situation(case):
    *state, coordinator_state, expected = CASES[case]
    assert decide(ParticipantState(*state), coordinator_state) is ResizeDecision[expected]


@pytest.mark.parametrize(
    ("current", "has_tables", "offered_epoch", "expected"),
    [
        (placement(0, 2), False, 1, "ADOPT"),
        (placement(0, 2), True, 1, "REFUSE"),
        (placement(1, 2), True, 1, "IGNORE"),
        (placement(2, 2), False, 1, "IGNORE"),
        (GROWING, False, 1, "IGNORE"),
    ],
)
def test_only_an_empty_idle_shard_takes_a_newer_layout(
    current, has_tables, offered_epoch, expected
):
    state = ParticipantState(0, current, has_tables)
    assert decide_on_offer(state, offered_epoch) is LayoutOfferDecision[expected]


def test_only_a_commit_changes_the_layout():
    assert placement_after_decision(SHRINKING, is_committed=True) == Placement(
        1, URLS[:2], [2, 3], "r", "cleaning", retired=URLS[2:3]
    )
    assert placement_after_decision(SHRINKING, is_committed=False) == Placement(
        0, URLS[:3], [3], "r", "cleaning"
    )


def test_a_shard_infers_the_true_outcome_in_any_history_of_resizes():
    """Play random histories in which shards miss decisions, as far as the protocol lets them."""
    inferred = Counter()
    for seed in range(300):
        rng = random.Random(seed)
        epoch, count = 0, rng.randint(1, 5)
        undecided = {}  # by shard: its placement, and the outcome that it has not been told
        for resize in map(str, range(12)):
            # A shard that is still in an earlier resize refuses to join another.
            count_max = min(undecided, default=len(URLS))
            targets = [target for target in range(1, count_max + 1) if target != count]
            if not targets:
                break
            target, outcome = rng.choice(targets), rng.choice(["COMMIT", "ABORT"])
            for shard in range(1, max(count, target)):
                undecided[shard] = placement(epoch, count, target, resize), outcome
            reports = [coordinator(epoch, count, resize)]  # while it prepares
            if outcome == "COMMIT":
                epoch, count = epoch + 1, target
            reports += coordinator(epoch, count, resize), coordinator(epoch, count)

            for shard, (stale, truth) in undecided.items():
                for report in reports:
                    expected = "DO_NOTHING" if report.resize == stale.resize else truth
                    decision = decide(ParticipantState(shard, stale, True), report)
                    assert decision.name == expected, f"seed {seed}, resize {resize}, shard {shard}"
                    inferred[expected, report.layout.epoch > stale.epoch + 1] += 1
            # Every member learns the outcome before the next resize. Any other shard may not.
            undecided = {
                shard: missed
                for shard, missed in undecided.items()
                if shard >= count and rng.random() < 0.7
            }
    # Both outcomes were also inferred by shards that had missed several commits.
    assert inferred["COMMIT", True] > 50 and inferred["ABORT", True] > 50
