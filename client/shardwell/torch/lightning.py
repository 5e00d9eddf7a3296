"""For Lightning: with `Trainer(callbacks=[TableCheckpoints(ps)])`, checkpoints cover the rows."""

import functools
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelPruning
from lightning.pytorch.plugins.io import CheckpointIO

from shardwell.protocol.errors import InvalidInputError
from shardwell.sync import SyncClient
from shardwell.torch import companions
from shardwell.torch.team import Team

__all__ = ["TableCheckpoints"]
_KEY = "shardwell"


class TableCheckpoints(Callback):  # type: ignore[misc]
    """Each file that the Trainer saves, loads or deletes has the model's rows go with it."""

    def __init__(self, ps: SyncClient) -> None:
        if not isinstance(ps, SyncClient):
            raise InvalidInputError("TableCheckpoints takes a client from connect_sync")
        self._ps = ps

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Lightning calls this before it reads or writes any checkpoint."""
        if any(isinstance(each, ModelPruning) for each in trainer.callbacks):
            warnings.warn("ModelPruning passes over the rows that are in tables", stacklevel=1)
        if not isinstance(trainer.strategy.checkpoint_io, _WithRows):
            trainer.strategy.checkpoint_io = files = _WithRows(self._ps, trainer)
            # No hook is both run on every rank and told the path.
            trainer.save_checkpoint = functools.partial(files.save_all, trainer.save_checkpoint)


class _WithRows(CheckpointIO):  # type: ignore[misc]
    """It leaves the files themselves to the plugin that the Trainer had."""

    def __init__(self, ps: SyncClient, trainer: Trainer) -> None:
        self._ps = ps
        self._trainer = trainer
        self._files = trainer.strategy.checkpoint_io
        self._rows: str | None = None  # the checkpoint for the file that is being saved

    def save_all(self, save_file: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
        """The rows go first, once every rank's last push is applied."""
        team, path = self._team(), _whole(filepath)

        def save_rows() -> None:
            self._rows = companions.save_beside(self._ps, path, team.tables)

        if team.tables:
            team.once(save_rows)
        try:
            old_text = b"" if self._rows is None else _text_of(path)
            save_file(filepath, *args, **kwargs)
            if self._rows is not None:
                companions.delete_beside(self._ps, path, old_text, but=self._rows)
        finally:
            self._rows = None

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        if self._rows is not None:
            checkpoint = checkpoint | {_KEY: companions.pointer_to(self._rows)}
        self._files.save_checkpoint(checkpoint, path, storage_options=storage_options)

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint: dict[str, Any] = self._files.load_checkpoint(path, *args, **kwargs)
        if _KEY in checkpoint:
            team = self._team()
            team.once(lambda: companions.load_beside(self._ps, checkpoint[_KEY], team.tables))
            team.reopen(self._ps)
        return checkpoint

    def remove_checkpoint(self, path: Any) -> None:
        old_text = _text_of(path)
        self._files.remove_checkpoint(path)
        companions.delete_beside(self._ps, _whole(path), old_text)

    def teardown(self) -> None:
        self._files.teardown()

    def _team(self) -> Team:
        return Team({"model": self._trainer.lightning_module})


def _text_of(path: Any) -> bytes:
    """What `torch.save` wrote there beside the tensors, if anything. It is never unpickled."""
    with (
        suppress(OSError, ValueError, BadZipFile),
        get_filesystem(path).open(str(path)) as file,
        ZipFile(file) as archive,
    ):
        return b"".join(archive.read(each) for each in archive.namelist() if each.endswith(".pkl"))
    return b""


def _whole(path: Any) -> str:
    """A link such as `last.ckpt` is not followed: the rows stay with the file that it leads to."""
    return str(path) if "://" in str(path) else str(Path(path).parent.resolve() / Path(path).name)
