"""Options, input checks and output helpers that the subcommands share.

Those that the jobs use too are defined in `shardwell_jobs`, and re-exported here.
"""

import sys
from collections import Counter
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Annotated

import typer

from shardwell_jobs.cli.options import (
    DEFAULT_URL,
    Json,
    Namespace,
    Store,
    Url,
    parse_target,
    print_json,
    split_urls,
    stderr_console,
    stdout_console,
)
from shardwell_server.monitoring.wording import format_size

if TYPE_CHECKING:
    import shardwell as sw

__all__ = [
    "DEFAULT_URL",
    "Json",
    "Namespace",
    "Store",
    "Url",
    "format_size",
    "parse_target",
    "print_json",
    "split_urls",
    "stderr_console",
    "stdout_console",
]

Yes = Annotated[
    bool, typer.Option("--yes", "-y", help="Do not ask for confirmation before discarding data.")
]
OnlyNamespace = Annotated[
    str,
    typer.Option(
        envvar="SHARDWELL_NAMESPACE",
        help="Include only this namespace; '' is the default one.",
        show_default="all",
    ),
]


def is_namespace_chosen(context: typer.Context) -> bool:
    """Tell `--namespace ''`, which chooses the default namespace, from no flag at all."""
    source = context.get_parameter_source("namespace")
    return source is not None and source.name != "DEFAULT"


def can_ask(*, yes: bool) -> bool:
    """Return whether `confirm_loss` would prompt, so that scripts can skip looking for losses."""
    return not yes and all(stream and stream.isatty() for stream in (sys.stdin, sys.stderr))


def confirm_loss(question: str, *, yes: bool) -> None:
    """Ask before discarding data, and exit with status 1 unless the answer is yes.

    Call this before changing anything. It asks only when stdin and stderr are terminals and
    `--yes` was not given, so a script never blocks on it.
    """
    if not can_ask(yes=yes):
        return
    stderr_console.print(f"{question} [y/N] ", end="")
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        stderr_console.print("cancelled: nothing was changed")
        raise typer.Exit(1)


def connect(url: str, store: str | None = None, *, namespace: str | None = None) -> "sw.SyncClient":
    """Connect to the cluster at `url`, or open `store` directly if one is given."""
    import shardwell as sw

    if store:
        return sw.connect_sync("local", checkpoints=store, namespace=namespace)
    return sw.connect_sync(parse_target(url), namespace=namespace)


def require_distinct(names: Iterable[str] | None, kind: str) -> None:
    """Raise if a name is given twice, which usually means that another one is missing."""
    import shardwell as sw

    for name, count in Counter(names or ()).items():
        if count > 1:
            raise sw.InvalidInputError(f"{kind} {name!r} is named more than once")


def require_tables(names: Iterable[str], existing: Collection[str]) -> None:
    """Raise unless every name is among the `existing` tables."""
    import shardwell as sw
    from shardwell.protocol.suggestions import did_you_mean, similar_names

    if missing := [name for name in names if name not in existing]:
        known = ", ".join(sorted(existing)[:20]) or "none"
        detail = f"there is no table {' or '.join(map(repr, missing))} (tables: {known})"
        hint = did_you_mean(similar_names(missing[0], existing))
        raise sw.NotFoundError(detail + hint, "table_not_found")
