"""Seeded crowds in one lane of the budget for requests in flight, in simulated time."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from shardwell.protocol.errors import UnavailableError
from shardwell_server.service.in_flight import Claim, Lane
from simulation.clock import Loop

LIMIT, LARGEST, STEP = 32 << 20, 64 << 20, 1 << 20


class FakeCaller:
    def __init__(self, *, was_answered):
        self.was_answered, self.is_awaited, self.transferred_bytes = was_answered, False, 0
        self.dropped = asyncio.Event()
        self.drop = self.dropped.set


async def request(lane, size_bytes, *, stalls, peaks):
    """Upload `size_bytes` at 1 GiB/s, and return whether that ended without an error."""
    claim = Claim(lane, caller := FakeCaller(was_answered=not stalls))
    claim.announced_bytes = size_bytes
    try:
        for held_bytes in [*range(STEP, size_bytes, STEP), size_bytes]:
            await claim.hold(held_bytes)
            peaks.append(lane.used_bytes)
            caller.is_awaited = True
            await asyncio.sleep(0.001)
            caller.is_awaited, caller.transferred_bytes = False, held_bytes
        if stalls:
            caller.is_awaited = True
            await asyncio.wait_for(caller.dropped.wait(), 60)
        lane.resize(claim, size_bytes // 2 if size_bytes % 2 else 1)  # to its answer
        await asyncio.sleep(0.001)
        return not caller.dropped.is_set()
    except (UnavailableError, TimeoutError):
        return False
    finally:
        claim.release()


@pytest.mark.parametrize("seed", range(20))
def test_healthy_requests_all_finish_within_the_budget_whatever_stalls(seed):
    rng, peaks = random.Random(seed), []
    lane = Lane(SimpleNamespace(headroom_bytes=LIMIT, note_large_request=int), 1)

    async def crowd():
        healthy, others = [], []
        for _ in range(200):
            await asyncio.sleep(rng.expovariate(10) * rng.choice([0, 2]))
            size_bytes, stalls = int(LARGEST * rng.random() ** 4) + 1, rng.random() < 0.5
            task = asyncio.create_task(request(lane, size_bytes, stalls=stalls, peaks=peaks))
            (others if stalls else healthy).append(task)
            if others and rng.random() < 0.1:
                rng.choice(others).cancel()
        await asyncio.gather(*others, return_exceptions=True)
        return await asyncio.gather(*healthy)

    loop = Loop(rng)
    try:
        assert all(loop.run_until_complete(crowd()))
    finally:
        loop.close()
    assert LIMIT < max(peaks) <= 1.25 * LIMIT + LARGEST
    assert (lane.used_bytes, lane.waiting) == (0, 0)
