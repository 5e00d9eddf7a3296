"""When a call gives up, and what its error says. The clock is simulated."""

import asyncio
import itertools

import pytest

import shardwell as sw
from shardwell.protocol.replies import Done
from shardwell.protocol.requests import GetCluster
from shardwell.transport.http_codec import translate_error
from shardwell.transport.link import NetworkLink, NotSentError
from shardwell.transport.peer import Peer, RetryPolicy
from simulation.clock import seeded_loop

STARTING = sw.UnavailableError("it is starting", "not_ready")
RUNNING = sw.UnavailableError("it is still running", "still_running")
BACKUP = sw.UnavailableError("it is the backup", "not_primary")
BUSY = sw.UnavailableError("it is overloaded", "busy")
REFUSED = NotSentError("cannot connect")


class ScriptedLink(NetworkLink):
    """Takes 50 ms over each of its outcomes, and is then silent."""

    url = "http://a|http://b"

    def __init__(self, outcomes):
        self._outcomes = iter(outcomes)

    async def send(self, request, write_id, timeout_s):
        outcome = next(self._outcomes, None)
        if outcome is None or timeout_s < 0.05:
            await asyncio.sleep(timeout_s)
            raise translate_error(TimeoutError())
        await asyncio.sleep(0.05)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


def call(outcomes, seed=0, **policy):
    with seeded_loop(seed) as loop:
        peer = Peer(ScriptedLink(outcomes), 0, RetryPolicy(**policy))
        return loop.run_until_complete(peer.call(GetCluster()))


def error_of(outcomes, seed=0, **policy):
    with pytest.raises(sw.UnavailableError, match="gave up") as raised:
        call(outcomes, seed, **policy)
    return raised.value


def test_a_shard_that_says_it_is_starting_renews_the_deadline():
    outcomes = [*[STARTING] * 10, Done()]
    assert call(outcomes, deadline_s=0.5) == Done()
    assert error_of(outcomes, deadline_s=0.5, waits_for_start=False).code == "not_ready"


@pytest.mark.parametrize("cause", [BUSY, BACKUP, REFUSED])
def test_an_attempt_that_the_deadline_cuts_short_does_not_hide_the_cause(cause):
    errors = [error_of(itertools.repeat(cause), seed, deadline_s=1) for seed in range(20)]
    assert {error.code for error in errors} == {cause.code}
    assert {error.detail for error in errors} == {
        f"gave up within 1 s: {cause.detail}",
        f"gave up within 1 s: {cause.detail}; then no reply in time",
    }


def test_the_error_has_the_cause_at_each_replica():
    error = error_of([REFUSED, BACKUP], deadline_s=0.13)
    assert error.detail.endswith(": cannot connect; then it is the backup")


@pytest.mark.parametrize("first", [BUSY, RUNNING, STARTING])
def test_a_shard_that_falls_silent_is_unreachable(first):
    error = error_of([first], deadline_s=30 if first is BUSY else 1)
    assert (error.code, error.detail.partition(": ")[2]) == ("unreachable", "no reply in time")
