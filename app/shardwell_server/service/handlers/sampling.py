"""Handles draws of keys from this shard.

The first draw from a table builds a `SamplingIndex` with one scan. Each later one first applies
the writes that the change feed has reported, so it sees every write that was acknowledged before.
"""

import asyncio
import weakref
from collections.abc import Iterable
from functools import partial

import numpy as np

from shardwell.protocol.chunks import Chunk
from shardwell.protocol.counts import no_counts_error
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.retrieval import SamplePart, SampleReply
from shardwell.protocol.specs import DenseSpec
from shardwell.runtime.threads import in_thread, run_by_size
from shardwell.tables.routing import distinct
from shardwell_server.service.context import RequestContext
from shardwell_server.service.dispatch import HandlerTable
from shardwell_server.service.polled_reads import PolledReads
from shardwell_server.service.turns import SAMPLES_AT_ONCE
from shardwell_server.shard.shard import timed
from shardwell_server.storage.change_feed import KeyLog
from shardwell_server.storage.retrieval.sampling import (
    BUILD_BYTES_PER_KEY,
    SamplingIndex,
    Weights,
    sampling_weights,
)
from shardwell_server.storage.table import STEP_ROWS, Keys, Table
from shardwell_server.wal.commit_pipeline import CommitPipeline

_ABANDONED_AFTER_S = 5.0
_INDEX_IDLE_S = 300.0  # after which an index is freed, and writes no longer pay to update it
_POWERS_MAX = 4  # the indexes that one table keeps
_LOGGED_KEYS_MIN = 1 << 20  # if more keys than this and than the table has are written, scan again
_LOGGED_WRITES_MAX = 1 << 14
_DRAW_WORK_BYTES = 2048
_BYTES_PER_DRAW = 96  # with scratch arrays


class _Sampler:
    """The index of one table for one power. It does not refer to the table, which may be freed."""

    def __init__(self, power: float) -> None:
        self.power = power
        self.lock = asyncio.Lock()
        self.index = SamplingIndex(np.empty(0, np.uint64), np.empty(0))
        self.log: KeyLog | None = None
        self.sequence = 0  # of the log's last write that the index has
        # The log reports no resize or shrink, so the index is built again if this has changed.
        self.valid_for: object = None
        self.expiry: asyncio.TimerHandle | None = None


class SampleHandler:
    def __init__(self, pipeline: CommitPipeline) -> None:
        self._pipeline = pipeline
        self._shard = pipeline.shard
        self._draws = PolledReads[SampleReply](
            SAMPLES_AT_ONCE, _ABANDONED_AFTER_S, self._shard.memory.headroom_bytes // 8
        )
        self._samplers = weakref.WeakKeyDictionary[Table, dict[float, _Sampler]]()

    def register(self, handlers: HandlerTable) -> None:
        handlers.add(self._poll, SamplePart)

    async def _poll(self, request: SamplePart, _: RequestContext) -> SampleReply:
        read_id = request.table, request.read_id
        return await self._draws.take(
            read_id, partial(self._draw, request), _BYTES_PER_DRAW * request.count
        )

    async def _draw(self, request: SamplePart) -> SampleReply:
        table = self._shard.catalog.find_for_client(request.table, request.generation)
        if isinstance(table.spec, DenseSpec):
            raise InvalidInputError(f"table {request.table!r} is dense: it has no keys to sample")
        if request.power and not table.spec.count_columns:
            raise no_counts_error(request.table)
        sampler = self._sampler_for(table, request.power)
        try:
            async with sampler.lock:
                await self._refresh(table, sampler)
                # A resize or a load may have come meanwhile.
                self._shard.catalog.find_for_client(request.table, request.generation)
                if not (request.count and sampler.index.total):
                    return SampleReply(np.empty(0, np.uint64), np.empty(0), sampler.index.total)
                generator = np.random.default_rng([request.seed, self._shard.place.shard])
                uniforms = generator.random(request.count)
                work_bytes = _DRAW_WORK_BYTES * request.count
                keys, weights = await run_by_size(work_bytes, sampler.index.draw, uniforms)
                return SampleReply(keys, weights, sampler.index.total)
        finally:
            self._free_later(table, sampler)

    def _sampler_for(self, table: Table, power: float) -> _Sampler:
        samplers = self._samplers.setdefault(table, {})
        samplers[power] = sampler = samplers.pop(power, None) or _Sampler(power)
        if len(samplers) > _POWERS_MAX:
            self._free(weakref.ref(table), next(iter(samplers)))
        return sampler

    def _free_later(self, table: Table, sampler: _Sampler) -> None:
        if sampler.expiry is not None:
            sampler.expiry.cancel()
        if self._samplers[table].get(sampler.power) is sampler:
            free = partial(self._free, weakref.ref(table), sampler.power)
            sampler.expiry = asyncio.get_running_loop().call_later(_INDEX_IDLE_S, free)
        else:  # it was freed while it was in use
            _unsubscribe(table, sampler)

    def _free(self, reference: weakref.ref[Table], power: float) -> None:
        if (table := reference()) is None or not (
            sampler := self._samplers[table].pop(power, None)
        ):
            return
        if sampler.expiry is not None:
            sampler.expiry.cancel()
        if not sampler.lock.locked():
            _unsubscribe(table, sampler)

    async def _refresh(self, table: Table, sampler: _Sampler) -> None:
        """Bring the index up to date. If this is interrupted, the next call builds it anew."""
        valid_for, sampler.valid_for = sampler.valid_for, None
        async with self._shard.catalog.locked(table):
            state = table.place, table.foreign_rows is None, table.shrink_steps
            log = sampler.log
            writes = log.since(sampler.sequence) if log and state == valid_for else None
            if log is None or writes is None:
                _unsubscribe(table, sampler)
                log = sampler.log = KeyLog(
                    _LOGGED_WRITES_MAX, max(_LOGGED_KEYS_MIN, table.key_count)
                )
                table.feed.subscribe(log)
                steps = table.snapshot(self._pipeline.scratch_dir).steps
            sampler.sequence = log.sequence
            log.drain()
        if writes is None:
            with self._shard.reserved_for_read(BUILD_BYTES_PER_KEY * table.key_count):
                chunks = self._shard.run_steps("sample", table, steps)
                parts = [
                    await in_thread(_weigh, table, [chunk], sampler.power) async for chunk in chunks
                ]
                sampler.index = await in_thread(lambda: SamplingIndex(*_joined(parts)))
        elif writes:
            await self._apply_writes(table, sampler, writes)
        sampler.valid_for = state

    async def _apply_writes(self, table: Table, sampler: _Sampler, writes: list[Keys]) -> None:
        def read(keys: Keys) -> tuple[Keys, Weights]:
            chunks, absent = table.chunks_of(keys)
            return _joined([_weigh(table, chunks, sampler.power), (absent, np.zeros(absent.size))])

        keys, parts = await in_thread(lambda: distinct(np.concatenate(writes)).keys), []
        for start in range(0, keys.size, page_rows := table.page_rows(STEP_ROWS)):
            async with self._shard.catalog.locked(table):
                page = keys[start : start + page_rows]
                parts.append(await timed(table, "sample", partial(read, page)))
        await in_thread(lambda: sampler.index.update(*_joined(parts)))


def _unsubscribe(table: Table, sampler: _Sampler) -> None:
    if sampler.log is not None:
        table.feed.unsubscribe(sampler.log)
        sampler.log = None


def _weigh(table: Table, chunks: list[Chunk], power: float) -> tuple[Keys, Weights]:
    """Return the chunks' keys and weights. Rows that a resize has left here get none."""
    keys, weights = _joined((chunk.keys, sampling_weights(chunk, power)) for chunk in chunks)
    return keys, weights * table.owns(keys)


def _joined(parts: Iterable[tuple[Keys, Weights]]) -> tuple[Keys, Weights]:
    keys, weights = zip((np.empty(0, np.uint64), np.empty(0)), *parts, strict=True)
    return np.concatenate(keys), np.concatenate(weights)
