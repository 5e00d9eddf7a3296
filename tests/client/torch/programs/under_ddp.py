"""Each rank runs the same loop on both twins under DDP, and compares their weights."""

import copy
import logging
import sys
import threading
import warnings
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import shardwell as sw
import shardwell.torch as swt
from shardwell.torch.distributed.ranks import Ranks
from support.twins import Scorer, assert_same, batches, is_ours, loss_of, optimizer_for, twins


def compare(loop, wrap=DistributedDataParallel, model=None, **options):
    print("comparing", loop, wrap, flush=True)
    theirs = model or Scorer()
    theirs.items.weight.data += dist.get_rank()  # the lowest rank's weights must win
    pair = twins(ps, model=theirs, **options)
    results = [loop(wrap(each), optimizer_for(each)) for each in pair]
    dist.barrier()
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-6)
    assert_same(*pair)


def own_batches(count):
    return batches(count, seed=dist.get_rank())


def clipped(clip, ddp, optimizer):
    norms = []
    for step, ids in enumerate(own_batches(9)):
        with ddp.no_sync() if step % 3 == 1 else nullcontext():
            loss_of(ddp(ids)).backward()
        if step % 3 == 2:
            norms.append(clip(ddp.parameters()))
            optimizer.step()
            ddp.cpu()  # as Lightning does at the end, with the gradients still there
            ddp.zero_grad(set_to_none=step != 2)
    return norms


def scaled(ddp, optimizer):
    scaler = torch.amp.GradScaler("cpu", 256)
    for step, ids in enumerate(own_batches(6)):
        optimizer.zero_grad()
        overflows = step == 2 and dist.get_rank() == 1
        hook = ddp.module.history.register_forward_hook(overflow if overflows else lambda *_: None)
        scaler.scale(loss_of(ddp(ids))).backward()
        hook.remove()
        scaler.unscale_(optimizer)
        clip_grad_norm_(ddp.parameters(), 0.3)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 128


def overflow(_, __, output):
    output.register_hook(lambda grad: grad * torch.inf)


class Uneven(Scorer):
    def forward(self, ids):
        if dist.get_rank() == 1:
            return self.head(ids[:, :1].expand(-1, 4) / 10)[:, 0]
        return super().forward(ids)


def plain(ddp, optimizer):
    for ids in own_batches(4):
        optimizer.zero_grad()
        loss_of(ddp(ids)).backward()
        clip_grad_norm_(ddp.parameters(), 0.3)
        optimizer.step()


def late(ddp, optimizer):
    """Nothing reads a gradient at first, and then rank 0 alone does, and then all clip."""
    for step, ids in enumerate(own_batches(7)):
        optimizer.zero_grad()
        loss_of(ddp(ids)).backward()
        if step == 3 and dist.get_rank() == 0:
            norm = ddp.module.items.weight.grad.norm()
        if step > 4:
            clip_grad_norm_(ddp.parameters(), 0.1)
        optimizer.step()
    return None if dist.get_rank() else norm


def decayed(ddp, optimizer):
    """It uses the full matrix in the loss, and writes to it."""
    for ids in own_batches(5):
        optimizer.zero_grad()
        (loss_of(ddp(ids)) + 0.1 * ddp.module.items.weight.square().sum()).backward()
        optimizer.step()
        ddp.module.users.weight.data.mul_(0.9)


def initialized_anew(model):
    torch.manual_seed(dist.get_rank())
    torch.nn.init.normal_(model.items.weight)
    return DistributedDataParallel(model)


class OnlyTables(Scorer):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Identity()


def joined(ddp, optimizer, *, every=1, skips=(), prefetches=False, by_hand=False, **options):
    some = own_batches(2 + 4 * dist.get_rank())
    if prefetches and is_ours(ddp):
        some = swt.Prefetcher(some, ddp.module.ids_of, exact=True)
    with Join([ddp, optimizer][: 1 + is_ours(ddp)]) if by_hand else ddp.join(**options):
        for step, ids in enumerate(some, 1):
            with ddp.no_sync() if step % every else nullcontext():
                loss_of(ddp(ids)).backward()
            if step % every == 0:
                clip_grad_norm_(ddp.parameters(), 0.8)
                if step not in skips:
                    optimizer.step()
                (optimizer if by_hand else ddp).zero_grad()


def check_what_is_told():
    ours, theirs = twins(ps)
    ddp, optimizer, (ids,) = DistributedDataParallel(ours), optimizer_for(ours), own_batches(1)
    loss_of(ddp(ids)).backward()
    optimizer.zero_grad()
    hook = ours.history.register_forward_hook(overflow if dist.get_rank() else lambda *_: None)
    loss_of(ddp(ids)).backward()
    hook.remove()
    with pytest.raises(sw.InvalidInputError, match=r"table 'twin\d+.items' hold NaN"):
        optimizer.step()
    assert_same(ours, theirs, 0)
    with pytest.raises(sw.InvalidInputError, match="offload first"):
        swt.offload(DistributedDataParallel(Scorer()), ps)
    torch.testing.assert_close(swt.materialize(ddp)(ids), theirs(ids))
    torch.testing.assert_close(copy.deepcopy(ddp).module(ids), theirs(ids))
    optimizer.zero_grad()
    with pytest.raises(sw.InvalidInputError, match="give Join the TableOptimizer"), Join([ddp]):
        loss_of(ddp(ids)).backward()


def check_that_a_long_save_is_waited_for_in_rounds():
    (ours, _), rounds = twins(ps), threading.Semaphore(0)
    gather, save = Ranks.gather, ps.save

    def counted(*arguments):
        rounds.release()
        return gather(*arguments)

    def slow(*arguments, **options):
        assert all(rounds.acquire(timeout=60) for _ in range(10))
        return save(*arguments, **options)

    with (
        mock.patch("shardwell.torch.training.coordinator._ROUND_S", 0.01),
        mock.patch.object(Ranks, "gather", counted),
        mock.patch.object(ps, "save", slow),
    ):
        swt.save(ps, "in-rounds", {"model": ours})
    assert ps.verify_checkpoint("in-rounds").tables


def check_that_ranks_load_the_same_save():
    """Rank 1 reads a checkpoint, which is replaced before rank 0 reads it."""
    model, _ = twins(ps)
    swt.save(ps, "replaced", {"model": model})

    if dist.get_rank() == 0:
        dist.barrier()
        ps.save("replaced", attachments={"torch": ps.attachment("replaced", "torch")})
    else:

        def release_rank_0(*_):
            hook.remove()
            dist.barrier()

        hook = model.register_load_state_dict_post_hook(release_rank_0)
    with pytest.raises(sw.CheckpointError, match=r"another save replaced|on another rank"):
        swt.load(ps, "replaced", {"model": model})
    swt.load(ps, "replaced", {"model": model})


def check_an_optimizer_for_each_part_with_uneven_data():
    pair = twins(ps)
    for model in pair:
        ddp, tied = (
            DistributedDataParallel(model),
            torch.nn.ModuleList([model.items, model.history]),
        )
        optimizers = [optimizer_for(each) for each in (model.users, tied, model.head)]
        with ddp.join():
            for ids in own_batches(2 + 3 * dist.get_rank()):
                ddp.zero_grad()
                loss_of(ddp(ids)).backward()
                for each in reversed(optimizers):
                    each.step()
    dist.barrier()
    assert_same(*pair)


def check_that_another_way_to_reduce_is_refused():
    (ours, _), (ids,) = twins(ps), own_batches(1)
    ddp = DistributedDataParallel(ours)
    ddp.register_comm_hook(None, noop_hook)
    with pytest.raises(sw.InvalidInputError, match="communication hook"):
        ddp(ids)


def check_that_a_rank_says_what_it_waits_for():
    """The other rank comes only once it has said so."""
    (ours, _), store = twins(ps), dist.distributed_c10d._get_default_store()
    duties = {"step": optimizer_for(ours).step, "save": partial(swt.save, ps, "late", {"m": ours})}

    def tell(text, *values):
        store.set((text % values).partition("Every rank must ")[2][:4], "")

    for duty, work in duties.items():
        if dist.get_rank():
            store.wait([duty], timedelta(seconds=60))
        with (
            mock.patch("shardwell.torch.distributed.ranks._WARN_AFTER_S", 0),
            mock.patch.object(logging.getLogger("shardwell"), "warning", tell),
        ):
            work()


if __name__ == "__main__":
    warnings.filterwarnings("error", module="shardwell")
    dist.init_process_group("gloo")
    with sw.connect_sync(sys.argv[1]) as ps:
        for order in (2, 1, 3, "inf"):
            clip = partial(clip_grad_norm_, max_norm=0.3, norm_type=order)
            compare(partial(clipped, clip), apart=order == 2)
        compare(partial(clipped, partial(clip_grad_value_, clip_value=0.05)))
        compare(partial(clipped, clip), matrix_bytes_max=0)
        compare(late)
        compare(late, model=OnlyTables())
        compare(decayed, initialized_anew)
        compare(scaled)
        compare(scaled, apart=True)
        for option in ("gradient_as_bucket_view", "static_graph"):
            compare(plain, partial(DistributedDataParallel, **{option: True}))
        compare(plain, partial(DistributedDataParallel, find_unused_parameters=True), Uneven())
        compare(plain, swt.DataParallel, Uneven())
        compare(joined)
        compare(partial(joined, divide_by_initial_world_size=False, prefetches=True))
        compare(partial(joined, every=2))
        compare(partial(joined, skips=(1, 4, 6)))
        compare(partial(joined, skips=(1, 4, 6), by_hand=True))
        check_that_a_long_save_is_waited_for_in_rounds()
        check_that_ranks_load_the_same_save()
        check_an_optimizer_for_each_part_with_uneven_data()
        check_that_another_way_to_reduce_is_refused()
        check_that_a_rank_says_what_it_waits_for()
        check_what_is_told()
    print("checked")
    dist.destroy_process_group()
