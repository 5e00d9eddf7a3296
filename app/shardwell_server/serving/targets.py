"""What a read-only shard is to serve. While nothing changes, a look costs the store one request."""

import math
import time
from typing import NamedTuple, Protocol

from shardwell.protocol.errors import CheckpointError, NotFoundError
from shardwell.protocol.model import is_temporary
from shardwell_server.checkpoints import channels, library
from shardwell_server.checkpoints.contents import Contents
from shardwell_server.cluster.schedule import is_scheduled
from shardwell_server.stores.store import Store

_REREAD_S = 50.0  # for what a writer did not announce, or replaced outside the line


class Target(NamedTuple):
    """`sources` has, for each table, the checkpoint that it comes from."""

    newest: Contents
    sources: dict[str, Contents]


class Targets(Protocol):
    def look(self) -> Target | None:
        """It blocks. None means that there is nothing to serve yet."""


class Published:
    """Exactly the release that is in force on a channel."""

    def __init__(self, store: Store, channel: str) -> None:
        self._store = store
        self._channel = channel
        self._target: Target | None = None

    def look(self) -> Target | None:
        if not (releases := channels.read(self._store, self._channel).releases):
            return self._target
        release, known = releases[-1], self._target and self._target.newest
        if not known or (known.name, known.manifest.save_id) != (release.name, release.save_id):
            contents = Contents.of(self._store, release.name)
            if contents.manifest.save_id != release.save_id:
                raise CheckpointError(
                    f"checkpoint {release.name!r} is not the one that was published"
                )
            self._target = Target(contents, _tables_of(contents))
        return self._target


class Followed:
    """The newest of a line: the checkpoints of a name, of its schedule, or built on it."""

    def __init__(self, store: Store, name: str) -> None:
        self._store = store
        self._name = name
        self._target: Target | None = None
        self._change: bytes | None = None
        self._strangers: set[str] = set()
        self._read_at = -math.inf

    def look(self) -> Target | None:
        change, is_due = (
            library.last_change(self._store),
            time.monotonic() - self._read_at > _REREAD_S,
        )
        if is_due:
            self._strangers, self._read_at = set(), time.monotonic()
        if is_due or change is None or change != self._change:
            self._change = None  # until it has all been read
            if line := self._line():
                self._target = self._next(line)
            elif self._target is not None:
                raise NotFoundError(f"{self._name!r} has been deleted", "checkpoint_not_found")
            self._change = change
        return self._target

    def _line(self) -> list[Contents]:
        """Oldest first. Of scheduled saves, which hold all tables, only the last matters."""
        names = set(library.names(self._store)) - self._strangers
        scheduled = sorted(name for name in names if is_scheduled(name, self._name))
        found, _ = library.read_all(self._store, names.difference(scheduled))
        self._strangers |= {
            name for name, each in found.items() if self._name not in (name, each.root)
        }
        latest = (library.read_all(self._store, [name])[0] for name in reversed(scheduled))
        found |= next(filter(None, latest), {})
        line = [
            Contents(self._store, *each) for each in found.items() if each[0] not in self._strangers
        ]
        return sorted(line, key=lambda each: each.manifest.created)

    def _next(self, line: list[Contents]) -> Target:
        sources, served = {}, self._target
        if served is not None and line[-1].manifest.created >= served.newest.manifest.created:
            sources = dict(served.sources)  # some may by now be in no checkpoint
            line = [each for each in line if each.manifest.created > served.newest.manifest.created]
            if not line:
                return served
        for contents in line:
            if contents.manifest.base is None or is_scheduled(contents.name, self._name):
                sources = {}  # any other may be of only some tables
            sources |= _tables_of(contents)
        return Target(line[-1], sources)


def _tables_of(contents: Contents) -> dict[str, Contents]:
    return {table: contents for table in contents.manifest.tables if not is_temporary(table)}
