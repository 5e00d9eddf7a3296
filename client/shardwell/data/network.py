"""A network's view of a batch: the keys of its own slots, pooled, and their gradients."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardwell.data.batch import Batch, as_names
from shardwell.protocol.arrays import as_values
from shardwell.protocol.errors import InvalidInputError
from shardwell.runtime import buffers
from shardwell.runtime.jit import Ints, Matrix, MatrixOut, Vector, kernel


class Network:
    """The slots of ids that one network looks up. Networks can share a dataset and a table.

    `frozen` ones among them are pulled and not pushed. `label` gives a push its clicks.
    """

    def __init__(
        self,
        slots: Sequence[str],
        label: str | None = None,
        *,
        frozen: Sequence[str] = (),
        pooling: Literal["sum", "mean"] = "sum",
    ) -> None:
        self.slots = as_names(slots)
        self.label = None if label is None else str(label)
        self.frozen = set(as_names(frozen))
        self.pooling = pooling
        if pooling not in ("sum", "mean"):
            raise InvalidInputError(f"pooling must be 'sum' or 'mean', not {pooling!r}")
        if unknown := self.frozen.difference(self.slots):
            raise InvalidInputError(f"the frozen slot {min(unknown)!r} is not one of the network's")

    @property
    def inputs(self) -> list[str]:
        """Its slots and its label: what to ask a dataset's `batches` for."""
        return list(dict.fromkeys([*self.slots, *filter(None, [self.label])]))

    def feed(self, batch: Batch) -> "Feed":
        """This network's view of a batch."""
        return Feed(self, batch)


class Feed:
    """A network's `keys` in a batch, instance by instance and slot by slot, cut by `offsets`."""

    def __init__(self, network: Network, batch: Batch) -> None:
        own = batch.select(network.slots)
        if floats := [slot.name for slot in own.slots if slot.type != "uint64"]:
            raise InvalidInputError(f"slot {floats[0]!r} holds floats, not ids: use batch.dense")
        self.keys, offsets, self.weights = own.cells
        self.offsets = offsets - offsets[0]
        self.labels = None if network.label is None else labels_of(batch, network.label)
        self._network, self._shape = network, (len(batch), len(own.slots))
        self._lengths = np.diff(self.offsets)
        self._scales = np.ones(self.keys.size, np.float32) if self.weights is None else self.weights
        if network.pooling == "mean":
            self._scales = self._scales / np.repeat(self._lengths.astype(np.float32), self._lengths)

    def pool(self, rows: ArrayLike) -> NDArray[np.float32]:
        """From a pull of `keys`, an array of (instances, slots, dim). An empty slot gives zeros."""
        rows = as_values(rows)
        if rows.ndim != 2 or len(rows) != self.keys.size:
            raise InvalidInputError(f"{self.keys.size} keys need a row each, not {rows.shape}")
        pooled = buffers.empty((self._lengths.size, rows.shape[1]), np.float32)
        _pool(rows, self.offsets, self._scales, pooled)
        return pooled.reshape(*self._shape, rows.shape[1])

    def unpool(self, grads: ArrayLike) -> NDArray[np.float32]:
        """From the gradient of what `pool` gave, that of its rows."""
        grads = as_values(grads)
        if grads.shape[:-1] != self._shape:
            raise InvalidInputError(
                f"gradients must be of shape {self._shape} + (dim,), not {grads.shape}"
            )
        rows = buffers.empty((self.keys.size, grads.shape[2]), np.float32)
        _unpool(grads.reshape(self._lengths.size, grads.shape[2]), self.offsets, self._scales, rows)
        return rows

    def push(self, table: Any, grads: ArrayLike) -> Any:
        """Push the gradient of what `pool` gave, with shows and clicks if the table counts them.

        It returns what the table's `push` does: await that if the table is async.
        """
        network = self._network
        arrays: dict[str, NDArray[Any]] = {"keys": self.keys, "grads": self.unpool(grads)}
        if table.spec.counts is not None and self.labels is not None:
            arrays["clicks"] = self._per_key(self.labels[:, None] > 0)
        if table.spec.kind == "paddle":
            numbers = [int(n) if n.isdecimal() and len(n) < 8 else -1 for n in network.slots]
            arrays["slots"] = self._per_key(np.array(numbers))
        if network.frozen:
            trains = self._per_key(np.array([name not in network.frozen for name in network.slots]))
            arrays = {name: array[trains] for name, array in arrays.items()}
        return table.push(**arrays)

    def _per_key(self, per_cell: NDArray[Any]) -> NDArray[Any]:
        return np.repeat(np.broadcast_to(per_cell, self._shape).reshape(-1), self._lengths)


def labels_of(batch: Batch, name: str) -> NDArray[np.float32]:
    if (odd := np.flatnonzero(np.diff(batch[name].offsets) != 1)).size:
        line_id = "" if batch.ids is None else f" (id {batch.ids[odd[0]].decode()!r})"
        raise InvalidInputError(
            f"an instance{line_id} has no single value of its label, {name!r}: is the slot dense, "
            "and has every patch line been merged or dropped?",
            "bad_data",
        )
    return batch.dense(name, 1)[:, 0]


@kernel
def _pool(rows: Matrix, offsets: Ints, scales: Vector, pooled: MatrixOut) -> None:
    for cell in range(offsets.size - 1):
        total = pooled[cell]
        for j in range(total.size):
            total[j] = 0
        for i in range(offsets[cell], offsets[cell + 1]):
            row = rows[i]
            for j in range(total.size):
                total[j] += scales[i] * row[j]


@kernel
def _unpool(grads: Matrix, offsets: Ints, scales: Vector, rows: MatrixOut) -> None:
    for cell in range(offsets.size - 1):
        grad = grads[cell]
        for i in range(offsets[cell], offsets[cell + 1]):
            row = rows[i]
            for j in range(grad.size):
                row[j] = scales[i] * grad[j]
