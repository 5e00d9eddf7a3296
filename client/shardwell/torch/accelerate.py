"""For Accelerate: after `include_tables`, `save_state` and `load_state` cover the rows."""

import json
from contextlib import suppress
from pathlib import Path

import torch
from accelerate import Accelerator

from shardwell.protocol.errors import InvalidInputError, NotFoundError
from shardwell.sync import SyncClient
from shardwell.torch import companions
from shardwell.torch.team import Team

__all__ = ["include_tables"]
_FILE = "shardwell.json"


def include_tables(accelerator: Accelerator, ps: SyncClient) -> None:
    """The rows of a folder that Accelerate's `total_limit` has deleted go at the next save."""

    def save(models: list[torch.nn.Module], _: object, folder: str) -> None:
        team, path = _team_of(models), Path(folder).resolve()

        def write() -> None:
            name = companions.save_beside(ps, str(path), team.tables)
            (path / _FILE).write_text(json.dumps({"version": 1, "rows": name}))
            companions.delete_beside(ps, str(path), but=name)
            if accelerator.project_configuration.total_limit is not None:
                _delete_orphans(ps, path.parent)

        team.once(write)

    def load(models: list[torch.nn.Module], folder: str) -> None:
        team, file = _team_of(models), Path(folder, _FILE)

        def read() -> None:
            if not file.exists():
                raise InvalidInputError(
                    f"{folder} was saved without include_tables: it has no rows"
                )
            ps.load(json.loads(file.read_text())["rows"], tables=team.tables)

        team.once(read)
        team.reopen(ps)

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)


def _team_of(models: list[torch.nn.Module]) -> Team:
    return Team({str(number): model for number, model in enumerate(models)})


def _delete_orphans(ps: SyncClient, parent: Path) -> None:
    for each in ps.checkpoints():
        folder = Path(str(each.metadata.get("beside", "")))
        if folder.parent == parent and not folder.exists():
            with suppress(NotFoundError):
                ps.delete_checkpoint(each.name)
