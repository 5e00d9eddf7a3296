"""Both twins under Accelerate, on however many ranks this is started with."""

import logging
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import ProjectConfiguration
from torch.utils.data import DataLoader

import shardwell as sw
import shardwell.torch as swt
from shardwell.torch.accelerate import include_tables
from support.twins import assert_same, batches, is_ours, loss_of, optimizer_for, twins, weights_of


class Run:
    def __init__(self, model, exact=None, scales=False, **options):
        AcceleratorState._reset_state(), GradientState._reset_state()
        self.accelerator = own = Accelerator(cpu=True, **options)
        if scales:  # which Accelerate does itself only on a GPU
            own.scaler, own.native_amp = torch.amp.GradScaler("cpu", 2.0**18), True
            own.state._mixed_precision = "fp16"
        optimizer, loader = (
            optimizer_for(model),
            DataLoader(batches(1, 56 * own.num_processes)[0], 8),
        )
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.7)
        self.model, self.optimizer, self.loader, self.schedule = own.prepare(
            model, optimizer, loader, schedule
        )
        if exact is not None and is_ours(model):
            self.loader = swt.Prefetcher(self.loader, model.ids_of, exact=exact)

    def epoch(self, after_step=lambda _: None):
        own = self.accelerator
        for number, ids in enumerate(self.loader):
            with own.accumulate(self.model):
                own.backward(loss_of(self.model(ids)))
                if own.sync_gradients:
                    own.clip_grad_norm_(self.model.parameters(), 0.3)
                self.optimizer.step(), self.schedule.step(), self.optimizer.zero_grad()
            after_step(number)


def compare(tolerance=1e-5, **options):
    print("comparing", options, flush=True)
    pair = twins(ps)
    for model in pair:
        run = Run(model, **options)
        run.epoch(), run.epoch()
        assert not options.get("scales") or run.accelerator.scaler.get_scale() < 2**18
    assert_same(*pair, tolerance)


def rows_beside(folder):
    paths = (Path(each.metadata.get("beside", "")) for each in ps.checkpoints())
    return sorted(each.name for each in paths if each.parent == folder)


def check_checkpoints(root):
    ours, theirs = twins(ps)
    twin, history = Run(theirs), []
    project = ProjectConfiguration(root, automatic_checkpoint_naming=True, total_limit=2)
    for _ in range(4):
        twin.epoch(), history.append(weights_of(theirs))
    run = Run(ours, exact=True, project_config=project)
    include_tables(run.accelerator, ps)
    for _ in range(4):
        run.epoch(), run.accelerator.save_state()
    run.accelerator.wait_for_everyone()
    assert rows_beside(root / "checkpoints") == ["checkpoint_2", "checkpoint_3"]
    run.accelerator.load_state(root / "checkpoints/checkpoint_2")
    assert_same(ours, history[2])
    run.epoch()
    assert_same(ours, history[3])


def check_that_every_rank_s_last_push_is_saved(root):
    def save(number):
        if number in (1, 3):
            run.accelerator.save_state(root / "now")
            saved.append(weights_of(ours))
            run.accelerator.wait_for_everyone()

    (ours, first), saved = twins(ps), []
    run = Run(ours, exact=False)
    run.accelerator.save_state(root / "without")
    run.epoch(), run.accelerator.wait_for_everyone()
    run.accelerator.load_state(root / "without")  # which holds the rows itself
    run.accelerator.wait_for_everyone()
    assert_same(ours, first, 0)
    include_tables(run.accelerator, ps)
    with pytest.raises(sw.ShardwellError, match=r"without include_tables|see its error"):
        run.accelerator.load_state(root / "without")
    run.epoch(save)
    run.accelerator.load_state(root / "now")
    assert_same(ours, saved[-1], 0)
    assert rows_beside(root) == ["now"]


def check_that_a_moved_folder_keeps_its_rows(root, automatic):
    (ours, _), history = twins(ps), []
    project = ProjectConfiguration(root, automatic_checkpoint_naming=automatic, total_limit=2)
    run = Run(ours, project_config=project)
    include_tables(own := run.accelerator, ps)
    for epoch in range(5):
        run.epoch(), history.append(weights_of(ours))
        folder = Path(own.save_state(None if automatic else root / "latest"))
        own.wait_for_everyone()
        if epoch < 2 and own.is_main_process:
            folder.rename(root / f"kept{epoch}")
        own.wait_for_everyone()
    assert len(rows_beside(folder.parent)) == 3 + automatic
    for epoch in (0, 1):
        own.load_state(root / f"kept{epoch}")
        assert_same(ours, history[epoch], 0)


def check_that_a_folder_s_name_can_be_used_again(root):
    ours, _ = twins(ps)
    for _ in range(2):
        project = ProjectConfiguration(root, automatic_checkpoint_naming=True, total_limit=1)
        include_tables(own := Run(ours, project_config=project).accelerator, ps)
        own.save_state()
    own.wait_for_everyone()
    assert rows_beside(root / "checkpoints") == ["checkpoint_0"]


def check_that_first_batches_are_skipped():
    pair = twins(ps)
    for model in pair:
        run = Run(model)
        skip = run.accelerator.skip_first_batches
        with pytest.raises(sw.InvalidInputError, match="wrap what it returns"):
            skip(swt.Prefetcher(run.loader, model.ids_of), 2)
        run.loader = skip(run.loader, 2)
        if is_ours(model):
            run.loader = swt.Prefetcher(run.loader, model.ids_of, exact=True)
        run.epoch()
    assert_same(*pair)


def check_the_wrong_orders():
    (ours, _), logger = twins(ps), logging.getLogger("shardwell")
    own = Run(ours, gradient_accumulation_steps=2).accelerator
    with pytest.raises(sw.InvalidInputError, match="Build it first"):
        swt.TableOptimizer(ours, own.prepare(torch.optim.SGD(ours.parameters())))
    loader = own.prepare(swt.Prefetcher(DataLoader(batches(1)[0], 8), ours.ids_of))
    with mock.patch.object(logger, "warning") as told, warnings.catch_warnings(action="ignore"):
        list(loader)
    assert "takes no step at its end" in told.call_args.args[0]


if __name__ == "__main__":
    warnings.filterwarnings("error", module="shardwell")
    assert Accelerator(cpu=True).num_processes == int(sys.argv[3])
    with sw.connect_sync(sys.argv[1]) as ps:
        compare(exact=True, gradient_accumulation_steps=3)
        compare(2e-3, mixed_precision="bf16", gradient_accumulation_steps=2)
        compare(2e-3, scales=True, exact=True)
        check_checkpoints(Path(sys.argv[2]).resolve())
        check_that_every_rank_s_last_push_is_saved(Path(sys.argv[2]).resolve())
        for automatic in (False, True):
            root = Path(sys.argv[2], f"moved{automatic}").resolve()
            check_that_a_moved_folder_keeps_its_rows(root, automatic)
        if sys.argv[3] == "1":  # Accelerate's other ranks may find the old folder still there
            check_that_a_folder_s_name_can_be_used_again(Path(sys.argv[2], "again").resolve())
        check_that_first_batches_are_skipped()
        check_the_wrong_orders()
    print("checked")
