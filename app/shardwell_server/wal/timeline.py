"""The file `timeline.json`, which says which process wrote which records of a folder's log.

After a folder is put back from an old copy, new records reuse the LSNs of the lost ones. An LSN
alone therefore cannot show a loss for long, but an LSN together with its writer can.

The file is checksummed JSON. `starts` lists the latest `ProcessStart`s, and `tables` maps each
table's name and generation to the LSN of the first start that found it.
"""

import logging
import threading
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from shardwell.runtime import checksummed_json
from shardwell_server.wal.disk import Disk
from shardwell_server.wal.entry_file import read_small_file, replace_small_file

_NAME = "timeline.json"
_STARTS_MAX = 1000
_log = logging.getLogger("shardwell")


class ProcessStart(NamedTuple):
    """The process `boot` recovered the log up to `lsn`, and wrote the records after that."""

    boot: str
    lsn: int


class Timeline:
    """The latest starts on one folder, oldest first. `begin` and `store` block."""

    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._lock = threading.Lock()  # a cancelled caller's `store` may still be running
        self._starts: list[ProcessStart] = []
        self._tables: dict[str, int] = {}  # the LSN of the first start that recovered each

    def begin(self, start: ProcessStart, tables: Iterable[str]) -> None:
        """Read the file, and add this process's start with the ids of the tables that it found."""
        starts, known = self._read()
        earlier = [other for other in starts if other.lsn <= start.lsn]
        self._starts = [*earlier, start][-_STARTS_MAX:]
        self._tables = {table: min(known.get(table, start.lsn), start.lsn) for table in tables}

    def store(self) -> None:
        """Replace the file. A failure raises OSError."""
        starts = [list(start) for start in self._starts]
        fields = {"version": 1, "starts": starts, "tables": self._tables}
        with self._lock:
            replace_small_file(self._disk, _NAME, checksummed_json.encode(fields))

    def writer_of(self, lsn: int) -> ProcessStart | None:
        """Return the start of the process that wrote or will write a record, if that is known."""
        return next((start for start in reversed(self._starts) if start.lsn < lsn), None)

    def fork_before(self, boot: str, lsn: int) -> int | None:
        """Return None, unless the record that `boot` wrote at `lsn` is not in this log.

        Then return the LSN of the start on the old copy, or of the latest start that it may be.
        """
        writer = self.writer_of(lsn)
        if writer is None or writer.boot == boot:
            return None
        successors = (after for before, after in pairwise(self._starts) if before.boot == boot)
        return min(next(successors, writer).lsn, writer.lsn)

    def tables_at(self, lsn: int) -> set[str]:
        """Return the ids of the tables that the folder already had at the start with this LSN."""
        return {table for table, first_lsn in self._tables.items() if first_lsn <= lsn}

    def forget(self, tables: set[str]) -> None:
        """Stop counting these tables as old, because their loss has been recorded."""
        self._tables = {table: lsn for table, lsn in self._tables.items() if table not in tables}

    def _read(self) -> tuple[list[ProcessStart], dict[str, int]]:
        try:
            if _NAME in self._disk.list_files():
                content = read_small_file(self._disk, _NAME)
                fields = checksummed_json.decode(content, required_since=1)
                return [ProcessStart(*start) for start in fields["starts"]], fields["tables"]
        except (OSError, ValueError):
            _log.warning("%s in --data-dir is damaged, and will be written again", _NAME)
        return [], {}
