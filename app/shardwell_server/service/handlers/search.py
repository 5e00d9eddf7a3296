"""Handles top-K searches: of this shard's rows, and of all shards for a caller that routes none."""

from collections.abc import Callable
from functools import partial

from shardwell.protocol.chunks import CHUNK_BYTES
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.model import checkpoint_in
from shardwell.protocol.requests import array_bytes
from shardwell.protocol.retrieval import Search, SearchPart, SearchReply
from shardwell.protocol.specs import DenseSpec, Spec
from shardwell.runtime.threads import in_thread, run_by_size
from shardwell.tables import retrieval
from shardwell.tables.planner import Planner
from shardwell_server.service.context import RequestContext
from shardwell_server.service.dispatch import HandlerTable
from shardwell_server.service.polled_reads import PolledReads
from shardwell_server.service.tables import TableFinder
from shardwell_server.service.turns import SEARCHES_AT_ONCE
from shardwell_server.shard.shard import timed
from shardwell_server.storage.retrieval.top_k import TopK, WeightBlock
from shardwell_server.storage.table import STEP_ROWS, IndexedSnapshot, Keys, Table
from shardwell_server.wal.commit_pipeline import CommitPipeline

_ABANDONED_AFTER_S = 5.0
_BYTES_PER_BYTE = 4  # of the request and its answer, with their copies
_ONE_QUERY_BYTES = 4 * CHUNK_BYTES  # scored under one read lock, which takes about a millisecond

_VersionedTable = tuple[Table, IndexedSnapshot | None]  # with the rows that it had in a version


class SearchHandlers:
    def __init__(self, pipeline: CommitPipeline, tables: TableFinder, planner: Planner) -> None:
        self._pipeline = pipeline
        self._shard = pipeline.shard
        self._tables = tables
        self._planner = planner
        self._searches = PolledReads[SearchReply](
            SEARCHES_AT_ONCE, _ABANDONED_AFTER_S, self._shard.memory.headroom_bytes // 8
        )

    def register(self, handlers: HandlerTable) -> None:
        handlers.add(self._search_cluster, Search)
        handlers.add(self._poll_part, SearchPart)

    async def _search_cluster(self, request: Search, context: RequestContext) -> SearchReply:
        table = self._tables.find(request.table, None, context.version)
        best, context.served_version = await retrieval.search(
            self._planner, request, table.generation, context.version
        )
        return SearchReply(*best, checkpoint_in(context.served_version))

    async def _poll_part(self, request: SearchPart, _: RequestContext) -> SearchReply:
        read_id = request.table, request.read_id
        size_bytes = _BYTES_PER_BYTE * (array_bytes(request) + request.answer_bytes)
        return await self._searches.take(read_id, partial(self._search_part, request), size_bytes)

    async def _search_part(self, request: SearchPart) -> SearchReply:
        version = request.version or self._tables.current_version
        request = request.model_copy(update={"version": version})
        _require_searchable(self._find(request)[0].spec, request)
        work_bytes = 64 * (request.queries.size + request.excluded.size)
        top = await run_by_size(work_bytes, TopK, request)
        if request.among is None:
            await self._add_all_rows(request, top)
        else:
            await self._add_rows_of(request, request.among, partial(self._find, request), top)
        best = await run_by_size(256 * len(request.queries) * request.k, top.ranking)
        return SearchReply(*best, version)

    async def _add_all_rows(self, request: SearchPart, top: TopK) -> None:
        """Scan a snapshot of the table. Keys written after the version have their old rows."""
        async with self._shard.locks.read_lock(frozenset([request.table]), wait_forever=False):
            table, preserved = self._find(request)
            batch_bytes = _ONE_QUERY_BYTES if len(request.queries) == 1 else CHUNK_BYTES
            steps = table.weight_steps(top.add_or_copy, batch_bytes, self._pipeline.scratch_dir)
            if preserved is not None:
                top.hidden_keys = await in_thread(preserved.changed_keys)
        async for block in self._shard.run_steps("search", table, steps):
            if block is not None:
                await timed(table, "search", partial(top.add, block))
        changed_keys, top.hidden_keys = top.hidden_keys, top.hidden_keys[:0]
        # The version may have been released meanwhile, but this holds its snapshot.
        await self._add_rows_of(request, changed_keys, lambda: (table, preserved), top)

    async def _add_rows_of(
        self, request: SearchPart, keys: Keys, find: Callable[[], _VersionedTable], top: TopK
    ) -> None:
        """Add the rows that these distinct keys have in the request's version."""
        start = 0
        while start < keys.size:
            async with self._shard.locks.read_lock(frozenset([request.table]), wait_forever=False):
                table, preserved = find()
                page = keys[start : start + table.page_rows(STEP_ROWS)]
                block = await timed(table, "search", partial(_read_block, table, preserved, page))
            await timed(table, "search", partial(top.add, block))
            start += page.size

    def _find(self, request: SearchPart) -> _VersionedTable:
        table = self._tables.find(request.table, request.generation, request.version)
        return table, self._tables.preserved_rows(request.table, request.version)


def _require_searchable(spec: Spec, request: SearchPart) -> None:
    if isinstance(spec, DenseSpec):
        raise InvalidInputError(f"table {request.table!r} is dense: it has no rows to search")
    if (width := request.queries.shape[1]) != spec.dim:
        raise InvalidInputError(
            f"the queries have {width} values each, and table {request.table!r} has {spec.dim}"
        )


def _read_block(table: Table, preserved: IndexedSnapshot | None, keys: Keys) -> WeightBlock:
    exists = table.read(keys, "exists", "zeros")
    if preserved is not None:
        preserved.roll_back(keys, "exists", "zeros", exists)
    keys = keys[exists > 0]
    weights = table.read(keys, "weights", "zeros")
    if preserved is not None:
        preserved.roll_back(keys, "weights", "zeros", weights)
    return WeightBlock.of(keys, weights)
