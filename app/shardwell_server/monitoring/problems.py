"""Describes what is wrong with the shards and tables of a survey, in a sentence for each cause."""

import math

from shardwell.cluster.versions import newest_common
from shardwell.protocol.replies import ShardInfo
from shardwell_server.monitoring.survey import Survey

MEMORY_SHARE_MAX = 0.85  # as in the alert ShardwellMemoryLow


def disagreements(survey: Survey) -> list[str]:
    """Report shards that disagree on the version to serve, or on the size of the cluster."""
    infos = survey.shards.values()
    held_versions = [info.standing.holds for info in infos]
    counts = {info.shards for info in infos}
    if any(held_versions) and newest_common(held_versions) is None:
        return [
            "the shards have no version in common, so pulls fail. If this persists, check that "
            "they use the same store and channel, and publish or save a full checkpoint"
        ]
    if len(counts) > 1 and not any(info.resizing for info in infos):
        return [f"the shards disagree on the number of shards: {sorted(counts)}"]
    return []


def table_faults(survey: Survey) -> list[str]:
    return [table.problem for table in survey.state.tables.values() if table.problem]


def low_memory(survey: Survey) -> list[str]:
    """Report the shards that will soon refuse new rows. One that spills keeps its memory full."""
    return [
        f"shard {shard} is at {memory_share(info):.0%} of the memory at which it refuses new rows"
        for shard, info in survey.shards.items()
        if memory_share(info) > MEMORY_SHARE_MAX and not info.spills
    ]


def memory_share(info: ShardInfo) -> float:
    return info.resident_bytes / info.limit_bytes


def refused_writes(survey: Survey) -> list[str]:
    causes = {shard: info.disk and info.disk.refusal for shard, info in survey.shards.items()}
    causes |= {
        shard: "a write to its log has failed, and it has not taken a snapshot since"
        for shard, health in survey.health.items()
        if health.is_log_broken
    }
    return [f"shard {shard} refuses writes: {cause}" for shard, cause in causes.items() if cause]


def lagging_backups(survey: Survey) -> list[str]:
    return [
        f"shard {shard} has no backup in sync: "
        f"the backup is {info.standing.lag_records:,} records behind"
        for shard, info in survey.shards.items()
        if info.standing.role == "primary" and not info.standing.in_step
    ]


def stuck_releases(survey: Survey) -> list[str]:
    return [
        f"shard {shard} cannot load the checkpoint that it should serve: {info.standing.problem}"
        for shard, info in survey.shards.items()
        if info.standing.problem
    ]


def skewed_tables(survey: Survey) -> list[str]:
    """Report the tables of which one shard holds far more rows than the average."""
    messages = []
    for name, table in {} if survey.failures else survey.state.tables.items():
        rows = table.rows_per_shard
        mean, largest = sum(rows) / len(rows), max(rows)
        # Random placement alone can leave a small table up to five standard deviations off.
        is_skewed = largest > max(1.25 * mean, mean + 5 * math.sqrt(mean))
        if is_skewed and table.spec.kind != "dense" and not table.problem:
            messages.append(
                f"table {name!r} has skewed keys: shard {rows.index(largest)} holds "
                f"{largest / mean:.1f} times its share. "
                "Keys are placed by key % shards, so pass patterned ids through hash_ids"
            )
    return messages
