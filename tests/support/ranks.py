"""What each process runs under torchrun: it compares itself with one on the joined batch."""

import copy
import sys
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn

import shardwell as sw
import shardwell.torch as swt

ROWS = 30


class Model(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.words, self.tied, self.never = (nn.Embedding(ROWS, 4, sparse=sparse) for _ in range(3))
        self.bag = nn.EmbeddingBag(ROWS, 4, mode="sum", sparse=sparse, padding_idx=0)
        self.head, self.idle = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, ids, uses):
        parts = {
            "w": lambda: self.words(ids),
            "h": lambda: self.head(self.words(ids)),
            "b": lambda: self.bag(ids),
            "p": lambda: self.bag(0 * ids),
            "e": lambda: self.words(ids[:0]),
            "t": lambda: self.tied(ids),
            "T": lambda: self.tied(ids) @ self.tied.weight.T / 10,
        }
        return {"loss": sum((parts[use]().square().sum() for use in uses), torch.zeros(())) / 50}


# For each backward pass, what ranks 0, 1 and 2 use; and whether it is under no_sync.
PASSES = [
    (["hb", "hb", "hb"], False),
    (["h", "b", ""], False),
    (["", "w", "e"], False),
    (["b", "p", "p"], False),
    (["p", "p", "p"], False),
    (["T", "t", ""], False),
    (["t", "t", "h"], False),
    (["hb", "", "T"], True),
    (["", "w", "b"], True),
    (["w", "t", ""], False),
    (["", "", ""], False),
    (["hbt", "hbt", "hbt"], False),
]


def check_reducer(rank, size):
    torch.manual_seed(0)
    single = Model(sparse=False)
    torch.manual_seed(rank)  # it must take rank 0's weights
    parallel = swt.DataParallel(Model(sparse=True))
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (single, parallel)]
    for step, (uses, accumulates) in enumerate(PASSES):
        ids = torch.randint(ROWS, (size, 6, 3), generator=torch.Generator().manual_seed(step))
        with parallel.no_sync() if accumulates else nullcontext():
            parallel(ids[rank], uses[rank])["loss"].backward()
        if any(uses[:size]):
            (sum(single(ids[n], uses[n])["loss"] for n in range(size)) / size).backward()
        if accumulates:
            continue
        for (name, theirs), ours in zip(
            single.named_parameters(), parallel.parameters(), strict=True
        ):
            assert (ours.grad is None) == (theirs.grad is None), (step, name)
            if ours.grad is not None:
                assert ours.grad.is_sparse or not name.startswith(("words", "bag"))
                torch.testing.assert_close(ours.grad.to_dense(), theirs.grad)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(parallel.module.state_dict(), single.state_dict())


def check_tables_under_ddp(rank, size, ps):
    torch.manual_seed(0)
    table = ps.create_table(
        sw.SparseSpec("t", 4, sw.AdaGrad(0.1, 1e-3), sw.Normal(0, 1), counts=sw.Counts())
    )
    first, head = torch.from_numpy(table.pull(range(ROWS))), nn.Linear(4, 1)
    single = nn.Sequential(
        nn.EmbeddingBag.from_pretrained(first, freeze=False), copy.deepcopy(head)
    )
    parallel = nn.parallel.DistributedDataParallel(nn.Sequential(swt.EmbeddingBag(table), head))
    ours = swt.TableOptimizer(parallel, torch.optim.Adagrad(head.parameters(), 0.1, eps=1e-3))
    theirs, scaler = (
        torch.optim.Adagrad(single.parameters(), 0.1, eps=1e-3),
        torch.amp.GradScaler("cpu"),
    )
    every = torch.randint(ROWS, (20, 4 * size, 3))
    for step, ids in enumerate(every):
        overflows = step == 5
        if overflows and rank == 1:  # in this rank's table gradient alone
            hook = head.register_full_backward_hook(lambda _, grads, __: (grads[0] * torch.inf,))
        scaler.scale(parallel(ids[rank::size]).square().mean()).backward()
        scaler.unscale_(ours)
        norm = ours.clip_grad_norm_(0.2)
        scaler.step(ours)
        scaler.update()
        ours.zero_grad()
        if not overflows:
            single(ids).square().mean().backward()
            torch.testing.assert_close(
                norm, nn.utils.clip_grad_norm_(single.parameters(), 0.2), rtol=1e-4, atol=0
            )
            theirs.step()
            theirs.zero_grad()
        elif rank == 1:
            hook.remove()
    swt.save(ps, "ranks", {"model": parallel, "optimizer": ours})
    parallel(every[0]).sum().backward()
    ours.step()
    swt.load(ps, "ranks", {"model": parallel, "optimizer": ours})
    found = torch.from_numpy(table.pull(range(ROWS), counts=True))
    torch.testing.assert_close(found[:, 2:], single[0].weight.detach())
    torch.testing.assert_close(head.weight, single[1].weight)
    assert found[:, 0].sum() == every[1:].numel() and scaler.get_scale() == 2**15


if __name__ == "__main__":
    dist.init_process_group("gloo")
    check_reducer(dist.get_rank(), dist.get_world_size())
    with sw.connect_sync(sys.argv[1]) as ps:
        check_tables_under_ddp(dist.get_rank(), dist.get_world_size(), ps)
    print("checked")
    dist.destroy_process_group()
