"""Which work on a shard's tables may overlap."""

import asyncio

import pytest

from shardwell_server.shard.turns import Turns

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("asked", "at_once"),
    [
        (["read ab", "read ab", "read b"], [True, True, True]),
        (["write a", "write b", "read c"], [True, True, True]),
        (["write ab", "read b", "write a"], [True, False, False]),
        (["read a", "write a", "read a", "read b"], [True, False, False, True]),
        (["read *", "read a", "write b"], [True, True, False]),
        (["read a", "write *", "read b"], [True, False, False]),
    ],
    ids=lambda value: ", ".join(map(str, value)),
)
async def test_reads_share_a_table_and_a_write_has_it_alone_in_its_turn(asked, at_once):
    turns, may_leave, entered = Turns(), asyncio.Event(), []

    async def work(number, kind, names):
        turn = turns.reading if kind == "read" else turns.writing
        async with turn(None if names == "*" else frozenset(names)):
            entered.append(number)
            await may_leave.wait()

    tasks = [asyncio.create_task(work(n, *each.split())) for n, each in enumerate(asked)]
    await asyncio.sleep(0)
    assert [number in entered for number in range(len(asked))] == at_once
    may_leave.set()
    await asyncio.gather(*tasks)


async def test_a_cancelled_wait_lets_those_behind_it_go():
    turns, names = Turns(), frozenset("a")

    async def take(turn):
        async with turn:
            pass

    async with turns.reading(names):
        write = asyncio.create_task(take(turns.writing(names)))
        read = asyncio.create_task(take(turns.reading(names)))
        await asyncio.sleep(0)
        write.cancel()
        await asyncio.wait_for(read, 60)
