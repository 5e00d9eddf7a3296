"""The one batch type that every format is read into."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field

from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.model import Model
from shardwell.runtime.jit import IntRows, Ints, IntsOut, Keys, KeysOut, kernel

SLOTS_MAX = 16_384
NAME_LENGTH_MAX = 256
LINE_BITS = 40  # of an origin; the rest number the file
_TILE_ROWS = 64  # whose cells stay in cache while slot after slot fills them
_NONE = np.empty(0, np.uint64)
_WORD_TYPES = {"float": np.float64, "uint64": np.uint64, "text": np.uint64}
EMPTY = -1  # in place of a cell's number
Mask = NDArray[np.bool_]
Offsets = NDArray[np.int64]


class Slot(Model):
    """One input field: 64-bit ids or floats, any number of them in each instance.

    In a `dense` slot a zero is a value, and not MultiSlot's mark of an empty one. A `text` slot,
    such as Paddle's content, is passed over.
    """

    name: Annotated[str, Field(min_length=1, max_length=NAME_LENGTH_MAX)]
    type: Literal["uint64", "float", "text"] = "uint64"
    dense: bool = False


class Ragged(NamedTuple):
    """A slot's uint64 or float32 values: instance `i` has `values[offsets[i]:offsets[i + 1]]`.

    `weights` go with the values in libsvm and libffm data, and are otherwise None.
    """

    values: NDArray[Any]
    offsets: NDArray[np.int64]
    weights: NDArray[np.float32] | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Batch:
    """Instances. `batch[name]` gives one slot's flat values and offsets."""

    # Each instance has a cell for each slot, and all cells' values lie in one array of 64-bit
    # words. A reordering or choice of instances or slots is thus one gather of cells.
    slots: tuple[Slot, ...]
    offsets: NDArray[np.int64]  # of the cells in `words`
    words: NDArray[np.uint64]  # an id, or the bits of a float64
    origins: NDArray[np.uint64]  # each instance's file and line
    weights: NDArray[np.float32] | None = None
    ids: NDArray[np.bytes_] | None = None  # line ids
    position: list[int] | None = None  # of its dataset, once this batch is trained

    @classmethod
    def of(cls, columns: Mapping[Slot, Ragged], origins: NDArray[np.uint64]) -> "Batch":
        # From each slot's values, with offsets that start at 0.
        parts, rows = columns.values(), origins.size
        edges = np.array([part.offsets for part in parts], np.int64).reshape(-1, rows + 1)
        if edges[:, 0].any() or edges[:, -1].tolist() != [part.values.size for part in parts]:
            raise InvalidInputError("each slot's offsets must go from 0 to the end of its values")
        arrays = (np.asarray(part.values, _WORD_TYPES[s.type]) for s, part in columns.items())
        by_slot = np.concatenate([_NONE, *(array.view(np.uint64) for array in arrays)])
        bases, offsets = offsets_of(edges[:, -1]), np.empty(rows * len(parts) + 1, np.int64)
        _interleave(edges, bases, by_slot, offsets, words := np.empty_like(by_slot))
        if (weights := _joined_weights(parts)) is not None:
            _interleave(edges, bases, np.arange(words.size, dtype=np.uint64), offsets, by_slot)
            weights = weights[by_slot]
        return cls(tuple(columns), offsets, words, origins, weights)

    @classmethod
    def join(cls, parts: Sequence["Batch"]) -> "Batch":
        """Batches with the same slots, one after another."""
        if len({each.names for each in parts}) != 1:
            raise InvalidInputError("it takes one batch or more, with the same slots in one order")
        if len(parts) == 1:
            return parts[0]
        cells, ids = [part.cells for part in parts], None
        if any(part.ids is not None for part in parts):
            ids = np.hstack([np.zeros(len(p), "S1") if p.ids is None else p.ids for p in parts])
        offsets = offsets_of(np.concatenate([np.diff(part.offsets) for part in parts]))
        words = np.concatenate([part.values for part in cells])
        origins = np.concatenate([part.origins for part in parts])
        return cls(parts[0].slots, offsets, words, origins, _joined_weights(cells), ids)

    @property
    def cells(self) -> Ragged:
        # Its own words and weights. As it may be a slice, its offsets may start above 0.
        span = slice(self.offsets[0], self.offsets[-1])
        weights = None if self.weights is None else self.weights[span]
        return Ragged(self.words[span], self.offsets, weights)

    def __len__(self) -> int:
        return self.origins.size

    def __repr__(self) -> str:
        return f"<Batch of {len(self)} instances and {len(self.slots)} slots>"

    def __getitem__(self, name: str) -> Ragged:
        (column,) = self.columns([name])
        own = self.gather(np.arange(len(self))[:, None] * len(self.slots) + column)
        if self.slots[column].type == "float":
            return Ragged(own.words.view(np.float64).astype(np.float32), own.offsets)
        return Ragged(own.words, own.offsets, own.weights)

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Its slots' names, in order."""
        return tuple(slot.name for slot in self.slots)

    def dense(self, name: str, width: int | None = None) -> NDArray[np.float32]:
        """A slot as a matrix, with zeros where it is empty. Others must have `width` values."""
        values, offsets, _ = self[name]
        lengths = np.diff(offsets)
        width = int(lengths.max(initial=0)) if width is None else width
        if (odd := lengths[(lengths != 0) & (lengths != width)]).size:
            raise InvalidInputError(
                f"slot {name!r} has {odd[0]} values in one instance, not {width}"
            )
        matrix = np.zeros((len(self), width), np.float32)
        signed = values.view(np.int64) if values.dtype == np.uint64 else values
        matrix[lengths > 0] = signed.reshape(np.count_nonzero(lengths), width)
        matrix[np.isnan(matrix)] = 0
        return matrix

    def take(self, rows: slice | ArrayLike) -> "Batch":
        """Some instances, by a slice, their numbers or a mask."""
        count = len(self.slots)
        if isinstance(rows, slice) and rows.step in (None, 1):
            span = range(len(self))[rows]
            offsets = self.offsets[span.start * count : (span.start + len(span)) * count + 1]
            chosen = replace(self, offsets=offsets)
        else:
            rows = numbers = _row_numbers(rows, len(self))
            chosen = self.gather(numbers[:, None] * count + np.arange(count))
        ids = None if self.ids is None else self.ids[rows]
        return replace(chosen, origins=self.origins[rows], ids=ids)

    def select(self, names: Iterable[str]) -> "Batch":
        """Only these slots, in this order."""
        return self.with_slots(tuple(self.slots[column] for column in self.columns(names)))

    def with_slots(self, slots: tuple[Slot, ...]) -> "Batch":
        # A slot that it lacks is empty.
        if tuple(slot.name for slot in slots) == self.names:
            return replace(self, slots=slots)
        columns = np.array([self._columns.get(slot.name, EMPTY) for slot in slots], np.int64)
        cells = np.arange(len(self))[:, None] * len(self.slots) + columns
        cells[:, columns == EMPTY] = EMPTY
        return replace(self.gather(cells), slots=slots)

    def columns(self, names: Iterable[str]) -> list[int]:
        return [self._columns[name] for name in known_names(names, self._columns)]

    def gather(self, cells: NDArray[np.int64]) -> Self:
        # With these cells in place of its own. Origins and ids stay as they are.
        flat = np.ascontiguousarray(cells, np.int64).reshape(-1)
        offsets = np.empty(flat.size + 1, np.int64)
        _measure(self.offsets, flat, offsets)
        sources = np.empty(offsets[-1], np.int64)
        _locate(self.offsets, flat, offsets, sources)
        weights = None if self.weights is None else self.weights.take(sources)
        return replace(self, offsets=offsets, words=self.words.take(sources), weights=weights)

    @cached_property
    def _columns(self) -> dict[str, int]:
        return {name: column for column, name in enumerate(self.names)}


def empty_batch(slots: tuple[Slot, ...]) -> Batch:
    return Batch(slots, np.zeros(1, np.int64), _NONE, _NONE)


def without_missing(amounts: NDArray[np.float64], offsets: NDArray[np.int64]) -> Ragged:
    """Drop each NaN, unless amounts follow it in its list, which must keep their places."""
    if (is_kept := ~np.isnan(amounts)).all():
        return Ragged(amounts, offsets)
    before = offsets_of(is_kept)
    if (lengths := np.diff(offsets)).max(initial=0) > 1:
        before = offsets_of(is_kept := before[:-1] < np.repeat(before[offsets[1:]], lengths))
    return Ragged(amounts[is_kept], before[offsets])


def as_names(names: Iterable[object]) -> list[str]:
    """Return one name or several as a list of text, since slots are often numbered."""
    return [names] if isinstance(names, str) else list(map(str, names))


def known_names(wanted: Iterable[str], held: Mapping[str, object]) -> list[str]:
    names = as_names(wanted)
    if unknown := [name for name in names if name not in held]:
        some = ", ".join(list(held)[:30]) + (", ..." if len(held) > 30 else "")
        raise InvalidInputError(f"there is no slot {unknown[0]!r} (slots: {some})")
    if len(set(names)) < len(names):
        raise InvalidInputError(f"slot {max(names, key=names.count)!r} is named twice")
    return names


def _row_numbers(rows: slice | ArrayLike, count: int) -> NDArray[np.int64]:
    if isinstance(rows, slice):
        return np.arange(*rows.indices(count))
    numbers = np.asarray(rows)
    if numbers.dtype == np.bool_ and numbers.shape == (count,):
        return np.flatnonzero(numbers)
    is_whole = numbers.ndim == 1 and (numbers.dtype.kind in "iu" or not numbers.size)
    if not is_whole or ((numbers < 0) | (numbers >= count)).any():
        raise InvalidInputError(f"instances are chosen by a list of numbers from 0 to {count - 1}")
    return numbers.astype(np.int64, copy=False)


def offsets_of(lengths: NDArray[Any]) -> NDArray[np.int64]:
    offsets = np.zeros(lengths.size + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def _joined_weights(parts: Collection[Ragged]) -> NDArray[np.float32] | None:
    if all(part.weights is None for part in parts):
        return None
    return np.concatenate([np.ones(v.size, np.float32) if w is None else w for v, _, w in parts])


@kernel
def _interleave(edges: IntRows, bases: Ints, words: Keys, offsets: IntsOut, out: KeysOut) -> None:
    """Order words by instance. A slot's start at its base, and `edges` has their offsets."""
    slots, rows, offsets[0] = edges.shape[0], edges.shape[1] - 1, 0
    for first in range(0, rows, _TILE_ROWS):
        last = min(first + _TILE_ROWS, rows)
        for slot in range(slots):
            ends, cells = edges[slot, first : last + 1], offsets[first * slots + slot + 1 :: slots]
            for row in range(last - first):
                cells[row] = ends[row + 1] - ends[row]
        for cell in range(first * slots, last * slots):
            offsets[np.uint64(cell + 1)] += offsets[np.uint64(cell)]
        for slot in range(slots):
            ends, cells = edges[slot, first : last + 1], offsets[first * slots + slot :: slots]
            source = words[bases[slot] :]
            for row in range(last - first):
                at = ends[row]
                while at < ends[row + 1]:
                    out[np.uint64(cells[row] + at - ends[row])] = source[np.uint64(at)]
                    at += 1


@kernel
def _measure(offsets: Ints, cells: Ints, out: IntsOut) -> None:
    out[0] = total = 0
    for i in range(cells.size):
        if cells[i] != EMPTY:
            total += offsets[cells[i] + 1] - offsets[cells[i]]
        out[i + 1] = total


@kernel
def _locate(offsets: Ints, cells: Ints, new_offsets: Ints, sources: IntsOut) -> None:
    for i in range(cells.size):
        for at in range(new_offsets[i], new_offsets[i + 1]):
            sources[at] = offsets[cells[i]] + at - new_offsets[i]
