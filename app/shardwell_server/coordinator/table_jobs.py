"""Long jobs over a shard's part of a table: digest, describe, shrink, clear and merge.

A job works through the table in steps, and releases the table's lock between them so that training
continues. A step covers a range of positions, where a key's position is its hash. A job that writes
logs its cursor atomically with each step, so it resumes after a restart without repeating any.
"""

import asyncio

from shardwell.protocol.description import Description
from shardwell.protocol.errors import MemoryLimitError, ShardwellError
from shardwell.protocol.replies import Digest, RowCountReply
from shardwell.protocol.requests import DescribeRows, WriteId
from shardwell.protocol.shard_requests import (
    ClearPart,
    CommitLoad,
    DigestPart,
    MergeRange,
    ShrinkPart,
    ShrinkRange,
)
from shardwell_server.shard import record_handlers
from shardwell_server.shard.shard import Shard
from shardwell_server.storage.table import STEP_ROWS, Table, ranges_from
from shardwell_server.wal.commit_pipeline import CommitPipeline
from shardwell_server.wal.entries import MetadataEntry

_MERGE_TOPIC = "merge"


async def digest(pipeline: CommitPipeline, request: DigestPart) -> Digest:
    """Return this shard's term of the table's digest, which is a sum modulo 2**64."""
    shard = pipeline.shard
    async with shard.locks.read_lock(frozenset([request.table])):
        table = shard.catalog.find_for_client(request.table, request.generation)
        steps = table.digest_steps(pipeline.scratch_dir)
    total = sum([term async for term in shard.run_steps("digest", table, steps)])
    return Digest(f"{total % 2**64:016x}")


async def describe(shard: Shard, request: DescribeRows) -> Description:
    """Return statistics of as many rows as can be read in `request.seconds`.

    Positions are hashes, so the first pages are an unbiased sample.
    """
    clock = asyncio.get_running_loop().time
    deadline, cursor = clock() + request.seconds, 0

    def live_table() -> Table:  # looked up for every step, since the table may be replaced
        return shard.catalog.find_for_client(request.table, request.generation)

    def describe_page(table: Table) -> list[Description]:
        chunks = table.chunks_at(positions, state=False)
        return [Description.of(chunk) for chunk in chunks if chunk.weights.shape[1]]

    part = live_table().describe()
    total = Description(rows=part.rows, pulled=part.pulled, pulled_missing=part.pulled_missing)
    while positions := live_table().page(cursor, STEP_ROWS // 4):
        async with live_table().prefetched(positions):
            page = await shard.read("describe", request.table, request.generation, describe_page)
        total, cursor = Description.sum([total, *page]), positions.stop
        if clock() > deadline:
            break
    return total


async def shrink(pipeline: CommitPipeline, request: ShrinkPart) -> RowCountReply:
    """Decay the counts and evict rows. A repeat resumes at the cursor, so no row decays twice."""
    name, generation, topic = request.table, request.generation, f"shrink/{request.table}"
    progress = pipeline.metadata_store.get_topic(topic).get("progress", {})
    cursor = progress["cursor"] if progress.get("id") == request.id else 0
    # Eviction thins out the positions behind the cursor, so the step length is measured only once.
    step_length = len(pipeline.shard.catalog.find(name, generation).page(0, STEP_ROWS))
    evicted_rows = 0
    for positions in ranges_from(cursor, step_length):
        step = ShrinkRange(name, generation, request.counts, positions.start, positions.stop)
        metadata = MetadataEntry(topic, "progress", {"id": request.id, "cursor": positions.stop})
        async with pipeline.shard.catalog.find(name, generation).prefetched(positions):
            reply = await pipeline.commit(step, metadata=metadata)
        assert isinstance(reply, RowCountReply)
        evicted_rows += reply.rows
    await pipeline.wait_durable(is_synced=True)
    return RowCountReply(evicted_rows)


async def clear(
    pipeline: CommitPipeline, request: ClearPart, write_id: WriteId | None
) -> RowCountReply:
    """Remove all rows, at most once for each `request.id`.

    The coordinator repeats the command while another shard is unreachable. Training may have
    continued on this shard meanwhile, and a repeat must not remove those new rows.
    """
    table = pipeline.shard.catalog.find(request.table, request.generation)
    topic = _clear_topic(request.table)
    if request.id is not None and last_clear_id(pipeline, request.table) == request.id:
        await pipeline.wait_durable(is_synced=True)
        return RowCountReply(pipeline.metadata_store.get_topic(topic)["last"]["rows"])
    receipt = {"id": request.id or "", "generation": table.generation, "rows": table.key_count}
    del table  # or this reference would keep the old rows in memory during the commit
    record = request.with_changes({"id": None})
    reply = await pipeline.commit(record, write_id, MetadataEntry(topic, "last", receipt))
    assert isinstance(reply, RowCountReply)
    return reply


def last_clear_id(pipeline: CommitPipeline, table: str) -> str:
    """Return the id of the last clear of the table's current generation, or "" if it had none."""
    receipt = pipeline.metadata_store.get_topic(_clear_topic(table)).get("last")
    if receipt is None or receipt["generation"] != pipeline.shard.catalog.tables[table].generation:
        return ""
    return str(receipt["id"])


def _clear_topic(table: str) -> str:
    return f"clear/{table}"


async def commit_load(
    pipeline: CommitPipeline, request: CommitLoad, write_id: WriteId | None
) -> None:
    """Put the staged tables in service. A merge first moves their rows into the live tables.

    If one table's merge fails, the other tables are committed, and then its error is raised.
    """
    shard, failures = pipeline.shard, dict[str, ShardwellError]()
    merged_names = record_handlers.tables_to_merge(shard, request)
    for name in merged_names:
        try:
            await _merge(pipeline, name, request.weights_only)
        except MemoryLimitError as error:  # which includes a full or a damaged disk
            failures[name] = error
    generations = {name: table.generation for name, table in shard.catalog.staged.items()}
    ready = [
        name for name in generations.keys() - failures if generations[name] == request.generation
    ]
    record = request.with_changes(
        {"is_merged": bool(merged_names) or None, "held_back": list(failures) or None}
    )
    if ready:
        # An entry without a key deletes the topic, and with it the cursors of all merges.
        cursors = MetadataEntry(_MERGE_TOPIC) if len(ready) == len(generations) else None
        await pipeline.commit(record, None if failures else write_id, cursors)
    for failure in failures.values():
        raise failure


async def _merge(pipeline: CommitPipeline, name: str, weights_only: bool) -> None:
    shard = pipeline.shard
    progress = pipeline.metadata_store.get_topic(_MERGE_TOPIC).get(name)
    if progress is None or not record_handlers.is_being_merged(shard, name):
        step_length = len(shard.catalog.staged[name].page(0, STEP_ROWS))
        progress = {"cursor": 0, "length": step_length, "weights_only": weights_only}
    for positions in ranges_from(progress["cursor"], progress["length"]):
        step = MergeRange(name, weights_only, positions.start, positions.stop)
        metadata = MetadataEntry(_MERGE_TOPIC, name, progress | {"cursor": positions.stop})
        async with record_handlers.staged_table(shard, name).prefetched(positions):
            await pipeline.commit(step, metadata=metadata)


async def finish_merge(pipeline: CommitPipeline) -> None:
    """Finish an interrupted merge. It cannot be undone, and its table takes no writes."""
    shard = pipeline.shard
    for name, progress in list(pipeline.metadata_store.get_topic(_MERGE_TOPIC).items()):
        if record_handlers.is_being_merged(shard, name):
            generation = shard.catalog.staged[name].generation
            command = CommitLoad(generation, merge=True, weights_only=progress["weights_only"])
            await commit_load(pipeline, command, None)
