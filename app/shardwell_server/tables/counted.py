"""The sparse table whose keys have counts, which decide how much of a row each one gets."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.arrays import require_finite
from shardwell.protocol.chunks import Chunk
from shardwell.protocol.counts import (
    CLICKS,
    DELTA_SCORE,
    IDLE,
    NO_SLOT,
    PAST_A_SHRINK,
    SHOWS,
    SHOWS_EVER,
    SLOT,
    AdmitByCount,
    AdmitByProbability,
    AdmitByScore,
    Counts,
)
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.optimizers import GradientOptimizer, Optimizer
from shardwell.protocol.requests import Pull, Push, RowWrite
from shardwell.protocol.specs import PaddleSpec, Segment, Uniform
from shardwell.tables.routing import Routing
from shardwell_server.tables.rows import first_values
from shardwell_server.tables.rows.index import ABSENT
from shardwell_server.tables.rows.row_store import read_keys
from shardwell_server.tables.sparse import SparseTable

_NOWHERE = -1  # in place of a shelf's number
_ADMISSION_SEED = 0x5851F42D4C957F2D  # keeps the draws apart from those of first weights

Keys = NDArray[np.uint64]
Numbers = NDArray[np.int64]
Tallies = NDArray[np.float64]  # a row of counts for each key


class CountedTable(SparseTable):
    @property
    def _counts(self) -> Counts:
        return self.spec.counts or Counts()

    def pull(self, context: Pull) -> NDArray[Any]:
        if context.select != "counted":
            return super().pull(context)
        keys = self._checked_keys(context)
        counts = self._look_up(keys)[2][:, : CLICKS + 1].astype(np.float32)
        return np.concatenate([counts, self._read_rows(keys, context.missing)], axis=1)

    def work_bytes(self, context: Pull | RowWrite) -> int:
        return 4 * super().work_bytes(context)  # for the counts

    def check(self, context: RowWrite) -> None:
        super().check(context)
        if isinstance(context, Push):
            self._pushed_counts(context)

    def merge(self, pushes: list[Push]) -> Push:
        counts = np.concatenate([self._pushed_counts(push) for push in pushes])
        return super().merge(pushes).changed({"counts": counts})

    def shrink(self, settings: Counts, positions: range) -> int:
        evicted = 0
        for shelf in self.shelves:
            rows = shelf.store.rows_at(positions)
            counts = shelf.read_counts(rows)
            counts[:, : CLICKS + 1] *= settings.decay
            counts[:, IDLE] = np.ceil(counts[:, IDLE]) + PAST_A_SHRINK
            shelf.write_counts(rows, counts)
            goes = np.zeros(rows.size, np.bool_)
            if settings.min_score is not None:
                goes |= settings.score(counts) < settings.min_score
            if settings.max_idle is not None:
                goes |= np.floor(counts[:, IDLE]) > settings.max_idle
            evicted += shelf.store.remove(keys := read_keys(shelf.store.slab, rows[goes]))
            self.history.note_deleted(keys)
        return evicted

    def restore_weights(self, chunk: Chunk) -> None:
        shelves, _, counts = self._look_up(chunk.keys)
        is_new = shelves == _NOWHERE
        counts[is_new] = chunk.counts[is_new]
        self.restore(chunk._replace(counts=counts) if chunk.weights.size else chunk.take(is_new))

    def _pushed_counts(self, push: Push) -> NDArray[np.float32]:
        """Shows, clicks and the slot for each key; by default one show."""
        rows = np.size(push.keys)  # type: ignore[arg-type]
        counts = np.tile(np.float32([1, 0, NO_SLOT]), (rows, 1))  # type: ignore[arg-type]
        if (given := push.counts) is not None and rows:
            if given.shape not in ((rows, 2), (rows, 3)):
                raise InvalidInputError(
                    "counts must be [shows, clicks] for each key, or with a slot"
                )
            if not ((given[:, :2] >= 0).all() and (np.abs(given) < 1e15).all()):
                raise InvalidInputError("shows and clicks must be from 0 to 1e15")
            counts[:, : given.shape[1]] = given
        return counts

    def _read_rows(self, keys: Keys, missing: str) -> NDArray[np.float32]:
        return super()._read_rows(keys, "zeros" if self.spec.admission else missing)

    def _write_distinct(
        self, share: Routing, values: NDArray[np.float32], context: RowWrite
    ) -> None:
        keys = share.keys
        before, found, counts = self._look_up(keys)
        if not isinstance(context, Push):
            found = self._move(keys, found, before, np.full(keys.size, len(self.shelves) - 1))
            self.full.write_weights(found, values)
            return
        pushed = share.combine_counts(self._pushed_counts(context))
        self._count(counts, pushed)
        updates = self._updates(context, values, pushed[:, SHOWS])
        after = np.maximum(before, self._deserved(keys, counts, before))
        found = self._move(keys, found, before, after)
        for number, shelf in enumerate(self.shelves):
            here = after == number
            shelf.write_counts(*_chosen(here, found, counts))
            for segment, (optimizer, grads) in enumerate(updates[: len(shelf.segments)]):
                # As in Paddle, the push that gives a row its embedx does not train that yet.
                trains = here & (before == number) if segment else here
                shelf.update(segment, optimizer, *_chosen(trains, found, grads))

    def _count(self, counts: Tallies, pushed: NDArray[np.float32]) -> None:
        counts[:, : CLICKS + 1] += pushed[:, : CLICKS + 1]
        counts[:, IDLE] = 0
        if isinstance(self.spec.admission, AdmitByProbability):
            counts[:, SHOWS_EVER] += pushed[:, SHOWS]

    def _updates(
        self, push: Push, grads: NDArray[np.float32], shows: NDArray[np.float32]
    ) -> list[tuple[Optimizer, NDArray[np.float32]]]:
        """For each segment of a row, its optimizer and its gradients."""
        return [_update(self._optimizer_for(push), grads, shows)]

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

    def _move(self, keys: Keys, found: Numbers, before: Numbers, after: Numbers) -> Numbers:
        """Bring each key to its new shelf, with all that it had, and return its row there."""
        moves = before != after
        arrivals = [
            (shelf, chosen, shelf.store.find(keys[chosen]))
            for number, shelf in enumerate(self.shelves)
            if (chosen := np.flatnonzero(moves & (after == number))).size
        ]
        if needed := sum(shelf.store.bytes_for(chosen.size) for shelf, chosen, _ in arrivals):
            self.claim(needed)
        for shelf, chosen, lookup in arrivals:
            shelf.store.make_room(keys[chosen], lookup)
        rows = found.copy()
        for shelf, chosen, lookup in arrivals:
            rows[chosen] = shelf.rows_of(keys[chosen], lookup)
            for number, source in enumerate(self.shelves[: self.shelves.index(shelf)]):
                from_there = chosen[before[chosen] == number]
                shelf.write(rows[from_there], source.read(found[from_there]))
        for number, shelf in enumerate(self.shelves[:-1]):
            if shelf.store.remove(keys[moves & (before == number)]):  # which renumbers its rows
                rows[after == number] = shelf.store.find(keys[after == number]).found
        return rows


class PaddleTable(CountedTable):
    spec: PaddleSpec

    def _read_rows(self, keys: Keys, missing: str) -> NDArray[np.float32]:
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
        self, push: Push, grads: NDArray[np.float32], shows: NDArray[np.float32]
    ) -> list[tuple[Optimizer, NDArray[np.float32]]]:
        embedx = self._optimizer_for(push)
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
