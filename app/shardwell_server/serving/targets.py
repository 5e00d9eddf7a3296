"""Decides which checkpoint a read-only shard should serve, by polling the store.

While nothing changes, a poll costs one request to the store.
"""

import math
import time
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from shardwell.protocol.errors import CheckpointError, NotFoundError
from shardwell.protocol.model import is_temporary, split_name
from shardwell_server.checkpoints import channels, kept, repository
from shardwell_server.checkpoints.manifest import Manifest, checksum
from shardwell_server.checkpoints.reader import CheckpointReader
from shardwell_server.coordinator.schedule import is_scheduled
from shardwell_server.stores.store import CheckpointStore

# Everything is re-read at this interval. That catches a writer that did not update the change
# marker, and an unrelated checkpoint that was replaced by a related one.
_REREAD_S = 50.0


class ServingTarget(NamedTuple):
    """A model to serve. `sources` maps each table to the checkpoint that supplies it.

    Shards whose targets have the same `id` give the same answers. The id starts with the folder of
    `newest`.
    """

    id: str
    newest: CheckpointReader
    sources: dict[str, CheckpointReader]


class TargetSource(Protocol):
    def poll(self) -> ServingTarget | None:
        """Return the model to serve now, or None if there is none yet. This blocks."""


class ChannelSource:
    """Serves exactly the current release of a channel."""

    def __init__(self, store: CheckpointStore, channel: str) -> None:
        self._store = store
        self._channel = channel
        self._target: ServingTarget | None = None

    def poll(self) -> ServingTarget | None:
        if not (releases := channels.read(self._store, self._channel).releases):
            if self._target is not None:
                detail = f"channel {self._channel!r} has gone from the store, or the store has gone"
                raise NotFoundError(detail, "checkpoint_not_found")
            return None
        release, current = releases[-1], self._target and self._target.newest
        if not current or (current.name, current.manifest.save_id) != (
            release.name,
            release.save_id,
        ):
            reader = CheckpointReader.of(self._store, release.name)
            if reader.manifest.save_id != release.save_id:
                raise CheckpointError(
                    f"checkpoint {release.name!r} is not the one that was published"
                )
            self._target = ServingTarget(reader.folder, reader, _tables_of(reader))
        return self._target


class CheckpointChainSource:
    """Serves the newest checkpoint of a chain.

    The chain consists of the checkpoint `name`, its scheduled saves, and the checkpoints built on
    it.
    """

    def __init__(self, store: CheckpointStore, name: str) -> None:
        self._store = store
        self._name = name
        self._target: ServingTarget | None = None
        self._change_marker: bytes | None = None
        self._unrelated: set[str] = set()
        self._read_at = -math.inf

    def poll(self) -> ServingTarget | None:
        change = repository.change_marker(self._store)
        is_due = time.monotonic() - self._read_at > _REREAD_S
        if is_due:
            self._unrelated, self._read_at = set(), time.monotonic()
        if is_due or change is None or change != self._change_marker:
            self._change_marker = None  # if the read fails, the next poll repeats it
            if chain := self._read_chain():
                self._target = self._choose_target(chain)
            elif self._target is not None:
                raise NotFoundError(f"{self._name!r} has been deleted", "checkpoint_not_found")
            self._change_marker = change
        return self._target

    def _read_chain(self) -> list[CheckpointReader]:
        """Return the chain's checkpoints, oldest first.

        Scheduled saves hold all tables, so only the last readable one is included.
        """
        namespace, stored = split_name(self._name).namespace, repository.list_names(self._store)
        names = {name for name in stored if split_name(name).namespace == namespace}
        names -= self._unrelated
        scheduled = sorted(name for name in names if is_scheduled(name, self._name))
        manifests = self._manifests(names.difference(scheduled))
        self._unrelated |= manifests.keys() - _built_on(self._name, manifests)
        latest = (self._manifests([name]) for name in reversed(scheduled))
        manifests |= next(filter(None, latest), {})
        chain = [
            CheckpointReader(self._store, name, manifest)
            for name, manifest in manifests.items()
            if name not in self._unrelated
        ]
        chain.sort(key=lambda reader: (reader.manifest.created, not kept.is_kept(reader.name)))
        # A kept checkpoint may supply the tables that a partial save lacks, but it has been
        # replaced, so it is never served as the newest.
        while chain and kept.is_kept(chain[-1].name) and chain[-1].name != self._name:
            chain.pop()
        return chain

    def _manifests(self, names: Iterable[str]) -> dict[str, Manifest]:
        """Read these manifests, skipping damaged ones.

        A store failure raises, because it must not be mistaken for the deletion of the newest
        checkpoint.
        """
        manifests, unreadable = repository.read_all(self._store, names)
        for error in unreadable.values():
            if error.code == "store_failed":
                raise error
        return manifests

    def _choose_target(self, chain: list[CheckpointReader]) -> ServingTarget:
        """Choose the checkpoint that supplies each table.

        An incremental save may hold only some tables, so the others come from earlier saves, back
        to the last full one.
        """
        newest, last_full, stored = chain[-1], None, dict[str, CheckpointReader]()
        for reader in chain:
            if reader.manifest.base is None or is_scheduled(reader.name, self._name):
                last_full, stored = reader, {}
            stored |= _tables_of(reader)
        sources, names = dict(stored), {reader.name for reader in chain}
        # Keep serving a table from its present source if a partial save has overwritten that
        # checkpoint, or if no stored checkpoint has the table. A newer full save, or the deletion
        # of the newest saves, ends that.
        for table, served in self._target.sources.items() if self._target else ():
            other = stored.get(table)
            if not (_is_newer(served, newest) or (last_full and _is_newer(last_full, served))) and (
                other is None or (served.name in names and _is_newer(served, other))
            ):
                sources[table] = served
        others = sorted({sources[table].folder for table in stored} - {newest.folder})
        suffix = f"/{checksum(map(str.encode, others))}" if others else ""
        return ServingTarget(newest.folder + suffix, newest, sources)


def _built_on(first: str, manifests: dict[str, Manifest]) -> set[str]:
    """Return `first` and the names of the checkpoints that are built on it, at any depth.

    Comparing roots is not enough, because `first` may have a base itself. Checkpoints that a save
    kept from the chain belong to it, but those based on a kept one do not.
    """
    chain, size = {first}, 0
    while size < (size := len(chain)):
        chain |= {
            name
            for name, manifest in manifests.items()
            if not kept.is_kept(name) and _descends_from(chain, manifest, manifests)
        }
    return chain | {
        name
        for name, manifest in manifests.items()
        if kept.is_kept(name)
        and any(folder.partition("/")[0] in chain for folder in manifest.folders(name))
    }


def _descends_from(chain: set[str], manifest: Manifest, stored: dict[str, Manifest]) -> bool:
    bases = [manifest.root, manifest.base, *(layer.name for layer in manifest.layers)]
    # A distant ancestor's name may since have been reused for another model, so compare the roots.
    return not chain.isdisjoint(bases) or any(
        name not in stored or stored[name].root == manifest.root
        for name in chain.intersection(manifest.ancestors)
    )


def _is_newer(one: CheckpointReader, other: CheckpointReader) -> bool:
    return one.manifest.created > other.manifest.created


def _tables_of(reader: CheckpointReader) -> dict[str, CheckpointReader]:
    return {table: reader for table in reader.manifest.tables if not is_temporary(table)}
