"""Scheduled saves (`--save-every`): save each namespace at an interval, and keep the last few.

The schedule runs on shard 0, and sends the coordinator the same requests as a client would.
"""

import asyncio
import logging
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from shardwell.cluster.state import describe_cluster
from shardwell.protocol import requests
from shardwell.protocol.errors import InvalidInputError, ShardwellError, UnavailableError
from shardwell.protocol.model import is_name, is_temporary, qualified, split_name
from shardwell.protocol.replies import Checkpoint
from shardwell.protocol.shard_requests import DescribeShard
from shardwell.transport.cluster import Cluster
from shardwell.transport.peer import Peer

_TIME_SUFFIX = "-########-######-###"  # of a scheduled save's name, where # is a digit
_PARTIAL_SUFFIX = "-partial"
_PARTIAL_STEM_MAX = 128 - len(_PARTIAL_SUFFIX + _TIME_SUFFIX)
_STARTUP_WAIT_SHARE = 0.1  # of the interval: the least wait, so that the other shards can start
_log = logging.getLogger("shardwell")


def is_scheduled(checkpoint: str, name: str) -> bool:
    """Return whether the schedule `name` saved `checkpoint`. Both may have a namespace."""
    bare, namespace = split_name(name)
    pattern = qualified(re.escape(bare) + _TIME_SUFFIX.replace("#", r"\d"), re.escape(namespace))
    return bool(re.fullmatch(pattern, checkpoint))


@dataclass(frozen=True)
class SaveSchedule:
    """The settings of scheduled saves, and the loop that takes them.

    If `channel` is set, every save is published to the channel of that name in its namespace.
    """

    every_s: float
    name: str
    keep: int
    channel: str | None = None

    def __post_init__(self) -> None:
        for name in filter(None, (self._next_name([]), self.channel)):
            if not is_name(name) or "@" in name:
                raise InvalidInputError(f"{name!r} is not a name: use up to 128 of A-Z a-z 0-9 _.-")

    async def run(
        self, cluster: Cluster, is_serving: Callable[[], bool], on_failure: Callable[[str], None]
    ) -> None:
        """Save at each interval until cancelled. `on_failure` gets each failure's error code."""
        wait_s = await self._first_wait_s(cluster.peers[0])
        while True:
            await asyncio.sleep(wait_s)
            wait_s = self.every_s
            for error in await self.save_all(cluster) if is_serving() else ():
                _log.error("a scheduled save failed: %s", error)
                on_failure(error.code)

    async def save_all(self, cluster: Cluster) -> list[ShardwellError]:
        """Save and publish every namespace that has tables, and return the failures.

        If a damaged table fails a namespace's save, its other tables are saved under a name of
        their own. So they are never served, and never push out a checkpoint that has that table.
        """
        coordinator, errors = cluster.peers[0], list[ShardwellError]()
        try:
            # Ask every shard, so that a table which only shard 0 has lost counts as a failure.
            shards = (await describe_cluster(cluster)).shards
            namespaces = {split_name(name).namespace for shard in shards for name in shard.tables}
            unsaved = await self.save_namespaces(coordinator, dict.fromkeys(namespaces), errors)
            healthy = {
                namespace: tables
                for namespace, error in unsaved.items()
                if (tables := await _tables_beside_damage(cluster, namespace, error))
            }
            name = self.name[:_PARTIAL_STEM_MAX] + _PARTIAL_SUFFIX
            partial = replace(self, name=name, channel=None)
            await partial.save_namespaces(coordinator, healthy, errors)
        except ShardwellError as error:
            errors.append(error)
        return errors

    async def save_namespaces(
        self,
        coordinator: Peer,
        tables: Mapping[str, list[str] | None],
        errors: list[ShardwellError],
    ) -> dict[str, ShardwellError]:
        """Save and publish each namespace's `tables`, and add the failures to `errors`.

        The store is listed once for all of them, and their oldest saves are deleted together.
        Return the error of each namespace that was not saved.
        """
        earlier = await self._earlier_saves(coordinator) if tables else {}
        saved, unsaved = list[str](), {}
        for namespace in sorted(tables):
            own_saves = earlier.get(namespace, [])
            name = qualified(self._next_name(own_saves), namespace)
            try:
                base = self._choose_base(own_saves)
                await coordinator.call(requests.Save(name, tables[namespace], base=base))
                saved.append(namespace)
                if self.channel is not None:
                    channel = qualified(self.channel, namespace)
                    await coordinator.call(requests.Publish(channel, name, is_scheduled=True))
            except ShardwellError as error:
                if error.code not in ("nothing_to_save", "channel_held"):
                    errors.append(error)
                    if saved[-1:] != [namespace]:
                        unsaved[namespace] = error
        if saved:
            pattern = self.name + _TIME_SUFFIX.replace("#", "[0-9]")
            prune = requests.Prune(pattern, self.keep, is_scheduled=True, namespaces=saved)
            try:
                await coordinator.call(prune)
            except ShardwellError as error:
                errors.append(error)
        return unsaved

    async def _first_wait_s(self, coordinator: Peer) -> float:
        """Return the rest of the interval since the last scheduled save in the store.

        Waiting a full interval after every start would never save a shard that restarts often.
        """
        with suppress(ShardwellError):
            if (await coordinator.call(DescribeShard())).tables:
                ages_s = [
                    (datetime.now(UTC) - saves[-1].created).total_seconds()
                    for saves in (await self._earlier_saves(coordinator)).values()
                ]
                remaining_s = self.every_s - max(0, min(ages_s, default=self.every_s))
                return max(remaining_s, _STARTUP_WAIT_SHARE * self.every_s)
        return self.every_s

    async def _earlier_saves(self, coordinator: Peer) -> dict[str, list[Checkpoint]]:
        """Return this schedule's saves in the store, oldest first, by namespace."""
        saves: dict[str, list[Checkpoint]] = {}
        listing = await coordinator.call(requests.ListCheckpoints())
        for checkpoint in sorted(listing.checkpoints, key=lambda checkpoint: checkpoint.name):
            bare, namespace = split_name(checkpoint.name)
            if is_scheduled(bare, self.name):
                saves.setdefault(namespace, []).append(checkpoint)
        return saves

    def _choose_base(self, earlier: list[Checkpoint]) -> str | None:
        """Return the base for the next incremental save, or None for a full one.

        Saves alternate between two chains that share no piece, so damage to one leaves the other
        loadable. With `keep` of 1, there can be only one chain.
        """
        roots = [checkpoint.root or checkpoint.name for checkpoint in earlier]
        other_chains = [
            checkpoint for checkpoint, root in zip(earlier, roots, strict=True) if root != roots[-1]
        ]
        candidates = earlier if self.keep == 1 else other_chains
        return candidates[-1].name if candidates else None

    def _next_name(self, earlier: list[Checkpoint]) -> str:
        """Return a name with the time, which sorts after `earlier` even if the clock went back.

        Pruning, serving and resuming all take the order of scheduled saves from their names.
        """
        timestamp = int(f"{datetime.now(UTC):%Y%m%d%H%M%S%f}"[:-3])
        if earlier:
            suffix = split_name(earlier[-1].name).bare.removeprefix(self.name)
            timestamp = max(timestamp, int(suffix.replace("-", "")) + 1)
        digits = str(timestamp)
        return f"{self.name}-{digits[:8]}-{digits[8:14]}-{digits[14:]}"


async def _tables_beside_damage(
    cluster: Cluster, namespace: str, error: ShardwellError
) -> list[str]:
    """Return a namespace's healthy tables, or none if no table is to blame for a save's `error`."""
    if isinstance(error, UnavailableError):  # asking again would only wait for that shard again
        return []
    # Described after the save, which may have been the first to read a damaged block.
    tables = (await describe_cluster(cluster, namespace=namespace)).tables
    damaged = {name for name, stats in tables.items() if stats.problem or name == error.table}
    return [name for name in tables if damaged and not (name in damaged or is_temporary(name))]
