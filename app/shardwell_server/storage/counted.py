"""Sparse tables that count each key's shows and clicks, and size its row by those counts.

A key that waits for admission is in a segment with counts but no weights. Once admitted, it moves
to a segment with weights. Keys only ever move to wider segments, until a delete or a shrink removes
them.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.bundles import Floats
from shardwell.protocol.chunks import Chunk
from shardwell.protocol.counts import (
    CLICKS,
    DELTA_SCORE,
    IDLE,
    NO_SLOT,
    ONE_SHOW,
    PAST_A_SHRINK,
    SHOWS,
    SLOT,
    Counts,
)
from shardwell.protocol.optimizers import GradientOptimizer, Optimizer
from shardwell.protocol.requests import Missing, Select
from shardwell.protocol.specs import PaddleSpec, SparseSpec
from shardwell.rows.counting import CountRows, add_push, earns_row, scaled_gradients
from shardwell_server.storage.row_table import RowTable
from shardwell_server.storage.rows.index import ABSENT
from shardwell_server.storage.table import Apply, Keys, ReserveMemory

_NO_SEGMENT = -1  # the segment number of a key that is absent

Indexes = NDArray[np.int64]


class CountedTable(RowTable):
    """A sparse table with counts, and perhaps an admission policy."""

    spec: SparseSpec

    @property
    def _count_settings(self) -> Counts:
        return self.spec.counts or Counts()

    def read(self, keys: Keys, select: Select, missing: Missing) -> Floats:
        if select != "counted":
            return super().read(keys, select, missing)
        counts = self._look_up(keys)[2][:, : CLICKS + 1].astype(np.float32)
        return np.concatenate([counts, self._read_weights(keys, missing)], axis=1)

    def prepare_push(
        self,
        keys: Keys,
        grads: Floats,
        counts: Floats | None,
        lr: float | None,
        reserve_memory: ReserveMemory,
    ) -> Apply:
        pushed = np.tile(ONE_SHOW, (keys.size, 1)) if counts is None else counts
        old_segments, old_rows, key_counts = self._look_up(keys)
        self._add_push_to_counts(key_counts, pushed)
        updates = self._group_updates(lr, grads, pushed[:, SHOWS])
        new_segments = np.maximum(
            old_segments, self._earned_segments(keys, key_counts, old_segments)
        )
        move = self._prepare_move(keys, old_rows, old_segments, new_segments, reserve_memory)

        def push() -> None:
            rows = move()
            for number, segment in enumerate(self.segments):
                is_in_segment = new_segments == number
                segment.write_counts(*_select(is_in_segment, rows, key_counts))
                for weight_group, (optimizer, group_grads) in enumerate(
                    updates[: len(segment.weight_groups)]
                ):
                    # As in Paddle, the push that creates a row's embedx does not train it.
                    is_trained = (
                        is_in_segment & (old_segments == number) if weight_group else is_in_segment
                    )
                    segment.update(weight_group, optimizer, *_select(is_trained, rows, group_grads))

        return push

    def prepare_set(self, keys: Keys, rows: Floats, reserve_memory: ReserveMemory) -> Apply:
        old_segments, old_rows, _ = self._look_up(keys)
        widest = np.full(keys.size, len(self.segments) - 1)
        move = self._prepare_move(keys, old_rows, old_segments, widest, reserve_memory)
        return lambda: self.full_segment.write_weights(move(), rows)

    def prepare_shrink(self, settings: Counts, positions: range) -> Apply:
        return lambda: self._shrink(settings, positions)

    def _shrink(self, settings: Counts, positions: range) -> int:
        """Decay and age the counts at these positions. Remove expired keys, and return how many."""
        removed = 0
        self.shrink_steps += 1
        self.feed.record_shrink(settings.decay, positions)
        for segment in self.segments:
            rows = segment.store.rows_at(positions)
            counts = segment.read_counts(rows)
            counts[:, : CLICKS + 1] *= settings.decay
            counts[:, IDLE] = np.ceil(counts[:, IDLE]) + PAST_A_SHRINK
            with segment.store.without_dirty_tracking():
                segment.write_counts(rows, counts)
            is_expired = np.zeros(rows.size, np.bool_)
            if settings.min_score is not None:
                is_expired |= settings.score(counts) < settings.min_score
            if settings.max_idle is not None:
                is_expired |= np.floor(counts[:, IDLE]) > settings.max_idle
            self.feed.record_deleted(keys := segment.remove(rows[is_expired]))
            removed += keys.size
        return removed

    def _with_existing_counts(self, chunk: Chunk) -> Chunk:
        segments, _, counts = self._look_up(chunk.keys)
        is_new = segments == _NO_SEGMENT
        counts[is_new] = chunk.counts[is_new]
        return chunk._replace(counts=counts) if chunk.weights.size else chunk.take(is_new)

    def _read_weights(self, keys: Keys, missing: Missing) -> Floats:
        return super()._read_weights(keys, "zeros" if self.spec.admission else missing)

    def _add_push_to_counts(self, counts: CountRows, pushed: NDArray[np.float32]) -> None:
        add_push(self.spec, counts, pushed)

    def _group_updates(
        self, lr: float | None, grads: NDArray[np.float32], shows: NDArray[np.float32]
    ) -> list[tuple[Optimizer, NDArray[np.float32]]]:
        """Return the optimizer and the gradients for each weight group of a row."""
        optimizer = self._optimizer_for(lr)
        return [(optimizer, scaled_gradients(optimizer, grads, shows))]

    def _earned_segments(self, keys: Keys, counts: CountRows, old_segments: Indexes) -> Indexes:
        """Return the number of the segment that each key's counts qualify it for."""
        if not self.spec.admission:
            return np.zeros(keys.size, np.int64)
        return np.asarray(earns_row(self.spec, keys, counts) | (old_segments > 0), np.int64)

    def _look_up(self, keys: Keys) -> tuple[Indexes, Indexes, CountRows]:
        """Return each key's segment, its row number there, and its counts."""
        segments, rows = np.full(keys.size, _NO_SEGMENT), np.full(keys.size, ABSENT)
        counts = np.tile(self.full_segment.initial_counts, (keys.size, 1))
        remaining = np.arange(keys.size)  # indexes of the keys that are not found yet
        for number, segment in reversed(list(enumerate(self.segments))):  # the likeliest first
            segment_rows = segment.store.find(keys[remaining]).row_numbers
            is_hit = segment_rows != ABSENT
            if segment_rows.size == keys.size and is_hit.all():
                return np.full(keys.size, number), segment_rows, segment.read_counts(segment_rows)
            hits, remaining = remaining[is_hit], remaining[~is_hit]
            segments[hits], rows[hits] = number, segment_rows[is_hit]
            counts[hits] = segment.read_counts(rows[hits])
        return segments, rows, counts

    def _prepare_move(
        self,
        keys: Keys,
        old_rows: Indexes,
        old_segments: Indexes,
        new_segments: Indexes,
        reserve_memory: ReserveMemory,
    ) -> Callable[[], Indexes]:
        """Reserve rows for the keys that change segment, and return the function that moves them.

        A key takes its weights, state and counts along. The function returns every key's row number
        in its new segment.
        """
        is_moving = old_segments != new_segments
        arrivals = [
            (segment, arriving, segment.store.reserve(keys[arriving], reserve_memory))
            for number, segment in enumerate(self.segments)
            if (arriving := np.flatnonzero(is_moving & (new_segments == number))).size
        ]

        def move() -> Indexes:
            rows = old_rows.copy()
            for segment, arriving, reserved in arrivals:
                rows[arriving] = segment.ensure_rows(keys[arriving], reserved)
                for number, source in enumerate(self.segments[: self.segments.index(segment)]):
                    from_source = arriving[old_segments[arriving] == number]
                    segment.write(rows[from_source], source.read(old_rows[from_source]))
            for number, segment in enumerate(self.segments[:-1]):
                # A removal renumbers rows, so those that stay must be looked up again.
                if segment.store.remove(keys[is_moving & (old_segments == number)]):
                    rows[new_segments == number] = segment.store.find(
                        keys[new_segments == number]
                    ).row_numbers
            return rows

        return move


class PaddleTable(CountedTable):
    """Paddle's click table, whose rows have two weight groups: `embed` and `embedx`.

    A new row is short: it has only `embed`, one weight. It gains `embedx` when its score reaches
    `embedx_threshold`.
    """

    spec: PaddleSpec

    def _read_weights(self, keys: Keys, missing: Missing) -> NDArray[np.float32]:
        rows, absent, weights = self.full_segment.store.find(keys, self.dim)
        if absent and self.dim > 1:
            short_rows = np.flatnonzero(rows == ABSENT)
            weights[short_rows, :1] = self.segments[-2].store.find(keys[short_rows], 1).values
        return weights

    def _add_push_to_counts(self, counts: CountRows, pushed: NDArray[np.float32]) -> None:
        super()._add_push_to_counts(counts, pushed)
        counts[:, DELTA_SCORE] += self._count_settings.score(pushed)
        np.copyto(counts[:, SLOT], pushed[:, 2], where=pushed[:, 2] != NO_SLOT)

    def _group_updates(
        self, lr: float | None, grads: NDArray[np.float32], shows: NDArray[np.float32]
    ) -> list[tuple[Optimizer, NDArray[np.float32]]]:
        embedx = self._optimizer_for(lr)
        optimizers = [self._embed_optimizer(embedx), embedx]
        scale = shows if self.spec.show_scale else None
        return [
            (optimizer, scaled_gradients(optimizer, grads[:, columns.start : columns.stop], scale))
            for optimizer, columns in zip(optimizers, self.full_segment.weights, strict=False)
        ]

    def _embed_optimizer(self, embedx: Optimizer) -> Optimizer:
        """Return embed's optimizer, with any settings that have been changed for embedx.

        A changed learning rate scales embed's by the same factor.
        """
        embed, created = self.spec.embed_optimizer, self.spec.optimizer
        changes = {name: value for name, value in embedx if value != getattr(created, name)}
        if not changes or not isinstance(embed, GradientOptimizer):
            return embed
        if "lr" in changes and isinstance(created, GradientOptimizer) and created.lr:
            changes["lr"] *= embed.lr / created.lr
        return embed.with_changes(changes)

    def _earned_segments(self, keys: Keys, counts: CountRows, old_segments: Indexes) -> Indexes:
        segments = super()._earned_segments(keys, counts, old_segments)
        has_embedx = self._count_settings.score(counts) >= self.spec.embedx_threshold
        if self.spec.admission:
            has_embedx &= segments > 0
        return np.where(has_embedx, len(self.segments) - 1, segments)


def _select(
    mask: NDArray[np.bool_], rows: Indexes, values: NDArray[Any]
) -> tuple[Indexes, NDArray[Any]]:
    """Return the row numbers and values where `mask` is true, without a copy if that is all."""
    return (rows, values) if mask.all() else (rows[mask], values.compress(mask, axis=0))
