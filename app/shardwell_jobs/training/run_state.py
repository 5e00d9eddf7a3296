"""The checkpoint metadata that lets a run resume: its settings, data fingerprint and position."""

from dataclasses import MISSING, asdict, fields
from typing import Any, NamedTuple

import shardwell as sw
from shardwell_jobs.training.settings import TrainSettings

# In version 1 the position had more items. Its last two have the same meaning in both versions.
_VERSION = 2
_MAY_CHANGE_ON_RESUME = ("name", "epochs")


class RunPosition(NamedTuple):
    epochs: int  # completed
    examples: int  # of the current epoch, over all ranks


def as_metadata(settings: TrainSettings, fingerprint: str, position: RunPosition) -> dict[str, Any]:
    return asdict(settings) | {"version": _VERSION, "data": fingerprint, "position": [*position]}


def is_run(checkpoint: sw.Checkpoint) -> bool:
    """Return whether `shardwell train` saved this checkpoint."""
    return {"data", "position", "epochs"} <= checkpoint.metadata.keys()


def is_finished(run: sw.Checkpoint) -> bool:
    """Return whether the run had completed all of its epochs when it was saved."""
    metadata: dict[str, Any] = run.metadata
    return bool(_position(run).epochs >= metadata["epochs"])


def resume_position(
    checkpoint: sw.Checkpoint, settings: TrainSettings, fingerprint: str
) -> RunPosition:
    """Return where to resume, or raise if the run had other data or other settings."""
    metadata, name = checkpoint.metadata, checkpoint.name
    if not is_run(checkpoint):
        raise sw.ConflictError(f"cannot resume {name!r}: `shardwell train` did not save it")
    if metadata.get("version", 1) not in range(1, _VERSION + 1):
        raise sw.CheckpointError(f"run {name!r} is from a newer Shardwell", "checkpoint_too_new")
    if metadata["data"] != fingerprint:
        raise sw.ConflictError(
            f"cannot resume {name!r}: it was trained on other data. "
            f"To train its model further on these files, give --from {name} without --resume"
        )
    for field in fields(settings):
        value = getattr(settings, field.name)
        # A run that predates a setting used that setting's default.
        saved = metadata.get(field.name, value if field.default is MISSING else field.default)
        if field.name not in _MAY_CHANGE_ON_RESUME and saved != value:
            raise sw.ConflictError(
                f"cannot resume {name!r}: it had {field.name} {saved}, not {value}"
            )
    return _position(checkpoint)


def _position(run: sw.Checkpoint) -> RunPosition:
    metadata: dict[str, Any] = run.metadata
    return RunPosition(*metadata["position"][-2:])
