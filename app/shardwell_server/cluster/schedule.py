"""Saves at a fixed interval, of which the last few are kept."""

import asyncio
import logging
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from shardwell.network.peer import Peer
from shardwell.protocol import requests
from shardwell.protocol.errors import NotFoundError, ShardwellError

_log = logging.getLogger("shardwell")


def is_scheduled(checkpoint: str, name: str) -> bool:
    """Whether a schedule of this name saved it."""
    return bool(re.fullmatch(rf"{re.escape(name)}-\d{{8}}-\d{{6}}-\d{{3}}", checkpoint))


@dataclass(frozen=True)
class Schedule:
    every_s: float
    name: str
    keep: int

    def __post_init__(self) -> None:
        requests.Save(self._next_name())  # the time must fit in a name too

    async def run(self, coordinator: Peer, is_serving: Callable[[], bool]) -> None:
        while True:
            await asyncio.sleep(self.every_s)
            try:
                if is_serving():
                    await self._save(coordinator)
            except ShardwellError as error:
                if error.code != "nothing_to_save":
                    _log.error("a scheduled save failed: %s", error)

    async def _save(self, coordinator: Peer) -> None:
        listed = (await coordinator.call(requests.ListCheckpoints())).checkpoints
        own = [each for each in listed if is_scheduled(each.name, self.name)]
        name = self._next_name()
        saved = await coordinator.call(requests.Save(name, base=own[-1].name if own else None))
        # After every shard has lost its rows, new saves must not push out the last good one.
        largest = max([saved, *own], key=lambda each: sum(each.tables.values()))
        is_precious = sum(largest.tables.values()) > 4 * sum(saved.tables.values())
        for old in own[: max(0, len(own) + 1 - self.keep)]:
            if not (is_precious and old is largest):
                with suppress(NotFoundError):
                    await coordinator.call(requests.DeleteCheckpoint(old.name))

    def _next_name(self) -> str:
        return f"{self.name}-{datetime.now(UTC):%Y%m%d-%H%M%S-%f}"[:-3]
