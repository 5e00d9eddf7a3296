"""Exports a table to a file or a folder of Paddle's parts, which appears only when complete."""

import math
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwell.data.files import file_errors
from shardwell.exchange import array_files, destination
from shardwell.exchange.options import ExportOptions, Transfer
from shardwell.paddle.parts import PartWriter
from shardwell.paddle.rows import SparseLine, dense_lines
from shardwell.paddle.settings import DENSE_RULES, RULES, DenseSettings, read_settings
from shardwell.protocol.chunks import Chunk
from shardwell.protocol.counts import CLICKS, SHOWS
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.layout import DENSE_BLOCK
from shardwell.protocol.limits import KEYS_PER_REQUEST_MAX
from shardwell.protocol.optimizers import Adam, Optimizer, PaddleSGD, Sum
from shardwell.protocol.spec_changes import layout_mismatch, row_contents
from shardwell.protocol.specs import DenseSpec, PaddleSpec, SparseSpec
from shardwell.runtime.private_files import make_private_folder
from shardwell.runtime.threads import in_thread
from shardwell.tables.handles import DenseTable, SparseTable

_WRITERS = {"safetensors": array_files.write_safetensors, "parquet": array_files.write_parquet}
_LINES = 1 << 18  # of a dense table, at a time


async def export_table(
    table: SparseTable | DenseTable, path: Path, options: ExportOptions
) -> Transfer:
    form = options.get("format") or path.suffix.lower()[1:] or "paddle"
    if form not in ("paddle", *_WRITERS):
        raise InvalidInputError(f"a .{form} file needs a format: paddle, safetensors or parquet")
    if options.get("rows", "all") != "all" and not isinstance(table.spec, PaddleSpec):
        raise InvalidInputError(
            "only a Paddle table keeps the scores that select base or delta rows"
        )
    if form != "paddle" and (options.get("config") or options.get("rows", "all") != "all"):
        raise InvalidInputError("config and rows are for Paddle's format")
    export = _Export(table, options, (await table.stats()).rows)
    with file_errors(path, *array_files.FAULTS):
        destination.require_usable(path, is_folder=form == "paddle")
        make_private_folder(path.parent)
        # Only its owner can enter a temporary directory.
        with tempfile.TemporaryDirectory(prefix=".export-", dir=path.parent) as scratch:
            draft = Path(scratch, "draft")
            if form == "paddle":
                await export.to_paddle(draft)
            else:
                arrays = await export.to_arrays(Path(scratch))
                await in_thread(_WRITERS[form], draft, table.spec, arrays)
            backup_path = await in_thread(destination.move_into_place, draft, path)
    if not (
        options.get("format")
        or options.get("config")
        or path.suffix
        or isinstance(table.spec, PaddleSpec)
    ):
        parts = len(list(path.iterdir()))
        export.transfer.notes.append(
            f"its path has no suffix, so it is in Paddle's format, as {parts:,} parts. "
            "For one file, end the path in .parquet or .safetensors"
        )
    if backup_path is not None:
        note = f"{path} was not an earlier export, so it is kept as {backup_path.name}"
        export.transfer.notes.append(note)
    return export.transfer


class _Export:
    def __init__(self, table: SparseTable | DenseTable, options: ExportOptions, rows: int) -> None:
        self.transfer = Transfer(table.spec, 0, [])
        self._table = table
        self._options = options
        self._expected_rows = rows

    async def to_arrays(self, scratch: Path) -> dict[str, NDArray[Any]]:
        """Return the columns. Those of a sparse table, which may not fit in memory, are mapped
        from files in `scratch`."""
        if isinstance(self._table, DenseTable):
            self.transfer.rows = self._table.spec.size
            return {"weights": await self._table.pull()}
        spec = self._table.spec

        def columns(chunk: Chunk) -> dict[str, NDArray[Any]]:
            named: dict[str, NDArray[Any]] = {
                "keys": chunk.keys,
                "weights": chunk.widened(spec.dim),
            }
            counts = {"shows": SHOWS, "clicks": CLICKS} if spec.counts else {}
            return named | {name: chunk.counts[:, column] for name, column in counts.items()}

        def append(chunk: Chunk) -> None:
            for name, array in columns(chunk).items():
                with (scratch / name).open("ab") as file:
                    file.write(np.ascontiguousarray(array).data)

        async for chunk in self._chunks(state=False):
            await in_thread(append, chunk)
            self.transfer.rows += chunk.keys.size
        no_rows = Chunk.of(np.empty(0, np.uint64), np.empty((0, spec.dim), np.float32))
        rows, arrays = self.transfer.rows, columns(no_rows.with_counts(spec.count_columns))
        return {
            name: np.memmap(scratch / name, empty.dtype, "r", shape=(rows, *empty.shape[1:]))
            if rows
            else empty
            for name, empty in arrays.items()
        }

    async def to_paddle(self, folder: Path) -> None:
        config, spec = self._options.get("config"), self._table.spec
        settings = None if config is None else read_settings(config)
        if settings is not None and isinstance(settings, DenseSettings) != isinstance(
            spec, DenseSpec
        ):
            raise InvalidInputError(f"the settings are not for a table that is {spec.layout}")
        make_private_folder(folder)
        if isinstance(spec, DenseSpec):
            shapes = getattr(settings, "shapes", {}).values()
            if (
                shapes
                and spec.size not in (sizes := [*map(math.prod, shapes)])
                and spec.size != sum(sizes)
            ):
                raise InvalidInputError(f"no shape in the settings fits {spec.layout}")
            await self._write_dense(folder, spec, getattr(settings, "rule", lambda: None)())
        elif settings is None or isinstance(settings, DenseSettings):
            await self._write_sparse(folder, _as_paddle(spec), is_pslib=False)
        else:
            await self._write_sparse(folder, settings.spec(spec.name), settings.is_pslib)

    async def _write_sparse(self, folder: Path, target: PaddleSpec, is_pslib: bool) -> None:
        spec = self._table.spec
        if target.layout != spec.layout:
            raise layout_mismatch(spec, target, "the settings")
        keeps_state = row_contents(
            target.with_changes({"admission": getattr(spec, "admission", None)})
        ) == row_contents(spec)
        if not keeps_state:
            names = {kind: name for name, (_, kind) in RULES.items()}
            used = (names[type(group.optimizer)] for group in target.weight_groups)
            rules = " and ".join(dict.fromkeys(used))
            self.transfer.notes.append(f"wrote the weights with the new state of {rules}")
        if not spec.count_columns:
            self.transfer.notes.append(
                "its rows have no shows: in Paddle, set embedx_threshold and delete_threshold to 0"
            )
        layout, writer = (
            SparseLine(target, is_pslib=is_pslib),
            PartWriter(folder, target.exports.shard_num),
        )

        def write(chunk: Chunk) -> None:
            if not keeps_state:
                parts = target.weight_groups[: 1 if chunk.weights.shape[1] == 1 else 2]
                state = np.concatenate(
                    [
                        weight_group.optimizer.initial_state(weight_group.width)
                        for weight_group in parts
                    ]
                )
                chunk = chunk._replace(state=np.tile(state, (chunk.keys.size, 1)))
            lines = layout.to_lines(chunk, self._options.get("rows", "all"))
            writer.add(lines, lines["key"].to_numpy())
            self.transfer.rows += len(lines)

        async for chunk in self._chunks(state=keeps_state):
            await in_thread(write, chunk)
        await in_thread(writer.flush)

    async def _write_dense(self, folder: Path, spec: DenseSpec, target: Optimizer | None) -> None:
        rule = "adam" if isinstance(spec.optimizer, Adam) else type(spec.optimizer)
        if target is None:
            target = spec.optimizer if rule in ("adam", *DENSE_RULES.values()) else Sum()
        keeps_state = rule == ("adam" if isinstance(target, Adam) else type(target))
        if not keeps_state:
            self.transfer.notes.append("wrote the weights without their optimizer state")
        planes = np.zeros(
            (1 + target.state_per_weight, -(-spec.size // DENSE_BLOCK), DENSE_BLOCK), np.float32
        )
        async for chunk in self._chunks(state=keeps_state):
            rows = np.concatenate([chunk.weights, chunk.state], axis=1)
            for plane in range(rows.shape[1] // DENSE_BLOCK):
                planes[plane, chunk.keys] = rows[:, plane * DENSE_BLOCK :][:, :DENSE_BLOCK]
        flat, writer = planes.reshape(len(planes), -1)[:, : spec.size], PartWriter(folder, None)
        for start in range(0, spec.size, _LINES):
            await in_thread(writer.add, dense_lines(target, flat[:, start : start + _LINES]))
        await in_thread(writer.flush)
        self.transfer.rows = spec.size

    async def _chunks(self, *, state: bool) -> AsyncIterator[Chunk]:
        done = waiting = 0
        async for chunk in self._table.chunks(KEYS_PER_REQUEST_MAX, state=state):
            if not chunk.weights.size:
                waiting += chunk.keys.size
                continue
            yield chunk
            done += chunk.keys.size
            if progress := self._options.get("progress"):
                progress(done, min(1, done / max(1, self._expected_rows)))
        if waiting:
            self.transfer.notes.append(f"left out {waiting:,} keys that are not admitted yet")


def _as_paddle(spec: SparseSpec) -> PaddleSpec:
    """Return the spec to export with: this one if Paddle has its optimizers, or else plain SGD."""
    known = [kind for _, kind in RULES.values()]
    if isinstance(spec, PaddleSpec) and all(
        type(weight_group.optimizer) in known for weight_group in spec.weight_groups
    ):
        return spec
    return PaddleSpec(spec.name, spec.dim, PaddleSGD(), embed_optimizer=PaddleSGD())
