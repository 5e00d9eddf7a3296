"""Streams a file's rows into a table of their own, which then takes the live one's place."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from shardwell.cluster.connection import Connection
from shardwell.data.files import bad_data, reading
from shardwell.exchange import array_files, paddle_sources
from shardwell.exchange.options import ImportOptions, Transfer
from shardwell.exchange.source import Request, Source
from shardwell.network.fan_out import read_all
from shardwell.paddle.parts import is_part
from shardwell.paddle.settings import DenseSettings, read_settings
from shardwell.protocol import requests
from shardwell.protocol.chunks import Chunk
from shardwell.protocol.errors import NotFoundError, ShardwellError
from shardwell.protocol.layout import Layout
from shardwell.protocol.model import IMPORT_PREFIX
from shardwell.protocol.replies import TableStats
from shardwell.protocol.spec_changes import differences, other_layout, require_same_rows, resizing
from shardwell.protocol.specs import DenseSpec, Spec
from shardwell.runtime.threads import in_thread, uninterrupted


async def import_table(
    connection: Connection, table: str, path: Path, options: ImportOptions
) -> Transfer:
    live = (await connection.survey()).tables.get(requests.GetTable(table).table)
    request = Request(table, path, options, live.spec if live else None)
    source = await in_thread(_open, request)
    if options.get("weights_only"):
        source.has_state = False
    spec, notes = _plan(request, source), request.notes
    if (counts := getattr(spec, "counts", None)) and counts.min_score and not source.has_counts:
        notes.append(
            "its new rows have no shows, so a shrink by score evicts those not yet trained"
        )
    staging = spec.changed({"name": (IMPORT_PREFIX + table)[:128]})
    with suppress(NotFoundError):  # left by an import that was killed
        await connection.coordinate(requests.DropTable(staging.name))
    await connection.coordinate(requests.CreateTable(staging))
    generation = (await connection.survey()).healthy(staging.name).generation
    try:
        if live is not None and live.spec is spec:
            await _keep_settings(connection, staging.name, live)
        rows = await _send(connection, request, source, staging, generation)
        merge, weights_only = options.get("merge", False), not source.has_state
        await connection.coordinate(
            requests.Adopt(staging.name, generation, table, merge, weights_only)
        )
    except BaseException as error:
        if getattr(error, "code", None) != "table_replaced":  # else it is another import's
            with suppress(ShardwellError):
                await uninterrupted(connection.coordinate(requests.DropTable(staging.name)))
        raise
    connection.open(table, await connection.survey())
    if not rows and spec.kind != "dense":
        notes.append("it holds no rows")
    if request.skipped:
        notes.append(f"left out {request.skipped:,} rows that hold NaN or infinity")
    size = source.spec.size if isinstance(source.spec, DenseSpec) else rows
    return Transfer(connection.opened(table).spec, size, notes)


def _open(request: Request) -> Source:
    path, config = request.path, request.options.get("config")
    settings = None if config is None else read_settings(config)
    with reading(path, *array_files.FAULTS):
        start, entries = b"", list(path.iterdir()) if path.is_dir() else [path]
        if not path.is_dir():
            with path.open("rb") as file:
                start = file.read(9)
        is_parquet = start.startswith(b"PAR1") or path.suffix.lower() == ".parquet"
        is_safetensors = start[5:] == b"\0\0\0{" or path.suffix.lower() == ".safetensors"
        if is_parquet or is_safetensors:
            return (array_files.from_parquet if is_parquet else array_files.from_safetensors)(
                request
            )
        if isinstance(settings, DenseSettings):
            return paddle_sources.from_dense_parts(request, settings)
        if settings is not None:
            return paddle_sources.from_sparse_parts(request, settings)
        if any(is_part(each) or (each.is_dir() and each.name.isdecimal()) for each in entries):
            cause = (
                "Paddle's parts do not describe themselves: give one table's folder, and --config"
            )
            raise bad_data(path, None, cause)
        return paddle_sources.from_parameters(request)


def _plan(request: Request, source: Source) -> Spec:
    """The spec that the table will have."""
    live, spec, merge = request.live, source.spec, request.options.get("merge", False)
    if live is None:
        return spec
    if is_resized := live.layout != spec.layout:
        if not request.options.get("resize"):
            raise other_layout(live, spec, str(request.path))
        request.notes.append(resizing(spec, live, merge=merge))
        spec = spec.changed({"shape": getattr(live, "shape", None)})
    if not source.has_state:
        return live
    if found := "; ".join(differences(live, spec)):
        kept = "kept its own spec" if merge or is_resized else "now has the file's spec"
        request.notes.append(f"the table {kept}. They differ: its {found}")
    if merge or is_resized:
        require_same_rows(live, spec)
        return live
    return spec


async def _keep_settings(connection: Connection, name: str, live: TableStats) -> None:
    created = live.spec.optimizer
    if changes := {key: value for key, value in live.optimizer if value != getattr(created, key)}:
        await connection.coordinate(requests.Configure(name, **changes))


async def _send(
    connection: Connection, request: Request, source: Source, spec: Spec, generation: str
) -> int:
    peers, layout, rows = connection.cluster.peers, connection.cluster.layout, 0
    is_resized = spec.layout != source.spec.layout
    shape = getattr(source.spec, "shape", None) if is_resized else None

    def shares() -> Iterator[dict[int, Chunk]]:
        with reading(request.path, *array_files.FAULTS):
            for chunk in source.chunks:
                if not source.has_state:
                    weights = (
                        chunk.weights
                        if spec.kind in ("paddle", "dense")
                        else chunk.widened(spec.segments[0].width)
                    )
                    chunk = Chunk.of(chunk.keys, weights, counts=chunk.counts)
                chunk = chunk.with_counts(spec.count_columns)
                yield dict.fromkeys(layout.shards, chunk) if shape else _split(chunk, spec, layout)

    restore = partial(requests.Restore, spec.name, generation=generation, shape=shape)
    following = partial(next, shares(), None)
    parsing = asyncio.ensure_future(in_thread(following))
    try:
        while (by_shard := await parsing) is not None:
            share_read = request.share_read
            parsing = asyncio.ensure_future(in_thread(following))
            await read_all({n: peers[n].call(restore(*chunk)) for n, chunk in by_shard.items()})
            rows += sum(chunk.keys.size for chunk in by_shard.values())
            if progress := request.options.get("progress"):
                progress(rows, share_read)
    finally:
        await asyncio.gather(parsing, return_exceptions=True)
    return rows


def _split(chunk: Chunk, spec: Spec, layout: Layout) -> dict[int, Chunk]:
    blocks = spec.blocks if isinstance(spec, DenseSpec) else 0
    return chunk.split(layout.owners(chunk.keys, blocks))
