"""Table locks: which may be held together, and in which order they are granted."""

import asyncio

import pytest

from shardwell_server.shard.locks import TableLocks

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
async def test_reads_share_a_table_and_a_write_waits_to_have_it_alone(asked, at_once):
    locks, may_leave, entered = TableLocks(), asyncio.Event(), []

    async def work(number, kind, names):
        lock = locks.read_lock if kind == "read" else locks.write_lock
        async with lock(None if names == "*" else frozenset(names)):
            entered.append(number)
            await may_leave.wait()

    tasks = [asyncio.create_task(work(n, *text.split())) for n, text in enumerate(asked)]
    await asyncio.sleep(0)
    assert [number in entered for number in range(len(asked))] == at_once
    may_leave.set()
    await asyncio.gather(*tasks)


async def test_a_cancelled_wait_unblocks_later_locks():
    locks, names = TableLocks(), frozenset("a")

    async def take(lock):
        async with lock:
            pass

    async with locks.read_lock(names):
        write = asyncio.create_task(take(locks.write_lock(names)))
        read = asyncio.create_task(take(locks.read_lock(names)))
        await asyncio.sleep(0)
        write.cancel()
        await asyncio.wait_for(read, 60)
