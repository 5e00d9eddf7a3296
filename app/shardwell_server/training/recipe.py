"""What a model's checkpoint holds beside its tables, so that other files can be scored with it."""

import shlex
from collections.abc import Mapping
from typing import Any, Literal

import orjson
from pydantic import ValidationError

import shardwell as sw
from shardwell.data.schema import Schema
from shardwell.protocol.errors import explain
from shardwell.protocol.halves import Precision
from shardwell.protocol.model import Model

ATTACHMENT = "train"
_DEFAULTS = {"batch": 256, "factors": 8, "lr": None, "seed": 0, "trainers": 1, "mode": "sync"}
_DEFAULTS |= {"dtype": "float32", "transfer": "float32"}


class Inputs(Model):
    """How rows become the model's inputs. `widths` count the numbers in each slot of amounts."""

    files: Schema
    widths: dict[str, int]
    keys_per_example: float

    @property
    def numbers(self) -> int:
        return sum(self.widths.values())


class Recipe(Model):
    """The inputs, and what the tables were created with."""

    inputs: Inputs
    factors: int
    lr: float
    seed: int
    dtype: Precision
    is_geo: bool
    initial_accumulator: float = 1
    latest_lr: float | None = None  # where a later run gave another
    version: Literal[1] = 1

    def as_attachments(self) -> dict[str, bytes]:
        return {ATTACHMENT: self.model_dump_json().encode()}

    def specs(self, name: str) -> tuple[sw.SparseSpec, sw.DenseSpec]:
        optimizer = sw.AdaGrad(lr=self.lr, initial_accumulator=self.initial_accumulator)
        (sparse, dense), first = table_names(name), sw.Normal(0, 0.01)
        return (
            sw.SparseSpec(sparse, 1 + self.factors, optimizer, first, self.seed, dtype=self.dtype),
            sw.DenseSpec(dense, (1 + self.inputs.numbers,), optimizer),
        )


def table_names(name: str) -> tuple[str, str]:
    return f"{name}.embeddings", f"{name}.dense"


def models_among(tables: Mapping[str, object]) -> list[str]:
    names = dict.fromkeys(table.rpartition(".")[0] for table in tables)
    return [name for name in names if all(each in tables for each in table_names(name))]


def is_run(checkpoint: sw.Checkpoint) -> bool:
    return {"data", "position", "epochs"} <= checkpoint.metadata.keys()


def named(checkpoints: Mapping[str, sw.Checkpoint], name: str) -> sw.Checkpoint:
    if name not in checkpoints:
        held = ", ".join(list(checkpoints)[-10:]) or "none"
        raise sw.NotFoundError(f"there is no checkpoint {name!r} (the latest: {held})")
    return checkpoints[name]


async def model_in(
    ps: sw.Client, checkpoints: Mapping[str, sw.Checkpoint], saved: sw.Checkpoint, name: str = ""
) -> tuple[str, Recipe]:
    """The name and recipe of a checkpoint's model, or of that `name` among several.

    A later save of a run's tables has no recipe, so it takes that of the run's own checkpoint.
    """
    models = [each for each in models_among(saved.tables) if each == name or not name]
    if len(models) != 1:
        cause = f"several models ({', '.join(models)})" if models else "no model"
        raise sw.ConflictError(f"checkpoint {saved.name!r} holds {cause} from `shardwell train`")
    run = saved if is_run(saved) else checkpoints.get(name := models[0])
    table = table_names(models[0])[0]
    if run is None or not is_run(run) or run.origins.get(table) != saved.origins.get(table):
        raise sw.ConflictError(
            f"checkpoint {saved.name!r} does not hold its columns' types, and the one that "
            f"`shardwell train` saved of that model, {name!r}, is gone or was replaced"
        )
    if (recipe := await recipe_of(ps, run)) is None:
        raise sw.ConflictError(_how_to_add_recipe(run))
    return models[0], recipe


async def recipe_of(ps: sw.Client, saved: sw.Checkpoint) -> Recipe | None:
    if ATTACHMENT not in saved.attachments:
        return None
    content = await ps.attachment(saved.name, ATTACHMENT)
    try:
        return Recipe.model_validate(orjson.loads(content))
    except (ValidationError, orjson.JSONDecodeError) as error:
        cause = explain(error) if isinstance(error, ValidationError) else error
        raise sw.CheckpointError(
            f"model {saved.name!r} is damaged, or from a newer Shardwell ({cause})",
            "checkpoint_too_new",
        ) from None


def _how_to_add_recipe(run: sw.Checkpoint) -> str:
    saved: dict[str, Any] = run.metadata
    given = {key: saved[key] for key, usual in _DEFAULTS.items() if saved.get(key, usual) != usual}
    geo = {"steps_per_round": "geo-steps", "deltas": "geo-deltas"}
    given |= {geo[key]: value for key, value in saved.get("geo", {}).items()}
    flags = {"name": run.name, "epochs": saved["epochs"], **given}
    command = shlex.join(f"--{flag}={value}" for flag, value in flags.items())
    return (
        f"checkpoint {run.name!r} is from a release that did not save the columns' types. To add "
        f"them, run `shardwell train --resume {command}` with the --checkpoints or --url, the "
        "--data and the column flags that it was trained with. A finished run trains no further"
    )
