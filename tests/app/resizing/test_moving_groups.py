"""A shard takes over mailboxes, while the others tell it of groups and messages in any order."""

import asyncio
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import shardwell as sw
from shardwell.protocol import resize_requests as resizing
from shardwell.protocol.group_requests import Join, Leave, Receive, Send, Step
from shardwell.protocol.layout import Layout, Place
from shardwell_server.node.node import Duties, Node
from shardwell_server.shard.memory import Memory

pytestmark = pytest.mark.anyio

URLS = ["http://a", "http://b", "http://c"]
MESSAGE = resizing.MoveMessage("r", "g", 2, "note", 0, 7, {"x": np.arange(3)})


def rank(number):
    return {"group": "g", "rank": number, "member": f"m{number}"}


async def shard_of_two(shard):
    place, duties = Place(shard, Layout(0, tuple(URLS[:2]))), Duties(url=URLS[shard])
    node = Node(place, None, Memory(sys.maxsize), lambda url: SimpleNamespace(url=url), duties)
    await node.recover()
    return node


async def plan(node):
    placement = resizing.Placement(0, URLS[:2], [2], "r", "copying", URLS)
    await node.send(resizing.PlanResize("r", placement, []))


@pytest.fixture
async def source():
    node = await shard_of_two(0)
    for number in range(3):
        await node.send(Join(**rank(number), size=3, lease_s=600))
    await asyncio.gather(*(node.send(Step(**rank(number), number=0)) for number in range(3)))
    return node


@pytest.fixture
async def spare():
    await plan(node := await shard_of_two(2))
    return node


def memos_of(node):
    held = node.journal.memos.of("group/g")
    return [resizing.MoveMemos("r", [("group/g", *each)]) for each in held.items()]


@pytest.mark.parametrize("memos_before", [0, 1, 4])
async def test_a_message_may_overtake_what_is_known_of_its_group(source, spare, memos_before):
    orders = memos_of(source)
    orders.insert(memos_before, MESSAGE)
    for order in [*orders, resizing.EndResize("r", True)]:
        await spare.send(order)
    received = await spare.send(Receive(**rank(2), type="note"))
    assert (received.number, received.arrays["x"].tolist()) == (7, [0, 1, 2])
    assert (await spare.send(Step(**rank(2), number=1))).missing == [0, 1]


async def test_a_group_that_has_just_ended_holds_nothing_up(spare):
    await spare.send(MESSAGE)
    await spare.send(resizing.EndResize("r", True))
    assert (await spare.send(Leave(**rank(2)))).unread == 0


async def test_the_news_that_messages_were_lost_moves_with_the_mailbox(source, spare):
    memos = memos_of(source)
    await source.send(Send(**rank(0), to=2, type="note"))
    source.groups.forget_all()  # as a restart or a failover does
    await plan(source)
    await source.send(resizing.HoldSteps("r"))
    moving = source.groups.leaving("r", Layout(1, tuple(URLS)))
    for order in [*memos, *moving, resizing.EndResize("r", True)]:
        await spare.send(order)
    with pytest.raises(sw.ClusterError, match="lost messages"):
        await spare.send(Receive(**rank(2), type="note"))


async def test_a_step_that_a_resize_holds_is_not_reported_as_applied(source):
    def everyone():
        return asyncio.gather(*(source.send(Step(**rank(each), number=1)) for each in range(3)))

    await plan(source)
    await source.send(resizing.HoldSteps("r"))
    assert all(each.missing for each in await everyone())
    await source.send(resizing.EndResize("r", False))
    assert [(each.missing, each.ranks) for each in await everyone()] == [([], [0, 1, 2])] * 3
