"""Both twins under Lightning's Trainer, on however many ranks this is started with."""

import os
import sys
import warnings
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    ModelCheckpoint,
    ModelPruning,
    StochasticWeightAveraging,
)
from lightning.pytorch.plugins import AsyncCheckpointIO, MixedPrecision
from torch.utils.data import DataLoader, DistributedSampler

import shardwell as sw
import shardwell.torch as swt
from shardwell.torch.lightning import TableCheckpoints
from support.twins import (
    LR,
    Scorer,
    assert_same,
    batches,
    is_ours,
    loss_of,
    optimizer_for,
    twins,
    weights_of,
)

RANKS, RANK = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
DATA = batches(1, 56 * RANKS)[0]
SCORES = [5.0, 1.0, 2.0, 4.0]  # by epoch; the lower, the better


class Task(lightning.LightningModule):
    def __init__(self, model, exact=None):
        super().__init__()
        self.model, self.exact, self.history = model, exact, []

    def train_dataloader(self):
        loader = DataLoader(DATA, 8, sampler=DistributedSampler(DATA, RANKS, RANK))
        if self.exact is None or not is_ours(self):
            return loader
        return swt.Prefetcher(loader, exact=self.exact)

    def training_step(self, ids):
        return loss_of(self.model(ids))

    def test_step(self, ids):
        self.log("loss", loss_of(self.model(ids)), sync_dist=True)

    def on_train_epoch_end(self):
        self.log("score", SCORES[self.current_epoch], sync_dist=True)
        if self.exact is not False:  # which would hide a push that a save does not wait for
            self.history.append(weights_of(self.model))

    def configure_optimizers(self):
        optimizer = optimizer_for(self.model)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)]


class Manual(Task):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.automatic_optimization = False

    def training_step(self, ids):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(loss_of(self.model(ids)))
        self.clip_gradients(optimizer, 0.3)
        optimizer.step()


def trainer(max_epochs=2, callbacks=(), **options):
    return lightning.Trainer(
        accelerator="cpu",
        devices=RANKS,
        strategy="ddp" if RANKS > 1 else "auto",
        max_epochs=max_epochs,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_checkpointing=any(isinstance(each, ModelCheckpoint) for each in callbacks),
        callbacks=list(callbacks),
        **options,
    )


def compare(kind=Task, exact=None, tolerance=1e-5, scales=False, **options):
    print("comparing", kind, exact, scales, options, flush=True)
    pair = twins(ps)
    for model in pair:
        if scales:  # by so much that the first steps overflow
            scaler = torch.amp.GradScaler("cpu", 2.0**18)
            options["plugins"] = [MixedPrecision("16-mixed", "cpu", scaler)]
        trainer(**options).fit(kind(model, exact))
        assert not scales or scaler.get_scale() < 2**18
    assert_same(*pair, tolerance)


def rows_beside(folder):
    paths = (Path(each.metadata.get("beside", "")) for each in ps.checkpoints())
    return sorted(each.name for each in paths if each.parent == folder)


def check_checkpoints(folder, exact, save_last):
    (ours, theirs), tables = twins(ps), TableCheckpoints(ps)
    best = ModelCheckpoint(folder, "{epoch}", "score", save_top_k=2, save_last=save_last)
    (run := trainer(4, [best, tables])).fit(Task(ours, exact))
    trainer(4).fit(twin := Task(theirs))
    run.strategy.barrier()
    kept = ["epoch=1.ckpt", "epoch=2.ckpt", *["last.ckpt"] * (save_last is True)]
    assert rows_beside(folder) == kept
    assert "model.items.weight" not in torch.load(best.best_model_path)["state_dict"]
    with pytest.raises(sw.InvalidInputError, match="have changed"):
        Task.load_from_checkpoint(best.best_model_path, model=ours)
    run.test(Task(ours), DataLoader(DATA, 8), ckpt_path="best", verbose=False)
    assert_same(ours, twin.history[1])
    trainer(4, [TableCheckpoints(ps)]).fit(Task(ours, exact), ckpt_path=folder / "epoch=2.ckpt")
    assert_same(ours, theirs)


def check_that_every_rank_s_last_push_is_saved(folder):
    class Saving(Task):
        def on_train_batch_end(self, _, __, number):
            if number == 3:
                self.trainer.save_checkpoint(folder / "now.ckpt", weights_only=True)
                self.saved = weights_of(self.model)
                self.trainer.strategy.barrier()

    ours, _ = twins(ps)
    run = trainer(1, [TableCheckpoints(ps)], plugins=[AsyncCheckpointIO()])
    run.fit(task := Saving(ours, exact=False))
    run.strategy.barrier()
    run.test(task, DataLoader(DATA, 8), ckpt_path=folder / "now.ckpt", verbose=False)
    assert_same(ours, task.saved, 0)


def check_that_a_moved_file_keeps_its_rows(folder):
    class Moving(Task):
        def on_train_epoch_start(self):
            if self.current_epoch == 1 and RANK == 0:
                (folder / "epoch=0.ckpt").rename(folder / "first.ckpt")
                (folder / "last.ckpt").rename(folder / "second.ckpt")
            if self.current_epoch == 2 and RANK == 0:
                (folder / "last.ckpt").rename(folder / "third.ckpt")
                (folder / "second.ckpt").rename(folder / "last.ckpt")

    (ours, _), files = twins(ps), ModelCheckpoint(folder, "{epoch}", save_last=True)
    (run := trainer(4, [files, TableCheckpoints(ps)])).fit(task := Moving(ours))
    run.strategy.barrier()
    assert rows_beside(folder) == ["epoch=0.ckpt", "epoch=3.ckpt", "last.ckpt", "last.ckpt"]
    for name, epoch in (("first", 0), ("last", 3), ("third", 1)):
        run.test(task, DataLoader(DATA, 8), ckpt_path=folder / f"{name}.ckpt", verbose=False)
        assert_same(ours, task.history[epoch], 0)


class Thawing(BaseFinetuning):
    def freeze_before_training(self, task):
        task.model.head.weight.requires_grad_(False)

    def finetune_function(self, task, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(task.model.head, optimizer)


class Tuned(Task):
    def configure_optimizers(self):
        dense = torch.optim.SGD([each for each in self.parameters() if each.requires_grad], LR)
        return swt.TableOptimizer(self, dense) if is_ours(self) else dense


def check_that_fine_tuning_resumes(folder):
    pair = twins(ps, sw.SGD(LR))
    for number, model in enumerate(pair):
        files = ModelCheckpoint(folder / str(number))
        trainer(2, [Thawing(), files, TableCheckpoints(ps)]).fit(Tuned(model))
        run = trainer(4, [Thawing(), TableCheckpoints(ps)])
        run.fit(Tuned(model), ckpt_path=files.best_model_path)
    assert_same(*pair)


def check_the_rates_of_fine_tuning():
    class ThawingRows(BaseFinetuning):
        def freeze_before_training(self, task):
            self.freeze([task.model.users, task.model.head])

        def finetune_function(self, task, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(task.model.users, optimizer, 0.03)
            if epoch == 2:  # at a tenth of the first group's rate
                self.unfreeze_and_add_param_group(task.model.head, optimizer)

    class TunedApart(Task):
        def configure_optimizers(self):
            dense = torch.optim.SGD([self.unused], LR)
            if is_ours(self):
                return swt.TableOptimizer(self, dense)
            dense.add_param_group({"params": self.model.items.weight, "lr": 2 * LR})
            return dense

    pair = twins(ps, sw.SGD(2 * LR))
    for model in pair:
        task = TunedApart(model)
        task.unused = torch.nn.Parameter(torch.zeros(1))
        trainer(4, [ThawingRows(), TableCheckpoints(ps)]).fit(task)
    assert_same(*pair)


def check_callbacks_that_use_the_weights():
    for make in (
        lambda: StochasticWeightAveraging(0.05, 1),
        lambda: ModelPruning("l1_unstructured", parameter_names=["weight"]),
    ):
        pair = twins(ps)
        for model in pair:
            trainer(3, [make()]).fit(Task(model))
        assert_same(*pair)


def check_a_cache_over_large_tables(folder):
    class Cached(Task):
        def configure_optimizers(self):
            dense = torch.optim.Adagrad(self.parameters(), LR, eps=1e-3)
            return swt.TableOptimizer(self, dense, cache="1Mi") if is_ours(self) else dense

    def build():
        options = {"optimizer": sw.AdaGrad(LR, 1e-3), "prefix": "large.", "matrix_bytes_max": 0}
        return swt.offload(Scorer(), ps, **options)

    files, theirs = ModelCheckpoint(folder), Scorer()
    trainer(2, [files, TableCheckpoints(ps)]).fit(Cached(build(), exact=True))
    run = trainer(4, [TableCheckpoints(ps)])
    run.fit(Cached(ours := build(), exact=True), ckpt_path=files.best_model_path)
    trainer(4).fit(Cached(theirs))
    assert_same(ours, theirs)


def check_that_a_file_without_the_callback_holds_the_rows(folder):
    ours, theirs = twins(ps)
    (run := trainer(1)).fit(Task(ours))
    run.save_checkpoint(folder / "whole.ckpt")
    trainer(1).fit(Task(ours))
    trainer(2).fit(Task(ours), ckpt_path=folder / "whole.ckpt")
    assert (
        torch.load(folder / "whole.ckpt")["state_dict"].keys() == Task(theirs).state_dict().keys()
    )
    restored = Task.load_from_checkpoint(folder / "whole.ckpt", model=ours)
    trainer(1).fit(Task(theirs))
    assert_same(restored.model, theirs)


if __name__ == "__main__":
    warnings.filterwarnings("error", module="shardwell")
    root = Path(sys.argv[2]).resolve()
    if RANKS > 1:  # offload comes before the Trainer has made it
        torch.distributed.init_process_group("gloo")
    with sw.connect_sync(sys.argv[1]) as ps:
        clipping = {"gradient_clip_val": 0.3, "accumulate_grad_batches": 3}
        compare(exact=True, **clipping)
        compare(precision="bf16-mixed", tolerance=2e-3, **clipping)
        compare(scales=True, exact=True, tolerance=2e-3, gradient_clip_val=0.3)
        compare(gradient_clip_val=0.05, gradient_clip_algorithm="value")
        compare(Manual, exact=True)
        check_checkpoints(root / "plain", None, True)
        check_checkpoints(root / "linked", True, "link")
        check_that_every_rank_s_last_push_is_saved(root)
        check_that_a_moved_file_keeps_its_rows(root / "moved")
        check_a_cache_over_large_tables(root / "cached")
        if RANKS == 1:
            check_that_fine_tuning_resumes(root / "tuned")
            check_the_rates_of_fine_tuning()
            check_callbacks_that_use_the_weights()
            check_that_a_file_without_the_callback_holds_the_rows(root)
        else:
            ours, _ = twins(ps)
            with pytest.raises(sw.InvalidInputError, match="every rank"):
                trainer(1).fit(Manual(ours), swt.Prefetcher(DataLoader(DATA, 8), ours.ids_of))
    print("checked")
