"""The optimizer state of a table's rows, as a `TableOptimizer`'s `state_dict` holds it.

It is there whenever the model's `state_dict` has the rows, so that the two together resume a run
as PyTorch's do.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xxhash

from shardwell.protocol.chunks import CHUNK_BYTES, Chunk
from shardwell.protocol.errors import ConflictError, InvalidInputError
from shardwell.protocol.limits import KEYS_PER_REQUEST_MAX
from shardwell.sync import SyncSparseTable
from shardwell.tables.restoring import restore_chunk
from shardwell.torch.modules.state_dicts import holds_rows
from shardwell.torch.weights.weight import TableWeight

HASH_KEY = "row_state_hash"


class RowStates:
    """The rows' states of some tables, which are in the order of their parameter groups."""

    def __init__(self, weights: Sequence[TableWeight]) -> None:
        self._weights = weights
        self._last_saves: dict[TableWeight, tuple[str, int, int]] = {}

    def add_to(self, state_dict: dict[str, Any], groups: Sequence[dict[str, Any]]) -> None:
        """Add the states under "rows", and a hash of each to its table's parameter group."""
        for weight, group in zip(self._weights, groups, strict=False):
            if (entry := _entry_of(weight)) is not None:
                state_dict.setdefault("rows", {})[weight.name] = entry
                group[HASH_KEY] = _hash_of(entry)
                self._last_saves[weight] = _moment(weight, group[HASH_KEY])

    def load_from(self, state_dict: Mapping[str, Any], groups: Sequence[dict[str, Any]]) -> None:
        """Restore the states. If a tool has dropped them, raise unless they are unchanged."""
        for weight, group in zip(self._weights, groups, strict=False):
            entry = state_dict.get("rows", {}).get(weight.name)
            saved_hash = group.get(HASH_KEY) if entry is None else _hash_of(entry)
            # Accelerate loads what it has just saved, which must not undo other trainers' steps.
            if saved_hash is None or self._last_saves.get(weight) == _moment(weight, saved_hash):
                continue
            if entry is not None:
                _restore(weight, entry)
            elif (live_entry := _entry_of(weight)) and _hash_of(live_entry) != saved_hash:
                raise InvalidInputError(
                    f"this state lacks the optimizer state of table {weight.name!r}, which "
                    "torch.distributed.checkpoint leaves out. Save the tables too with ps.save and "
                    "load them first, or use shardwell.torch.save and load"
                )


def _moment(weight: TableWeight, state_hash: str) -> tuple[str, int, int]:
    """Return what identifies a saved state, and this process's steps and writes so far."""
    return state_hash, weight.queue.steps, weight.queue.version


def _hash_of(entry: Mapping[str, Any]) -> str:
    digest = xxhash.xxh3_64(entry["ids"].cpu().contiguous().numpy())
    digest.update(entry["state"].cpu().contiguous().numpy())
    return digest.hexdigest()


def _entry_of(weight: TableWeight) -> dict[str, Any] | None:
    """Return the state of each stored row, unless there is none or the table is too large."""
    spec = weight.plain_table.spec
    has_state = spec.kind == "sparse" and spec.optimizer.initial_state(spec.dim).size > 0
    if not (has_state and holds_rows(weight)):
        return None
    with weight.queue.own_calls():
        rows = _stored_rows(weight.plain_table)
    ids, state = torch.from_numpy(rows.keys.view(np.int64)), torch.from_numpy(rows.state)
    return {"optimizer": spec.optimizer.kind, "ids": ids, "state": state}


def _restore(weight: TableWeight, saved: Mapping[str, Any]) -> None:
    """Give the rows their saved state, and any others the initial one. Weights stay as they are."""
    table, spec = weight.plain_table, weight.plain_table.spec
    initial_state = spec.optimizer.initial_state(spec.dim)
    if (saved["optimizer"], saved["state"].shape[1]) != (spec.optimizer.kind, initial_state.size):
        return  # another kind of optimizer starts afresh, as in `shardwell.torch.load`
    keys = saved["ids"].cpu().numpy().view(np.uint64)
    rows = _stored_rows(table)
    if (new_keys := np.setdiff1d(keys, rows.keys)).size:
        weight.require_writable()
        table.set(new_keys, table.pull(new_keys))
        rows = _stored_rows(table)
    state = np.tile(initial_state, (rows.keys.size, 1))
    state[np.searchsorted(rows.keys, keys)] = saved["state"].cpu().numpy()
    # Only what differs is written, so that a load of the present state needs no right to write.
    changes = rows._replace(state=state).take((state != rows.state).any(1))
    if not changes.keys.size:
        return
    weight.require_writable()
    if table.stats().leased_to:
        raise ConflictError(
            f"the optimizer state of table {table.name!r} cannot be loaded while it is cached. "
            "Load it into a TableOptimizer with no cache first, or use shardwell.torch.load",
            "table_leased",
        )
    connection = weight.queue.planner.connection
    part_rows = max(1, CHUNK_BYTES * changes.keys.size // changes.nbytes)
    for start in range(0, changes.keys.size, part_rows):
        part, generation = changes.take(slice(start, start + part_rows)), weight.generation
        table.thread.run(restore_chunk(connection.cluster, spec, generation, part))


def _stored_rows(table: SyncSparseTable) -> Chunk:
    """Return every row in the order of the keys. A key that waits for admission has none."""
    spec = table.spec

    async def scan() -> list[Chunk]:
        chunks = table.wrapped.chunks(KEYS_PER_REQUEST_MAX, state=True)
        return [chunk async for chunk in chunks if chunk.weights.size]

    widths = spec.dim, spec.optimizer.initial_state(spec.dim).size
    weights, state = (np.empty((0, width), np.float32) for width in widths)
    no_rows = Chunk(np.empty(0, np.uint64), weights, state, np.empty((0, spec.count_columns)))
    rows = Chunk._make(map(np.concatenate, zip(no_rows, *table.thread.run(scan()), strict=True)))
    return rows.take(np.argsort(rows.keys))
