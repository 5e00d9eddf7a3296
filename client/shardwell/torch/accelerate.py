"""For Accelerate: after `include_tables`, `save_state` and `load_state` cover the rows."""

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

    def save(models: list[torch.nn.Module], weights: list[Any], folder: str) -> None:
        team, path = _team_of(models), Path(folder).resolve()
        has_limit = accelerator.project_configuration.total_limit is not None

        def is_gone(other: str) -> bool:
            is_deleted = Path(other).parent == path.parent and not Path(other).exists()
            return other == str(path) or (has_limit and is_deleted)

        def write() -> None:
            name = companions.save_beside(ps, str(path), team.tables)
            (path / _FILE).write_text(json.dumps(companions.pointer_to(name)))
            companions.delete_beside(ps, is_gone, team.tables, but=name)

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

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)


def _team_of(models: list[torch.nn.Module]) -> Team:
    team = Team({str(number): model for number, model in enumerate(models)})
    if not team.tables:
        raise InvalidInputError("no prepared model has a table: give the model to `prepare`")
    return team
