"""`doctor`: say what is at risk in a cluster, and what to do about it."""

import asyncio
import textwrap
from enum import StrEnum
from importlib.metadata import version
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from shardwell_server.cli.common import DEFAULT_URL, Json, Url, print_json, stdout_console

if TYPE_CHECKING:
    from shardwell.protocol.admin_requests import StoreHealth
    from shardwell.transport.cluster import Cluster
    from shardwell_server.monitoring.checks import Result
    from shardwell_server.monitoring.survey import Survey

_STORE_DEADLINE_S = 20
_STYLES = {"ok": "green", "note": "yellow", "ignored": "yellow", "risk": "bold red"}


class CheckName(StrEnum):
    """The keys of `monitoring.checks.CHECKS`, which is too slow to import for --help."""

    shards = "shards"
    tables = "tables"
    durability = "durability"
    authentication = "authentication"
    unsaved = "unsaved"
    checkpoint_age = "checkpoint-age"
    store = "store"
    disk = "disk"
    memory = "memory"
    versions = "versions"


def doctor(
    url: Url = DEFAULT_URL,
    max_age: Annotated[
        float | None,
        typer.Option(
            min=0,
            metavar="SECONDS",
            help="How old the last checkpoint of a table that has changed may be.",
            show_default="two scheduled intervals and 10 minutes, or 6 hours with no schedule",
        ),
    ] = None,
    ignore: Annotated[
        list[CheckName] | None,
        typer.Option(metavar="CHECK", help="Accept the risks of this check. May be repeated."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Say what is at risk, and what to do about it.

    It covers every namespace, and exits with 1 if a check finds a risk:

    shards          One is down, not ready or without its release, or they differ.
    tables          One has lost writes or is damaged.
    durability      No log, --fsync second without a replica, or a backup lags.
    authentication  A shard is open to other machines, and lacks tokens or TLS.
    unsaved         A table has rows, and no checkpoint has its model.
    checkpoint-age  A changed table's last checkpoint is older than --max-age.
    store           It is unusable, damaged, not shared, or too full for a save.
    disk            There is little room for the next snapshot or spilled rows.
    memory          A shard that does not spill is past 85% of its limit for rows.
    versions        The shards run different versions.

    If no shard can be examined, the one finding is `connection`, which cannot be
    ignored. Each writable shard writes and deletes a probe in the store. --json
    gives the number of `risks`, and `checks` with each line's `check`, `level`,
    `message` and `remedy`.
    """
    entries = [
        {"check": check, **result._asdict()}
        | ({"level": "ignored"} if result.level == "risk" and check in (ignore or ()) else {})
        for check, results in asyncio.run(_examine(url, max_age)).items()
        for result in results
    ]
    risks = sum(entry["level"] == "risk" for entry in entries)
    if as_json:
        print_json({"risks": risks, "checks": entries})
    else:
        for entry in entries:
            stdout_console.print(_render(**entry))
        stdout_console.print(f"\n{risks or 'no'} risk{'s' * (risks != 1)} found")
    if risks:
        raise typer.Exit(1)


async def _examine(url: str, max_age_s: float | None) -> "dict[str, list[Result]]":
    from shardwell.protocol.errors import InvalidInputError, ShardwellError
    from shardwell.protocol.model import EVERY_NAMESPACE
    from shardwell_server.cli.examining import current_survey, reach_cluster
    from shardwell_server.monitoring.checks import Examination, explain_failure, run_checks
    from shardwell_server.monitoring.survey import Surveyor

    try:
        async with reach_cluster(url, EVERY_NAMESPACE) as cluster:
            survey = await current_survey(cluster, Surveyor(cluster, _STORE_DEADLINE_S))
            stores = await _check_stores(cluster, survey)
    except InvalidInputError:
        raise
    except ShardwellError as error:
        # Not under any check's name, so that no --ignore can pass a cluster that was not examined.
        return {"connection": [explain_failure(error)]}
    return run_checks(Examination(survey, stores, version("shardwell"), max_age_s))


async def _check_stores(cluster: "Cluster", survey: "Survey") -> "dict[int, StoreHealth]":
    """Have each shard check its store. Repeat that if a save may have come between them."""
    from shardwell.protocol.admin_requests import CheckStore, StoreHealth
    from shardwell.transport.fan_out import gather_outcomes
    from shardwell_server.monitoring.survey import ask
    from shardwell_server.monitoring.unsaved import newest_checkpoints

    # Shard 0 also looks for the files that a restore or a serving shard's restart would read.
    needed = {checkpoint.name for checkpoint in newest_checkpoints(survey).values()}
    channels = survey.store.channels.channels.values()
    needed |= {release.name for channel in channels for release in channel.releases[-1:]}
    needed -= survey.store.checkpoints.unreadable.keys()  # which are reported anyway
    requests = {n: CheckStore([] if n else sorted(needed)) for n in survey.shards}
    for _ in range(3):
        calls = {n: ask(cluster.peers[n], requests[n], _STORE_DEADLINE_S) for n in requests}
        stores, failures = await gather_outcomes(calls)
        if len({store.marker for store in stores.values() if not store.problem}) <= 1:
            break
    return stores | {shard: StoreHealth(problem=error.detail) for shard, error in failures.items()}


def _render(check: str, level: str, message: str, remedy: str | None) -> Text:
    from shardwell_server.monitoring.wording import printable

    label = level.upper() if level == "risk" else level
    prefix = Text.assemble((f"{label:<8}", _STYLES[level]), f"{check:<16}")
    paragraphs = [printable(message), *([f"To do: {remedy}"] if remedy else [])]
    # Output that is not for a terminal keeps each message on one line, for grep.
    width = max(40, stdout_console.width - len(prefix)) if stdout_console.is_terminal else 10_000
    lines = [
        line
        for paragraph in paragraphs
        for line in textwrap.wrap(paragraph, width, break_long_words=False, break_on_hyphens=False)
    ]
    return prefix + ("\n" + " " * len(prefix)).join(lines)
