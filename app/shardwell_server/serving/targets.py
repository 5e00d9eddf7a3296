"""What a read-only shard is to serve. While nothing changes, a look costs the store one request."""

import math
import time
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from shardwell.protocol.errors import CheckpointError, NotFoundError
from shardwell.protocol.model import is_temporary
from shardwell_server.checkpoints import channels, library
from shardwell_server.checkpoints.contents import Contents
from shardwell_server.checkpoints.manifest import Manifest, checksum
from shardwell_server.cluster.schedule import is_scheduled
from shardwell_server.stores.store import Store

_REREAD_S = 50.0  # for what a writer did not announce, or replaced outside the line


class Target(NamedTuple):
    """`sources` has, for each table, the checkpoint that it comes from.

    Shards that serve targets of one `id` give the same answers. It starts with the newest's folder.
    """

    id: str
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
            if self._target is not None:
                detail = f"channel {self._channel!r} has gone from the store, or the store has gone"
                raise NotFoundError(detail, "checkpoint_not_found")
            return None
        release, known = releases[-1], self._target and self._target.newest
        if not known or (known.name, known.manifest.save_id) != (release.name, release.save_id):
            contents = Contents.of(self._store, release.name)
            if contents.manifest.save_id != release.save_id:
                raise CheckpointError(
                    f"checkpoint {release.name!r} is not the one that was published"
                )
            self._target = Target(contents.folder, contents, _tables_of(contents))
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
        found = self._manifests(names.difference(scheduled))
        self._strangers |= found.keys() - _built_on(self._name, found)
        latest = (self._manifests([name]) for name in reversed(scheduled))
        found |= next(filter(None, latest), {})
        line = [
            Contents(self._store, *each) for each in found.items() if each[0] not in self._strangers
        ]
        return sorted(line, key=lambda each: each.manifest.created)

    def _manifests(self, names: Iterable[str]) -> dict[str, Manifest]:
        """A store that fails must not pass for one from which the newest was deleted."""
        found, unreadable = library.read_all(self._store, names)
        for error in unreadable.values():
            if error.code == "store_failed":
                raise error
        return found

    def _next(self, line: list[Contents]) -> Target:
        """A save with a base may be of only some tables, so the others come from earlier ones."""
        newest, whole, stored = line[-1], None, dict[str, Contents]()
        for contents in line:
            if contents.manifest.base is None or is_scheduled(contents.name, self._name):
                whole, stored = contents, {}
            stored |= _tables_of(contents)
        sources, names = dict(stored), {each.name for each in line}
        # What is served stays if a partial save has replaced it, or if nothing else has the table.
        for table, served in self._target.sources.items() if self._target else ():
            other = stored.get(table)
            if not (_is_newer(served, newest) or (whole and _is_newer(whole, served))) and (
                other is None or (served.name in names and _is_newer(served, other))
            ):
                sources[table] = served
        others = sorted({sources[table].folder for table in stored} - {newest.folder})
        suffix = f"/{checksum(map(str.encode, others))}" if others else ""
        return Target(newest.folder + suffix, newest, sources)


def _built_on(first: str, found: dict[str, Manifest]) -> set[str]:
    """With `first` itself. If that has a base of its own, it is not the others' root."""
    line, size = {first}, 0
    while size < (size := len(line)):
        line |= {
            name
            for name, each in found.items()
            if not line.isdisjoint([each.root, each.base, *(own.name for own in each.layers)])
            # A name from long ago may since have been given to another model.
            or any(
                own not in found or found[own].root == each.root
                for own in line.intersection(each.ancestors)
            )
        }
    return line


def _is_newer(one: Contents, other: Contents) -> bool:
    return one.manifest.created > other.manifest.created


def _tables_of(contents: Contents) -> dict[str, Contents]:
    return {table: contents for table in contents.manifest.tables if not is_temporary(table)}
