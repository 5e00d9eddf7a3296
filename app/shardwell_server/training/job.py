"""One process's part in `shardwell train`: it trains, scores and saves."""

import math
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

import shardwell as sw
from shardwell.data.formats import Format
from shardwell.data.schema import Schema
from shardwell_server.training import describing, resuming
from shardwell_server.training.features import NUMBERS_PER_SLOT_MAX
from shardwell_server.training.preparing import prepare
from shardwell_server.training.recipe import Inputs, Recipe, table_names
from shardwell_server.training.split import OF_SHARES, Split
from shardwell_server.training.starting import Start, find_start
from shardwell_server.training.trainer import Settings, Trainer, score

_WAIT_FOR_RANKS_S = 600  # beyond the time for which a shard may be away


@dataclass
class Report:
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


def auc_text(auc: float | None) -> str:
    return "undefined (the rows have one label only)" if auc is None else f"{auc:.4f}"


def _new_recipe(inputs: Inputs, settings: Settings, start: Start) -> Recipe:
    """Every slot moves the logit, so each takes a smaller step when there are many.

    In geo mode a trainer learns of the others' steps late. That holds back the factors, whose
    small gradients move further under a smaller accumulator.
    A model of the first release keeps the optimizer that its tables were created with.
    """
    is_geo = settings.mode == "geo"
    is_late = is_geo and settings.trainers > 1 and not (settings.lr or start.is_of_first_release)
    rate, accumulator = (0.18, 0.25) if is_late else (0.28, 1)
    lr = settings.lr or rate / math.sqrt(max(1, inputs.keys_per_example))
    return Recipe(inputs, settings.factors, lr, settings.seed, settings.dtype, is_geo, accumulator)


@dataclass(frozen=True)
class Plan:
    """How this process takes part."""

    group: str
    rank: int
    resume: bool
    is_named: bool  # else a resume takes the store's latest run
    origin: str | None  # the checkpoint whose model is trained on
    given: Set[str]  # the settings that are not left to their defaults
    save_steps: int  # steps, or 0. Every rank needs the same
    deadline_s: float
    lease_s: float


@dataclass(frozen=True)
class Data:
    """`open` takes the schema of the model that goes on, if any. The test files come last."""

    open: Callable[[Schema | None], Format]
    test_files: int = 0


class Job:
    _split: Split
    _recipe: Recipe

    def __init__(self, data: Data, settings: Settings, plan: Plan, console: Console) -> None:
        self._plan = plan
        self._steps = 0
        self._can_save = True
        self._data = data
        self._settings = settings
        self._rank = plan.rank
        self._console = console
        self._report = Report(trainers=settings.trainers, mode=settings.mode)

    async def train(self, target: str | Sequence[str]) -> Report:
        plan, name, size = self._plan, self._settings.name, self._settings.trainers
        patience = {"lease_s": plan.lease_s, "timeout_s": plan.deadline_s + _WAIT_FOR_RANKS_S}
        async with (
            self._connect(target) as ps,
            sw.Member(ps, plan.group, self._rank, size, **patience) as group,
        ):
            start = Start()
            if plan.is_named or plan.resume or plan.origin:
                start = await find_start(ps, name, plan.origin, resume=plan.resume)
            self._settings = start.applied_to(self._settings, plan.given)
            await group.barrier("joined")
            await self._read(group, start)
            await self._train(ps, group, start)
        if size > 1 and self._rank == 0:
            self._console.print(f"{size} trainers finished in {self._settings.mode} mode")
        return self._report

    async def _read(self, group: sw.Member, start: Start) -> None:
        settings, say = self._settings, self._console.print
        known = start.recipe.inputs if start.recipe else None
        log = self._data.open(known.files if known else None)
        if known is not None:
            log.adopt(known.files)
        # A run goes on as it began, and one of the first release never shared its files.
        resumed = start.own if self._plan.resume and start.origin is None else None
        may_share = resumed is None or str(resumed.metadata.get("data")).startswith(OF_SHARES)

        def describe() -> None:
            say(describing.as_text(log.schema.changed({"doubts": []}) if known else log.schema))

        self._split = split = await prepare(
            group, log, known, self._data.test_files, describe, may_share=may_share
        )
        if split.strangers:
            say(describing.on_strangers(split.strangers))
        for name in split.too_wide:
            say(f"warning: only the first {NUMBERS_PER_SLOT_MAX} values of {name} are used")
        held_out = split.examples - split.training
        say(f"{split.examples:,} examples, {split.positives:,} positive, {held_out:,} held out")
        self._report.examples, self._report.positives = split.examples, split.positives
        recipe = start.recipe or _new_recipe(split.inputs, settings, start)
        lr = settings.lr or recipe.latest_lr
        changes = {"inputs": split.inputs, "latest_lr": None if lr == recipe.lr else lr}
        self._recipe = recipe.changed(changes)

    async def _train(self, ps: sw.Client, group: sw.Member, start: Start) -> None:
        report, settings = self._report, self._settings
        report.shards = ps.num_shards
        async with group.communicator(settings.mode, **settings.geo) as communicator:
            trainer = Trainer(communicator, self._split, self._recipe, settings, self._rank)
            saves_first = await self._load(ps, start, trainer)
            await group.barrier("loaded", timeout_s=math.inf)
            await trainer.create_tables()
            await group.barrier("start")
            if self._plan.save_steps and saves_first:
                # Or a resume would find half-trained tables.
                await self._save(communicator, trainer)
            traffic, scores = np.zeros(2, np.int64), None
            while (epoch := trainer.epoch + 1) <= settings.epochs:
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
            for name in table_names(settings.name) if self._rank == 0 else ():
                report.digests[name.rpartition(".")[2]] = await (await ps.table(name)).digest()
            await self._save(communicator, trainer)
            if self._can_save:
                report.checkpoint = settings.name
                self._console.print(f"saved checkpoint {settings.name}")

    def _connect(self, target: str | Sequence[str]) -> sw.Client:
        transfer = self._settings.transfer
        return sw.connect(target, transfer=transfer, deadline_s=self._plan.deadline_s)

    async def _load(self, ps: sw.Client, start: Start, trainer: Trainer) -> bool:
        """Returns whether to save before the first step."""
        name, own, say = self._settings.name, start.own, self._console.print
        is_of_other_data = own is not None and own.metadata.get("data") != self._split.fingerprint
        if self._plan.resume and own is not None and not (start.origin and is_of_other_data):
            position = resuming.saved_position(own, self._settings, self._split)
            trainer.epoch, trainer.done = position[-2:]
            say(f"resuming {name} after {trainer.epoch} epochs and {trainer.done:,} examples")
            if self._rank == 0:
                await ps.load(name)
            return False
        if start.origin is not None and (origin := self._plan.origin) is not None:
            say(f"going on from checkpoint {origin}")
            pairs = zip(table_names(start.origin), table_names(name), strict=True)
            for table, into in pairs if self._rank == 0 else ():
                await ps.load_table(table, origin, into=into)
        elif self._plan.resume:
            say("there is no checkpoint to resume, so this run starts anew")
        elif start.recipe is not None:
            say(f"going on from the cluster's tables of {name}")
        elif own is not None:
            say(
                f"warning: a new model will replace checkpoint {name}; --from {name} trains that on"
            )
            return not is_of_other_data  # which leaves time to press Ctrl-C
        return True

    async def _save(self, communicator: sw.Communicator, trainer: Trainer) -> None:
        name, position = self._settings.name, [trainer.epoch, trainer.done]
        try:
            await communicator.save(
                name,
                tables=table_names(name),
                metadata=resuming.metadata(self._settings, self._split, position),
                attachments=self._recipe.as_attachments(),
            )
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
            task = progress.add_task("", total=self._split.training)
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
            tables: list[Any] = [await ps.table(each) for each in table_names(self._settings.name)]
            rows = self._split.held_out(of_all_trainers=True)
            scores = await score(tables[0], tables[1], self._split.inputs, rows)
            self._report.auc_after_reload = scores.auc
            self._report.shards_after_reload = ps.num_shards
