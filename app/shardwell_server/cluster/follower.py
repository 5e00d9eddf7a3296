"""Keeps a read-only shard at the latest of a line of checkpoints, with weights only."""

import asyncio
import logging
import time
from collections import defaultdict
from datetime import UTC, datetime

from shardwell.protocol import shard_requests
from shardwell.protocol.errors import ShardwellError
from shardwell.protocol.model import STATE_PREFIX
from shardwell.protocol.optimizers import Sum
from shardwell.protocol.replies import Piece, Standing
from shardwell.protocol.specs import DenseSpec, PaddleSpec, SparseSpec, Spec, Zeros
from shardwell.runtime.threads import in_thread
from shardwell_server.checkpoints import library, pieces
from shardwell_server.checkpoints.manifest import Manifest
from shardwell_server.cluster.schedule import is_scheduled
from shardwell_server.log.journal import Journal
from shardwell_server.stores.store import Store

_GENERATION = "loaded-followed"  # it never changes, so clients need not open tables again
_POLL_S = 1.0
_REREAD_S = 60.0  # for the manifests that are unlikely to be replaced by a followed one
_log = logging.getLogger("shardwell")


class Follower:
    """Each shard follows by itself, so for a moment they may serve different versions."""

    def __init__(self, journal: Journal, store: Store, name: str) -> None:
        self._journal = journal
        self._store = store
        self._name = name
        self._served: tuple[str, Manifest] | None = None
        self._sources: dict[str, tuple[str, Manifest]] = {}  # by table, its latest checkpoint
        self._applied: dict[str, set[tuple[str, str]]] = {}  # by table, the files that it holds
        self._settled: dict[str, Manifest | None] = {}  # by name; None if it is not followed
        self._settled_at = time.monotonic()
        self._complaint = ""

    @property
    def standing(self) -> Standing:
        if self._served is None:
            return Standing("follower")
        name, manifest = self._served
        lag_s = (datetime.now(UTC) - manifest.created).total_seconds()
        return Standing("follower", in_step=not self._complaint, version=name, lag_s=lag_s)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_POLL_S)
            await self.catch_up()

    async def catch_up(self) -> None:
        try:
            line = await in_thread(self._read_line)
            served = self._served
            if newer := [
                each for each in line if not served or each[1].created > served[1].created
            ]:
                sources = dict(self._sources)
                for name, manifest in newer:
                    if manifest.base is None or is_scheduled(name, self._name):
                        sources = {}  # any other may be of only some tables
                    tables = (each for each in manifest.tables if not each.startswith(STATE_PREFIX))
                    sources |= dict.fromkeys(tables, (name, manifest))
                await self._move_to(sources)
                self._served, self._sources = newer[-1], sources
            self._complaint = ""
        except ShardwellError as error:
            if self._complaint != str(error):
                _log.error("it serves on what it has, and cannot follow: %s", error)
            self._complaint = str(error)
            await self._journal.commit(shard_requests.DiscardLoad())

    def _read_line(self) -> list[tuple[str, Manifest]]:
        """The followed checkpoints, oldest first."""
        if time.monotonic() - self._settled_at > _REREAD_S:
            self._settled, self._settled_at = {}, time.monotonic()
        names = self._store.folders("")
        self._settled = {name: self._settled[name] for name in names if name in self._settled}
        line = {name: manifest for name, manifest in self._settled.items() if manifest}
        found, _ = library.read_all(self._store, set(names) - self._settled.keys())
        for name, manifest in found.items():
            if is_scheduled(name, self._name):
                line[name] = self._settled[name] = manifest
            elif self._name in (name, manifest.root):
                line[name] = manifest
            else:
                self._settled[name] = None
        return sorted(line.items(), key=lambda each: each[1].created)

    async def _move_to(self, sources: dict[str, tuple[str, Manifest]]) -> None:
        journal = self._journal
        whole = defaultdict[tuple[str, str], list[shard_requests.TableLoad]](list)
        files = {table: _files(table, *source) for table, source in sources.items()}
        for table, (name, manifest) in sources.items():
            spec, live = _served_as(manifest.tables[table].spec), journal.shard.tables.get(table)
            applied = self._applied.get(table)
            if live is None or live.spec != spec:
                applied = None
            if applied == files[table].keys():
                continue
            self._applied.pop(table, None)  # after a failure, what it holds is unknown
            if live is not None and applied and applied <= files[table].keys():
                new = [piece for file, piece in files[table].items() if file not in applied]
                await pieces.take_in(journal, self._store, name, manifest, new, live, True)
                self._applied[table] = set(files[table])
            else:
                load = shard_requests.TableLoad(table, spec, spec.optimizer, True)
                whole[name, manifest.save_id].append(load)
        for (name, save_id), loads in whole.items():
            stage = shard_requests.StageLoad(name, save_id, _GENERATION, False, loads)
            await pieces.stage(journal, self._store, stage)
            await journal.commit(shard_requests.CommitLoad(_GENERATION, False))
            self._applied |= {load.source: set(files[load.source]) for load in loads}
        for table in journal.shard.tables.keys() - sources.keys():
            await journal.commit(shard_requests.DropPart(table))
            self._applied.pop(table, None)


def _files(table: str, name: str, manifest: Manifest) -> dict[tuple[str, str], Piece]:
    return {
        (manifest.folder_of(name, each), each.file): each for each in manifest.tables[table].pieces
    }


def _served_as(spec: Spec) -> Spec:
    """With no state or counts, but the same answer for a key that has no row."""
    if isinstance(spec, DenseSpec):
        return spec.changed({"optimizer": Sum()})
    initializer = Zeros() if isinstance(spec, PaddleSpec) or spec.admission else spec.initializer
    return SparseSpec(spec.name, spec.dim, Sum(), initializer, spec.seed, dtype=spec.dtype)
