"""What the rest of a shard may ask of a table. How rows are kept stays behind it."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.bundles import Floats
from shardwell.protocol.chunks import Chunk
from shardwell.protocol.counts import Counts
from shardwell.protocol.layout import Place
from shardwell.protocol.optimizers import Optimizer
from shardwell.protocol.replies import Changed, Scanned, TablePart
from shardwell.protocol.requests import Missing, Scan, Select
from shardwell.protocol.specs import Spec
from shardwell_server.tables.rows.history import Since as Since
from shardwell_server.tables.rows.index import POSITIONS as POSITIONS
from shardwell_server.tables.spill.cache import Cache, Miss
from shardwell_server.tables.spill.folder import RunFolder
from shardwell_server.tables.spill.record import DiskRows

R = TypeVar("R")

Keys = NDArray[np.uint64]
STEP_ROWS = 1 << 16  # of a long job, in one turn
# Told how many bytes are about to be taken, and raises if they may not be.
Claim = Callable[[int], None]
Apply = Callable[[], int | None]  # makes a prepared change, and may say how many keys went


class Detached(partial[R]):
    """A step that reads only what never changes, and so needs no turn."""


class Frozen(NamedTuple):
    """A table at one instant. Each of the `steps` reads some of its rows, whatever came since.

    With `since`, those are only the rows that changed after a save.
    """

    keys_held: int
    since: Since | None
    steps: Iterator[Callable[[], Chunk]]


class Table(Protocol):
    """One shard's share of a table. Reads may overlap each other, but no write.

    A write has two halves. `prepare_...` checks it and reserves its memory, and changes nothing
    that can be seen. What that returns then makes the change, and cannot be refused. No other
    write may come between the two.

    The keys of a dense table are the numbers of its blocks. Keys lie at positions, which never
    change, so a job can take a table in ranges of them.
    """

    spec: Spec
    optimizer: Optimizer
    generation: str
    place: Place
    salt: int  # it decides the positions, so a recovered table and a backup's must have the same
    blocks: int  # a dense table's, or else 0
    # During a resize it also holds other shards' rows, about this many. It does not show them.
    strangers: int | None
    seconds: dict[str, float]  # spent on it so far, by phase

    @property
    def nbytes(self) -> int:
        """In memory."""

    @property
    def caches(self) -> Sequence[Cache]:
        """If it keeps rows on disk. What reads rows or prepares a write may then block."""

    @property
    def keys_held(self) -> int: ...

    def enter_service(self) -> None:
        """A load has filled it. Its `changes` are counted from here."""

    @property
    def rows_held(self) -> int:
        """The keys that are admitted."""

    def describe(self) -> TablePart: ...

    def read(self, keys: Keys, select: Select, missing: Missing) -> Floats: ...

    def misses(self, keys: Keys) -> list[Miss]:
        """Those of the keys whose rows may be only on disk."""

    def scan(self, request: Scan) -> Scanned: ...

    def chunks_at(self, positions: range, *, state: bool) -> list[Chunk]:
        """The rows at these positions: a chunk for each width."""

    def chunks_of(self, keys: Keys) -> tuple[list[Chunk], Keys]:
        """These keys' whole rows, and the keys that have none."""

    def positions_of(self, keys: Keys) -> NDArray[np.int64]: ...

    def page_rows(self, wanted: int) -> int:
        """As many of those rows as make a chunk."""

    def changes(self, since: int | None) -> Changed: ...

    def page(self, cursor: int, rows: int) -> range:
        """From `cursor` on, the positions of about this many keys. It is empty at the end."""

    def freeze(
        self,
        scratch: Path | None,
        base: str | None = None,
        save: str = "",
        takes_decays: bool = True,
    ) -> Frozen:
        """With the id of a `save`, a later one can give that as its `base` and get the changes."""

    def digest_steps(self, scratch: Path | None) -> Iterator[Callable[[], int]]:
        """Their results add up to this shard's term of the digest, as the table is now."""

    def stored_steps(
        self, staged: bool, scratch: Path | None
    ) -> Iterator[Callable[[], DiskRows]] | None:
        """If it keeps rows on disk: the table as it is now, in records that refer to its files."""

    def recover(self, record: DiskRows, folder: RunFolder, claim: Claim) -> None:
        """Take in one of those, whether or not this table keeps rows on disk."""

    def owns(self, keys: Keys) -> NDArray[np.bool_]: ...

    def overlaps(self, other: Place) -> bool:
        """Whether a shard of another cluster may have rows that belong here."""

    def without_state(self, chunk: Chunk) -> Chunk:
        """What this table can keep of another's rows, without their optimizer state."""

    def prepare_push(
        self, keys: Keys, grads: Floats, counts: Floats | None, lr: float | None, claim: Claim
    ) -> Apply:
        """The keys are distinct and this shard's, and the gradients finite."""

    def prepare_set(self, keys: Keys, rows: Floats, claim: Claim) -> Apply: ...

    def prepare_delete(self, keys: Keys) -> Apply: ...

    def prepare_clean(self, positions: range) -> Apply:
        """Remove other shards' keys."""

    def prepare_shrink(self, settings: Counts, positions: range) -> Apply: ...

    def prepare_restore(self, chunk: Chunk, shape: tuple[int, ...] | None, claim: Claim) -> Apply:
        """Store the chunk's rows. `shape` is what dense rows were cut from."""

    def prepare_merge(self, source: "Table", positions: range, weights_only: bool) -> Apply:
        """Take over the rows at these positions of a table like it, which may then lack them.

        With `weights_only`, keys that are here keep their counts, and any row that they have.
        """


def ranges_from(cursor: int, length: int) -> Iterator[range]:
    """All positions from `cursor` on, in ranges of one length."""
    starts = range(cursor, POSITIONS, length)
    return (range(start, min(start + length, POSITIONS)) for start in starts)


def no_limit(_: int) -> None:
    """The claim for memory that has been found already."""
