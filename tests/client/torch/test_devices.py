"""Tables under a model that is on an accelerator, beside a twin on `torch.nn`'s embeddings."""

import copy
from unittest import mock

import numpy as np
import pytest

import shardwell as sw
from support import needs
from support.devices import DEVICE, device_counts

torch = needs.module("torch")
swt = needs.module("shardwell.torch")
nn = torch.nn
from support.twins import assert_same, batches, loss_of, optimizer_for, twins  # noqa: E402

TABLES, WAITS_MAX = 26, 8


@pytest.fixture
def local(connect):
    return connect("local")


class ManyTables(nn.Module):
    """Its modules are called one by one, each with a column of the ids."""

    def __init__(self):
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(100, 4) for _ in range(TABLES))
        self.head = nn.Linear(4 * TABLES, 1)

    def forward(self, ids, offsets):
        return self.head(torch.cat([bag(ids[:, n], offsets) for n, bag in enumerate(self.bags)], 1))


class OneCollection(ManyTables):
    def __init__(self, ps):
        super().__init__()
        tables = [ps.create_table(sw.SparseSpec(f"t{n}", 4)) for n in range(TABLES)]
        self.bags = swt.EmbeddingCollection({each.name: swt.EmbeddingBag(each) for each in tables})

    def forward(self, ids, offsets):
        features = {f"t{n}": (ids[:, n], offsets) for n in range(TABLES)}
        return self.head(self.bags(features, joined=True))


@pytest.mark.cuda
@pytest.mark.parametrize("ids_device", ["cpu", DEVICE])
@pytest.mark.parametrize("prefetches", [False, True])
@pytest.mark.parametrize("is_collection", [False, True])
def test_a_step_waits_for_the_device_a_few_times(local, is_collection, prefetches, ids_device):
    model = (OneCollection(local) if is_collection else swt.offload(ManyTables(), local)).to(DEVICE)
    optimizer = swt.TableOptimizer(model, torch.optim.SGD(model.parameters(), 0.01))
    scaler, offsets = torch.amp.GradScaler(DEVICE), torch.arange(0, 64, 2).to(ids_device)
    loader, waits = (
        [(ids, offsets) for ids in torch.randint(100, (10, 64, TABLES)).to(ids_device)],
        [],
    )
    for batch in swt.Prefetcher(loader) if prefetches else loader:
        waits.append(device_counts()["waits"])
        optimizer.zero_grad()
        scaler.scale(model(*batch).square().mean()).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    assert np.diff(waits)[5:].max() <= WAITS_MAX


@pytest.mark.cuda
@pytest.mark.parametrize("moves_first", [False, True])
def test_ids_may_stay_on_the_host(local, moves_first):
    ours, theirs = twins(local, model=twins(local)[1].to(DEVICE) if moves_first else None)
    for model, ids_device in ((ours, "cpu"), (theirs, DEVICE)):
        optimizer = optimizer_for(model.to(DEVICE))
        for ids in batches(6).to(ids_device):
            optimizer.zero_grad()
            loss_of(model(ids)).backward()
            optimizer.step()
    assert_same(ours, theirs)


@pytest.mark.cuda
@pytest.mark.parametrize("moves_tables", [False, True])
def test_a_scaler_is_right_for_a_meta_module_under_dense_layers_on_the_device(local, moves_tables):
    torch.manual_seed(0)
    ours = nn.Sequential(nn.EmbeddingBag(24, 4, device="meta"), nn.Linear(4, 1).to(DEVICE))
    swt.offload(ours, local, optimizer=sw.SGD(0.1), initializer=sw.Normal(0, 1))
    first_rows = torch.from_numpy(ours[0].table.pull(range(24)))
    theirs = nn.Sequential(
        nn.EmbeddingBag.from_pretrained(first_rows, False), copy.deepcopy(ours[1])
    )
    theirs.to(DEVICE), moves_tables and ours.to(DEVICE)
    scales = []
    for model in (ours, theirs):
        optimizer, scaler = optimizer_for(model, torch.optim.SGD), torch.amp.GradScaler(DEVICE)
        for step, ids in enumerate(batches(8).to(DEVICE)):
            optimizer.zero_grad()
            rows = model[0](ids)
            if step == 3:  # only the table's gradient overflows
                rows.register_hook(lambda grad: grad * torch.inf)
            scaler.scale(loss_of(model[1](rows))).backward()
            scaler.step(optimizer)
            scaler.update()
        scales.append(scaler.get_scale())
    assert scales == [2**15] * 2
    assert_same(ours, theirs)


@pytest.mark.cuda
def test_clipping_reaches_the_rows_after_a_dense_step_has_raised(local):
    class Failing(torch.optim.SGD):
        def step(self):
            raise torch.OutOfMemoryError

    table = local.create_table(sw.SparseSpec("t", 4, sw.SGD(1.0), sw.Zeros()))
    model = nn.Sequential(swt.Embedding(table), nn.Linear(4, 1)).to(DEVICE)
    optimizer = swt.TableOptimizer(model)
    with pytest.raises(torch.OutOfMemoryError):
        Failing(model[1].parameters()).step()
    (1000 * model[0](torch.tensor([1]).to(DEVICE)).sum()).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    np.testing.assert_allclose(table.pull([1]), -0.5, rtol=1e-5)


@pytest.mark.cuda
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_activation_checkpointing_calls_the_whole_model_again(local, is_reentrant):
    from torch.utils.checkpoint import checkpoint

    pair = twins(local)
    for model in pair:
        optimizer = optimizer_for(model.to(DEVICE))
        for ids in batches(6).to(DEVICE):
            optimizer.zero_grad()
            scale = torch.ones((), device=DEVICE, requires_grad=True)
            scores = checkpoint(
                lambda net, ids, scale: net(ids) * scale,
                model,
                ids,
                scale,
                use_reentrant=is_reentrant,
            )
            loss_of(scores).backward()
            optimizer.step()
    assert_same(*pair)


@pytest.mark.cuda
def test_a_padding_row_follows_the_ids_to_the_device(local):
    theirs = nn.Embedding.from_pretrained(torch.rand(5, 2), padding_idx=1)
    ours, ids = swt.offload(copy.deepcopy(theirs), local), torch.tensor([1, 2])
    torch.testing.assert_close(ours(ids.to(DEVICE)).cpu(), theirs(ids))


@pytest.mark.cuda
def test_the_full_matrix_trains_and_saves_on_the_device(local, name):
    pair = twins(local)
    for model in pair:
        optimizer = optimizer_for(model.to(DEVICE))
        for ids in batches(4).to(DEVICE):
            optimizer.zero_grad()
            (loss_of(model(ids)) + model.items.weight.square().mean()).backward()
            optimizer.step()
    swt.save(local, name, {"model": pair[0]})
    nn.init.zeros_(pair[0].items.weight)
    swt.load(local, name, {"model": pair[0]})
    assert_same(*pair)
    torch.testing.assert_close(*(model.state_dict() for model in pair))


@pytest.mark.cuda
def test_a_model_on_the_device_is_materialized(local):
    ours, theirs = twins(local)
    ids, plain = batches(1)[0], swt.materialize(ours.to(DEVICE))
    torch.testing.assert_close(plain.to(DEVICE)(ids.to(DEVICE)).cpu(), theirs(ids))


@pytest.mark.parametrize("is_offloaded", [False, True])
def test_a_data_parallel_replica_is_refused_and_leaves_the_module_working(local, is_offloaded):
    table = local.create_table(sw.SparseSpec("t", 4))
    module = swt.offload(nn.Embedding(10, 4), local) if is_offloaded else swt.Embedding(table)
    with pytest.raises(sw.InvalidInputError, match=r"DistributedDataParallel|DDP"):
        module._replicate_for_data_parallel()(torch.tensor([1, 2]))
    assert module(torch.tensor([1, 2])).shape == (2, 4)


@pytest.mark.slow
def test_ranks_meet_on_the_gpu_that_their_group_is_bound_to(local):
    """The group is PyTorch's fake one, and the tensors that would go to a GPU stay here."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    distributed, devices, as_tensor = torch.distributed, [], torch.as_tensor

    def on_the_host(values, device=None):
        devices.append(device)
        return as_tensor(values)

    distributed.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    distributed.group.WORLD.bound_device_id = torch.device("cuda:1")
    try:
        with (
            mock.patch("torch.cuda.is_available", lambda: True),
            mock.patch("torch.distributed.get_backend_config", lambda *_: "cuda:nccl"),
            mock.patch("torch.as_tensor", on_the_host),
        ):
            swt.offload(nn.Embedding(10, 4), local)
    finally:
        distributed.destroy_process_group()
    assert set(devices) == {torch.device("cuda:1")}
