"""What a run keeps in its checkpoint, and how another goes on from there."""

from dataclasses import MISSING, asdict, fields
from typing import Any

import shardwell as sw
from shardwell_server.training.features import Split
from shardwell_server.training.trainer import Settings

_VERSION = 1
_FREE_TO_CHANGE = ("name", "epochs")


def metadata(settings: Settings, split: Split, position: list[int]) -> dict[str, Any]:
    return asdict(settings) | {"version": _VERSION, "data": split.fingerprint, "position": position}


def is_run(checkpoint: sw.Checkpoint) -> bool:
    return {"data", "position", "epochs"} <= checkpoint.metadata.keys()


def saved_position(checkpoint: sw.Checkpoint, settings: Settings, split: Split) -> Any:
    saved = checkpoint.metadata
    if not is_run(checkpoint):
        raise sw.ConflictError(f"checkpoint {checkpoint.name!r} is not from `shardwell train`")
    if saved.get("version", 1) not in range(1, _VERSION + 1):
        raise sw.CheckpointError(
            f"run {checkpoint.name!r} is from a newer Shardwell", "checkpoint_too_new"
        )
    if saved["data"] != split.fingerprint:
        raise sw.ConflictError(
            f"run {checkpoint.name!r} was trained on other data: it cannot go on"
        )
    for field in fields(settings):
        # A run from before a setting existed had its default, if it has one.
        value = getattr(settings, field.name)
        had = saved.get(field.name, value if field.default is MISSING else field.default)
        if field.name not in _FREE_TO_CHANGE and had != value:
            raise sw.ConflictError(
                f"run {checkpoint.name!r} cannot go on: it had {field.name} {had}, not {value}"
            )
    return saved["position"]
