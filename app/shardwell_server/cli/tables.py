"""`save`, `load`, `drop` and `accept-loss`, which act on the tables of a running cluster."""

from typing import Annotated, Any

import typer

from shardwell_server.cli.common import (
    DEFAULT_URL,
    Json,
    Namespace,
    OnlyNamespace,
    Url,
    Yes,
    can_ask,
    connect,
    format_size,
    is_namespace_chosen,
    print_json,
    require_distinct,
    require_tables,
    stderr_console,
    stdout_console,
)

CheckpointName = Annotated[str, typer.Argument(help="Name of the checkpoint.")]
Tables = Annotated[
    list[str] | None, typer.Option("--table", help="Include only this table. May be repeated.")
]


def save(
    context: typer.Context,
    name: CheckpointName,
    url: Url = DEFAULT_URL,
    tables: Tables = None,
    base: Annotated[
        str | None, typer.Option(help="Write only the changes since this checkpoint.")
    ] = None,
    namespace: OnlyNamespace = "",
    as_json: Json = False,
) -> None:
    """Save the cluster's tables, as one checkpoint in each namespace.

    --table selects that table in every namespace that has it, and a namespace
    that lacks the --base is saved in full. If other namespaces are involved,
    their checkpoints have `cluster_save` in their metadata, and --json adds
    `namespaces` and `errors`.
    """
    import shardwell as sw
    from shardwell_server.cli.cluster_saves import NamespaceSave, plan_save, run_save

    require_distinct(tables, "table")
    is_chosen = is_namespace_chosen(context)
    plan = [NamespaceSave(namespace, tables, base)] if is_chosen else plan_save(url, tables, base)
    reaches_others = any(step.namespace != namespace for step in plan)
    saved: dict[str, dict[str, Any]] = {}
    errors: dict[str, str] = {}
    for step in plan:
        try:
            checkpoint = run_save(url, name, step)
        except sw.ShardwellError as error:
            if not reaches_others:
                raise
            errors[step.namespace] = str(error)
            stderr_console.print(f"error: {_describe(step.namespace)} was not saved: {error}")
            continue
        saved[step.namespace] = checkpoint.model_dump(mode="json")
        if base and not step.base:
            stderr_console.print(
                f"{_describe(step.namespace)} has no {base!r}, so it was saved in full"
            )
        if not as_json:
            where = f" in {_describe(step.namespace)}" if step.namespace or reaches_others else ""
            contents = ", ".join(checkpoint.tables)
            stdout_console.print(
                f"saved {contents} as {name}{where} ({format_size(checkpoint.bytes)})"
            )
    if as_json:
        details = {"namespaces": saved, "errors": errors} if reaches_others else {}
        print_json(saved.get(namespace, {"name": name}) | details)
    if errors:
        raise typer.Exit(1)


def load(
    context: typer.Context,
    name: CheckpointName,
    url: Url = DEFAULT_URL,
    tables: Tables = None,
    merge: Annotated[
        bool, typer.Option("--merge", help="Keep live rows that are not in the checkpoint.")
    ] = False,
    resize: Annotated[
        bool, typer.Option("--resize", help="Fit saved weights to the live dense tables' shapes.")
    ] = False,
    namespace: OnlyNamespace = "",
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Replace live tables with a checkpoint's. It may come from any number of shards.

    Other namespaces that the same `save` covered are restored too, unless their
    tables are live. --json then adds `namespaces`, `skipped` and `errors`.
    """
    import shardwell as sw
    from shardwell.protocol.model import TORCH_ATTACHMENT
    from shardwell_server.cli.cluster_saves import ClusterLoad, plan_load

    require_distinct(tables, "table")
    is_chosen = is_namespace_chosen(context) or "@" in name
    plan = ClusterLoad({namespace: tables}) if is_chosen else plan_load(url, name, tables)
    for skipped, cause in plan.skipped.items():
        stderr_console.print(
            f"{_describe(skipped)} is not loaded: {cause}. To load it, use --namespace {skipped}"
        )
    if not plan.tables:
        raise sw.NotFoundError(
            f"the default namespace has nothing to load from {name!r}", "checkpoint_not_found"
        )
    if namespace in plan.tables and can_ask(yes=yes):
        _confirm_load(url, namespace, name, plan.tables[namespace], merge=merge)
    reaches_others = bool(plan.skipped) or set(plan.tables) != {namespace}
    loaded: dict[str, dict[str, Any]] = {}
    errors: dict[str, str] = {}
    shards = None
    for destination, selected in plan.tables.items():
        try:
            with connect(url, namespace=destination) as ps:
                # Read first, so that a failure here is not reported for a load that has happened.
                attachments = ps.checkpoint(name).attachments
                loaded[destination] = ps.load(name, tables=selected, merge=merge, resize=resize)
                shards = ps.num_shards
                if TORCH_ATTACHMENT in attachments:
                    stderr_console.print(
                        f"{name} also has dense weights, which only shardwell.torch.load restores"
                    )
        except sw.ShardwellError as error:
            if destination == namespace:  # it is loaded first, so no other has changed
                raise
            errors[destination] = str(error)
            stderr_console.print(f"error: {_describe(destination)} was not loaded: {error}")
            continue
        if not as_json:
            where = f" in {_describe(destination)}" if destination or reaches_others else ""
            stdout_console.print(f"loaded {name} into {shards} shards{where}")
    if as_json:
        summary = {"name": name, "shards": shards, "metadata": loaded.get(namespace, {})}
        details = {"namespaces": list(loaded), "skipped": plan.skipped, "errors": errors}
        print_json(summary | details if reaches_others else summary)
    if errors:
        raise typer.Exit(1)


def drop(
    tables: Annotated[list[str], typer.Argument(help="Names of the tables.")],
    url: Url = DEFAULT_URL,
    namespace: Namespace = "",
    yes: Yes = False,
) -> None:
    """Remove tables from every shard. Checkpoints are not affected."""
    from shardwell_server.cli.data_loss import confirm_unsaved

    require_distinct(tables, "table")
    with connect(url) as ps:
        require_tables(tables, ps.tables())
        confirm_unsaved(url, namespace, tables, "Drop anyway?", yes=yes)
        for table in tables:
            ps.drop_table(table)
            stdout_console.print(f"dropped {table}")


def accept_loss(
    tables: Annotated[list[str], typer.Argument(help="Names of the tables.")],
    url: Url = DEFAULT_URL,
    namespace: Namespace = "",
) -> None:
    """Serve tables that have lost writes, with the rows that are left, instead of loading them."""
    require_distinct(tables, "table")
    with connect(url) as ps:
        require_tables(tables, ps.tables())
        for table in tables:
            ps.accept_loss(table)
            stdout_console.print(f"{table} is in service")


def _confirm_load(
    url: str, namespace: str, name: str, tables: list[str] | None, *, merge: bool
) -> None:
    """Ask before the load overwrites unsaved changes, unless it will fail on a wrong name."""
    from shardwell_server.cli.data_loss import confirm_unsaved

    with connect(url, namespace=namespace) as ps:
        saved_tables = ps.checkpoint(name).tables
    if set(tables or ()) <= saved_tables.keys():
        question = f"Merge {name!r} over them?" if merge else f"Discard them and load {name!r}?"
        confirm_unsaved(url, namespace, tables or saved_tables, question, yes=False)


def _describe(namespace: str) -> str:
    return f"namespace {namespace!r}" if namespace else "the default namespace"
