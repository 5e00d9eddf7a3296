"""One process's part in `shardwell train`: it trains, scores and saves."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

import shardwell as sw
from shardwell_server.training import resuming
from shardwell_server.training.features import Split
from shardwell_server.training.trainer import Settings, Trainer, score, table_names


@dataclass
class Report:
    examples: int
    positives: int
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


def auc_text(auc: float | None) -> str:
    return "undefined (the rows have one label only)" if auc is None else f"{auc:.4f}"


@dataclass(frozen=True)
class Plan:
    """How this process takes part. None of it changes the model."""

    group: str
    rank: int
    resume: bool
    is_named: bool  # else a resume takes the store's latest run
    save_steps: int  # steps, or 0. Every rank needs the same
    deadline_s: float


class Job:
    def __init__(self, split: Split, settings: Settings, plan: Plan, console: Console) -> None:
        self._plan = plan
        self._steps = 0
        self._can_save = True
        self._split = split
        self._settings = settings
        self._rank = plan.rank
        self._console = console
        self._report = Report(
            split.examples, split.positives, trainers=settings.trainers, mode=settings.mode
        )

    async def train(self, target: str | Sequence[str]) -> Report:
        report, settings = self._report, self._settings
        async with (
            self._connect(target) as ps,
            sw.Member(ps, self._plan.group, self._rank, settings.trainers) as group,
            group.communicator(settings.mode, **settings.geo) as communicator,
        ):
            report.shards = ps.num_shards
            trainer = Trainer(communicator, self._split, settings, self._rank)
            is_resumed = self._plan.resume and await self._resume(ps, group, trainer)
            await trainer.create_tables()
            await group.barrier("start")
            if self._plan.save_steps and not is_resumed:
                # Or a resume would find half-trained tables.
                await self._save(communicator, trainer)
            traffic, scores = np.zeros(2, np.int64), None
            while (epoch := trainer.dataset.epoch + 1) <= settings.epochs:
                traffic -= ps.traffic
                own_loss = await self._train_epoch(communicator, trainer, epoch)
                traffic += ps.traffic
                if self._plan.save_steps and epoch < settings.epochs:
                    await self._save(communicator, trainer)
                loss, scores = await group.sum(own_loss), await group.merge(await trainer.score())
                self._console.print(
                    f"epoch {epoch}/{settings.epochs}: loss {loss:.4f}, "
                    f"held-out loss {scores.log_loss:.4f}, held-out AUC {auc_text(scores.auc)}"
                )
            scores = scores or await group.merge(await trainer.score())
            report.auc, report.log_loss = scores.auc, scores.log_loss
            report.bytes_sent, report.bytes_received = (await group.sum(traffic)).tolist()
            report.profile = dict(trainer.stopwatch.seconds)
            report.examples_per_second = round(
                trainer.trained / (sum(report.profile.values()) or 1)
            )
            for name in table_names(settings) if self._rank == 0 else ():
                report.digests[name.rpartition(".")[2]] = await (await ps.table(name)).digest()
            await self._save(communicator, trainer)
            if self._can_save:
                report.checkpoint = settings.name
                self._console.print(f"saved checkpoint {settings.name}")
        if settings.trainers > 1 and self._rank == 0:
            self._console.print(f"{settings.trainers} trainers finished in {settings.mode} mode")
        return report

    def _connect(self, target: str | Sequence[str]) -> sw.Client:
        transfer = self._settings.transfer
        return sw.connect(target, transfer=transfer, deadline_s=self._plan.deadline_s)

    async def _resume(self, ps: sw.Client, group: sw.Member, trainer: Trainer) -> bool:
        name = self._settings.name
        saved = next((each for each in await ps.checkpoints() if each.name == name), None)
        if saved is None:
            self._console.print("there is no checkpoint to resume, so this run starts anew")
        else:
            trainer.dataset.seek(resuming.saved_position(saved, self._settings, self._split))
            epoch, done = trainer.dataset.position[-2:]
            self._console.print(f"resuming {name} after {epoch} epochs and {done:,} examples")
            if self._rank == 0:
                await ps.load(name)
        await group.barrier("resumed", timeout_s=math.inf)
        return saved is not None

    async def _save(self, communicator: sw.Communicator, trainer: Trainer) -> None:
        settings, position = self._settings, trainer.dataset.position
        metadata = resuming.metadata(settings, self._split, position)
        try:
            await communicator.save(settings.name, tables=table_names(settings), metadata=metadata)
        except sw.CheckpointError as error:
            if error.code != "no_checkpoint_store" and self._rank == 0:
                raise
            if self._can_save:
                self._console.print(f"not saved: {error}")
            self._can_save = False

    async def _train_epoch(
        self, communicator: sw.Communicator, trainer: Trainer, epoch: int
    ) -> float:
        async def on_step(done: int, loss: float) -> None:
            progress.update(task, completed=done, description=f"epoch {epoch}, loss {loss:.4f}")
            self._steps += 1
            if self._plan.save_steps and self._steps % self._plan.save_steps == 0:
                await self._save(communicator, trainer)

        columns = TextColumn("{task.description}"), BarColumn(), TimeRemainingColumn()
        quiet = not self._console.is_terminal
        with Progress(*columns, console=self._console, transient=True, disable=quiet) as progress:
            task = progress.add_task("", total=len(self._split.training))
            return await trainer.train_epoch(on_step)

    async def reload(self, target: str | Sequence[str]) -> None:
        """Score the saved model again, for the report."""
        async with self._connect(target) as ps:
            try:
                await ps.load(self._settings.name)
            except sw.AccessError as error:
                self._console.print(f"not reloaded: {error}")
                return
            except sw.NotFoundError as error:
                raise sw.NotFoundError(f"{error}: is --checkpoints the cluster's store?") from None
            tables: list[Any] = [await ps.table(name) for name in table_names(self._settings)]
            scores = await score(tables[0], tables[1], self._split, slice(None))
            self._report.auc_after_reload = scores.auc
            self._report.shards_after_reload = ps.num_shards
