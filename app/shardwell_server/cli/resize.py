"""`resize`: change the number of shards while training goes on."""

import time
from typing import Annotated

import typer

from shardwell_server.cli.common import DEFAULT_URL, Url, connect, notes, results, split_urls

_SAY_EVERY_S = 2


def resize(
    shards: Annotated[int | None, typer.Argument(min=1, help="How many there are to be.")] = None,
    peers: Annotated[str, typer.Option(help="Or every shard's URL, with commas.")] = "",
    rows_per_second: Annotated[
        float | None, typer.Option(min=1, help="A fixed limit on the copy.")
    ] = None,
    cancel: Annotated[bool, typer.Option("--cancel", help="End the one under way.")] = False,
    url: Url = DEFAULT_URL,
) -> None:
    """Move the rows to more shards or fewer. It goes on if this command is stopped."""
    if bool(shards) + bool(peers) + cancel != 1:
        raise typer.BadParameter("give a number of shards, or --peers, or --cancel")
    said_at = began = time.monotonic()

    def say(share: float, seconds_left: float | None) -> None:
        nonlocal said_at
        if time.monotonic() > said_at + _SAY_EVERY_S:
            said_at, left = (
                time.monotonic(),
                f", about {seconds_left:.0f} s left" if seconds_left else "",
            )
            notes.print(f"{share:.0%} copied{left}")

    with connect(url) as ps:
        if cancel:
            ps.cancel_resize()
            results.print("the resize is cancelled")
            return
        before = ps.num_shards
        ps.resize(shards or split_urls(peers), rows_per_second=rows_per_second, progress=say)
        results.print(
            f"resized from {before} to {ps.num_shards} shards in {time.monotonic() - began:.1f} s"
        )
