"""Versions: immutable views of all the sorted runs of one LSM tree.

A key's position is a prefix of its hash. The positions are partitioned into slices, and each slice
lists its runs, newest first. Splitting a slice rewrites nothing: both halves share its runs until
they are compacted.

Here a record is a stored row or a tombstone, not a log record. A key's newest record shadows its
older ones. A record's tag is `TOMBSTONE`, or else its dirty epoch, which numbers the interval
between saves in which the row last changed. When the epochs are renumbered, the tree's
`reset_count` grows, and the epochs in runs with an older count are read as 0.

A flush, compaction or split creates a new `LsmVersion`. Holding an old one pins its files, so any
thread may read from it without a lock.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwell.runtime.jit import IntRows, Ints, IntsOut, Keys, inlined, kernel
from shardwell.runtime.simd import address_of, prefetch, uint64_at
from shardwell_server.storage.lsm import blocks
from shardwell_server.storage.lsm.blocks import (
    TIEBREAK_BITS,
    TOMBSTONE,
    BlockFormat,
    RecordBatch,
    SortKeys,
)
from shardwell_server.storage.lsm.bloom import line_may_contain, line_of
from shardwell_server.storage.lsm.folder import RunFolder
from shardwell_server.storage.lsm.runs import WINDOW_BYTES, RunMetadata, SortedRun, merge_runs
from shardwell_server.storage.rows.index import POSITIONS

# The columns of a run's descriptor, the row of integers through which kernels see the run.
_FILTER, _FILTER_WORDS, _FIRST_SORT_KEYS, _BLOCKS, _HANDLE, _CHECKSUM_SEED, _RESET_COUNT = range(7)
_NO_RUN = -1
_PREFETCH_KEYS = 8  # how far ahead filter lines are prefetched, so that CPU cache misses overlap


class KeyRangeSlice(NamedTuple):
    """A range of positions and its runs, newest first."""

    positions: range
    runs: tuple[SortedRun, ...]

    @property
    def is_shared(self) -> bool:
        """True if the oldest run also covers other slices, as it does after a split."""
        return self.runs[-1].share_in(self.positions) < 1

    def record_counts(self) -> list[float]:
        """Estimate how many records each run has in this slice."""
        return [run.metadata.records * run.share_in(self.positions) for run in self.runs]

    def size_bytes(self) -> float:
        return sum(run.file.size_bytes * run.share_in(self.positions) for run in self.runs)


class DiskLookup(NamedTuple):
    """The result of a point lookup. The other fields are valid only where `has_row` is set."""

    has_row: NDArray[np.bool_]
    dirty_epochs: NDArray[np.uint8]
    rows: NDArray[np.float32]


class LsmVersion:
    """The slices and runs of a tree at one instant, with lookups and range scans over them."""

    def __init__(
        self, folder: RunFolder, block_format: BlockFormat, slices: Sequence[KeyRangeSlice] = ()
    ) -> None:
        self.folder = folder
        self.block_format = block_format
        self.slices = slices or [KeyRangeSlice(range(POSITIONS), ())]
        # Slice n has the runs from `_first_runs[n]` up to `_first_runs[n + 1]` in this flat list.
        self._runs = [run for _, runs in self.slices for run in runs]
        self._first_runs = np.cumsum([0, *(len(runs) for _, runs in self.slices)])
        self._starts = [positions.start for positions, _ in self.slices]
        self._first_sort_keys = np.array(self._starts, np.uint64) << np.uint64(TIEBREAK_BITS)
        descriptors = [_descriptor_of(run) for run in self._runs]
        self._descriptors = np.array(descriptors, np.int64).reshape(-1, _RESET_COUNT + 1)
        distinct_runs = set(self._runs)
        self.files = frozenset(run.file for run in distinct_runs)
        self.index_bytes = sum(run.metadata.index_bytes for run in distinct_runs)
        self.record_count = sum(run.metadata.records for run in distinct_runs)
        self.newer_run_count = sum(len(runs[1:]) for _, runs in self.slices)
        self.runs_per_slice_max = int(np.diff(self._first_runs).max())
        # A shared run counts in full, because it is freed only when all its slices are compacted.
        self.slice_bytes_max = max(
            sum(run.file.size_bytes for run in runs) for _, runs in self.slices
        )

    @classmethod
    def reopen(
        cls, folder: RunFolder, block_format: BlockFormat, manifest: NDArray[np.int64]
    ) -> "LsmVersion":
        """Open the runs listed by an earlier call of `manifest`."""
        runs_by_number: dict[int, SortedRun] = {}
        runs_by_slice: dict[range, list[SortedRun]] = {}
        for start, stop, *fields in manifest.tolist():
            runs = runs_by_slice.setdefault(range(start, stop), [])
            metadata = RunMetadata(*fields)
            if number := metadata.number:
                if number not in runs_by_number:
                    runs_by_number[number] = SortedRun.reopen(folder, block_format, metadata)
                runs.append(runs_by_number[number])
        slices = [
            KeyRangeSlice(positions, tuple(runs)) for positions, runs in runs_by_slice.items()
        ]
        return cls(folder, block_format, slices)

    def manifest(self) -> NDArray[np.int64]:
        """Return one row per run of each slice: the slice's bounds, then the run's metadata.

        A slice without runs gets one row, whose metadata is all zeros.
        """
        no_run = [0] * len(RunMetadata._fields)
        return np.array(
            [
                [positions.start, positions.stop, *metadata]
                for positions, runs in self.slices
                for metadata in [list(run.metadata) for run in runs] or [no_run]
            ],
            np.int64,
        )

    def slice_at(self, position: int) -> KeyRangeSlice:
        return self.slices[bisect_right(self._starts, position) - 1]

    def split(self, target: range) -> "LsmVersion":
        """Return a version in which the slice that covers exactly `target` is cut in half."""
        slices, middle = list[KeyRangeSlice](), len(target) // 2
        for positions, runs in self.slices:
            parts = (target[:middle], target[middle:]) if positions == target else (positions,)
            slices += [KeyRangeSlice(part, runs) for part in parts]
        return LsmVersion(self.folder, self.block_format, slices)

    def replace_runs(
        self, target: range, inputs: Sequence[SortedRun], output: SortedRun | None
    ) -> "LsmVersion":
        """Return a version in which `output` replaces the adjacent runs `inputs`.

        With no inputs, as in a flush, `output` becomes the newest run. All slices within `target`
        change, since the slice may have been split while `output` was being written.
        """
        slices, outputs = [], [output] if output else []
        for positions, runs in self.slices:
            if positions.start in target:
                first = runs.index(inputs[0]) if inputs else 0
                runs = (*runs[:first], *outputs, *runs[first + len(inputs) :])
            slices.append(KeyRangeSlice(positions, runs))
        return LsmVersion(self.folder, self.block_format, slices)

    def may_contain(self, keys: NDArray[np.uint64]) -> NDArray[np.bool_]:
        """Test keys against the Bloom filters, without I/O. False means that no run has the key."""
        runs = np.full(keys.size, _NO_RUN)
        if self._runs:
            self._next_candidates(self.block_format.sort_keys_of(keys), runs)
        return np.asarray(runs != _NO_RUN)

    def look_up(self, keys: NDArray[np.uint64], words: int, reset_count: int) -> DiskLookup:
        """Read the first `words` 32-bit words of each key's newest record, blocking on the disk.

        Every round reads one block per pending key, from the next run whose filter matches. A key
        stays pending only if that match was a false positive.
        """
        sort_keys = self.block_format.sort_keys_of(keys)
        has_row, dirty_epochs = np.zeros(keys.size, np.bool_), np.zeros(keys.size, np.uint8)
        rows = np.empty((keys.size, words), np.float32)
        pending = np.argsort(sort_keys)  # sorted, so that the keys of one block share a read
        runs = np.full(keys.size, _NO_RUN)
        batch_size = max(1, WINDOW_BYTES // self.block_format.block_bytes)
        while pending.size:
            self._next_candidates(sort_keys[pending], runs)
            pending, runs = pending[runs != _NO_RUN], runs[runs != _NO_RUN]
            by_run = np.argsort(runs, kind="stable")
            pending, runs = pending[by_run], runs[by_run]
            is_resolved = np.zeros(pending.size, np.bool_)
            for start in range(0, pending.size, batch_size):
                window = slice(start, start + batch_size)
                batch, batch_runs = pending[window], runs[window]
                records = self._search(keys[batch], sort_keys[batch], batch_runs)
                is_resolved[window] = is_hit = records.addresses != 0
                hits = batch[is_hit]
                tags, rows[hits] = records.take(is_hit).copy_out(words)
                has_row[hits] = tags < TOMBSTONE
                is_epoch_valid = self._descriptors[batch_runs[is_hit], _RESET_COUNT] == reset_count
                dirty_epochs[hits] = np.where(is_epoch_valid, tags, 0)
            pending, runs = pending[~is_resolved], runs[~is_resolved]
        return DiskLookup(has_row, dirty_epochs, rows)

    def live_records_at(
        self, positions: range, reset_count: int, after_epoch: int | None = None
    ) -> Iterator[RecordBatch]:
        """Yield the newest record of every key in a range, leaving out deleted keys.

        With `after_epoch`, yield only the rows that changed in a later epoch.
        """
        for overlap, runs in self._slices_within(positions):
            # Only the oldest runs can be skipped: a newer one may shadow rows in those below it.
            while runs and after_epoch is not None:
                oldest = runs[-1]
                max_epoch = oldest.max_dirty_epoch if oldest.reset_count == reset_count else 0
                if max_epoch > after_epoch:
                    break
                runs = runs[:-1]
            for records in merge_runs(self.block_format, runs, overlap, reset_count):
                tags = records.tags()
                yield records.take((tags < TOMBSTONE) & (after_epoch is None or tags > after_epoch))

    def spans_at(self, positions: range) -> list[tuple[SortedRun, range]]:
        """Return the runs and block ranges that `live_records_at` would read."""
        slices = self._slices_within(positions)
        return [(run, run.span_at(overlap)) for overlap, runs in slices for run in runs]

    def _slices_within(self, positions: range) -> Iterator[KeyRangeSlice]:
        """Yield the slices that overlap `positions`, clipped to that range."""
        for bounds, runs in self.slices[bisect_right(self._starts, positions.start) - 1 :]:
            overlap = range(max(bounds.start, positions.start), min(bounds.stop, positions.stop))
            if not overlap:
                return
            yield KeyRangeSlice(overlap, runs)

    def _next_candidates(self, sort_keys: SortKeys, runs: NDArray[np.int64]) -> None:
        _next_candidates(
            self._first_sort_keys, self._first_runs, self._descriptors, sort_keys, runs
        )

    def _search(
        self, keys: NDArray[np.uint64], sort_keys: SortKeys, runs: NDArray[np.int64]
    ) -> RecordBatch:
        """Look for `keys[i]` in run `runs[i]`. A key that is not there gets the address 0."""
        block_format, numbers = self.block_format, np.empty(keys.size, np.int64)
        _blocks_of(self._descriptors, sort_keys, runs, numbers)
        is_new_block = (np.diff(runs, prepend=-1) != 0) | (np.diff(numbers, prepend=-1) != 0)
        runs, numbers = runs[is_new_block], numbers[is_new_block]
        data, descriptors = block_format.empty_blocks(runs.size), self._descriptors[runs]
        try:
            offsets = numbers * block_format.block_bytes
            self.folder.disk.read_blocks(descriptors[:, _HANDLE], offsets, data.view(np.uint8))
            is_valid = blocks.first_corrupt(data, descriptors[:, _CHECKSUM_SEED] + numbers) is None
        except OSError:
            is_valid = False
        if not is_valid:  # read the blocks again one by one, so that the error names the bad one
            for i in range(runs.size):
                data[i] = self._runs[runs[i]].read(range(numbers[i], numbers[i] + 1))
        self.folder.blocks_read += runs.size
        addresses = blocks.search(block_format, data, np.cumsum(is_new_block) - 1, keys)
        return RecordBatch(sort_keys, addresses, [data])


def _descriptor_of(run: SortedRun) -> tuple[int, ...]:
    return (
        run.filter.ctypes.data,
        run.filter.size,
        run.first_sort_keys.ctypes.data,
        run.first_sort_keys.size,
        run.file.handle,
        run.checksum_seed,
        run.reset_count,
    )


@inlined
def _last_not_above(address: int, size: int, sort_key: np.uint64) -> int:
    """Binary search: return the index of the last element <= `sort_key`, or 0 if there is none."""
    low = 0
    while size > 1:
        half = size // 2
        low += half * (uint64_at(address)[low + half] <= sort_key)
        size -= half
    return low


@kernel
def _next_candidates(
    first_sort_keys: Keys, first_runs: Ints, descriptors: IntRows, sort_keys: Keys, runs: IntsOut
) -> None:
    """Advance `runs[i]` to the next older run whose Bloom filter matches `sort_keys[i]`.

    _NO_RUN as input starts at the newest run, and as output means that no run is left.
    """
    slice_starts, slice_count = address_of(first_sort_keys), first_sort_keys.size
    for i in range(-_PREFETCH_KEYS, sort_keys.size):
        if i + _PREFETCH_KEYS < sort_keys.size:
            sort_key = sort_keys[i + _PREFETCH_KEYS]
            key_slice = _last_not_above(slice_starts, slice_count, sort_key)
            for run in range(first_runs[key_slice], first_runs[key_slice + 1]):
                line = line_of(descriptors[run, _FILTER], descriptors[run, _FILTER_WORDS], sort_key)
                prefetch(line)
        if i >= 0:
            sort_key = sort_keys[i]
            key_slice = _last_not_above(slice_starts, slice_count, sort_key)
            first, runs[i] = max(runs[i] + 1, first_runs[key_slice]), _NO_RUN
            for run in range(first, first_runs[key_slice + 1]):
                line = line_of(descriptors[run, _FILTER], descriptors[run, _FILTER_WORDS], sort_key)
                if line_may_contain(line, sort_key):
                    runs[i] = run
                    break


@kernel
def _blocks_of(descriptors: IntRows, sort_keys: Keys, runs: Ints, numbers: IntsOut) -> None:
    """Set `numbers[i]` to the only block of run `runs[i]` that can hold `sort_keys[i]`."""
    for i in range(sort_keys.size):
        numbers[i] = _last_not_above(
            descriptors[runs[i], _FIRST_SORT_KEYS], descriptors[runs[i], _BLOCKS], sort_keys[i]
        )
