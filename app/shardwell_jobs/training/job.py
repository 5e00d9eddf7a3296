"""One trainer process of `shardwell train`: it reads the data, trains, evaluates and saves."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

import shardwell as sw
from shardwell.data import Schema
from shardwell_jobs.training import overwrite, run_state, schema_report
from shardwell_jobs.training.model_config import FeatureConfig, ModelConfig, table_names
from shardwell_jobs.training.run_state import RunPosition
from shardwell_jobs.training.scan import scan_files
from shardwell_jobs.training.settings import RunOptions, TrainSettings
from shardwell_jobs.training.split import PARTITIONED_PREFIX, ClickLog, DataSplit
from shardwell_jobs.training.start import StartPoint, find_start, load_start
from shardwell_jobs.training.trainer import Trainer, evaluate

_WAIT_FOR_RANKS_S = 600  # in addition to the time that a rank may wait for an unreachable shard


@dataclass
class TrainReport:
    """The result of a run. The field names are the keys of `--json`."""

    examples: int = 0
    positives: int = 0
    auc: float | None = None
    log_loss: float | None = None
    auc_after_reload: float | None = None
    examples_per_second: int = 0
    bytes_sent: int = 0
    bytes_received: int = 0
    trainers: int = 1
    mode: str = "sync"
    shards: int = 0
    shards_after_reload: int | None = None
    checkpoint: str | None = None
    digests: dict[str, str] = field(default_factory=dict)
    profile: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class DataSource:
    """The run's data files, of which the last `test_files` are held out."""

    open_reader: Callable[[Schema | None], ClickLog]  # takes an existing model's schema, if any
    test_files: int = 0


def format_auc(auc: float | None) -> str:
    return "undefined (all rows have the same label)" if auc is None else f"{auc:.4f}"


def _model_config(
    features: FeatureConfig, settings: TrainSettings, start: StartPoint
) -> ModelConfig:
    """Return the existing model's configuration with this run's changes, or a new model's."""
    if (config := start.config) is not None:
        lr = settings.lr or config.latest_lr
        changes = {"inputs": features, "latest_lr": None if lr == config.lr else lr}
        return config.model_copy(update=changes)
    # In geo mode a trainer sees the others' updates late, which slows the learning of the
    # factors. A smaller accumulator makes up for that. A resumed run that has no configuration is
    # from Shardwell 0.1, and must keep the optimizer that its tables were created with.
    is_geo = settings.mode == "geo"
    has_stale_reads = is_geo and settings.trainers > 1 and not (settings.lr or start.resumed)
    base_lr, accumulator = (0.18, 0.25) if has_stale_reads else (0.28, 1)
    return ModelConfig(
        inputs=features,
        factors=settings.factors,
        # Every key moves the logit, so the step is smaller when an example has many keys.
        lr=settings.lr or base_lr / math.sqrt(max(1, features.keys_per_example)),
        seed=settings.seed,
        dtype=settings.dtype,
        is_geo=is_geo,
        initial_accumulator=accumulator,
    )


class TrainJob:
    """One rank of a run. Rank 0 also loads, saves and renames the model."""

    # Set by `train`, once the store and the data have been read.
    _start: StartPoint
    _split: DataSplit
    _config: ModelConfig

    def __init__(
        self, data: DataSource, settings: TrainSettings, options: RunOptions, console: Console
    ) -> None:
        self._data = data
        self._settings = settings
        self._options = options
        self._console = console
        self._steps = 0
        self._has_store = True
        self._report = TrainReport(trainers=settings.trainers, mode=settings.mode)

    async def train(self, target: str | Sequence[str]) -> TrainReport:
        options, name, trainers = self._options, self._settings.name, self._settings.trainers
        limits = {"lease_s": options.lease_s, "timeout_s": options.deadline_s + _WAIT_FOR_RANKS_S}
        async with self._connect(target) as ps:
            async with sw.Member(ps, options.group, options.rank, trainers, **limits) as group:
                # All ranks find the same start, since rank 0 changes nothing before the barrier.
                self._start = await find_start(ps, name, options)
                self._settings = self._start.apply_to(self._settings, options.explicit_flags)
                await group.barrier("joined")
                await self._read_data(group)
                position = await self._train(ps, group)
            if self._start.is_staged and options.rank == 0:
                metadata = self._metadata(position)
                await overwrite.promote_staging(
                    ps, name, self._config, metadata, discard_unsaved=options.replace
                )
        if self._has_store:
            self._report.checkpoint = name
        if trainers > 1 and options.rank == 0:
            self._console.print(f"{trainers} trainers finished in {self._settings.mode} mode")
        return self._report

    async def verify_reload(self, target: str | Sequence[str]) -> None:
        """Load the saved model into `target`, and add its held-out AUC there to the report."""
        name = self._settings.name
        async with self._connect(target) as ps:
            try:
                await ps.load(name)
            except sw.AccessError as error:
                self._console.print(f"not reloaded: {error}")
                return
            except sw.NotFoundError as error:
                raise sw.NotFoundError(f"{error}: is --checkpoints the cluster's store?") from None
            tables: list[Any] = [await ps.table(table) for table in table_names(name)]
            rows = self._split.held_out_rows(all_files=True)
            scores = await evaluate(tables[0], tables[1], self._split.features, rows)
            self._report.auc_after_reload = scores.auc
            self._report.shards_after_reload = ps.num_shards

    def _connect(self, target: str | Sequence[str]) -> sw.Client:
        transfer = self._settings.transfer
        return sw.connect(target, transfer=transfer, deadline_s=self._options.deadline_s)

    async def _read_data(self, group: sw.Member) -> None:
        start, show = self._start, self._console.print
        features = start.config.inputs if start.config else None
        reader = self._data.open_reader(features.files if features else None)
        # A resumed run must read its files as it did before, and Shardwell 0.1 never partitioned.
        may_partition = start.resumed is None or str(start.resumed.metadata.get("data")).startswith(
            PARTITIONED_PREFIX
        )

        def show_schema() -> None:
            # A stored schema's warnings are about the files that the model was first trained on.
            schema = reader.schema.model_copy(update={"doubts": []} if features else {})
            show(schema_report.as_text(schema))

        self._split = split = await scan_files(
            group, reader, features, self._data.test_files, show_schema, may_partition=may_partition
        )
        if split.unknown_columns:
            show(schema_report.unknown_columns_note(split.unknown_columns))
        show(
            f"{split.examples:,} examples, {split.positives:,} positive, "
            f"{split.held_out_examples:,} held out"
        )
        self._report.examples, self._report.positives = split.examples, split.positives
        if self._options.resume:
            self._start = start.resume_if_trained_on(split.fingerprint)
        self._config = _model_config(split.features, self._settings, self._start)

    def _announce_start(self) -> RunPosition:
        """Say what the run starts from, and return its first position."""
        start, show, position = self._start, self._console.print, RunPosition(0, 0)
        if start.resumed is not None:
            fingerprint = self._split.fingerprint
            position = run_state.resume_position(start.resumed, self._settings, fingerprint)
            show(
                f"resuming {start.name} after {position.epochs} epochs "
                f"and {position.examples:,} examples"
            )
        elif start.source is not None:
            show(f"starting from checkpoint {start.source.name}")
        elif self._options.resume:
            show("there is no checkpoint to resume, so this run starts from scratch")
        if start.is_staged:
            show(f"training as {start.working_name}, which replaces {start.name} once it finishes")
        return position

    async def _train(self, ps: sw.Client, group: sw.Member) -> RunPosition:
        """Train the remaining epochs, save the model, and return the final position."""
        report, settings, options, start = self._report, self._settings, self._options, self._start
        report.shards = ps.num_shards
        position = self._announce_start()
        cache = options.cache if settings.can_use_cache else None
        async with group.communicator(settings.mode, cache=cache, **settings.geo) as communicator:
            if options.rank == 0:
                await load_start(ps, start, options)
            await group.barrier("loaded", timeout_s=math.inf)
            trainer = Trainer(
                communicator, self._split, self._config, settings, options.rank, position
            )
            await trainer.open_tables(start.working_name)
            await group.barrier("start")
            # An unfinished checkpoint marks the live tables as this run's, for a later --resume.
            is_marked = start.resumed is not None and not run_state.is_finished(start.resumed)
            if options.save_steps and not is_marked and position.epochs < settings.epochs:
                await self._save(communicator, trainer)
            traffic, scores = np.zeros(2, np.int64), None
            while (epoch := trainer.position.epochs + 1) <= settings.epochs:
                traffic -= ps.traffic
                local_loss = await self._train_epoch(communicator, trainer, epoch)
                traffic += ps.traffic
                if options.save_steps and epoch < settings.epochs:
                    await self._save(communicator, trainer)
                loss = await group.sum(local_loss)
                scores = await group.merge(await trainer.evaluate())
                self._console.print(
                    f"epoch {epoch}/{settings.epochs}: loss {loss:.4f}, "
                    f"held-out loss {scores.log_loss:.4f}, held-out AUC {format_auc(scores.auc)}"
                )
            scores = scores or await group.merge(await trainer.evaluate())
            report.auc, report.log_loss = scores.auc, scores.log_loss
            report.bytes_sent, report.bytes_received = (await group.sum(traffic)).tolist()
            report.profile = dict(trainer.timer.seconds)
            seconds = sum(report.profile.values()) or 1
            report.examples_per_second = round(trainer.examples_trained / seconds)
            if options.rank == 0:
                for table in table_names(start.working_name):
                    digest = await (await ps.table(table)).digest()
                    report.digests[table.rpartition(".")[2]] = digest
            await self._save(communicator, trainer)
        return trainer.position

    async def _train_epoch(
        self, communicator: sw.Communicator, trainer: Trainer, epoch: int
    ) -> float:
        async def on_step(loss: float) -> None:
            description = f"epoch {epoch}, loss {loss:.4f}"
            progress.update(task, completed=trainer.position.examples, description=description)
            self._steps += 1
            if self._options.save_steps and self._steps % self._options.save_steps == 0:
                await self._save(communicator, trainer)

        columns = TextColumn("{task.description}"), BarColumn(), TimeRemainingColumn()
        quiet = not self._console.is_terminal
        with Progress(*columns, console=self._console, transient=True, disable=quiet) as progress:
            task = progress.add_task("", total=self._split.train_examples)
            return await trainer.train_epoch(on_step)

    async def _save(self, communicator: sw.Communicator, trainer: Trainer) -> None:
        """Save the working tables. If the cluster has no store, say so once and keep training."""
        name = self._start.working_name
        try:
            await communicator.save(
                name,
                tables=table_names(name),
                metadata=self._metadata(trainer.position),
                attachments=self._config.as_attachments(),
            )
        except sw.CheckpointError as error:
            # Only rank 0 gets the real cause. If it raises, the others fail at their next barrier.
            if error.code != "no_checkpoint_store" and self._options.rank == 0:
                raise
            if self._has_store:
                self._console.print(f"not saved: {error}")
            self._has_store = False

    def _metadata(self, position: RunPosition) -> dict[str, Any]:
        return run_state.as_metadata(self._settings, self._split.fingerprint, position)
