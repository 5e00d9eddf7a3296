"""A bundle: one shard's rows of a plan's tables, as flat arrays; and the requests that carry one.

They are on every step's path, so they are plain slotted classes. A shard checks them whole.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.group_requests import Step
from shardwell.protocol.plans import Plan, PlannedTable
from shardwell.protocol.replies import Met
from shardwell.protocol.requests import DataWrite, Request

Floats = NDArray[np.float32]
COUNT_COLUMNS = 3  # shows, clicks and the slot
KEY_BYTES = 8


@dataclass(slots=True)
class Bundle:
    """Table `n` has the next `sizes[n]` keys, and a row of its width for each: `words` in all.

    A write has those rows as `values`. A push may have `counts`, a row for each key, and `rates`,
    a learning rate for each table, where NaN means the table's own.
    """

    plan: Plan
    sizes: NDArray[np.int64]
    keys: NDArray[np.uint64]
    words: int
    values: Floats | None = None
    counts: Floats | None = None
    rates: NDArray[np.float64] | None = None

    @property
    def nbytes(self) -> int:
        """Of its keys, counts and rows, whether those are sent or asked for."""
        return self._key_bytes * self.keys.size + 4 * self.words

    def spans(self) -> Iterator[tuple[PlannedTable, slice, slice]]:
        """Each table, with its run of the keys and of the words."""
        key = word = 0
        for table, size in zip(self.plan.tables, self.sizes.tolist(), strict=True):
            yield table, slice(key, key + size), slice(word, word + size * table.width)
            key, word = key + size, word + size * table.width

    def rate_of(self, number: int) -> float | None:
        if self.rates is None or np.isnan(self.rates[number]):
            return None
        return float(self.rates[number])

    def cut(self, keys_max: int, bytes_max: int) -> Iterator["Bundle"]:
        """Runs of it that are within both limits, or of one key. They share its arrays."""
        costs, ends = self._key_bytes + 4 * self.plan.widths, np.cumsum(self.sizes)
        start = word = 0
        while start < self.keys.size:
            # By table: the keys that are left, and the bytes that the tables before it leave.
            left = np.clip(ends - start, 0, self.sizes)
            room = bytes_max - (np.cumsum(left * costs) - left * costs)
            count = min(max(1, int(np.clip(room // costs, 0, left).sum())), keys_max)
            sizes = left - np.clip(ends - start - count, 0, self.sizes)
            keys, words = slice(start, start + count), int(sizes @ self.plan.widths)
            values = None if self.values is None else self.values[word : word + words]
            counts = None if self.counts is None else self.counts[keys]
            yield Bundle(self.plan, sizes, self.keys[keys], words, values, counts, self.rates)
            start, word = start + count, word + words

    @property
    def _key_bytes(self) -> int:
        return KEY_BYTES if self.counts is None else KEY_BYTES + 4 * COUNT_COLUMNS


# The answer to each of the next three is flat rows. If it has `into`, they are put there.


@dataclass(slots=True)
class PullBundle(Request[Floats]):
    """Read rows of several tables on this shard. Nothing is stored.

    On a read-only shard, it may ask for a `version` by its id, and the answer sets that field.
    """

    bundle: Bundle
    into: Floats | None = None
    version: str | None = None


@dataclass(slots=True)
class PushBundle(DataWrite[Floats]):
    """Apply gradients to several tables on this shard, all or none. Then read other rows."""

    bundle: Bundle
    then_pull: Bundle | None = None
    into: Floats | None = None


@dataclass(slots=True)
class SetBundle(DataWrite[Floats]):
    """Overwrite weights on this shard, and keep optimizer state."""

    bundle: Bundle


@dataclass(slots=True)
class StepBundle(Request[Met]):
    """One piece of a rank's gradients for a sync step. With the last, it waits for the step."""

    bundle: Bundle
    step: Step
    piece: int
    pieces: int


BundleRequest = PullBundle | PushBundle | SetBundle | StepBundle
