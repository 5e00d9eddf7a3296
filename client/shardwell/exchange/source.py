"""What every format's reader gives an import."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from shardwell.data.files import bad_data
from shardwell.exchange.options import ImportOptions
from shardwell.protocol.chunks import CHUNK_BYTES, Chunk
from shardwell.protocol.optimizers import Optimizer
from shardwell.protocol.placement import DENSE_BLOCK
from shardwell.protocol.specs import DenseSpec, SparseSpec, Spec

Slicer = Callable[[slice], Any]


@dataclass
class Request:
    """An import, and how far it has come."""

    table: str
    path: Path
    options: ImportOptions
    live: Spec | None
    share_read: float = 0.0
    skipped: int = 0

    def set_share(self, share: float) -> None:
        self.share_read = share

    def choose(self, held: list[str]) -> str:
        """The variable to import."""
        wanted = self.options.get("variable") or (held[0] if len(held) == 1 else self.table)
        if wanted not in held:
            cause = f"it has no variable {wanted!r}: choose among {', '.join(held[:20]) or 'none'}"
            raise bad_data(self.path, None, cause)
        return wanted


@dataclass
class Source:
    """Without `has_state`, it holds only weights, and a live table keeps its spec."""

    spec: Spec
    chunks: Iterator[Chunk] = field(repr=False)
    has_state: bool = False

    @classmethod
    def of_tensor(
        cls, request: Request, shape: tuple[int, ...], rows: Slicer, default: str
    ) -> Self:
        """An array with no keys: a dense table, or a row for each key from 0."""
        live = request.live and ("dense" if request.live.kind == "dense" else "sparse")
        if (request.options.get("kind") or live or default) == "dense":
            spec = DenseSpec(request.table, shape)
            return cls(spec, blocks(request, as_weights(request, rows(slice(None))).reshape(1, -1)))
        if len(shape) != 2:
            raise bad_data(request.path, None, f"an array of shape {shape} is not a list of rows")

        def read(some: slice) -> Chunk:
            keys = np.arange(some.start, some.stop, dtype=np.uint64)
            return Chunk.of(keys, as_weights(request, rows(some)))

        return cls.of_rows(request, SparseSpec(request.table, shape[1]), shape[0], read)

    @classmethod
    def of_rows(
        cls, request: Request, spec: SparseSpec, count: int, read: Callable[[slice], Chunk]
    ) -> Self:
        def chunks() -> Iterator[Chunk]:
            step = max(1, CHUNK_BYTES // (8 + 4 * spec.dim))
            for start in range(0, count, step):
                chunk = read(slice(start, min(start + step, count)))
                good = finite_rows(chunk.weights) & finite_rows(chunk.counts)
                if not good.all() and not request.options.get("skip_nonfinite"):
                    raise bad_data(request.path, None, f"row {start + good.argmin()} {NOT_FINITE}")
                request.skipped += int((~good).sum())
                request.set_share(min(1, (start + step) / count))
                yield chunk if good.all() else chunk.take(good)

        return cls(spec, chunks())


NOT_FINITE = "holds NaN or infinity; --skip-nonfinite leaves such rows out"


def finite_rows(values: NDArray[Any]) -> NDArray[np.bool_]:
    return np.asarray((np.abs(values) <= np.finfo(np.float32).max).all(axis=1))


def as_weights(request: Request, array: NDArray[Any]) -> NDArray[np.float32]:
    if array.dtype.kind not in "fiub" and array.dtype.name != "bfloat16":
        raise bad_data(request.path, None, f"it holds {array.dtype}, not real numbers")
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(array, np.float32, order="C")


def blocks(
    request: Request, planes: NDArray[np.float32], optimizer: Optimizer | None = None
) -> Iterator[Chunk]:
    """A dense table's rows, from its flat weights and then each kind of the optimizer's state."""
    if not np.isfinite(planes).all():
        raise bad_data(request.path, None, "it holds NaN or infinity")
    step = CHUNK_BYTES // (4 * DENSE_BLOCK * len(planes)) * DENSE_BLOCK
    for start in range(0, planes.shape[1], step):
        some = planes[:, start : start + step]
        some = np.pad(some, ((0, 0), (0, -some.shape[1] % DENSE_BLOCK)))
        weights, *kinds = some.reshape(len(planes), -1, DENSE_BLOCK)
        keys = np.arange(len(weights), dtype=np.uint64) + np.uint64(start // DENSE_BLOCK)
        state = None
        if optimizer is not None and kinds:
            state = np.tile(optimizer.first_state(DENSE_BLOCK), (keys.size, 1))
            state[:, : len(kinds) * DENSE_BLOCK] = np.concatenate(kinds, axis=1)
        request.set_share(min(1, (start + step) / planes.shape[1]))
        yield Chunk.of(keys, weights, state)
