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

from shardwell_server.cli.common import DEFAULT_URL, Json, Url, print_json, results, size, target

if TYPE_CHECKING:
    from shardwell.network.cluster import Cluster

Status = dict[str, Any]

_DEADLINE_S = 3
_REFRESH_S = 1.0


def status(
    url: Url = DEFAULT_URL,
    watch: Annotated[bool, typer.Option("--watch", help="Show live rates until Ctrl-C.")] = False,
    digest: Annotated[
        bool, typer.Option("--digest", help="Read every row, and show each table's digest.")
    ] = False,
    namespace: Annotated[str, typer.Option(help="Only its tables.", show_default="all")] = "*",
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
        found = await _look(cluster, digest)
        if not watch:
            print_json(found) if as_json else results.print(_view(found))
            return not found["problems"]
        with Live(console=results, auto_refresh=False, redirect_stdout=False) as live:
            while True:
                await asyncio.sleep(_REFRESH_S)
                found = _with_rates(await _look(cluster, False), found)
                if as_json:
                    print_json(found)
                elif results.is_terminal:
                    live.update(_view(found), refresh=True)
                else:
                    results.print(_view(found))
    finally:
        await cluster.close()


async def _look(cluster: "Cluster", digest: bool) -> Status:
    from shardwell.cluster.catalog import Catalog, table_digest
    from shardwell.network.fan_out import settle
    from shardwell.protocol.shard_requests import DescribeShard

    calls = {shard: peer.call(DescribeShard()) for shard, peer in enumerate(cluster.peers)}
    infos, failed = await settle(calls)
    tables = Catalog(list(infos.values())).tables
    found: Status = {
        "time": time.time(),
        "shards": [
            {
                "url": cluster.peers[shard].link.url,
                "rows": sum(t.rows for t in info.tables.values()),
            }
            | info.model_dump(exclude={"tables", "peers", "shards"})
            for shard, info in infos.items()
        ],
        "tables": {name: table.model_dump(mode="json") for name, table in tables.items()},
        "problems": [
            *map(str, failed.values()),
            *filter(None, (t.problem for t in tables.values())),
        ],
        "warnings": [
            f"shard {shard} is at {info.resident_bytes / info.limit_bytes:.0%} of the memory "
            "at which it refuses new rows"
            for shard, info in infos.items()
            if info.resident_bytes > 0.9 * info.limit_bytes
        ],
    }
    found["warnings"] += [
        f"shard {shard} has no backup in step: it is {info.standing.lag_records:,} records behind"
        for shard, info in infos.items()
        if info.standing.role == "primary" and not info.standing.in_step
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
    return now


def _view(found: Status) -> Group:
    shards, tables = Table(box=box.SIMPLE), Table(box=box.SIMPLE)
    for view, rows in (
        (shards, [_shard_row(shard) for shard in found["shards"]]),
        (tables, [_table_row(name, table) for name, table in found["tables"].items()]),
    ):
        columns = list(dict.fromkeys(column for row in rows for column in row))
        for column in columns:
            view.add_column(column, overflow="fold", no_wrap=column == "digest")
        for row in rows:
            view.add_row(*(row.get(column, "") for column in columns))
    remarks = [f"{kind}: {each}" for kind in ("problem", "warning") for each in found[f"{kind}s"]]
    return Group(shards, tables if found["tables"] else "no tables", *remarks)


def _shard_row(shard: Status) -> dict[str, str]:
    row = {"shard": str(shard["shard"]), "url": shard["url"], "rows": f"{shard['rows']:,}"}
    row["memory"] = f"{size(shard['resident_bytes'])} of {size(shard['limit_bytes'])}"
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


def _table_row(name: str, table: Status) -> dict[str, str]:
    spec = table["spec"]
    return {
        "table": name,
        "shape": f"dim {spec['dim']} {spec['dtype']}".removesuffix(" float32")
        if "dim" in spec
        else str(tuple(spec["shape"])),
        "optimizer": table["optimizer"]["kind"],
        "rows": f"{table['rows']:,}",
        "memory": size(table["bytes"]),
    } | ({"digest": table["digest"]} if "digest" in table else {})
