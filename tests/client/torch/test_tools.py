"""PyTorch's own tools give the same numbers as with `nn.Embedding`, at any size of table."""

import copy
import math

import ml_dtypes
import numpy as np
import pytest

import shardwell as sw
from support import needs
from support.devices import DEVICE

torch = needs.module("torch")
swt = needs.module("shardwell.torch")
from support.twins import (  # noqa: E402
    DIM,
    LR,
    ROWS,
    Scorer,
    assert_same,
    batches,
    held_by,
    is_ours,
    loss_of,
    optimizer_for,
    train,
    train_both,
    twins,
    weights_of,
)

nn, utils = torch.nn, torch.nn.utils
CUDA = pytest.param(DEVICE, marks=pytest.mark.cuda)
ANY_SIZE = pytest.mark.parametrize("limit", [0, 2**20])  # without and with a full matrix
IN_ONE_PROCESS = "ignore:torch.distributed is disabled"


@pytest.fixture
def local(store):
    with sw.connect_sync("local", checkpoints=store) as ps:
        yield ps


def grads_of(model):
    return [each.grad for each in model.parameters() if each.grad is not None]


def by_hand(model, _):
    norm = sum(each.data.pow(2).sum() for each in grads_of(model)).sqrt()
    for each in model.parameters():
        each.grad /= 1 + norm
        each.grad.data *= 2
        each.grad.view(-1).clamp_(max=0.05)
    return norm


def by_column(model, _):
    for each in (*model.users.parameters(), model.head.weight):
        each.grad[:, :2].mul_(0.5)
    return sum(each[each.abs() > 0.01].abs().sum() for each in grads_of(model))


def through_views(model, _):
    for each in grads_of(model):
        each.view(-1).clamp_(-0.05, 0.05).masked_fill_(each.view(-1).abs() < 0.01, 0)
    return max(each.abs().add_(1).max() for each in grads_of(model))


def after_a_cast(model, _):
    model.double().float().cpu()
    return utils.clip_grad_norm_(model.parameters(), 0.3)


TOOLS = {
    "norm": lambda model, _: utils.clip_grad_norm_(model.parameters(), 0.3),
    "foreach": lambda model, _: utils.clip_grad_norm_(model.parameters(), 0.3, foreach=True),
    "norm 1": lambda model, _: utils.clip_grad_norm_(model.parameters(), 0.3, 1),
    "norm 3": lambda model, _: utils.clip_grad_norm_(model.parameters(), 0.3, 3),
    "norm inf": lambda model, _: utils.clip_grad_norm_(model.parameters(), 0.1, "inf"),
    "one module": lambda model, _: utils.clip_grad_norm_(model.users.parameters(), 0.01),
    "groups": lambda _, optimizer: utils.clip_grad_norm_(held_by(optimizer), 0.3),
    "value": lambda model, _: utils.clip_grad_value_(model.parameters(), 0.02),
    "value foreach": lambda model, _: utils.clip_grad_value_(model.parameters(), 0.02, True),
    "total": lambda model, _: utils.get_total_norm(grads_of(model)),
    "by hand": by_hand,
    "by column": by_column,
    "through views": through_views,
    "after a cast": after_a_cast,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])  # which takes the device path
@pytest.mark.parametrize("tool", TOOLS)
@ANY_SIZE
def test_clipping_between_and_after_accumulated_passes(local, tool, dtype, limit):
    pair = twins(local, sw.SGD(LR), apart=dtype is torch.float32, matrix_bytes_max=limit)
    answers = [], []
    for model, seen in zip(pair, answers, strict=True):
        optimizer = optimizer_for(model.to(dtype), torch.optim.SGD)
        for three in batches(9).split(3):
            optimizer.zero_grad()
            for number, ids in enumerate(three):
                loss_of(model(ids)).backward()
                if number != 1:
                    seen.append(TOOLS[tool](model, optimizer))
            optimizer.step()
    torch.testing.assert_close(*answers, rtol=1e-4, atol=1e-6)
    assert_same(*pair)


@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_a_scaler_unscales_rows_and_skips_when_they_alone_overflow(local, clips, device):
    pair = twins(local)
    for model in pair:
        optimizer, scaler = optimizer_for(model.to(device)), torch.amp.GradScaler(device, 256)
        for step, ids in enumerate(batches(8).to(device)):
            optimizer.zero_grad()
            with torch.autocast(device, torch.float16):
                loss = loss_of(model(ids))
            if step == 3:
                loss = loss + (model.items(ids) * 1e38).sum()
            scaler.scale(loss).backward()
            assert {each.device.type for each in grads_of(model)} == {device}
            if clips:
                scaler.unscale_(optimizer)
                utils.clip_grad_norm_(model.parameters(), 0.3)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 128
    assert_same(*pair, 1e-3)


@pytest.mark.parametrize("apart", [False, True])
@ANY_SIZE
def test_autograd_grad_leaves_the_step_alone(local, apart, limit):
    pair, norms = twins(local, apart=apart, matrix_bytes_max=limit), ([], [])
    for model, seen in zip(pair, norms, strict=True):
        optimizer = optimizer_for(model)
        for ids in batches(3):
            optimizer.zero_grad()
            loss = loss_of(model(ids))
            grads = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
            seen.append(utils.get_total_norm(grads))
            torch.autograd.grad(loss, model.head.weight, retain_graph=True)
            loss.backward(inputs=[model.head.bias], retain_graph=True)
            loss.backward(inputs=list(model.users.parameters()), retain_graph=True)
            loss.backward()
            optimizer.step()
    torch.testing.assert_close(*norms)
    assert_same(*pair)


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_second_derivatives_by_the_output(local, dtype):
    pair = twins(local)
    for model in pair:
        optimizer = optimizer_for(model.to(dtype))
        for ids in batches(2):
            loss = loss_of(model.head((rows := model.items(ids)).sin()))
            (slopes,) = torch.autograd.grad(loss, rows, create_graph=True)
            (loss + slopes.square().sum()).backward()
            optimizer.step(), optimizer.zero_grad()
    assert_same(*pair)


def assigned(model, ids):
    parameters = list(model.parameters())
    grads = torch.autograd.grad(loss_of(model(ids)), parameters)
    model.zero_grad()
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad = grad


def hooked(model, ids):
    hooks = [p.register_hook(lambda grad: grad.clamp(-0.01, 0.01)) for p in model.parameters()]
    loss_of(model(ids)).backward()
    for hook in hooks:
        hook.remove()


def with_gradient_penalty(model, ids):
    loss = loss_of(model.head(model.users(ids[:, 0]).sin() * model.items(ids[:, 1])))
    grads = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
    (loss + sum(grad.square().sum() for grad in grads)).backward()


def flattened(model, ids):
    loss_of(model(ids)).backward()
    grads = grads_of(model)
    flat = torch.cat([grad.flatten() for grad in grads])
    for grad, part in zip(
        grads, (flat / flat.norm()).split([g.numel() for g in grads]), strict=True
    ):
        grad.copy_(part.view_as(grad))


def put_back(model, ids):
    """As methods for several losses do, which keep each one's gradient beyond `zero_grad`."""
    kept = []
    for part in ids.split(4):
        model.zero_grad()
        loss_of(model(part)).backward()
        kept.append(grads_of(model))
    model.zero_grad()
    for parameter, first, second in zip(model.parameters(), *kept, strict=True):
        parameter.grad = first - 0.5 * second


@ANY_SIZE
@pytest.mark.parametrize("before", [0, 5])
@pytest.mark.parametrize("tool", [assigned, hooked, with_gradient_penalty, flattened, put_back])
def test_the_gradient_is_a_real_one(local, tool, before, limit):
    def loop(model, optimizer):
        train(model, optimizer, batches(before))
        for ids in batches(4, seed=2):
            optimizer.zero_grad()
            tool(model, ids)
            optimizer.step()

    train_both(twins(local, sw.SGD(LR), matrix_bytes_max=limit), loop)


@ANY_SIZE
@pytest.mark.parametrize("zeroes", ["first", "between", "never"])
def test_steps_that_need_more_and_fewer_rows_than_the_last(local, limit, zeroes):
    def loop(model, optimizer):
        generator = torch.Generator().manual_seed(0)
        for sizes in ([3], [3], [5, 900, 4000], [2], [2], [3000, 1], [4], [4]):
            if zeroes == "first":
                optimizer.zero_grad()
            calls = [model(torch.randint(5000, (size,), generator=generator)) for size in sizes]
            if zeroes == "between":
                optimizer.zero_grad()
            torch.cat(calls).sin().sum().backward()
            utils.clip_grad_norm_(model.parameters(), 5.0)
            optimizer.step()

    train_both(twins(local, sw.SGD(LR), nn.Embedding(5000, 2), matrix_bytes_max=limit), loop)


class Clipping(torch.optim.SGD):
    def step(self):
        utils.clip_grad_norm_(held_by(self), 0.05)
        super().step()


class FromScratch(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self):
        for parameter in held_by(self):
            if parameter.grad is not None:
                parameter.grad.clamp_(-0.01, 0.01)
                last = self.state[parameter].setdefault("last", torch.zeros_like(parameter))
                parameter.data.sub_(self.defaults["lr"] * last.copy_(parameter.grad))


class Wrapper(torch.optim.Optimizer):
    def __init__(self, inner):
        self.inner, self.param_groups, self.zero_grad = inner, inner.param_groups, inner.zero_grad

    def step(self):
        utils.clip_grad_norm_(held_by(self), 0.05)
        self.inner.step()


def with_step_hook(parameters, lr):
    optimizer = torch.optim.SGD(parameters, lr)
    optimizer.register_step_pre_hook(lambda *_: utils.clip_grad_value_(held_by(optimizer), 0.01))
    return optimizer


@ANY_SIZE
@pytest.mark.parametrize("kind", [Clipping, FromScratch, with_step_hook, Wrapper])
def test_an_optimizer_may_clip_in_its_step(local, kind, limit):
    def loop(model, optimizer):
        train(model, Wrapper(optimizer) if kind is Wrapper else optimizer, batches(5))

    pair = twins(local, sw.SGD(LR), matrix_bytes_max=limit)
    train_both(pair, loop, torch.optim.SGD if kind is Wrapper else kind)


@pytest.mark.parametrize("setting", [{"maximize": True}, {"momentum": 0.9}, {"weight_decay": 1}])
def test_a_table_keeps_its_own_optimizer_beside_the_dense_one(local, setting):
    ours, theirs = twins(local, sw.SGD(LR))
    train(
        ours, swt.TableOptimizer(ours, torch.optim.SGD(ours.parameters(), 9, **setting)), batches(1)
    )
    train(theirs, optimizer_for(theirs, torch.optim.SGD), batches(1))
    assert_same(ours.items, theirs.items)


@pytest.mark.parametrize("is_added_later", [False, True])
def test_a_rate_for_a_table_alone_is_applied(local, is_added_later):
    for model in (pair := twins(local, sw.SGD(LR))):
        own = {"params": model.users.parameters(), "lr": LR / 4}
        rest = {"params": [*model.items.parameters(), *model.head.parameters()]}
        dense = torch.optim.SGD([rest] if is_added_later else [rest, own], LR)
        optimizer = swt.TableOptimizer(model, dense) if is_ours(model) else dense
        if is_added_later:
            optimizer.add_param_group(own)
        train(model, optimizer, batches(3))
    assert_same(*pair)


@pytest.mark.parametrize("setting", [{"weight_decay": 0.1}, {"momentum": 0.9}, {"maximize": True}])
def test_another_setting_for_a_table_alone_is_refused(local, setting):
    def groups_of(model):
        return [
            {"params": model.head.parameters()},
            {"params": model.users.parameters(), **setting},
        ]

    ours, theirs = twins(local, sw.SGD(LR))
    with pytest.raises(sw.InvalidInputError, match=min(setting)):
        swt.TableOptimizer(ours, torch.optim.SGD(groups_of(ours), LR))
    optimizer = optimizer_for(ours)
    optimizer.param_groups[0]["weight_decay"] = 0.1
    with pytest.raises(sw.InvalidInputError, match="weight_decay"):
        train(ours, optimizer, batches(1))
    assert_same(ours, theirs, 0)
    decayed, _ = twins(local, tables={"users": {"optimizer": sw.SGD(LR, weight_decay=0.1)}})
    if "weight_decay" in setting:
        swt.TableOptimizer(decayed, torch.optim.SGD(groups_of(decayed), LR))


@pytest.mark.parametrize("holds", ["the old parameters", "all parameters", "the dense ones"])
def test_a_table_with_no_table_optimizer_is_an_error(local, holds):
    model = Scorer()
    optimizer = torch.optim.SGD(model.parameters(), LR)
    swt.offload(model, local)
    if holds != "the old parameters":
        optimizer = torch.optim.SGD((model if "all" in holds else model.head).parameters(), LR)
    with pytest.raises(sw.InvalidInputError, match="needs a TableOptimizer"):
        train(model, optimizer, batches(2))


@ANY_SIZE
def test_a_gradient_that_is_not_zeroed_is_used_again(local, limit):
    def loop(model, optimizer):
        for ids in batches(3):
            loss_of(model(ids)).backward()
            optimizer.step(), optimizer.step()

    train_both(twins(local, sw.SGD(LR), matrix_bytes_max=limit), loop)


def test_a_change_to_an_earlier_gradient_does_not_reach_a_later_one(local):
    for model in (pair := twins(local)):
        optimizer, earlier = optimizer_for(model), []
        for ids in batches(8):
            optimizer.zero_grad()
            loss_of(model(ids)).backward()
            for each in earlier:
                each.mul_(3).zero_()
            earlier = grads_of(model)
            optimizer.step()
    assert_same(*pair)


def test_gradients_that_are_zeroed_in_place_can_be_kept(local):
    for model in (pair := twins(local)):
        optimizer, kept = optimizer_for(model), None
        for ids in batches(8):
            optimizer.zero_grad(set_to_none=False)
            loss_of(model(ids)).backward()
            for each in (kept := kept or grads_of(model)):
                each.mul_(0.5)
            optimizer.step()
    assert_same(*pair)


def test_the_hooks_of_an_optimizer_s_state_run(local):
    def calls_in(optimizer):
        calls = []
        optimizer.register_state_dict_pre_hook(lambda _: calls.append("saving"))
        optimizer.register_state_dict_post_hook(lambda _, state: {"wrapped": state})
        optimizer.register_load_state_dict_pre_hook(lambda _, state: state.pop("wrapped"))
        optimizer.register_load_state_dict_post_hook(lambda _: calls.append("loaded"))
        optimizer.load_state_dict(state := optimizer.state_dict())
        return calls, list(state)

    ours, theirs = (calls_in(optimizer_for(model)) for model in twins(local))
    assert ours == theirs == (["saving", "loaded"], ["wrapped"])


def test_a_model_can_be_copied_in_inference_mode(local):
    (model, _), (ids,) = twins(local), batches(1)
    with torch.inference_mode():
        other = copy.deepcopy(model)
        torch.testing.assert_close(other(ids), model(ids))
    train(model, optimizer_for(model), batches(1))


def test_groups_that_are_assigned_take_effect(local):
    pair = twins(local)
    for model in pair:
        optimizer = optimizer_for(model)
        optimizer.param_groups = [{**each, "lr": 0.3} for each in optimizer.param_groups]
        train(model, optimizer, batches(3))
    assert_same(*pair)
    with pytest.raises(sw.InvalidInputError, match="must start with its tables'"):
        optimizer_for(pair[0]).param_groups = []


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_table_that_was_frozen_in_the_forward_pass_is_not_trained(local, dtype):
    bag = swt.offload(nn.EmbeddingBag(6, 4, mode="sum").to(dtype), local)
    optimizer, before = swt.TableOptimizer(bag), bag.table.digest()
    weights = torch.ones(2, 3, dtype=dtype, requires_grad=True)
    loss = bag.requires_grad_(False)(torch.arange(6).view(2, 3), None, weights).sum()
    bag.requires_grad_(True)
    loss.backward()
    optimizer.step()
    assert bag.table.digest() == before and weights.grad.any()


def test_what_a_table_cannot_do_is_named_and_hooks_run(local):
    model = swt.offload(nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 1)), local)
    with pytest.raises(sw.InvalidInputError, match="LBFGS"):
        swt.TableOptimizer(model, torch.optim.LBFGS(model.parameters()))
    with pytest.raises(sw.InvalidInputError, match=r"torch\.func"):
        torch.vmap(model)(torch.arange(3))
    model[0].register_forward_hook(lambda *call: 2 * call[-1])
    found = swt.EmbeddingCollection({"a": model[0]})({"a": torch.arange(3)}, joined=True)
    torch.testing.assert_close(found, 2 * model[0].weight)


def test_what_is_read_from_a_gradient_serves_as_any_tensor(local):
    def figures(grad):
        column, largest = grad.select(dim=1, index=0), grad.flatten()[grad.argmax()]
        return f"{column.sum():.4f} {largest:.4f} {nn.Parameter(grad.abs()).sum():.4f}"

    ours, theirs = twins(local)
    for model in (ours, theirs):
        loss_of(model(batches(1)[0])).backward()
    assert figures(ours.users.anchor.grad) == figures(theirs.users.weight.grad)


def test_correct_loops_get_no_line_in_the_log(local, caplog):
    pair = twins(local)
    for model in pair:
        optimizer = optimizer_for(model)
        for ids in batches(3):
            train(model, optimizer, [ids])
            loss_of(model(ids)).backward()  # as a generator's pass through its discriminator
    assert_same(*pair)
    optimizer = swt.TableOptimizer(pair[0], torch.optim.SGD(pair[0].parameters(), LR / 100))
    schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, min_lr=LR / 1000)
    for ids in batches(5):
        train(pair[0], optimizer, [ids])
        schedule.step(1)
    assert not caplog.messages


def test_a_dense_optimizer_may_have_no_rate(local):
    class SelfPaced(torch.optim.Optimizer):
        def step(self):
            self.param_groups[0]["steps"] += 1

    model, _ = twins(local)
    dense = SelfPaced(model.parameters(), {"lr": None, "steps": 0})
    train(model, swt.TableOptimizer(model, dense), batches(2))
    assert dense.param_groups[0]["steps"] == 2


@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("by_model", [False, True])
def test_a_skipped_step_leaves_nothing(local, by_model, set_to_none):
    pair = twins(local)
    for model in pair:
        optimizer = optimizer_for(model)
        for step, ids in enumerate(batches(6)):
            (loss_of(model(ids)) * (math.nan if step == 2 else 1)).backward()
            if utils.clip_grad_norm_(model.parameters(), 1).isfinite() and step != 4:
                optimizer.step()
            (model if by_model else optimizer).zero_grad(set_to_none)
    assert_same(*pair)


@pytest.mark.parametrize("fault", ["gradient", "rate"])
def test_a_refused_step_names_its_table_and_changes_nothing(ps, fault):
    ours, theirs = twins(ps)
    optimizer, (ids, *rest) = optimizer_for(ours), batches(4)
    loss = loss_of(ours(ids)) + ours.items(ids).sum() * (math.inf if fault == "gradient" else 1)
    loss.backward()
    optimizer.param_groups[1]["lr"] = -1 if fault == "rate" else LR
    with pytest.raises(sw.InvalidInputError, match=r"table 'twin\d+.items'"):
        optimizer.step()
    assert_same(ours, theirs, 0)
    optimizer.param_groups[1]["lr"] = LR
    train(ours, optimizer, rest), train(theirs, optimizer_for(theirs), rest)
    assert_same(ours, theirs)


@pytest.mark.parametrize("set_to_none", [False, True])
def test_a_dense_optimizer_may_step_and_zero_before_the_tables_step(local, caplog, set_to_none):
    ours, theirs = twins(local, sw.SGD(LR))
    dense, tables = torch.optim.SGD(ours.parameters(), LR), swt.TableOptimizer(ours)
    for ids in batches(3):
        loss_of(ours(ids)).backward()
        dense.step(), dense.zero_grad(set_to_none), tables.step()
    train(theirs, optimizer_for(theirs, torch.optim.SGD), batches(3))
    assert "zero_grad" not in caplog.text
    assert_same(ours, theirs)


@pytest.mark.filterwarnings(IN_ONE_PROCESS)
@pytest.mark.parametrize("flattens", [False, True])
@pytest.mark.parametrize("dense", ["none", "SGD", "Adam", "Adam without anchors"])
def test_distributed_checkpoint_resumes_to_the_same_bits(local, name, tmp_path, dense, flattens):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint import state_dict as states

    def start(prefix):
        model = swt.offload(Scorer(), local, optimizer=sw.Adam(LR), prefix=prefix)
        held = (model.head if "without" in dense else model).parameters()
        stock = None if dense == "none" else getattr(torch.optim, dense.split()[0])(held, LR)
        return model, swt.TableOptimizer(model, stock)

    def state_of(model, optimizer):
        both = states.get_state_dict(model, optimizer, options=options)
        return dict(zip(("model_state_dict", "optim_state_dict"), both, strict=True))

    options = states.StateDictOptions(flatten_optimizer_state_dict=flattens)
    undisturbed, saved = start("a."), start("b.")
    for model, optimizer in (undisturbed, saved):
        for group in optimizer.param_groups:
            group["lr"] /= 2
        train(model, optimizer, batches(3))
        optimizer.zero_grad()
    checkpoint.save(state_of(*saved), checkpoint_id=tmp_path)
    local.save(name)
    train(*undisturbed, batches(3, seed=2)), train(*saved, batches(3, seed=2))
    assert_same(saved[0], expected := weights_of(undisturbed[0]), 0)

    local.load(name)
    resumed = start("b.")
    checkpoint.load(state := state_of(*resumed), checkpoint_id=tmp_path)
    states.set_state_dict(*resumed, **state, options=options)
    train(*resumed, batches(3, seed=2))
    assert_same(resumed[0], expected, 0)


def test_optimizer_state_loads_in_either_form_and_only_into_its_like(local):
    class Unusual(torch.optim.Adagrad):
        def state_dict(self):
            return {"inner": super().state_dict()}

        def load_state_dict(self, saved):
            super().load_state_dict(saved["inner"])

    for kind in (torch.optim.Adagrad, Unusual):
        ours, theirs = twins(local, sw.AdaGrad(LR))
        train(theirs, optimizer_for(theirs, torch.optim.Adagrad), batches(4))
        first, second = optimizer_for(ours, kind), optimizer_for(ours, kind)
        train(ours, first, batches(4)[:2])
        second.load_state_dict(first.state_dict())
        train(ours, second, batches(4)[2:])
        assert_same(ours, theirs)
        with pytest.raises(sw.InvalidInputError, match="had the tables"):
            swt.TableOptimizer(ours).load_state_dict(first.state_dict())


def test_dense_parameters_in_tables_take_no_step_for_a_checkpoint(local):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    with sw.SyncMember(local, "run", 0, 1) as member, member.communicator("sync") as communicator:
        model = nn.Linear(2, 1)
        optimizer = swt.TableOptimizer(model, sw.Adam(LR), communicator=communicator)
        train(model, optimizer, torch.ones(2, 3, 2))
        optimizer.zero_grad()
        before = local.table("dense.weight").digest()
        get_optimizer_state_dict(model, optimizer)
        assert local.table("dense.weight").digest() == before


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The .grad attribute", "ignore::DeprecationWarning")
@pytest.mark.parametrize("what", ["model", "step"])
def test_inductor_over_the_model_and_over_the_whole_step(local, what):
    needs.program("g++")
    ours, theirs = twins(local)
    for model in (ours, theirs):
        optimizer = optimizer_for(model)
        compiled = torch.compile(model) if (model, what) == (ours, "model") else model

        def step(ids, model=compiled, optimizer=optimizer):
            optimizer.zero_grad()
            loss_of(model(ids)).backward()
            utils.clip_grad_norm_(model.parameters(), 0.3)
            optimizer.step()

        for ids in batches(5):
            (torch.compile(step) if (model, what) == (ours, "step") else step)(ids)
    assert_same(ours, theirs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("mode", [None, "sum", "mean", "max"])
def test_jagged_ids(local, mode, dtype):
    lists = [torch.tensor(each, dtype=torch.int64) for each in ([3, 0], [], [2], [1, 3, 3])]
    ids = torch.nested.nested_tensor(lists, layout=torch.jagged)
    module = nn.EmbeddingBag(ROWS, DIM, mode=mode) if mode else nn.Embedding(ROWS, DIM, 0)
    pair, outputs = twins(local, model=module.to(dtype)), []
    for model in pair:
        optimizer, output = optimizer_for(model), model(ids)
        assert output.is_nested == (mode is None)
        outputs.append(output if mode else (output * ids[..., None]).values())
        outputs[-1].sin().sum().backward()
        optimizer.step()
    torch.testing.assert_close(*outputs, rtol=1e-5, atol=1e-6)
    assert_same(*pair)


@pytest.mark.parametrize("exact", [False, True])
def test_the_client_sees_a_step_within_a_prefetcher(ps, name, exact):
    table = ps.create_table(sw.SparseSpec("t", 1, sw.SGD(1), sw.Zeros()))
    module, ids = swt.Embedding(table), torch.tensor([1, 2])
    optimizer = swt.TableOptimizer(module)
    readers = [
        lambda: table.pull([1])[0, 0],
        lambda: ps.pull({"t": [1]})["t"][0, 0],
        lambda: next(table.scan()).rows[0, 0],
        lambda: module(ids)[0, 0].item(),
        lambda: ps.save(name) and ps.load_table("t", name, into="saved").pull([1])[0, 0],
    ]
    for step, read in enumerate(swt.Prefetcher(readers, lambda _: {module: ids}, exact=exact), 1):
        (-module(ids).sum()).backward()
        optimizer.step()
        assert read() == step


def test_a_prefetcher_shows_its_loader_s_sampler_but_not_its_position():
    loader = torch.utils.data.DataLoader(range(4))
    loader.state_dict = dict  # which would be a batch ahead
    ahead = swt.Prefetcher(loader, dict)
    assert (ahead.sampler, len(ahead)) == (loader.sampler, 4) and not hasattr(ahead, "state_dict")
    with pytest.raises(ValueError, match="should not be set after DataLoader is initialized"):
        ahead.batch_size = 2


@pytest.mark.parametrize("end", ["use", "write", "time", "setting"])
def test_preloaded_rows_expire(connect, monkeypatch, end):
    ps, ids = connect(2), torch.tensor([1, 2])
    module = swt.Embedding(ps.create_table(sw.SparseSpec("t", 1, initializer=sw.Zeros())))
    other = connect(2).table("t")
    if end == "time":
        monkeypatch.setattr("shardwell.torch.training.prefetching._PRELOADED_FOR_S", -1)
    swt.preload({module: ids})
    (module.table if end == "write" else other).set([1], [[5]])
    if end == "use":
        assert module(ids)[0].item() == 0
    if end == "setting":
        module.missing = "zeros"
    assert module(ids)[0].item() == 5


@pytest.mark.parametrize(
    "kind", ["SGD", "AdaGrad", "RowWiseAdaGrad", "Adam", "AdamW", "Ftrl", "PaddleAdaGrad"]
)
def test_a_schedule_may_bring_any_rate_to_zero_and_back(local, kind):
    model, _ = twins(local, getattr(sw, kind)(LR))
    optimizer = optimizer_for(model)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step % 2)
    for step, ids in enumerate(batches(4)):
        before = weights_of(model)
        train(model, optimizer, [ids])
        schedule.step()
        moved = {not each.equal(before[key]) for key, each in weights_of(model).items()}
        assert moved == {bool(step % 2)}


@pytest.mark.parametrize("schedule", ["OneCycleLR", "CosineAnnealingLR"])
def test_adamw_under_a_schedule_is_torch_s_on_rows_that_are_always_used(local, schedule):
    ours, theirs = twins(local, sw.AdamW(LR, weight_decay=0.2))
    ids = torch.stack([torch.arange(ROWS).roll(shift) for shift in range(3)], 1)
    for model in (ours, theirs):
        stock = torch.optim.AdamW(model.parameters(), LR, weight_decay=0.2)
        optimizer = swt.TableOptimizer(model, stock) if is_ours(model) else stock
        arguments = (LR, 9) if schedule == "OneCycleLR" else (4,)
        options = {"cycle_momentum": False} if schedule == "OneCycleLR" else {}
        rates = getattr(torch.optim.lr_scheduler, schedule)(optimizer, *arguments, **options)
        for _ in range(8):
            train(model, optimizer, [ids])
            rates.step()
    assert_same(ours, theirs, 1e-4)


@pytest.mark.parametrize(
    "form",
    [
        nn.Parameter,
        lambda values: values.bfloat16().requires_grad_(),
        lambda values: values.half().T.contiguous().T,
        lambda values: values.to_sparse(),
        lambda values: list(nn.Parameter(values.bfloat16())),
        lambda values: values.numpy().astype(ml_dtypes.bfloat16),
    ],
)
def test_set_and_push_take_tensors(local, form):
    sparse = local.create_table(sw.SparseSpec("s", 2, sw.SGD(1), counts=sw.Counts()))
    dense = local.create_table(sw.DenseSpec("d", (2, 2), sw.SGD(1)))
    keys, values = torch.tensor([7, -1]), torch.tensor([[1.0, 2], [3, 4]])
    sparse.set(keys, form(values)), dense.set(form(values))
    sparse.push(keys.int(), form(values), lr=torch.tensor(0.25), clicks=torch.ones(2).bfloat16())
    dense.push(form(values), lr=np.float32(0.25))
    local.push({"s": (keys, form(values)), "d": form(values)}, lr=torch.tensor(0.25))
    assert sparse.pull(keys).tolist() == dense.pull().tolist() == (values / 2).tolist()


def test_metadata_takes_tensors_and_numpy_s_scalars(local, name):
    model, _ = twins(local)
    given = {
        "loss": nn.Parameter(torch.tensor(0.5)) * 1,
        "half": torch.tensor([1.5, 2]).bfloat16(),
        "nested": [{"step": np.int64(3), "best": np.bool_(True), "auc": np.float32(0.75)}],
        "brain": ml_dtypes.bfloat16(0.25),
    }
    nested = [{"step": 3, "best": True, "auc": 0.75}]
    swt.save(local, name, {"model": model}, metadata=given)
    found = swt.load(local, name, {"model": model})
    assert found == {"loss": 0.5, "half": [1.5, 2], "nested": nested, "brain": 0.25}


def test_a_file_s_rows_are_deleted_unless_published_or_another_job_s(local, tmp_path, caplog):
    from shardwell.torch.checkpoints import linked_rows

    local.create_table(sw.SparseSpec("a", 1))
    path = str(tmp_path / ".épreuve 1.ckpt")
    old, published, of_another_job, newest = (
        linked_rows.save(local, path, ["a"])["rows"] for _ in range(4)
    )
    local.publish(published, channel="beside")
    for name in (old, published):
        linked_rows.delete(local, path, name.encode(), keep=newest)
    left = {each.name for each in local.checkpoints() if each.metadata.get("beside") == path}
    assert left == {published, newest, of_another_job} and f"{published!r} stays" in caplog.text
