"""Work on a whole table that takes many turns, so that training goes on in between."""

import asyncio
from functools import partial

from shardwell.protocol.description import Description
from shardwell.protocol.errors import ClusterError
from shardwell.protocol.replies import Digest, Removed
from shardwell.protocol.requests import DescribeRows, WriteId
from shardwell.protocol.shard_requests import (
    ClearPart,
    CommitLoad,
    DigestPart,
    MergeRange,
    ShrinkPart,
    ShrinkRange,
)
from shardwell.runtime.threads import in_thread
from shardwell_server.log.entries import Memo
from shardwell_server.log.journal import Journal
from shardwell_server.shard import changes
from shardwell_server.shard.shard import Shard
from shardwell_server.tables.table import STEP_ROWS, Table, ranges_from

_MERGE = "merge"


async def digest(journal: Journal, request: DigestPart) -> Digest:
    shard = journal.shard
    async with shard.turns.reading(frozenset([request.table])):
        table = shard.current(request.table, request.generation)
        steps = table.digest_steps(journal.scratch)
    total = sum([term async for term in shard.take_steps("digest", table, steps)])
    return Digest(f"{total % 2**64:016x}")


async def describe(shard: Shard, request: DescribeRows) -> Description:
    """Positions are hashes, so the first pages are a fair sample."""
    clock, address = asyncio.get_running_loop().time, (request.table, request.generation)
    deadline, cursor = clock() + request.seconds, 0

    def examine(table: Table) -> list[Description]:
        chunks = table.chunks_at(positions, state=False)
        return [Description.of(each) for each in chunks if each.weights.shape[1]]

    part = shard.current(*address).describe()
    found = Description(rows=part.rows, pulled=part.pulled, pulled_missing=part.pulled_missing)
    while positions := shard.current(*address).page(cursor, STEP_ROWS // 4):
        async with shard.holding(shard.current(*address), positions):
            pages = await shard.read("describe", *address, examine)
        found, cursor = Description.sum([found, *pages]), positions.stop
        if clock() > deadline:
            break
    return found


async def shrink(journal: Journal, request: ShrinkPart) -> Removed:
    """Each step notes how far it came, so that no row decays twice after a restart."""
    topic, evicted, address = f"shrink/{request.table}", 0, (request.table, request.generation)
    progress = journal.memos.of(topic).get("progress", {})
    cursor = progress["cursor"] if progress.get("id") == request.id else 0
    # Rows go as it passes, so the length of a step is settled while they are still evenly spread.
    length = len(journal.shard.find(*address).page(0, STEP_ROWS))
    for positions in ranges_from(cursor, length):
        step = ShrinkRange(*address, request.counts, positions.start, positions.stop)
        memo = Memo(topic, "progress", {"id": request.id, "cursor": positions.stop})
        async with journal.shard.holding(journal.shard.find(*address), positions):
            removed = await journal.commit(step, memo=memo)
        assert isinstance(removed, Removed)
        evicted += removed.rows
    await journal.until_safe(is_synced=True)
    return Removed(evicted)


async def clear(journal: Journal, request: ClearPart, write_id: WriteId | None) -> Removed:
    """Once for each id, since training may go on here while another shard is waited for."""
    table, topic = journal.shard.find(request.table, request.generation), _cleared(request.table)
    if request.id is not None and last_clear(journal, request.table) == request.id:
        await journal.until_safe(is_synced=True)
        return Removed(journal.memos.of(topic)["last"]["rows"])
    last = {"id": request.id or "", "generation": table.generation, "rows": table.keys_held}
    del table  # so that the clear frees its rows
    record = request.changed({"id": None})
    removed = await journal.commit(record, write_id, Memo(topic, "last", last))
    assert isinstance(removed, Removed)
    return removed


def last_clear(journal: Journal, table: str) -> str:
    last = journal.memos.of(_cleared(table)).get("last")
    is_current = last is not None and last["generation"] == journal.shard.tables[table].generation
    return last["id"] if last is not None and is_current else ""


def _cleared(table: str) -> str:
    return f"clear/{table}"


async def commit_load(journal: Journal, request: CommitLoad, write_id: WriteId | None) -> None:
    """A merge goes in steps. Each notes how far it came, so that it can go on after a restart."""
    shard, record = journal.shard, request.changed({"is_merged": None})
    try:
        for name in changes.tables_to_merge(shard, request):
            progress = journal.memos.of(_MERGE).get(name)
            if progress is None or not changes.is_being_merged(shard, name):
                length = len(shard.staged[name].page(0, STEP_ROWS))
                progress = {"cursor": 0, "length": length, "weights_only": request.weights_only}
            for positions in ranges_from(progress["cursor"], progress["length"]):
                step = MergeRange(name, request.weights_only, positions.start, positions.stop)
                memo = Memo(_MERGE, name, progress | {"cursor": positions.stop})
                await _merge(journal, step, memo)
            record = request.changed({"is_merged": True})
        await journal.commit(record, write_id, Memo(_MERGE))
    except ClusterError as error:
        if error.code != "upgrade_needed":
            raise
        # An older backup knows no steps, so the one record does what is left.
        await journal.commit(request.changed({"is_merged": None}), write_id, Memo(_MERGE))


async def _merge(journal: Journal, step: MergeRange, memo: Memo) -> None:
    shard, positions = journal.shard, range(step.start, step.stop)
    loaded, live = changes.staged_table(shard, step.table), shard.find(step.table, None)
    async with shard.holding(loaded, positions):
        if live.caches:
            async with shard.turn_at(loaded):
                chunks = await in_thread(partial(loaded.chunks_at, positions, state=False))
            while chunks:
                await shard.warm(live, chunks.pop().keys)
        await journal.commit(step, memo=memo)


async def finish_merge(journal: Journal) -> None:
    """One that has begun cannot be undone, so it ends before anything else is staged."""
    shard = journal.shard
    for name, progress in list(journal.memos.of(_MERGE).items()):
        if changes.is_being_merged(shard, name):
            commit = CommitLoad(shard.staged[name].generation, True, progress["weights_only"])
            await commit_load(journal, commit, None)
