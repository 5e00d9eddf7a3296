"""The geo table: a sparse table that sums the trainers' deltas, and reports which keys changed."""

import numpy as np

from shardwell.protocol.limits import KEYS_PER_REQUEST_MAX
from shardwell.protocol.optimizers import Optimizer, Sum
from shardwell.protocol.replies import ChangesReply
from shardwell.tables.routing import distinct
from shardwell_server.storage.change_feed import KeyLog
from shardwell_server.storage.row_table import RowTable
from shardwell_server.storage.table import ReserveMemory

_LOGGED_WRITES_MAX = 4096


class GeoTable(RowTable):
    """A table with a log of recent writes.

    It keeps nothing per trainer. Each one sends the sequence number up to which it has seen the
    log.
    """

    @property
    def is_plain(self) -> bool:
        return False  # the server adds deltas, whatever optimizer the spec gives the trainers

    def start(self, expected_rows: int, reserve_memory: ReserveMemory) -> None:
        super().start(expected_rows, reserve_memory)
        self._recent_writes = KeyLog(_LOGGED_WRITES_MAX, KEYS_PER_REQUEST_MAX)
        self.feed.subscribe(self._recent_writes)

    def changes(self, since: int | None) -> ChangesReply:
        log = self._recent_writes
        if since is None or (writes := log.since(since)) is None:
            return ChangesReply(log.sequence)
        keys = np.concatenate([np.empty(0, np.uint64), *writes])
        return ChangesReply(log.sequence, distinct(keys).keys)

    def _optimizer_for(self, lr: float | None) -> Optimizer:
        assert lr is None, "TableSet refuses a learning rate for a geo table"
        return Sum()
