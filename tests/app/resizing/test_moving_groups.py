"""A shard takes over mailboxes, while the others tell it of groups and messages in any order."""

import asyncio
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import shardwell as sw
from shardwell.protocol import resize_requests as resizing
from shardwell.protocol.group_requests import Join, Leave, Receive, Send, Step
from shardwell.protocol.layout import ShardLayout, ShardPlace
from shardwell_server.node.config import NodeConfig
from shardwell_server.node.node import Node
from shardwell_server.shard.memory import MemoryBudget
from support.errors import raises_code

pytestmark = pytest.mark.anyio

URLS = ["http://a", "http://b", "http://c"]
MESSAGE = resizing.MoveMessage("r", "g", 2, "note", 0, 7, {"x": np.arange(3)})


def rank(number):
    return {"group": "g", "rank": number, "member": f"m{number}"}


async def shard_of_two(shard):
    place, config = ShardPlace(shard, ShardLayout(0, tuple(URLS[:2]))), NodeConfig(url=URLS[shard])
    node = Node(
        place, None, MemoryBudget(sys.maxsize), lambda url: SimpleNamespace(url=url), config
    )
    await node.lifecycle.recover()
    return node


async def plan(node):
    placement = resizing.Placement(0, URLS[:2], [2], "r", "copying", URLS)
    await node.link.send(resizing.PlanResize("r", placement, []))


@pytest.fixture
async def source():
    node = await shard_of_two(0)
    for number in range(3):
        await node.link.send(Join(**rank(number), size=3, lease_s=600))
    await asyncio.gather(*(node.link.send(Step(**rank(number), number=0)) for number in range(3)))
    return node


@pytest.fixture
async def spare():
    await plan(node := await shard_of_two(2))
    return node


def metadata_of(node):
    entries = node.pipeline.metadata_store.get_topic("group/g")
    return [resizing.MoveMemos("r", [("group/g", *entry)]) for entry in entries.items()]


@pytest.mark.parametrize("entries_before", [0, 1, 4])
async def test_a_message_may_overtake_what_is_known_of_its_group(source, spare, entries_before):
    commands = metadata_of(source)
    commands.insert(entries_before, MESSAGE)
    for command in [*commands, resizing.EndResize("r", True)]:
        await spare.link.send(command)
    received = await spare.link.send(Receive(**rank(2), type="note", epoch=1))
    assert (received.number, received.arrays["x"].tolist()) == (7, [0, 1, 2])
    assert (await spare.link.send(Step(**rank(2), number=1, epoch=1))).missing == [0, 1]


async def test_a_group_that_has_just_ended_holds_nothing_up(spare):
    await spare.link.send(MESSAGE)
    await spare.link.send(resizing.EndResize("r", True))
    assert (await spare.link.send(Leave(**rank(2), epoch=1))).unread == 0


async def test_the_news_that_messages_were_lost_moves_with_the_mailbox(source, spare):
    metadata = metadata_of(source)
    await source.link.send(Send(**rank(0), to=2, type="note"))
    source.groups.clear()  # as a restart or a failover does
    await plan(source)
    await source.link.send(resizing.HoldSteps("r"))
    moving = source.groups.outgoing_messages("r", ShardLayout(1, tuple(URLS)))
    for command in [*metadata, *moving, resizing.EndResize("r", True)]:
        await spare.link.send(command)
    with raises_code("group_lost", sw.ClusterError, match="messages"):
        await spare.link.send(Receive(**rank(2), type="note", epoch=1))


async def test_a_step_that_a_resize_holds_is_not_reported_as_applied(source):
    def step_all_ranks():
        return asyncio.gather(*(source.link.send(Step(**rank(n), number=1)) for n in range(3)))

    await plan(source)
    await source.link.send(resizing.HoldSteps("r"))
    assert all(step.missing for step in await step_all_ranks())
    await source.link.send(resizing.EndResize("r", False))
    assert [(step.missing, step.ranks) for step in await step_all_ranks()] == [([], [0, 1, 2])] * 3
