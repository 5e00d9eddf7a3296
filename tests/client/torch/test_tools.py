"""PyTorch's own tools give the same numbers as with `nn.Embedding`, or say that they do not."""

import copy
import gc
import math

import ml_dtypes
import numpy as np
import pytest

import shardwell as sw
from support import needs

torch = needs.module("torch")
swt = needs.module("shardwell.torch")
from support.twins import (  # noqa: E402
    DIM,
    LR,
    ROWS,
    Scorer,
    assert_same,
    batches,
    is_ours,
    loss_of,
    optimizer_for,
    train,
    twins,
    weights_of,
)

nn, utils = torch.nn, torch.nn.utils
CUDA = pytest.param("cuda", marks=pytest.mark.cuda)
IN_ONE_PROCESS = "ignore:torch.distributed is disabled"


@pytest.fixture
def local(store):
    with sw.connect_sync("local", checkpoints=store) as ps:
        yield ps


def grads_of(model):
    return [each.grad for each in model.parameters() if each.grad is not None]


def held_by(optimizer):
    return [each for group in optimizer.param_groups for each in group["params"]]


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
def test_clipping_between_and_after_accumulated_passes(local, tool, dtype):
    pair, answers = twins(local, sw.SGD(LR), apart=dtype is torch.float32), ([], [])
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
def test_autograd_grad_gives_norms_and_leaves_the_step_alone(local, apart):
    pair, norms = twins(local, apart=apart), ([], [])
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
def test_second_derivatives_go_by_the_output_and_not_the_anchor(local, dtype):
    pair = twins(local)
    for model in pair:
        optimizer = optimizer_for(model.to(dtype))
        for ids in batches(2):
            loss = loss_of(model.head((rows := model.items(ids)).sin()))
            (slopes,) = torch.autograd.grad(loss, rows, create_graph=True)
            (loss + slopes.square().sum()).backward()
            optimizer.step(), optimizer.zero_grad()
    assert_same(*pair)
    with pytest.warns(UserWarning, match="table 'twin.* no graph"):
        loss_of(pair[0](ids)).backward(create_graph=True)
    with pytest.warns(UserWarning, match="table 'twin.* no graph"):
        torch.autograd.grad(loss_of(pair[0](ids)), pair[0].users.anchor, create_graph=True)


def penalized(model, ids):
    (loss_of(model(ids)) + sum(each.square().sum() for each in model.parameters())).backward()


def assigned(model, ids):
    parameters = list(model.parameters())
    grads = torch.autograd.grad(loss_of(model(ids)), parameters)
    for each, grad in zip(parameters, grads, strict=True):
        each.grad = grad


def hooked(model, ids):
    for each in model.parameters():
        each.register_hook(lambda grad: grad if grad is None else grad.clamp(-0.1, 0.1))
    loss_of(model(ids)).backward()


@pytest.mark.parametrize(
    ("backward", "cause"),
    [(penalized, "part of the loss"), (assigned, "another grad"), (hooked, "has a hook")],
)
def test_what_cannot_reach_the_rows_is_told(local, backward, cause):
    model, _ = twins(local)
    optimizer = optimizer_for(model)
    with pytest.warns(UserWarning, match=f"table 'twin.*{cause}"):
        backward(model, batches(1)[0])
        optimizer.step()


def put_back(model, kept):
    for each, grad in zip(model.parameters(), kept, strict=True):
        each.grad = grad


def read(_, kept):
    return [each.norm() for each in kept if each is not None]


@pytest.mark.parametrize("before", [0, 9])
@pytest.mark.parametrize("use", [put_back, read])
@pytest.mark.parametrize(
    ("zeroes_model", "passes"), [(False, 0), (False, 1), (False, 2), (True, 1), (True, 2)]
)
def test_a_gradient_that_is_kept_beyond_zero_grad_is_told(local, before, use, zeroes_model, passes):
    model, _ = twins(local)
    train(model, optimizer := optimizer_for(model), batches(before))
    zero_grad, (ids,) = (model if zeroes_model else optimizer).zero_grad, batches(1)
    zero_grad()
    loss_of(model(ids)).backward()
    kept = [each.grad for each in model.parameters()]
    zero_grad()
    for _ in range(passes):
        zero_grad()
        loss_of(model(ids)).backward()
    with pytest.warns(UserWarning, match="table 'twin.*kept beyond zero_grad"):
        use(model, kept)
        optimizer.step()


@pytest.mark.filterwarnings("ignore:.*kept beyond zero_grad")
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


@pytest.mark.parametrize("before", [1, 20])
def test_a_penalty_that_starts_late_is_told(local, before):
    model, _ = twins(local)
    train(model, optimizer := optimizer_for(model), batches(before))
    with pytest.warns(UserWarning, match="part of the loss"):
        for ids in batches(1 if before == 1 else 64):
            optimizer.zero_grad()
            penalized(model, ids)


def test_initializing_through_the_parameters_is_told(local):
    model, _ = twins(local)
    for each in model.parameters():
        nn.init.uniform_(each, 1, 2)
    with pytest.warns(UserWarning, match="table 'twin.*was given a value"):
        optimizer_for(model)


def test_a_reset_that_leaves_rows_as_they_are_is_told(local):
    def reset(model):
        model.apply(lambda each: getattr(each, "reset_parameters", lambda: None)())

    ours, theirs = twins(local)
    with pytest.warns(UserWarning, match="leaves the rows of table 'twin"):
        reset(ours)
    assert_same(ours.items, theirs.items, 0)
    reset(swt.offload(nn.Embedding(3, 2, device="meta"), local))  # whose rows are yet to start


def test_a_write_to_the_parameters_after_the_optimizer_is_built_is_told(local):
    model, _ = twins(local)
    optimizer = optimizer_for(model)
    for each in model.parameters():
        each.data.uniform_(1, 2)
    with pytest.warns(UserWarning, match="table 'twin.*was given a value"):
        train(model, optimizer, batches(1))


def test_a_copy_that_is_averaged_into_and_never_called_is_told(local):
    model, _ = twins(local)
    optimizer, average = optimizer_for(model), copy.deepcopy(model)
    train(model, optimizer, batches(2))
    for own, theirs in zip(average.parameters(), model.parameters(), strict=True):
        own.detach().lerp_(theirs.detach(), 0.5)
    with pytest.warns(UserWarning, match="neither keeps nor averages"):
        train(model, optimizer, batches(1))


@pytest.mark.parametrize(
    ("rate", "modules", "expected"),
    [(0.1, 3, None), (0.5, 3, "lr does not reach"), (0.1, 2, "leaves out the tables ['0']")],
)
def test_another_rate_or_a_table_left_out_is_logged(local, caplog, rate, modules, expected):
    parts = nn.Embedding(3, 2), nn.Embedding(3, 2), nn.Linear(2, 1)
    model = swt.offload(nn.ModuleList(parts), local, optimizer=sw.SGD(0.1))
    swt.TableOptimizer(model, torch.optim.SGD(model[-modules:].parameters(), rate)).step()
    told = [each for each in caplog.messages if "dense optimizer" in each]
    assert [expected in each for each in told] == [True] * bool(expected)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_table_that_is_added_later_at_another_rate_is_logged(local, caplog, is_frozen):
    pair = twins(local, sw.SGD(LR))
    for model in pair:
        model.users.requires_grad_(not is_frozen)
        dense = torch.optim.SGD([*model.items.parameters(), *model.head.parameters()], LR)
        optimizer = swt.TableOptimizer(model, dense) if is_ours(model) else dense
        optimizer.step()
        added = {"params": model.users.requires_grad_().parameters(), "lr": LR / 4}
        optimizer.add_param_group(added)
        if is_ours(model):
            optimizer.step()
            optimizer.param_groups[0]["lr"] = LR / 4
        train(model, optimizer, batches(3))
    assert caplog.text.count("lr does not reach the tables ['twin") == 1
    assert_same(*pair)


def test_an_optimizer_that_scales_by_a_weight_s_norm_is_logged(local, caplog):
    ours, theirs = twins(local, sw.SGD(LR))
    train(ours, optimizer_for(ours, torch.optim.Adafactor), batches(1))
    assert "scaling by a weight's norm does not reach the tables ['twin" in caplog.text
    train(theirs, optimizer_for(theirs, torch.optim.SGD), batches(1))
    assert_same(ours.items, theirs.items)


@pytest.mark.parametrize("setting", ["maximize", "momentum", "step hook"])
def test_a_dense_setting_that_the_rows_go_without_is_logged(local, caplog, setting):
    ours, theirs = twins(local, sw.SGD(LR))
    options = {"maximize": setting == "maximize", "momentum": 0.9 * (setting == "momentum")}
    dense = torch.optim.SGD(ours.parameters(), LR, **options)
    if setting == "step hook":
        dense.register_step_pre_hook(lambda *_: utils.clip_grad_value_(ours.parameters(), 0.01))
    train(ours, swt.TableOptimizer(ours, dense), batches(1))
    assert f"{setting} does not reach the tables ['twin" in caplog.text
    train(theirs, optimizer_for(theirs, torch.optim.SGD), batches(1))
    assert_same(ours.items, theirs.items)


@pytest.mark.parametrize("changed", [slice(None), slice(1), slice(-1, None)])
def test_a_rate_that_is_changed_in_only_some_groups_is_logged(local, caplog, changed):
    pair = twins(local)
    for model in pair:
        optimizer = optimizer_for(model)
        for ids in batches(4):
            train(model, optimizer, [ids])
            for group in optimizer.param_groups[changed]:
                group["lr"] /= 2
    is_same = torch.allclose(*(model(batches(1)[0]) for model in pair), atol=1e-5)
    assert is_same == (changed == slice(None))
    assert caplog.text.count("only one was changed") == (not is_same)


def test_a_weight_decay_that_is_set_later_is_logged_once(local, caplog):
    model, _ = twins(local)
    train(model, optimizer := optimizer_for(model), batches(2))
    assert "weight_decay" not in caplog.text
    for decay in (0.1, 0.2):
        for group in optimizer.param_groups:
            group["weight_decay"] = decay
        train(model, optimizer, batches(1))
    assert caplog.text.count("does not reach table 'twin") == 1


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


@pytest.mark.parametrize("setting", [None, "weight_decay", "lr", "scheduler"])
def test_what_the_dense_optimizer_would_have_done_to_the_rows_is_logged(local, caplog, setting):
    model = swt.offload(nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 1)), local)
    groups = [{"params": each.parameters()} for each in model] if setting == "lr" else None
    decay = 0.1 * (setting == "weight_decay")
    dense = torch.optim.SGD(groups or model.parameters(), 0.7, weight_decay=decay)
    optimizer = swt.TableOptimizer(model, dense)
    torch.optim.lr_scheduler.StepLR(dense if setting == "scheduler" else optimizer, 1)
    for _ in range(2):
        model(torch.arange(3)).sum().backward()
        optimizer.step(), optimizer.zero_grad()
    told = [each.split(".")[0] for each in caplog.messages if "does not reach" in each]
    assert told == [f"the dense optimizer's {setting} does not reach the tables ['0']"] * bool(
        setting
    )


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


def test_what_a_table_cannot_do_is_named(local):
    model = swt.offload(nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 1)), local)
    with pytest.raises(sw.InvalidInputError, match="LBFGS"):
        swt.TableOptimizer(model, torch.optim.LBFGS(model.parameters()))
    with pytest.raises(sw.InvalidInputError, match=r"torch\.func"):
        torch.vmap(model)(torch.arange(3))
    with pytest.raises(sw.InvalidInputError, match="lacks max_norm"):
        model[0].max_norm = 1.0
    model[0].register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="feature 'a', so its forward hook"):
        swt.EmbeddingCollection({"a": model[0]})({"a": torch.arange(3)})


@pytest.mark.parametrize(
    "change",
    [
        lambda grad: grad.add_(1),
        lambda grad: grad.clamp_(min=0.1),
        lambda grad: torch._foreach_clamp_max_([grad], -0.1),
        lambda grad: grad.copy_(torch.ones(1)),
        lambda grad: setattr(grad, "data", grad.data.clamp(-1, 1)),
    ],
)
def test_a_change_that_needs_every_row_is_refused(local, change):
    model, _ = twins(local)
    loss_of(model(batches(1)[0])).backward()
    with pytest.raises(sw.InvalidInputError, match="gradient of table 'twin"):
        change(model.users.anchor.grad)


@pytest.mark.parametrize(
    "use",
    [
        lambda grad: grad[3].zero_(),
        lambda grad: grad.data[:5, :].mul_(0),
        lambda grad: grad[np.array([1, 2])],
        lambda grad: grad.narrow(dim=0, start=0, length=2).zero_(),
        lambda grad: grad.view(-1).flatten().add_(1),
        lambda grad: grad.t()[0].normal_(),
    ],
)
def test_a_use_that_takes_a_gradient_for_all_rows_is_told(local, use):
    model, _ = twins(local)
    loss_of(model(batches(1)[0])).backward()
    with pytest.warns(UserWarning, match="table 'twin.*only the rows that were used"):
        use(model.users.anchor.grad)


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


@pytest.mark.parametrize("read", [torch.std, lambda grad: grad.abs().flatten().mean()])
def test_a_statistic_that_lacks_the_unused_rows_is_told(local, read):
    ours, theirs = twins(local)
    for model in (ours, theirs):
        loss_of(model(batches(1)[0])).backward()
    with pytest.warns(UserWarning, match="table 'twin.*lacks the others' zeros"):
        read(ours.users.anchor.grad)
    grads = ours.users.anchor.grad, theirs.users.weight.grad
    torch.testing.assert_close(*((copy.deepcopy(each.abs()) * each).sum() for each in grads))


@pytest.mark.parametrize("is_built_first", [False, True])
def test_a_plain_optimizer_is_told_that_it_trains_no_table(local, is_built_first):
    model = Scorer()
    first = torch.optim.SGD(model.parameters(), LR)
    swt.offload(model, local)
    with pytest.warns(UserWarning, match="needs a TableOptimizer"):
        train(model, first if is_built_first else torch.optim.SGD(model.parameters()), batches(2))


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


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize("has_backward", [False, True])
def test_a_gradient_that_is_not_zeroed_after_its_step_is_told(local, caplog, has_backward, apart):
    (ours, theirs), (first, second) = twins(local, apart=apart), batches(2)
    train(ours, optimizer := optimizer_for(ours), [first])
    assert "zero_grad" not in caplog.text
    if has_backward:
        loss_of(ours(second)).backward()
    optimizer.step(), optimizer.step()
    assert caplog.text.count("Call zero_grad") == 1
    train(theirs, optimizer_for(theirs), [first, second][: 1 + has_backward])
    assert_same(ours.items, theirs.items)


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


def test_a_state_dict_warns_only_over_rows_that_have_changed(ps, connect, name):
    model, _ = twins(ps)
    optimizer, best = optimizer_for(model), copy.deepcopy(model.state_dict())
    model(batches(1)[0]), model.load_state_dict(best)
    ps.save(name)
    train(model, optimizer, batches(1))
    with pytest.warns(UserWarning, match="rows of table 'twin.* may have changed"):
        model.load_state_dict(best)
    ps.load(name)
    model.load_state_dict(best)
    assert_same(model, Scorer(), 0)
    (other := connect(3)).load(name)
    elsewhere = swt.Embedding(other.table(model.users.table.name))
    elsewhere.load_state_dict({"anchor": best["users.anchor"]})
    assert not elsewhere.anchor.any()


@pytest.mark.parametrize("part", ["optimizer", "schedule"])
def test_a_load_without_the_model_says_that_it_replaces_rows(ps, name, part):
    ours, theirs = twins(ps)
    optimizer = optimizer_for(ours)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    objects = {"model": ours, "optimizer": optimizer, "schedule": schedule}
    swt.save(ps, name, objects)
    train(ours, optimizer, batches(2))
    with pytest.warns(UserWarning, match="also replaced the rows of table 'twin"):
        swt.load(ps, name, {part: objects[part]})
    for key, each in objects.items():  # one after the other, they need no warning
        swt.load(ps, name, {key: each})
    train(ours, optimizer, batches(2)), train(theirs, optimizer_for(theirs), batches(2))
    assert_same(ours, theirs)


def test_the_twin_s_state_dict_is_refused_even_when_not_strict(local):
    ours, theirs = twins(local)
    with pytest.raises(RuntimeError, match=r"users.weight is for table .* before `offload`"):
        ours.load_state_dict(theirs.state_dict(), strict=False)
    with pytest.raises(sw.InvalidInputError, match="use its set"):
        ours.users.weight = theirs.users.weight


@pytest.mark.parametrize("keeps_original", [False, True])
@pytest.mark.parametrize("use", ["call", "state_dict", "materialize", "optimizer"])
def test_a_copy_warns_once_its_rows_have_moved_on(local, use, keeps_original):
    model, _ = twins(local)
    model.users.missing = model.items.missing = model.history.missing = "zeros"
    best, ids = copy.deepcopy(model), batches(1)[0]
    torch.testing.assert_close(best(ids), model(ids))
    train(model, optimizer_for(model), batches(1))
    if not keeps_original:
        del model
        gc.collect()
    with pytest.warns(UserWarning, match="a copy of a model shares the rows"):
        {
            "call": lambda: best(ids),
            "state_dict": best.state_dict,
            "materialize": lambda: swt.materialize(best),
            "optimizer": lambda: optimizer_for(best),
        }[use]()


def test_an_averaged_model_says_that_it_averages_no_rows(local):
    model, _ = twins(local)
    torch.optim.swa_utils.AveragedModel(model.head)
    with pytest.warns(UserWarning, match=r"twin\d+.users.*averages only the dense"):
        torch.optim.swa_utils.AveragedModel(model)


def test_a_copy_is_silent_where_it_is_right(local):
    ours, theirs = twins(local)
    ours = copy.deepcopy(ours)  # which takes the original's place
    gc.collect()
    for model in (ours, theirs):
        train(model, optimizer_for(model), batches(3))
    assert_same(ours, theirs)
    scores = []
    for model in (ours, theirs):
        model.users.requires_grad_(False)
        frozen = copy.deepcopy(model.users)
        train(model, optimizer_for(model), batches(3))
        scores.append(frozen(torch.arange(ROWS)))
    torch.testing.assert_close(*scores)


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


@pytest.mark.filterwarnings(IN_ONE_PROCESS)
def test_a_load_in_place_over_changed_rows_is_told_at_the_next_call(local, tmp_path):
    from torch.distributed import checkpoint

    model, _ = twins(local)
    checkpoint.save(model.state_dict(), checkpoint_id=tmp_path)
    checkpoint.load(model.state_dict(), checkpoint_id=tmp_path)
    train(model, optimizer_for(model), batches(1))
    checkpoint.load(model.state_dict(), checkpoint_id=tmp_path)
    with pytest.warns(UserWarning, match="may have changed"):
        model(batches(1)[0])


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


@pytest.mark.parametrize("end", ["use", "write", "time", "setting"])
def test_preloaded_rows_expire(connect, monkeypatch, end):
    ps, ids = connect(2), torch.tensor([1, 2])
    module = swt.Embedding(ps.create_table(sw.SparseSpec("t", 1, initializer=sw.Zeros())))
    other = connect(2).table("t")
    if end == "time":
        monkeypatch.setattr("shardwell.torch.prefetching._PRELOADED_FOR_S", -1)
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


def test_a_cycled_momentum_that_a_table_cannot_follow_is_told(local):
    model, _ = twins(local, sw.Adam(LR))
    optimizer = optimizer_for(model, torch.optim.Adam)
    torch.optim.lr_scheduler.OneCycleLR(optimizer, LR, 9)
    with pytest.warns(UserWarning, match="keeps its own betas"):
        train(model, optimizer, batches(1))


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
    from shardwell.torch import companions

    local.create_table(sw.SparseSpec("a", 1))
    path = str(tmp_path / ".épreuve 1.ckpt")
    old, published, of_another_job, newest = (
        companions.save_beside(local, path, ["a"]) for _ in range(4)
    )
    local.publish(published, channel="beside")
    for name in (old, published):
        companions.delete_beside(local, path, name.encode(), but=newest)
    left = {each.name for each in local.checkpoints() if each.metadata.get("beside") == path}
    assert left == {published, newest, of_another_job} and f"{published!r} stays" in caplog.text
