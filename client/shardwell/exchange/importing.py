"""Imports a file into a staging table, which replaces the live table once it is complete."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from shardwell.cluster.connection import ClusterConnection
from shardwell.data.discovery import find_files
from shardwell.data.files import bad_data, file_errors, is_parquet
from shardwell.data.text import first_lines, foreign_format
from shardwell.exchange import array_files, numpy_files, paddle_sources, text_layout, text_vectors
from shardwell.exchange.options import ImportOptions, Transfer
from shardwell.exchange.source import ImportJob, ImportSource
from shardwell.paddle.parts import is_part
from shardwell.paddle.settings import read_settings
from shardwell.protocol import requests
from shardwell.protocol.chunks import Chunk
from shardwell.protocol.errors import NotFoundError, ShardwellError
from shardwell.protocol.model import IMPORT_PREFIX
from shardwell.protocol.replies import TableStats
from shardwell.protocol.spec_changes import (
    describe_dense_resize,
    differences,
    layout_mismatch,
    require_same_rows,
)
from shardwell.protocol.specs import DenseSpec, Spec
from shardwell.runtime.threads import in_thread, run_to_completion
from shardwell.tables.restoring import restore_chunk

_FAULTS = (*array_files.FAULTS, *numpy_files.FAULTS)
_UNKNOWN_FORMAT = (
    "none of the formats that can be imported: safetensors, Parquet, NumPy (.npy or .npz), "
    "word2vec or GloVe text, Paddle's parameters, or with --config a table that Paddle saved"
)


async def import_table(
    connection: ClusterConnection, table: str, path: Path, options: ImportOptions
) -> Transfer:
    live = (await connection.describe_cluster()).tables.get(requests.GetTable(table).table)
    request = ImportJob(table, path, options, live.spec if live else None)
    source = await in_thread(_open, request)
    if options.get("weights_only"):
        source.has_state = False
    spec, notes = _final_spec(request, source), request.notes
    if (counts := getattr(spec, "counts", None)) and counts.min_score and not source.has_counts:
        notes.append(
            "its new rows have no shows, so a shrink by score evicts those not yet trained"
        )
    staging = spec.with_changes({"name": (IMPORT_PREFIX + table)[:128]})
    with suppress(NotFoundError):  # left by an import that was killed
        await connection.call_coordinator(requests.DropTable(staging.name))
    await connection.call_coordinator(requests.CreateTable(staging))
    generation = (await connection.describe_cluster()).healthy_table(staging.name).generation
    try:
        if live is not None and live.spec is spec:
            await _copy_optimizer_settings(connection, staging.name, live)
        rows = await _send(connection, request, source, staging, generation)
        staged = (await connection.describe_cluster()).healthy_table(staging.name)
        if spec.kind != "dense" and (repeats := rows - staged.rows - staged.waiting) > 0:
            notes.append(f"{repeats:,} rows have the key of an earlier one, which they replaced")
        generation = connection.cluster.layout.with_epoch(generation)
        merge, weights_only = options.get("merge", False), not source.has_state
        await connection.call_coordinator(
            requests.Adopt(staging.name, generation, table, merge, weights_only)
        )
    except BaseException as error:
        if getattr(error, "code", None) != "table_replaced":  # another import owns that table
            with suppress(ShardwellError):
                await run_to_completion(
                    connection.call_coordinator(requests.DropTable(staging.name))
                )
        raise
    connection.open(table, await connection.describe_cluster())
    if not rows and spec.kind != "dense":
        notes.append("it holds no rows")
    if request.skipped:
        notes.append(f"left out {request.skipped:,} rows that hold NaN or infinity")
    size = source.spec.size if isinstance(source.spec, DenseSpec) else rows
    return Transfer(connection.opened_table(table).spec, size, notes)


def _open(request: ImportJob) -> ImportSource:
    path, config = request.path, request.options.get("config")
    settings = None if config is None else read_settings(config)
    with file_errors(path, *_FAULTS):
        if settings is not None and path.is_dir():
            return paddle_sources.from_parts(request, settings)
        if path.is_dir() and paddle_sources.holds_parameters(path):
            return paddle_sources.from_parameters(request)
        first, *others = files = find_files(path)
        if any(file.suffix.lower() == ".parquet" for file in files) or is_parquet(first):
            return array_files.from_parquet(request, files)
        if not others:
            request.path, start = first, _start_of(first)
            if start[5:] == b"\0\0\0{" or first.suffix.lower() == ".safetensors":
                return array_files.from_safetensors(request)
            if numpy_files.is_numpy(first, start):
                return numpy_files.from_numpy(request, start)
            if settings is not None:
                return paddle_sources.from_parts(request, settings)
            if paddle_sources.holds_parameters(first):
                return paddle_sources.from_parameters(request)
        if arrays := [file for file in files if file.suffix in (".npy", ".npz", ".safetensors")]:
            cause = f"only Parquet and text may have parts: give one file, such as {arrays[0]}"
            raise bad_data(path, None, cause)
        if settings is not None or (any(map(is_part, files)) and not foreign_format(first)):
            cause = (
                "Paddle's parts do not describe themselves: give one table's folder, and --config"
            )
            raise bad_data(path, None, cause)
        return _from_text(request, list(files))


def _from_text(request: ImportJob, files: list[Path]) -> ImportSource:
    layouts = {}
    for path in files:
        if kind := foreign_format(path):
            raise bad_data(path, None, f"it is {kind}, and in {_UNKNOWN_FORMAT}")
        if layout := text_layout.find_layout(path):
            layouts[path] = layout
        elif line := next(filter(str.strip, first_lines(path, 20)), None):  # a part may be empty
            cause = (
                f"it starts {line[:40]!r}, and no line has an id and then numbers between spaces "
                "or tabs, without quotes, commas or semicolons"
            )
            raise bad_data(path, None, f"{cause}. It is in {_UNKNOWN_FORMAT}")
    if not layouts:
        raise bad_data(request.path, None, f"it is empty, and in {_UNKNOWN_FORMAT}")
    return text_vectors.from_text(request, layouts)


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(9)


def _final_spec(request: ImportJob, source: ImportSource) -> Spec:
    """Decide which spec the table will have after the import, and note what changes."""
    live, spec, merge = request.live, source.spec, request.options.get("merge", False)
    if live is None:
        return spec
    if is_resized := live.layout != spec.layout:
        if not request.options.get("resize"):
            raise layout_mismatch(live, spec, str(request.path))
        request.notes.append(describe_dense_resize(spec, live, merge=merge))
        spec = spec.with_changes({"shape": getattr(live, "shape", None)})
    if not source.has_state:
        return live
    if changes := "; ".join(differences(live, spec)):
        outcome = "kept its own spec" if merge or is_resized else "now has the file's spec"
        request.notes.append(f"the table {outcome}. They differ: its {changes}")
    if merge or is_resized:
        require_same_rows(live, spec)
        return live
    return spec


async def _copy_optimizer_settings(
    connection: ClusterConnection, name: str, live: TableStats
) -> None:
    created = live.spec.optimizer
    if changes := {key: value for key, value in live.optimizer if value != getattr(created, key)}:
        await connection.call_coordinator(requests.Configure(name, **changes))


async def _send(
    connection: ClusterConnection,
    request: ImportJob,
    source: ImportSource,
    spec: Spec,
    generation: str,
) -> int:
    cluster, rows = connection.cluster, 0
    is_resized = spec.layout != source.spec.layout
    shape = getattr(source.spec, "shape", None) if is_resized else None

    def chunks() -> Iterator[Chunk]:
        with file_errors(request.path, *_FAULTS):
            for chunk in source.chunks:
                if not source.has_state:
                    weights = (
                        chunk.weights
                        if spec.kind in ("paddle", "dense")
                        else chunk.widened(spec.weight_groups[0].width)
                    )
                    chunk = Chunk.of(chunk.keys, weights, counts=chunk.counts)
                yield chunk.with_counts(spec.count_columns)

    read_chunk = partial(next, chunks(), None)
    parsing = asyncio.ensure_future(in_thread(read_chunk))
    try:
        while (chunk := await parsing) is not None:
            share_read = request.share_read
            parsing = asyncio.ensure_future(in_thread(read_chunk))
            await restore_chunk(cluster, spec, generation, chunk, shape)
            rows += chunk.keys.size
            if progress := request.options.get("progress"):
                progress(rows, share_read)
    finally:
        await asyncio.gather(parsing, return_exceptions=True)
    return rows
