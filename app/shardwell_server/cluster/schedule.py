"""Saves of each namespace at a fixed interval, of which the last few are kept."""

import asyncio
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from shardwell.cluster.catalog import survey
from shardwell.network.cluster import Cluster
from shardwell.network.peer import Peer
from shardwell.protocol import requests
from shardwell.protocol.errors import InvalidInputError, ShardwellError
from shardwell.protocol.model import is_name, qualified, split_name
from shardwell.protocol.replies import Checkpoint
from shardwell.protocol.shard_requests import DescribeShard

_TIME = "-########-######-###"
_LOSS_FACTOR = 4
_SETTLING_SHARE = 0.1  # of the interval, for the other shards to start in
_log = logging.getLogger("shardwell")


def is_scheduled(checkpoint: str, name: str) -> bool:
    """Whether a schedule of this name saved it. Both may have a namespace."""
    bare, namespace = split_name(name)
    pattern = qualified(re.escape(bare) + _TIME.replace("#", r"\d"), re.escape(namespace))
    return bool(re.fullmatch(pattern, checkpoint))


@dataclass(frozen=True)
class Schedule:
    """With a `channel`, each save is published there, in its own namespace."""

    every_s: float
    name: str
    keep: int
    channel: str | None = None

    def __post_init__(self) -> None:
        for name in filter(None, (self._next_name(), self.channel)):
            if not is_name(name) or "@" in name:
                raise InvalidInputError(f"{name!r} is not a name: use up to 128 of A-Z a-z 0-9 _.-")

    async def run(
        self, cluster: Cluster, is_serving: Callable[[], bool], on_failure: Callable[[str], None]
    ) -> None:
        @contextmanager
        def reported() -> Iterator[None]:
            try:
                yield
            except ShardwellError as error:
                if error.code not in ("nothing_to_save", "channel_held"):
                    _log.error("a scheduled save failed: %s", error)
                    on_failure(error.code)

        coordinator = cluster.peers[0]
        wait_s = await self._first_wait_s(coordinator)
        while True:
            await asyncio.sleep(wait_s)
            wait_s = self.every_s
            with reported():
                # Shard 0 may have lost its tables, which is a failure if the others have not.
                shards = (await survey(cluster)).shards if is_serving() else []
                for namespace in sorted({split_name(t)[1] for each in shards for t in each.tables}):
                    with reported():
                        if is_serving():
                            await self._save(coordinator, namespace)

    async def _first_wait_s(self, coordinator: Peer) -> float:
        """A shard that keeps restarting with its tables must still come to save them."""
        with suppress(ShardwellError):
            if (await coordinator.call(DescribeShard())).tables:
                ages_s = [
                    (datetime.now(UTC) - each.created).total_seconds()
                    for each in (await coordinator.call(requests.ListCheckpoints())).checkpoints
                    if is_scheduled(split_name(each.name)[0], self.name)
                ]
                left_s = self.every_s - max(0, min(ages_s, default=self.every_s))
                return max(left_s, _SETTLING_SHARE * self.every_s)
        return self.every_s

    async def _save(self, coordinator: Peer, namespace: str) -> None:
        listed = (await coordinator.call(requests.ListCheckpoints())).checkpoints
        own = [each for each in listed if is_scheduled(each.name, qualified(self.name, namespace))]
        name = qualified(self._next_name(), namespace)
        saved = await coordinator.call(requests.Save(name, base=self._base(own)))
        # A model that has suddenly lost most of its rows does not push the last full one out.
        larger = [each.name for each in own if _rows(each) > _LOSS_FACTOR * _rows(saved)]
        pattern = qualified(self.name + _TIME.replace("#", "[0-9]"), namespace)
        prune = requests.Prune(pattern, self.keep, dry_run=True, is_scheduled=True)
        for old in (await coordinator.call(prune)).names:
            if old not in larger[-1:]:
                await coordinator.call(requests.DeleteCheckpoint(old))
        if self.channel is not None:
            await coordinator.call(requests.Publish(qualified(self.channel, namespace), name, True))

    def _base(self, earlier: list[Checkpoint]) -> str | None:
        """Two lines take turns and share no piece, so that damage to one leaves the other."""
        lines = [each.root or each.name for each in earlier]
        others = [each for each, line in zip(earlier, lines, strict=True) if line != lines[-1]]
        candidates = earlier if self.keep == 1 else others
        return candidates[-1].name if candidates else None

    def _next_name(self) -> str:
        return f"{self.name}-{datetime.now(UTC):%Y%m%d-%H%M%S-%f}"[:-3]


def _rows(checkpoint: Checkpoint) -> int:
    return sum(checkpoint.tables.values())
