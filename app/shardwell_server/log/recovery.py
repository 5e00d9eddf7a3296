"""Brings a shard back from its data folder."""

import logging

from shardwell.protocol.errors import ShardwellError
from shardwell.protocol.resize_requests import Placement
from shardwell.runtime.threads import in_thread
from shardwell_server.log.data_dir import DataDir
from shardwell_server.log.journal import Journal
from shardwell_server.log.log import Log
from shardwell_server.shard.shard import Shard

_log = logging.getLogger("shardwell")


async def recover(journal: Journal, log: Log) -> None:
    folder, refusal = log.folder, None
    journal.sessions.is_complete = True
    shard, flagged = journal.shard, journal.shard.placement
    if folder.first_count != flagged.layout.count:
        shard.take_placement(Placement(0, [""] * folder.first_count, [folder.first_count]))
    found, is_tidy = folder.recover(), False
    while following := await in_thread(next, found, None):
        entry, is_last = following
        if entry.number and not is_tidy:  # the snapshot has been read
            await in_thread(folder.rows.delete_unlisted)
            is_tidy = True
        # The first release logged a record first, and took it back if it then refused it.
        is_unchecked = is_last and folder.version == 1
        try:
            await journal.replay(entry, was_checked=not is_unchecked)
        except ShardwellError as error:
            if not is_unchecked or error.code == "not_safe":
                raise
            refusal = error
    if not is_tidy:
        await in_thread(folder.rows.delete_unlisted)
    if refusal is not None:
        _log.warning("the log's last record is dropped, as it was about to be: %s", refusal)
        await in_thread(folder.drop_last_entry)
    _settle_layout(shard, flagged, folder)
    log.start_at(journal.number)
    try:
        await in_thread(folder.finish_recovery, journal.number)
    except ShardwellError as error:  # it can still serve what it has
        _log.error("%s", error)
        log.is_broken = True


def _settle_layout(shard: Shard, flagged: Placement, folder: DataDir) -> None:
    """The flags may be those of any count that the cluster has had. Theirs are the newest URLs."""
    logged, number = shard.placement, shard.place.shard
    count = flagged.layout.count
    is_unused_spare = not (shard.place.is_member or number < count or logged.resize)
    if count not in logged.counts and not is_unused_spare:
        raise folder.not_ours(number, logged.layout.count)
    if is_unused_spare and not logged.epoch:
        shard.take_placement(flagged)
    else:
        members = logged.layout.count
        peers = [*flagged.peers[:members], *logged.peers[count:]]
        target = logged.target and [*peers[: len(logged.target)], *logged.target[members:]]
        shard.take_placement(logged.changed({"peers": peers, "target": target}))
