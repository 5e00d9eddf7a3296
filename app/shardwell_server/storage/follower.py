"""Keeps a read-only shard at the latest of a line of checkpoints, with weights only."""

import asyncio
import logging
from datetime import UTC, datetime

from shardwell.protocol import shard_requests
from shardwell.protocol.errors import ShardwellError
from shardwell.protocol.optimizers import Sum
from shardwell.protocol.replies import Standing
from shardwell.protocol.specs import DenseSpec, PaddleSpec, SparseSpec, Spec, Zeros
from shardwell.runtime.threads import in_thread
from shardwell_server.journal import Journal
from shardwell_server.storage import checkpoints, pieces
from shardwell_server.storage.manifest import Manifest
from shardwell_server.storage.store import Store

_GENERATION = "loaded-followed"  # it never changes, so clients need not open tables again
_POLL_S = 1.0
_log = logging.getLogger("shardwell")


class Follower:
    """Each shard follows by itself, so for a moment they may serve different versions."""

    def __init__(self, journal: Journal, store: Store, name: str) -> None:
        self._journal = journal
        self._store = store
        self._name = name
        self._served: tuple[str, Manifest] | None = None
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
            found, _ = await in_thread(checkpoints.read_all, self._store)
            line = [each for each in found.items() if self._is_followed(*each)]
            if line and (self._served is None or line[-1][1].created > self._served[1].created):
                await self._move_to(*line[-1])
                self._served = line[-1]
            self._complaint = ""
        except ShardwellError as error:
            if self._complaint != str(error):
                _log.error("it serves on what it has, and cannot follow: %s", error)
            self._complaint = str(error)
            await self._journal.apply(shard_requests.DiscardLoad(), patient=True)

    def _is_followed(self, name: str, manifest: Manifest) -> bool:
        dated = name.removeprefix(f"{self._name}-").replace("-", "")
        return self._name in (name, manifest.root) or (
            name.startswith(f"{self._name}-") and dated.isdecimal()
        )

    async def _move_to(self, name: str, manifest: Manifest) -> None:
        journal, whole = self._journal, []
        for table, saved in manifest.tables.items():
            spec, live = _served_as(saved.spec), journal.shard.tables.get(table)
            files = {(manifest.folder_of(name, each), each.file): each for each in saved.pieces}
            applied = self._applied(table)
            if live is not None and live.table.spec == spec and applied and applied <= files.keys():
                new = [piece for file, piece in files.items() if file not in applied]
                await pieces.take_in(journal, self._store, name, manifest, new, live.table, True)
            else:
                whole.append(shard_requests.TableLoad(table, spec, spec.optimizer, True))
        if whole:
            stage = shard_requests.StageLoad(name, manifest.save_id, _GENERATION, False, whole)
            await pieces.stage(journal, self._store, stage)
            await journal.apply(shard_requests.CommitLoad(_GENERATION, False), patient=True)
        for table in journal.shard.tables.keys() - manifest.tables.keys():
            await journal.apply(shard_requests.DropPart(table), patient=True)

    def _applied(self, table: str) -> set[tuple[str, str]]:
        # After a failure, part of some newer save may have been applied too.
        if self._served is None or self._complaint or table not in self._served[1].tables:
            return set()
        name, manifest = self._served
        return {
            (manifest.folder_of(name, each), each.file) for each in manifest.tables[table].pieces
        }


def _served_as(spec: Spec) -> Spec:
    """With no state or counts, but the same answer for a key that has no row."""
    if isinstance(spec, DenseSpec):
        return spec.changed({"optimizer": Sum()})
    initializer = Zeros() if isinstance(spec, PaddleSpec) or spec.admission else spec.initializer
    return SparseSpec(spec.name, spec.dim, Sum(), initializer, spec.seed)
