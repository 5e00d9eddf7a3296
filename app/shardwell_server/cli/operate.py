"""`status`, `save` and `load`: look at and act on a running cluster."""

from typing import Annotated

import typer
from rich.filesize import decimal
from rich.table import Table

from shardwell_server.cli.common import DEFAULT_URL, Json, Url, print_json, results, target

CheckpointName = Annotated[str, typer.Argument(help="The checkpoint's name in the store.")]
Tables = Annotated[
    list[str] | None, typer.Option("--table", help="Only this table; may be repeated.")
]


def status(url: Url = DEFAULT_URL, as_json: Json = False) -> None:
    """Show the cluster's tables."""
    import shardwell as sw

    with sw.connect_sync(target(url), deadline_s=5) as ps:
        shards, tables = ps.num_shards, ps.tables()
    if as_json:
        described = {name: table.model_dump(mode="json") for name, table in tables.items()}
        print_json({"shards": shards, "tables": described})
        return
    view = Table("table", "layout", "optimizer", "rows", "memory", title=f"{shards} shards")
    for name, table in tables.items():
        view.add_row(
            name, table.spec.layout, table.optimizer.kind, f"{table.rows:,}", decimal(table.bytes)
        )
    results.print(view)
    for table in tables.values():
        if table.problem:
            results.print(table.problem)


def save(
    name: CheckpointName, url: Url = DEFAULT_URL, tables: Tables = None, as_json: Json = False
) -> None:
    """Save the cluster's tables as a checkpoint."""
    import shardwell as sw

    with sw.connect_sync(target(url)) as ps:
        saved = ps.save(name, tables=tables)
    if as_json:
        print_json(saved.model_dump(mode="json"))
    else:
        results.print(f"saved {', '.join(saved.tables)} as {name} ({decimal(saved.bytes)})")


def load(
    name: CheckpointName,
    url: Url = DEFAULT_URL,
    tables: Tables = None,
    merge: Annotated[
        bool, typer.Option("--merge", help="Keep live rows that the checkpoint lacks.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Load a checkpoint, which may come from any number of shards."""
    import shardwell as sw

    with sw.connect_sync(target(url)) as ps:
        metadata = ps.load(name, tables=tables, merge=merge)
        shards = ps.num_shards
    if as_json:
        print_json({"name": name, "shards": shards, "metadata": metadata})
    else:
        results.print(f"loaded {name} into {shards} shards")
