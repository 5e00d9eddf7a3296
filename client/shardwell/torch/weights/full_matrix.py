"""A table's rows 0 to n-1 in the trainer, and the writing back of changes to them."""

import threading
import time
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from shardwell.protocol.bundles import Floats
from shardwell.sync import SyncSparseTable
from shardwell.tables.inputs import Keys
from shardwell.torch.rows.request_queue import RequestQueue
from shardwell.torch.weights.devices import to_device


class FullMatrix:
    """The rows of ids 0 to n-1. `values` is the parameter's memory, which user code may write.

    A write through `.data` leaves no mark, so writes are found by comparing with the pulled rows.
    """

    def __init__(
        self,
        table: SyncSparseTable,
        queue: RequestQueue,
        rows: int,
        like: torch.Tensor,
        require_writable: Callable[[], None],
    ) -> None:
        self.steps_kept = 0  # steps for which it stays, since the loss or a tool has used it
        self.idle_lookups = 0  # outside training, since its last use
        self._table = table
        self.queue = queue
        self._require_writable = require_writable
        self._lock = threading.RLock()  # any thread's call of the client writes back
        self._pulled = self._pull(rows)
        self.values = self._pulled.to(like, copy=True)

    @property
    def age_s(self) -> float:
        return time.monotonic() - self._pulled_at

    @property
    def is_stale(self) -> bool:
        return self._as_of != (self.queue.steps, self.queue.version)

    def refresh(self, *, keep_writes: bool = True) -> None:
        with self._lock:
            if keep_writes:
                self.write_back()
            self._pulled = self._pull(len(self._pulled))
            self.values.copy_(self._pulled)

    def has_writes(self) -> bool:
        return bool(self._changed(self.values, self._pulled).any())

    def written_rows(self, keys: Keys) -> tuple[NDArray[np.int64], Floats]:
        """Return the places of those keys whose rows were written here, and these rows."""
        with self._lock:
            places = np.flatnonzero(keys < len(self._pulled))
            index = keys[places].view(np.int64)
            rows = self.values[to_device(index, self.values.device)].cpu()
            is_changed = self._changed(rows, self._pulled[index])
            return places[is_changed.numpy()], rows[is_changed].float().numpy()

    def write_back(self) -> None:
        """Set the rows that were written."""
        with self._lock:
            if (changed_ids := self._changed(self.values, self._pulled).nonzero()[:, 0]).numel():
                self._require_writable()
                rows = self.values[to_device(changed_ids, self.values.device)].float().cpu()
                with self.queue.own_calls():
                    self._table.set(changed_ids.numpy(), rows.numpy())
                self._pulled[changed_ids] = rows
                self.queue.forget_rows()

    def _pull(self, rows: int) -> torch.Tensor:
        self._as_of, self._pulled_at = (self.queue.steps, self.queue.version), time.monotonic()
        with self.queue.own_calls(), torch.inference_mode(False):
            values: Floats = self._table.pull(np.arange(rows))
            return torch.from_numpy(values)

    @staticmethod
    def _changed(rows: torch.Tensor, pulled_rows: torch.Tensor) -> torch.Tensor:
        return (rows.cpu().float() != pulled_rows.to(rows.dtype).float()).any(1)
