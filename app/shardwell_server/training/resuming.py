"""What a run keeps in its checkpoint, and how another goes on from there."""

from dataclasses import MISSING, asdict, fields
from typing import Any

import shardwell as sw
from shardwell_server.training.recipe import is_run
from shardwell_server.training.split import Split
from shardwell_server.training.trainer import Settings

_VERSION = 2  # a position ends with the passes and examples that are done; in 1 it had more
_FREE_TO_CHANGE = ("name", "epochs")


def metadata(settings: Settings, split: Split, position: list[int]) -> dict[str, Any]:
    return asdict(settings) | {"version": _VERSION, "data": split.fingerprint, "position": position}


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
            f"run {checkpoint.name!r} was trained on other data: it cannot go on. "
            f"To train its model on these files, give --from {checkpoint.name}"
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
