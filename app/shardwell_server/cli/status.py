"""`status`: show how a cluster is protected, its shards and tables, and any problems."""

import asyncio
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.live import Live
from rich.text import Text

from shardwell_server.cli.common import (
    DEFAULT_URL,
    Json,
    Url,
    print_json,
    split_urls,
    stdout_console,
)

if TYPE_CHECKING:
    from shardwell.protocol.replies import ShardInfo
    from shardwell.transport.cluster import Cluster
    from shardwell_server.monitoring.report import Report
    from shardwell_server.monitoring.survey import Surveyor

_REFRESH_S = 1.0


def status(
    url: Url = DEFAULT_URL,
    watch: Annotated[bool, typer.Option("--watch", help="Show live rates until Ctrl-C.")] = False,
    digest: Annotated[
        bool, typer.Option("--digest", help="Read every row, and show each table's digest.")
    ] = False,
    namespace: Annotated[
        str,
        typer.Option(
            envvar="SHARDWELL_NAMESPACE",
            help="Show only this namespace's tables.",
            show_default="all",
        ),
    ] = "*",
    as_json: Json = False,
) -> None:
    """Show the shards, the tables and the last save.

    It exits with 1 if a shard is down or a table refuses service.
    """
    if watch and digest:
        raise typer.BadParameter("--digest reads every row, so it cannot be combined with --watch")
    if not asyncio.run(_print_status(url, namespace, watch, digest, as_json)):
        raise typer.Exit(1)


async def _print_status(url: str, namespace: str, watch: bool, digest: bool, as_json: bool) -> bool:
    """Print the status, once or until interrupted. Return whether the cluster has no problems."""
    from shardwell_server.cli.examining import reach_cluster
    from shardwell_server.monitoring.report import with_rates
    from shardwell_server.monitoring.survey import Surveyor

    async with reach_cluster(url, namespace) as cluster:
        surveyor = Surveyor(cluster)
        report = await _collect_report(cluster, surveyor, url)
        if digest:
            await _add_digests(cluster, report)
        if not watch:
            print_json(report) if as_json else stdout_console.print(_render(report, namespace))
            return not report["problems"]
        # Live would cut the long lines that `stdout_console` leaves to the terminal to wrap.
        with Live(console=Console(), auto_refresh=False, redirect_stdout=False) as live:
            while True:
                await asyncio.sleep(_REFRESH_S)
                report = with_rates(await _collect_report(cluster, surveyor, url), report)
                if as_json:
                    print_json(report)
                elif stdout_console.is_terminal:
                    live.update(_render(report, namespace), refresh=True)
                else:
                    stdout_console.print(_render(report, namespace), end="\n\n")


async def _collect_report(cluster: "Cluster", surveyor: "Surveyor", url: str) -> "Report":
    from shardwell_server.cli.examining import current_survey
    from shardwell_server.monitoring.report import build_report

    survey = await current_survey(cluster, surveyor)
    non_members = await _find_non_members(cluster, survey.shards.get(0), split_urls(url))
    return build_report(survey, non_members)


async def _add_digests(cluster: "Cluster", report: "Report") -> None:
    from shardwell.cluster.state import table_digest

    for name, table in {} if report["down"] else report["tables"].items():
        if not table["problem"]:
            table["digest"] = await table_digest(cluster, name, table["generation"])


async def _find_non_members(
    cluster: "Cluster", coordinator: "ShardInfo | None", given_urls: list[str]
) -> dict[str, "ShardInfo"]:
    """Find the reachable spare and retired shards, among `--url` and those known to shard 0."""
    from shardwell.protocol.shard_requests import DescribeShard
    from shardwell.transport.fan_out import gather_outcomes

    urls = [*given_urls, *(coordinator.others if coordinator else ())]
    urls = [url for url in dict.fromkeys(urls) if url not in cluster.layout.peers]
    probes = {n: cluster.probe(url, DescribeShard()) for n, url in enumerate(urls)}
    infos, _ = await gather_outcomes(probes)
    return {urls[n]: info for n, info in infos.items() if info.place != "member"}


def _render(report: "Report", namespace: str) -> Text:
    from shardwell_server.cli.columns import format_facts, format_rows
    from shardwell_server.monitoring import views

    no_tables = "no tables"
    if namespace not in ("*", ""):
        no_tables += f" in namespace {namespace!r}: `shardwell namespaces list` shows the others"
    sections = [
        format_facts(views.essentials(report)),
        format_rows(views.shard_rows(report)),
        format_rows(views.disk_rows(report)),
        format_rows(views.table_rows(report)) or (no_tables if report["shards"] else ""),
        "\n".join(views.messages(report)),
    ]
    text = Text("\n\n".join(filter(None, sections)))
    text.highlight_regex(r"(?m)^problem:|\b(DOWN|NONE|NO TOKENS)\b", "bold red")
    text.highlight_regex(r"(?m)^warning:|\bNOT READY\b", "yellow")
    return text
