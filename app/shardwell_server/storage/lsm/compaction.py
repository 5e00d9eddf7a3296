"""Size-tiered compaction: which runs of a slice to merge, and how to merge them.

A partial compaction merges the newest runs when a slice has more than RUNS_MAX, which bounds read
amplification. A full compaction merges all runs when the newer ones are large relative to the
oldest, which bounds space amplification. Only a full compaction can drop tombstones, because no
older run remains in which a deleted row could reappear.

Everything here works on immutable versions, and so needs no lock.
"""

import math
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from shardwell_server.storage.lsm import bloom
from shardwell_server.storage.lsm.blocks import PAGE_BYTES, TOMBSTONE, RecordBatch, SortKeys
from shardwell_server.storage.lsm.runs import SortedRun, merge_runs, write_run
from shardwell_server.storage.lsm.version import KeyRangeSlice, LsmVersion

RUNS_MAX = 8  # per slice; with one more, a compaction is due
OVERDUE_RUNS = 2 * RUNS_MAX
# Bloom filter sizes. The oldest run has most of the keys and is tested last, so a smaller filter
# there saves the most memory for the fewest extra reads.
NEWER_BITS_PER_KEY = 14
OLDEST_BITS_PER_KEY = 10
_NEWER_SHARE_MAX = 0.4  # the records in all newer runs, relative to those in the oldest
_PARTIAL_RUNS_MIN = 3
_SPLIT_BLOCKS_MIN = 32  # the files of a smaller slice would be mostly padding


class Compaction(NamedTuple):
    """A planned compaction. `key_slice` lists its inputs: a slice's newest runs, or all of them.

    It also leaves out the records of the `shadowed` keys, which memory has newer ones for.
    """

    key_slice: KeyRangeSlice
    is_full: bool
    shadowed: SortKeys | None = None

    @property
    def urgency(self) -> int:
        """The priority in normal operation.

        Slices that share a run go first, since its file stays until all of them are compacted.
        """
        return len(self.key_slice.runs) + RUNS_MAX * self.key_slice.is_shared

    @property
    def gain(self) -> float:
        """The priority when disk space is low: the most records that the compaction can free.

        Slices that share a run go first here too, since nothing is freed until the last is done.
        """
        return math.inf if self.key_slice.is_shared else sum(self.key_slice.record_counts()[:-1])

    @property
    def output_bytes_max(self) -> int:
        positions, runs = self.key_slice
        input_bytes = sum(
            len(run.span_at(positions)) * run.block_bytes
            + int(run.metadata.index_bytes * run.share_in(positions))
            for run in runs
        )
        return output_bytes_max(input_bytes)

    @property
    def can_be_split(self) -> bool:
        positions, runs = self.key_slice
        block_count = sum(run.metadata.blocks * run.share_in(positions) for run in runs)
        return block_count > _SPLIT_BLOCKS_MIN

    def write(
        self, lsm_version: LsmVersion, reset_count: int, live_share: float
    ) -> SortedRun | None:
        """Merge the inputs into a new run, blocking on the disk. Return None if no record is left.

        `live_share` estimates the fraction of records that are not obsolete, to size the filter.
        """
        positions, runs = self.key_slice
        record_count = sum(self.key_slice.record_counts())
        if self.is_full:
            key_count, bits_per_key = record_count * max(0.5, live_share), OLDEST_BITS_PER_KEY
        else:
            key_count, bits_per_key = record_count, NEWER_BITS_PER_KEY
        filter_words = bloom.words_for(int(key_count), bits_per_key)
        folder, block_format = lsm_version.folder, lsm_version.block_format

        def output() -> Iterator[RecordBatch]:
            for batch in merge_runs(block_format, runs, positions, reset_count):
                if self.shadowed is not None:
                    batch = batch.take(~np.isin(batch.sort_keys, self.shadowed))
                yield batch.take(batch.tags() < TOMBSTONE) if self.is_full else batch

        return write_run(folder, block_format, positions, output(), filter_words, reset_count)


def output_bytes_max(input_bytes: int) -> int:
    """Bound a compaction's output, whose padding and filter may be larger than its input's."""
    return input_bytes + input_bytes // 16 + PAGE_BYTES


def due_compactions(lsm_version: LsmVersion, *, is_disk_low: bool) -> list[Compaction]:
    """Pick at most one compaction per slice. With `is_disk_low`, any gain in space is enough."""
    compactions = (_pick_compaction(key_slice, is_disk_low) for key_slice in lsm_version.slices)
    return [compaction for compaction in compactions if compaction is not None]


def overdue_compactions(lsm_version: LsmVersion) -> list[Compaction]:
    """Pick the least that keeps lookups fast, for when the due compactions are put off."""
    compactions = (_merge_of_newest(key_slice, OVERDUE_RUNS) for key_slice in lsm_version.slices)
    return [compaction for compaction in compactions if compaction is not None]


def _pick_compaction(key_slice: KeyRangeSlice, is_disk_low: bool) -> Compaction | None:
    if not key_slice.runs:
        return None
    sizes = key_slice.record_counts()
    is_intact = not any(run.is_damaged for run in key_slice.runs)
    wastes_space = sum(sizes[:-1]) > (0 if is_disk_low else _NEWER_SHARE_MAX * sizes[-1])
    if is_intact and (key_slice.is_shared or wastes_space):
        return Compaction(key_slice, is_full=True)
    return _merge_of_newest(key_slice, RUNS_MAX)


def _merge_of_newest(key_slice: KeyRangeSlice, runs_max: int) -> Compaction | None:
    """Return a cheap way to fewer runs, if more than `runs_max` of the slice's can be merged."""
    # Inputs must be adjacent in age, so a damaged run also rules out all that are older.
    candidates = tuple(takewhile(lambda run: not run.is_damaged, key_slice.runs))
    if len(candidates) <= runs_max:
        return None
    sizes = key_slice.record_counts()
    # Add older runs for as long as the next is no larger than the inputs so far.
    count = _PARTIAL_RUNS_MIN
    while count < len(candidates) and sizes[count] <= sum(sizes[:count]):
        count += 1
    inputs = KeyRangeSlice(key_slice.positions, candidates[:count])
    return Compaction(inputs, is_full=count == len(sizes))
