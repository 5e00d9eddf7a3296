"""`save`, `load` and `drop`: change the model in a running cluster."""

from typing import Annotated

import typer

from shardwell_server.cli.common import (
    DEFAULT_URL,
    Json,
    Namespace,
    Url,
    connect,
    print_json,
    results,
    size,
)

CheckpointName = Annotated[str, typer.Argument(help="The checkpoint's name in the store.")]
Tables = Annotated[
    list[str] | None, typer.Option("--table", help="Only this table; may be repeated.")
]


def save(
    name: CheckpointName,
    url: Url = DEFAULT_URL,
    tables: Tables = None,
    base: Annotated[str | None, typer.Option(help="Write only the changes since this one.")] = None,
    namespace: Namespace = "",
    as_json: Json = False,
) -> None:
    """Save the cluster's tables as a checkpoint."""
    with connect(url) as ps:
        saved = ps.save(name, tables=tables, base=base)
    if as_json:
        print_json(saved.model_dump(mode="json"))
    else:
        results.print(f"saved {', '.join(saved.tables)} as {name} ({size(saved.bytes)})")


def load(
    name: CheckpointName,
    url: Url = DEFAULT_URL,
    tables: Tables = None,
    merge: Annotated[
        bool, typer.Option("--merge", help="Keep live rows that the checkpoint lacks.")
    ] = False,
    resize: Annotated[
        bool, typer.Option("--resize", help="Fit the weights to live dense tables' shapes.")
    ] = False,
    namespace: Namespace = "",
    as_json: Json = False,
) -> None:
    """Load a checkpoint, which may come from any number of shards."""
    with connect(url) as ps:
        metadata = ps.load(name, tables=tables, merge=merge, resize=resize)
        shards = ps.num_shards
    if as_json:
        print_json({"name": name, "shards": shards, "metadata": metadata})
    else:
        results.print(f"loaded {name} into {shards} shards")


def drop(
    tables: Annotated[list[str], typer.Argument(help="The tables' names.")],
    url: Url = DEFAULT_URL,
    namespace: Namespace = "",
) -> None:
    """Remove tables from every shard. Checkpoints keep theirs."""
    with connect(url) as ps:
        for table in tables:
            ps.drop_table(table)
            results.print(f"dropped {table}")
