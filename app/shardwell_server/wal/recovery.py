"""Crash recovery: loads a shard's latest snapshot, and replays the write-ahead log after it.

Recovery runs once, before the shard serves any request, and verifies every entry:

- A torn tail that was never synced, as after a power loss, is truncated. Nothing synced is lost.
- An entry with damaged rows is skipped, and its tables are marked as having lost writes.
- A damaged file of spilled rows costs its table this shard's rows, and marks it.
- If the last synced entry is cut short, or its tables are unknown, the log is truncated before it,
  and every table is marked.
- A missing file, or other damage, as to `shard.json` or a header, stops the start.
"""

import logging

from shardwell.protocol.errors import ShardwellError, loss_error
from shardwell.protocol.resize_requests import Placement
from shardwell.protocol.shard_requests import MarkLoss
from shardwell.runtime.threads import in_thread
from shardwell_server.shard.shard import Shard
from shardwell_server.storage.lsm.folder import DamagedRunError
from shardwell_server.storage.lsm.record import DiskRows
from shardwell_server.wal import entries
from shardwell_server.wal.commit_pipeline import CommitPipeline
from shardwell_server.wal.data_dir import DataDir
from shardwell_server.wal.entries import LogEntry
from shardwell_server.wal.identity import VERSION
from shardwell_server.wal.legacy_records import upgrade_entry
from shardwell_server.wal.write_ahead_log import WriteAheadLog

_log = logging.getLogger("shardwell")


async def recover(pipeline: CommitPipeline, wal: WriteAheadLog) -> None:
    """Rebuild an empty shard from its data folder, and open the log for new records.

    The caller must then call `require_known_count`.
    """
    data_dir, shard = wal.data_dir, pipeline.shard
    configured = shard.placement  # from the command line
    if (initial_count := data_dir.initial_shard_count) != configured.layout.count:
        # Replay starts from the shard count that the folder was created with. Resizes are logged.
        # The URLs are filled in after the replay.
        shard.set_placement(Placement(epoch=0, peers=[""] * initial_count, counts=[initial_count]))
    has_discarded_rows = await _replay_all(pipeline, data_dir)
    if data_dir.version < VERSION or not data_dir.is_standalone:
        # Now, since this refusal must not leave the folder upgraded. A standalone shard first asks
        # its peers, whose answer may be that the folder is an old copy.
        require_known_count(shard, configured, data_dir)
    _reconcile_placement(shard, configured)
    wal.start_at(pipeline.last_lsn)
    lost_last = None
    if data_dir.log.has_lost_last:  # nothing says which tables it wrote to
        cause = f"record {pipeline.last_lsn + 1}, the last in the log, is damaged"
        record = MarkLoss(cause, list(shard.catalog.tables), list(shard.catalog.staged))
        await pipeline.replay(LogEntry(0, record))
        lost_last = LogEntry(pipeline.last_lsn + 1, record)
    for name, table in shard.catalog.tables.items():
        if table.loss is not None:
            _log.error("%s", loss_error(name, table.loss))
    try:
        if lost_last or has_discarded_rows or data_dir.has_salvaged_entries:
            await in_thread(data_dir.mark_damaged)
        if lost_last:  # it takes the lost record's place, before the sync mark forgets that one
            encoded = memoryview(b"".join(entries.encode(lost_last)))
            await pipeline.apply_replicated(lost_last, encoded)
            await wal.sync()
        await in_thread(data_dir.finish_recovery, pipeline.last_lsn)
    except ShardwellError as error:  # the shard can still serve reads
        _log.error("%s", error)
        wal.mark_broken()


async def _replay_all(pipeline: CommitPipeline, data_dir: DataDir) -> bool:
    """Replay the snapshot and the log, and delete the run files that the snapshot does not list.

    Return whether a damaged run file has cost some table its rows.
    """
    has_discarded_rows = False
    stored_entries, is_in_snapshot, rejection = data_dir.recover(), True, None
    while stored := await in_thread(next, stored_entries, None):
        entry, is_last = stored
        if is_in_snapshot and entry.lsn != 0:  # a snapshot's entries have LSN 0, but for its last
            await in_thread(data_dir.run_folder.delete_unlisted)
            is_in_snapshot = False
        # Shardwell 0.1 logged a record before validating it, and truncated the log if it was
        # invalid. A crash between those steps leaves an invalid last record.
        may_be_invalid = is_last and data_dir.version == 1
        while True:
            try:
                rejection = await _replay_entry(pipeline, entry, may_be_invalid=may_be_invalid)
                break
            except DamagedRunError as error:
                # The entry has changed nothing yet, and may be for other tables too. So it is
                # replayed again, once the damaged table has no files left to read.
                await pipeline.replay(LogEntry(0, _loss_of_rows(pipeline.shard, entry, error)))
                has_discarded_rows = True
    if is_in_snapshot:
        await in_thread(data_dir.run_folder.delete_unlisted)
    if rejection is not None:
        _log.warning("dropping the log's last record, which was never accepted: %s", rejection)
        await in_thread(data_dir.log.drop_last_entry)
    return has_discarded_rows


def _loss_of_rows(shard: Shard, entry: LogEntry, error: DamagedRunError) -> MarkLoss:
    """Return the record that empties the table in whose file `entry` has met damage."""
    record, catalog = entry.record, shard.catalog
    owners = [
        (name, is_staged)
        for is_staged, tables in ((False, catalog.tables), (True, catalog.staged))
        for name, table in tables.items()
        if error.file_name in table.damaged_files
    ]
    if not owners and isinstance(record, DiskRows):  # the table has not got this file yet
        owners = [(record.table, record.staged)]
    if not owners:
        raise error
    name, is_staged = owners[0]
    return entries.loss_record(error.damage, [name], is_staged=is_staged, discards_rows=True)


async def _replay_entry(
    pipeline: CommitPipeline, entry: LogEntry, *, may_be_invalid: bool
) -> ShardwellError | None:
    """Replay one entry. If it `may_be_invalid` and is rejected without effect, return the error."""
    try:
        for upgraded in upgrade_entry(pipeline.shard, entry):
            await pipeline.replay(upgraded, was_validated=not may_be_invalid)
            may_be_invalid = False  # a partly applied entry can no longer be dropped
    except ShardwellError as error:
        # `not_safe` means that the record was valid but failed to apply, so it cannot be dropped.
        if not may_be_invalid or error.code == "not_safe":
            raise
        return error
    return None


def require_known_count(shard: Shard, configured: Placement, data_dir: DataDir) -> None:
    """Raise unless the command line's shard count is one that the folder's cluster has had."""
    logged = shard.placement
    if configured.layout.count not in logged.counts and not _is_unused_spare(shard, configured):
        raise data_dir.wrong_shard_error(shard.place.shard, logged.layout.count)


def _is_unused_spare(shard: Shard, configured: Placement) -> bool:
    is_configured = shard.place.shard < configured.layout.count
    return not (shard.place.is_member or is_configured or shard.placement.resize)


def _reconcile_placement(shard: Shard, configured: Placement) -> None:
    """Combine the placement that replay has produced with the one from the command line.

    The log decides the shard count, since `--peers` may still list any count that the cluster has
    had. The command line decides the URLs that it lists, since shards may have moved.
    """
    logged = shard.placement
    configured_count, logged_count = configured.layout.count, logged.layout.count
    if _is_unused_spare(shard, configured) and not logged.epoch:
        shard.set_placement(configured)
        return
    # For each shard, prefer the command line's URL, and fall back to the logged one.
    peers = [*configured.peers[:logged_count], *logged.peers[configured_count:]]
    target = logged.target  # the URLs after a resize that is under way, if any
    if target:
        target = [*peers[: len(target)], *target[logged_count:]]
    shard.set_placement(logged.with_changes({"peers": peers, "target": target}))
