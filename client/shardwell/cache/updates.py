"""`RowUpdate`, which applies a step to cached rows as a shard applies a push."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwell.cache import slots
from shardwell.cache.arena import RowArena
from shardwell.protocol import full_rows
from shardwell.protocol.arrays import not_finite
from shardwell.protocol.bundles import COUNT_COLUMNS, Floats
from shardwell.protocol.counts import ONE_SHOW, SHOWS, AdmitByProbability
from shardwell.protocol.optimizers import RATE_MAX, Optimizer, checked_rate, least_rate
from shardwell.protocol.specs import SparseSpec
from shardwell.rows.counting import CountFormat, add_push, earns_row, scaled_gradients
from shardwell.rows.rules import Updater, UpdateTarget
from shardwell.rows.slab import KEY_WORDS, SLAB, WORDS
from shardwell.runtime import buffers
from shardwell.runtime.jit import Ints, Keys, kernel
from shardwell.runtime.simd import uint32_at
from shardwell.tables.routed_push import RoutedPush
from shardwell.tables.routing import flat_runs


class CachedPush(NamedTuple):
    """A step's gradients for distinct keys, of which table `n` has the next `sizes[n]`.

    That table's gradients lie back to back at `addresses[n]`, in the `memory` that this keeps
    alive. `counts` and `rates` are as in a `Bundle`.
    """

    sizes: NDArray[np.int64]
    keys: NDArray[np.uint64]
    addresses: NDArray[np.int64]
    counts: Floats | None
    rates: NDArray[np.float64]
    memory: object

    @staticmethod
    def of(push: RoutedPush) -> "CachedPush":
        """Describe a push that was routed for a single shard."""
        (sizes,), keys, widths = push.routing.sizes, push.routing.keys, push.routing.plan.widths
        _, _, addresses, _ = flat_runs(push.values, sizes, widths).T.copy()
        rates = np.full(sizes.size, np.nan) if push.rates is None else push.rates
        return CachedPush(sizes, keys, addresses, push.counts, rates, push.values)


class RowUpdate:
    """The update of some tables, with their optimizers as they are configured now."""

    def __init__(self, specs: Sequence[SparseSpec], optimizers: Sequence[Optimizer]) -> None:
        self._specs = specs
        self._descriptor = np.zeros(2, np.int64)
        self._descriptor[WORDS] = 1  # so that a row's offset is its number
        self._widths = widths = np.array([spec.dim for spec in specs], np.int64)
        state_ends = [spec.dim + spec.optimizer.initial_state(spec.dim).size for spec in specs]
        self._count_starts = np.array(state_ends, np.int64)
        targets = [
            UpdateTarget(self._descriptor.ctypes.data, optimizer, 0, range(spec.dim, state_end))
            for spec, optimizer, state_end in zip(specs, optimizers, state_ends, strict=True)
        ]
        self._updater = Updater(targets, widths)
        self._least_rates = np.array([least_rate(optimizer) for optimizer in optimizers])
        self._validated_rates = b""  # most steps repeat the rates of the previous one
        self._dividing = [
            n for n, spec in enumerate(specs) if spec.counts and spec.optimizer.divides_by_shows
        ]
        # Tables that count and admit alike are handled together, to keep Python off each table.
        alike = defaultdict[object, list[int]](list)
        for number, spec in enumerate(specs):
            if spec.counts:
                seed = spec.seed if isinstance(spec.admission, AdmitByProbability) else None
                alike[spec.counts, spec.admission, seed].append(number)
        self._counted = [
            (specs[group[0]], CountFormat(specs[group[0]].count_columns), group)
            for group in alike.values()
        ]

    def prepare(self, push: CachedPush) -> CachedPush:
        """Raise what a shard would for this push, or return it as `apply` takes it."""
        sizes, _, addresses, counts, rates, _ = push
        if (n := first_not_finite(sizes, self._widths, addresses)) >= 0:
            raise not_finite(self._specs[n].name)
        if rates.tobytes() != self._validated_rates:
            for n in np.flatnonzero((rates < self._least_rates) | (rates > RATE_MAX)).tolist():
                checked_rate(self._specs[n].optimizer, rates[n], self._specs[n].name)
            self._validated_rates = rates.tobytes()
        if counts is None or not self._dividing:
            return push
        addresses, memory = addresses.copy(), [push.memory]
        for n in self._dividing:
            grads = np.empty((sizes[n], width := self._widths[n]), np.float32)
            offsets, table = width * np.arange(sizes[n]), slice(n, n + 1)
            slots.copy_out(addresses[n], sizes[table], self._widths[table], offsets, grads.ravel())
            shows = counts[sizes[:n].sum() :][: sizes[n], SHOWS]
            memory.append(grads := scaled_gradients(self._specs[n].optimizer, grads, shows))
            addresses[n] = grads.ctypes.data
        return push._replace(addresses=addresses, memory=memory)

    def apply(self, push: CachedPush, arena: RowArena, offsets: NDArray[np.int64]) -> None:
        """Apply a prepared push to its keys' rows. This cannot fail."""
        if self._counted:
            one_show_each = np.broadcast_to(ONE_SHOW, (offsets.size, COUNT_COLUMNS))
            counts = one_show_each if push.counts is None else push.counts
            offsets = self._count(arena, push.sizes, push.keys, offsets, counts)
        self._descriptor[SLAB] = arena.address - 4 * KEY_WORDS
        self._updater.run_at(push.sizes, offsets, push.addresses, push.rates)

    def _count(
        self, arena: RowArena, sizes: Ints, keys: Keys, offsets: NDArray[np.int64], pushed: Floats
    ) -> NDArray[np.int64]:
        """Add to the keys' counts, and admit them. Return the offsets to apply the gradients to.

        The gradient of a key that still waits goes to the arena's scratch row.
        """
        trained, count_offsets = offsets.copy(), offsets + np.repeat(self._count_starts, sizes)
        for spec, count_format, numbers in self._counted:
            chosen: slice | NDArray[np.bool_] = slice(None)
            if len(numbers) < sizes.size:
                chosen = np.repeat(np.isin(np.arange(sizes.size), numbers), sizes)
            starts = count_offsets[chosen]
            words = buffers.empty((starts.size, count_format.words + 1), np.float32)
            place = arena.address, np.array([starts.size]), np.array(words.shape[1:]), starts
            slots.copy_out(*place, words.reshape(-1))
            counts = count_format.unpack(np.ascontiguousarray(words[:, :-1]))
            add_push(spec, counts, pushed[chosen])
            has_row = earns_row(spec, keys[chosen], counts) | (words[:, -1] == full_rows.STORED)
            words[:, :-1] = count_format.pack(counts)
            words[:, -1] = np.where(has_row, full_rows.STORED, full_rows.WAITING)
            slots.copy_in(*place, words.reshape(-1))
            trained[chosen] = np.where(has_row, offsets[chosen], arena.scratch_offset)
        return trained


@kernel
def first_not_finite(sizes: Ints, widths: Ints, addresses: Ints) -> int:
    """Return the number of the first table with a NaN or an infinity in its gradients, or -1."""
    for table in range(sizes.size):
        largest, words = np.uint32(0), uint32_at(addresses[table])
        for i in range(sizes[table] * widths[table]):
            largest = max(largest, np.uint32(words[i] & 0x7FFFFFFF))
        if largest >= 0x7F800000:
            return table
    return -1
