"""Imports from what Paddle saves: a server's table, or a model's parameters."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from shardwell.data.files import bad_data
from shardwell.exchange.source import (
    NOT_FINITE,
    ImportJob,
    ImportSource,
    as_weights,
    blocks,
    finite_rows,
    row_ranges,
)
from shardwell.paddle.parameters import read_dense
from shardwell.paddle.parts import Lines, find_parts, read_parts
from shardwell.paddle.rows import SparseLine, dense_state_columns
from shardwell.paddle.settings import DenseSettings, SparseSettings
from shardwell.protocol.chunks import Chunk
from shardwell.protocol.limits import DENSE_VALUES_MAX
from shardwell.protocol.specs import DenseSpec

_PARAMETER_STARTS = re.compile(rb"\0\0\0\0|\x80[\x02-\x05]")  # of a tensor, and of a .pdparams


def holds_parameters(path: Path) -> bool:
    """Return whether this file, or one in this folder, starts as Paddle's parameters do."""
    for file in filter(Path.is_file, path.iterdir() if path.is_dir() else [path]):
        with file.open("rb") as stream:
            if _PARAMETER_STARTS.match(stream.read(4)) and (file == path or file.suffix != ".crc"):
                return True
    return False


def from_parts(request: ImportJob, settings: SparseSettings | DenseSettings) -> ImportSource:
    if isinstance(settings, DenseSettings):
        return _from_dense_parts(request, settings)
    return _from_sparse_parts(request, settings)


def _from_sparse_parts(request: ImportJob, settings: SparseSettings) -> ImportSource:
    request.reject_options("variable", "keys", "slot", "names", "kind")
    parts = find_parts(request.path, settings.shard_num)
    is_count_assumed = settings.shard_num is None and request.path.is_dir()
    if is_count_assumed:
        request.notes.append(f"without shard_num, its {len(parts)} parts were assumed to be all")
        settings = settings.with_changes({"shard_num": len(parts)}) if len(parts) > 1 else settings
    spec = settings.spec(request.table)
    layout = SparseLine(spec, is_pslib=settings.is_pslib)
    part_numbers = {part: number for number, part in enumerate(parts)}
    # Whoever skips damaged rows has asked for the rest of a damaged save.
    notes = request.notes if request.options.get("skip_nonfinite") else None

    def chunks() -> Iterator[Chunk]:
        for lines in read_parts(parts, layout.widths, request.set_share, notes, keyed=True):
            if is_count_assumed:  # Paddle writes key k to part k % shard_num
                lines.require(
                    lines.keys % np.uint64(len(parts)) == part_numbers[lines.path],
                    f"its key would be in another part if there were only {len(parts)}: "
                    "are the last parts missing? If not, give shard_num in the settings",
                )
            lines = layout.without_unused(lines)
            good = finite_rows(lines.values)
            if not request.options.get("skip_nonfinite"):
                lines.require(good, f"it {NOT_FINITE}")
            elif not good.all():
                request.skipped += int((~good).sum())
                lines = Lines(lines.path, lines.numbers[good], lines.keys[good], lines.values[good])
            yield layout.to_chunk(lines)

    return ImportSource(spec, chunks(), has_state=True, has_counts=True)


def _from_dense_parts(request: ImportJob, settings: DenseSettings) -> ImportSource:
    request.reject_options("keys", "slot", "names", "kind", "skip_nonfinite")
    path, optimizer = request.path, settings.rule()
    if settings.directory and (path / settings.directory).is_dir():
        path /= settings.directory
    parts, state = find_parts(path, None), dense_state_columns(optimizer)
    pieces, size = [np.empty((0, 1 + len(state)), np.float32)], 0
    part_sizes = Counter[Path]()
    for lines in read_parts(parts, [state.stop], lambda _: None, None, keyed=False):
        part_sizes[lines.path] += len(lines.values)
        lines.require(finite_rows(lines.values), "it holds NaN or infinity")
        pieces.append(as_weights(request, lines.values[:, [0, *state]]))
        if (size := size + len(pieces[-1])) > DENSE_VALUES_MAX:
            raise bad_data(path, None, f"it is over the limit of {DENSE_VALUES_MAX} values")
    sizes = [math.prod(settings.shapes[name]) for name in settings.order if settings.shapes]
    if not size or (sizes and sum(sizes) != size):
        raise bad_data(path, None, f"it holds {size} values, and shapes have {sum(sizes)}")
    if settings.dims and settings.dims[0] != size // len(parts) + 1:
        cause = f"{size} values in {len(parts)} parts do not fit dims of {settings.dims[0]}"
        raise bad_data(path, None, f"{cause}: is a part missing?")
    if not (sizes or settings.dims):
        # Every server but the last holds size // servers + 1 values, so the last part is shorter.
        if len(parts) > 1 and part_sizes[parts[-1]] == part_sizes[parts[0]]:
            cause = "its last part is as long as its first: are further parts missing?"
            raise bad_data(path, None, f"{cause} If not, give shapes in the settings")
        request.notes.append(
            f"without shapes or dims, its {len(parts)} parts were assumed to be all"
        )
    shape, start = (size,), 0
    if settings.shapes or request.options.get("variable"):
        if not settings.shapes:
            raise bad_data(
                path, None, "it names no variables: give order and shapes in the settings"
            )
        variable = request.choose_variable(settings.order)
        shape, start = settings.shapes[variable], sum(sizes[: settings.order.index(variable)])  # type: ignore[assignment]
    planes = np.concatenate(pieces)[start : start + math.prod(shape)].T
    spec = DenseSpec(request.table, shape, optimizer)
    return ImportSource(spec, blocks(request, planes, optimizer), has_state=True)


def from_parameters(request: ImportJob) -> ImportSource:
    request.reject_options("keys")
    arrays = read_dense(request.path, request.options.get("names"))
    array = arrays[request.choose_variable(list(arrays))]
    parts = [array[rows] for rows in row_ranges(array.shape)] if array.ndim else [array]
    return ImportSource.of_tensor(request, array.shape, parts, "dense")
