"""What a table needs to say which rows changed, or went, since one of its recent saves.

Each save ends an epoch, and rows are stamped with the epoch in which they change. None of it
outlives the process: a save then holds every row, as it does whenever the changes are not known.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shardwell_server.tables.rows.row_store import RowStore

_SAVES_MAX = 16
_EPOCH_MAX = 255  # a stamp is one byte
_DELETED_KEYS_MIN = 1 << 20  # that may be kept, even by a smaller table


class History:
    def __init__(self, stores: Sequence[RowStore]) -> None:
        self._stores = stores
        self._ended: dict[str, int] = {}  # by save id, the last epoch that it holds
        self._deleted: dict[int, list[NDArray[np.uint64]]] = {}
        self._deleted_keys = 0

    def since(self, save_id: str | None) -> tuple[int | None, NDArray[np.uint64]]:
        """The save's epoch, if it is known, and the keys that went after it."""
        epoch = self._ended.get(save_id or "")
        gone = [
            keys
            for when, each in self._deleted.items()
            if epoch is not None and when > epoch
            for keys in each
        ]
        return epoch, np.concatenate([np.empty(0, np.uint64), *gone])

    def end_epoch(self, save_id: str) -> None:
        if self._stores[0].epoch == _EPOCH_MAX:
            self._forget()
        self._ended[save_id] = epoch = self._stores[0].epoch
        self._ended = dict(list(self._ended.items())[-_SAVES_MAX:])
        self._deleted = {
            when: each for when, each in self._deleted.items() if when > min(self._ended.values())
        }
        self._deleted_keys = sum(keys.size for each in self._deleted.values() for keys in each)
        for store in self._stores:
            store.epoch = epoch + 1

    def note_deleted(self, keys: NDArray[np.uint64]) -> None:
        if (epoch := self._stores[0].epoch) and keys.size:
            self._deleted.setdefault(epoch, []).append(keys.copy())
            self._deleted_keys += keys.size + 16
            if self._deleted_keys > max(
                _DELETED_KEYS_MIN, sum(each.count for each in self._stores)
            ):
                self._forget()

    def _forget(self) -> None:
        self._ended, self._deleted, self._deleted_keys = {}, {}, 0
        for store in self._stores:
            store.epoch = 0
