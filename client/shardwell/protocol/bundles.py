"""Bundles, which hold one shard's rows of several tables as flat arrays, and their requests.

Every training step uses them, so they are slotted dataclasses instead of pydantic models. The shard
validates each bundle as a unit before it applies any of it.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.group_requests import Step
from shardwell.protocol.plans import Plan, PlannedTable
from shardwell.protocol.replies import BarrierResult
from shardwell.protocol.requests import DataWrite, Request

Floats = NDArray[np.float32]
COUNT_COLUMNS = 3  # shows, clicks and the slot
KEY_BYTES = 8


@dataclass(slots=True)
class Bundle:
    """The keys for the tables of a `plan`, and for a write their rows.

    `keys` has `sizes[n]` keys for table `n`, in the plan's order. Each key has one row of its
    table's width, and `words` is the number of float32 values in all these rows.

    A write carries the rows in `values`. A push may also have `counts`, with one row per key, and
    `rates`, with one learning rate per table, where NaN selects the table's configured rate.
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
        """The size of the keys, counts and rows, whether the rows are sent or requested."""
        return self._key_bytes * self.keys.size + 4 * self.words

    def spans(self) -> Iterator[tuple[PlannedTable, slice, slice]]:
        """Yield each table with its slice of `keys` and its slice of `values`."""
        key = word = 0
        for table, size in zip(self.plan.tables, self.sizes.tolist(), strict=True):
            yield table, slice(key, key + size), slice(word, word + size * table.width)
            key, word = key + size, word + size * table.width

    def rate_of(self, number: int) -> float | None:
        """Return the learning rate for the table at this index, or None for its configured rate."""
        if self.rates is None or np.isnan(self.rates[number]):
            return None
        return float(self.rates[number])

    def split(self, keys_max: int, bytes_max: int) -> Iterator["Bundle"]:
        """Yield consecutive parts that are within both limits, as views of this bundle's arrays.

        A part has at least one key, even if that key's row exceeds `bytes_max`.
        """
        bytes_per_key, ends = self._key_bytes + 4 * self.plan.widths, np.cumsum(self.sizes)
        start = word = 0
        while start < self.keys.size:
            # For each table: its remaining keys, and the bytes that earlier tables leave for it.
            remaining = np.clip(ends - start, 0, self.sizes)
            budget = bytes_max - (np.cumsum(remaining * bytes_per_key) - remaining * bytes_per_key)
            count = min(max(1, int(np.clip(budget // bytes_per_key, 0, remaining).sum())), keys_max)
            sizes = remaining - np.clip(ends - start - count, 0, self.sizes)
            keys, words = slice(start, start + count), int(sizes @ self.plan.widths)
            values = None if self.values is None else self.values[word : word + words]
            counts = None if self.counts is None else self.counts[keys]
            yield Bundle(self.plan, sizes, self.keys[keys], words, values, counts, self.rates)
            start, word = start + count, word + words

    @property
    def _key_bytes(self) -> int:
        return KEY_BYTES if self.counts is None else KEY_BYTES + 4 * COUNT_COLUMNS


# The next three requests are answered with a flat array of rows. If the request has `into`, the
# rows are written to that array.


@dataclass(slots=True)
class PullBundle(Request[Floats]):
    """Read rows of several tables on this shard. A pull creates no rows.

    On a read-only shard, `version` may name the version to read, by its id. The reply sets the
    field to the version that was read.
    """

    bundle: Bundle
    into: Floats | None = None
    version: str | None = None


@dataclass(slots=True)
class PushBundle(DataWrite[Floats]):
    """Apply gradients to several tables on this shard, atomically. Then read `then_pull`."""

    bundle: Bundle
    then_pull: Bundle | None = None
    into: Floats | None = None


@dataclass(slots=True)
class SetBundle(DataWrite[Floats]):
    """Overwrite weights on this shard, and keep optimizer state."""

    bundle: Bundle


@dataclass(slots=True)
class StepBundle(Request[BarrierResult]):
    """Contribute one piece of a rank's gradients to a sync step.

    The last piece waits for the step.
    """

    bundle: Bundle
    step: Step
    piece: int
    pieces: int


BundleRequest = PullBundle | PushBundle | SetBundle | StepBundle
