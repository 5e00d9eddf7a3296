"""When a slice's runs are merged, which bounds both the reads for a key and the disk used."""

import math
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from shardwell_server.tables.spill import filters
from shardwell_server.tables.spill.blocks import TOMBSTONE, Records
from shardwell_server.tables.spill.runs import Run, merged, write_run
from shardwell_server.tables.spill.tiers import Slice, Tiers

RUNS_MAX = 8  # in a slice; one more makes a merge due
NEWER_BITS_PER_KEY = 14
OLDEST_BITS_PER_KEY = 10  # it has most of the keys, and is asked least
_NEWER_SHARE_MAX = 0.4  # of the oldest run's records


class Merge(NamedTuple):
    """Of the newest runs of a slice. If it `is_whole`, it has all of them."""

    part: Slice
    is_whole: bool

    @property
    def urgency(self) -> int:
        """A run that is shared stays on disk until the last of its slices has merged it."""
        return len(self.part.runs) + RUNS_MAX * self.part.is_shared

    @property
    def gain(self) -> float:
        """The records that it may free, at most. Slices that share a run must go in a row."""
        return math.inf if self.part.is_shared else sum(self.part.records()[:-1])

    @property
    def can_be_split(self) -> bool:
        """Below this, a slice would be mostly the padding of its files."""
        return (
            sum(run.facts.blocks * run.share_in(self.part.positions) for run in self.part.runs) > 32
        )

    def write(self, tiers: Tiers, era: int, live_share: float) -> Run | None:
        """It blocks, and needs no turn. About `live_share` of the store's records still count."""
        (positions, runs), records = self.part, sum(self.part.records())
        if self.is_whole:
            words = filters.words_for(int(records * max(0.5, live_share)), OLDEST_BITS_PER_KEY)
        else:
            words = filters.words_for(int(records), NEWER_BITS_PER_KEY)

        def kept() -> Iterator[Records]:
            for each in merged(tiers.shape, runs, positions, era):
                yield each.take(each.tags() < TOMBSTONE) if self.is_whole else each

        return write_run(tiers.folder, tiers.shape, positions, kept(), words, era)


def due(tiers: Tiers, *, is_pressed: bool) -> list[Merge]:
    """If the disk `is_pressed`, any merge that could free some of it is due."""
    return [merge for each in tiers.slices if (merge := _merge_of(each, is_pressed)) is not None]


def _merge_of(whole: Slice, is_pressed: bool) -> Merge | None:
    if not whole.runs:
        return None
    positions, sizes = whole.positions, whole.records()
    sound = tuple(takewhile(lambda run: not run.is_damaged, whole.runs))
    is_stale = sum(sizes[:-1]) > (0 if is_pressed else _NEWER_SHARE_MAX * sizes[-1])
    if sound == whole.runs and (whole.is_shared or is_stale):
        return Merge(whole, True)
    if len(sound) <= RUNS_MAX:
        return None
    count = 3
    while count < len(sound) and sizes[count] <= sum(sizes[:count]):
        count += 1
    return Merge(Slice(positions, sound[:count]), count == len(sizes))
