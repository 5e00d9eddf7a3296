"""The backup's side of replication: it splits the primary's stream into entries, and applies them.

A new stream first empties the backup. The entries of its snapshot become the backup's snapshot, and
the later ones are appended to its write-ahead log. Requests are handled one at a time, and those of
an earlier term are rejected, which fences a primary that has been replaced.
"""

import asyncio
import logging

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.errors import ConflictError, InvalidInputError, ShardwellError
from shardwell.protocol.replies import ReplicationProgress
from shardwell.protocol.shard_requests import Replicate
from shardwell.runtime import buffers
from shardwell.runtime.threads import in_thread, run_by_size, run_to_completion
from shardwell_server.wal import entries
from shardwell_server.wal.commit_pipeline import CommitPipeline
from shardwell_server.wal.snapshots import Snapshotter
from shardwell_server.wal.write_ahead_log import WriteAheadLog

_WOULD_ERASE_WRITES = (
    "the backup's --data-dir took writes without --lease, which a copy of the primary would erase. "
    "To keep them and lose the primary's, stop the primary, move its folder away, delete the "
    "shard's Lease and start it again. To lose them, start the backup on an empty folder"
)
_CORRUPT_STREAM = "the replication stream is damaged"
_log = logging.getLogger("shardwell")


class ReplicationReceiver:
    """Handles `Replicate` requests. After any error, it accepts only a new stream."""

    def __init__(
        self, pipeline: CommitPipeline, wal: WriteAheadLog, snapshotter: Snapshotter
    ) -> None:
        self.min_term = 0  # the lowest term that it accepts
        self.stream_id: str | None = None
        self.problem: str | None = None  # why it accepts no stream at all, for the status
        self._pipeline = pipeline
        self._wal = wal
        self._snapshotter = snapshotter
        self._offset = 0  # at which the stream's next fragment must start
        # A buffer for an entry that spans fragments, or an empty one between entries.
        self._partial_entry = np.empty(0, np.uint8)
        self._partial_bytes = 0  # received of that entry
        self._lock = asyncio.Lock()

    @property
    def progress(self) -> ReplicationProgress:
        return ReplicationProgress(
            self._wal.data_dir.copy_id, self._pipeline.last_lsn, synced=self._wal.synced_lsn
        )

    async def fence(self, term: int) -> None:
        """Reject every earlier term from now on, and wait for the request in progress to finish."""
        self.min_term = max(self.min_term, term)
        async with self._lock:
            self.stream_id = self.problem = None

    def follow(self, term: int) -> None:
        """Accept the Lease holder's term, even if this replica fenced it for a failed takeover."""
        self.min_term = term

    async def discard_partial_copy(self) -> None:
        """Empty the shard if it has only a part of a snapshot, as a restart would."""
        async with self._lock:
            if not self._wal.data_dir.is_complete:
                self.stream_id = None
                async with self._snapshotter.lock:
                    await self._pipeline.reset()
                    await in_thread(self._wal.data_dir.mark_complete)

    async def receive(self, request: Replicate) -> ReplicationProgress:
        """Log and apply the entries that a fragment completes. Offset 0 starts a new stream."""
        async with self._lock:
            if request.term < self.min_term:
                raise ConflictError(f"term {request.term} has ended", "stale_term")
            self.min_term = request.term
            if self._wal.data_dir.has_unreplicated_records(self._pipeline.last_lsn):
                if self.problem is None:
                    _log.error("%s", _WOULD_ERASE_WRITES)
                self.problem = _WOULD_ERASE_WRITES
                raise InvalidInputError(_WOULD_ERASE_WRITES)
            data = np.empty(0, np.uint8) if request.data is None else request.data.reshape(-1)
            if request.offset == 0 and not data.size:  # the primary's probe before a catch-up
                return self.progress
            is_next = (request.stream, request.offset) == (self.stream_id, self._offset)
            if request.offset and not is_next:
                raise ConflictError("the backup is not at this offset of the stream", "stale_term")
            try:
                await run_to_completion(self._apply_fragment(request, data.view(np.uint8)))
            except BaseException as error:
                self.stream_id = None
                if isinstance(error, ShardwellError):
                    _log.error("this backup cannot stay in sync: %s", error)
                raise
            return self.progress

    async def _apply_fragment(self, request: Replicate, data: NDArray[np.uint8]) -> None:
        if request.offset == 0:
            self.stream_id = None
            async with self._snapshotter.lock:
                await self._pipeline.reset()
            self.stream_id, self._offset = request.stream, 0
            self._partial_entry = np.empty(0, np.uint8)
        self._offset += data.size
        while data.size:
            if not self._partial_entry.size:
                # The sizes of entries and fragments are multiples of the prefix's, so a prefix
                # never spans two fragments.
                if (size := entries.size_of(data.data)) is None:
                    raise InvalidInputError(_CORRUPT_STREAM)
                if size <= data.size:
                    await self._apply_entry(data[:size].data)
                    data = data[size:]
                    continue
                self._partial_entry, self._partial_bytes = buffers.flat(size, np.uint8), 0
            piece, data = np.split(data, [self._partial_entry.size - self._partial_bytes])
            self._partial_entry[self._partial_bytes :][: piece.size] = piece
            self._partial_bytes += piece.size
            if self._partial_bytes == self._partial_entry.size:
                encoded, self._partial_entry = self._partial_entry, np.empty(0, np.uint8)
                await self._apply_entry(encoded.data)
        if request.is_synced or self._wal.syncs_always:
            await self._wal.sync()
        # A restart would lose what a broken log holds, so the Lease must stop naming this backup.
        self._wal.require_healthy()

    async def _apply_entry(self, encoded: memoryview) -> None:
        if (entry := await run_by_size(len(encoded) // 2, entries.decode, encoded)) is None:
            raise InvalidInputError(_CORRUPT_STREAM)
        data_dir = self._wal.data_dir
        if data_dir.is_complete:  # the snapshot has ended, so this is an entry of the log
            if entry.lsn != (expected_lsn := self._pipeline.last_lsn + 1):
                raise InvalidInputError(f"the replication stream lacks record {expected_lsn}")
            await self._pipeline.apply_replicated(entry, encoded)
            return
        await self._pipeline.replay(entry)
        await in_thread(data_dir.snapshots.append_to_draft, [encoded])
        if entry.ends_snapshot:
            await in_thread(data_dir.log.start_segment, entry.lsn)
            await in_thread(data_dir.publish_snapshot, entry.lsn)
            self._wal.start_at(entry.lsn)
            await in_thread(data_dir.mark_complete)
