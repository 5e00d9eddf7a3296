"""The types that an import shares with the readers of all formats."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from shardwell.data.files import bad_data
from shardwell.exchange.options import ImportOptions
from shardwell.protocol.chunks import CHUNK_BYTES, Chunk
from shardwell.protocol.layout import DENSE_BLOCK
from shardwell.protocol.optimizers import Optimizer
from shardwell.protocol.specs import DenseSpec, SparseSpec, Spec


@dataclass
class ImportJob:
    """The arguments of an import, and its progress. `live` is the spec of the existing table."""

    table: str
    path: Path
    options: ImportOptions
    live: Spec | None
    share_read: float = 0.0
    skipped: int = 0
    notes: list[str] = field(default_factory=list)

    def set_share(self, share: float) -> None:
        self.share_read = share

    def reject_options(self, *options: str) -> None:
        """Raise if the caller set one of these options, which the file's format cannot use."""
        if given := [name for name in options if self.options.get(name)]:
            raise bad_data(self.path, None, f"the option {given[0]} does not apply to its format")

    def choose_variable(self, variables: list[str]) -> str:
        """Pick the variable to import: the one asked for, the only one, or the table's namesake."""
        wanted = self.options.get("variable") or (
            variables[0] if len(variables) == 1 else self.table
        )
        if wanted not in variables:
            cause = (
                f"it has no variable {wanted!r}: choose among {', '.join(variables[:20]) or 'none'}"
            )
            raise bad_data(self.path, None, cause)
        return wanted


@dataclass
class ImportSource:
    """The rows of an opened file.

    If `has_state` is false, the file has no optimizer state, and a live table keeps its spec.
    """

    spec: Spec
    chunks: Iterator[Chunk] = field(repr=False)
    has_state: bool = False
    has_counts: bool = False

    @classmethod
    def of_tensor(
        cls, request: ImportJob, shape: tuple[int, ...], parts: Iterable[Any], default: str
    ) -> Self:
        """Read an array that has no keys, as a dense table or as sparse rows with keys from 0.

        `parts` are its slices along the first axis. `default` is the kind of table to make if
        neither the options nor a live table decide.
        """
        if request.options.get("slot") is not None:
            raise bad_data(request.path, None, "it has no ids for --slot to hash")
        live = request.live and ("dense" if request.live.kind == "dense" else "sparse")
        if (request.options.get("kind") or live or default) == "dense":
            spec = DenseSpec(request.table, shape)
            flat = np.concatenate([as_weights(request, part).reshape(-1) for part in parts])
            return cls(spec, blocks(request, flat[None]))
        if len(shape) != 2:
            raise bad_data(request.path, None, f"an array of shape {shape} is not a list of rows")
        request.notes.append("it has no keys, so its rows got the keys 0, 1, 2, ...")

        def chunks() -> Iterator[Chunk]:
            start = 0
            for rows in parts:
                keys = np.arange(start, start := start + len(rows), dtype=np.uint64)
                yield Chunk.of(keys, as_weights(request, rows))

        return cls.of_rows(request, shape, chunks())

    @classmethod
    def of_rows(cls, request: ImportJob, shape: tuple[int, ...], chunks: Iterator[Chunk]) -> Self:
        def checked() -> Iterator[Chunk]:
            start = 0
            for chunk in chunks:
                good = finite_rows(chunk.weights) & finite_rows(chunk.counts)
                if not good.all() and not request.options.get("skip_nonfinite"):
                    raise bad_data(request.path, None, f"row {start + good.argmin()} {NOT_FINITE}")
                request.skipped += int((~good).sum())
                start += good.size
                if shape[0]:  # otherwise the row count is unknown, and the reader reports progress
                    request.set_share(start / shape[0])
                yield chunk if good.all() else chunk.take(good)

        return cls(SparseSpec(request.table, shape[1]), checked())


def row_ranges(shape: tuple[int, ...]) -> list[slice]:
    step = max(1, CHUNK_BYTES // (8 + 4 * math.prod(shape[1:])))
    return [slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]


NEEDS_SLOT = "--slot NAME hashes ids, as hash_ids(NAME, ids) does"
NOT_FINITE = "holds NaN or infinity; --skip-nonfinite leaves such rows out"


def finite_rows(values: NDArray[Any]) -> NDArray[np.bool_]:
    return np.asarray((np.abs(values) <= np.finfo(np.float32).max).all(axis=1))


def as_weights(request: ImportJob, array: NDArray[Any]) -> NDArray[np.float32]:
    if array.dtype.kind not in "fiub" and array.dtype.name != "bfloat16":
        raise bad_data(request.path, None, f"it holds {array.dtype}, not real numbers")
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(array, np.float32, order="C")


def blocks(
    request: ImportJob, planes: NDArray[np.float32], optimizer: Optimizer | None = None
) -> Iterator[Chunk]:
    """Cut a dense table into blocks. `planes` has the flat weights, then each optimizer state."""
    if not np.isfinite(planes).all():
        raise bad_data(request.path, None, "it holds NaN or infinity")
    step = CHUNK_BYTES // (4 * DENSE_BLOCK * len(planes)) * DENSE_BLOCK
    for start in range(0, planes.shape[1], step):
        window = planes[:, start : start + step]
        window = np.pad(window, ((0, 0), (0, -window.shape[1] % DENSE_BLOCK)))
        weights, *kinds = window.reshape(len(planes), -1, DENSE_BLOCK)
        keys = np.arange(len(weights), dtype=np.uint64) + np.uint64(start // DENSE_BLOCK)
        state = None
        if optimizer is not None and kinds:
            state = np.tile(optimizer.initial_state(DENSE_BLOCK), (keys.size, 1))
            state[:, : len(kinds) * DENSE_BLOCK] = np.concatenate(kinds, axis=1)
        request.set_share(min(1, (start + step) / planes.shape[1]))
        yield Chunk.of(keys, weights, state)
