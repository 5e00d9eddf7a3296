"""For Accelerate: after `include_tables`, `save_state` and `load_state` cover the rows."""

import functools
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

from shardwell.protocol.errors import CheckpointError, InvalidInputError
from shardwell.runtime import checksummed_json
from shardwell.sync import SyncClient
from shardwell.torch.checkpoints import linked_rows
from shardwell.torch.modules.state_dicts import without_rows
from shardwell.torch.training.coordinator import RankCoordinator

__all__ = ["include_tables"]
_FILE = "shardwell.json"


def include_tables(accelerator: Accelerator, ps: SyncClient) -> None:
    """Have each folder of `save_state` name a checkpoint of the prepared models' tables.

    The rows of a folder that Accelerate's `total_limit` deletes are deleted too.
    """
    save_state, old_pointers = accelerator.save_state, dict[Path, bytes]()

    @functools.wraps(save_state)
    def note_folders_and_save(*args: Any, **kwargs: Any) -> Any:
        # No hook comes before Accelerate deletes folders.
        project = accelerator.project_configuration
        old_pointers.clear()
        if project.automatic_checkpoint_naming:
            folders = Path(project.project_dir, "checkpoints").resolve().glob("*")
            old_pointers.update({old_folder: _read_pointer(old_folder) for old_folder in folders})
        with without_rows():
            return save_state(*args, **kwargs)

    def save(models: list[torch.nn.Module], weights: list[Any], folder: str) -> None:
        coordinator, path = _coordinator_of(models), Path(folder).resolve()

        def write() -> None:
            replaced_pointers = {path: _read_pointer(path)} | {
                old_path: pointer
                for old_path, pointer in old_pointers.items()
                if _read_pointer(old_path) != pointer
            }
            pointer = linked_rows.save(ps, str(path), coordinator.tables)
            (path / _FILE).write_bytes(checksummed_json.encode(pointer))
            for old_path, content in replaced_pointers.items():
                linked_rows.delete(ps, str(old_path), content, keep=pointer["rows"])

        coordinator.once(write)
        # The stamps can be taken only now that every rank's last push is applied.
        with without_rows(stamps=True):
            weights[:] = [
                accelerator.get_state_dict(model, unwrap=False) for model in models[: len(weights)]
            ]

    def load(models: list[torch.nn.Module], folder: str) -> None:
        coordinator, file = _coordinator_of(models), Path(folder, _FILE)

        def read() -> None:
            if not file.exists():
                raise InvalidInputError(
                    f"{folder} was saved without include_tables, so load it without that too"
                )
            try:
                pointer = checksummed_json.decode(file.read_bytes())
            except ValueError as error:
                raise CheckpointError(f"{file} is damaged: {error}", "checkpoint_damaged") from None
            linked_rows.load(ps, pointer, coordinator.tables)

        coordinator.once(read)
        coordinator.reopen(ps)

    accelerator.save_state = note_folders_and_save
    accelerator.load_state = without_rows()(accelerator.load_state)
    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)


def _coordinator_of(models: list[torch.nn.Module]) -> RankCoordinator:
    coordinator = RankCoordinator({str(number): model for number, model in enumerate(models)})
    if not coordinator.tables:
        raise InvalidInputError("no prepared model has a table: give the model to `prepare`")
    return coordinator


def _read_pointer(folder: Path) -> bytes:
    return (folder / _FILE).read_bytes() if (folder / _FILE).exists() else b""
