"""FSDP2 shards the dense layers, and each rank compares itself with one on the joined batch."""

import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import shardwell as sw
import shardwell.torch as swt
from support.twins import Scorer, assert_same, batches, loss_of, optimizer_for, twins


def train(model, optimizer, some, *, clips_by_optimizer=False):
    for ids in some:
        optimizer.zero_grad()
        loss_of(model(ids)).backward()
        if clips_by_optimizer:
            norm = optimizer.clip_grad_norm_(0.3)
        else:
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
    return float(norm.full_tensor() if isinstance(norm, DTensor) else norm)


def gathered(model):
    state = model.state_dict().items()
    return {key: each.full_tensor() if isinstance(each, DTensor) else each for key, each in state}


def check(shard):
    ours, theirs = twins(ps)
    shard(ours)
    optimizer, their_optimizer = optimizer_for(ours), optimizer_for(theirs)
    objects, every = {"model": ours, "optimizer": optimizer}, batches(6, 4 * size)
    mine = every[:, rank::size]
    norms = (
        train(ours, optimizer, mine[:3], clips_by_optimizer=True),
        train(theirs, their_optimizer, every[:3]),
    )
    assert norms[0] == pytest.approx(norms[1], rel=1e-4) and norms[0] > 0.3
    swt.save(ps, name := ours.items.table.name, objects)
    saved = {key: each.clone() for key, each in theirs.state_dict().items()}
    train(ours, optimizer, mine)
    swt.load(ps, name, objects)
    train(ours, optimizer, mine[3:]), train(theirs, their_optimizer, every[3:])
    dist.barrier()
    assert_same(gathered(ours), theirs.state_dict())

    # The checkpoint does not depend on the sharding.
    whole = twins(ps)[0]
    swt.load(ps, name, {"model": whole}, strict=False)
    assert_same(whole.state_dict(), saved)


def shard_all_but_the_tables(model):
    fully_shard(model, mesh=mesh, ignored_params={model.users.weight, model.items.weight})


if __name__ == "__main__":
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    mesh = init_device_mesh("cpu", (size,))
    with sw.connect_sync(sys.argv[1]) as ps:
        check(lambda model: fully_shard(model.head, mesh=mesh))
        check(shard_all_but_the_tables)
        with pytest.raises(sw.InvalidInputError, match="ignored_params"):
            model = fully_shard(swt.offload(Scorer(), ps, prefix="whole."), mesh=mesh)
            train(model, optimizer_for(model), batches(1))
    print("checked")
    dist.destroy_process_group()
