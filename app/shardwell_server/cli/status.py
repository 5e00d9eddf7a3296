"""`status`: each shard's rows, memory and rates, and what is wrong."""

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
    print_json,
    results,
    size,
    split_urls,
    target,
)

if TYPE_CHECKING:
    from shardwell.network.cluster import Cluster
    from shardwell.protocol.replies import ShardInfo

Status = dict[str, Any]

_DEADLINE_S = 3
_REFRESH_S = 1.0


def status(
    url: Url = DEFAULT_URL,
    watch: Annotated[bool, typer.Option("--watch", help="Show live rates until Ctrl-C.")] = False,
    digest: Annotated[
        bool, typer.Option("--digest", help="Read every row, and show each table's digest.")
    ] = False,
    namespace: Annotated[
        str, typer.Option(envvar="SHARDWELL_NAMESPACE", help="Only its tables.", show_default="all")
    ] = "*",
    as_json: Json = False,
) -> None:
    """Show shards and tables. Exits with 1 if a shard is down or a table refuses service."""
    if watch and digest:
        raise typer.BadParameter("--digest reads every row, so it does not go with --watch")
    if not asyncio.run(_show(url, namespace, watch, digest, as_json)):
        raise typer.Exit(1)


async def _show(url: str, namespace: str, watch: bool, digest: bool, as_json: bool) -> bool:
    from shardwell.cluster.options import Dialer

    dialer = Dialer(target(url), {"deadline_s": _DEADLINE_S, "namespace": namespace})
    dialer.limits = dialer.limits.changed({"waits_for_start": False})  # a recovery may take minutes
    cluster = await dialer.dial()
    try:
        found = await _look(cluster, split_urls(url), digest)
        if not watch:
            print_json(found) if as_json else results.print(_view(found))
            return not found["problems"]
        with Live(console=results, auto_refresh=False, redirect_stdout=False) as live:
            while True:
                await asyncio.sleep(_REFRESH_S)
                found = _with_rates(await _look(cluster, split_urls(url), False), found)
                if as_json:
                    print_json(found)
                elif results.is_terminal:
                    live.update(_view(found), refresh=True)
                else:
                    results.print(_view(found))
    finally:
        await cluster.close()


async def _look(cluster: "Cluster", given: list[str], digest: bool) -> Status:
    from shardwell.cluster.catalog import Catalog, table_digest
    from shardwell.network.fan_out import settle
    from shardwell.protocol.shard_requests import DescribeShard

    while True:
        calls = {shard: peer.call(DescribeShard()) for shard, peer in enumerate(cluster.peers)}
        layout, (infos, failed) = cluster.layout, await settle(calls)
        if 0 in infos and infos[0].epoch > layout.epoch:
            await cluster.catch_up()
        if layout is cluster.layout:
            break
    tables = Catalog(list(infos.values())).tables
    others = await _others(cluster, infos.get(0), given)
    found: Status = {
        "time": time.time(),
        "shards": [_shard(layout.peers[shard], info) for shard, info in infos.items()],
        "others": [_shard(url, info) for url, info in others.items()],
        "tables": {name: table.model_dump(mode="json") for name, table in tables.items()},
        "problems": [
            *map(str, failed.values()),
            *_disagreements(infos),
            *filter(None, (t.problem for t in tables.values())),
        ],
        "warnings": [
            f"shard {shard} is at {info.resident_bytes / info.limit_bytes:.0%} of the memory "
            "at which it refuses new rows"
            for shard, info in infos.items()
            if info.resident_bytes > 0.9 * info.limit_bytes and not info.spills
        ],
    }
    found["warnings"] += [
        f"shard {shard} refuses writes: {info.disk.refusal}"
        for shard, info in infos.items()
        if info.disk and info.disk.refusal
    ]
    found["warnings"] += [
        f"shard {shard} has no backup in step: it is {info.standing.lag_records:,} records behind"
        for shard, info in infos.items()
        if info.standing.role == "primary" and not info.standing.in_step
    ]
    found["warnings"] += [
        f"shard {shard} cannot move to the checkpoint that it is to serve: {info.standing.problem}"
        for shard, info in infos.items()
        if info.standing.problem
    ]
    if failed and tables:
        found["warnings"].append(
            "the tables' rows and memory are only those of the shards that answer"
        )
    for name, table in {} if failed else tables.items():
        if table.spec.kind != "dense" and not table.problem:
            found["warnings"] += _skew(name, table.rows_per_shard)
        if digest and not table.problem:
            found["tables"][name]["digest"] = await table_digest(cluster, name, table.generation)
    return found


def _disagreements(infos: dict[int, "ShardInfo"]) -> list[str]:
    from shardwell.cluster.versions import newest_common

    holds = [info.standing.holds for info in infos.values()]
    counts = {info.shards for info in infos.values()}
    if any(holds) and newest_common(holds) is None:
        return [
            "the shards have no version in common, so pulls fail. If that lasts, see that they "
            "have one store and channel, and publish or save a whole checkpoint"
        ]
    if len(counts) > 1 and not any(info.resizing for info in infos.values()):
        return [f"the shards disagree on how many they are: {sorted(counts)}"]
    return []


async def _others(
    cluster: "Cluster", first: "ShardInfo | None", given: list[str]
) -> dict[str, "ShardInfo"]:
    """Spares and retired shards that answer: of those given, and those that shard 0 knows of."""
    from shardwell.network.fan_out import settle
    from shardwell.protocol.shard_requests import DescribeShard

    urls = [*given, *(first.others if first else ())]
    urls = [url for url in dict.fromkeys(urls) if url not in cluster.layout.peers]
    asked = {n: cluster.probe(url, DescribeShard()) for n, url in enumerate(urls)}
    infos, _ = await settle(asked)
    return {urls[n]: info for n, info in infos.items() if info.place != "member"}


def _shard(url: str, info: "ShardInfo") -> Status:
    own: Status = {"url": url, "rows": sum(table.rows for table in info.tables.values())}
    if info.disk:
        own["hit_rate"] = _hit_rate(info.keys_pulled, info.disk.keys_missed)
    return own | info.model_dump(exclude={"tables", "peers", "shards", "others"})


def _hit_rate(pulled: int, missed: int) -> float | None:
    return max(0, 1 - missed / pulled) if pulled else None


def _skew(name: str, rows: list[int]) -> list[str]:
    mean, most = sum(rows) / len(rows), max(rows)
    if most <= max(1.25 * mean, mean + 5 * math.sqrt(mean)):  # the latter is chance
        return []
    return [
        f"table {name!r} has skewed keys: shard {rows.index(most)} holds {most / mean:.1f} times "
        "its share. Keys are placed by key % shards, so pass patterned ids through hash_ids"
    ]


def _with_rates(now: Status, before: Status) -> Status:
    earlier = {shard["boot"]: shard for shard in before["shards"]}
    for shard in now["shards"]:
        for count in ("keys_pulled", "keys_pushed"):
            grown = shard[count] - earlier.get(shard["boot"], shard)[count]
            shard[f"{count}_per_second"] = round(grown / (now["time"] - before["time"]))
        if shard["disk"] and (then := earlier.get(shard["boot"])):
            missed = shard["disk"]["keys_missed"] - then["disk"]["keys_missed"]
            shard["hit_rate"] = _hit_rate(shard["keys_pulled"] - then["keys_pulled"], missed)
    return now


def _view(found: Status) -> Group:
    shards, disks, tables = (Table(box=box.SIMPLE) for _ in range(3))
    spilling = [shard for shard in found["shards"] if shard["disk"]]
    held_in = "memory and disk" if spilling else "memory"
    for view, rows in (
        (shards, [_shard_row(shard) for shard in found["shards"] + found["others"]]),
        (disks, list(map(_disk_row, spilling))),
        (tables, [_table_row(name, table, held_in) for name, table in found["tables"].items()]),
    ):
        columns = list(dict.fromkeys(column for row in rows for column in row))
        for column in columns:
            view.add_column(column, overflow="fold", no_wrap=column == "digest")
        for row in rows:
            view.add_row(*(row.get(column, "") for column in columns))
    remarks = [f"{kind}: {each}" for kind in ("problem", "warning") for each in found[f"{kind}s"]]
    views = (shards, disks) if spilling else (shards,)
    return Group(*views, tables if found["tables"] else "no tables", *remarks)


def _shard_row(shard: Status) -> dict[str, str]:
    row = {"shard": str(shard["shard"]), "url": shard["url"], "rows": f"{shard['rows']:,}"}
    row["memory"] = f"{size(shard['resident_bytes'])} of {size(shard['limit_bytes'])}"
    if resizing := shard["resizing"]:
        stage = resizing["stage"].replace("copying", f"{resizing['share_copied']:.0%} copied")
        row["resize"] = f"to {len(resizing['peers'])} shards: {stage}"
    if shard["place"] != "member":
        row["state"] = shard["place"]
    standing = shard["standing"]
    if standing["role"] == "primary":
        row["primary"] = f"replica {standing['replica']}, term {standing['term']}"
        row["backup"] = "in step" if standing["in_step"] else f"{standing['lag_records']:,} behind"
    elif standing["version"]:
        row["serves"] = f"{standing['version']}, {standing['lag_s']:.0f} s old"
    for verb in ("pulled", "pushed"):
        if (rate := shard.get(f"keys_{verb}_per_second")) is not None:
            row[f"keys {verb}/s"] = f"{rate:,}"
    return row


def _disk_row(shard: Status) -> dict[str, str]:
    disk = shard["disk"]
    room_bytes = disk["used_bytes"] + shard["free_disk_bytes"]
    return {
        "shard": str(shard["shard"]),
        "rows in memory": f"{disk['rows_in_memory']:,}",
        "on disk": f"{disk['rows_on_disk']:,}",
        "hit rate": "" if shard["hit_rate"] is None else f"{shard['hit_rate']:.1%}",
        "disk": f"{size(disk['used_bytes'])} of {size(room_bytes)}",
        "to merge": size(disk["backlog_bytes"]),
    }


def _table_row(name: str, table: Status, held_in: str) -> dict[str, str]:
    spec = table["spec"]
    return {
        "table": name,
        "shape": f"dim {spec['dim']} {spec['dtype']}".removesuffix(" float32")
        if "dim" in spec
        else str(tuple(spec["shape"])),
        "optimizer": table["optimizer"]["kind"],
        "rows": f"{table['rows']:,}",
        held_in: size(table["bytes"]),
    } | ({"digest": table["digest"]} if "digest" in table else {})
