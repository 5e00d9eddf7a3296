"""Lays out a report and a store's contents as rows of text, for a terminal or a web page."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from shardwell.protocol.admin_requests import Channels
from shardwell.protocol.model import TORCH_ATTACHMENT
from shardwell.protocol.replies import Checkpoint
from shardwell_server.monitoring.report import Report
from shardwell_server.monitoring.wording import (
    format_duration,
    format_names,
    format_size,
    format_subjects,
)

Row = dict[str, str]  # the cells by their column's title

TIME = "%Y-%m-%d %H:%M:%S"
_DURABILITY = {
    "always": "write-ahead log, synced before each acknowledgement",
    "second": "write-ahead log, synced once a second",
    None: "NONE: rows are in memory only",
}


def columns_of(rows: Iterable[Row]) -> list[str]:
    """Return the titles of the columns in which any row has a text."""
    rows = list(rows)
    titles = dict.fromkeys(title for row in rows for title in row)
    return [title for title in titles if any(row.get(title) for row in rows)]


def essentials(report: Report) -> dict[str, str]:
    """Say how the cluster is protected, by subject."""
    if not (shards := report["shards"]):
        return {}
    facts = {"version": _by_shard(shards, lambda shard: str(shard["release"]))}
    access = _by_shard(shards, _describe_access)
    if any(shard["standing"]["role"] == "follower" for shard in shards):
        return facts | {"access": f"{access}; read-only"}
    return facts | {
        "durability": _by_shard(shards, lambda shard: _DURABILITY[shard["fsync"]]),
        "access": access,
        "last save": _describe_saves(report),
        "unsaved": "unknown"
        if report["unsaved"] is None
        else format_names(report["unsaved"]) or "nothing",
    }


def shard_rows(report: Report) -> list[Row]:
    rows = [_shard_row(shard) for shard in report["shards"] + report["others"]]
    rows += [
        {"shard": str(shard["shard"]), "url": shard["url"], "state": shard["state"].upper()}
        for shard in report["down"]
    ]
    return sorted(rows, key=lambda row: int(row["shard"]))


def disk_rows(report: Report) -> list[Row]:
    return [_disk_row(shard) for shard in report["shards"] if shard["disk"]]


def table_rows(report: Report) -> list[Row]:
    spills = any(shard["disk"] for shard in report["shards"])
    size_column = "memory and disk" if spills else "memory"
    return [_table_row(name, table, size_column) for name, table in report["tables"].items()]


def messages(report: Report) -> list[str]:
    return [f"{kind}: {text}" for kind in ("problem", "warning") for text in report[f"{kind}s"]]


def checkpoint_rows(checkpoints: Iterable[Checkpoint], channels: Channels) -> list[Row]:
    published = channels_by_checkpoint(channels)
    return [
        {
            "name": checkpoint.name,
            "created (UTC)": f"{checkpoint.created:{TIME}}",
            "rows": f"{sum(checkpoint.tables.values()):,}",
            "added": format_size(checkpoint.bytes),
            "base": checkpoint.base or "",
            "dense weights": "yes" * (TORCH_ATTACHMENT in checkpoint.attachments),
            "published": ", ".join(published[checkpoint.name]),
        }
        for checkpoint in checkpoints
    ]


def channel_rows(channels: Channels) -> list[Row]:
    return [
        {
            "channel": name,
            "current": history.releases[-1].name,
            "published (UTC)": f"{history.releases[-1].published:{TIME}}",
            "previous": "".join(release.name for release in history.releases[-2:-1]),
            "note": "on hold after a rollback" * history.is_held,
        }
        for name, history in sorted(channels.channels.items())
        if history.releases
    ]


def channels_by_checkpoint(channels: Channels) -> defaultdict[str, list[str]]:
    """Map each checkpoint to the channels that serve it, or that would after a rollback."""
    published = defaultdict[str, list[str]](list)
    for name, history in sorted(channels.channels.items()):
        for release, suffix in zip(history.releases[::-1], ("", " (previous)"), strict=False):
            published[release.name].append(name + suffix)
    return published


def _by_shard(shards: list[Report], describe: Callable[[Report], str]) -> str:
    """Give the description that all shards share, or else each one with its shards."""
    groups = defaultdict[str, list[int]](list)
    for shard in shards:
        groups[describe(shard)].append(shard["shard"])
    if len(groups) == 1:
        return next(iter(groups))
    return "; ".join(f"{text} ({format_subjects('shard', ids)})" for text, ids in groups.items())


def _describe_access(shard: Report) -> str:
    if not shard["has_tokens"]:
        return (
            "NO TOKENS, open to the network" if shard["is_exposed"] else "no tokens, loopback only"
        )
    if shard["has_tls"]:
        return "tokens and TLS"
    return "tokens, no TLS" if shard["is_exposed"] else "tokens, loopback only"


def _describe_saves(report: Report) -> str:
    if error := report["store_error"]:
        if error["code"] == "no_checkpoint_store":
            return "NONE: there is no checkpoint store"
        return f"unknown, since the store was not listed: {error['detail']}"
    text = "none"
    if last := report["last_checkpoint"]:
        text = f"{last['name']}, {format_duration(report['time'] - last['time'])} ago"
    coordinator = report["shards"][0]
    if coordinator["shard"] != 0:
        return text
    every_s = coordinator["save_every_s"]
    return text + (f"; scheduled every {format_duration(every_s)}" if every_s else "; no schedule")


def _shard_row(shard: Report) -> Row:
    row = {
        "shard": str(shard["shard"]),
        "url": shard["url"],
        "state": shard["place"],
        "rows": f"{shard['rows']:,}",
        "memory": f"{format_size(shard['resident_bytes'])} of {format_size(shard['limit_bytes'])}",
    }
    if shard["place"] == "member":
        row["state"] = f"up {format_duration(shard['uptime_s'])}" if "uptime_s" in shard else "up"
    if resizing := shard["resizing"]:
        stage = resizing["stage"].replace("copying", f"{resizing['share_copied']:.0%} copied")
        row["resize"] = f"to {len(resizing['peers'])} shards: {stage}"
    replica_status = shard["standing"]
    if replica_status["role"] == "primary":
        row["primary"] = f"replica {replica_status['replica']}, term {replica_status['term']}"
        row["backup"] = (
            "in sync" if replica_status["in_step"] else f"{replica_status['lag_records']:,} behind"
        )
    elif replica_status["version"]:
        age = format_duration(replica_status["lag_s"])
        row["serves"] = f"{replica_status['version']}, {age} old"
    for verb in ("pulled", "pushed"):
        if (rate := shard.get(f"keys_{verb}_per_second")) is not None:
            row[f"keys {verb}/s"] = f"{rate:,}"
    return row


def _disk_row(shard: Report) -> Row:
    disk = shard["disk"]
    room_bytes = disk["used_bytes"] + shard["free_disk_bytes"]
    return {
        "shard": str(shard["shard"]),
        "rows in memory": f"{disk['rows_in_memory']:,}",
        "on disk": f"{disk['rows_on_disk']:,}",
        "hit rate": "-" if shard["hit_rate"] is None else f"{shard['hit_rate']:.1%}",
        "disk": f"{format_size(disk['used_bytes'])} of {format_size(room_bytes)}",
        "to merge": format_size(disk["backlog_bytes"]),
    }


def _table_row(name: str, table: Report, size_column: str) -> Row:
    return {
        "table": name,
        "shape": describe_shape(table["spec"]),
        "optimizer": table["optimizer"]["kind"],
        "rows": f"{table['rows']:,}",
        size_column: format_size(table["bytes"]),
        "leased to": table["leased_to"] or "",
        "digest": table.get("digest", ""),
    }


def describe_shape(spec: Report) -> str:
    if "dim" in spec:
        return f"dim {spec['dim']} {spec['dtype']}".removesuffix(" float32")
    return str(tuple(spec["shape"]))
