"""Saves of each namespace at a fixed interval, of which the last few are kept."""

import asyncio
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime

from shardwell.network.peer import Peer
from shardwell.protocol import requests
from shardwell.protocol.errors import InvalidInputError, ShardwellError
from shardwell.protocol.model import is_name, qualified, split_name
from shardwell.protocol.replies import Checkpoint
from shardwell.protocol.shard_requests import DescribeShard

_TIME = "-########-######-###"
_LOSS_FACTOR = 4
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
        self, coordinator: Peer, is_serving: Callable[[], bool], on_failure: Callable[[str], None]
    ) -> None:
        @contextmanager
        def reported() -> Iterator[None]:
            try:
                yield
            except ShardwellError as error:
                if error.code not in ("nothing_to_save", "channel_held"):
                    _log.error("a scheduled save failed: %s", error)
                    on_failure(error.code)

        while True:
            await asyncio.sleep(self.every_s)
            with reported():
                tables = (await coordinator.call(DescribeShard())).tables if is_serving() else {}
                # Shard 0 may have lost its tables, which is a failure if the others have not.
                for namespace in sorted({"", *(split_name(name)[1] for name in tables)}):
                    with reported():
                        if is_serving():
                            await self._save(coordinator, namespace)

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
