"""The geo table: a sparse table that adds up deltas, and can say which rows changed."""

import secrets
from collections import deque

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.chunks import Chunk
from shardwell.protocol.limits import KEYS_PER_REQUEST_MAX
from shardwell.protocol.optimizers import Optimizer, Sum
from shardwell.protocol.replies import Changed
from shardwell.protocol.requests import Changes, Delete, Push, RowWrite
from shardwell.tables import routing
from shardwell_server.tables.sparse import SparseTable

_LOGGED_WRITES_MAX = 4096


class GeoTable(SparseTable):
    """It keeps nothing per trainer: each says up to which version it has seen the changes."""

    _logged_keys = 0

    def _prepare(self) -> None:
        # It counts writes, from where no trainer's version from before a restart can be.
        self._version = secrets.randbits(48)
        self._log: deque[NDArray[np.uint64]] = deque()

    def changes(self, context: Changes) -> Changed:
        behind = -1 if context.since is None else self._version - context.since
        if not 0 <= behind <= len(self._log):
            return Changed(self._version)
        keys = np.concatenate([np.empty(0, np.uint64), *list(self._log)[len(self._log) - behind :]])
        return Changed(self._version, routing.distinct(keys).keys)

    def delete(self, context: Delete) -> int:
        deleted = super().delete(context)
        self._note(context.keys)
        return deleted

    def clear(self) -> int:
        self._version += 1
        self._log.clear()
        self._logged_keys = 0
        return super().clear()

    def restore(self, chunk: Chunk, shape: tuple[int, ...] | None = None) -> None:
        super().restore(chunk, shape)
        self._note(chunk.keys)

    def _optimizer_for(self, push: Push) -> Optimizer:
        return Sum() if push.lr is None else Sum().changed({"lr": push.lr})  # which it refuses

    def _write_rows(
        self, keys: NDArray[np.uint64], values: NDArray[np.float32], context: RowWrite
    ) -> None:
        super()._write_rows(keys, values, context)
        self._note(keys)

    def _note(self, keys: NDArray[np.uint64]) -> None:
        self._version += 1
        self._log.append(keys.copy())
        self._logged_keys += keys.size
        while self._logged_keys > KEYS_PER_REQUEST_MAX or len(self._log) > _LOGGED_WRITES_MAX:
            self._logged_keys -= self._log.popleft().size
