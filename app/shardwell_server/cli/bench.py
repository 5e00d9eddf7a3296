"""`bench`: how fast a cluster is, and how much memory a row takes."""

import itertools
from contextlib import ExitStack
from enum import StrEnum
from typing import Annotated, Any

import typer
from rich import box
from rich.table import Table

from shardwell_server.cli.common import Json, Namespace, notes, print_json, results, target


class Distribution(StrEnum):
    uniform = "uniform"
    zipf = "zipf"


def bench(
    url: Annotated[str | None, typer.Option(help="A cluster to use in place of a new one.")] = None,
    shards: Annotated[int, typer.Option(min=1, max=256, help="Shards to start.")] = 2,
    batch: Annotated[
        list[int] | None,
        typer.Option(min=1, max=65_536, help="Examples of 26 ids.", show_default="4096, 512"),
    ] = None,
    dim: Annotated[
        list[int] | None, typer.Option(min=1, max=1024, help="Row width.", show_default="16, 64")
    ] = None,
    distribution: Annotated[
        list[Distribution] | None, typer.Option(help="Of the ids.", show_default="both")
    ] = None,
    keys: Annotated[int, typer.Option(min=1, help="Rows in the table.")] = 2_000_000,
    seconds: Annotated[float, typer.Option(min=0.01, help="Length of each timing.")] = 3.0,
    namespace: Namespace = "",
    as_json: Json = False,
) -> None:
    """Time pull plus push, beside a raw-socket exchange of the same bytes."""
    import uvloop

    from shardwell_server.benchmark.measure import measure
    from shardwell_server.benchmark.workload import Workload
    from shardwell_server.launcher import local_cluster

    choices = itertools.product(dim or (16, 64), batch or (4096, 512), distribution or Distribution)
    workloads = [Workload(size, width, ids.value) for width, size, ids in choices]
    with ExitStack() as stack, notes.status(f"timing {len(workloads)} workloads"):
        cluster = target(url) if url else stack.enter_context(local_cluster(shards)).urls
        measured = uvloop.run(measure(cluster, workloads, keys, seconds))
    if as_json:
        print_json({"keys": keys, "results": measured})
    else:
        results.print(_view(measured))


def _view(measured: list[dict[str, Any]]) -> Table:
    view = Table(
        *("ids", "dim", "draw", "M ids/s", "overlapped", "raw socket", "step ms p50/p99", "B/row"),
        box=box.SIMPLE,
        padding=(0, 0),
    )
    for each in measured:
        view.add_row(
            f"{each['batch']}x26",
            str(each["dim"]),
            each["distribution"],
            f"{each['ids_per_second'] / 1e6:.2f}",
            f"{each['overlapped_ids_per_second'] / 1e6:.2f}",
            f"{each['raw_socket_ids_per_second'] / 1e6:.1f}",
            f"{each['step_p50_ms']:.1f} / {each['step_p99_ms']:.1f}",
            f"{each['resident_bytes_per_row']:.0f}",
        )
    return view
