"""The checks of `doctor`. Each looks at a survey, and says what is at risk and what to do about it.

They do no I/O. A check that cannot tell, because a shard or the store does not answer, says so: the
check of the shards or of the store then has the risk.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from shardwell.protocol.admin_requests import ShardHealth, StoreHealth
from shardwell.protocol.errors import AccessError, ShardwellError
from shardwell.protocol.model import is_temporary
from shardwell_server.monitoring import problems
from shardwell_server.monitoring.report import state_after
from shardwell_server.monitoring.survey import Survey
from shardwell_server.monitoring.unsaved import last_checkpoints
from shardwell_server.monitoring.wording import (
    format_count,
    format_duration,
    format_names,
    format_size,
    format_subjects,
)

_CHECKPOINT_AGE_MAX_S = 6 * 3600  # as in the alert ShardwellCheckpointOld
_SAVE_DURATION_S = 600  # allowed for a scheduled save, beyond its interval
_DISK_BYTES_MIN = 256 << 20
_SPILL_SHARE_MAX = 0.85


class Result(NamedTuple):
    """A `risk` is a finding. A `note` is worth knowing, but is a usual way to run a cluster."""

    level: Literal["ok", "note", "risk"]
    message: str
    remedy: str | None = None


@dataclass(frozen=True)
class Examination:
    """What the checks look at. `stores` is each shard's view of the checkpoint store."""

    survey: Survey
    stores: Mapping[int, StoreHealth]
    own_release: str
    checkpoint_age_max_s: float | None = None

    def shards_where(self, condition: Callable[[ShardHealth], bool]) -> str | None:
        """Name the shards that meet a condition, if there are any."""
        shards = [shard for shard, health in self.survey.health.items() if condition(health)]
        return format_subjects("shard", shards) if shards else None


Results = Iterator[Result]
_UNKNOWN = Result("note", "unknown, since a shard or the store does not answer")


def run_checks(exam: Examination) -> dict[str, list[Result]]:
    """Return each check's results by its name. A check that finds no fault gives one `ok`."""
    checks = CHECKS if exam.survey.shards else {"shards": _shards}
    outcomes = {name: list(check(exam)) for name, check in checks.items()}
    # Each check ends with the `ok` that applies if it has found no risk.
    return {
        name: [result for result in results if result.level != "ok"]
        if any(result.level == "risk" for result in results)
        else sorted(results, key=lambda result: result.level != "ok")
        for name, results in outcomes.items()
        if results
    }


def explain_failure(error: ShardwellError) -> Result:
    """Describe a shard that could not be examined."""
    if isinstance(error, AccessError):
        return Result("risk", str(error), "check SHARDWELL_TOKEN and SHARDWELL_CA")
    remedies = {
        "down": "start it with the same flags and data folder. If it is only cut off, mend the "
        "network and do not restart it",
        "not ready": "wait until it has recovered its rows, and read its log if that takes long",
    }
    state = state_after(error)
    if state not in remedies:
        return Result("risk", str(error), "read the shard's log")
    subject = "the shard" if error.shard is None else f"shard {error.shard}"
    return Result("risk", f"{subject} at {error.url} is {state}: {error.detail}", remedies[state])


def _shards(exam: Examination) -> Results:
    survey = exam.survey
    yield from map(explain_failure, survey.failures.values())
    for message in problems.disagreements(survey):
        yield Result("risk", message, "compare the shards' flags")
    for message in problems.stuck_releases(survey):
        yield Result(
            "risk",
            message,
            "if files are missing, restore or remount the store. If the checkpoint is damaged or "
            "too large, run `shardwell rollback`, or add memory",
        )
    if survey.is_read_only and not any(info.standing.holds for info in survey.shards.values()):
        yield Result(
            "risk", "the cluster serves nothing", "check its --channel, and run `shardwell publish`"
        )
    yield Result("ok", f"{len(survey.shards)} of {survey.layout.count} are up")


def _tables(exam: Examination) -> Results:
    for message in problems.table_faults(exam.survey):
        yield Result("risk", message, "see `shardwell load`, `drop` and `accept-loss`")
    for message in problems.skewed_tables(exam.survey):
        yield Result("note", message)
    yield Result("ok", f"{format_count(len(exam.survey.state.tables), 'table')} in service")


def _durability(exam: Examination) -> Results:
    survey = exam.survey
    if survey.is_read_only:
        return
    if shards := exam.shards_where(lambda health: health.fsync is None):
        yield Result(
            "risk",
            f"there is no write-ahead log on {shards}, so a crash loses every unsaved write",
            "save a checkpoint, restart without --in-memory, and load it",
        )
    unsynced = [
        shard
        for shard, health in survey.health.items()
        if health.fsync == "second" and not survey.shards[shard].standing.in_step
    ]
    if unsynced:
        yield Result(
            "risk",
            f"the log of {format_subjects('shard', unsynced)} is synced only once a second, so a "
            "power loss can take acknowledged writes",
            "restart without --fsync second, or give each shard a replica",
        )
    for message in problems.lagging_backups(survey):
        yield Result("risk", message, "bring back the other replica, and do not restart this one")
    is_replicated = all(info.standing.in_step for info in survey.shards.values())
    where = "on a backup too" if is_replicated else "synced to a write-ahead log"
    yield Result("ok", f"every acknowledged write is {where}")


def _authentication(exam: Examination) -> Results:
    if shards := exam.shards_where(lambda health: health.is_exposed and not health.has_tokens):
        harm = "read the model and stop it" if exam.survey.is_read_only else "change the model"
        yield Result(
            "risk",
            f"anyone on the network can reach {shards} without a token, and {harm}",
            "restart with --tokens FOLDER, and give the clients SHARDWELL_TOKEN",
        )
    if shards := exam.shards_where(
        lambda health: health.is_exposed and health.has_tokens and not health.has_tls
    ):
        yield Result(
            "risk",
            f"tokens and rows cross the network to {shards} in clear text",
            "restart with --tls-cert and --tls-key. If a proxy or a service mesh encrypts the "
            "traffic, give --ignore authentication",
        )
    if exam.shards_where(lambda health: not health.has_tokens):
        yield Result("ok", "there are no tokens, but only this machine's users can connect")
    else:
        yield Result("ok", "every request needs a token")


def _unsaved(exam: Examination) -> Results:
    if exam.survey.is_read_only:
        return
    if (unsaved := last_checkpoints(exam.survey)) is None:
        yield _UNKNOWN
        return
    if never_saved := [table for table, checkpoint in unsaved.items() if checkpoint is None]:
        yield Result(
            "risk",
            f"no checkpoint has {format_subjects('table', never_saved)}",
            "run `shardwell save NAME`",
        )
    if unsaved:
        changed = format_names(unsaved)
        yield Result("ok", f"every table with rows has a checkpoint, and {changed} changed since")
    else:
        yield Result("ok", "every row is in a checkpoint")


def _checkpoint_age(exam: Examination) -> Results:
    survey = exam.survey
    if survey.is_read_only:
        return
    if (unsaved := last_checkpoints(survey)) is None:
        yield _UNKNOWN
        return
    every_s, failed_saves = survey.health[0].save_every_s, survey.health[0].failed_saves
    default_s = 2 * every_s + _SAVE_DURATION_S if every_s else _CHECKPOINT_AGE_MAX_S
    limit_s = default_s if exam.checkpoint_age_max_s is None else exam.checkpoint_age_max_s
    overdue = defaultdict[tuple[str, float], list[str]](list)
    for table, checkpoint in unsaved.items():
        if checkpoint and (age_s := survey.time - checkpoint.created.timestamp()) > limit_s:
            overdue[checkpoint.name, age_s].append(table)
    for (name, age_s), tables in overdue.items():
        yield Result(
            "risk",
            f"the last checkpoint of {format_subjects('table', tables)}, {name}, is "
            f"{format_duration(age_s)} old, and lacks later changes",
            "run `shardwell save NAME`, and "
            + ("see shard 0's log for why the schedule did not" if every_s else "use --save-every"),
        )
    if failed_saves:
        count = format_count(failed_saves, "scheduled save")
        yield Result("note", f"{count} failed since shard 0 started: its log has the cause")
    if checkpoints := survey.store.checkpoints.checkpoints:
        age = format_duration(survey.time - checkpoints[-1].created.timestamp())
        yield Result("ok", f"the last checkpoint, {checkpoints[-1].name}, is {age} old")
    else:
        yield Result("note", "there is no checkpoint yet")


def _store(exam: Examination) -> Results:
    listing, shards_by_problem = exam.survey.store, defaultdict[str, list[int]](list)
    for shard, store in exam.stores.items():
        if store.problem:
            shards_by_problem[store.problem].append(shard)
    for problem, shards in shards_by_problem.items():
        yield Result(
            "risk",
            f"{format_subjects('shard', shards)} cannot use a checkpoint store: {problem}",
            "give every shard the same --checkpoints, and check its mount, rights or credentials",
        )
    if listing.error and not shards_by_problem:
        yield Result(
            "risk",
            f"the store cannot be listed: {listing.error.detail}",
            "check the store, and prune it if it has many thousands of checkpoints",
        )
    usable = {shard: store for shard, store in exam.stores.items() if not store.problem}
    markers = {store.marker for store in usable.values()}
    locations = {exam.survey.shards[shard].store_id for shard in usable}
    # One store may be mounted at several paths, but only a save can show that.
    if len(markers) > 1 or (markers == {None} and len(locations) > 1):
        yield Result(
            "risk",
            "the shards do not see the same store, so saves and loads fail",
            "give every shard the same --checkpoints: a bucket, or a shared file system",
        )
    for cause in [*listing.checkpoints.unreadable.values(), *listing.channels.unreadable.values()]:
        yield Result(
            "risk", cause, "if it is newer, upgrade. If it is damaged, restore or delete it"
        )
    yield from _lost_checkpoints(exam)
    yield from _store_space(exam, usable)
    verb = "read" if exam.survey.is_read_only else "write to"
    count = format_count(len(listing.checkpoints.checkpoints), "checkpoint")
    yield Result("ok", f"every shard that is up can {verb} it, and it has {count}")


def _lost_checkpoints(exam: Examination) -> Results:
    for cause in (cause for store in exam.stores.values() for cause in store.incomplete):
        yield Result(
            "risk", cause, "restore it from a copy, or save, and publish, a full checkpoint"
        )
    listing = exam.survey.store
    stored = {checkpoint.name for checkpoint in listing.checkpoints.checkpoints}
    stored |= listing.checkpoints.unreadable.keys()
    for name, channel in listing.channels.channels.items():
        for release in channel.releases[-1:]:
            # One that was saved and published during the survey may not be listed yet.
            if release.name not in stored and release.published.timestamp() < exam.survey.time:
                yield Result(
                    "risk",
                    f"channel {name!r} has {release.name!r}, which is no longer in the store",
                    "run `shardwell publish`, before a serving shard restarts",
                )
    for shard, info in {} if listing.error else exam.survey.shards.items():
        # A healthy shard may have switched to a checkpoint that was saved after the listing.
        held = {version.partition("/")[0] for version in info.standing.holds}
        if info.standing.problem and held and held.isdisjoint(stored):
            yield Result(
                "risk",
                f"shard {shard} serves {info.standing.version!r}, which is no longer in the store",
                "restore or remount the store, or publish again, before the shard restarts",
            )


def _store_space(exam: Examination, stores: Mapping[int, StoreHealth]) -> Results:
    if exam.survey.is_read_only:
        return
    tables = exam.survey.state.tables
    needed_bytes = sum(table.bytes for name, table in tables.items() if not is_temporary(name))
    free = [store.free_bytes for store in stores.values() if store.free_bytes is not None]
    if free and min(free) < needed_bytes:
        yield Result(
            "risk",
            f"it has {format_size(min(free))} free, and a full checkpoint takes about "
            f"{format_size(needed_bytes)}",
            "run `shardwell prune`, or give the store more space",
        )
    if any(store.is_beside_data for store in stores.values()):
        yield Result(
            "note",
            "it is on the same disk as a data folder, so one failure would take both",
            "move the store to another disk or to S3, and restart with that as --checkpoints. A "
            "backup by `shardwell checkpoints copy` protects you too, but leaves this note",
        )


def _disk(exam: Examination) -> Results:
    remedy = "grow the volume of --data-dir, raise --max-disk, delete rows or add shards"
    for message in problems.refused_writes(exam.survey):
        yield Result("risk", message, f"check the disk. If it is full, {remedy}")
    free = {}
    for shard, info in exam.survey.shards.items():
        if info.free_disk_bytes is None:
            continue
        free[shard] = free_bytes = info.free_disk_bytes
        if info.disk:
            needed_bytes = round(info.disk.used_bytes * (1 / _SPILL_SHARE_MAX - 1))
        else:  # the next snapshot is written beside the last, and the log needs room as well
            snapshot_bytes = sum(part.bytes for part in info.tables.values())
            needed_bytes = snapshot_bytes + max(_DISK_BYTES_MIN, snapshot_bytes // 4)
        if free_bytes < needed_bytes:
            yield Result(
                "risk",
                f"shard {shard} has {format_size(free_bytes)} of disk free, and should have "
                f"{format_size(needed_bytes)}. It refuses writes when that runs out",
                remedy,
            )
    if free:
        yield Result("ok", f"every shard has {format_size(min(free.values()))} or more free")


def _memory(exam: Examination) -> Results:
    for message in problems.low_memory(exam.survey):
        yield Result("risk", message, "drop tables, raise --max-memory, add shards, or use --spill")
    shares = [
        problems.memory_share(info) for info in exam.survey.shards.values() if not info.spills
    ]
    if shares:
        yield Result("ok", f"the fullest shard is at {max(shares):.0%} of its limit for rows")
    else:
        yield Result("ok", "the rows beyond the limit go to disk")


def _versions(exam: Examination) -> Results:
    shards_by_release = defaultdict[str, list[int]](list)
    for shard, info in exam.survey.shards.items():
        shards_by_release[info.release].append(shard)
    running = " and ".join(
        f"{release} on {format_subjects('shard', shards)}"
        for release, shards in shards_by_release.items()
    )
    if len(shards_by_release) > 1:
        yield Result("risk", f"the releases differ: {running}", "finish the upgrade")
    elif exam.own_release not in shards_by_release:
        yield Result("note", f"this command is of release {exam.own_release}")
    yield Result("ok", f"every shard runs {next(iter(shards_by_release))}")


CHECKS: dict[str, Callable[[Examination], Results]] = {
    "shards": _shards,
    "tables": _tables,
    "durability": _durability,
    "authentication": _authentication,
    "unsaved": _unsaved,
    "checkpoint-age": _checkpoint_age,
    "store": _store,
    "disk": _disk,
    "memory": _memory,
    "versions": _versions,
}
