"""For Accelerate: after `include_tables`, `save_state` and `load_state` cover the rows."""

import functools
import json
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

from shardwell.protocol.errors import InvalidInputError
from shardwell.sync import SyncClient
from shardwell.torch import companions
from shardwell.torch.team import Team

__all__ = ["include_tables"]
_FILE = "shardwell.json"


def include_tables(accelerator: Accelerator, ps: SyncClient) -> None:
    """Have each folder of `save_state` name a checkpoint of the prepared models' tables.

    The rows of a folder that Accelerate's `total_limit` deletes are deleted too.
    """
    save_state, pointers_before = accelerator.save_state, dict[Path, bytes]()

    @functools.wraps(save_state)
    def note_folders_and_save(*args: Any, **kwargs: Any) -> Any:
        """No hook comes before Accelerate deletes folders."""
        project = accelerator.project_configuration
        pointers_before.clear()
        if project.automatic_checkpoint_naming:
            folders = Path(project.project_dir, "checkpoints").resolve().glob("*")
            pointers_before.update({each: _pointer_in(each) for each in folders})
        return save_state(*args, **kwargs)

    def save(models: list[torch.nn.Module], weights: list[Any], folder: str) -> None:
        team, path = _team_of(models), Path(folder).resolve()

        def write() -> None:
            gone = {own: text for own, text in pointers_before.items() if _pointer_in(own) != text}
            name = companions.save_beside(ps, str(path), team.tables)
            gone.setdefault(path, _pointer_in(path))
            (path / _FILE).write_text(json.dumps(companions.pointer_to(name)))
            for own, text in gone.items():
                companions.delete_beside(ps, str(own), text, but=name)

        team.once(write)
        # Their stamps were taken while another rank's last push could still be under way.
        weights[:] = [
            accelerator.get_state_dict(each, unwrap=False) for each in models[: len(weights)]
        ]

    def load(models: list[torch.nn.Module], folder: str) -> None:
        team, file = _team_of(models), Path(folder, _FILE)

        def read() -> None:
            if not file.exists():
                raise InvalidInputError(
                    f"{folder} was saved without include_tables: it has no rows"
                )
            companions.load_beside(ps, json.loads(file.read_text()), team.tables)

        team.once(read)
        team.reopen(ps)

    accelerator.save_state = note_folders_and_save
    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)


def _team_of(models: list[torch.nn.Module]) -> Team:
    team = Team({str(number): model for number, model in enumerate(models)})
    if not team.tables:
        raise InvalidInputError("no prepared model has a table: give the model to `prepare`")
    return team


def _pointer_in(folder: Path) -> bytes:
    return (folder / _FILE).read_bytes() if (folder / _FILE).exists() else b""
