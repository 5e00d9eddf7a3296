"""What all kinds of table share: rows on shelves, one for each width of row."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from pathlib import Path
from typing import TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from shardwell.protocol.bundles import Floats
from shardwell.protocol.chunks import CHUNK_BYTES, Chunk
from shardwell.protocol.counts import Counts, no_counts
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.layout import Place
from shardwell.protocol.optimizers import Optimizer
from shardwell.protocol.replies import Changed, Scanned, TablePart
from shardwell.protocol.requests import Missing, Scan, Select
from shardwell.protocol.specs import SparseSpec, Spec
from shardwell_server.tables.rows.digest import digest_rows
from shardwell_server.tables.rows.half_shelf import HalfShelf
from shardwell_server.tables.rows.history import History
from shardwell_server.tables.rows.index import ABSENT, POSITIONS, positions_of
from shardwell_server.tables.rows.row_store import RowStore, read_keys
from shardwell_server.tables.rows.shelf import NewStore, Shelf
from shardwell_server.tables.rows.walk import Walk
from shardwell_server.tables.spill.cache import Cache, Miss
from shardwell_server.tables.spill.folder import RunFolder
from shardwell_server.tables.spill.frozen import recover
from shardwell_server.tables.spill.record import DiskRows
from shardwell_server.tables.table import Apply, Claim, Frozen, Keys, Table, no_limit

R = TypeVar("R")
Reader = Callable[[Shelf, NDArray[np.int64], Floats], R]
_CHUNK_TYPES = list(map(np.dtype, ("<u8", "<f4", "<f4", "<f8")))


class RowTable:
    """As it is, it is the plain sparse table. See `Table` for what each method must do."""

    blocks = 0
    strangers: int | None = None
    caches: Sequence[Cache] = ()

    def __init__(
        self,
        spec: Spec,
        optimizer: Optimizer,
        generation: str,
        place: Place,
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
        segments = spec.segments
        fewest = 0 if isinstance(spec, SparseSpec) and spec.admission else 1
        self.shelves = [
            (HalfShelf if count and segments[0].dtype != "float32" else Shelf)(
                segments[:count], spec.count_columns, self.salt, new_store
            )
            for count in range(fewest, len(segments) + 1)
        ]
        self.full = self.shelves[-1]
        self.dim = self.full.dim
        self._changes_at_start = 0
        self.history = History([shelf.store for shelf in self.shelves])

    def start(self, expected_rows: int, claim: Claim) -> None:
        """Get ready for about this many rows, or refuse at once."""
        if expected_rows:
            self.full.store.expect(expected_rows, claim)

    @property
    def is_plain(self) -> bool:
        """Whether reading and training it are no more than reading and training its one shelf."""
        return type(self.full) is Shelf and not self.spec.count_columns

    @property
    def nbytes(self) -> int:
        return sum(shelf.store.nbytes for shelf in self.shelves)

    @property
    def keys_held(self) -> int:
        return sum(shelf.store.held for shelf in self.shelves)

    @property
    def rows_held(self) -> int:
        return sum(shelf.store.held for shelf in self.shelves if shelf.dim)

    @property
    def _changes(self) -> int:
        return sum(shelf.store.changes for shelf in self.shelves)

    def enter_service(self) -> None:
        self._changes_at_start = self._changes

    def describe(self) -> TablePart:
        waiting = sum(shelf.store.held for shelf in self.shelves if not shelf.dim)
        rows, pulled = self.keys_held - waiting, [shelf.store.pulled for shelf in self.shelves]
        return TablePart(
            spec=self.spec,
            optimizer=self.optimizer,
            generation=self.generation,
            rows=max(0, rows - (self.strangers or 0)),
            bytes=self.nbytes,
            seconds=self.seconds,
            waiting=waiting,
            short_rows=rows - self.full.store.held,
            changes=self._changes - self._changes_at_start,
            pulled=pulled[-1][0],
            pulled_missing=pulled[-1][0] - sum(asked - lacked for asked, lacked in pulled),
        )

    def read(self, keys: Keys, select: Select, missing: Missing) -> Floats:
        if select == "counted":
            raise no_counts(self.spec.name)
        if select == "weights":
            return self._read_weights(keys, missing)
        found = [shelf.store.find(keys).found for shelf in self.shelves if shelf.dim]
        return np.asarray(reduce(np.maximum, found) != ABSENT, np.float32)

    def misses(self, keys: Keys) -> list[Miss]:
        return []

    def scan(self, request: Scan) -> Scanned:
        if not (positions := self.page(request.cursor, request.rows)):
            raise InvalidInputError(f"no scan has given the cursor {request.cursor}")
        arrays = {
            f"{number}.{name}": array
            for number, chunk in enumerate(self.chunks_at(positions, state=request.state))
            for name, array in chunk._asdict().items()
        }
        return Scanned(positions.stop if positions.stop < POSITIONS else None, arrays)

    def chunks_at(self, positions: range, *, state: bool) -> list[Chunk]:
        return [
            shelf.read(self._own(shelf.store.slab, shelf.store.rows_at(positions)), state=state)
            for shelf in self.shelves
        ]

    def chunks_of(self, keys: Keys) -> tuple[list[Chunk], Keys]:
        found = [shelf.store.find(keys).found for shelf in self.shelves]
        chunks = [
            shelf.read(rows[rows != ABSENT])
            for shelf, rows in zip(self.shelves, found, strict=True)
        ]
        return chunks, keys[reduce(np.maximum, found) == ABSENT]

    def positions_of(self, keys: Keys) -> NDArray[np.int64]:
        return positions_of(keys, self.salt)

    def page_rows(self, wanted: int) -> int:
        return min(wanted, max(1, CHUNK_BYTES // self.full.store.row_bytes))

    def changes(self, since: int | None) -> Changed:
        raise InvalidInputError(f"table {self.spec.name!r} is not a geo table")

    def page(self, cursor: int, rows: int) -> range:
        rows = self.page_rows(rows)
        return range(cursor, min(POSITIONS, cursor + POSITIONS * rows // max(1, self.keys_held)))

    def freeze(
        self,
        scratch: Path | None,
        base: str | None = None,
        save: str = "",
        takes_decays: bool = True,
    ) -> Frozen:
        epoch, since = self.history.since(base)
        if since is not None and since.decays and not takes_decays:
            epoch = since = None
        frozen = Frozen(self.keys_held, since, self._walk(_whole, scratch, epoch))
        if save:
            self.history.end_epoch(save)
        return frozen

    def digest_steps(self, scratch: Path | None) -> Iterator[Callable[[], int]]:
        place, has_strangers = self.place, self.strangers is not None

        def digest(shelf: Shelf, rows: NDArray[np.int64], slab: Floats) -> int:
            own = rows[place.owns(read_keys(slab, rows), self.blocks)] if has_strangers else rows
            return digest_rows(shelf, own, slab)

        return self._walk(digest, scratch, None)

    def stored_steps(
        self, staged: bool, scratch: Path | None
    ) -> Iterator[Callable[[], DiskRows]] | None:
        return None

    def recover(self, record: DiskRows, folder: RunFolder, claim: Claim) -> None:
        recover(self.shelves[record.shelf].store, self.salt, record, folder, claim)

    def owns(self, keys: Keys) -> NDArray[np.bool_]:
        return self.place.owns(keys, self.blocks)

    def overlaps(self, other: Place) -> bool:
        return self.place.overlaps(other, self.blocks)

    def without_state(self, chunk: Chunk) -> Chunk:
        width, widths = chunk.weights.shape[1], [shelf.dim for shelf in self.shelves]
        if width not in widths:
            chunk = chunk.take(slice(None if width else 0))
            chunk = chunk._replace(weights=chunk.widened(self.dim))
        bare = Chunk.of(chunk.keys, chunk.weights, counts=chunk.counts)
        return bare.with_counts(self.spec.count_columns)

    def prepare_push(
        self, keys: Keys, grads: Floats, counts: Floats | None, lr: float | None, claim: Claim
    ) -> Apply:
        shelf, optimizer = self.full, self._optimizer_for(lr)
        reserved = shelf.store.reserve(keys, claim)
        return lambda: shelf.update(0, optimizer, shelf.rows_of(keys, reserved), grads)

    def prepare_set(self, keys: Keys, rows: Floats, claim: Claim) -> Apply:
        shelf = self.full
        reserved = shelf.store.reserve(keys, claim)
        return lambda: shelf.write_weights(shelf.rows_of(keys, reserved, draw=False), rows)

    def prepare_delete(self, keys: Keys) -> Apply:
        def delete() -> int:
            deleted = sum(shelf.store.remove(keys) for shelf in self.shelves)
            self.history.note_deleted(keys[: keys.size if deleted else 0])
            return deleted

        return delete

    def prepare_clean(self, positions: range) -> Apply:
        def clean() -> None:
            before = self.rows_held
            for shelf in self.shelves:
                keys = read_keys(shelf.store.slab, shelf.store.rows_at(positions))
                shelf.store.remove(keys[~self.owns(keys)])
            self.history.forget()
            self.strangers = max(0, (self.strangers or 0) - before + self.rows_held)

        return clean

    def prepare_shrink(self, settings: Counts, positions: range) -> Apply:
        raise no_counts(self.spec.name)

    def prepare_restore(self, chunk: Chunk, shape: tuple[int, ...] | None, claim: Claim) -> Apply:
        if shape is not None:
            raise InvalidInputError(f"table {self.spec.name!r} is sparse: it cannot be resized")
        shelf = self._shelf_for(chunk)
        reserved = shelf.store.reserve(chunk.keys, claim)
        shelf.store.spread_for(chunk.keys, reserved)

        def restore() -> None:
            shelf.write(shelf.rows_of(chunk.keys, reserved, draw=False), chunk)
            for other in self.shelves:
                if other is not shelf:
                    other.store.remove(chunk.keys)

        return restore

    def prepare_merge(self, source: Table, positions: range, weights_only: bool) -> Apply:
        """Rows leave the source as they arrive here, so a merge needs next to no more memory."""
        assert isinstance(source, RowTable)
        chunks = source.chunks_at(positions, state=True)
        if weights_only:
            chunks = list(map(self._keeping_counts, chunks))
        for chunk in chunks:
            self.prepare_restore(chunk, None, no_limit)

        def merge() -> None:
            for chunk in chunks:  # prepared again, since one may renumber another's rows
                self.prepare_restore(chunk, None, no_limit)()
            source.give_up(positions)

        return merge

    def give_up(self, positions: range) -> None:
        for shelf in self.shelves:
            shelf.remove(shelf.store.rows_at(positions))

    def _own(self, slab: Floats, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        return rows if self.strangers is None else rows[self.owns(read_keys(slab, rows))]

    def _keeping_counts(self, chunk: Chunk) -> Chunk:
        return chunk

    def _walk(
        self, read: Reader[R], scratch: Path | None, after_epoch: int | None
    ) -> Iterator[Callable[[], R]]:
        def step(shelf: Shelf, walk: Walk) -> R:
            slab, rows = walk.take(shelf.store.slab, max(1, CHUNK_BYTES // shelf.store.row_bytes))
            return read(shelf, rows, slab)

        def steps(walks: list[tuple[Shelf, Walk]]) -> Iterator[Callable[[], R]]:
            while walks:  # one that is over is dropped, so that writes need no longer tell it
                shelf, walk = walks.pop(0)
                while not walk.is_over:
                    yield partial(step, shelf, walk)

        return steps([(shelf, shelf.store.walk(after_epoch, scratch)) for shelf in self.shelves])

    def _shelf_for(self, chunk: Chunk) -> Shelf:
        rows = chunk.keys.size
        for shelf in self.shelves:
            if (
                (chunk.keys.shape, chunk.weights.shape) == ((rows,), (rows, shelf.dim))
                and chunk.state.shape in ((rows, 0), (rows, len(shelf.state)))
                and chunk.counts.shape in ((rows, 0), (rows, shelf.first_counts.size))
                and [array.dtype for array in chunk] == _CHUNK_TYPES
            ):
                return shelf
        shapes = ", ".join(f"{name} {each.shape}" for name, each in chunk._asdict().items())
        raise InvalidInputError(f"{shapes} do not fit table {self.spec.name!r}")

    def _read_weights(self, keys: Keys, missing: Missing) -> Floats:
        return self.full.weights_of(keys, draw=missing == "initial")

    def _optimizer_for(self, lr: float | None) -> Optimizer:
        return self.optimizer if lr is None else self.optimizer.changed({"lr": lr})


def _whole(shelf: Shelf, rows: NDArray[np.int64], slab: Floats) -> Chunk:
    return shelf.read(rows, slab)
