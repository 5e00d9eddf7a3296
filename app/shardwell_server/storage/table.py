"""The `Table` interface, which hides from the rest of a shard how and where rows are stored."""

from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.bundles import Floats
from shardwell.protocol.chunks import Chunk
from shardwell.protocol.counts import Counts
from shardwell.protocol.layout import ShardPlace
from shardwell.protocol.optimizers import Optimizer
from shardwell.protocol.replies import ChangesReply, TablePart
from shardwell.protocol.requests import Missing, Select
from shardwell.protocol.specs import Spec
from shardwell_server.storage.change_feed import ChangeFeed
from shardwell_server.storage.change_feed import ChangesSinceSave as ChangesSinceSave
from shardwell_server.storage.indexed_snapshot import IndexedSnapshot as IndexedSnapshot
from shardwell_server.storage.lsm.folder import RunFolder
from shardwell_server.storage.lsm.record import DiskRows
from shardwell_server.storage.rows.index import POSITIONS as POSITIONS
from shardwell_server.storage.rows.row_store import ReserveMemory as ReserveMemory
from shardwell_server.storage.rows.row_store import no_limit as no_limit
from shardwell_server.storage.rows.weight_block import WeightBlock

R = TypeVar("R")

Keys = NDArray[np.uint64]
STEP_ROWS = 1 << 16  # rows that a long job handles each time it holds the table's lock
Apply = Callable[[], int | None]  # makes a prepared change; a removal returns its count of keys


class LockFreeStep(partial[R]):
    """A snapshot step that reads only immutable files, and so needs no table lock."""


class TableSnapshot(NamedTuple):
    """A table as of one instant, to be read once.

    Each of the `steps` returns some of its rows, whatever has been written since. Run them in
    order, each under the table's read lock. If `since` is set, they return only the rows that
    changed after the base save.
    """

    key_count: int
    since: ChangesSinceSave | None
    steps: Iterator[Callable[[], Chunk]]


class Table(Protocol):
    """One shard's part of a table.

    Reads may run concurrently with each other, but not with a write.

    A write has two phases. `prepare_...` validates it and reserves its memory, with no visible
    effect. The function that it returns then applies the write, and cannot fail. No other write may
    come between the two.

    A key's *position* is its place in the order of a salted hash, from 0 to `POSITIONS`. It never
    changes, so a long job can work through ranges of positions while rows come and go. The keys of
    a dense table are its block numbers.
    """

    spec: Spec
    optimizer: Optimizer
    generation: str
    place: ShardPlace
    salt: int  # seeds the hash behind positions, so recovery and backups must keep it
    blocks: int  # how many blocks a dense table has on all shards; 0 for a sparse table
    # During a resize, about how many of its rows belong to other shards; otherwise None.
    # Scans, digests and row counts leave those out.
    foreign_rows: int | None
    seconds: dict[str, float]  # time spent on this table so far, by phase
    feed: ChangeFeed
    shrink_steps: int  # how many it has had. They change counts without telling the feed
    loss: str | None  # how it has lost writes, if it has. Clients are then refused

    @property
    def nbytes(self) -> int:
        """The bytes of memory that its rows and indexes take."""

    @property
    def key_count(self) -> int:
        """The number of keys, including those that still wait for admission."""

    @property
    def damaged_files(self) -> list[str]:
        """The names of the files of its rows in which a read has found damage."""

    def reset_change_count(self) -> None:
        """Count `describe().changes` from zero again. A load calls this when it is done."""

    @property
    def row_count(self) -> int:
        """The number of keys that are admitted, and so have weights."""

    def describe(self) -> TablePart: ...

    def read(self, keys: Keys, select: Select, missing: Missing) -> Floats:
        """Return what `select` names for each key. `missing` decides an absent key's weights."""

    async def ensure_resident(self, keys: Keys) -> None:
        """Prefetch these keys' rows into memory. Call it before locking the table, not under it.

        This is only an optimization, so that nobody waits behind a lock for the disk. The rows may
        be evicted again, and every method gives the same result wherever they are.
        """

    def prefetched(self, positions: range) -> AbstractAsyncContextManager[None]:
        """Keep the rows at these positions readable without the disk, for an `async with` block.

        Like `ensure_resident`, it is only an optimization, and goes outside the table's lock.
        """

    async def run_quick(self, work: Callable[[], R]) -> R:
        """Run a little work on this table: inline, or in a thread if it might wait for the disk."""

    def as_stored(self, weights: Floats) -> Floats:
        """Return the values that full rows of weights would have if they were set and pulled."""

    def chunks_at(self, positions: range, *, state: bool) -> list[Chunk]:
        """Return the rows at these positions, as one chunk for each row width."""

    def chunks_of(self, keys: Keys) -> tuple[list[Chunk], Keys]:
        """Return these keys' rows with state and counts, and the keys that have no row."""

    def positions_of(self, keys: Keys) -> NDArray[np.int64]: ...

    def page_rows(self, rows_max: int) -> int:
        """Return `rows_max`, or fewer if that many rows would not fit in one chunk."""

    def changes(self, since: int | None) -> ChangesReply:
        """Return the keys written after sequence number `since`. Only a geo table can."""

    def page(self, cursor: int, rows: int) -> range:
        """Return the positions of about `rows` keys from `cursor` on. It is empty at the end."""

    def snapshot(
        self, scratch_dir: Path | None, base: str | None = None, save: str = ""
    ) -> TableSnapshot:
        """Take a snapshot to iterate over. Preserved rows may overflow to `scratch_dir`.

        If `save` is given, a later snapshot can name it as its `base` and get only the changes
        since. If those are no longer known, it gets every row.
        """

    def indexed_snapshot(
        self, expected_keys: int, reserve_memory: ReserveMemory
    ) -> IndexedSnapshot:
        """Take a snapshot to read by key, sized for writes to about `expected_keys` keys."""

    def digest_steps(self, scratch_dir: Path | None) -> Iterator[Callable[[], int]]:
        """Take a snapshot, in steps whose results add up to this shard's part of the digest."""

    def weight_steps(
        self, visit: Callable[[WeightBlock], R], batch_bytes: int, scratch_dir: Path | None
    ) -> Iterator[Callable[[], R]]:
        """Take a snapshot, in steps that each pass about `batch_bytes` of its rows to `visit`.

        A block is valid only during the step.
        """

    def stored_steps(
        self, staged: bool, scratch_dir: Path | None
    ) -> Iterator[Callable[[], DiskRows]] | None:
        """Take a snapshot in records that refer to the table's files.

        Return None if the table keeps no rows on disk.
        """

    def recover(self, record: DiskRows, folder: RunFolder, reserve_memory: ReserveMemory) -> None:
        """Apply a record from `stored_steps`, even if this table keeps all rows in memory."""

    def owns(self, keys: Keys) -> NDArray[np.bool_]:
        """Return whether each key belongs to this shard."""

    def overlaps(self, other: ShardPlace) -> bool:
        """Return whether a shard of another layout may have rows that belong here."""

    def without_state(self, chunk: Chunk) -> Chunk:
        """Adapt another table's rows to this one's widths and counts, without optimizer state."""

    def prepare_push(
        self,
        keys: Keys,
        grads: Floats,
        counts: Floats | None,
        lr: float | None,
        reserve_memory: ReserveMemory,
    ) -> Apply:
        """Prepare to apply gradients, which must be finite, to distinct keys of this shard.

        Pushes and sets come through a `TableSet`, which also publishes them to the `feed`.
        """

    def prepare_set(self, keys: Keys, rows: Floats, reserve_memory: ReserveMemory) -> Apply:
        """Prepare to overwrite weights. Existing rows keep their optimizer state."""

    def prepare_delete(self, keys: Keys) -> Apply: ...

    def prepare_drop_foreign(self, positions: range) -> Apply:
        """Prepare to remove the keys at these positions that belong to other shards."""

    def prepare_shrink(self, settings: Counts, positions: range) -> Apply:
        """Prepare to decay the counts at these positions, and to remove the keys that expire."""

    def prepare_restore(
        self, chunk: Chunk, shape: tuple[int, ...] | None, reserve_memory: ReserveMemory
    ) -> Apply:
        """Prepare to store a chunk's rows.

        `shape` is given if they come from a dense table of that other shape.
        """

    def prepare_merge(self, source: "Table", positions: range, weights_only: bool) -> Apply:
        """Prepare to take over the rows at these positions from a table of the same layout.

        The source may lose them. With `weights_only`, a key that is already here keeps its counts,
        and also keeps its row if the source has not admitted it.
        """


def ranges_from(cursor: int, length: int) -> Iterator[range]:
    """Split the positions from `cursor` on into ranges of `length`."""
    starts = range(cursor, POSITIONS, length)
    return (range(start, min(start + length, POSITIONS)) for start in starts)
