"""Streams a file's rows into a table of their own, which then takes the live one's place."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from shardwell.cluster.connection import Connection
from shardwell.data.files import bad_data, reading
from shardwell.exchange import array_files, numpy_files, paddle_sources, text_vectors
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

_FAULTS = (*array_files.FAULTS, *numpy_files.FAULTS)
_PADDLE_STARTS = (b"\0\0\0\0", b"\x80")  # of a tensor, and of a .pdparams
_UNKNOWN = (
    "it is in none of the formats that can be imported: one file of safetensors, Parquet, NumPy "
    "(.npy or .npz), word2vec or GloVe text in UTF-8, Paddle's parameters, or with --config a "
    "table that Paddle saved"
)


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
        staged = (await connection.survey()).healthy(staging.name)
        if spec.kind != "dense" and (repeats := rows - staged.rows - staged.waiting) > 0:
            notes.append(f"{repeats:,} rows have the key of an earlier one, which they replaced")
        generation = connection.cluster.layout.stamped(generation)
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
    with reading(path, *_FAULTS):
        entries = list(path.iterdir()) if path.is_dir() else [path]
        start = b"" if path.is_dir() else _start_of(path)
        is_parquet = start.startswith(b"PAR1") or path.suffix.lower() == ".parquet"
        is_safetensors = start[5:] == b"\0\0\0{" or path.suffix.lower() == ".safetensors"
        if is_parquet or is_safetensors:
            return (array_files.from_parquet if is_parquet else array_files.from_safetensors)(
                request
            )
        if numpy_files.is_numpy(path, start):
            return numpy_files.from_numpy(request, start)
        if isinstance(settings, DenseSettings):
            return paddle_sources.from_dense_parts(request, settings)
        if settings is not None:
            return paddle_sources.from_sparse_parts(request, settings)
        if any(is_part(each) or (each.is_dir() and each.name.isdecimal()) for each in entries):
            cause = (
                "Paddle's parts do not describe themselves: give one table's folder, and --config"
            )
            raise bad_data(path, None, cause)
        starts = (_start_of(each) for each in entries if each.is_file())
        if any(each.startswith(_PADDLE_STARTS) for each in starts):
            return paddle_sources.from_parameters(request)
        if not path.is_dir() and (shape := text_vectors.shape_of(path)):
            return text_vectors.from_text(request, *shape)
        raise bad_data(path, None, _UNKNOWN)


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(9)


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
    cluster, rows = connection.cluster, 0
    is_resized = spec.layout != source.spec.layout
    shape = getattr(source.spec, "shape", None) if is_resized else None

    def chunks() -> Iterator[Chunk]:
        with reading(request.path, *_FAULTS):
            for chunk in source.chunks:
                if not source.has_state:
                    weights = (
                        chunk.weights
                        if spec.kind in ("paddle", "dense")
                        else chunk.widened(spec.segments[0].width)
                    )
                    chunk = Chunk.of(chunk.keys, weights, counts=chunk.counts)
                yield chunk.with_counts(spec.count_columns)

    async def restore(chunk: Chunk) -> None:
        """It is safe to repeat, so a resize does not end an import."""
        layout, peers = cluster.layout, cluster.peers
        shares = (
            dict.fromkeys(layout.shards, chunk)
            if shape
            else await in_thread(_split, chunk, spec, layout)
        )
        part = partial(
            requests.Restore, spec.name, generation=layout.stamped(generation), shape=shape
        )
        await read_all({n: peers[n].call(part(*share)) for n, share in shares.items()})

    following = partial(next, chunks(), None)
    parsing = asyncio.ensure_future(in_thread(following))
    try:
        while (chunk := await parsing) is not None:
            share_read = request.share_read
            parsing = asyncio.ensure_future(in_thread(following))
            await cluster.across_resizes(partial(restore, chunk))
            rows += chunk.keys.size
            if progress := request.options.get("progress"):
                progress(rows, share_read)
    finally:
        await asyncio.gather(parsing, return_exceptions=True)
    return rows


def _split(chunk: Chunk, spec: Spec, layout: Layout) -> dict[int, Chunk]:
    blocks = spec.blocks if isinstance(spec, DenseSpec) else 0
    return chunk.split(layout.owners(chunk.keys, blocks))
