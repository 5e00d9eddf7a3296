"""`bench`: measure the throughput of a cluster, and its memory per row."""

import itertools
from contextlib import ExitStack
from enum import StrEnum
from typing import Annotated, Any

import typer
from rich import box
from rich.table import Table

from shardwell_jobs.cli.options import (
    Json,
    Namespace,
    OptionalUrl,
    parse_target,
    print_json,
    process_launcher,
    stderr_console,
    stdout_console,
)


class Distribution(StrEnum):
    uniform = "uniform"
    zipf = "zipf"


def bench(
    context: typer.Context,
    url: OptionalUrl = None,
    shards: Annotated[int, typer.Option(min=1, max=256, help="Shards to start.")] = 2,
    batch: Annotated[
        list[int] | None,
        typer.Option(
            min=1, max=65_536, help="Examples per step, each with 26 ids.", show_default="4096, 512"
        ),
    ] = None,
    dim: Annotated[
        list[int] | None, typer.Option(min=1, max=1024, help="Row width.", show_default="16, 64")
    ] = None,
    distribution: Annotated[
        list[Distribution] | None,
        typer.Option(help="The distribution of the ids.", show_default="both"),
    ] = None,
    keys: Annotated[int, typer.Option(min=1, help="Rows in the table.")] = 2_000_000,
    seconds: Annotated[float, typer.Option(min=0.01, help="Duration of each measurement.")] = 3.0,
    namespace: Namespace = "",
    as_json: Json = False,
) -> None:
    """Time pull plus push, and compare that with sending the same bytes over raw sockets."""
    import uvloop

    from shardwell_jobs.benchmark.measure import measure
    from shardwell_jobs.benchmark.workload import Workload

    choices = itertools.product(dim or (16, 64), batch or (4096, 512), distribution or Distribution)
    workloads = [Workload(size, width, ids.value) for width, size, ids in choices]
    with ExitStack() as stack, stderr_console.status(f"timing {len(workloads)} workloads"):
        if url:
            cluster = parse_target(url)
        else:
            cluster = stack.enter_context(
                process_launcher(context).local_cluster(shards, None)
            ).urls
        measured = uvloop.run(measure(cluster, workloads, keys, seconds))
    if as_json:
        print_json({"keys": keys, "results": measured})
    else:
        stdout_console.print(_as_table(measured))


def _as_table(measured: list[dict[str, Any]]) -> Table:
    table = Table(
        *("ids", "dim", "draw", "M ids/s", "overlapped", "raw socket", "step ms p50/p99", "B/row"),
        box=box.SIMPLE,
        padding=(0, 0),
    )
    for result in measured:
        table.add_row(
            f"{result['batch']}x26",
            str(result["dim"]),
            result["distribution"],
            f"{result['ids_per_second'] / 1e6:.2f}",
            f"{result['overlapped_ids_per_second'] / 1e6:.2f}",
            f"{result['raw_socket_ids_per_second'] / 1e6:.1f}",
            f"{result['step_p50_ms']:.1f} / {result['step_p99_ms']:.1f}",
            f"{result['resident_bytes_per_row']:.0f}",
        )
    return table
