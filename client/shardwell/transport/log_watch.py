"""Notices that a shard has restarted without writes that it had made durable for this client.

A standalone shard with a log sends this header with each success:

    Shardwell-Log: FOLDER BOOT CHECKED_BOOT CHECKED_LSN LSN

`LSN` is how far the log is synced after a write, and otherwise 0. A client remembers the last that
is not 0. It trusts a later `BOOT` of the same `FOLDER` once a reply has the write's `BOOT` as
`CHECKED_BOOT`, and at least its `LSN` as `CHECKED_LSN`. Until then it discards the reply, and sends
the request again with `Shardwell-Log: FOLDER BOOT LSN` of the write, which needs the write scope.
"""

from shardwell.protocol.errors import UnavailableError


class LogWatch:
    """Remembers the last durable write on one link.

    While `evidence` is set, requests must carry it as a header, so that the shard learns of it.
    """

    def __init__(self) -> None:
        self.evidence: bytes | None = None
        self._process = b""  # the last header that passed the check, without its LSN
        self._writer, self._lsn = b"", 0  # the same of the last durable write, and its LSN
        self._checked_boot = b""  # of the last process that has vouched for that write

    def observe(self, header: bytes) -> None:
        """Take note of a reply's header. Raise a retryable error if the reply cannot be trusted."""
        process, _, lsn = header.rpartition(b" ")
        if process != self._process:
            self._check(process)
        if lsn != b"0" and (int(lsn) > self._lsn or self._is_new_writer(process)):
            self._writer, self._lsn = process, int(lsn)

    def _is_new_writer(self, process: bytes) -> bool:
        return process != self._writer and process.split()[:2] != self._writer.split()[:2]

    def _check(self, process: bytes) -> None:
        folder, boot, checked_boot, checked_lsn = process.split()
        if self._lsn and boot != self._checked_boot:
            known_folder, known_boot = self._writer.split()[:2]
            is_checked = checked_boot == known_boot and self._lsn <= int(checked_lsn)
            if folder == known_folder and boot != known_boot and not is_checked:
                self.evidence = b"%s %s %d" % (known_folder, known_boot, self._lsn)
                raise UnavailableError("the shard has restarted, and may lack writes", "not_safe")
        self._process, self._checked_boot, self.evidence = process, boot, None
