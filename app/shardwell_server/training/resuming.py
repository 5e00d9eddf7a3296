"""What a run keeps in its checkpoint, and how another goes on from there."""

from dataclasses import asdict
from typing import Any

import shardwell as sw
from shardwell_server.training.features import Split
from shardwell_server.training.trainer import Settings

_FREE_TO_CHANGE = ("name", "epochs")


def metadata(settings: Settings, split: Split, position: list[int]) -> dict[str, Any]:
    return asdict(settings) | {"data": split.fingerprint, "position": position}


def is_run(checkpoint: sw.Checkpoint) -> bool:
    return {"data", "position", "epochs"} <= checkpoint.metadata.keys()


def saved_position(checkpoint: sw.Checkpoint, settings: Settings, split: Split) -> Any:
    saved = checkpoint.metadata
    if not is_run(checkpoint):
        raise sw.ConflictError(f"checkpoint {checkpoint.name!r} is not from `shardwell train`")
    if saved["data"] != split.fingerprint:
        raise sw.ConflictError(
            f"run {checkpoint.name!r} was trained on other data: it cannot go on"
        )
    for name, value in asdict(settings).items():
        if name not in _FREE_TO_CHANGE and saved.get(name) != value:
            raise sw.ConflictError(
                f"run {checkpoint.name!r} cannot go on: it had {name} {saved.get(name)}, "
                f"not {value}"
            )
    return saved["position"]
