"""Saves a checkpoint of the cluster: every shard writes its pieces, and then shard 0 the manifest.

Writing the manifest commits the save. Until then, an earlier checkpoint of that name is untouched.
The coordinator's save lock serializes saves, and `scrub_loop` runs beside them.
"""

import asyncio
import logging
import math
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from shardwell.cluster.state import ClusterState
from shardwell.protocol import requests
from shardwell.protocol.errors import CheckpointError, ConflictError, ShardwellError
from shardwell.protocol.model import new_save_id
from shardwell.protocol.replies import Checkpoint, TableStats
from shardwell.protocol.shard_requests import SavePart
from shardwell.runtime.threads import in_thread
from shardwell_server.checkpoints import channels, comparison, kept, repository
from shardwell_server.checkpoints.manifest import Manifest
from shardwell_server.checkpoints.reader import CheckpointReader
from shardwell_server.coordinator.commands import CommandBroadcaster
from shardwell_server.coordinator.manifest_assembly import assemble, bare_name
from shardwell_server.coordinator.origins import OriginRegistry
from shardwell_server.stores.store import CheckpointStore

# A table is saved in full once its chain of incremental saves would be too slow to load: when it
# has too many layers, or stores more than a multiple of the live rows plus some slack. A layer's
# requests take about as long as loading `_ROWS_PER_LAYER` rows, so a large table may have more.
_LAYERS_MIN, _LAYERS_MAX, _ROWS_PER_LAYER = 100, 1000, 10_000
_STORED_ROWS_FACTOR_MAX, _STORED_ROWS_SLACK = 4, 1 << 16
_COLLECT_ALL_EVERY_S, _COLLECTED_NAMES_PER_S = 600, 2
_SCRUB_BYTES_MIN = 256 << 20  # an incremental save is followed by this, or by twice its own size
_SCRUB_PAUSE_S = 60
_log = logging.getLogger("shardwell")


class _KeptNotice(NamedTuple):
    """The fields of a save's reply that report the checkpoint which it kept."""

    kept_as: str
    warning: str


class SaveCoordinator:
    """Runs saves, and checks in the background the older pieces that they build on."""

    def __init__(
        self,
        commands: CommandBroadcaster,
        origins: OriginRegistry,
        store: Callable[[], CheckpointStore],
    ) -> None:
        self._commands = commands
        self._origins = origins
        self._store = store
        self._listed_at = self._collected_at = -math.inf
        self._uncollected: list[str] = []  # the names of the last listing that are still to do
        self._scrub_queue = asyncio.Queue[tuple[CheckpointReader, int]](1)  # with bytes to read
        self._suspects: set[str] = set()  # the folders of a chain in which a scrub found damage

    async def save(
        self, request: requests.Save, table_names: list[str], cluster_state: ClusterState
    ) -> Checkpoint:
        """Save the tables, incrementally if `request.base` allows it, and return the summary."""
        store, name = self._store(), request.name
        tables = {table: _table_to_save(table, cluster_state) for table in table_names}
        if not tables and request.tables is None:  # or an empty checkpoint could replace a model
            raise ConflictError("the cluster has no tables to save", "nothing_to_save")
        if await in_thread(repository.read_if_intact, store, name) is not None:
            await in_thread(channels.require_unprotected, store, name, "replaced")
        await self._collect_garbage(store, request)

        base = await in_thread(_open_base, store, request.base) if request.base else None
        generations = {table: stats.generation for table, stats in tables.items()}
        bases, rebased = await self._bases_of(table_names, base, cluster_state)
        command = SavePart(name, new_save_id(), generations, bases, rebased)
        try:
            parts = await self._commands.broadcast(command)
            origins = {
                table: (
                    self._origins.origin_of(table, cluster_state),
                    cluster_state.fingerprint_of(table),
                )
                for table in tables
            }
            stored_base = await in_thread(_reopened, base) if base else None
            base = stored_base or base
            manifest = await in_thread(assemble, request, command, tables, origins, parts, base)
            reader = CheckpointReader(store, name, manifest)
            await in_thread(_require_pieces, reader)
            if stored_base is None and manifest.layers:
                await in_thread(_require_layers, reader)
        except ShardwellError:
            with suppress(CheckpointError):
                await in_thread(store.delete, f"{name}/{command.save_id}")
            raise

        # From here on a failure leaves the pieces, because a store may still carry out a write of
        # the manifest that has timed out.
        await self._commands.confirm_primary()
        notice = await in_thread(_commit_manifest, reader, request)
        summary = manifest.summary(name)
        if manifest.layers:
            if self._scrub_queue.full():  # the newest checkpoint is the likeliest to be loaded
                self._scrub_queue.get_nowait()
            self._scrub_queue.put_nowait((reader, max(_SCRUB_BYTES_MIN, 2 * summary.bytes)))
        if notice is None:
            return summary
        _log.warning("%s", notice.warning)
        return summary.with_changes(notice._asdict())

    async def scrub_loop(self, on_failure: Callable[[str], None]) -> None:
        """Verify a sample of the older pieces after incremental saves, until cancelled.

        No save reads those pieces, so damage would otherwise go unnoticed until a load. A damaged
        save is marked, which makes the next one a full save. `on_failure` gets the error's code.
        Only a shard process runs this, so a "local" client makes no such checks.
        """
        while True:
            reader, size_bytes = await self._scrub_queue.get()
            try:
                await in_thread(reader.verify_sample, size_bytes)
            except CheckpointError as error:
                # It is no damage if the checkpoint has been deleted, replaced or purged since.
                with suppress(ShardwellError):
                    current = await in_thread(repository.read, reader.store, reader.name)
                    if (current.save_id, current.layers) == (
                        reader.manifest.save_id,
                        reader.manifest.layers,
                    ):
                        _log.error("%s", error)
                        on_failure(error.code)
                        self._suspects = current.folders(reader.name)
            del reader
            await asyncio.sleep(_SCRUB_PAUSE_S)

    async def _bases_of(
        self, tables: list[str], base: CheckpointReader | None, cluster_state: ClusterState
    ) -> tuple[dict[str, str], dict[str, str]]:
        """Map the tables that may build on the base to its save id, and then those that may not.

        None may if the base is damaged, a kept checkpoint, a copy or in format 1.
        """
        if base is None:
            return {}, {}
        is_intact = await in_thread(base.seems_intact, base.manifest.created, self._suspects)
        if is_intact and self._suspects:
            self._suspects -= base.manifest.folders(base.name)
        extendable = _extendable_tables(base.manifest, cluster_state) if is_intact else set()
        bases, rebased = dict[str, str](), dict[str, str]()
        for table in tables:
            (bases if bare_name(table) in extendable else rebased)[table] = base.manifest.save_id
        return bases, rebased

    async def _collect_garbage(self, store: CheckpointStore, request: requests.Save) -> None:
        """Delete the pieces of crashed saves under this name, and in turn under all names.

        The longer ago the last save was, the more names this one looks at.
        """
        now = asyncio.get_running_loop().time()
        if not self._uncollected and now - self._listed_at > _COLLECT_ALL_EVERY_S:
            self._uncollected, self._listed_at = await in_thread(repository.list_names, store), now
        budget = 1 + _COLLECTED_NAMES_PER_S * (now - self._collected_at)
        count, self._collected_at = int(min(len(self._uncollected), budget)), now
        names = [request.name, *(self._uncollected.pop() for _ in range(count))]
        likely_users = [request.base] if request.base else []
        with suppress(CheckpointError):  # the save itself will say what is wrong with the store
            await in_thread(repository.delete_abandoned, store, names, likely_users)


def _table_to_save(name: str, cluster_state: ClusterState) -> TableStats:
    if (fault := cluster_state.faults.get(name)) is not None:
        fault.detail += ". Until then, a save must name the other tables"
        raise fault
    return cluster_state.table(name)


def _open_base(store: CheckpointStore, name: str) -> CheckpointReader | None:
    """Return an incremental save's base, or None if it is damaged, which must not stop the save."""
    try:
        return CheckpointReader.of(store, name)
    except CheckpointError as error:
        if error.code != "checkpoint_damaged":
            raise
        _log.warning("%s. Saving a full checkpoint instead of building on it", error)
        return None


def _reopened(base: CheckpointReader) -> CheckpointReader | None:
    """Read a base again, since another cluster's purge may have given it new layers.

    Return None if it has been deleted or replaced.
    """
    manifest = repository.read_if_intact(base.store, base.name)
    if manifest is None or manifest.save_id != base.manifest.save_id:
        return None
    return CheckpointReader(base.store, base.name, manifest)


def _extendable_tables(base: Manifest, cluster_state: ClusterState) -> set[str]:
    """Return the bare names of the base's tables of which the shards may save only the changes."""
    if len(cluster_state.shards) != base.shards:
        return set()
    return {
        table
        for table, saved in base.tables.items()
        if len(base.layers) - min(saved.since, default=len(base.layers))
        < min(_LAYERS_MAX, max(_LAYERS_MIN, saved.rows // _ROWS_PER_LAYER))
        and saved.stored_rows <= _STORED_ROWS_FACTOR_MAX * saved.rows + _STORED_ROWS_SLACK
    }


def _require_pieces(reader: CheckpointReader) -> None:
    pieces = [*reader.manifest.pieces, *reader.manifest.attachment_pieces]
    if piece := reader.first_missing_piece(reader.folder, pieces):
        raise CheckpointError(
            f"checkpoint {reader.name!r} was not saved: shard 0 cannot see the piece {piece}. "
            "All shards must share one checkpoint store",
            "store_failed",
        )


def _require_layers(reader: CheckpointReader) -> None:
    """Raise if any piece has gone with a base that was deleted or replaced during the save."""
    try:
        layers = reader.saves(reader.manifest.tables)
        if not any(reader.first_missing_piece(save.folder, save.pieces) for save in layers):
            return
    except CheckpointError as error:
        if error.code != "checkpoint_damaged":  # as it is for a missing index
            raise
    raise CheckpointError(
        f"checkpoint {reader.name!r} was not saved: its base {reader.manifest.base!r} was deleted "
        "or replaced meanwhile. Save it again with another base, or with none",
        "store_failed",
    )


def _commit_manifest(new: CheckpointReader, request: requests.Save) -> _KeptNotice | None:
    """Write the manifest, after keeping any earlier checkpoint that it does not fully replace.

    The name is read again here, since another cluster may have saved it during a long save.
    """
    store, name, notice = new.store, new.name, None
    if (old := repository.read_if_intact(store, name)) is None:
        if repository.manifest_bytes(store, name) is not None:
            kept_as = kept.keep_damaged(store, name, new.manifest.folders(name))
            warning = (
                f"checkpoint {bare_name(name)!r} had a damaged manifest, and its pieces were kept "
                f"as {bare_name(kept_as)!r}, which does not load. Delete that to free their space"
            )
            notice = _KeptNotice(kept_as, warning)
        repository.commit_save(store, name, new.manifest)
        return notice
    losses = comparison.lost_by_replacing(CheckpointReader(store, name, old), new)
    if request.is_manual:
        losses += comparison.lost_by_manual_save(old, new.manifest)
    # The old checkpoint may have been published since the save began.
    with channels.while_unprotected(store, name, "replaced"):
        if losses:
            kept_as = kept.keep(store, name, old)
            warning = (
                f"checkpoint {bare_name(name)!r} of {old.created:%Y-%m-%d %H:%M} UTC was kept as "
                f"{bare_name(kept_as)!r}, because the save that replaced it {' and '.join(losses)}"
            )
            notice = _KeptNotice(kept_as, warning)
        repository.commit_save(store, name, new.manifest)
    return notice
