"""For Lightning: `Trainer(plugins=[TableCheckpoints(ps, model)])` saves and restores the rows."""

import os
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from shardwell.sync import SyncClient
from shardwell.torch import companions
from shardwell.torch.team import Team

__all__ = ["TableCheckpoints"]
_KEY = "shardwell"


class TableCheckpoints(TorchCheckpointIO):  # type: ignore[misc]
    """Each file that the Trainer saves, loads or deletes has the model's rows go with it."""

    def __init__(self, ps: SyncClient, model: torch.nn.Module) -> None:
        self._ps = ps
        self._model = model

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        # Only the lowest rank comes here, and the others wait for it.
        name = companions.save_beside(self._ps, _whole(path), Team({"model": self._model}).tables)
        super().save_checkpoint(
            checkpoint | {_KEY: {"version": 1, "rows": name}}, path, storage_options
        )
        companions.delete_beside(self._ps, _whole(path), but=name)

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint: dict[str, Any] = super().load_checkpoint(path, *args, **kwargs)
        if _KEY in checkpoint:
            team = Team({"model": self._model})
            team.once(lambda: self._ps.load(checkpoint[_KEY]["rows"], tables=team.tables))
            team.reopen(self._ps)
        return checkpoint

    def remove_checkpoint(self, path: Any) -> None:
        super().remove_checkpoint(path)
        companions.delete_beside(self._ps, _whole(path))


def _whole(path: Any) -> str:
    return str(path) if "://" in str(path) else os.path.realpath(path)
