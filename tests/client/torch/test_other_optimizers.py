"""Optimizers other than a `TableOptimizer` that hold a table's parameter, or wrap one."""

import copy
import functools
import io

import pytest

import shardwell as sw
from support import needs

torch = needs.module("torch")
swt = needs.module("shardwell.torch")
from support.twins import (  # noqa: E402
    LR,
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

ANY_SIZE = pytest.mark.parametrize("limit", [0, 2**20])  # without and with a full matrix


@pytest.fixture
def local():
    with sw.connect_sync("local") as ps:
        yield ps


def editing_sgd(edit):
    """Return a class of SGD that first edits each parameter's gradient in its own way."""

    class EditingSGD(torch.optim.Optimizer):
        def __init__(self, parameters, lr):
            super().__init__(parameters, {"lr": lr})

        @torch.no_grad()
        def step(self):
            for parameter in held_by(self):
                edit(parameter)
                parameter.sub_(parameter.grad, alpha=LR)

    return EditingSGD


def clip_by_assignment(parameter):
    parameter.grad *= min(1, 0.01 / parameter.grad.norm().item())
    parameter.grad.data /= 1 + parameter.grad.abs().max()
    parameter.grad = parameter.grad.clamp(max=0.001)


@ANY_SIZE
@pytest.mark.parametrize(
    "edit",
    [
        clip_by_assignment,
        lambda p: p.grad.view(-1).clamp_(-0.01, 0.01),
        lambda p: p.grad.data.div_(p.grad.norm() + 1),
        lambda p: torch._foreach_mul_([p.grad], 1 / (1 + torch._foreach_norm([p.grad])[0])),
        lambda p: p.grad.mul_(1.0),
        lambda p: p.grad.add_(p, alpha=0),
        lambda p: p.grad.clone().add_(1).mul_(p.grad),
    ],
)
def test_it_may_clip_a_table_s_gradient(local, edit, limit):
    pair = twins(local, sw.SGD(LR), matrix_bytes_max=limit)
    train_both(pair, lambda *both: train(*both, batches(4)), editing_sgd(edit))


@ANY_SIZE
@pytest.mark.parametrize(
    "edit",
    [
        lambda p: p.grad.div_(p.grad.abs() + 1e-8),
        lambda p: p.grad.data.sign_(),
        lambda p: p.grad.detach().view(-1).add_(0.1),
        lambda p: p.grad.sub_(p.grad.mean(-1, keepdim=True)),
        lambda p: p.grad.__setitem__(slice(None), 1),
        lambda p: setattr(p.grad, "data", p.grad.sign()),
        lambda p: torch.sign(p.grad, out=p.grad),
        lambda p: torch._foreach_div_([p.grad], [p.grad.abs() + 1]),
        lambda p: p.grad.zero_(),
        lambda p: p.grad.mul_(0.5),
        lambda p: (p.grad.norm(), p.grad.mul_(1 - LR)),
        lambda p: p.grad.mul_(-p.grad.norm()),
        lambda p: p.grad.div_(p.grad.norm().clamp(max=0.5)),
        lambda p: p.grad.mul_((p.norm() / p.grad.norm()).clamp(0.01, 1)),
    ],
)
def test_it_may_not_compute_its_update_in_a_table_s_gradient(local, edit, limit):
    ours, theirs = twins(local, sw.SGD(LR), matrix_bytes_max=limit)
    with pytest.raises(sw.InvalidInputError, match="without the embeddings' parameters"):
        train(ours, optimizer_for(ours, editing_sgd(edit)), batches(1))
    assert_same(ours, theirs, 0)


class Averaging(torch.optim.SGD):
    """It changes the weights outside its step, as schedule-free optimizers do."""

    def step(self):
        super().step()
        for parameter in held_by(self):
            parameter.grad = None

    @torch.no_grad()
    def eval(self):
        for parameter in held_by(self):
            parameter.mul_(0.5)


def test_it_neither_writes_rows_nor_drops_their_gradient_in_any_method(local):
    ours, theirs = twins(local, sw.SGD(LR))
    train(theirs, optimizer_for(theirs, torch.optim.SGD), batches(3))
    dense, tables = Averaging(ours.parameters(), LR), swt.TableOptimizer(ours)
    for ids in batches(3):
        loss_of(ours(ids)).backward()
        dense.step(), tables.step()
    dense.eval()
    assert_same(ours.items, theirs.items)
    torch.testing.assert_close(ours.head.weight, theirs.head.weight / 2)


@pytest.mark.parametrize("set_to_none", [False, True])
def test_it_may_step_and_zero_after_the_tables_step(local, set_to_none):
    ours, theirs = twins(local, sw.SGD(LR))
    dense, tables = torch.optim.SGD(ours.parameters(), LR), swt.TableOptimizer(ours)
    for ids in batches(4):
        loss_of(ours(ids)).backward()
        tables.step(), dense.step(), dense.zero_grad(set_to_none)
    train(theirs, optimizer_for(theirs, torch.optim.SGD), batches(4))
    assert_same(ours, theirs)


@pytest.mark.parametrize("zeroes", ["dense", "model", "tables"])
def test_a_loop_that_steps_only_the_dense_optimizer_raises(local, zeroes):
    model, _ = twins(local)
    dense = torch.optim.SGD(model.parameters(), LR)
    owners = {"dense": dense, "model": model, "tables": swt.TableOptimizer(model, dense)}
    with pytest.raises(sw.InvalidInputError, match="Call the TableOptimizer's step"):
        for ids in batches(3):
            owners[zeroes].zero_grad()
            loss_of(model(ids)).backward()
            dense.step()


def test_a_scaler_may_skip_the_tables_steps_alone(local):
    model, before = twins(local)
    dense, tables = torch.optim.SGD(model.parameters(), LR), swt.TableOptimizer(model)
    scaler = torch.amp.GradScaler("cpu")
    for ids in batches(5):
        model.zero_grad()
        scaler.scale(loss_of(model(ids)) + (model.items(ids) * 1e38).sum()).backward()
        scaler.step(tables), scaler.step(dense), scaler.update()
    assert_same(model.items, before.items, 0)
    assert not model.head.weight.equal(before.head.weight)


def test_one_overflow_in_a_table_does_not_outlast_the_dense_optimizer_s_zero_grad(local):
    model, _ = twins(local)
    dense, tables = torch.optim.SGD(model.parameters(), LR), swt.TableOptimizer(model)
    scaler = torch.amp.GradScaler("cpu", 1024)
    for step, ids in enumerate(batches(5)):
        dense.zero_grad()
        overflow = (model.items(ids) * 1e38).sum() if step == 1 else 0
        scaler.scale(loss_of(model(ids)) + overflow).backward()
        scaler.step(tables), scaler.step(dense), scaler.update()
    assert scaler.get_scale() == 512


def test_a_table_that_is_trained_through_a_tied_layer_alone_needs_its_optimizer(local):
    embedding, other = (swt.offload(torch.nn.Embedding(3, 3), local, prefix=p) for p in "ab")
    model = torch.nn.Sequential(other, torch.nn.Linear(3, 3))
    model[1].weight = embedding.weight
    with pytest.raises(sw.InvalidInputError, match="needs a TableOptimizer"):
        train(model, optimizer_for(model), [torch.arange(3)])


class WithClosure(torch.optim.SGD):
    def step(self, closure):
        with torch.enable_grad():
            closure()
        super().step()


@pytest.mark.parametrize("wrap", [lambda call: call, functools.partial, torch.enable_grad()])
def test_its_closure_sees_the_rows(local, wrap):
    ours, theirs = twins(local)
    sums = []
    WithClosure(ours.parameters(), LR).step(wrap(lambda: sums.append(ours.items.weight.sum())))
    torch.testing.assert_close(sums, [theirs.items.weight.sum()])


class Lookahead(torch.optim.Optimizer):
    """It copies the weights before it has its groups."""

    def __init__(self, inner):
        self.slow_weights = [parameter.detach().clone() for parameter in held_by(inner)]
        self.inner, self.param_groups, self.zero_grad = inner, inner.param_groups, inner.zero_grad

    def step(self):
        self.inner.step()
        for fast, slow in zip(held_by(self), self.slow_weights, strict=True):
            fast.data.copy_(slow.lerp_(fast.data, 0.5))


def test_a_wrapper_may_copy_the_weights_while_it_is_built(local):
    def loop(model, optimizer):
        train(model, Lookahead(optimizer), batches(4))

    train_both(twins(local, sw.SGD(LR)), loop)


def test_state_that_does_not_fit_a_table_is_explained(local):
    model, _ = twins(local)
    inner = Lookahead(torch.optim.SGD(model.parameters(), LR))
    inner.defaults, inner.state = inner.inner.defaults, inner.inner.state
    with pytest.raises(RuntimeError, match="without the embeddings' parameters"):
        train(model, swt.TableOptimizer(model, inner), batches(2))


def test_a_table_s_group_has_a_wrapper_s_settings(local):
    model, _ = twins(local)
    dense = torch.optim.SGD([{"params": model.parameters(), "rho": 0.3, "initial_lr": 9}], 9)
    group = swt.TableOptimizer(model, dense).param_groups[0]
    assert (group["rho"], group["lr"]) == (0.3, pytest.approx(LR)) and "initial_lr" not in group


def test_a_copy_of_a_table_optimizer_says_why_it_cannot_step(local):
    model, _ = twins(local)
    model, optimizer = copy.deepcopy((model, optimizer_for(model)))
    with pytest.raises(sw.InvalidInputError, match="a copy of a TableOptimizer"):
        train(model, optimizer, batches(1))


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("is_new_cluster", [False, True])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize(
    "fields",
    [
        {"optimizer": sw.AdaGrad(LR)},
        {"optimizer": sw.Adam(LR)},
        {"optimizer": sw.RowWiseAdaGrad(LR), "counts": sw.Counts()},
    ],
    ids=["AdaGrad", "Adam", "counts"],
)
def test_state_dicts_resume_a_run_exactly(local, fields, order, is_new_cluster):
    def start(ps):
        model = swt.offload(Scorer(), ps, tables={"*": fields})
        return model, optimizer_for(model)

    beyond, unseen = batches(2) + 2**40, batches(1) + 2**41
    run = start(local)
    train(*run, [*batches(3), beyond[0]])
    states = through_a_file([part.state_dict() for part in run])
    train(*run, later := [*batches(3, seed=2), *beyond, *unseen])
    expected = weights_of(run[0]), run[0].items.table.pull(beyond)
    with sw.connect_sync("local") as new_cluster:
        run = start(new_cluster) if is_new_cluster else run
        for number in order:
            run[number].load_state_dict(states[number])
        train(*run, later)
        found = weights_of(run[0]), run[0].items.table.pull(beyond)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_going_back_to_state_dicts_gives_pytorch_s_numbers(ps):
    def loop(model, optimizer):
        train(model, optimizer, batches(3))
        states = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
        train(model, optimizer, batches(3, seed=2))
        model.load_state_dict(states[0]), optimizer.load_state_dict(states[1])
        train(model, optimizer, batches(3, seed=3))
        assert ("rows" in states[1]) == is_ours(model)

    train_both(twins(ps), loop, None)


def test_loading_what_was_just_saved_leaves_another_trainer_s_steps(connect):
    model = swt.offload(Scorer(), connect(2))
    optimizer, other = optimizer_for(model), connect(2).table("items")
    state = copy.deepcopy(optimizer.state_dict())
    other.push([1], torch.ones(1, 4))
    digest = other.digest()
    optimizer.load_state_dict(state)
    assert other.digest() == digest


def test_a_state_that_was_edited_is_loaded(local):
    optimizer = optimizer_for(swt.offload(Scorer(), local))
    (state := optimizer.state_dict())["rows"]["items"]["state"].fill_(7)
    optimizer.load_state_dict(state)
    assert optimizer.state_dict()["rows"]["items"]["state"].unique().tolist() == [7]


def test_a_load_leaves_the_state_of_rows_that_were_there_before_offload(local):
    optimizer = optimizer_for(first := swt.offload(Scorer(), local))
    state = optimizer.state_dict()
    train(first, optimizer, batches(2))
    digest = first.items.table.digest()
    with pytest.raises(sw.ConflictError, match="had rows before offload"):
        optimizer_for(swt.offload(Scorer(), local)).load_state_dict(state)
    assert first.items.table.digest() == digest


def test_half_precision_rows_get_their_state_back(local):
    model, _ = twins(local, tables={"*": {"dtype": "bfloat16"}})
    train(model, optimizer := optimizer_for(model), batches(2))
    states = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
    digest = model.items.table.digest()
    train(model, optimizer, batches(2))
    model.load_state_dict(states[0]), optimizer.load_state_dict(states[1])
    assert model.items.table.digest() == digest


def test_a_cached_table_takes_only_the_state_that_it_has(local):
    model, _ = twins(local)
    optimizer = swt.TableOptimizer(model, cache="1Mi")
    train(model, optimizer, batches(2))
    optimizer.load_state_dict(state := optimizer.state_dict())
    train(model, optimizer, batches(2))
    with pytest.raises(sw.ConflictError, match="with no cache first"):
        optimizer.load_state_dict(state)
    swt.TableOptimizer(model).load_state_dict(state)
    torch.testing.assert_close(
        swt.TableOptimizer(model, cache="1Mi").state_dict()["rows"][model.items.table.name][
            "state"
        ],
        state["rows"][model.items.table.name]["state"],
    )


def test_a_large_table_s_state_stays_on_the_shards(local):
    model, _ = twins(local, matrix_bytes_max=0)
    assert "rows" not in optimizer_for(model).state_dict()


@ANY_SIZE
def test_a_distributed_checkpoint_takes_a_new_optimizer_s_state(local, limit):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    model, theirs = twins(local, matrix_bytes_max=limit)
    state = get_optimizer_state_dict(model, optimizer_for(model, torch.optim.Adam))["state"]
    assert state["head.weight"]["exp_avg"].shape == theirs.head.weight.shape
    assert_same(model, theirs, 0)


def test_a_distributed_checkpoint_does_not_lose_the_rows_state_in_silence(local):
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    model, _ = twins(local)
    train(model, optimizer := optimizer_for(model), batches(2))
    states = copy.deepcopy(get_state_dict(model, optimizer))
    states = dict(zip(("model_state_dict", "optim_state_dict"), states, strict=True))
    set_state_dict(model, optimizer, **copy.deepcopy(states))
    train(model, optimizer, batches(2))
    with pytest.raises(sw.InvalidInputError, match="lacks the optimizer state"):
        set_state_dict(model, optimizer, **states)
