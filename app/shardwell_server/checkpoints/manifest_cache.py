"""Remembers what a store's manifests say, so that each is read only when it has changed.

Every method blocks, and may be called from any thread.
"""

import threading
from collections.abc import Callable
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

import orjson

from shardwell.protocol.errors import CheckpointError
from shardwell.protocol.replies import Checkpoint, Checkpoints
from shardwell_server.checkpoints import change_log, repository
from shardwell_server.checkpoints.manifest import Manifest
from shardwell_server.stores.store import CheckpointStore

T = TypeVar("T")
IsWanted = Callable[[str], bool]

_DELETED_RECHECKS = 4  # in each listing, in case the change log has missed a save
_CACHED_METADATA_BYTES_MAX = 16 << 10


class StoredCheckpoints(NamedTuple, Generic[T]):
    readable: dict[str, T]
    unreadable: dict[str, CheckpointError]


class ManifestCache(Generic[T]):
    """Holds what `extract` takes from each manifest, since a manifest may take megabytes."""

    def __init__(self, extract: Callable[[str, Manifest], T]) -> None:
        self._extract = extract
        self._entries: dict[str, tuple[str, T | CheckpointError]] = {}  # with the file's signature
        # A deleted checkpoint's name stays listed for as long as later ones build on its pieces.
        self._deleted: dict[str, None] = {}  # the least recently checked first
        self._unchecked: set[str] = set()  # the change log has named these since they were checked
        self._log: bytes | None = None
        self._lock = threading.Lock()

    def list(self, store: CheckpointStore, is_wanted: IsWanted) -> StoredCheckpoints[T]:
        """List the store, and return the wanted checkpoints. No other manifest is looked at."""
        with self._lock:
            stored = set(repository.list_names(store))
            self._entries = {name: entry for name, entry in self._entries.items() if name in stored}
            self._deleted = {name: None for name in self._deleted if name in stored}
            self._unchecked &= stored
            if names := set(filter(is_wanted, stored)):
                self._follow_log(store)
            rechecked = islice(filter(names.__contains__, self._deleted), _DELETED_RECHECKS)
            skipped = self._deleted.keys() - self._unchecked - set(rechecked)
            for name in sorted(names - skipped):
                self._check(store, name)
            return self._checkpoints(is_wanted)

    def list_if_changed(
        self, store: CheckpointStore, is_wanted: IsWanted
    ) -> StoredCheckpoints[T] | None:
        """Like `list`, but rely on the change log. Return None if no wanted one has changed."""
        with self._lock:
            if self._follow_log(store):
                self._unchecked = set(filter(is_wanted, self._unchecked))
                names = sorted(self._unchecked)
                for name in names:
                    self._check(store, name)
                return self._checkpoints(is_wanted) if names else None
        return self.list(store, is_wanted)

    def evict(self, name: str) -> None:
        with self._lock:
            self._entries.pop(name, None)

    def _follow_log(self, store: CheckpointStore) -> bool:
        """Note the names that were logged since the last call. Return whether none was missed."""
        log = change_log.read(store)
        names = change_log.names_between(self._log, log)
        self._unchecked |= self._deleted.keys() if names is None else names
        self._log = log
        return names is not None

    def _check(self, store: CheckpointStore, name: str) -> None:
        """Bring one entry up to date. A failure of the store raises."""
        signature = store.signature(repository.manifest_key(name))
        if signature is None:
            if self._entries.pop(name, None) is not None or name in self._deleted:
                self._deleted.pop(name, None)
                self._deleted[name] = None
        elif name not in self._entries or self._entries[name][0] != signature:
            self._deleted.pop(name, None)
            self._entries.pop(name, None)
            readable, unreadable = repository.read_all(store, [name])
            if name in readable:
                self._entries[name] = signature, self._extract(name, readable[name])
            elif (error := unreadable.get(name)) is not None:
                # A read that failed is repeated, since no signature is empty.
                remembered = "" if error.code == "store_failed" else signature
                self._entries[name] = remembered, CheckpointError(error.detail, error.code)
        self._unchecked.discard(name)

    def _checkpoints(self, is_wanted: IsWanted) -> StoredCheckpoints[T]:
        checkpoints = StoredCheckpoints[T]({}, {})
        for name in filter(is_wanted, self._entries):
            if isinstance(value := self._entries[name][1], CheckpointError):
                checkpoints.unreadable[name] = value
            else:
                checkpoints.readable[name] = value
        return checkpoints


class CheckpointLister:
    """Lists one store's checkpoints."""

    def __init__(self) -> None:
        self._cache = ManifestCache[Checkpoint](lambda name, manifest: manifest.summary(name))

    def list(self, store: CheckpointStore, is_wanted: IsWanted) -> Checkpoints:
        """Summarize the checkpoints whose names are wanted, oldest first."""
        summaries, errors = self._cache.list(store, is_wanted)
        for name, summary in summaries.items():
            if len(orjson.dumps(summary.metadata)) > _CACHED_METADATA_BYTES_MAX:
                self._cache.evict(name)
        return Checkpoints(
            sorted(summaries.values(), key=lambda summary: (summary.created, summary.name)),
            {name: error.detail for name, error in sorted(errors.items())},
        )
