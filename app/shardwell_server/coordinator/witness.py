"""Notices that a standalone shard has started on an old copy of its data folder.

Such a folder is consistent in itself, so only others can tell that it has gone back. A *mark* says
how far one process had synced one folder's log. Shard 0 keeps the mark of every other shard, they
keep shard 0's, and a client keeps that of its last write. A shard that is shown a mark which is not
on its timeline (wal/timeline.py) marks its tables as having lost writes.

Replicas need none of this, because their Lease holds such a mark.
"""

import asyncio
import logging
import secrets
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress

from shardwell.protocol.errors import InvalidInputError, ShardwellError, UnavailableError
from shardwell.protocol.layout import ShardLayout
from shardwell.protocol.replies import LogMark, Marks
from shardwell.protocol.shard_requests import CompareMarks, MarkLoss, Reconcile
from shardwell.runtime.threads import in_thread
from shardwell.transport.cluster import Cluster
from shardwell.transport.peer import Peer
from shardwell_server.coordinator.transaction import LAYOUT_SUBJECT
from shardwell_server.coordinator.transaction_log import TransactionLog
from shardwell_server.resizing.participant import ResizeParticipant
from shardwell_server.storage.table import Table
from shardwell_server.wal.commit_pipeline import CommitPipeline
from shardwell_server.wal.entries import LogEntry, MetadataEntry
from shardwell_server.wal.timeline import ProcessStart
from shardwell_server.wal.write_ahead_log import WriteAheadLog

_COMPARE_EVERY_S = 1
_TIMEOUT_S = 2
_NOTICED_FAMILY = "noticed"  # stored: has a topic for each process whose lost writes are known
_OLD_COPY = "the shard started on an old copy of its data folder"
_log = logging.getLogger("shardwell")


class LogWitness:
    """Keeps other shards' marks, and checks the marks of this shard that others have kept."""

    def __init__(
        self,
        pipeline: CommitPipeline,
        wal: WriteAheadLog,
        cluster: Cluster,
        participant: ResizeParticipant,
    ) -> None:
        self._pipeline = pipeline
        self._shard = pipeline.shard
        self._wal = wal
        self._timeline = wal.data_dir.timeline
        self._cluster = cluster
        self._participant = participant
        self._transactions = TransactionLog(pipeline)
        self._boot = secrets.token_hex(4)
        self._marks: dict[int, LogMark] = {}  # of other shards, by number
        self._stored_marks: dict[int, LogMark] = {}
        self._epochs: dict[int, int] = {}  # of the shards that this process has heard from
        self._delivered: LogMark | None = None  # the last of this shard's that shard 0 received
        self._lock = asyncio.Lock()
        self._must_notify = False
        # What the folder held at the start. A table that was loaded since then has lost nothing.
        self._recovered_lsn: int | None = None
        self._recovered_tables = weakref.WeakKeyDictionary[Table, str]()  # with their ids
        self._recovered_transactions: set[str] = set()
        # Until the folder knows this process, a later one would take its marks for lost writes.
        self._gives_marks = False
        self._is_timeline_stored = False
        self._header = b""

    async def start(self, configured_urls: Sequence[str]) -> None:
        """Compare marks with the shards that are up. Call this after recovery, before serving."""
        self._marks = await in_thread(self._wal.data_dir.marks.read)
        self._stored_marks = dict(self._marks)
        start = ProcessStart(self._boot, self._pipeline.last_lsn)
        for table in self._shard.catalog.all_tables():
            self._recovered_tables[table] = f"{table.spec.name}/{table.generation}"
        await in_thread(self._timeline.begin, start, list(self._recovered_tables.values()))
        await self._store_timeline()
        self._recovered_transactions = {
            transaction.id
            for transaction in self._transactions.pending()
            if LAYOUT_SUBJECT not in transaction.subjects
        }
        previous = self._timeline.writer_of(start.lsn) or start
        self._header = self._header_for(f"{previous.boot} {start.lsn}".encode())
        self._recovered_lsn = start.lsn
        # The flags may be from after a resize that the folder does not know.
        placement = self._shard.placement
        is_known = len(configured_urls) in placement.counts
        urls = placement.peers if is_known else configured_urls
        await self._compare_with_due(self._cluster.peers_at(urls))

    async def run(self) -> None:
        """Compare and store marks once a second, until cancelled."""
        while True:
            await asyncio.sleep(_COMPARE_EVERY_S)
            await self.compare()
            await self.store_marks()
            if self._must_notify:  # so that the other shards stop serving the same tables
                with suppress(ShardwellError):
                    await self._cluster.peers[0].call(Reconcile())
                    self._must_notify = False

    async def compare(self) -> None:
        """Exchange marks with the shards that may not have this one's latest."""
        await self._compare_with_due(self._cluster.peers)

    async def store_marks(self) -> None:
        """Write the other shards' marks to the folder, if they have changed and it can be done."""
        if not self._is_timeline_stored:
            async with self._lock:
                await self._store_timeline()
        if (marks := dict(self._marks)) != self._stored_marks:
            with suppress(OSError):
                await in_thread(self._wal.data_dir.marks.write, marks)
                self._stored_marks = marks

    async def answer(self, request: CompareMarks) -> Marks:
        """Take another shard's marks, and return this one's."""
        await self._receive(request.shard, request.marks)
        return self._marks_for(request.shard)

    def header(self, checked: bytes | None, *, is_write: bool) -> bytes:
        """Return a reply's description of the log. `checked` is the request's mark, if any."""
        lsn = self._wal.synced_lsn if is_write and self._gives_marks else 0
        if lsn <= (self._recovered_lsn or 0):  # this process has not written it
            lsn = 0
        if checked:
            return b"%s %d" % (self._header_for(b" ".join(checked.split()[1:])), lsn)
        return b"%s %d" % (self._header, lsn)

    async def check_header(self, header: bytes) -> None:
        """Check the mark that a client has sent with a request."""
        try:
            folder, boot, lsn = header.decode().split()
            mark = LogMark(folder, boot, int(lsn))
        except ValueError:
            raise InvalidInputError("the request's mark of the log is not valid") from None
        await self._check(mark)

    async def _compare_with_due(self, peers: Sequence[Peer]) -> None:
        number, layout = self._shard.place
        if not (self._shard.place.is_member or self._shard.catalog.tables):
            return
        others = [other for other, _ in enumerate(peers) if (other == 0) != (number == 0)]
        # Shard 1 always asks, because an old shard 0 may not know that there are other shards.
        has_news = number == 1 or (number > 1 and self._own_mark() != self._delivered)
        due = [other for other in others if has_news or self._epochs.get(other, -1) < layout.epoch]
        await asyncio.gather(*(self._compare_with(other, peers[other]) for other in due))

    async def _compare_with(self, other: int, peer: Peer) -> None:
        marks = self._marks_for(other)
        with suppress(ShardwellError, TimeoutError):
            async with asyncio.timeout(_TIMEOUT_S):
                reply = await peer.link.send(CompareMarks(self._shard.place.shard, marks))
            await self._receive(other, reply)
            self._delivered = marks.own

    def _own_mark(self) -> LogMark | None:
        lsn = self._wal.synced_lsn
        writer = self._timeline.writer_of(lsn) if self._gives_marks else None
        return LogMark(self._wal.data_dir.copy_id, writer.boot, lsn) if writer else None

    def _marks_for(self, other: int) -> Marks:
        layout, other_epoch = self._shard.place.layout, self._epochs.get(other, -1)
        return Marks(
            # A new mark replaces the one that the other shard has, which must be checked first.
            own=self._own_mark() if other in self._epochs else None,
            yours=self._marks.get(other),
            epoch=layout.epoch,
            peers=list(layout.peers) if other_epoch < layout.epoch else [],
        )

    async def _receive(self, other: int, marks: Marks) -> None:
        is_old = await self._check(marks.yours)
        async with self._lock:
            if marks.peers and self._has_missed_resize(marks, is_old):
                cause = f"{_OLD_COPY}, from before a resize, and has discarded its rows"
                await self._record_loss(cause, self._pipeline.last_lsn, None)
                layout = ShardLayout(marks.epoch, tuple(marks.peers))
                await self._participant.skip_to_layout(layout, cause)
        self._epochs[other] = marks.epoch
        if marks.own is not None and marks.epoch >= self._shard.place.layout.epoch:
            known = self._marks.get(other)
            if known is None or known.boot != marks.own.boot or known.lsn < marks.own.lsn:
                self._marks[other] = marks.own

    def _has_missed_resize(self, marks: Marks, is_old: bool) -> bool:
        """Return whether this very folder has been in a later layout than it has now.

        A member logs a resize's plan before any shard commits it. So it is rightly behind only
        while it is in a resize, and then by one epoch.
        """
        if marks.yours is None or marks.yours.folder != self._wal.data_dir.copy_id:
            return False
        lag = marks.epoch - self._shard.placement.epoch
        if is_old:
            return lag > 0
        return self._shard.place.is_member and lag > (self._shard.placement.resize is not None)

    async def _check(self, mark: LogMark | None) -> bool:
        """Return whether the folder lacks writes up to `mark`, once that has been recorded."""
        if self._recovered_lsn is None:
            raise UnavailableError("the shard is reading its rows", "not_ready")
        if mark is None or mark.folder != self._wal.data_dir.copy_id or mark.boot == self._boot:
            return False
        if (fork_lsn := self._timeline.fork_before(mark.boot, mark.lsn)) is None:
            return False
        topic = f"{_NOTICED_FAMILY}/{mark.boot}"
        async with self._lock:
            if not self._pipeline.metadata_store.get_topic(topic):
                cause = f"{_OLD_COPY}, which lacks records up to {mark.lsn}"
                receipt = MetadataEntry(topic, "mark", mark.model_dump())
                await self._record_loss(cause, fork_lsn, receipt)
            await self._pipeline.wait_durable(is_synced=True)
        return True

    async def _record_loss(self, cause: str, fork_lsn: int, receipt: MetadataEntry | None) -> None:
        """Mark the tables that the folder had when a process started on it at `fork_lsn`."""
        assert self._recovered_lsn is not None
        catalog, old_ids = self._shard.catalog, self._timeline.tables_at(fork_lsn)

        def old_names(tables: Mapping[str, Table]) -> list[str]:
            ids = self._recovered_tables
            return [name for name, table in tables.items() if ids.get(table) in old_ids]

        record = MarkLoss(cause, old_names(catalog.tables), old_names(catalog.staged))
        if record.tables:
            _log.error("%s. Its tables are refused until they are loaded or accepted", cause)
        await self._pipeline.replay(LogEntry(0, record))  # at once, even if the disk is full
        # These ended long ago. To repeat a drop or a clear would destroy what was trained since.
        for transaction in self._transactions.pending():
            if fork_lsn >= self._recovered_lsn and transaction.id in self._recovered_transactions:
                await self._transactions.remove(transaction.id)
        await self._pipeline.commit(record, metadata=receipt, is_synced=True)
        self._timeline.forget(old_ids)
        await self._store_timeline()
        self._must_notify = True

    async def _store_timeline(self) -> None:
        self._is_timeline_stored = False
        with suppress(OSError):
            await in_thread(self._timeline.store)
            self._gives_marks = self._is_timeline_stored = True

    def _header_for(self, checked: bytes) -> bytes:
        """Describe this process, and the `BOOT LSN` up to which a client need show no mark."""
        return f"{self._wal.data_dir.copy_id} {self._boot} ".encode() + checked
