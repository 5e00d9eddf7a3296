"""The sparse table: a row per key, on shard `key % shards`."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.arrays import as_keys, require_finite, require_shape
from shardwell.protocol.counts import no_counts
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.layout import Place
from shardwell.protocol.requests import Delete, Pull, Push, RowWrite
from shardwell.protocol.specs import SparseSpec
from shardwell.tables import routing
from shardwell_server.tables.rows.index import ABSENT
from shardwell_server.tables.table import Table


class SparseTable(Table):
    spec: SparseSpec

    def pull(self, context: Pull) -> NDArray[Any]:
        keys = self._checked_keys(context)
        if context.select == "exists":
            found = [shelf.store.find(keys).found for shelf in self.shelves if shelf.dim]
            return np.asarray(np.max(found, axis=0) != ABSENT)
        if context.select == "counted":
            raise no_counts(self.spec.name)
        return self._read_rows(keys, context.missing)

    def check(self, context: RowWrite) -> None:
        keys = self._checked_keys(context)
        require_shape(context.values, (keys.size, self.dim), self.spec.name)
        require_finite(context.values)
        if vars(context).get("counts") is not None and self.spec.counts is None:
            raise no_counts(self.spec.name)

    def merge(self, pushes: list[Push]) -> Push:
        keys = np.concatenate([as_keys(push.keys) for push in pushes])
        values = np.concatenate([push.values.reshape(-1, self.dim) for push in pushes])
        return pushes[0].changed({"keys": keys, "values": values})

    def push(self, context: RowWrite) -> None:
        self.check(context)
        keys, values = as_keys(context.keys), context.values.reshape(-1, self.dim)
        share = routing.distinct(keys)
        if share.keys.size < keys.size:
            values = share.combine(values, add=isinstance(context, Push))
        self._write_distinct(share, values, context)

    def delete(self, context: Delete) -> int:
        keys = self._checked_keys(context)
        deleted = sum(shelf.store.remove(keys) for shelf in self.shelves)
        self.history.note_deleted(keys[: keys.size if deleted else 0])
        return deleted

    def work_bytes(self, context: Pull | RowWrite) -> int:
        return 0 if context.keys is None else context.keys.size * (160 + 8 * self.dim)

    def answer_bytes(self, context: Pull) -> int:
        row_bytes = {"weights": 4 * self.dim, "counted": 4 * self.dim + 8}.get(context.select, 1)
        return 0 if context.keys is None else context.keys.size * row_bytes

    def owns(self, keys: NDArray[np.uint64]) -> NDArray[np.bool_]:
        return np.asarray(routing.owners_of(keys, self.place.shards) == self.place.shard)

    def overlaps(self, other: Place) -> bool:
        return (other.shard - self.place.shard) % math.gcd(other.shards, self.place.shards) == 0

    def _write_distinct(
        self, share: routing.Routing, values: NDArray[np.float32], context: RowWrite
    ) -> None:
        self._write_rows(share.keys, values, context)

    def _checked_keys(self, context: Pull | RowWrite | Delete) -> NDArray[np.uint64]:
        keys = context.keys
        if keys is None or keys.ndim != 1 or vars(context).get("start") is not None:
            raise InvalidInputError(
                f"table {self.spec.name!r} is sparse: it takes a flat list of keys, and no range"
            )
        if (stray := routing.first_stray(keys, *self.place)) >= 0:
            key, shards = int(keys[stray]), self.place.shards
            raise InvalidInputError(
                f"key {key} belongs to shard {key % shards} of {shards}, not {self.place.shard}",
                "wrong_shard",
            )
        return keys
