"""Finds the models that `shardwell train` made, among checkpoints and live tables."""

import shlex
from collections.abc import Collection, Mapping
from typing import Any

import shardwell as sw
from shardwell_jobs.training.model_config import ModelConfig, read_config, table_names
from shardwell_jobs.training.run_state import is_run

CheckpointsByName = Mapping[str, sw.Checkpoint]  # oldest first

# A run that replaces the model NAME trains under NAME + this suffix until it has finished.
STAGING_SUFFIX = ".unfinished"

# What the flags of Shardwell 0.1 defaulted to.
_RELEASE_0_1_DEFAULTS = {
    "batch": 256,
    "factors": 8,
    "lr": None,
    "seed": 0,
    "trainers": 1,
    "mode": "sync",
    "dtype": "float32",
    "transfer": "float32",
}
_GEO_FLAGS = {"steps_per_round": "geo-steps", "deltas": "geo-deltas"}


async def list_checkpoints(ps: sw.Client) -> CheckpointsByName:
    return {checkpoint.name: checkpoint for checkpoint in await ps.checkpoints()}


def get_checkpoint(checkpoints: CheckpointsByName, name: str) -> sw.Checkpoint:
    if name not in checkpoints:
        latest = ", ".join(list(checkpoints)[-10:]) or "none"
        raise sw.NotFoundError(f"there is no checkpoint {name!r} (the latest: {latest})")
    return checkpoints[name]


def list_runs(checkpoints: CheckpointsByName) -> list[sw.Checkpoint]:
    """Return the checkpoints that `shardwell train` saved, oldest first.

    A kept copy counts only if a save that is not a run, such as `shardwell save`, took its name.
    """
    runs = []
    for checkpoint in filter(is_run, checkpoints.values()):
        holder = checkpoints.get(run_name(checkpoint))
        if holder is not None and (holder is checkpoint or not is_run(holder)):
            runs.append(checkpoint)
    return runs


def run_name(run: sw.Checkpoint) -> str:
    """Return the name that a run was saved under, which a kept copy no longer has."""
    models = model_names(run.tables)
    return models[0] if len(models) == 1 else run.name


def require_not_displaced(checkpoints: CheckpointsByName, checkpoint: sw.Checkpoint) -> None:
    """Raise if the checkpoint cannot be resumed, because it took the name of a run."""
    name = checkpoint.name
    kept_runs = [run.name for run in list_runs(checkpoints) if run_name(run) == name]
    if kept_runs and not is_run(checkpoint):
        raise sw.ConflictError(
            f"cannot resume {name!r}: another save took that name, and the run was kept as "
            f"{kept_runs[-1]!r}. To train its model further, give --from {kept_runs[-1]} "
            "--name NEW, without --resume"
        )


def model_names(tables: Collection[str]) -> list[str]:
    """Return the names of the models whose two tables are both among `tables`."""
    prefixes = dict.fromkeys(table.rpartition(".")[0] for table in tables)
    return [name for name in prefixes if all(table in tables for table in table_names(name))]


async def find_model(
    ps: sw.Client, checkpoints: CheckpointsByName, checkpoint: sw.Checkpoint, name: str = ""
) -> tuple[str, ModelConfig]:
    """Return the name and configuration of the checkpoint's only model, or of the model `name`.

    Of several models, the default is the one that has the checkpoint's name.

    A checkpoint that `shardwell save` made of a model's tables has no configuration. It is then
    read from the checkpoint that `shardwell train` saved of the same tables.
    """
    models = [model for model in model_names(checkpoint.tables) if name in ("", model)]
    if checkpoint.name in models:
        models = [checkpoint.name]
    if len(models) != 1:
        cause = f"several models ({', '.join(models)})" if models else "no model"
        raise sw.ConflictError(
            f"checkpoint {checkpoint.name!r} holds {cause} from `shardwell train`"
        )
    model, (table, _) = models[0], table_names(models[0])
    runs = [
        run
        for run in (checkpoint, *reversed(list(checkpoints.values())))
        if is_run(run) and table in run.tables
        if run.origins.get(table) == checkpoint.origins.get(table)
    ]
    if not runs:
        raise sw.ConflictError(
            f"checkpoint {checkpoint.name!r} does not hold its columns' types, and the one that "
            f"`shardwell train` saved of that model, {model!r}, is gone or was replaced"
        )
    if (config := await read_config(ps, runs[0])) is None:
        raise sw.ConflictError(_missing_config_advice(runs[0]))
    return model, config


def _missing_config_advice(run: sw.Checkpoint) -> str:
    """Return the command that adds the configuration to a checkpoint of Shardwell 0.1."""
    metadata: dict[str, Any] = run.metadata
    flags = {"name": run.name, "epochs": metadata["epochs"]}
    for flag, default in _RELEASE_0_1_DEFAULTS.items():
        if metadata.get(flag, default) != default:
            flags[flag] = metadata[flag]
    flags |= {_GEO_FLAGS[option]: value for option, value in metadata.get("geo", {}).items()}
    command = shlex.join(f"--{flag}={value}" for flag, value in flags.items())
    return (
        f"checkpoint {run.name!r} is from a release that did not save the columns' types. To add "
        f"them, run `shardwell train --resume {command}` with the --checkpoints or --url, the "
        "--data and the column flags that it was trained with. A finished run trains no further"
    )
