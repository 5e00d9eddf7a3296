"""Turns a survey into the report that `status --json` prints, and from which its views are made."""

from collections.abc import Mapping
from typing import Any

from shardwell.protocol.errors import ShardwellError, UnavailableError
from shardwell.protocol.replies import Checkpoint, ShardInfo
from shardwell_server.monitoring import problems
from shardwell_server.monitoring.survey import Survey
from shardwell_server.monitoring.unsaved import last_checkpoints

Report = dict[str, Any]


def build_report(survey: Survey, non_members: Mapping[str, ShardInfo]) -> Report:
    """Build the report. `non_members` are the spare and retired shards, by URL."""
    urls, tables, store = survey.layout.peers, survey.state.tables, survey.store
    unsaved = last_checkpoints(survey)
    warnings = [
        *problems.low_memory(survey),
        *problems.refused_writes(survey),
        *problems.lagging_backups(survey),
        *problems.stuck_releases(survey),
        *problems.skewed_tables(survey),
    ]
    if survey.failures and tables:
        warnings.append("the tables' row counts and memory cover only the reachable shards")
    return {
        "time": survey.time,
        "shards": [
            _summarize_shard(urls[shard], info)
            | survey.health[shard].model_dump(exclude={"origins"})
            for shard, info in survey.shards.items()
        ],
        "down": [
            {"shard": shard, "url": urls[shard], "state": state_after(error), "cause": error.detail}
            for shard, error in survey.failures.items()
        ],
        "others": [_summarize_shard(url, info) for url, info in non_members.items()],
        "tables": {name: table.model_dump(mode="json") for name, table in tables.items()},
        "last_checkpoint": _summarize_checkpoint(*store.checkpoints.checkpoints[-1:]),
        "store_error": store.error and {"code": store.error.code, "detail": store.error.detail},
        "unsaved": None
        if unsaved is None
        else {table: _summarize_checkpoint(checkpoint) for table, checkpoint in unsaved.items()},
        "problems": [
            *map(str, survey.failures.values()),
            *problems.disagreements(survey),
            *problems.table_faults(survey),
        ],
        "warnings": warnings,
    }


def state_after(error: ShardwellError) -> str:
    """Name the state of a shard that could not be described."""
    if not isinstance(error, UnavailableError):
        return "refuses"  # as with a token that it does not know
    return {"not_ready": "not ready", "busy": "busy"}.get(error.code, "down")


def with_rates(now: Report, before: Report) -> Report:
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


def _summarize_shard(url: str, info: ShardInfo) -> Report:
    summary: Report = {"url": url, "rows": sum(table.rows for table in info.tables.values())}
    if info.disk:
        summary["hit_rate"] = _hit_rate(info.keys_pulled, info.disk.keys_missed)
    return summary | info.model_dump(exclude={"tables", "peers", "shards", "others"})


def _summarize_checkpoint(checkpoint: Checkpoint | None = None) -> Report | None:
    if checkpoint is None:
        return None
    return {"name": checkpoint.name, "time": checkpoint.created.timestamp()}


def _hit_rate(pulled: int, missed: int) -> float | None:
    return max(0, 1 - missed / pulled) if pulled else None
