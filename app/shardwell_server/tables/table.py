"""The interface of every table, and the row handling that all kinds share."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.optimizers import Optimizer
from shardwell.protocol.placement import Place
from shardwell.protocol.replies import Changed, TablePart
from shardwell.protocol.requests import Changes, Pull, Push, RowWrite
from shardwell.protocol.specs import Spec
from shardwell_server.tables import first_values
from shardwell_server.tables.digest import digest_rows
from shardwell_server.tables.index import ABSENT, KEY_WORDS
from shardwell_server.tables.row_store import Claim, RowStore
from shardwell_server.tables.rules import RULES

_CHUNK_BYTES = 8 << 20


class Chunk(NamedTuple):
    """Whole rows, as they are saved."""

    keys: NDArray[np.uint64]
    weights: NDArray[np.float32]
    state: NDArray[np.float32]


class Table(ABC):
    """One shard's share of a table. A call checks all of its input before it changes anything."""

    def __init__(
        self, spec: Spec, optimizer: Optimizer, generation: str, place: Place, claim: Claim
    ) -> None:
        self.spec = spec
        self.optimizer = optimizer
        self.generation = generation
        self.place = place
        self._rule = RULES[type(self.applied_optimizer)]
        self.state_columns = self._rule.state_columns(self.dim)
        self.store = RowStore(self.dim + self.state_columns, claim)
        self._prepare()

    @property
    def applied_optimizer(self) -> Optimizer:
        return self.optimizer

    def _prepare(self) -> None:  # noqa: B027
        """Set up whatever else this kind of table keeps."""

    @property
    @abstractmethod
    def dim(self) -> int:
        """Weights per stored row."""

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

    def changes(self, context: Changes) -> Changed:
        raise InvalidInputError(f"table {self.spec.name!r} is not a geo table")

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

    def describe(self, seconds: dict[str, float]) -> TablePart:
        return TablePart(
            self.spec, self.optimizer, self.generation, self.store.count, self.store.nbytes, seconds
        )

    def chunks(self) -> list[range]:
        """The rows that exist now, in runs that are quick to copy."""
        step = max(1, _CHUNK_BYTES // (4 * (KEY_WORDS + self.dim + self.state_columns)))
        rows = range(self.store.count)
        return [rows[start : start + step] for start in rows[::step]]

    def copy_chunk(self, rows: range) -> Chunk:
        return Chunk(
            self.store.keys(rows.start, rows.stop),
            self.store.columns(rows.start, rows.stop, 0, self.dim),
            self.store.columns(rows.start, rows.stop, self.dim, self.state_columns),
        )

    def digest_chunk(self, rows: range) -> int:
        return digest_rows(self.store.slab[rows.start : rows.stop])

    def restore(self, chunk: Chunk) -> None:
        """Store the chunk's rows that belong here. A state of no columns leaves the row's own."""
        mine = self.owns(chunk.keys)
        if not mine.all():
            chunk = Chunk(chunk.keys[mine], chunk.weights[mine], chunk.state[mine])
        found = self.store.find_or_add(chunk.keys)
        self.store.write(found, 0, chunk.weights)
        self.store.write(found, self.dim, chunk.state)

    def _read_rows(self, keys: NDArray[np.uint64], missing: str) -> NDArray[np.float32]:
        found, absent, weights = self.store.find(keys, self.dim)
        if absent and missing == "initial":
            unseen = np.flatnonzero(found == ABSENT)
            first_values.fill(self.spec, keys[unseen], weights, unseen, range(self.dim))
        return weights

    def _write_rows(
        self, keys: NDArray[np.uint64], values: NDArray[np.float32], context: RowWrite
    ) -> None:
        """`keys` are distinct, and `values` has a finite row for each."""
        if not isinstance(context, Push):
            self.store.write(self.store.find_or_add(keys), 0, values)
            return
        optimizer = self.applied_optimizer
        if context.lr is not None:
            optimizer = optimizer.changed({"lr": context.lr})
        found = self._materialize(keys)
        self._rule.apply(optimizer, self.store.slab, found, values)

    def _materialize(self, keys: NDArray[np.uint64]) -> NDArray[np.int64]:
        """Each key's row number; new rows get their first values."""
        before = self.store.count
        found = self.store.find_or_add(keys)
        if (after := self.store.count) > before:
            first_values.fill(
                self.spec,
                self.store.keys(before, after),
                self.store.slab,
                np.arange(before, after),
                range(KEY_WORDS, KEY_WORDS + self.dim),
            )
        return found
