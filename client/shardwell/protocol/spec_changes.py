"""Compares specs, and decides whether one table's rows can be loaded into another table."""

import math
from typing import Any

from shardwell.protocol.errors import ConflictError
from shardwell.protocol.model import Model
from shardwell.protocol.optimizers import GradientOptimizer
from shardwell.protocol.specs import DenseSpec, Spec


def differences(existing: Model, wanted: Model, prefix: str = "") -> list[str]:
    """Return one phrase for each setting in which two specs differ."""
    old: dict[str, Any] = dict(existing)
    new: dict[str, Any] = dict(wanted)
    phrases = []
    for field in ["kind"] if old.get("kind") != new.get("kind") else old:
        if isinstance(old[field], Model) and isinstance(new[field], Model):
            phrases += differences(old[field], new[field], f"{prefix}{field}.")
        elif old[field] != new[field]:
            phrases.append(f"{prefix}{field} is {old[field]!r}, not {new[field]!r}")
    return phrases


def row_contents(spec: Spec) -> str:
    """Describe what a row stores. Tables with equal layouts and descriptions can exchange rows."""
    optimizers = " and ".join(weight_group.optimizer.kind for weight_group in spec.weight_groups)
    counts = f", {spec.count_columns} counts" if spec.count_columns else ""
    admission = ", admission" if getattr(spec, "admission", None) else ""
    dtype = (
        "" if spec.weight_groups[0].dtype == "float32" else f", in {spec.weight_groups[0].dtype}"
    )
    return f"{spec.kind} with {optimizers}{counts}{admission}{dtype}"


def require_same_rows(live: Spec, incoming: Spec) -> None:
    if (live_contents := row_contents(live)) != (saved_contents := row_contents(incoming)):
        raise ConflictError(
            f"table {live.name!r} is {live_contents}, but was saved as {saved_contents}: "
            "take the weights only"
        )


def can_keep_state(live: Spec, incoming: Spec) -> bool:
    """Return whether the optimizer state of one table's rows means the same in the other."""
    live_kinds, incoming_kinds = (
        [spec.kind, *(weight_group.optimizer.kind for weight_group in spec.weight_groups)]
        for spec in (live, incoming)
    )
    return live_kinds == incoming_kinds


def without_rates(spec: Spec) -> Spec:
    """Return what identifies a table: its spec, with every learning rate set to zero."""
    optimizers = {field: value for field, value in spec if isinstance(value, GradientOptimizer)}
    return spec.with_changes(
        {field: optimizer.with_changes({"lr": 0}) for field, optimizer in optimizers.items()}
    )


def require_same_table(existing: Spec, wanted: Spec, *, is_read_only: bool = False) -> None:
    """Raise if two specs differ in more than their learning rates."""
    if changes := differences(without_rates(existing), without_rates(wanted)):
        replace = "" if is_read_only else ", or remove it with `drop_table`"
        raise ConflictError(
            f"table {wanted.name!r} exists with another spec: {'; '.join(changes)}. "
            f"Give the spec that it has{replace}"
        )


def layout_mismatch(live: Spec, incoming: Spec, source: str) -> ConflictError:
    resize = "ask for a resize, " if live.kind == incoming.kind == "dense" else ""
    return ConflictError(
        f"table {live.name!r} is {live.layout}, but in {source} it is {incoming.layout}. "
        f"Drop it first, {resize}or load under another name"
    )


def describe_dense_resize(old: Spec, new: Spec, *, merge: bool = False) -> str:
    """Describe what resizing a dense table does to its weights, or raise if it is impossible."""
    if not (isinstance(old, DenseSpec) and isinstance(new, DenseSpec)):
        raise ConflictError(
            f"only dense tables are resized, and one is {old.layout}, one {new.layout}"
        )
    if len(old.shape) != len(new.shape) or not old.shape:
        raise ConflictError(
            f"a resize keeps the number of axes: {old.shape} cannot become {new.shape}"
        )
    if merge:
        raise ConflictError(f"table {new.name!r} can be resized or merged, but not both")
    preserved = math.prod(map(min, old.shape, new.shape))
    return (
        f"resized from {old.shape} to {new.shape}: kept {preserved:,} weights, dropped "
        f"{old.size - preserved:,}, and gave {new.size - preserved:,} new ones their initial value"
    )
