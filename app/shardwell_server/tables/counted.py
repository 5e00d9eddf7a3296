"""The sparse table whose keys have counts, which decide how much of a row each one gets."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.arrays import require_finite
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
    SHOWS_EVER,
    SLOT,
    AdmitByCount,
    AdmitByProbability,
    AdmitByScore,
    Counts,
)
from shardwell.protocol.optimizers import GradientOptimizer, Optimizer
from shardwell.protocol.requests import Missing, Select
from shardwell.protocol.specs import PaddleSpec, Segment, SparseSpec, Uniform
from shardwell_server.tables.row_table import RowTable
from shardwell_server.tables.rows import first_values
from shardwell_server.tables.rows.index import ABSENT
from shardwell_server.tables.table import Apply, Claim, Keys

_NOWHERE = -1  # in place of a shelf's number
_ADMISSION_SEED = 0x5851F42D4C957F2D  # keeps the draws apart from those of first weights

Numbers = NDArray[np.int64]
Tallies = NDArray[np.float64]  # a row of counts for each key


class CountedTable(RowTable):
    spec: SparseSpec

    @property
    def _counts(self) -> Counts:
        return self.spec.counts or Counts()

    def read(self, keys: Keys, select: Select, missing: Missing) -> Floats:
        if select != "counted":
            return super().read(keys, select, missing)
        counts = self._look_up(keys)[2][:, : CLICKS + 1].astype(np.float32)
        return np.concatenate([counts, self._read_weights(keys, missing)], axis=1)

    def prepare_push(
        self, keys: Keys, grads: Floats, counts: Floats | None, lr: float | None, claim: Claim
    ) -> Apply:
        pushed = np.tile(ONE_SHOW, (keys.size, 1)) if counts is None else counts
        before, found, tallies = self._look_up(keys)
        self._count(tallies, pushed)
        updates = self._updates(lr, grads, pushed[:, SHOWS])
        after = np.maximum(before, self._deserved(keys, tallies, before))
        move = self._prepare_move(keys, found, before, after, claim)

        def push() -> None:
            rows = move()
            for number, shelf in enumerate(self.shelves):
                here = after == number
                shelf.write_counts(*_chosen(here, rows, tallies))
                for segment, (optimizer, own) in enumerate(updates[: len(shelf.segments)]):
                    # As in Paddle, the push that gives a row its embedx does not train that yet.
                    trains = here & (before == number) if segment else here
                    shelf.update(segment, optimizer, *_chosen(trains, rows, own))

        return push

    def prepare_set(self, keys: Keys, rows: Floats, claim: Claim) -> Apply:
        before, found, _ = self._look_up(keys)
        widest = np.full(keys.size, len(self.shelves) - 1)
        move = self._prepare_move(keys, found, before, widest, claim)
        return lambda: self.full.write_weights(move(), rows)

    def prepare_shrink(self, settings: Counts, positions: range) -> Apply:
        return lambda: self._shrink(settings, positions)

    def _shrink(self, settings: Counts, positions: range) -> int:
        evicted = 0
        self.history.note_shrink(settings.decay, positions)
        for shelf in self.shelves:
            rows = shelf.store.rows_at(positions)
            counts = shelf.read_counts(rows)
            counts[:, : CLICKS + 1] *= settings.decay
            counts[:, IDLE] = np.ceil(counts[:, IDLE]) + PAST_A_SHRINK
            with shelf.store.unstamped():
                shelf.write_counts(rows, counts)
            goes = np.zeros(rows.size, np.bool_)
            if settings.min_score is not None:
                goes |= settings.score(counts) < settings.min_score
            if settings.max_idle is not None:
                goes |= np.floor(counts[:, IDLE]) > settings.max_idle
            self.history.note_deleted(keys := shelf.remove(rows[goes]))
            evicted += keys.size
        return evicted

    def _keeping_counts(self, chunk: Chunk) -> Chunk:
        shelves, _, counts = self._look_up(chunk.keys)
        is_new = shelves == _NOWHERE
        counts[is_new] = chunk.counts[is_new]
        return chunk._replace(counts=counts) if chunk.weights.size else chunk.take(is_new)

    def _read_weights(self, keys: Keys, missing: Missing) -> Floats:
        return super()._read_weights(keys, "zeros" if self.spec.admission else missing)

    def _count(self, counts: Tallies, pushed: NDArray[np.float32]) -> None:
        counts[:, : CLICKS + 1] += pushed[:, : CLICKS + 1]
        counts[:, IDLE] = 0
        if isinstance(self.spec.admission, AdmitByProbability):
            counts[:, SHOWS_EVER] += pushed[:, SHOWS]

    def _updates(
        self, lr: float | None, grads: NDArray[np.float32], shows: NDArray[np.float32]
    ) -> list[tuple[Optimizer, NDArray[np.float32]]]:
        """For each segment of a row, its optimizer and its gradients."""
        return [_update(self._optimizer_for(lr), grads, shows)]

    def _deserved(self, keys: Keys, counts: Tallies, before: Numbers) -> Numbers:
        """The shelf that each key's counts have earned it."""
        match self.spec.admission:
            case AdmitByCount(count=count):
                admitted = counts[:, SHOWS] >= count
            case AdmitByScore(score=score):
                admitted = self._counts.score(counts) >= score
            case AdmitByProbability(probability=probability):
                # One draw per key, so it does not matter how its shows were cut into pushes.
                segment = Segment(
                    1, self.optimizer, Uniform(0, 1), self.spec.seed ^ _ADMISSION_SEED
                )
                draws = np.empty((keys.size, 1), np.float32)
                first_values.fill(segment, keys, draws, np.arange(keys.size))
                admitted = draws[:, 0] > (1 - probability) ** counts[:, SHOWS_EVER]
            case _:
                return np.zeros(keys.size, np.int64)
        return np.asarray(admitted | (before > 0), np.int64)

    def _look_up(self, keys: Keys) -> tuple[Numbers, Numbers, Tallies]:
        """Each key's shelf, its row there and its counts."""
        shelves, rows = np.full(keys.size, _NOWHERE), np.full(keys.size, ABSENT)
        counts, rest = np.tile(self.full.first_counts, (keys.size, 1)), np.arange(keys.size)
        for number, shelf in reversed(list(enumerate(self.shelves))):
            found = shelf.store.find(keys[rest]).found
            held = found != ABSENT
            if found.size == keys.size and held.all():
                return np.full(keys.size, number), found, shelf.read_counts(found)
            here, found, rest = rest[held], found[held], rest[~held]
            shelves[here], rows[here], counts[here] = number, found, shelf.read_counts(found)
        return shelves, rows, counts

    def _prepare_move(
        self, keys: Keys, found: Numbers, before: Numbers, after: Numbers, claim: Claim
    ) -> Callable[[], Numbers]:
        """The move brings each key to its new shelf, with all that it had, and gives its row."""
        moves = before != after
        arrivals = [
            (shelf, chosen, shelf.store.reserve(keys[chosen], claim))
            for number, shelf in enumerate(self.shelves)
            if (chosen := np.flatnonzero(moves & (after == number))).size
        ]

        def move() -> Numbers:
            rows = found.copy()
            for shelf, chosen, reserved in arrivals:
                rows[chosen] = shelf.rows_of(keys[chosen], reserved)
                for number, source in enumerate(self.shelves[: self.shelves.index(shelf)]):
                    from_there = chosen[before[chosen] == number]
                    shelf.write(rows[from_there], source.read(found[from_there]))
            for number, shelf in enumerate(self.shelves[:-1]):
                if shelf.store.remove(keys[moves & (before == number)]):  # which renumbers its rows
                    rows[after == number] = shelf.store.find(keys[after == number]).found
            return rows

        return move


class PaddleTable(CountedTable):
    spec: PaddleSpec

    def _read_weights(self, keys: Keys, missing: Missing) -> NDArray[np.float32]:
        found, absent, weights = self.full.store.find(keys, self.dim)
        if absent and self.dim > 1:
            short = np.flatnonzero(found == ABSENT)
            weights[short, :1] = self.shelves[-2].store.find(keys[short], 1).values
        return weights

    def _count(self, counts: Tallies, pushed: NDArray[np.float32]) -> None:
        super()._count(counts, pushed)
        counts[:, DELTA_SCORE] += self._counts.score(pushed)
        np.copyto(counts[:, SLOT], pushed[:, 2], where=pushed[:, 2] != NO_SLOT)

    def _updates(
        self, lr: float | None, grads: NDArray[np.float32], shows: NDArray[np.float32]
    ) -> list[tuple[Optimizer, NDArray[np.float32]]]:
        embedx = self._optimizer_for(lr)
        optimizers = [self._embed_optimizer(embedx), embedx]
        scale = shows if self.spec.show_scale else None
        return [
            _update(optimizer, grads[:, columns.start : columns.stop], scale)
            for optimizer, columns in zip(optimizers, self.full.weights, strict=False)
        ]

    def _embed_optimizer(self, embedx: Optimizer) -> Optimizer:
        """What was changed for embedx holds for embed too; its learning rate, in proportion."""
        embed, created = self.spec.embed_optimizer, self.spec.optimizer
        changes = {name: value for name, value in embedx if value != getattr(created, name)}
        if not changes or not isinstance(embed, GradientOptimizer):
            return embed
        if "lr" in changes and isinstance(created, GradientOptimizer) and created.lr:
            changes["lr"] *= embed.lr / created.lr
        return embed.changed(changes)

    def _deserved(self, keys: Keys, counts: Tallies, before: Numbers) -> Numbers:
        shelves = super()._deserved(keys, counts, before)
        grown = self._counts.score(counts) >= self.spec.embedx_threshold
        if self.spec.admission:
            grown &= shelves > 0
        return np.where(grown, len(self.shelves) - 1, shelves)


def _update(
    optimizer: Optimizer, grads: NDArray[np.float32], shows: NDArray[np.float32] | None
) -> tuple[Optimizer, NDArray[np.float32]]:
    if shows is not None and optimizer.divides_by_shows:
        with np.errstate(over="ignore"):
            grads = np.divide(grads, np.where(shows > 0, shows, 1)[:, None], dtype=np.float32)
        require_finite(grads)
    return optimizer, np.ascontiguousarray(grads)


def _chosen(
    wanted: NDArray[np.bool_], rows: Numbers, values: NDArray[Any]
) -> tuple[Numbers, NDArray[Any]]:
    return (rows, values) if wanted.all() else (rows[wanted], values.compress(wanted, axis=0))
