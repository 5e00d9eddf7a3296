"""The whole of `shardwell train`: train, score, save, reload elsewhere and score again."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from functools import partial

import uvloop
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

import shardwell as sw
from shardwell_server.launcher import local_cluster
from shardwell_server.training.trainer import Settings, Split, Trainer


@dataclass
class Report:
    examples: int
    positives: int
    auc: float | None = None
    log_loss: float | None = None
    auc_after_reload: float | None = None
    examples_per_second: int = 0
    shards: int = 0
    shards_after_reload: int | None = None
    checkpoint: str | None = None
    profile: dict[str, float] = field(default_factory=dict)


def auc_text(auc: float | None) -> str:
    return "undefined (the rows have one label only)" if auc is None else f"{auc:.4f}"


class Job:
    def __init__(self, split: Split, settings: Settings, console: Console) -> None:
        self._split = split
        self._settings = settings
        self._console = console
        self._report = Report(split.examples, split.positives)

    def run(self, target: str | Sequence[str] | None, shards: int, store: str | None) -> Report:
        """Without a `target` it starts `shards`. The reload needs to know the `store`."""
        with ExitStack() as cleanup:
            if target is None and store is None:
                store = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="shardwell-"))
            with ExitStack() as first:
                if target is None:
                    self._console.print(f"starting {shards} shards (the first time takes longer)")
                    target = first.enter_context(local_cluster(shards, store)).urls
                uvloop.run(self._train(target))
            if self._report.checkpoint is not None:
                if store is not None:
                    count = 2 if self._report.shards == 3 else 3
                    target = cleanup.enter_context(local_cluster(count, store)).urls
                uvloop.run(self._reload(target))
        return self._report

    async def _train(self, target: str | Sequence[str]) -> None:
        report, settings = self._report, self._settings
        async with sw.connect(target) as ps:
            report.shards = ps.num_shards
            trainer = await Trainer.create(ps, self._split, settings)
            for epoch in range(1, settings.epochs + 1):
                loss = await self._train_epoch(trainer, epoch)
                scores = await trainer.score()
                report.auc, report.log_loss = scores.auc, scores.log_loss
                self._console.print(
                    f"epoch {epoch}/{settings.epochs}: loss {loss:.4f}, "
                    f"held-out loss {scores.log_loss:.4f}, held-out AUC {auc_text(scores.auc)}"
                )
            report.profile = dict(trainer.stopwatch.seconds)
            trained = settings.epochs * len(self._split.training)
            report.examples_per_second = round(trained / sum(report.profile.values()))
            try:
                await ps.save(settings.name, tables=trainer.tables, metadata=asdict(settings))
            except sw.CheckpointError as error:
                if error.code != "no_checkpoint_store":
                    raise
                self._console.print(f"not saved: {error}")
            else:
                report.checkpoint = settings.name
                self._console.print(f"saved checkpoint {settings.name}")

    async def _train_epoch(self, trainer: Trainer, epoch: int) -> float:
        def show(task: TaskID, seen: int, loss: float) -> None:
            progress.update(task, completed=seen, description=f"epoch {epoch}, loss {loss:.4f}")

        columns = TextColumn("{task.description}"), BarColumn(), TimeRemainingColumn()
        quiet = not self._console.is_terminal
        with Progress(*columns, console=self._console, transient=True, disable=quiet) as progress:
            task = progress.add_task("", total=len(self._split.training))
            return await trainer.train_epoch(epoch, self._settings, partial(show, task))

    async def _reload(self, target: str | Sequence[str]) -> None:
        async with sw.connect(target) as ps:
            try:
                await ps.load(self._settings.name)
            except sw.AccessError as error:
                self._console.print(f"not reloaded: {error}")
                return
            except sw.NotFoundError as error:
                raise sw.NotFoundError(f"{error}: is --checkpoints the cluster's store?") from None
            trainer = await Trainer.open(ps, self._split, self._settings)
            self._report.auc_after_reload = (await trainer.score()).auc
            self._report.shards_after_reload = ps.num_shards
