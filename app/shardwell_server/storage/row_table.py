"""The in-memory implementation of `Table`, and the base class of every kind of table.

A table keeps its rows in segments, one for each row width. A key is in at most one of them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial, reduce
from pathlib import Path
from typing import TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from shardwell.protocol.bundles import Floats
from shardwell.protocol.chunks import CHUNK_BYTES, Chunk
from shardwell.protocol.counts import Counts, no_counts_error
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.layout import ShardPlace
from shardwell.protocol.optimizers import Optimizer
from shardwell.protocol.replies import ChangesReply, TablePart
from shardwell.protocol.requests import Missing, Select
from shardwell.protocol.specs import SparseSpec, Spec
from shardwell_server.storage.change_feed import ChangeFeed
from shardwell_server.storage.indexed_snapshot import IndexedSnapshot
from shardwell_server.storage.lsm.folder import RunFolder
from shardwell_server.storage.lsm.record import DiskRows
from shardwell_server.storage.lsm.snapshot import recover
from shardwell_server.storage.rows.digest import digest_rows
from shardwell_server.storage.rows.full_rows import FullRows
from shardwell_server.storage.rows.half_segment import HalfPrecisionSegment
from shardwell_server.storage.rows.index import ABSENT, POSITIONS, positions_of
from shardwell_server.storage.rows.row_segment import NewStore, RowSegment
from shardwell_server.storage.rows.row_store import RowStore, read_keys
from shardwell_server.storage.rows.snapshot import SnapshotIterator
from shardwell_server.storage.rows.weight_block import WeightBlock
from shardwell_server.storage.table import (
    Apply,
    Keys,
    ReserveMemory,
    Table,
    TableSnapshot,
    no_limit,
)

R = TypeVar("R")
Reader = Callable[[RowSegment, NDArray[np.int64], Floats], R]
_CHUNK_TYPES = list(map(np.dtype, ("<u8", "<f4", "<f4", "<f8")))


class RowTable:
    """The plain sparse table. See `Table` for what each public method must do."""

    blocks = 0
    foreign_rows: int | None = None
    loss: str | None = None
    shrink_steps = 0

    def __init__(
        self,
        spec: Spec,
        optimizer: Optimizer,
        generation: str,
        place: ShardPlace,
        salt: int | None,
        new_store: NewStore = RowStore,
    ) -> None:
        self.spec = spec
        self.optimizer = optimizer
        self.generation = generation
        self.place = place
        name = f"{generation}/{spec.name}".encode()
        self.salt = xxhash.xxh3_64_intdigest(name) if salt is None else salt
        self.seconds: dict[str, float] = defaultdict(float)
        weight_groups = spec.weight_groups
        groups_min = 0 if isinstance(spec, SparseSpec) and spec.admission else 1
        self.segments: list[RowSegment] = []  # from the narrowest to the widest
        for group_count in range(groups_min, len(weight_groups) + 1):
            segment_class = self._segment_class() if group_count else RowSegment
            self.segments.append(
                segment_class(weight_groups[:group_count], spec.count_columns, self.salt, new_store)
            )
        self.full_segment = self.segments[-1]
        self.dim = self.full_segment.dim
        self._changes_at_start = 0
        self.feed = ChangeFeed([segment.store for segment in self.segments])

    def start(self, expected_rows: int, reserve_memory: ReserveMemory) -> None:
        """Finish construction, sized for about `expected_rows`. Raise if they will not fit."""
        if expected_rows:
            self.full_segment.store.preallocate(expected_rows, reserve_memory)

    @property
    def is_plain(self) -> bool:
        """Whether it is one float32 segment without counts, which `PlainSegments` can serve."""
        return type(self.full_segment) is RowSegment and not self.spec.count_columns

    @property
    def nbytes(self) -> int:
        return sum(segment.store.nbytes for segment in self.segments)

    @property
    def key_count(self) -> int:
        return sum(segment.store.key_count for segment in self.segments)

    @property
    def row_count(self) -> int:
        return sum(segment.store.key_count for segment in self.segments if segment.dim)

    @property
    def damaged_files(self) -> list[str]:
        return []

    @property
    def _changes(self) -> int:
        return sum(segment.store.changes for segment in self.segments)

    def reset_change_count(self) -> None:
        self._changes_at_start = self._changes

    def describe(self) -> TablePart:
        waiting = sum(segment.store.key_count for segment in self.segments if not segment.dim)
        rows = self.key_count - waiting
        # Every pulled key is looked up in the widest segment, and may be found in any.
        pulled = [segment.store.pulled for segment in self.segments]
        keys_pulled = pulled[-1][0]
        keys_found = sum(asked - missing for asked, missing in pulled)
        return TablePart(
            spec=self.spec,
            optimizer=self.optimizer,
            generation=self.generation,
            rows=max(0, rows - (self.foreign_rows or 0)),
            bytes=self.nbytes,
            seconds=self.seconds,
            waiting=waiting,
            short_rows=rows - self.full_segment.store.key_count,
            changes=self._changes - self._changes_at_start,
            pulled=keys_pulled,
            pulled_missing=keys_pulled - keys_found,
            loss=self.loss,
            damaged_files=self.damaged_files,
        )

    def read(self, keys: Keys, select: Select, missing: Missing) -> Floats:
        if select == "counted":
            raise no_counts_error(self.spec.name)
        if select == "weights":
            return self._read_weights(keys, missing)
        if select == "full":
            return FullRows([self.segments]).read_one_table(keys)
        lookups = [segment.store.find(keys).row_numbers for segment in self.segments if segment.dim]
        return np.asarray(reduce(np.maximum, lookups) != ABSENT, np.float32)

    async def ensure_resident(self, keys: Keys) -> None:
        pass

    def prefetched(self, positions: range) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    async def run_quick(self, work: Callable[[], R]) -> R:
        return work()

    def as_stored(self, weights: Floats) -> Floats:
        return self.full_segment.as_stored(weights)

    def chunks_at(self, positions: range, *, state: bool) -> list[Chunk]:
        return [
            segment.read(
                self._owned_rows(segment.store.slab, segment.store.rows_at(positions)), state=state
            )
            for segment in self.segments
        ]

    def chunks_of(self, keys: Keys) -> tuple[list[Chunk], Keys]:
        lookups = [segment.store.find(keys).row_numbers for segment in self.segments]
        chunks = [
            segment.read(rows[rows != ABSENT])
            for segment, rows in zip(self.segments, lookups, strict=True)
        ]
        return chunks, keys[reduce(np.maximum, lookups) == ABSENT]

    def positions_of(self, keys: Keys) -> NDArray[np.int64]:
        return positions_of(keys, self.salt)

    def page_rows(self, rows_max: int) -> int:
        row_bytes = max(self.full_segment.store.row_bytes, 4 * self.dim)  # if packed, as float32
        return min(rows_max, max(1, CHUNK_BYTES // row_bytes))

    def changes(self, since: int | None) -> ChangesReply:
        raise InvalidInputError(f"table {self.spec.name!r} is not a geo table")

    def page(self, cursor: int, rows: int) -> range:
        rows = self.page_rows(rows)
        return range(cursor, min(POSITIONS, cursor + POSITIONS * rows // max(1, self.key_count)))

    def snapshot(
        self, scratch_dir: Path | None, base: str | None = None, save: str = ""
    ) -> TableSnapshot:
        epoch, since = self.feed.since_save(base)
        snapshot = TableSnapshot(
            self.key_count, since, self._snapshot_steps(_read_chunk, scratch_dir, epoch)
        )
        if save:
            self.feed.record_save(save)
        return snapshot

    def indexed_snapshot(
        self, expected_keys: int, reserve_memory: ReserveMemory
    ) -> IndexedSnapshot:
        return IndexedSnapshot(self.segments, self._new_in_memory(), expected_keys, reserve_memory)

    def digest_steps(self, scratch_dir: Path | None) -> Iterator[Callable[[], int]]:
        place, has_foreign_rows = self.place, self.foreign_rows is not None

        def digest(segment: RowSegment, rows: NDArray[np.int64], slab: Floats) -> int:
            if has_foreign_rows:
                rows = rows[place.owns(read_keys(slab, rows), self.blocks)]
            return digest_rows(slab, rows)

        return self._snapshot_steps(digest, scratch_dir, None)

    def weight_steps(
        self, visit: Callable[[WeightBlock], R], batch_bytes: int, scratch_dir: Path | None
    ) -> Iterator[Callable[[], R]]:
        place, has_foreign_rows = self.place, self.foreign_rows is not None

        def step(segment: RowSegment, rows: NDArray[np.int64], slab: Floats) -> R:
            if not segment.dim:  # keys that wait for admission
                return visit(WeightBlock(slab, rows[:0], self.dim))
            if has_foreign_rows:
                rows = rows[place.owns(read_keys(slab, rows))]
            return visit(segment.weight_block(slab, rows))

        if isinstance(self.full_segment, HalfPrecisionSegment):  # whose blocks are copies
            batch_bytes = min(batch_bytes, CHUNK_BYTES // 2)
        return self._snapshot_steps(step, scratch_dir, None, batch_bytes)

    def stored_steps(
        self, staged: bool, scratch_dir: Path | None
    ) -> Iterator[Callable[[], DiskRows]] | None:
        return None

    def recover(self, record: DiskRows, folder: RunFolder, reserve_memory: ReserveMemory) -> None:
        recover(self.segments[record.shelf].store, self.salt, record, folder, reserve_memory)

    def owns(self, keys: Keys) -> NDArray[np.bool_]:
        return self.place.owns(keys, self.blocks)

    def overlaps(self, other: ShardPlace) -> bool:
        return self.place.overlaps(other, self.blocks)

    def without_state(self, chunk: Chunk) -> Chunk:
        width, widths = chunk.weights.shape[1], [segment.dim for segment in self.segments]
        if width not in widths:
            if not width:  # keys that wait for admission have no place in this table
                chunk = chunk.take(slice(0))
            chunk = chunk._replace(weights=chunk.widened(self.dim))
        stateless = Chunk.of(chunk.keys, chunk.weights, counts=chunk.counts)
        return stateless.with_counts(self.spec.count_columns)

    def prepare_push(
        self,
        keys: Keys,
        grads: Floats,
        counts: Floats | None,
        lr: float | None,
        reserve_memory: ReserveMemory,
    ) -> Apply:
        segment, optimizer = self.full_segment, self._optimizer_for(lr)
        reserved = segment.store.reserve(keys, reserve_memory)
        return lambda: segment.update(0, optimizer, segment.ensure_rows(keys, reserved), grads)

    def prepare_set(self, keys: Keys, rows: Floats, reserve_memory: ReserveMemory) -> Apply:
        segment = self.full_segment
        reserved = segment.store.reserve(keys, reserve_memory)
        return lambda: segment.write_weights(segment.ensure_rows(keys, reserved, draw=False), rows)

    def prepare_delete(self, keys: Keys) -> Apply:
        publish = self.feed.prepare_publish(keys, no_limit)

        def delete() -> int:
            publish()
            deleted = sum(segment.store.remove(keys) for segment in self.segments)
            if deleted:
                self.feed.record_deleted(keys)
            return deleted

        return delete

    def prepare_drop_foreign(self, positions: range) -> Apply:
        def drop_foreign() -> None:
            rows_before = self.row_count
            for segment in self.segments:
                keys = read_keys(segment.store.slab, segment.store.rows_at(positions))
                segment.store.remove(keys[~self.owns(keys)])
            self.feed.forget_saves()
            self.foreign_rows = max(0, (self.foreign_rows or 0) - rows_before + self.row_count)

        return drop_foreign

    def prepare_shrink(self, settings: Counts, positions: range) -> Apply:
        raise no_counts_error(self.spec.name)

    def prepare_restore(
        self, chunk: Chunk, shape: tuple[int, ...] | None, reserve_memory: ReserveMemory
    ) -> Apply:
        if shape is not None:
            raise InvalidInputError(f"table {self.spec.name!r} is sparse, so it takes no shape")
        segment = self._segment_for(chunk)
        reserved = segment.store.reserve(chunk.keys, reserve_memory)
        segment.store.grow_for_clustered(chunk.keys, reserved)
        publish = self.feed.prepare_publish(chunk.keys, reserve_memory)
        is_foreign = self.foreign_rows is not None and not self.owns(chunk.keys[:1]).all()

        def restore() -> None:
            if not is_foreign:  # rows that a resize brings stay hidden until it commits
                publish()
            segment.write(segment.ensure_rows(chunk.keys, reserved, draw=False), chunk)
            for other in self.segments:  # a key is in one segment at most
                if other is not segment:
                    other.store.remove(chunk.keys)

        return restore

    def prepare_merge(self, source: Table, positions: range, weights_only: bool) -> Apply:
        """Move rows out of the source as they arrive here, so that a merge needs little memory."""
        assert isinstance(source, RowTable)
        chunks = source.chunks_at(positions, state=True)
        if weights_only:
            chunks = list(map(self._with_existing_counts, chunks))
        for chunk in chunks:  # only to validate, while the merge may still be refused
            self.prepare_restore(chunk, None, no_limit)

        def merge() -> None:
            for chunk in chunks:  # prepared again, since one may renumber another's rows
                self.prepare_restore(chunk, None, no_limit)()
            source.drop_range(positions)

        return merge

    def drop_range(self, positions: range) -> None:
        """Free the rows at these positions, which a merge has copied into another table."""
        for segment in self.segments:
            segment.remove(segment.store.rows_at(positions))

    def _segment_class(self) -> type[RowSegment]:
        """Return the class of the segments that have weights."""
        is_half = self.spec.weight_groups[0].dtype != "float32"
        return HalfPrecisionSegment if is_half else RowSegment

    def _new_in_memory(self) -> "RowTable":
        """Return an empty table of this kind that keeps its rows in memory."""
        return type(self)(self.spec, self.optimizer, self.generation, self.place, self.salt)

    def _owned_rows(self, slab: Floats, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """Filter out the rows that belong to other shards, which exist only during a resize."""
        return rows if self.foreign_rows is None else rows[self.owns(read_keys(slab, rows))]

    def _with_existing_counts(self, chunk: Chunk) -> Chunk:
        """Adapt a chunk for a weights-only merge, in which existing keys keep their counts."""
        return chunk

    def _snapshot_steps(
        self,
        read: Reader[R],
        scratch_dir: Path | None,
        after_epoch: int | None,
        batch_bytes: int = CHUNK_BYTES,
    ) -> Iterator[Callable[[], R]]:
        """Snapshot every segment now, and return steps that each pass one batch to `read`.

        With `after_epoch`, the snapshot has only the rows that changed after that epoch.
        """

        def step(segment: RowSegment, iterator: SnapshotIterator) -> R:
            slab, rows = iterator.next_batch(
                segment.store.slab, max(1, batch_bytes // segment.store.row_bytes)
            )
            return read(segment, rows, slab)

        def steps(
            iterators: list[tuple[RowSegment, SnapshotIterator]],
        ) -> Iterator[Callable[[], R]]:
            while iterators:  # dropping a finished iterator ends its copy-on-write
                segment, iterator = iterators.pop(0)
                while not iterator.is_exhausted:
                    yield partial(step, segment, iterator)

        return steps(
            [
                (segment, segment.store.snapshot_iterator(after_epoch, scratch_dir))
                for segment in self.segments
            ]
        )

    def _segment_for(self, chunk: Chunk) -> RowSegment:
        """Return the segment whose layout the chunk has, or raise."""
        rows = chunk.keys.size
        for segment in self.segments:
            if (
                (chunk.keys.shape, chunk.weights.shape) == ((rows,), (rows, segment.dim))
                and chunk.state.shape in ((rows, 0), (rows, len(segment.state)))
                and chunk.counts.shape in ((rows, 0), (rows, segment.initial_counts.size))
                and [array.dtype for array in chunk] == _CHUNK_TYPES
            ):
                return segment
        shapes = ", ".join(f"{name} {array.shape}" for name, array in chunk._asdict().items())
        raise InvalidInputError(f"{shapes} do not fit table {self.spec.name!r}")

    def _read_weights(self, keys: Keys, missing: Missing) -> Floats:
        return self.full_segment.weights_of(keys, draw=missing == "initial")

    def _optimizer_for(self, lr: float | None) -> Optimizer:
        return self.optimizer if lr is None else self.optimizer.with_changes({"lr": lr})


def _read_chunk(segment: RowSegment, rows: NDArray[np.int64], slab: Floats) -> Chunk:
    return segment.read(rows, slab)
