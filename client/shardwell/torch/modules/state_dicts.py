"""A table's entries in a `state_dict`.

Up to the size limit it has all rows: an offloaded module's `weight`, and any others as `other_ids`
and `other_values`. Beyond it, `anchor` holds a stamp by which a load tells if the rows changed.
"""

import logging
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from shardwell.protocol.bundles import Floats
from shardwell.protocol.errors import InvalidInputError, ShardwellError, UnavailableError
from shardwell.tables.inputs import Keys
from shardwell.torch.weights.weight import TableWeight

_UNKNOWN = 0.0
_EXACT_IN_FLOAT32 = 1 << 24
_UNREACHABLE_FOR_S = 2
_KEYS = "anchor", "weight", "other_ids", "other_values"


class _Mode(threading.local):
    """What this thread's state dictionaries hold of their tables."""

    has_rows = True
    has_stamps = True


_mode = _Mode()


@contextmanager
def without_rows(*, stamps: bool = False) -> Iterator[None]:
    """Leave the rows out, since a checkpoint of the tables goes with the state."""
    old_mode = _mode.has_rows, _mode.has_stamps
    _mode.has_rows, _mode.has_stamps = False, stamps
    try:
        yield
    finally:
        _mode.has_rows, _mode.has_stamps = old_mode


@contextmanager
def without_table_parameters(module: torch.nn.Module) -> Iterator[None]:
    """Hide a module's table from PyTorch's code, which then deals with the rest of its state."""
    state = vars(module)
    parameters, weight = state["_parameters"], state["table_weight"]
    state["_parameters"] = {
        name: parameter
        for name, parameter in parameters.items()
        if name not in ("other_rows", module.parameter_name)
        or (parameter is not weight.parameter and parameter is not weight.other_rows)
    }
    try:
        yield
    finally:
        parameters.update(state["_parameters"])
        state["_parameters"] = parameters


def holds_rows(weight: TableWeight) -> bool:
    """Return whether a `state_dict` that was taken now would have the table's rows."""
    return _mode.has_rows and _fits(weight, *_describe(weight))


def save(weight: TableWeight, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
    weight.run_checks()
    stamp, rows = _describe(weight) if _mode.has_stamps else (_UNKNOWN, 0)
    has_rows = _mode.has_rows and _fits(weight, stamp, rows)
    entries = {}
    if has_rows and weight.num_embeddings is not None:
        weight.expand()
        entries["weight"] = weight.parameter if keep_vars else weight.parameter.detach()
    else:
        entries["anchor"] = weight.parameter.new_full((1,), stamp, dtype=torch.float32)
    if has_rows:
        keys, values = other_rows(weight)
        if keys.size or weight.num_embeddings is None:
            entries["other_ids"] = torch.from_numpy(keys.view(np.int64))
            entries["other_values"] = torch.from_numpy(values)
    elif _mode.has_rows:
        entries["anchor"] = _Stamp.of(entries["anchor"], weight.name)
        logging.getLogger("shardwell").warning("%s", _lacks_rows(weight.name))
    destination.update({prefix + key: entry for key, entry in entries.items()})
    # `torch.distributed.checkpoint` loads into these tensors, and needs no `load_state_dict`.
    targets = {key: entry for key, entry in entries.items() if key != "weight"}
    if targets and stamp != _UNKNOWN and not torch.is_inference_mode_enabled():
        versions = [entry._version for entry in targets.values()]
        weight.pending_checks["in-place load"] = partial(
            _load_if_written, weight, targets, versions
        )


def load(
    weight: TableWeight,
    state: dict[str, Any],
    prefix: str,
    missing_keys: list[str],
    errors: list[str],
) -> None:
    """Take the table's entries out of `state`, and restore the rows or check the stamp."""
    entries = {key: state.pop(prefix + key) for key in _KEYS if prefix + key in state}
    weight.pending_checks.pop("in-place load", None)
    shape = (weight.num_embeddings, weight.dim)
    if not entries:
        missing_keys.append(prefix + ("anchor" if weight.num_embeddings is None else "weight"))
    elif "weight" in entries and tuple(entries["weight"].shape) != shape:
        errors.append(
            f"{prefix}weight of shape {tuple(entries['weight'].shape)} does not fit the module of "
            f"table {weight.name!r}: load it before `offload`, or give it to the table's set"
        )
    else:
        _restore(weight, entries, is_complete=True)


def other_rows(weight: TableWeight) -> tuple[Keys, Floats]:
    """Return the stored rows that are not in the full matrix, in the order of their ids."""
    keys, rows = weight.queue.scan(weight.plain_table)
    is_other = keys >= (weight.num_embeddings or 0)
    return keys[is_other], rows[is_other]


def _restore(weight: TableWeight, entries: dict[str, torch.Tensor], *, is_complete: bool) -> None:
    if entries.keys() == {"anchor"}:
        stamp = 0 if entries["anchor"].is_meta else float(entries["anchor"].detach())
        # The first release's anchor was an ordinary parameter, which was 0 or close to it.
        if _mode.has_stamps and abs(stamp) >= 1 and _describe(weight)[0] not in (stamp, _UNKNOWN):
            raise InvalidInputError(
                f"the rows of table {weight.name!r} have changed since this state_dict was taken, "
                "and it does not hold them. Use shardwell.torch.save and load, or load their "
                "checkpoint first"
            )
        if _mode.has_stamps:  # otherwise the tables' own load follows, which may yet fail
            _claim(weight)
        return
    _claim(weight)
    table = weight.plain_table
    keys = entries.get("other_ids", torch.empty(0)).long().cpu().numpy().view(np.uint64)
    values = entries.get("other_values", torch.empty(0, weight.dim))
    if is_complete or "other_ids" in entries:
        if (added_keys := np.setdiff1d(other_rows(weight)[0], keys)).size:
            table.delete(added_keys)
        _set_changed(weight, keys, values, ~table.contains(keys))
    if (matrix := entries.get("weight")) is not None:
        _set_changed(weight, np.arange(len(matrix), dtype=np.uint64), matrix, False)
    if weight.matrix is not None:
        weight.expand()


def _claim(weight: TableWeight) -> None:
    """Accept the rows that `offload` found as this model's, which a load has shown them to be."""
    if weight.foreign_generation is not None and weight.matrix is not None:
        weight.matrix.refresh(keep_writes=False)
    weight.foreign_generation = None


def _set_changed(weight: TableWeight, keys: Keys, rows: torch.Tensor, is_new: Any) -> None:
    """Set only what differs, so that a load of the present rows needs no right to write."""
    rows = rows.detach().cpu().clone()  # it may be the full matrix, which a call may refresh
    live_rows = torch.from_numpy(weight.plain_table.pull(keys))
    if (is_changed := (live_rows.to(rows.dtype) != rows).any(1).numpy() | is_new).any():
        weight.plain_table.set(keys[is_changed], rows[torch.from_numpy(is_changed)])


def _load_if_written(
    weight: TableWeight, targets: dict[str, torch.Tensor], versions: list[int]
) -> bool:
    if (new_versions := [entry._version for entry in targets.values()]) != versions:
        versions[:] = new_versions
        _restore(weight, targets, is_complete=False)
    return False


def _fits(weight: TableWeight, stamp: float, rows: int) -> bool:
    size = 4 * weight.dim * max(rows, weight.num_embeddings or 0)
    return stamp != _UNKNOWN and size <= weight.bytes_max


def _describe(weight: TableWeight) -> tuple[float, int]:
    """Return the table's stamp and its number of rows. With the cluster down, they are unknown."""
    queue = weight.queue
    if time.monotonic() > queue.unreachable_until:
        try:
            weight.write_back_if_allowed()
            with queue.own_calls():
                connection = queue.planner.connection
                state = weight.table.thread.run(connection.describe_cluster(weight.name))
            stamp = 1 + int(state.fingerprint_of(weight.name), 16) % _EXACT_IN_FLOAT32
            return float(stamp), state.tables[weight.name].rows
        except ShardwellError as error:  # the dense weights must stay within reach
            if isinstance(error, UnavailableError):
                queue.unreachable_until = time.monotonic() + _UNREACHABLE_FOR_S
    return _UNKNOWN, 0


def _lacks_rows(table: str) -> str:
    return (
        f"this state_dict lacks the rows of table {table!r}, which is too large or cannot be "
        "reached. Save them too with ps.save, or use shardwell.torch.save"
    )


class _Stamp(torch.Tensor):
    """A stamp that warns when it is pickled, and is a plain tensor in the file."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]  # noqa: SLF001
    table: str

    @staticmethod
    def of(tensor: torch.Tensor, table: str) -> "_Stamp":
        stamp = tensor.as_subclass(_Stamp)
        stamp.table = table
        return stamp

    def __deepcopy__(self, memo: object) -> "_Stamp":
        return _Stamp.of(self.clone(), self.table)

    def __reduce_ex__(self, protocol: Any) -> Any:
        warnings.warn(_lacks_rows(self.table), stacklevel=1)
        return self.clone().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]
