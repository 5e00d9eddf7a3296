"""Sparse tables that keep their cold rows on disk.

Each kind works as it does in memory, on shelves whose stores are caches. A write first brings in
its keys. A read changes nothing: it takes what is not in memory from the disk.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.bundles import Floats
from shardwell.protocol.chunks import Chunk
from shardwell.protocol.counts import Counts
from shardwell.protocol.layout import Place
from shardwell.protocol.optimizers import Optimizer
from shardwell.protocol.replies import TablePart
from shardwell.protocol.requests import Missing, Select
from shardwell.protocol.specs import Spec
from shardwell_server.tables.counted import CountedTable, PaddleTable
from shardwell_server.tables.geo import GeoTable
from shardwell_server.tables.row_table import R, Reader, RowTable
from shardwell_server.tables.rows.card import KEY_WORDS
from shardwell_server.tables.rows.index import ABSENT
from shardwell_server.tables.rows.shelf import Shelf
from shardwell_server.tables.spill.cache import Backing, Cache, Miss, bring_in, touch
from shardwell_server.tables.spill.frozen import FrozenCache
from shardwell_server.tables.spill.record import DiskRows
from shardwell_server.tables.table import STEP_ROWS, Apply, Claim, Detached, Keys


class SpilledTable(RowTable):
    in_memory: type[RowTable] = RowTable  # the same kind, without a disk

    def __init__(
        self,
        spec: Spec,
        optimizer: Optimizer,
        generation: str,
        place: Place,
        salt: int | None,
        backing: Backing,
    ) -> None:
        super().__init__(spec, optimizer, generation, place, salt, partial(Cache, backing.folder))
        self.caches = [each.store for each in self.shelves if isinstance(each.store, Cache)]
        self._claim = backing.claim

    def start(self, expected_rows: int, claim: Claim) -> None:
        super().start(0, claim)

    def describe(self) -> TablePart:
        part = super().describe()
        cold_bytes = sum(cache.cold_rows * cache.row_bytes for cache in self.caches)
        return part.model_copy(update={"bytes": part.bytes + cold_bytes})

    def misses(self, keys: Keys, *, heats: bool = False) -> list[Miss]:
        if not any(cache.tiers.files for cache in self.caches):
            return []
        for cache in reversed(self.caches):  # a key is on one shelf at most
            found = cache.find(keys).found
            if heats:
                touch(cache.cards, np.array([keys.size]), found)
            if not (keys := keys[found == ABSENT]).size:
                return []
        return [miss for cache in self.caches if (miss := cache.miss_of(keys)) is not None]

    def read(self, keys: Keys, select: Select, missing: Missing) -> Floats:
        self.complete(rows := super().read(keys, select, missing), keys, select, missing)
        return rows

    def complete(self, rows: Floats, keys: Keys, select: Select, missing: Missing) -> None:
        """Put right the `rows` that memory alone has answered."""
        step = self.page_rows(STEP_ROWS)
        for start in range(0, keys.size if self.misses(keys) else 0, step):
            own = keys[start : start + step]
            cold = self._cold_part(own)
            is_cold = np.max([each.store.find(own).found for each in cold.shelves], 0) != ABSENT
            rows[start : start + step][is_cold] = cold.read(own[is_cold], select, missing)
            for cache, shelf in zip(self.caches, cold.shelves, strict=True):
                asked, lacked = shelf.store.pulled
                cache.note_pulled_cold(asked - lacked)

    def chunks_at(self, positions: range, *, state: bool) -> list[Chunk]:
        chunks = []
        for shelf, cache in zip(self.shelves, self.caches, strict=True):
            cold = [rows for _, rows in cache.cold_at(positions)]
            rows = np.concatenate([cache.slab.take(cache.rows_at(positions), axis=0), *cold])
            chunks.append(shelf.read(self._own(rows, np.arange(len(rows))), rows, state=state))
        return chunks

    def chunks_of(self, keys: Keys) -> tuple[list[Chunk], Keys]:
        hot, absent = super().chunks_of(keys)
        cold, absent = self._cold_part(absent).chunks_of(absent)
        return list(map(_joined, hot, cold)), absent

    def stored_steps(self, staged: bool, scratch: Path | None) -> Iterator[Callable[[], DiskRows]]:
        name, frozen = self.spec.name, [FrozenCache(each, None, scratch) for each in self.caches]
        return (step for n, each in enumerate(frozen) for step in each.stored(name, staged, n))

    def prepare_push(
        self, keys: Keys, grads: Floats, counts: Floats | None, lr: float | None, claim: Claim
    ) -> Apply:
        self._bring_in(keys)
        return super().prepare_push(keys, grads, counts, lr, claim)

    def prepare_set(self, keys: Keys, rows: Floats, claim: Claim) -> Apply:
        self._bring_in(keys)
        return super().prepare_set(keys, rows, claim)

    def prepare_restore(self, chunk: Chunk, shape: tuple[int, ...] | None, claim: Claim) -> Apply:
        self._shelf_for(chunk)
        self._bring_in(chunk.keys)
        return super().prepare_restore(chunk, shape, claim)

    def prepare_delete(self, keys: Keys) -> Apply:
        """Rows are not brought in for it, since they could be far larger than the request."""
        cold = [(miss.cache, miss.keys[miss.read(KEY_WORDS).is_held]) for miss in self.misses(keys)]
        self._claim(self.caches[0].gone.bytes_for(keys.size))
        delete_hot = super().prepare_delete(keys)

        def delete() -> int:
            deleted = delete_hot() or 0
            for cache, own in cold:
                cache.remove_cold(own)
                self.history.note_deleted(own[: 0 if deleted else own.size])
            return deleted + sum(own.size for _, own in cold)

        return delete

    def prepare_clean(self, positions: range) -> Apply:
        self._bring_in_all(positions)
        return super().prepare_clean(positions)

    def prepare_shrink(self, settings: Counts, positions: range) -> Apply:
        shrink = super().prepare_shrink(settings, positions)
        self._bring_in_all(positions)
        return shrink

    def give_up(self, positions: range) -> None:
        """It keeps them: they take no memory that a sweep cannot free."""

    def _keeping_counts(self, chunk: Chunk) -> Chunk:
        self._bring_in(chunk.keys)
        return super()._keeping_counts(chunk)

    def _walk(
        self, read: Reader[R], scratch: Path | None, after_epoch: int | None
    ) -> Iterator[Callable[[], R]]:
        def step(shelf: Shelf, take: Callable[[], NDArray[np.float32]]) -> R:
            rows = take()
            return read(shelf, np.arange(len(rows)), rows)

        def steps(frozen: list[FrozenCache]) -> Iterator[Callable[[], R]]:
            for shelf in self.shelves:
                for take, needs_turn in frozen.pop(0).steps():
                    yield partial(step, shelf, take) if needs_turn else Detached(step, shelf, take)

        return steps([FrozenCache(cache, after_epoch, scratch) for cache in self.caches])

    def _bring_in(self, keys: Keys) -> None:
        bring_in(self.misses(keys), self._claim)

    def _bring_in_all(self, positions: range) -> None:
        for cache in self.caches:
            cache.bring_in_all(positions, self._claim)

    def _cold_part(self, keys: Keys) -> RowTable:
        """A table of those of their rows that are only on disk."""
        table = self.in_memory(self.spec, self.optimizer, self.generation, self.place, self.salt)
        for miss in self.misses(keys):
            looked, shelf = miss.read(), table.shelves[self.caches.index(miss.cache)]
            shelf.store.put_rows(looked.rows[looked.is_held])
        return table


def _joined(first: Chunk, second: Chunk) -> Chunk:
    return Chunk._make(np.concatenate([first[n], second[n]]) for n in range(len(first)))


class _Counted(SpilledTable, CountedTable):
    in_memory = CountedTable


class _Paddle(SpilledTable, PaddleTable):
    in_memory = PaddleTable


class _Geo(SpilledTable, GeoTable):
    in_memory = GeoTable


SPILLED = {kind.in_memory: kind for kind in (SpilledTable, _Counted, _Paddle, _Geo)}
