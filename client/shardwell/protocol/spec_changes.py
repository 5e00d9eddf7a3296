"""How two specs differ, and whether one table's rows can become another's."""

import math
from typing import Any

from shardwell.protocol.errors import ConflictError
from shardwell.protocol.model import Model
from shardwell.protocol.specs import DenseSpec, Spec


def differences(existing: Model, wanted: Model, prefix: str = "") -> list[str]:
    """One phrase for each setting in which two specs differ."""
    old: dict[str, Any] = dict(existing)
    new: dict[str, Any] = dict(wanted)
    found = []
    for field in ["kind"] if old.get("kind") != new.get("kind") else old:
        if isinstance(old[field], Model) and isinstance(new[field], Model):
            found += differences(old[field], new[field], f"{prefix}{field}.")
        elif old[field] != new[field]:
            found.append(f"{prefix}{field} is {old[field]!r}, not {new[field]!r}")
    return found


def row_contents(spec: Spec) -> str:
    """Equal for two tables of one layout if either can take the other's whole rows."""
    optimizers = " and ".join(segment.optimizer.kind for segment in spec.segments)
    counts = f", {spec.count_columns} counts" if spec.count_columns else ""
    admission = ", admission" if getattr(spec, "admission", None) else ""
    dtype = "" if spec.segments[0].dtype == "float32" else f", in {spec.segments[0].dtype}"
    return f"{spec.kind} with {optimizers}{counts}{admission}{dtype}"


def require_same_rows(live: Spec, incoming: Spec) -> None:
    if (now := row_contents(live)) != (then := row_contents(incoming)):
        raise ConflictError(
            f"table {live.name!r} is {now}, but was saved as {then}: take the weights only"
        )


def require_same_spec(existing: Spec, wanted: Spec) -> None:
    if found := differences(existing, wanted):
        raise ConflictError(
            f"table {wanted.name!r} exists with another spec: {'; '.join(found)}. Change its "
            "settings with `configure`, or remove it with `drop_table`"
        )


def other_layout(live: Spec, incoming: Spec, source: str) -> ConflictError:
    resize = "ask for a resize, " if live.kind == incoming.kind == "dense" else ""
    return ConflictError(
        f"table {live.name!r} is {live.layout}, but in {source} it is {incoming.layout}. "
        f"Drop it first, {resize}or load under another name"
    )


def resizing(old: Spec, new: Spec, *, merge: bool = False) -> str:
    """What a resize from one shape to the other does with the weights."""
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
    kept = math.prod(map(min, old.shape, new.shape))
    return (
        f"resized from {old.shape} to {new.shape}: kept {kept:,} weights, dropped "
        f"{old.size - kept:,}, and gave {new.size - kept:,} new ones their first value"
    )
