"""`resize`: change the number of shards while training continues."""

import time
from typing import Annotated

import typer

from shardwell_server.cli.common import (
    DEFAULT_URL,
    Url,
    connect,
    split_urls,
    stderr_console,
    stdout_console,
)

_REPORT_EVERY_S = 2


def resize(
    shards: Annotated[int | None, typer.Argument(min=1, help="New number of shards.")] = None,
    peers: Annotated[
        str,
        typer.Option(
            help="URLs of all shards after the resize, separated by commas, instead of a number."
        ),
    ] = "",
    rows_per_second: Annotated[
        float | None,
        typer.Option(min=1, help="Copy at most this many rows per second, over all shards."),
    ] = None,
    cancel: Annotated[
        bool, typer.Option("--cancel", help="Cancel the resize in progress.")
    ] = False,
    url: Url = DEFAULT_URL,
) -> None:
    """Change the number of shards. The resize continues if this command is interrupted.

    To grow, give --peers, unless `up` runs the shards or their --peers is a
    template with {shard}. `up` starts new shards on the ports after its first,
    and divides the machine between all anew.
    """
    if [bool(shards), bool(peers), cancel].count(True) != 1:
        raise typer.BadParameter("give exactly one of a number of shards, --peers and --cancel")
    reported_at = started_at = time.monotonic()

    def report_progress(fraction: float, seconds_left: float | None) -> None:
        nonlocal reported_at
        if time.monotonic() > reported_at + _REPORT_EVERY_S:
            reported_at = time.monotonic()
            estimate = f", about {seconds_left:.0f} s left" if seconds_left else ""
            stderr_console.print(f"{fraction:.0%} copied{estimate}")

    with connect(url) as ps:
        if cancel:
            ps.cancel_resize()
            stdout_console.print("the resize is cancelled")
            return
        old_count = ps.num_shards
        ps.resize(
            shards or split_urls(peers), rows_per_second=rows_per_second, progress=report_progress
        )
        elapsed_s = time.monotonic() - started_at
        stdout_console.print(
            f"resized from {old_count} to {ps.num_shards} shards in {elapsed_s:.1f} s"
        )
