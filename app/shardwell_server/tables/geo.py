"""The geo table: a sparse table that adds up deltas, and can say which rows changed."""

import secrets
from collections import deque

import numpy as np

from shardwell.protocol.bundles import Floats
from shardwell.protocol.chunks import Chunk
from shardwell.protocol.errors import MemoryLimitError
from shardwell.protocol.limits import KEYS_PER_REQUEST_MAX
from shardwell.protocol.optimizers import Optimizer, Sum
from shardwell.protocol.replies import Changed
from shardwell.tables.routing import distinct
from shardwell_server.tables.row_table import RowTable
from shardwell_server.tables.table import Apply, Claim, Keys, no_limit

_LOGGED_WRITES_MAX = 4096


class GeoTable(RowTable):
    """It keeps nothing per trainer: each says up to which version it has seen the changes."""

    @property
    def is_plain(self) -> bool:
        return False

    def start(self, expected_rows: int, claim: Claim) -> None:
        super().start(expected_rows, claim)
        # It counts writes, from where no trainer's version of an earlier table can be.
        self._version = secrets.randbits(48)
        self._log: deque[Keys] = deque()
        self._logged_keys = 0

    def changes(self, since: int | None) -> Changed:
        behind = -1 if since is None else self._version - since
        if not 0 <= behind <= len(self._log):
            return Changed(self._version)
        keys = np.concatenate([np.empty(0, np.uint64), *list(self._log)[len(self._log) - behind :]])
        return Changed(self._version, distinct(keys).keys)

    def prepare_push(
        self, keys: Keys, grads: Floats, counts: Floats | None, lr: float | None, claim: Claim
    ) -> Apply:
        return self._noting(keys, super().prepare_push(keys, grads, counts, lr, claim), claim)

    def prepare_set(self, keys: Keys, rows: Floats, claim: Claim) -> Apply:
        return self._noting(keys, super().prepare_set(keys, rows, claim), claim)

    def prepare_delete(self, keys: Keys) -> Apply:
        return self._noting(keys, super().prepare_delete(keys), no_limit)

    def prepare_restore(self, chunk: Chunk, shape: tuple[int, ...] | None, claim: Claim) -> Apply:
        return self._noting(chunk.keys, super().prepare_restore(chunk, shape, claim), claim)

    def _optimizer_for(self, lr: float | None) -> Optimizer:
        assert lr is None, "a rate is refused before it gets here"
        return Sum()

    def _noting(self, keys: Keys, apply: Apply, claim: Claim) -> Apply:
        """On a full shard the log does not grow, and trainers fetch more instead."""
        try:
            claim(keys.nbytes)
            keys_max = KEYS_PER_REQUEST_MAX
        except MemoryLimitError:
            keys_max = self._logged_keys

        def apply_and_note() -> int | None:
            self._version += 1
            self._log.append(keys.copy())
            self._logged_keys += keys.size
            while self._logged_keys > keys_max or len(self._log) > _LOGGED_WRITES_MAX:
                self._logged_keys -= self._log.popleft().size
            return apply()

        return apply_and_note
