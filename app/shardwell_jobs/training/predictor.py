"""Scores files with a model that is in a checkpoint or in a running cluster."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from rich.console import Console

import shardwell as sw
from shardwell.data import Batch, Reader, Schema, batched
from shardwell_jobs.training import schema_report
from shardwell_jobs.training.features import featurize, keys_of, read_labels, require_widths
from shardwell_jobs.training.model import FactorizationMachine
from shardwell_jobs.training.model_config import ModelConfig, same_shape, table_names
from shardwell_jobs.training.model_store import (
    STAGING_SUFFIX,
    CheckpointsByName,
    find_model,
    get_checkpoint,
    list_checkpoints,
    list_runs,
    model_names,
    run_name,
)
from shardwell_jobs.training.run_state import is_finished, is_run
from shardwell_jobs.training.scores_file import ScoresFile
from shardwell_jobs.training.trainer import SCORING_BATCH


@dataclass
class PredictReport:
    """The result of scoring. The field names are the keys of `--json`."""

    model: str
    examples: int
    labelled: int
    auc: float | None
    log_loss: float | None
    unseen: float  # the fraction of the rows' ids that the model has no weights for
    output: str | None


@dataclass
class Predictor:
    """Computes logits from a model's live tables, and counts the ids that the model lacks."""

    ps: sw.Client
    name: str
    config: ModelConfig
    console: Console
    total_keys: int = 0
    unseen_keys: int = 0
    has_known_id: dict[str, bool] = field(default_factory=dict)  # by slot

    async def logits(self, block: Batch, labels: NDArray[np.float32]) -> NDArray[np.float32]:
        features, (sparse, dense) = self.config.inputs, table_names(self.name)
        batch, version = featurize(features, block, labels), self.ps.version
        model = FactorizationMachine(batch, features.keys_per_example, features.number_count)
        # A single pull, so that a serving cluster reads both tables from the same checkpoint.
        rows = await self.ps.pull({sparse: model.keys, dense: None}, missing="zeros")
        if self.ps.version != version:
            await self._require_same_config()
        known_keys = model.keys[rows[sparse].any(axis=1)]
        self.total_keys += model.keys.size
        self.unseen_keys += model.keys.size - known_keys.size
        self._record_known_slots(block, known_keys)
        return model.forward(rows[sparse], rows[dense])

    def _record_known_slots(self, block: Batch, known_keys: NDArray[np.uint64]) -> None:
        """Note which slots have a known id. A slot with none may be formatted differently."""
        features = self.config.inputs
        for name in (slot.name for slot in block.slots if slot.type != "float"):
            if name == features.files.label or self.has_known_id.get(name):
                continue
            if (ids := block[name].values).size:
                slot_keys = keys_of(features, name, ids)
                self.has_known_id[name] = bool(np.isin(known_keys, slot_keys).any())

    async def _require_same_config(self) -> None:
        """Raise unless the checkpoint that the cluster has switched to takes the same inputs."""
        checkpoints = await list_checkpoints(self.ps)
        served = get_checkpoint(checkpoints, str(self.ps.version))
        _, config = await find_model(self.ps, checkpoints, served, self.name)
        if config.model_copy(update={"latest_lr": self.config.latest_lr}) != self.config:
            raise sw.ConflictError(f"the cluster now serves {served.name!r}, another model")
        self.console.print(f"from here on, the rows are scored by {served.name}")


async def load_from_store(ps: sw.Client, name: str | None, console: Console) -> Predictor:
    """Load the checkpoint `name`, or the latest finished run, into the client's local shard."""
    checkpoints = await list_checkpoints(ps)
    checkpoint = get_checkpoint(checkpoints, name) if name else _default_run(checkpoints, console)
    model, config = await find_model(ps, checkpoints, checkpoint)
    _require_trained(model, checkpoint.tables[table_names(model)[0]])
    is_partial = is_run(checkpoint) and not is_finished(checkpoint)
    remark = " of an unfinished run" if is_partial else ""
    console.print(f"loading checkpoint {checkpoint.name}{remark}")
    await ps.load(checkpoint.name, tables=table_names(model), save_id=checkpoint.save_id)
    return Predictor(ps, model, config, console)


async def find_live_model(ps: sw.Client, name: str | None) -> str:
    """Return the cluster's model that `name` selects, or raise `NotFoundError`.

    `name` may be left out if there is one model. It may also name the checkpoint being served.
    """
    models = model_names(await ps.tables())
    if name in models:
        return name
    models = [model for model in models if not model.endswith(STAGING_SUFFIX)]
    if len(models) == 1 and name in (None, await _served_checkpoint(ps, models[0])):
        return models[0]
    cause = "choose a model with --name" if name is None else f"there is no live model {name!r}"
    advice = "`shardwell load` loads a checkpoint, and --checkpoints scores from a store"
    raise sw.NotFoundError(f"{cause}: the cluster has {', '.join(models) or 'none'}. {advice}")


async def open_in_cluster(ps: sw.Client, name: str | None, console: Console) -> Predictor:
    """Use a model's live tables, which are only read.

    The configuration comes from the checkpoint being served, or else from the one of its name.
    """
    model = await find_live_model(ps, name)
    tables, checkpoints = await ps.tables(), await list_checkpoints(ps)
    checkpoint = get_checkpoint(checkpoints, await _served_checkpoint(ps, model) or model)
    _, config = await find_model(ps, checkpoints, checkpoint, model)
    if not all(same_shape(tables[spec.name].spec, spec) for spec in config.table_specs(model)):
        raise sw.ConflictError(
            f"the cluster's tables are not those of checkpoint {checkpoint.name!r}"
        )
    _require_trained(model, tables[table_names(model)[0]].rows)
    return Predictor(ps, model, config, console)


async def score_files(
    predictor: Predictor,
    open_reader: Callable[[Schema], Reader],
    output: Path | None,
    *,
    escape_all_ids: bool,
) -> PredictReport:
    """Score every row, and write the click probabilities to `output` in the rows' order."""
    features, scores, examples = predictor.config.inputs, sw.Scores(), 0
    reader = open_reader(features.files)
    if output is not None and output.resolve() in map(Path.resolve, reader.files):
        raise sw.InvalidInputError(f"the output, {output}, is one of the files to score")
    scores_file = output and ScoresFile(output, reader.id_name, escape_all_ids=escape_all_ids)
    with scores_file or nullcontext():
        for path in reader.files:
            for block in batched(reader.read(path, reader.slots), SCORING_BATCH):
                require_widths(path, block, features.widths)
                labels = read_labels(path, block, str(reader.label), required=False)
                logits = await predictor.logits(block, np.nan_to_num(labels))
                has_label = ~np.isnan(labels)
                scores.add(logits[has_label], labels[has_label])
                examples += len(block)
                if scores_file:
                    scores_file.add(np.exp(-np.logaddexp(0, -logits)), block.ids)
            if scores_file and (empty_rows := reader.notes.empty_rows) and not reader.id_name:
                raise sw.InvalidInputError(
                    f"{path}: {empty_rows:,} rows have only empty cells and get no score, "
                    "so the scores would not line up with the rows. Remove those rows, or give "
                    "--id COLUMN to write an id beside each score",
                    "bad_data",
                )
    for note in (*_data_notes(predictor, reader), *(scores_file.notes() if scores_file else ())):
        predictor.console.print(note)
    return PredictReport(
        model=predictor.name,
        examples=examples,
        labelled=scores.examples,
        auc=scores.auc,
        log_loss=scores.log_loss if scores.examples else None,
        unseen=predictor.unseen_keys / max(1, predictor.total_keys),
        output=str(output) if output else None,
    )


def _data_notes(predictor: Predictor, reader: Reader) -> list[str]:
    """Return remarks on columns, ids and lines of the scored files that may be mistakes."""
    notes = []
    if unknown_columns := sorted(reader.notes.unknown_columns):
        notes.append(schema_report.unknown_columns_note(unknown_columns))
    if unknown_slots := [
        slot
        for slot, has_known_id in predictor.has_known_id.items()
        if not has_known_id and slot not in reader.schema.left_out
    ]:
        notes.append(
            schema_report.unknown_ids_warning(predictor.config.inputs.files, unknown_slots)
        )
    for footer in reader.notes.footers:
        notes.append(f"warning: {footer} was scored as a row. If it is a footer, remove it")
    return notes


def _default_run(checkpoints: CheckpointsByName, console: Console) -> sw.Checkpoint:
    """Return the latest finished run, or if no run has finished, the latest one.

    A replacement that has not taken its name is never the default, even if it has finished.
    """
    runs = [run for run in list_runs(checkpoints) if not run_name(run).endswith(STAGING_SUFFIX)]
    if not runs:
        raise sw.NotFoundError(
            "the store has no run of `shardwell train`. To use another checkpoint, give --name"
        )
    chosen = next(filter(is_finished, reversed(runs)), runs[-1])
    if chosen is not runs[-1]:
        console.print(f"skipping the later run {runs[-1].name}, which has not finished")
    return chosen


def _require_trained(model: str, embedding_rows: int) -> None:
    if not embedding_rows:
        raise sw.ConflictError(
            f"model {model!r} has no trained weights yet. "
            "If its run was interrupted, finish it with `shardwell train --resume`"
        )


async def _served_checkpoint(ps: sw.Client, model: str) -> str | None:
    """Return the checkpoint that a read-only cluster serves, which only a pull reveals."""
    await ps.pull({table_names(model)[1]: None})
    return ps.version
