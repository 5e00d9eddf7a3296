"""Work on a whole table that takes many turns, so that training goes on in between."""

from shardwell.protocol import shard_requests
from shardwell.protocol.replies import Digest, Removed
from shardwell_server.log.entries import Memo
from shardwell_server.log.journal import Journal
from shardwell_server.tables.rows.digest import digest_rows

_SHRINK_ROWS = 1 << 16  # in one turn


async def digest(journal: Journal, request: shard_requests.DigestPart) -> Digest:
    async with journal.turn:
        guard = journal.shard.find(request.table, request.generation)
        walk = guard.table.walk(digest_rows, scratch=journal.scratch)
    total = sum([term async for term in guard.steps("digest", walk)])
    return Digest(f"{total % 2**64:016x}")


async def shrink(journal: Journal, request: shard_requests.ShrinkPart) -> Removed:
    """Each step notes how far it came, so that no row decays twice after a restart."""
    topic, evicted = f"shrink/{request.table}", 0
    progress = journal.memos.get(topic, {}).get("progress", {})
    cursor = progress["cursor"] if progress.get("id") == request.id else 0
    table = journal.shard.find(request.table, request.generation).table
    while positions := table.page(cursor, _SHRINK_ROWS):
        cursor = positions.stop
        step = shard_requests.ShrinkRange(
            request.table, request.generation, request.counts, positions.start, cursor
        )
        memo = Memo(topic, "progress", {"id": request.id, "cursor": cursor})
        evicted += getattr(await journal.apply(step, patient=True, memo=memo), "rows", 0)
    return Removed(evicted)
