"""What a table needs to say which rows changed, or went, since one of its recent saves.

Each save ends an epoch, and rows are stamped with the epoch in which they change. None of it
outlives the process: a save then holds every row, as it does whenever the changes are not known.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwell_server.tables.rows.index import POSITIONS
from shardwell_server.tables.rows.row_store import RowStore

_SAVES_MAX = 16
_DECAYS_MAX = 64  # a load makes a pass for each
_EPOCH_MAX = 255  # a stamp is one byte
_DELETED_KEYS_MIN = 1 << 20  # that may be kept, even by a smaller table


class Since(NamedTuple):
    """What else happened to a table after a save: keys went, shrinks decayed it, and saves came."""

    deleted: list[NDArray[np.uint64]]
    decays: list[float]
    saves: list[str]


class History:
    def __init__(self, stores: Sequence[RowStore]) -> None:
        self._stores = stores
        self._ended: dict[str, int] = {}  # by save id, the last epoch that it holds
        self._deleted: dict[int, list[NDArray[np.uint64]]] = {}
        self._deleted_keys = 0
        self._decays: list[tuple[int, float]] = []  # of each whole shrink, with its epoch
        self._shrunk_to = 0  # the position that one under way has reached

    def since(self, save_id: str | None) -> tuple[int | None, Since | None]:
        """The save's epoch, and what came after it, if they are known."""
        if (epoch := self._ended.get(save_id or "")) is None or self._shrunk_to:
            return None, None
        return epoch, Since(
            [keys for when, each in self._deleted.items() if when > epoch for keys in each],
            [decay for when, decay in self._decays if when > epoch],
            [save for save, when in self._ended.items() if when > epoch],
        )

    def note_shrink(self, decay: float, positions: range) -> None:
        """It changes every row's counts in a way that a load can repeat, so it stamps none."""
        if positions.start != self._shrunk_to or len(self._decays) >= _DECAYS_MAX:
            self.forget()  # one was cut off
        self._shrunk_to = positions.stop % POSITIONS
        if not self._shrunk_to and (epoch := self._stores[0].epoch):
            self._decays.append((epoch, decay))

    def end_epoch(self, save_id: str) -> None:
        if self._shrunk_to:  # half decayed, so nothing can be built on this save
            self.forget()
            return
        if self._stores[0].epoch == _EPOCH_MAX:
            self.forget()
        self._ended[save_id] = epoch = self._stores[0].epoch
        self._ended = dict(list(self._ended.items())[-_SAVES_MAX:])
        self._deleted = {
            when: each for when, each in self._deleted.items() if when > min(self._ended.values())
        }
        self._decays = [each for each in self._decays if each[0] > min(self._ended.values())]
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
                self.forget()

    def forget(self) -> None:
        self._ended, self._deleted, self._deleted_keys, self._decays = {}, {}, 0, []
        for store in self._stores:
            store.forget_stamps()
