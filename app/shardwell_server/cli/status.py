"""`status`: report each shard's rows, memory and request rates, and any problems."""

import asyncio
import math
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich import box
from rich.console import Group
from rich.live import Live
from rich.table import Table

from shardwell_server.cli.common import (
    DEFAULT_URL,
    Json,
    Url,
    format_size,
    parse_target,
    print_json,
    split_urls,
    stdout_console,
)

if TYPE_CHECKING:
    from shardwell.protocol.replies import ShardInfo
    from shardwell.transport.cluster import Cluster

Report = dict[str, Any]

_DEADLINE_S = 3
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
    """Show shards and tables. Exits with 1 if a shard is down or a table refuses service."""
    if watch and digest:
        raise typer.BadParameter("--digest reads every row, so it cannot be combined with --watch")
    if not asyncio.run(_print_status(url, namespace, watch, digest, as_json)):
        raise typer.Exit(1)


async def _print_status(url: str, namespace: str, watch: bool, digest: bool, as_json: bool) -> bool:
    """Print the status, once or until interrupted. Return whether the cluster has no problems."""
    from shardwell.cluster.options import Dialer

    dialer = Dialer(parse_target(url), {"deadline_s": _DEADLINE_S, "namespace": namespace})
    # A recovery may take minutes.
    dialer.limits = dialer.limits.with_changes({"waits_for_start": False})
    cluster = await dialer.dial()
    try:
        report = await _collect_report(cluster, split_urls(url), digest)
        if not watch:
            print_json(report) if as_json else stdout_console.print(_render(report))
            return not report["problems"]
        with Live(console=stdout_console, auto_refresh=False, redirect_stdout=False) as live:
            while True:
                await asyncio.sleep(_REFRESH_S)
                report = _with_rates(await _collect_report(cluster, split_urls(url), False), report)
                if as_json:
                    print_json(report)
                elif stdout_console.is_terminal:
                    live.update(_render(report), refresh=True)
                else:
                    stdout_console.print(_render(report))
    finally:
        await cluster.close()


async def _collect_report(cluster: "Cluster", given_urls: list[str], digest: bool) -> Report:
    """Query every shard and build the report. An unreachable shard is listed as a problem."""
    from shardwell.cluster.state import ClusterState, table_digest
    from shardwell.protocol.shard_requests import DescribeShard
    from shardwell.transport.fan_out import gather_outcomes

    while True:  # repeat if a resize changes the layout meanwhile
        calls = {shard: peer.call(DescribeShard()) for shard, peer in enumerate(cluster.peers)}
        layout, (infos, failed) = cluster.layout, await gather_outcomes(calls)
        if 0 in infos and infos[0].epoch > layout.epoch:
            await cluster.refresh_layout()
        if layout is cluster.layout:
            break
    tables = ClusterState(list(infos.values())).tables
    non_members = await _find_non_members(cluster, infos.get(0), given_urls)
    report: Report = {
        "time": time.time(),
        "shards": [_summarize_shard(layout.peers[shard], info) for shard, info in infos.items()],
        "others": [_summarize_shard(url, info) for url, info in non_members.items()],
        "tables": {name: table.model_dump(mode="json") for name, table in tables.items()},
        "problems": [
            *map(str, failed.values()),
            *_disagreements(infos),
            *filter(None, (table.problem for table in tables.values())),
        ],
        "warnings": [
            f"shard {shard} is at {info.resident_bytes / info.limit_bytes:.0%} of the memory "
            "at which it refuses new rows"
            for shard, info in infos.items()
            if info.resident_bytes > 0.9 * info.limit_bytes and not info.spills
        ],
    }
    report["warnings"] += [
        f"shard {shard} refuses writes: {info.disk.refusal}"
        for shard, info in infos.items()
        if info.disk and info.disk.refusal
    ]
    report["warnings"] += [
        f"shard {shard} has no backup in sync: "
        f"the backup is {info.standing.lag_records:,} records behind"
        for shard, info in infos.items()
        if info.standing.role == "primary" and not info.standing.in_step
    ]
    report["warnings"] += [
        f"shard {shard} cannot load the checkpoint that it should serve: {info.standing.problem}"
        for shard, info in infos.items()
        if info.standing.problem
    ]
    if failed and tables:
        report["warnings"].append(
            "the tables' row counts and memory cover only the reachable shards"
        )
    for name, table in {} if failed else tables.items():
        if table.spec.kind != "dense" and not table.problem:
            report["warnings"] += _skew_warnings(name, table.rows_per_shard)
        if digest and not table.problem:
            report["tables"][name]["digest"] = await table_digest(cluster, name, table.generation)
    return report


def _disagreements(infos: dict[int, "ShardInfo"]) -> list[str]:
    """Report shards that disagree on the version to serve, or on the size of the cluster."""
    from shardwell.cluster.versions import newest_common

    held_versions = [info.standing.holds for info in infos.values()]
    counts = {info.shards for info in infos.values()}
    if any(held_versions) and newest_common(held_versions) is None:
        return [
            "the shards have no version in common, so pulls fail. If this persists, check that "
            "they use the same store and channel, and publish or save a full checkpoint"
        ]
    if len(counts) > 1 and not any(info.resizing for info in infos.values()):
        return [f"the shards disagree on the number of shards: {sorted(counts)}"]
    return []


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


def _summarize_shard(url: str, info: "ShardInfo") -> Report:
    summary: Report = {"url": url, "rows": sum(table.rows for table in info.tables.values())}
    if info.disk:
        summary["hit_rate"] = _hit_rate(info.keys_pulled, info.disk.keys_missed)
    return summary | info.model_dump(exclude={"tables", "peers", "shards", "others"})


def _hit_rate(pulled: int, missed: int) -> float | None:
    return max(0, 1 - missed / pulled) if pulled else None


def _skew_warnings(name: str, rows: list[int]) -> list[str]:
    """Warn if one shard holds far more of a table's rows than the average."""
    mean, largest = sum(rows) / len(rows), max(rows)
    # Random placement alone can leave a small table up to five standard deviations off.
    if largest <= max(1.25 * mean, mean + 5 * math.sqrt(mean)):
        return []
    return [
        f"table {name!r} has skewed keys: shard {rows.index(largest)} holds "
        f"{largest / mean:.1f} times its share. "
        "Keys are placed by key % shards, so pass patterned ids through hash_ids"
    ]


def _with_rates(now: Report, before: Report) -> Report:
    """Add each shard's rates since the previous report. A restarted shard's rates are zero."""
    previous_by_boot = {shard["boot"]: shard for shard in before["shards"]}
    for shard in now["shards"]:
        for count in ("keys_pulled", "keys_pushed"):
            increase = shard[count] - previous_by_boot.get(shard["boot"], shard)[count]
            shard[f"{count}_per_second"] = round(increase / (now["time"] - before["time"]))
        if shard["disk"] and (previous := previous_by_boot.get(shard["boot"])):
            missed = shard["disk"]["keys_missed"] - previous["disk"]["keys_missed"]
            shard["hit_rate"] = _hit_rate(shard["keys_pulled"] - previous["keys_pulled"], missed)
    return now


def _render(report: Report) -> Group:
    shards, disks, tables = (Table(box=box.SIMPLE) for _ in range(3))
    spilling = [shard for shard in report["shards"] if shard["disk"]]
    size_column = "memory and disk" if spilling else "memory"
    for view, rows in (
        (shards, [_shard_row(shard) for shard in report["shards"] + report["others"]]),
        (disks, list(map(_disk_row, spilling))),
        (
            tables,
            [_table_row(name, table, size_column) for name, table in report["tables"].items()],
        ),
    ):
        columns = list(dict.fromkeys(column for row in rows for column in row))
        for column in columns:
            view.add_column(column, overflow="fold", no_wrap=column == "digest")
        for row in rows:
            view.add_row(*(row.get(column, "") for column in columns))
    messages = [f"{kind}: {text}" for kind in ("problem", "warning") for text in report[f"{kind}s"]]
    views = (shards, disks) if spilling else (shards,)
    return Group(*views, tables if report["tables"] else "no tables", *messages)


def _shard_row(shard: Report) -> dict[str, str]:
    row = {"shard": str(shard["shard"]), "url": shard["url"], "rows": f"{shard['rows']:,}"}
    row["memory"] = f"{format_size(shard['resident_bytes'])} of {format_size(shard['limit_bytes'])}"
    if resizing := shard["resizing"]:
        stage = resizing["stage"].replace("copying", f"{resizing['share_copied']:.0%} copied")
        row["resize"] = f"to {len(resizing['peers'])} shards: {stage}"
    if shard["place"] != "member":
        row["state"] = shard["place"]
    replica_status = shard["standing"]
    if replica_status["role"] == "primary":
        row["primary"] = f"replica {replica_status['replica']}, term {replica_status['term']}"
        row["backup"] = (
            "in sync" if replica_status["in_step"] else f"{replica_status['lag_records']:,} behind"
        )
    elif replica_status["version"]:
        row["serves"] = f"{replica_status['version']}, {replica_status['lag_s']:.0f} s old"
    for verb in ("pulled", "pushed"):
        if (rate := shard.get(f"keys_{verb}_per_second")) is not None:
            row[f"keys {verb}/s"] = f"{rate:,}"
    return row


def _disk_row(shard: Report) -> dict[str, str]:
    disk = shard["disk"]
    room_bytes = disk["used_bytes"] + shard["free_disk_bytes"]
    return {
        "shard": str(shard["shard"]),
        "rows in memory": f"{disk['rows_in_memory']:,}",
        "on disk": f"{disk['rows_on_disk']:,}",
        "hit rate": "" if shard["hit_rate"] is None else f"{shard['hit_rate']:.1%}",
        "disk": f"{format_size(disk['used_bytes'])} of {format_size(room_bytes)}",
        "to merge": format_size(disk["backlog_bytes"]),
    }


def _table_row(name: str, table: Report, size_column: str) -> dict[str, str]:
    spec = table["spec"]
    optional = {"leased to": table["leased_to"], "digest": table.get("digest")}
    return {
        "table": name,
        "shape": f"dim {spec['dim']} {spec['dtype']}".removesuffix(" float32")
        if "dim" in spec
        else str(tuple(spec["shape"])),
        "optimizer": table["optimizer"]["kind"],
        "rows": f"{table['rows']:,}",
        size_column: format_size(table["bytes"]),
    } | {column: text for column, text in optional.items() if text}
