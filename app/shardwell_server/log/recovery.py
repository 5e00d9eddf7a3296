"""Brings a shard back from its data folder."""

import logging

from shardwell.protocol.errors import ShardwellError
from shardwell.runtime.threads import in_thread
from shardwell_server.log.journal import Journal
from shardwell_server.log.log import Log

_log = logging.getLogger("shardwell")


async def recover(journal: Journal, log: Log) -> None:
    folder, refusal = log.folder, None
    journal.sessions.is_complete = True
    found = folder.recover()
    while following := await in_thread(next, found, None):
        entry, is_last = following
        # The first release logged a record first, and took it back if it then refused it.
        is_unchecked = is_last and folder.version == 1
        try:
            await journal.replay(entry, was_checked=not is_unchecked)
        except ShardwellError as error:
            if not is_unchecked or error.code == "not_safe":
                raise
            refusal = error
    if refusal is not None:
        _log.warning("the log's last record is dropped, as it was about to be: %s", refusal)
        await in_thread(folder.drop_last_entry)
    log.start_at(journal.number)
    try:
        await in_thread(folder.finish_recovery, journal.number)
    except ShardwellError as error:  # it can still serve what it has
        _log.error("%s", error)
        log.is_broken = True
