"""For Lightning: with `Trainer(callbacks=[TableCheckpoints(ps)])`, checkpoints cover the rows."""

import functools
from contextlib import suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import BaseFinetuning
from lightning.pytorch.plugins.io import CheckpointIO

from shardwell.protocol.errors import InvalidInputError
from shardwell.sync import SyncClient
from shardwell.torch.checkpoints import linked_rows
from shardwell.torch.modules.state_dicts import without_rows
from shardwell.torch.training.coordinator import RankCoordinator
from shardwell.torch.training.optimizer import TableOptimizer

__all__ = ["TableCheckpoints"]
_KEY = "shardwell"


class TableCheckpoints(Callback):  # type: ignore[misc]
    """A callback that saves, loads and deletes the model's rows with the Trainer's files."""

    def __init__(self, ps: SyncClient) -> None:
        if not isinstance(ps, SyncClient):
            raise InvalidInputError("TableCheckpoints takes a client from connect_sync")
        self._ps = ps

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Wrap the Trainer's checkpoint plugin, before it reads or writes any file."""
        if not isinstance(trainer.strategy.checkpoint_io, _CheckpointIOWithRows):
            trainer.strategy.checkpoint_io = plugin = _CheckpointIOWithRows(self._ps, trainer)
            # No hook is both run on every rank and told the path.
            trainer.save_checkpoint = functools.partial(plugin.save_all, trainer.save_checkpoint)
        for callback in trainer.callbacks:
            if isinstance(callback, BaseFinetuning) and "finetune_function" not in vars(callback):
                callback.finetune_function = functools.partial(
                    _finetune_dense_groups, callback.finetune_function
                )


def _finetune_dense_groups(finetune: Any, module: Any, epoch: int, optimizer: Any) -> None:
    """Hide the tables' groups from a fine-tuning callback, which takes its rate from the first."""
    if isinstance(optimizer, TableOptimizer):
        optimizer = _DenseGroups(optimizer)
    finetune(module, epoch, optimizer)


class _DenseGroups:
    """A view of a `TableOptimizer` that has only its dense groups, if there are any."""

    def __init__(self, optimizer: TableOptimizer) -> None:
        self._optimizer = optimizer

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        groups = self._optimizer.param_groups
        return [group for group in groups if "table" not in group] or groups

    def __getattr__(self, name: str) -> Any:
        return getattr(self._optimizer, name)


class _CheckpointIOWithRows(CheckpointIO):  # type: ignore[misc]
    """Handles the rows, and leaves the files themselves to the plugin that the Trainer had."""

    def __init__(self, ps: SyncClient, trainer: Trainer) -> None:
        self._ps = ps
        self._trainer = trainer
        self._files = trainer.strategy.checkpoint_io
        self._pointer: dict[str, Any] = {}  # on the lowest rank, while a file is being saved

    def save_all(self, save_file: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
        """Save the rows once every rank's last push is applied, and then the file."""
        coordinator, path = self._coordinator(), _absolute(filepath)
        try:
            if tables := coordinator.tables:
                coordinator.once(
                    lambda: self._pointer.update(linked_rows.save(self._ps, path, tables))
                )
            old_content = _pickled_part(path) if self._pointer else b""
            with without_rows(stamps=True):
                save_file(filepath, *args, **kwargs)
            if self._pointer:
                linked_rows.delete(self._ps, path, old_content, keep=self._pointer["rows"])
        finally:
            self._pointer = {}

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        if self._pointer:
            checkpoint = checkpoint | {_KEY: self._pointer}
        self._files.save_checkpoint(checkpoint, path, storage_options=storage_options)

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint: dict[str, Any] = self._files.load_checkpoint(path, *args, **kwargs)
        if _KEY in checkpoint:
            coordinator = self._coordinator()
            coordinator.once(
                lambda: linked_rows.load(self._ps, checkpoint[_KEY], coordinator.tables)
            )
            coordinator.reopen(self._ps)
        return checkpoint

    def remove_checkpoint(self, path: Any) -> None:
        old_content = _pickled_part(path)
        self._files.remove_checkpoint(path)
        linked_rows.delete(self._ps, _absolute(path), old_content)

    def teardown(self) -> None:
        self._files.teardown()

    def _coordinator(self) -> RankCoordinator:
        return RankCoordinator({"model": self._trainer.lightning_module})


def _pickled_part(path: Any) -> bytes:
    """Return what `torch.save` wrote there beside the tensors, if anything, without unpickling."""
    with (
        suppress(OSError, ValueError, BadZipFile),
        get_filesystem(path).open(str(path)) as file,
        ZipFile(file) as archive,
    ):
        return b"".join(archive.read(name) for name in archive.namelist() if name.endswith(".pkl"))
    return b""


def _absolute(path: Any) -> str:
    """Resolve the folder only: the rows of a link such as `last.ckpt` stay with its target."""
    return str(path) if "://" in str(path) else str(Path(path).parent.resolve() / Path(path).name)
