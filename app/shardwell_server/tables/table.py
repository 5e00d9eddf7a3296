"""The interface of every table, and the row handling that all kinds share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from shardwell.protocol.arrays import require_finite
from shardwell.protocol.chunks import CHUNK_BYTES, Chunk
from shardwell.protocol.counts import Counts, no_counts
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.layout import Place
from shardwell.protocol.optimizers import Optimizer
from shardwell.protocol.replies import Changed, Scanned, TablePart
from shardwell.protocol.requests import Changes, Delete, Pull, Push, Restore, RowWrite, Scan
from shardwell.protocol.specs import Spec
from shardwell_server.tables.rows.half_shelf import HalfShelf
from shardwell_server.tables.rows.history import History
from shardwell_server.tables.rows.index import POSITIONS
from shardwell_server.tables.rows.row_store import Claim
from shardwell_server.tables.rows.shelf import Shelf
from shardwell_server.tables.rows.walk import Walk

R = TypeVar("R")
Reader = Callable[[Shelf, NDArray[np.int64], NDArray[np.float32]], R]


class Table(ABC):
    """One shard's share of a table. A call checks all of its input before it changes anything."""

    def __init__(
        self,
        spec: Spec,
        optimizer: Optimizer,
        generation: str,
        place: Place,
        claim: Claim,
        salt: int | None = None,
    ) -> None:
        self.spec = spec
        self.optimizer = optimizer
        self.generation = generation
        self.place = place
        self.claim = claim
        # It orders scans and shrinks, so a recovered table and a backup's must have the same.
        self.salt = (
            xxhash.xxh3_64_intdigest(f"{generation}/{spec.name}".encode()) if salt is None else salt
        )
        segments = spec.segments
        fewest = 0 if getattr(spec, "admission", None) else 1
        self.shelves = [
            (HalfShelf if count and segments[0].dtype != "float32" else Shelf)(
                segments[:count], spec.count_columns, self.salt, claim
            )
            for count in range(fewest, len(segments) + 1)
        ]
        self.full = self.shelves[-1]
        self.dim = self.full.dim
        self.history = History([shelf.store for shelf in self.shelves])
        self._prepare()

    def _prepare(self) -> None:  # noqa: B027
        """Set up whatever else this kind of table keeps."""

    @abstractmethod
    def pull(self, context: Pull) -> NDArray[Any]: ...

    @abstractmethod
    def push(self, context: RowWrite) -> None: ...

    @abstractmethod
    def check(self, context: RowWrite) -> None:
        """Refuse what `push` would. It reads no rows, so it needs no turn."""

    @abstractmethod
    def merge(self, pushes: list[Push]) -> Push:
        """Checked pushes as one, which adds them up in this order."""

    @abstractmethod
    def delete(self, context: Delete) -> int: ...

    def changes(self, context: Changes) -> Changed:
        raise InvalidInputError(f"table {self.spec.name!r} is not a geo table")

    def shrink(self, settings: Counts, positions: range) -> int:
        raise no_counts(self.spec.name)

    @abstractmethod
    def work_bytes(self, context: Pull | RowWrite) -> int:
        """The size of a copy that takes about as long as the call."""

    @abstractmethod
    def answer_bytes(self, context: Pull) -> int: ...

    @abstractmethod
    def owns(self, keys: NDArray[np.uint64]) -> NDArray[np.bool_]:
        """Which of these stored rows belong on this shard."""

    @abstractmethod
    def overlaps(self, other: Place) -> bool:
        """Whether a shard of another cluster may have rows that belong here."""

    @property
    def nbytes(self) -> int:
        return sum(shelf.store.nbytes for shelf in self.shelves)

    @property
    def keys_held(self) -> int:
        return sum(shelf.store.count for shelf in self.shelves)

    def describe(self, seconds: dict[str, float]) -> TablePart:
        waiting = sum(shelf.store.count for shelf in self.shelves if not shelf.dim)
        rows = self.keys_held - waiting
        short_rows = rows - self.full.store.count
        return TablePart(
            self.spec,
            self.optimizer,
            self.generation,
            rows,
            self.nbytes,
            seconds,
            waiting,
            short_rows,
        )

    def claim_with(self, claim: Claim) -> None:
        self.claim = claim
        for shelf in self.shelves:
            shelf.store.claim = claim

    def clear(self) -> int:
        """Walks under way go on with the old rows."""
        emptied = type(self)(
            self.spec, self.optimizer, self.generation, self.place, self.claim, self.salt
        )
        held, self.shelves, self.full = self.keys_held, emptied.shelves, emptied.full
        self.history = emptied.history
        return held

    def walk(
        self, read: Reader[R], after_epoch: int | None = None, scratch: Path | None = None
    ) -> Iterator[Callable[[], R]]:
        """Steps that `read` the rows as they are now. No write may overlap one, or this."""

        def step(shelf: Shelf, walk: Walk) -> R:
            slab, rows = walk.take(shelf.store.slab, max(1, CHUNK_BYTES // shelf.store.row_bytes))
            return read(shelf, rows, slab)

        def steps(walks: list[tuple[Shelf, Walk]]) -> Iterator[Callable[[], R]]:
            for shelf, walk in walks:
                while not walk.is_over:
                    yield partial(step, shelf, walk)

        return steps([(shelf, shelf.store.walk(after_epoch, scratch)) for shelf in self.shelves])

    def page(self, cursor: int, rows: int) -> range:
        """From `cursor` on, the positions of about this many keys."""
        rows = min(rows, max(1, CHUNK_BYTES // self.full.store.row_bytes))
        return range(cursor, min(POSITIONS, cursor + POSITIONS * rows // max(1, self.keys_held)))

    def scan(self, context: Scan) -> Scanned:
        if not (positions := self.page(context.cursor, context.rows)):
            raise InvalidInputError(f"no scan has given the cursor {context.cursor}")
        chunks = [
            shelf.read(shelf.store.rows_at(positions), state=context.state)
            for shelf in self.shelves
        ]
        arrays = {
            f"{number}.{name}": array
            for number, chunk in enumerate(chunks)
            for name, array in chunk._asdict().items()
        }
        return Scanned(positions.stop if positions.stop < POSITIONS else None, arrays)

    def take_in(self, context: Restore) -> None:
        chunk = Chunk.of(context.keys, context.weights, context.state, context.counts)
        require_finite(chunk.weights)
        require_finite(chunk.state)
        self._shelf_for(chunk)
        if context.shape is None and not self.owns(chunk.keys).all():
            raise InvalidInputError("some of these rows belong to other shards", "wrong_shard")
        self.restore(chunk, context.shape)

    def restore(self, chunk: Chunk, shape: tuple[int, ...] | None = None) -> None:
        """Store the chunk's rows that belong here. `shape` is what dense rows were cut from."""
        if shape is not None:
            raise InvalidInputError(f"table {self.spec.name!r} is sparse: it cannot be resized")
        shelf, mine = self._shelf_for(chunk), self.owns(chunk.keys)
        if not mine.all():
            chunk = chunk.take(mine)
        shelf.write(shelf.rows_of(chunk.keys, draw=False), chunk)
        for other in self.shelves:
            if other is not shelf:
                other.store.remove(chunk.keys)

    def restore_weights(self, chunk: Chunk) -> None:
        """As `restore`, but keys that are here keep their counts, and any row that they have."""
        self.restore(chunk)

    def weights_of(self, chunk: Chunk) -> Chunk:
        """What this table can keep of another's rows, without their optimizer state."""
        width, widths = chunk.weights.shape[1], [shelf.dim for shelf in self.shelves]
        if width not in widths:
            chunk = chunk.take(slice(None if width else 0))
            chunk = chunk._replace(weights=chunk.widened(self.dim))
        return Chunk.of(chunk.keys, chunk.weights, counts=chunk.counts).with_counts(
            self.spec.count_columns
        )

    def _shelf_for(self, chunk: Chunk) -> Shelf:
        rows = chunk.keys.size
        for shelf in self.shelves:
            if (
                (chunk.keys.shape, chunk.weights.shape) == ((rows,), (rows, shelf.dim))
                and chunk.state.shape in ((rows, 0), (rows, len(shelf.state)))
                and chunk.counts.shape in ((rows, 0), (rows, shelf.first_counts.size))
                and [array.dtype.str for array in chunk] == ["<u8", "<f4", "<f4", "<f8"]
            ):
                return shelf
        shapes = ", ".join(f"{name} {each.shape}" for name, each in chunk._asdict().items())
        raise InvalidInputError(f"{shapes} do not fit table {self.spec.name!r}")

    def _read_rows(self, keys: NDArray[np.uint64], missing: str) -> NDArray[np.float32]:
        return self.full.weights_of(keys, draw=missing == "initial")

    def _optimizer_for(self, push: Push) -> Optimizer:
        return self.optimizer if push.lr is None else self.optimizer.changed({"lr": push.lr})

    def _write_rows(
        self, keys: NDArray[np.uint64], values: NDArray[np.float32], context: RowWrite
    ) -> None:
        """`keys` are distinct, and `values` has a finite row for each."""
        if isinstance(context, Push):
            optimizer = self._optimizer_for(context)
            self.full.update(0, optimizer, self.full.rows_of(keys), values)
        else:
            self.full.write_weights(self.full.rows_of(keys, draw=False), values)
