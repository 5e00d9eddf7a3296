"""A run: records in order, in one file that never changes. Whatever reads or writes one blocks.

The file has the blocks, and then the index, which also stays in memory: a filter of the keys, and
the first order in each block. A snapshot has the run's `Facts`.
"""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from shardwell.runtime import buffers
from shardwell_server.tables.spill import blocks, filters
from shardwell_server.tables.spill.blocks import PAGE_BYTES, REST_BITS, Blocks, Records, Shape
from shardwell_server.tables.spill.folder import RunFile, RunFolder, damaged

WINDOW_BYTES = 4 << 20  # that are read at a time
NO_ERA = -1
_MAPPED_BYTES_MIN = 64 << 10  # or the allocator would keep what merged runs leave


class Facts(NamedTuple):
    """Its keys' positions are from `start` to `stop`. `checksum` is that of the index."""

    number: int
    start: int
    stop: int
    records: int
    blocks: int
    filter_words: int
    checksum: int

    @property
    def index_bytes(self) -> int:
        return -(-8 * (self.filter_words + self.blocks) // PAGE_BYTES) * PAGE_BYTES


class Run:
    """Its stamps count only in its `era`, and none of them is above `last_stamp`."""

    def __init__(
        self, folder: RunFolder, shape: Shape, file: RunFile, facts: Facts, index: NDArray[np.uint8]
    ) -> None:
        self.file = file
        self.facts = facts
        self.era, self.last_stamp = NO_ERA, 0
        self.block_bytes = shape.block_bytes
        self.is_damaged = False
        self.seal = _first_seal(shape, file)
        self.filter = index.view(np.uint64)[: facts.filter_words]
        self.firsts = index.view(np.uint64)[facts.filter_words :][: facts.blocks]
        self._folder = folder
        self._shape = shape
        self._held: list[tuple[range, weakref.ref[Blocks]]] = []

    @classmethod
    def reopen(cls, folder: RunFolder, shape: Shape, facts: Facts) -> "Run":
        index_at = facts.blocks * shape.block_bytes
        file = folder.reopen(facts.number, index_at + facts.index_bytes)
        index = _index_memory(facts.index_bytes)
        with folder.reading(file.name):
            filled = folder.disk.read(file.handle, index.data, index_at)
        if len(filled) < index.size or _checksum(index) != facts.checksum:
            raise damaged(file.name, "the index")
        return cls(folder, shape, file, facts, index)

    def share_in(self, positions: range) -> float:
        return min(1, len(positions) / (self.facts.stop - self.facts.start))

    def span_at(self, positions: range) -> range:
        return self.span_of(_orders_at(positions))

    def span_of(self, orders: range) -> range:
        """The blocks that may have such records."""
        edges = np.array([orders.start, orders.stop - 1], np.uint64)
        first, stop = np.searchsorted(self.firsts, edges, "right").tolist()
        return range(max(0, first - 1), stop)

    def records(self, orders: range, era: int) -> Records:
        return blocks.unpack(self._shape, self.read(self.span_of(orders)), orders, era == self.era)

    def hold(self, span: range) -> Blocks:
        """For as long as the caller keeps these blocks, reading any of them needs no disk."""
        found, alive = self.read(span), [each for each in self._held if each[1]() is not None]
        self._held = [*alive, (span, weakref.ref(found))]
        return found

    def read(self, span: range) -> Blocks:
        shape, name = self._shape, self.file.name
        found = shape.empty_blocks(len(span))
        for own, reference in self._held:
            if (
                own.start <= span.start
                and span.stop <= own.stop
                and (held := reference()) is not None
            ):
                found[:] = held[span.start - own.start :][: len(span)]
                return found
        into = found.reshape(-1).view(np.uint8)
        with self._folder.reading(name):
            filled = self._folder.disk.read(
                self.file.handle, into.data, span.start * shape.block_bytes
            )
        into[len(filled) :] = 0
        number = blocks.first_damaged(found, self.seal + np.arange(span.start, span.stop))
        if number is not None:
            self.is_damaged = True
            raise damaged(name, f"block {span[number]}")
        return found


def write_run(
    folder: RunFolder,
    shape: Shape,
    positions: range,
    parts: Iterable[Records],
    filter_words: int,
    era: int,
) -> Run | None:
    """The parts are in order. Without any record, there is no run."""
    file, firsts, count, records, last_stamp = folder.create(), [], 0, 0, 0
    words = _index_memory(8 * filter_words).view(np.uint64)
    for part in parts:
        if part.orders.size:
            packed, own = blocks.pack(shape, part, _first_seal(shape, file) + count)
            folder.append(file, packed.reshape(-1).view(np.uint8).data)
            filters.add(words, part.orders)
            firsts.append(own)
            count, records = count + len(packed), records + part.orders.size
            last_stamp = max(last_stamp, int(part.tags().astype(np.uint8).max()))
    if not records:
        return None
    facts = Facts(file.number, positions.start, positions.stop, records, count, filter_words, 0)
    index = _index_memory(facts.index_bytes)
    np.concatenate([words, *firsts], out=index.view(np.uint64)[: filter_words + count])
    folder.append(file, index.data)
    folder.finish(file)
    run = Run(folder, shape, file, facts._replace(checksum=_checksum(index)), index)
    run.era, run.last_stamp = era, last_stamp
    return run


def merged(shape: Shape, runs: Sequence[Run], positions: range, era: int) -> Iterator[Records]:
    """Each key's newest record, tombstones too, a window at a time. The newest run is first."""
    if not runs or not positions:
        return
    orders = _orders_at(positions)
    spans = [run.span_of(orders) for run in runs]
    firsts = [run.firsts[span.start + 1 : span.stop] for run, span in zip(runs, spans, strict=True)]
    step = max(1, WINDOW_BYTES // shape.block_bytes)
    inner = np.unique(np.concatenate(firsts))[step::step].tolist()
    for edges in pairwise([orders.start, *inner, orders.stop]):
        yield Records.newest_of([run.records(range(*edges), era) for run in runs])


def _orders_at(positions: range) -> range:
    return range(positions.start << REST_BITS, positions.stop << REST_BITS)


def _first_seal(shape: Shape, file: RunFile) -> int:
    return xxhash.xxh3_64_intdigest(file.name.encode(), shape.salt) >> 2


def _checksum(index: NDArray[np.uint8]) -> int:
    return xxhash.xxh3_64_intdigest(index.data) >> 1


def _index_memory(size_bytes: int) -> NDArray[np.uint8]:
    """Zeros that start at a page."""
    if size_bytes >= _MAPPED_BYTES_MIN:
        return np.frombuffer(buffers.map_memory(size_bytes), np.uint8)
    memory = blocks.aligned(size_bytes)
    memory[:] = 0
    return memory
