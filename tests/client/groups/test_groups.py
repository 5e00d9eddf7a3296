"""Barriers, sums, messages and remote stages, between real clients of real shards."""

import asyncio
import random
import subprocess
import sys
import time
from contextlib import AsyncExitStack

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shardwell as sw
from shardwell.protocol.limits import MAILBOX_MESSAGES_MAX
from shardwell_server.groups import mailboxes
from support import needs
from support.errors import raises_code
from support.groups import in_group, new_name
from support.proxy import proxy_for
from support.shards import ROOT, Shards

JOIN_AND_HANG = """
import sys, shardwell as sw
with sw.connect_sync(sys.argv[1]) as ps, sw.SyncMember(ps, sys.argv[2], 1, 2, lease_s=1.5):
    print("joined", flush=True)
    input()
"""


@pytest.fixture
def url(clusters, connect):
    connect(2)
    return clusters[2].url


def test_nobody_passes_a_reused_barrier_early(url):
    arrivals = []

    def work(ps, member):
        for round in range(10):
            time.sleep(random.Random(f"{member.rank}{round}").random() / 50)
            arrivals.append(round)
            assert member.barrier("same") == [0, 1, 2]
            assert arrivals.count(round) == 3

    in_group(url, 3, work)


def test_a_timeout_names_the_missing_ranks_and_withdraws(url):
    name = new_name()
    with sw.connect_sync(url) as ps, sw.SyncMember(ps, name, 0, 3) as first:
        with raises_code(
            "group_timeout", sw.GroupError, match=r"0.3 s for ranks \[1, 2\] at barrier 'go'"
        ):
            first.barrier("go", timeout_s=0.3)
        with (
            sw.SyncMember(ps, name, 1, 3) as second,
            pytest.raises(sw.GroupError, match=r"ranks \[0, 2\]"),
        ):
            second.barrier("go", timeout_s=0.3)


@pytest.mark.slow
def test_a_killed_trainer_is_an_error_and_can_rejoin(url):
    name, pipes = new_name(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with sw.connect_sync(url) as ps, sw.SyncMember(ps, name, 0, 2, timeout_s=60) as member:
        with subprocess.Popen([sys.executable, "-c", JOIN_AND_HANG, url, name], **pipes) as other:
            other.stdout.readline()
            with raises_code("group_timeout", sw.GroupError):  # heartbeats keep it alive
                member.barrier(timeout_s=2)
            other.kill()
        for wait in (member.barrier, lambda: member.receive("news")):
            with raises_code("member_lost", sw.GroupError, match=r"ranks \[1\]"):
                wait()
        with sw.SyncMember(ps, name, 1, 2) as reborn:
            reborn.send(0, "news", b"back")
            assert member.receive("news")[:2] == (1, b"back")
        assert member.barrier() == [0]


def test_a_rank_that_is_taken_over_is_told(url):
    name = new_name()
    with sw.connect_sync(url) as ps:
        with (
            raises_code("member_replaced", sw.GroupError, match="rank 0"),
            sw.SyncMember(ps, name, 0, 1) as old,
            sw.SyncMember(ps, name, 0, 1),
        ):
            old.barrier()
        with sw.SyncMember(ps, name, 0, 2), pytest.raises(sw.InvalidInputError, match="size 2"):
            sw.SyncMember(ps, name, 1, 3).__enter__()


def test_metrics_merge_exactly(url, rng):
    logits, labels = rng.normal(size=3000), rng.integers(2, size=3000)
    whole = sw.Scores()
    whole.add(logits, labels)

    def work(ps, member):
        own, rows = sw.Scores(), np.split(np.arange(3000), [0, 700])[member.rank]
        own.add(logits[rows], labels[rows])
        merged = member.merge(own)
        sums = member.sum([2**60 + member.rank, 1]).tolist(), float(member.sum(0.25))
        return merged.auc, merged.log_loss, sums

    assert in_group(url, 3, work) == [(whole.auc, whole.log_loss, ([3 * 2**60 + 3, 3], 0.75))] * 3


@pytest.mark.slow
@pytest.mark.anyio
async def test_messages_and_barriers_survive_lost_replies(clusters):
    chance, name = random.Random(0), new_name()
    async with proxy_for(clusters[1].ports[0]) as proxy, AsyncExitStack() as stack:
        ps = await stack.enter_async_context(sw.connect(proxy.url))
        members = [await stack.enter_async_context(sw.Member(ps, name, r, 3)) for r in range(3)]
        proxy.fate = lambda _: chance.choice(["pass", "pass", "lose reply", "lose request"])

        async def talk(member):
            for number in range(20):
                await member.send(0, "even" if number % 2 == 0 else "odd", arrays={"n": number})
                assert await member.sum(number) == 3 * number

        await asyncio.gather(*map(talk, members))
        for type, first in (("odd", 1), ("even", 0)):
            messages = [await members[0].receive(type) for _ in range(30)]
            for sender in range(3):
                numbers = [each.arrays["n"] for each in messages if each.sender == sender]
                assert numbers == [*range(first, 20, 2)]


def test_arrays_keep_their_type_and_shape(url, rng):
    arrays = {
        kind: rng.integers(100, size=shape).astype(kind)
        for kind, shape in (
            ("bool", (2,)),
            ("float16", (2, 3, 4)),
            ("int8", (0, 5)),
            ("uint64", (1,)),
        )
    }

    def work(ps, member):
        member.send(1 - member.rank, "x", b"\0\xff", arrays=arrays | {"swapped": np.ones(2, ">f8")})
        message = member.receive("x")
        assert (message.data, message.arrays.pop("swapped").tolist()) == (b"\0\xff", [1, 1])
        for kind, array in arrays.items():
            assert_array_equal(message.arrays[kind], array, strict=True)
        with pytest.raises(sw.InvalidInputError, match="numbers"):
            member.send(0, "x", arrays={"text": ["a"]})

    in_group(url, 2, work)


def test_a_full_mailbox_holds_the_sender_back_and_unread_mail_is_an_error(url):
    with (
        sw.connect_sync(url) as ps,
        raises_code("unread_messages", sw.GroupError, match=f"{MAILBOX_MESSAGES_MAX} messages"),
        sw.SyncMember(ps, new_name(), 0, 1) as member,
    ):
        for _ in range(MAILBOX_MESSAGES_MAX + 1):
            member.send(0, "x")
        with raises_code("group_timeout", sw.GroupError, match="rank 0"):
            member.send(0, "x", timeout_s=0.1)
        member.receive("x")
        member.receive("x")
        member.send(0, "x")


def test_a_worker_runs_profiles_and_stops(url):
    def double(x):
        return {"y": 2 * x}

    def work(ps, member):
        if member.rank == 2:
            return member.serve({"double": double, "fail": lambda: 1 / 0}, stops=2)
        worker = member.worker(2)
        for stage, cause in (("fail", "ZeroDivisionError"), ("other", "no stage 'other'")):
            with raises_code("stage_failed", sw.GroupError, match=f"rank 2: .*{cause}"):
                worker.call(stage)
        if member.rank == 1:
            member.receive("your-turn")
        worker.start_profiler()
        for _ in range(3):
            assert worker.call("double", x=[member.rank, 5])["y"].tolist() == [2 * member.rank, 10]
        profile = worker.stop_profiler()
        assert profile.calls == {"double": 3} and profile.seconds["double"] > 0
        assert "(double)" in profile.report
        if member.rank == 0:
            member.send(1, "your-turn")
        worker.stop()
        return "done"

    assert in_group(url, 3, work) == ["done", "done", None]


@pytest.mark.slow
def test_the_split_model_example_matches_the_unsplit_model(url):
    needs.module("torch")
    output = subprocess.check_output(
        [sys.executable, ROOT / "examples/split_model.py", url], text=True
    )
    *_, losses, difference = output.splitlines()
    first, last = map(float, losses.split()[-3::2])
    assert last < 0.8 * first and float(difference.split()[-1]) < 1e-5


def test_shards_are_profiled_and_stopped_through_the_client():
    with Shards(2) as shards, sw.connect_sync(shards.url) as ps:
        table = ps.create_table(sw.SparseSpec("t", 4))
        table.push([0, 1], np.ones((2, 4)))
        ps.start_profiler()
        table.pull([1])
        first, second = ps.stop_profiler()
        assert (first, set(second["t"])) == ({"t": {}}, {"queue", "pull"})
        ps.stop_shards()
        assert [process.wait(30) for process in shards.processes] == [0, 0]


def test_the_last_rank_can_rejoin_after_the_others_have_left(connect):
    ps = connect("local")
    with pytest.raises(KeyError), sw.SyncMember(ps, "g", 1, 2):
        with sw.SyncMember(ps, "g", 0, 2) as first:
            first.send(1, "x", b"kept")
        raise KeyError
    with sw.SyncMember(ps, "g", 1, 2, timeout_s=1) as reborn:
        assert (reborn.receive("x").data, reborn.barrier()) == (b"kept", [1])


@pytest.mark.anyio
async def test_a_cancelled_sum_is_withdrawn():
    async with (
        sw.connect("local") as ps,
        sw.Member(ps, "g", 0, 2) as first,
        sw.Member(ps, "g", 1, 2) as second,
    ):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(first.sum(1), 0.05)
        assert await asyncio.gather(second.sum(10), first.sum(2)) == [12, 12]


@pytest.mark.anyio
async def test_a_worker_outlasts_one_trainer_but_not_all():
    async with sw.connect("local") as ps, sw.Member(ps, "g", 2, 3) as worker:
        serving = asyncio.create_task(worker.serve({"echo": dict}, stops=2))
        async with sw.Member(ps, "g", 0, 3) as healthy:
            with pytest.raises(KeyError):
                async with sw.Member(ps, "g", 1, 3):
                    raise KeyError
            await asyncio.sleep(0.6)
            assert await healthy.worker(2).call("echo", x=1) == {"x": 1}
        with raises_code("member_left", sw.GroupError):
            await serving


def test_messages_that_were_read_are_freed(connect, monkeypatch):
    monkeypatch.setattr(mailboxes, "MAILBOXES_MAX", 2)
    with sw.SyncMember(connect("local"), "g", 0, 1, lease_s=2, timeout_s=30) as member:
        for number in range(6):
            member.send(0, f"type-{number}", b"x")
            assert member.receive(f"type-{number}").data == b"x"


def test_a_worker_refuses_a_call_of_another_version_and_serves_on(url):
    def work(ps, member):
        if member.rank == 1:
            return member.serve({})
        member.send(1, "stage-call", b'{"id": "a", "version": 2}')
        answer = member.receive("stage-answer-1").data
        member.worker(1).stop()
        return answer

    assert b"version 1, not 2" in in_group(url, 2, work)[0]


def test_a_member_refuses_a_blocking_client(connect):
    with pytest.raises(sw.InvalidInputError, match="use SyncMember"):
        sw.Member(connect("local"), "g", 0, 1)
