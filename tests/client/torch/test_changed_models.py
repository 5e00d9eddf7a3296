"""`swt.save` and `swt.load` across changes to a model, beside PyTorch's own `strict=False`."""

import copy
import json

import numpy as np
import pytest

import shardwell as sw
from shardwell.protocol.model import TORCH_ATTACHMENT
from support import needs

torch = needs.module("torch")
swt = needs.module("shardwell.torch")
safetensors = needs.module("safetensors.torch")
nn = torch.nn
from support.twins import assert_same, batches, optimizer_for, train, weights_of  # noqa: E402

RULE = sw.AdaGrad(0.1, 1e-3)


class Features(nn.Module):
    """A table and a layer for each named feature."""

    def __init__(self, names, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.tables = nn.ModuleDict({name: nn.Embedding(24, 4) for name in names})
        self.layers = nn.ModuleDict({name: nn.Linear(4, 1) for name in names})

    def forward(self, ids):
        scores = [self.layers[name](table(ids[:, 0])) for name, table in self.tables.items()]
        return sum(scores)[:, 0]


def with_optimizer(model):
    return {"model": model, "optimizer": optimizer_for(model)}


def offloaded(ps, model, prefix, optimizer=RULE, **options):
    model = swt.offload(copy.deepcopy(model), ps, optimizer=optimizer, prefix=prefix, **options)
    return with_optimizer(model)


def trained_and_saved(ps, name, **more):
    """Return the twin of a model with the features a and b, which is saved under "old."."""
    twin = with_optimizer(Features("ab", 0))
    ours = offloaded(ps, twin["model"], "old.")
    for objects in (ours, twin):
        train(*objects.values(), batches(3))
    swt.save(ps, name, ours | {key: make(ours["optimizer"]) for key, make in more.items()})
    for table in ps.tables():
        ps.drop_table(table)
    return twin


@pytest.mark.parametrize("prefix", ["old.", "new."])
@pytest.mark.parametrize("names", ["ab", "cab", "b", "bc", "ba"])
def test_a_changed_model_goes_on_from_what_it_shares_with_the_saved_one(ps, name, names, prefix):
    old, twin = trained_and_saved(ps, name), with_optimizer(Features(names, 1))
    ours = offloaded(ps, twin["model"], prefix)
    swt.load(ps, name, ours, strict=False)

    twin["model"].load_state_dict(old["model"].state_dict(), strict=False)
    old_parameters = dict(old["model"].named_parameters())
    for key, parameter in twin["model"].named_parameters():
        if key in old_parameters:
            twin["optimizer"].state[parameter] = old["optimizer"].state[old_parameters[key]]
    for objects in (ours, twin):
        train(*objects.values(), batches(3, seed=2))
    assert_same(ours["model"], twin["model"])
    assert set(ps.tables()) == {f"{prefix}tables.{each}" for each in names}


@pytest.mark.parametrize(("names", "prefix"), [("abc", "old."), ("a", "old."), ("ab", "new.")])
def test_a_strict_load_refuses_a_changed_model_and_changes_nothing(connect, name, names, prefix):
    trained_and_saved(ps := connect("local"), name)
    model = offloaded(ps, Features(names, 1), prefix)["model"]
    before = weights_of(model)
    with pytest.raises((sw.InvalidInputError, RuntimeError), match=r"strict=False|Unexpected key"):
        swt.load(ps, name, {"model": model})
    assert_same(model, before, 0)


@pytest.mark.parametrize("moment", ["its description is read", "the last check has passed"])
def test_a_load_never_joins_one_save_s_dense_weights_to_another_s_rows(
    connect, name, monkeypatch, moment
):
    trainer, ps = connect("local"), connect(2)
    trained, model = (offloaded(each, Features("ab", 0), "old.") for each in (trainer, ps))
    train(*trained.values(), batches(1))
    swt.save(trainer, name, trained)
    before, describe, calls = weights_of(model["model"]), sw.SyncClient.checkpoint, []

    def describe_and_replace(client, checkpoint):
        calls.append(describe(client, checkpoint))
        if len(calls) == (1 if moment == "its description is read" else 2):
            train(*trained.values(), batches(1))
            swt.save(trainer, name, trained)
        return calls[-1]

    monkeypatch.setattr(sw.SyncClient, "checkpoint", describe_and_replace)
    with pytest.raises(sw.CheckpointError, match="another save replaced"):
        swt.load(ps, name, model)
    assert_same(model["model"], before, 0)
    swt.load(ps, name, model)
    assert_same(model["model"], weights_of(trained["model"]), 0)


def test_a_load_that_would_restore_nothing_is_refused(connect, name):
    trained_and_saved(ps := connect("local"), name)
    wrapped = nn.Sequential(offloaded(ps, Features("ab", 1), "new.")["model"])
    with pytest.raises(sw.InvalidInputError, match="nothing"):
        swt.load(ps, name, {"model": wrapped}, strict=False)


def test_a_scheduler_is_refused_only_if_its_groups_have_changed(connect, name):
    def schedule(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0.5)

    trained_and_saved(ps := connect("local"), name, schedule=schedule)
    same, grown = (offloaded(ps, Features(names, 1), f"{names}.") for names in ("ab", "abc"))
    swt.load(ps, name, same | {"schedule": schedule(same["optimizer"])}, strict=False)
    assert [group["lr"] for group in same["optimizer"].param_groups] == [0.05] * 3
    with pytest.raises(sw.InvalidInputError, match="Leave it out"):
        swt.load(ps, name, grown | {"schedule": schedule(grown["optimizer"])}, strict=False)


@pytest.mark.parametrize("how", ["model", "optimizer too", "ps.load"])
def test_a_load_keeps_the_spec_and_the_rate_that_the_code_gave(connect, name, how):
    old = trained_and_saved(ps := connect("local"), name)["model"].tables["a"].weight.detach()
    fields = {"dtype": "float16", "admission": sw.AdmitByCount(5)}
    ours = offloaded(ps, Features("ab", 1), "old.", sw.SGD(0.5), tables={"*": fields})
    module = ours["model"].tables["a"]
    spec = module.table.spec
    if how == "ps.load":
        ps.load(name)
    else:
        swt.load(ps, name, {"model": ours["model"]} if how == "model" else ours)
    module(torch.tensor([3, 10**9])).sum().backward()
    ours["optimizer"].step()
    assert ps.table(spec.name).spec == spec
    np.testing.assert_allclose(module.table.pull(3), old[3] - 0.5, atol=2e-3)
    assert not module.table.contains(10**9)


def test_a_checkpoint_without_names_is_loaded_under_another_prefix(connect, name):
    """Releases before 0.3 stored none, so the tables are found by the endings of their names."""
    twin = Features(["id", "user_id"], 0)
    swt.save(ps := connect("local"), name, offloaded(ps, twin, "old."))
    tensors = safetensors.load(ps.attachment(name, TORCH_ATTACHMENT))
    tree = json.loads(tensors["tree"].numpy().tobytes())
    del tree["names"]
    tensors["tree"] = torch.frombuffer(bytearray(json.dumps(tree).encode()), dtype=torch.uint8)
    ps.save(name, attachments={TORCH_ATTACHMENT: safetensors.save(tensors)})
    model = offloaded(ps, Features(["id", "user_id"], 1), "new.")["model"]
    swt.load(ps, name, {"model": model}, strict=False)
    assert_same(model, twin, 0)


def test_a_module_that_was_kept_in_pytorch_loads_into_its_new_table(connect, name):
    ps, twin = connect("local"), Features("ab", 0)
    swt.save(ps, name, offloaded(ps, twin, "old.", keep=["tables.b"]))
    model = offloaded(ps, Features("ab", 1), "new.")["model"]
    swt.load(ps, name, {"model": model}, strict=False)
    assert_same(model, twin, 0)


def test_a_failed_load_does_not_let_a_model_train_the_rows_that_it_found(connect, name):
    ps = connect("local")
    swt.save(ps, name, offloaded(ps, Features("ab", 0), "old."))
    second = offloaded(ps, Features("a", 1), "old.")
    with pytest.raises(RuntimeError, match="Unexpected key"):
        swt.load(ps, name, {"model": second["model"]})
    with pytest.raises(sw.ConflictError, match="resume"):
        train(*second.values(), batches(1))
    swt.load(ps, name, second, strict=False)
    train(*second.values(), batches(1))


@pytest.mark.parametrize("matrix_bytes_max", [0, 1 << 30])
def test_the_rows_are_stored_once_at_any_size(connect, name, matrix_bytes_max):
    ps, twin = connect("local"), nn.Embedding(10_000, 16)
    model = swt.offload(copy.deepcopy(twin), ps, matrix_bytes_max=matrix_bytes_max)
    swt.save(ps, name, {"model": model})
    model.table.clear()
    swt.load(ps, name, {"model": model})
    assert_same(model, twin, 0)
    assert len(ps.attachment(name, TORCH_ATTACHMENT)) < 2000


def test_dense_tables_are_loaded_under_another_prefix(connect, name):
    with (
        sw.SyncMember(ps := connect("local"), name, rank=0, size=1) as group,
        group.communicator("sync") as communicator,
    ):

        def build(prefix):
            table = communicator.create_table(sw.SparseSpec(f"{prefix}rows", 4, seed=len(prefix)))
            model = nn.Sequential(swt.EmbeddingBag(table), nn.Linear(4, 1))
            options = {"communicator": communicator, "prefix": prefix}
            return {"model": model, "optimizer": swt.TableOptimizer(model, sw.Adam(), **options)}

        old, new, ids = build("old."), build("newer."), batches(1)[0]
        train(*old.values(), batches(2))
        swt.save(ps, name, old)
        swt.load(ps, name, new, strict=False)
        for objects in (old, new):
            train(*objects.values(), batches(2))
        torch.testing.assert_close(new["model"](ids), old["model"](ids))


@pytest.mark.parametrize("part", ["optimizer", "schedule"])
def test_a_load_without_the_model_does_not_replace_its_rows(connect, name, part):
    ps, twin = connect("local"), with_optimizer(Features("ab", 0))
    ours = offloaded(ps, twin["model"], "old.")
    objects = ours | {"schedule": torch.optim.lr_scheduler.StepLR(ours["optimizer"], 1)}
    swt.save(ps, name, objects)
    train(*ours.values(), batches(2))
    trained = weights_of(ours["model"])
    with pytest.raises(sw.InvalidInputError, match="Load the model first"):
        swt.load(ps, name, {part: objects[part]})
    assert_same(ours["model"], trained, 0)
    for key, each in objects.items():
        swt.load(ps, name, {key: each})
    train(*ours.values(), batches(2)), train(*twin.values(), batches(2))
    assert_same(ours["model"], twin["model"])
