"""A table's change feed: which keys changed since a consumer last looked.

It reports keys, and the consumer then reads their current rows from the table. It remembers them
at two resolutions, because its consumers lag by very different amounts:

- Geo trainers and a resize are seconds behind. They subscribe a `KeyLog`, which gets the keys of
  every write, so its cost grows with the writes.
- An incremental save may be hours behind. Each save ends an epoch, and each row carries the last
  epoch in which it changed, its dirty epoch, at a cost of one byte. Serving shards get their
  changes from those saves.

The feed does not outlive the process. A consumer whose changes are unknown reads the whole table.
"""

import math
import secrets
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.errors import MemoryLimitError
from shardwell_server.storage.rows.index import POSITIONS
from shardwell_server.storage.rows.row_store import ReserveMemory, RowStore

_SAVES_MAX = 16
_DECAYS_MAX = 64  # a load makes one pass over the table for each decay
_EPOCH_MAX = 255  # a dirty epoch is one byte
_DELETED_KEYS_MIN = 1 << 20  # the feed keeps this many deleted keys, or as many as there are rows

Keys = NDArray[np.uint64]


class KeyLog:
    """The keys of a table's recent writes, in order. Beyond its limits it forgets the oldest.

    `on_append` is told how many keys each write had. It may be called in a worker thread.
    """

    def __init__(
        self,
        writes_max: float = math.inf,
        keys_max: float = math.inf,
        on_append: Callable[[int], None] = lambda key_count: None,
    ) -> None:
        # A random start, so that a reader's number from an earlier table never seems recent.
        self.sequence = secrets.randbits(48)
        self._writes_max, self._keys_max = writes_max, keys_max
        self._on_append = on_append
        self._writes: deque[Keys] = deque()
        self._key_count = 0

    def since(self, sequence: int) -> list[Keys] | None:
        """Return the writes after `sequence`, or None if some are forgotten. Hold the read lock."""
        if not 0 <= (lag := self.sequence - sequence) <= len(self._writes):
            return None
        return list(self._writes)[len(self._writes) - lag :]

    def drain(self) -> list[Keys]:
        """Remove and return all writes. A log without limits needs no lock for this."""
        return [self._pop_oldest() for _ in range(len(self._writes))]

    def prepare_append(self, keys: Keys, reserve_memory: ReserveMemory) -> Callable[[], None]:
        """Reserve memory for a write's keys. If there is none, a log with limits stops growing."""
        keys_max = self._keys_max
        if keys_max < math.inf:
            try:
                reserve_memory(keys.nbytes)
            except MemoryLimitError:
                keys_max = self._key_count

        def append() -> None:
            self.sequence += 1
            self._writes.append(keys.copy())
            self._key_count += keys.size
            while self._key_count > keys_max or len(self._writes) > self._writes_max:
                self._pop_oldest()
            self._on_append(keys.size)

        return append

    def _pop_oldest(self) -> Keys:
        keys = self._writes.popleft()
        self._key_count -= keys.size
        return keys


class ChangesSinceSave(NamedTuple):
    """What happened after a save that no dirty epoch shows: deletions, decays and later saves."""

    deleted: list[Keys]
    decays: list[float]
    saves: list[str]


class ChangeFeed:
    """The feed of one table, whose `stores` keep each row's dirty epoch."""

    def __init__(self, stores: Sequence[RowStore]) -> None:
        self.subscribers: list[KeyLog] = []  # never rebound, since table sets refer to it
        self._stores = stores
        self._save_epochs: dict[str, int] = {}  # by save id, the last epoch that it holds
        self._deleted: dict[int, list[Keys]] = {}  # by epoch
        self._deleted_keys = 0
        self._decays: list[tuple[int, float]] = []  # of each completed shrink, with its epoch
        self._writes_at_save = 0
        self._shrunk_to = 0  # the position that a shrink in progress has reached

    # Key logs.

    def subscribe(self, log: KeyLog) -> None:
        """Give `log` the keys of each push, set, delete and restore prepared from now on."""
        self.subscribers.append(log)

    def unsubscribe(self, log: KeyLog) -> None:
        self.subscribers.remove(log)

    def prepare_publish(self, keys: Keys, reserve_memory: ReserveMemory) -> Callable[[], None]:
        """Prepare to tell the subscribers of a write. Call the result when applying it."""
        appends = [log.prepare_append(keys, reserve_memory) for log in tuple(self.subscribers)]

        def publish() -> None:
            for append in appends:
                append()

        return publish

    # Dirty epochs.

    def knows(self, save_id: str | None) -> bool:
        """Return whether it can tell what has changed since this save."""
        return save_id in self._save_epochs and not self._shrunk_to

    def last_save_within(self, writes_max: float) -> str | None:
        """Return the last save's id, unless rows have been written more often than this since."""
        save_id = next(reversed(self._save_epochs), None)
        writes = sum(store.changes for store in self._stores) - self._writes_at_save
        return save_id if self.knows(save_id) and writes <= writes_max else None

    def since_save(self, save_id: str | None) -> tuple[int | None, ChangesSinceSave | None]:
        """Return a save's epoch and what came after it, or two Nones if that is unknown."""
        if (epoch := self._save_epochs.get(save_id or "")) is None or self._shrunk_to:
            return None, None
        return epoch, ChangesSinceSave(
            [
                keys
                for change_epoch, batches in self._deleted.items()
                if change_epoch > epoch
                for keys in batches
            ],
            [decay for change_epoch, decay in self._decays if change_epoch > epoch],
            [save for save, change_epoch in self._save_epochs.items() if change_epoch > epoch],
        )

    def record_save(self, save_id: str) -> None:
        """End the current epoch, so that a later save can ask for the changes since this one."""
        if self._shrunk_to:  # half of the rows are decayed, so nothing can build on this save
            self.forget_saves()
            return
        if self._stores[0].epoch == _EPOCH_MAX:
            self.forget_saves()
        self._writes_at_save = sum(store.changes for store in self._stores)
        self._save_epochs[save_id] = epoch = self._stores[0].epoch
        self._save_epochs = dict(list(self._save_epochs.items())[-_SAVES_MAX:])
        oldest = min(self._save_epochs.values())
        self._deleted = {
            change_epoch: batches
            for change_epoch, batches in self._deleted.items()
            if change_epoch > oldest
        }
        self._decays = [
            (change_epoch, decay) for change_epoch, decay in self._decays if change_epoch > oldest
        ]
        self._deleted_keys = sum(
            keys.size for batches in self._deleted.values() for keys in batches
        )
        for store in self._stores:
            store.epoch = epoch + 1

    def record_shrink(self, decay: float, positions: range) -> None:
        """Record a step of a shrink. A load can repeat the decay, so it makes no row dirty."""
        if positions.start != self._shrunk_to or len(self._decays) >= _DECAYS_MAX:
            self.forget_saves()  # a shrink was interrupted, or a load would take too many passes
        self._shrunk_to = positions.stop % POSITIONS
        if not self._shrunk_to and (epoch := self._stores[0].epoch):
            self._decays.append((epoch, decay))

    def record_deleted(self, keys: Keys) -> None:
        """Record keys whose rows are gone, and with them their dirty epochs."""
        if (epoch := self._stores[0].epoch) and keys.size:
            self._deleted.setdefault(epoch, []).append(keys.copy())
            self._deleted_keys += keys.size + 16  # an array's overhead, in keys
            row_count = sum(store.count for store in self._stores)
            if self._deleted_keys > max(_DELETED_KEYS_MIN, row_count):
                self.forget_saves()

    def forget_saves(self) -> None:
        """Stop tracking changes for earlier saves, so that the next one writes every row."""
        self._save_epochs, self._deleted, self._deleted_keys, self._decays = {}, {}, 0, []
        for store in self._stores:
            store.clear_dirty_epochs()
