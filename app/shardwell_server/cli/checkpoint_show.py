"""`checkpoints show`: describe one checkpoint, without reading its rows."""

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shardwell_server.cli.common import (
    DEFAULT_URL,
    Json,
    Namespace,
    Store,
    Url,
    connect,
    format_size,
    print_json,
    stdout_console,
)

if TYPE_CHECKING:
    from shardwell_server.checkpoints.reader import CheckpointReader

_METADATA_CHARS_MAX = 400


def show(
    name: Annotated[str, typer.Argument(help="Name of the checkpoint.")],
    url: Url = DEFAULT_URL,
    store: Store = None,
    namespace: Namespace = "",
    as_json: Json = False,
) -> None:
    """Show a checkpoint's tables, size, attachments and metadata, and where it is published."""
    from shardwell.protocol.admin_requests import ListChannels
    from shardwell.protocol.model import EVERY_NAMESPACE
    from shardwell.protocol.requests import ListCheckpoints
    from shardwell_server.checkpoints.reader import CheckpointReader
    from shardwell_server.cli.cluster_store import ClusterStore
    from shardwell_server.cli.inventory import call, find_checkpoint, stored_name
    from shardwell_server.monitoring.views import channels_by_checkpoint

    with connect(url, store, namespace=EVERY_NAMESPACE) as ps:
        name = find_checkpoint(stored_name(name, namespace), call(ps, ListCheckpoints())).name
        details = _describe(CheckpointReader.of(ClusterStore(ps), name))
        details["published"] = channels_by_checkpoint(call(ps, ListChannels()))[name]
    print_json(details) if as_json else stdout_console.print(_render(details))


def _describe(reader: "CheckpointReader") -> dict[str, Any]:
    from shardwell_server.checkpoints.copying import stands_alone

    manifest = reader.manifest
    table_bytes = dict.fromkeys(manifest.tables, 0)
    for save in reader.saves(manifest.tables):
        for table, delta in save.deltas.items():
            table_bytes[table] += sum(piece.bytes for piece in delta.pieces)
    attachments = {
        key: sum(piece.bytes for piece in pieces) for key, pieces in manifest.attachments.items()
    }
    return {
        "name": reader.name,
        "created": manifest.created,
        "shards": manifest.shards,
        "base": manifest.base,
        "layers": len(manifest.layers),
        "stands_alone": stands_alone(reader.name, manifest),
        "bytes": manifest.summary(reader.name).bytes,
        "total_bytes": sum(table_bytes.values()) + sum(attachments.values()),
        "tables": {
            table: saved.model_dump(mode="json", include={"spec", "optimizer"})
            | {"rows": saved.rows, "bytes": table_bytes[table]}
            for table, saved in manifest.tables.items()
        },
        "attachments": attachments,
        "metadata": manifest.metadata,
    }


def _render(details: dict[str, Any]) -> str:
    from shardwell_server.cli.columns import format_facts, format_rows
    from shardwell_server.monitoring.views import TIME, describe_shape
    from shardwell_server.monitoring.wording import format_count

    kind, size = "full", format_size(details["total_bytes"])
    if details["layers"]:
        kind = f"incremental, on {format_count(details['layers'], 'earlier save')}"
        kind += f"; its base is {details['base']}" if details["base"] else ""
    if details["stands_alone"]:
        size += ", all in its own folder"
    else:
        size += f", of which this save added {format_size(details['bytes'])}"
    metadata = json.dumps(details["metadata"], ensure_ascii=False) if details["metadata"] else ""
    if len(metadata) > _METADATA_CHARS_MAX:
        metadata = f"{metadata[:_METADATA_CHARS_MAX]}... (--json has the rest)"
    shards = format_count(details["shards"], "shard")
    facts = {
        "name": details["name"],
        "created": f"{details['created']:{TIME}} UTC, by {shards}",
        "kind": kind,
        "size": size,
        "published": ", ".join(details["published"]),
        "attachments": ", ".join(
            f"{key} ({format_size(size_bytes)})"
            for key, size_bytes in details["attachments"].items()
        ),
        "metadata": metadata,
    }
    tables = [
        {
            "table": name,
            "shape": describe_shape(table["spec"]),
            "optimizer": table["optimizer"]["kind"],
            "rows": f"{table['rows']:,}",
            "size": format_size(table["bytes"]),
        }
        for name, table in details["tables"].items()
    ]
    return f"{format_facts(facts)}\n\n{format_rows(tables) or 'no tables'}"
