"""Decides which checkpoint a read-only shard should serve.

Each source depends on one small file in the store, which the follower watches. While nothing
changes, a poll costs one request. Otherwise it reads only the manifests that have changed.
"""

import math
import sys
import time
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple, Protocol

from shardwell.protocol.errors import CheckpointError, NotFoundError
from shardwell.protocol.model import is_temporary, split_name
from shardwell_server.checkpoints import change_log, channels, kept
from shardwell_server.checkpoints.manifest import Manifest, checksum
from shardwell_server.checkpoints.manifest_cache import ManifestCache
from shardwell_server.checkpoints.reader import CheckpointReader
from shardwell_server.coordinator.schedule import is_scheduled
from shardwell_server.stores.store import CheckpointStore
from shardwell_server.stores.watch import FileWatch

_LIST_EVERY_S = 50.0  # which finds the saves that the store's change log has missed


class ServingTarget(NamedTuple):
    """A model to serve. `sources` maps each table to the checkpoint that supplies it.

    Shards whose targets have the same `id` give the same answers. The id starts with the folder of
    `newest`.
    """

    id: str
    newest: CheckpointReader
    sources: dict[str, CheckpointReader]


class TargetSource(Protocol):
    watch: FileWatch  # of the file that changes when `poll` may return another target

    def poll(self) -> ServingTarget | None:
        """Return the model to serve now, or None if there is none yet. This blocks."""

    def invalidate(self) -> None:
        """Make the next poll read the target's manifest again, as a purge may have rewritten it."""


class ChannelSource:
    """Serves exactly the current release of a channel."""

    def __init__(self, store: CheckpointStore, channel: str) -> None:
        self._store = store
        self._channel = channel
        self._target: ServingTarget | None = None
        self._is_stale = False
        self.watch = FileWatch(store, channels.key_of(channel))

    def invalidate(self) -> None:
        self._is_stale = True

    def poll(self) -> ServingTarget | None:
        if not (releases := channels.read(self._store, self._channel).releases):
            if self._target is not None:
                detail = f"channel {self._channel!r} has gone from the store, or the store has gone"
                raise NotFoundError(detail, "checkpoint_not_found")
            return None
        release = releases[-1]
        if (
            self._is_stale
            or not self._target
            or self._target.id != f"{release.name}/{release.save_id}"
        ):
            reader = CheckpointReader.of(self._store, release.name)
            if reader.manifest.save_id != release.save_id:
                raise CheckpointError(
                    f"checkpoint {release.name!r} is not the one that was published"
                )
            self._target = ServingTarget(
                reader.folder, reader, dict.fromkeys(_tables_of(reader.manifest), reader)
            )
            self._is_stale = False
        return self._target


@dataclass(frozen=True, eq=False)
class _Lineage:
    """What places a checkpoint in a chain. It is built on each of its `parents`."""

    name: str
    created: datetime
    has_base: bool
    root: str | None
    parents: tuple[str, ...]
    ancestors: tuple[str, ...]
    tables: tuple[str, ...]


class CheckpointChainSource:
    """Serves the newest checkpoint of a chain.

    The chain consists of the checkpoint `name`, its scheduled saves, and the checkpoints built on
    it.
    """

    def __init__(self, store: CheckpointStore, name: str) -> None:
        self._store = store
        self._name = name
        self._target: ServingTarget | None = None
        self._lineages = ManifestCache(self._lineage_of)
        self._readers: dict[_Lineage, CheckpointReader] = {}  # of the target's checkpoints
        self._listed_at = -math.inf
        self.watch = FileWatch(store, change_log.KEY)

    def invalidate(self) -> None:
        self._listed_at = -math.inf

    def poll(self) -> ServingTarget | None:
        listed_at, self._listed_at = self._listed_at, -math.inf  # a failure leaves it so
        if time.monotonic() - listed_at > _LIST_EVERY_S:
            listed_at, stored = time.monotonic(), self._lineages.list(self._store, self._is_visible)
        elif (changed := self._lineages.list_if_changed(self._store, self._is_visible)) is None:
            self._listed_at = listed_at
            return self._target
        else:
            stored = changed
        for error in stored.unreadable.values():
            if error.code == "store_failed":  # it must not pass for the deletion of the newest
                raise CheckpointError(error.detail, error.code)
        if chain := self._chain_in(stored.readable):
            self._target = self._choose_target(chain)
        elif self._target is not None:
            raise NotFoundError(f"{self._name!r} has been deleted", "checkpoint_not_found")
        self._listed_at = listed_at
        return self._target

    def _is_visible(self, name: str) -> bool:
        return split_name(name).namespace == split_name(self._name).namespace

    def _lineage_of(self, name: str, manifest: Manifest) -> _Lineage:
        if kept.is_kept(name):
            parents = [folder.partition("/")[0] for folder in manifest.folders(name)]
        else:
            parents = [*filter(None, [manifest.root, manifest.base])]
            parents += [layer.name for layer in manifest.layers]
        ancestors = manifest.ancestors
        if self._name in parents:  # as for most saves, and the lists may be long
            parents, ancestors = [self._name], []
        return _Lineage(
            name,
            manifest.created,
            manifest.base is not None,
            manifest.root,
            *(
                tuple(map(sys.intern, names))
                for names in (parents, ancestors, _tables_of(manifest))
            ),
        )

    def _chain_in(self, stored: dict[str, _Lineage]) -> list[_Lineage]:
        """Return the chain's checkpoints, oldest first.

        Scheduled saves hold all tables, so only the last readable one is included.
        """
        scheduled = {name for name in stored if is_scheduled(name, self._name)}
        others = {name: lineage for name, lineage in stored.items() if name not in scheduled}
        names = (_built_on(self._name, others) & others.keys()).union(sorted(scheduled)[-1:])
        chain = [stored[name] for name in sorted(names)]
        chain.sort(key=lambda lineage: (lineage.created, not kept.is_kept(lineage.name)))
        # A kept checkpoint may supply the tables that a partial save lacks, but it has been
        # replaced, so it is never served as the newest.
        while chain and kept.is_kept(chain[-1].name) and chain[-1].name != self._name:
            chain.pop()
        return chain

    def _choose_target(self, chain: list[_Lineage]) -> ServingTarget:
        """Choose the checkpoint that supplies each table.

        An incremental save may hold only some tables, so the others come from earlier saves, back
        to the last full one.
        """
        last_full, suppliers = None, dict[str, _Lineage]()
        for lineage in reversed(chain):
            suppliers = dict.fromkeys(lineage.tables, lineage) | suppliers
            if not lineage.has_base or is_scheduled(lineage.name, self._name):
                last_full = lineage
                break
        self._readers = {
            lineage: self._readers.get(lineage) or CheckpointReader.of(self._store, lineage.name)
            for lineage in {chain[-1], *suppliers.values()}
        }
        newest, names = self._readers[chain[-1]], {lineage.name for lineage in chain}
        stored = {table: self._readers[lineage] for table, lineage in suppliers.items()}
        if any(table not in reader.manifest.tables for table, reader in stored.items()):
            raise CheckpointError("a checkpoint was replaced while it was read", "store_failed")
        sources = dict(stored)
        # Keep serving a table from its present source if a partial save has overwritten that
        # checkpoint, or if no stored checkpoint has the table. A newer full save, or the deletion
        # of the newest saves, ends that.
        for table, served in self._target.sources.items() if self._target else ():
            other = stored.get(table)
            is_superseded = last_full is not None and last_full.created > served.manifest.created
            if not (_is_newer(served, newest) or is_superseded) and (
                other is None or (served.name in names and _is_newer(served, other))
            ):
                sources[table] = served
        others = sorted({sources[table].folder for table in stored} - {newest.folder})
        suffix = f"/{checksum(map(str.encode, others))}" if others else ""
        return ServingTarget(newest.folder + suffix, newest, sources)


def _built_on(first: str, stored: dict[str, _Lineage]) -> set[str]:
    """Return `first` and the names of the checkpoints that are built on it, at any depth.

    Comparing roots is not enough, because `first` may have a base itself. Checkpoints that a save
    kept from the chain belong to it, but those based on a kept one do not.
    """
    kept_names = set(filter(kept.is_kept, stored))
    chain, size = {first}, 0
    while size < (size := len(chain)):
        candidates = stored.keys() - kept_names - chain
        chain |= {name for name in candidates if _descends_from(chain, stored[name], stored)}
    return chain | {name for name in kept_names if not chain.isdisjoint(stored[name].parents)}


def _descends_from(chain: set[str], lineage: _Lineage, stored: dict[str, _Lineage]) -> bool:
    # A distant ancestor's name may since have been reused for another model, so compare the roots.
    return not chain.isdisjoint(lineage.parents) or any(
        name not in stored or stored[name].root == lineage.root
        for name in chain.intersection(lineage.ancestors)
    )


def _is_newer(one: CheckpointReader, other: CheckpointReader) -> bool:
    return one.manifest.created > other.manifest.created


def _tables_of(manifest: Manifest) -> list[str]:
    return [table for table in manifest.tables if not is_temporary(table)]
