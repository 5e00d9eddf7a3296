"""Scores files with a model that is in a checkpoint, or in a running cluster."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from rich.console import Console

import shardwell as sw
from shardwell.data import Batch, streams
from shardwell.data.formats import Format
from shardwell.data.schema import Schema
from shardwell.groups.scores import Scores
from shardwell_server.training import describing
from shardwell_server.training import recipe as recipes
from shardwell_server.training.features import featurize, keys_of, labels_in, require_widths
from shardwell_server.training.model import Machine
from shardwell_server.training.recipe import Recipe, table_names
from shardwell_server.training.scores_file import ScoresFile
from shardwell_server.training.trainer import SCORING_BATCH


@dataclass
class Outcome:
    """`unseen` is the share of the rows' ids that the model has no weights for."""

    model: str
    examples: int
    labelled: int
    auc: float | None
    log_loss: float | None
    unseen: float
    output: str | None


@dataclass
class Predictor:
    ps: sw.Client
    name: str
    recipe: Recipe
    console: Console
    keys: int = 0
    unseen: int = 0
    knows_any: dict[str, bool] = field(default_factory=dict)  # of each slot's ids

    async def logits(self, block: Batch, labels: NDArray[np.float32]) -> NDArray[np.float32]:
        inputs, (sparse, dense) = self.recipe.inputs, table_names(self.name)
        batch = featurize(inputs, block, labels)
        machine, version = Machine(batch, inputs.keys_per_example, inputs.numbers), self.ps.version
        # In one pull, so that a cluster that serves answers both from one checkpoint.
        rows = await self.ps.pull({sparse: machine.keys, dense: None}, missing="zeros")
        if self.ps.version != version:
            await self._check_new_version()
        known = machine.keys[rows[sparse].any(axis=1)]
        self.keys += machine.keys.size
        self.unseen += machine.keys.size - known.size
        self._compare(block, known)
        return machine.predict(rows[sparse], rows[dense])

    def _compare(self, block: Batch, known: NDArray[np.uint64]) -> None:
        """A column that is written in another way has only ids that the model has not seen."""
        inputs = self.recipe.inputs
        for name in (slot.name for slot in block.slots if slot.type != "float"):
            is_open = name != inputs.files.label and not self.knows_any.get(name)
            if is_open and (ids := block[name].values).size:
                self.knows_any[name] = bool(np.isin(known, keys_of(inputs, name, ids)).any())

    async def _check_new_version(self) -> None:
        checkpoints = await _checkpoints(self.ps)
        served = recipes.named(checkpoints, str(self.ps.version))
        _, recipe = await recipes.model_in(self.ps, checkpoints, served, self.name)
        if recipe.changed({"latest_lr": self.recipe.latest_lr}) != self.recipe:
            raise sw.ConflictError(f"the cluster now serves {served.name!r}, another model")
        self.console.print(f"from here on, the rows are scored by {served.name}")


async def from_store(ps: sw.Client, checkpoint: str | None, console: Console) -> Predictor:
    """It loads the checkpoint, by default the latest run's, into this client's shard."""
    checkpoints = await _checkpoints(ps)
    runs = [name for name, each in checkpoints.items() if recipes.is_run(each)]
    if checkpoint is None and not runs:
        raise sw.NotFoundError("the store has no checkpoint from `shardwell train`")
    saved = recipes.named(checkpoints, checkpoint or runs[-1])
    name, recipe = await recipes.model_in(ps, checkpoints, saved)
    console.print(f"loading checkpoint {saved.name}")
    await ps.load(saved.name, tables=table_names(name))
    return Predictor(ps, name, recipe, console)


async def from_cluster(ps: sw.Client, name: str | None, console: Console) -> Predictor:
    """The live tables, with the recipe of the checkpoint that is served, or else of their name."""
    tables = await ps.tables()
    models = recipes.models_among(tables)
    if len(models) == 1:
        await ps.pull({table_names(models[0])[1]: None})
        name = models[0] if name in (None, ps.version) else name
    if name is None or name not in models:
        wanted = "choose a model with --name" if name is None else f"it has no model {name!r}"
        advice = "`shardwell load` loads a checkpoint, and --checkpoints scores from a store"
        raise sw.NotFoundError(f"{wanted}: the cluster has {', '.join(models) or 'none'}. {advice}")
    await ps.pull({table_names(name)[1]: None})
    checkpoints = await _checkpoints(ps)
    saved = recipes.named(checkpoints, ps.version or name)
    _, recipe = await recipes.model_in(ps, checkpoints, saved, name)
    if any(tables[spec.name].spec.layout != spec.layout for spec in recipe.specs(name)):
        raise sw.ConflictError(f"the cluster's tables are not those of checkpoint {saved.name!r}")
    return Predictor(ps, name, recipe, console)


async def predict(
    predictor: Predictor,
    open_log: Callable[[Schema], Format],
    output: Path | None,
    *,
    marks_all: bool,
) -> Outcome:
    inputs, console, scores, examples = predictor.recipe.inputs, predictor.console, Scores(), 0
    log = open_log(inputs.files)
    log.adopt(inputs.files, is_scoring=True)
    if output is not None and output.resolve() in map(Path.resolve, log.files):
        raise sw.InvalidInputError(f"the output, {output}, is one of the files to score")
    written = output and ScoresFile(output, log.id_name, marks_all=marks_all)
    with written or nullcontext():
        for path in log.files:
            for block in streams.batched(log.read(path, log.slots), SCORING_BATCH):
                require_widths(path, block, inputs.widths)
                labels = labels_in(path, block, str(log.label), fewest=0)
                logits = await predictor.logits(block, np.nan_to_num(labels))
                scores.add(logits[~np.isnan(labels)], labels[~np.isnan(labels)])
                examples += len(block)
                if written:
                    written.add(np.exp(-np.logaddexp(0, -logits)), block.ids)
    notes = [describing.on_strangers(log.strangers())] if log.strangers() else []
    unknown = [name for name, is_known in predictor.knows_any.items() if not is_known]
    if unknown := [name for name in unknown if name not in log.schema.left_out]:
        notes.append(describing.on_unknown_ids(inputs.files, unknown))
    if output and log.empty_rows and not log.id_name:
        notes.append(
            f"warning: {log.empty_rows:,} rows have only empty cells and got no score, so the "
            "scores do not line up with the rows. --id COLUMN writes an id beside each"
        )
    notes += (
        f"warning: {footer} was scored as a row. If it is a footer, remove it"
        for footer in log.footers
    )
    for note in (*notes, *(written.notes() if written else ())):
        console.print(note)
    return Outcome(
        predictor.name,
        examples,
        scores.examples,
        scores.auc,
        scores.log_loss if scores.examples else None,
        predictor.unseen / max(1, predictor.keys),
        str(output) if output else None,
    )


async def _checkpoints(ps: sw.Client) -> dict[str, sw.Checkpoint]:
    return {each.name: each for each in await ps.checkpoints()}
