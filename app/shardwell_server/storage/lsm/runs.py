"""Sorted runs (SSTables): immutable files of records in sort-key order.

A file holds the data blocks, followed by the index: a Bloom filter, and the first sort key of each
block, padded to a page. The index also stays in memory. There is no footer, since the shard's
snapshot stores each run's `RunMetadata`, with the checksum of its index.

Reads and writes block on the disk, so they belong on worker threads. Reads may run concurrently.
"""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from shardwell.runtime import buffers
from shardwell_server.storage.lsm import blocks, bloom
from shardwell_server.storage.lsm.blocks import (
    PAGE_BYTES,
    TIEBREAK_BITS,
    BlockFormat,
    Blocks,
    RecordBatch,
)
from shardwell_server.storage.lsm.folder import DamagedRunError, RunFile, RunFolder

WINDOW_BYTES = 4 << 20  # how much a scan or a lookup reads at a time
NO_RESET_COUNT = -1  # matches no store, so a reopened run's dirty epochs are ignored
# Larger indexes get their own mapping, because malloc would not return their memory to the system.
_MAPPED_BYTES_MIN = 64 << 10


class RunMetadata(NamedTuple):
    """What a snapshot stores about a run.

    `number` names the file. The keys have positions in [start, stop). `records` and `blocks` are
    counts, and `checksum` covers the index.
    """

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


class SortedRun:
    """An open run, with its index in memory.

    Records carry dirty epochs, of which the highest is `max_dirty_epoch`. They cannot be cleared on
    disk, so they are valid only while the store's `reset_count` equals the run's, and read as 0
    afterwards.
    """

    def __init__(
        self,
        folder: RunFolder,
        block_format: BlockFormat,
        file: RunFile,
        metadata: RunMetadata,
        index: NDArray[np.uint8],
        reset_count: int = NO_RESET_COUNT,
        max_dirty_epoch: int = 0,
    ) -> None:
        self.file = file
        self.metadata = metadata
        self.reset_count = reset_count
        self.max_dirty_epoch = max_dirty_epoch
        self.block_bytes = block_format.block_bytes
        self.is_damaged = False
        self.checksum_seed = _first_checksum_seed(block_format, file)
        self.filter = index.view(np.uint64)[: metadata.filter_words]
        self.first_sort_keys = index.view(np.uint64)[metadata.filter_words :][: metadata.blocks]
        self._folder = folder
        self._block_format = block_format
        self._pinned: list[tuple[range, weakref.ref[Blocks]]] = []

    @classmethod
    def reopen(
        cls, folder: RunFolder, block_format: BlockFormat, metadata: RunMetadata
    ) -> "SortedRun":
        """Open a run that a snapshot lists, and load and verify its index."""
        index_offset = metadata.blocks * block_format.block_bytes
        file = folder.reopen(metadata.number, index_offset + metadata.index_bytes)
        index = _allocate_index(metadata.index_bytes)
        with folder.translate_read_errors(file.name):
            filled = folder.disk.read(file.handle, index.data, index_offset)
        if len(filled) < index.size or _checksum(index) != metadata.checksum:
            raise DamagedRunError(file.name, "the index")
        return cls(folder, block_format, file, metadata, index)

    def share_in(self, positions: range) -> float:
        """Estimate the fraction of the run that lies in a slice, from the sizes of their ranges."""
        return min(1, len(positions) / (self.metadata.stop - self.metadata.start))

    def span_at(self, positions: range) -> range:
        """Return the numbers of the blocks that may hold keys at these positions."""
        return self.span_of(_sort_keys_at(positions))

    def span_of(self, sort_keys: range) -> range:
        """Return the numbers of the blocks that may hold these sort keys."""
        edges = np.array([sort_keys.start, sort_keys.stop - 1], np.uint64)
        first, stop = np.searchsorted(self.first_sort_keys, edges, "right").tolist()
        return range(max(0, first - 1), stop)

    def records(self, sort_keys: range, reset_count: int) -> RecordBatch:
        """Read the records in a range of sort keys. `reset_count` is the store's."""
        data = self.read(self.span_of(sort_keys))
        return blocks.unpack(self._block_format, data, sort_keys, reset_count == self.reset_count)

    def pin(self, span: range) -> Blocks:
        """Read blocks, and serve later reads of them from memory while the caller keeps them."""
        data = self.read(span)
        live_pins = [(pinned, ref) for pinned, ref in self._pinned if ref() is not None]
        self._pinned = [*live_pins, (span, weakref.ref(data))]
        return data

    def read(self, span: range) -> Blocks:
        """Read a range of blocks and verify their checksums. A mismatch marks the run damaged."""
        data = self._block_format.empty_blocks(len(span))
        for pinned_span, ref in self._pinned:
            covers_span = pinned_span.start <= span.start and span.stop <= pinned_span.stop
            if covers_span and (pinned_data := ref()) is not None:
                data[:] = pinned_data[span.start - pinned_span.start :][: len(span)]
                return data
        buffer, offset = data.reshape(-1).view(np.uint8), span.start * self.block_bytes
        with self._folder.translate_read_errors(self.file.name):
            filled = self._folder.disk.read(self.file.handle, buffer.data, offset)
        buffer[len(filled) :] = 0  # so that a truncated file fails its checksums
        number = blocks.first_corrupt(data, self.checksum_seed + np.arange(span.start, span.stop))
        if number is not None:
            self.is_damaged = True
            raise DamagedRunError(self.file.name, f"block {span[number]}")
        return data


def write_run(
    folder: RunFolder,
    block_format: BlockFormat,
    positions: range,
    batches: Iterable[RecordBatch],
    filter_words: int,
    reset_count: int,
) -> SortedRun | None:
    """Write batches, which must be in sort-key order, as a run. Return None if all are empty."""
    file = folder.create()
    checksum_seed = _first_checksum_seed(block_format, file)
    bloom_filter = _allocate_index(8 * filter_words).view(np.uint64)
    first_sort_keys = []
    block_count = record_count = max_dirty_epoch = 0
    for batch in batches:
        if batch.sort_keys.size:
            data, block_starts = blocks.pack(block_format, batch, checksum_seed + block_count)
            folder.append(file, data.reshape(-1).view(np.uint8).data)
            bloom.add(bloom_filter, batch.sort_keys)
            first_sort_keys.append(block_starts)
            block_count += len(data)
            record_count += batch.sort_keys.size
            max_dirty_epoch = max(max_dirty_epoch, int(batch.tags().astype(np.uint8).max()))
    if not record_count:
        return None
    metadata = RunMetadata(
        file.number, positions.start, positions.stop, record_count, block_count, filter_words, 0
    )
    index = _allocate_index(metadata.index_bytes)
    index_words = index.view(np.uint64)[: filter_words + block_count]
    np.concatenate([bloom_filter, *first_sort_keys], out=index_words)
    folder.append(file, index.data)
    folder.finish(file)
    metadata = metadata._replace(checksum=_checksum(index))
    return SortedRun(folder, block_format, file, metadata, index, reset_count, max_dirty_epoch)


def merge_runs(
    block_format: BlockFormat, runs: Sequence[SortedRun], positions: range, reset_count: int
) -> Iterator[RecordBatch]:
    """Merge runs, given newest first, and yield each key's newest record, including tombstones.

    Every batch covers about WINDOW_BYTES of input, which bounds the memory used.
    """
    if not runs or not positions:
        return
    sort_keys = _sort_keys_at(positions)
    spans = [run.span_of(sort_keys) for run in runs]
    first_sort_keys = [
        run.first_sort_keys[span.start + 1 : span.stop]
        for run, span in zip(runs, spans, strict=True)
    ]
    window_blocks = max(1, WINDOW_BYTES // block_format.block_bytes)
    boundaries = np.unique(np.concatenate(first_sort_keys))[window_blocks::window_blocks].tolist()
    for edges in pairwise([sort_keys.start, *boundaries, sort_keys.stop]):
        yield RecordBatch.newest_of([run.records(range(*edges), reset_count) for run in runs])


def _sort_keys_at(positions: range) -> range:
    return range(positions.start << TIEBREAK_BITS, positions.stop << TIEBREAK_BITS)


def _first_checksum_seed(block_format: BlockFormat, file: RunFile) -> int:
    return xxhash.xxh3_64_intdigest(file.name.encode(), block_format.salt) >> 2


def _checksum(index: NDArray[np.uint8]) -> int:
    return xxhash.xxh3_64_intdigest(index.data) >> 1


def _allocate_index(size_bytes: int) -> NDArray[np.uint8]:
    """Allocate zeroed, page-aligned memory."""
    if size_bytes >= _MAPPED_BYTES_MIN:
        return np.frombuffer(buffers.map_memory(size_bytes), np.uint8)
    memory = blocks.page_aligned(size_bytes)
    memory[:] = 0
    return memory
