"""Geo mode's default way of joining the trainers' changes."""

import asyncio
import threading

import numpy as np
import pytest

import shardwell as sw
from shardwell.runtime import jit


async def train(spec, ranks, gradient, rounds, steps=20, **options):
    """The rows at the end. The ranks end each round together, which is the hardest case."""

    async def rank(number):
        async with (
            sw.Member(ps, "g", number, ranks) as member,
            member.communicator("geo", **options) as communicator,
        ):
            table = await communicator.create_table(spec)
            for _ in range(rounds):
                await table.pull([0])
                await member.barrier()
                for _ in range(steps):
                    await table.push([0], gradient(await table.pull([0])))
                await communicator.barrier()

    async with sw.connect("local") as ps:
        await asyncio.gather(*map(rank, range(ranks)))
        return (await (await ps.table(spec.name)).pull(0)).item()


@pytest.mark.anyio
@pytest.mark.parametrize("optimizer", [sw.SGD(0.5), sw.Adam(0.1), sw.AdaGrad(0.5)], ids=repr)
async def test_it_converges_where_a_sum_does_not(optimizer):
    spec = sw.SparseSpec("t", 1, optimizer, sw.Zeros())
    assert await train(spec, 5, lambda row: row - 1, 6) == pytest.approx(1, abs=0.02)
    assert abs(await train(spec, 5, lambda row: row - 1, 2, deltas="sum") - 1) > 0.5


@pytest.mark.anyio
async def test_adagrad_moves_as_far_as_one_trainer_with_all_the_gradients():
    spec = sw.SparseSpec("t", 1, sw.AdaGrad(0.1, initial_accumulator=2), sw.Zeros())
    expected = -(0.1 / np.sqrt(2 + np.arange(1, 161))).sum()
    assert await train(spec, 4, np.ones_like, 2) == pytest.approx(expected, rel=0.07)
    counts = spec.with_changes({"optimizer": sw.Sum()})
    assert await train(counts, 4, np.ones_like, 2) == 160


@pytest.mark.anyio
@pytest.mark.parametrize(("steps", "expected"), [(1, -4), (2, -4), (4, -4), (8, -8)])
async def test_a_rare_row_moves_as_by_a_sync_step_and_a_common_one_by_the_mean(steps, expected):
    spec = sw.SparseSpec("t", 1, sw.SGD(1), sw.Zeros())
    assert await train(spec, 4, np.ones_like, 1, steps) == expected


@pytest.mark.anyio
async def test_a_copy_s_kernels_are_not_loaded_on_the_loop(clusters, connect, monkeypatch):
    """To compile them there would stop the heartbeats."""
    call, first_threads = jit.Kernel.__call__, {}

    def noting(self, *arguments):
        if (function := self._function).__module__.startswith("shardwell_server"):
            first_threads.setdefault(function, threading.current_thread())
        return call(self, *arguments)

    connect(1)
    async with (
        sw.connect(clusters[1].url) as ps,
        sw.Member(ps, "g", 0, 1) as member,
        member.communicator("geo") as communicator,
    ):
        monkeypatch.setattr(jit.Kernel, "__call__", noting)
        table = await communicator.create_table(sw.SparseSpec("t", 3, sw.Adam()))
        await table.push([1], await table.pull([1]))
    on_loop = [
        each for each, thread in first_threads.items() if thread is threading.current_thread()
    ]
    assert first_threads and not on_loop
