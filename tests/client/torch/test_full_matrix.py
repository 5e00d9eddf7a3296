"""An offloaded module is still an `nn.Embedding` up to the size limit, and raises beyond it."""

import copy
import io
import os
import pickle
import signal
import subprocess
import sys
import time

import pytest

import shardwell as sw
from support import needs

torch = needs.module("torch")
swt = needs.module("shardwell.torch")
needs.module("torch.nn.utils.prune")
from support.twins import (  # noqa: E402
    DIM,
    LR,
    ROWS,
    Scorer,
    assert_same,
    batches,
    loss_of,
    optimizer_for,
    train,
    train_both,
    twins,
    weights_of,
)

nn = torch.nn
FAR = 2**40  # an id beyond the matrix


@pytest.fixture
def local(store):
    with sw.connect_sync("local", checkpoints=store) as ps:
        yield ps


def by_name(model):
    return sum(p.square().sum() for name, p in model.named_parameters() if name.endswith("weight"))


def by_type(model):
    return sum(m.weight.norm() for m in model.modules() if isinstance(m, nn.Embedding))


def full_softmax(model):
    return (model.users.weight[1:4] @ model.items.weight.T).logsumexp(1).sum()


def sparse_lookup(model):
    return nn.functional.embedding(torch.tensor([1, 5]), model.items.weight).sin().sum()


def initialize(model):
    torch.manual_seed(5)
    model.apply(lambda m: isinstance(m, nn.Embedding) and nn.init.normal_(m.weight) is None)


def reset(model):
    torch.manual_seed(5)
    model.apply(lambda module: getattr(module, "reset_parameters", lambda: None)())


def through_data(model):
    for parameter in model.parameters():
        parameter.data.mul_(0.5)


def assign_data(model):
    model.items.weight.data = nn.functional.normalize(model.items.weight.data)


def through_numpy(model):
    model.users.weight.detach().numpy()[0:3] += 1


def as_vector(model):
    vector = nn.utils.parameters_to_vector(model.parameters())
    nn.utils.vector_to_parameters(0.9 * vector, model.parameters())


PENALTIES = by_name, by_type, full_softmax, sparse_lookup
WRITES = initialize, reset, through_data, assign_data, through_numpy, as_vector
STEPS = pytest.mark.parametrize("steps", [range(12), [0], [5, 6, 11]], ids=str)


def test_it_has_pytorch_s_types_names_and_shapes(local):
    ours, theirs = twins(local)
    train(ours, optimizer_for(ours), batches(2))
    assert type(ours.users) == nn.Embedding != type(ours.history)  # noqa: E721
    assert isinstance(ours.users, nn.Embedding) and isinstance(ours.history, nn.EmbeddingBag)
    for listed in (nn.Module.named_parameters, lambda model: model.state_dict().items()):
        assert [(n, p.shape) for n, p in listed(ours)] == [(n, p.shape) for n, p in listed(theirs)]


@STEPS
@pytest.mark.parametrize("comes_first", [False, True])
@pytest.mark.parametrize("penalty", PENALTIES)
def test_a_loss_may_use_the_weight_in_any_step(local, penalty, comes_first, steps):
    def loop(model, optimizer):
        for step, ids in enumerate(batches(12)):
            first = penalty(model) if step in steps and comes_first else 0
            loss = loss_of(model(ids))
            last = penalty(model) if step in steps and not comes_first else 0
            optimizer.zero_grad()
            (loss + 0.1 * (first + last)).backward()
            optimizer.step()

    train_both(twins(local, sw.SGD(LR)), loop)


@STEPS
@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_the_weight_reaches_the_table(local, write, steps):
    def loop(model, optimizer):
        for step, ids in enumerate(batches(12)):
            if step in steps:
                write(model)
            train(model, optimizer, [ids])
        write(model)

    train_both(twins(local, sw.SGD(LR)), loop)


@pytest.mark.parametrize("use", [*PENALTIES, *WRITES])
def test_beyond_the_limit_those_uses_raise_and_change_nothing(local, use):
    ours, theirs = twins(local, matrix_bytes_max=4 * ROWS * DIM - 1)
    with pytest.raises(sw.InvalidInputError, match="table 'twin"):
        use(ours)
    assert_same(ours, theirs, 0)
    assert ours.items.weight.shape == (ROWS, DIM)


@pytest.mark.parametrize(
    "use",
    [
        lambda grad: grad[3].zero_(),
        lambda grad: grad.add_(0.1),
        lambda grad: grad.div_(grad.std() + grad.abs().mean() + grad.numel()),
        lambda grad: setattr(grad, "data", grad.data.clamp(min=0.01)),
    ],
)
def test_its_gradient_has_every_row_in_order(local, use):
    def loop(model, optimizer):
        train(model, optimizer, batches(4))
        optimizer.zero_grad()
        loss_of(model(batches(1)[0])).backward()
        use(next(model.items.parameters()).grad)
        optimizer.step()
        return model.items.weight.grad

    train_both(twins(local, sw.SGD(LR)), loop)


@pytest.mark.parametrize(
    "use",
    [
        lambda grad: grad[3].zero_(),
        lambda grad: grad.data.__setitem__(slice(10), 0),
        lambda grad: grad.detach()[torch.tensor([1, 2]), :],
        lambda grad: grad.index_fill_(0, torch.tensor([1]), 0),
        torch.std,
        lambda grad: grad.abs().flatten().mean(),
    ],
)
def test_beyond_the_limit_its_gradient_is_not_taken_for_every_row(local, use):
    ours, _ = twins(local, matrix_bytes_max=0)
    loss_of(ours(batches(1)[0])).backward()
    with pytest.raises(sw.InvalidInputError, match="no set order"):
        use(ours.items.weight.grad)


def test_autograd_grad_covers_lookups_from_before_the_weight_was_read(local):
    def gradient(model, _):
        loss = loss_of(model(batches(1)[0])) + by_type(model)
        return torch.autograd.grad(loss, list(model.parameters()))

    train_both(twins(local), gradient)


@pytest.mark.parametrize("tied", ["before", "after", "to the layer"])
def test_an_output_layer_may_be_tied(local, tied):
    def tie(model):
        if tied == "to the layer":
            model[0].weight = model[1].weight
        else:
            model[1].weight = model[0].weight

    theirs = nn.Sequential(nn.Embedding(ROWS, DIM, padding_idx=1), nn.Linear(DIM, ROWS))
    if tied == "before":
        tie(theirs)
    for model in (pair := twins(local, sw.SGD(LR), theirs)):
        tie(model)
        model.double().float()
    train_both(pair, lambda *both: train(*both, batches(6)))
    torch.testing.assert_close(swt.materialize(pair[0])(batches(1)), theirs(batches(1)))


def test_pruning_and_functional_calls_compute_the_weight(local):
    def loop(model, optimizer):
        nn.utils.prune.l1_unstructured(model.users, "weight", 0.5)
        train(model, optimizer, batches(3))
        nn.utils.prune.remove(model.users, "weight")
        nn.utils.parametrize.register_parametrization(model.users, "weight", nn.Tanh())
        train(model, optimizer, batches(3))
        nn.utils.parametrize.remove_parametrizations(model.users, "weight")
        ones = {"weight": torch.ones(ROWS, DIM)}
        return torch.func.functional_call(model.items, ones, batches(1)), model(batches(1)[0])

    train_both(twins(local, sw.SGD(LR)), loop)


def test_ids_beyond_the_matrix_are_clipped_and_trained_with_it(local):
    theirs = nn.Embedding(ROWS + 2, DIM)
    ours = swt.offload(nn.Embedding(ROWS, DIM), local, optimizer=sw.SGD(LR))
    keys = torch.tensor([*range(ROWS), FAR, -1])
    ours.table.set(keys, theirs.weight)
    for model, ids_of in ((ours, keys), (theirs, torch.arange(ROWS + 2))):
        optimizer = optimizer_for(model, torch.optim.SGD)
        for step, numbers in enumerate(batches(8) + 2):
            optimizer.zero_grad()
            loss = loss_of(model(ids_of[numbers])) + loss_of(model(ids_of[-2:]))
            (loss + (model.weight[:ROWS].norm() if step in (1, 2, 6) else 0)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
    torch.testing.assert_close(ours(keys), theirs.weight)


def test_the_matrix_is_given_up_when_only_lookups_need_it(connect):
    ps = connect(2)
    model = swt.offload(nn.Embedding(50_000, DIM), ps)
    optimizer = swt.TableOptimizer(model)
    (model.weight.sum() + model(batches(1)).sum()).backward()
    train(model, optimizer, batches(4))
    before = sum(ps.traffic)
    train(model, optimizer, batches(4))
    assert sum(ps.traffic) - before < 50_000


def test_the_weight_may_start_another_module(local):
    ours, theirs = twins(local)
    started = nn.Embedding.from_pretrained(ours.items.weight)
    assert type(started.weight) is nn.Parameter and started.weight.equal(theirs.items.weight)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_a_compiled_model_may_use_the_weight(local):
    def loop(model, optimizer):
        def scores(ids):
            logits = model.users(ids) @ model.items.weight.T + model.users.weight.t().mean()
            return model(ids).sum() / model.items.weight.shape[0] + logits.logsumexp(-1)

        train(torch.compile(scores, backend="aot_eager"), optimizer, batches(4))

    train_both(twins(local, sw.SGD(LR)), loop)


def test_the_weight_follows_writes_to_the_table(connect):
    model, ones = swt.offload(nn.Embedding(3, 2), connect(2)), torch.ones(1, 2)
    assert not model.weight[1].equal(ones[0])
    model.table.set([1], ones)
    assert model.weight[1].equal(ones[0])
    connect(2).table("embedding").set([2], ones)
    assert model(torch.tensor([2])).equal(ones)


@pytest.mark.parametrize("way", ["file", "deep copy", "copied model", "pickled model", "twin"])
def test_early_stopping_returns_to_the_best_rows(local, way):
    ours, theirs = twins(local)
    optimizer, far = optimizer_for(ours), torch.tensor([[1, 2, FAR], [3, 4, -5]])
    train(ours, optimizer, [] if way == "twin" else [*batches(2), far])
    with torch.no_grad():
        expected = ours.eval()(far), weights_of(ours)
    torch.save(ours.state_dict(), file := io.BytesIO())
    state, best = copy.deepcopy(ours.state_dict()), copy.deepcopy(ours)
    if way == "pickled model":
        best = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(ours))))
    train(ours.train(), optimizer, [*batches(2), far, far + 1])
    if way.endswith("model"):
        torch.testing.assert_close(best(far), expected[0])
    states = {"deep copy": state, "twin": theirs.state_dict()}
    states |= dict.fromkeys(("copied model", "pickled model"), best.state_dict())
    ours.load_state_dict(states.get(way) or torch.load(io.BytesIO(file.getvalue())))
    with torch.no_grad():
        torch.testing.assert_close((ours.eval()(far), weights_of(ours)), expected, rtol=0, atol=0)
    assert not ours.items.table.contains([FAR + 1])[0]


def test_a_state_dict_of_a_module_that_was_built_by_hand_has_its_rows(local):
    module = swt.Embedding(local.create_table(sw.SparseSpec("t", 2)))
    optimizer, ids = swt.TableOptimizer(module), torch.tensor([FAR, 1])
    train(module, optimizer, [ids])
    state, rows = module.state_dict(), module(ids)
    train(module, optimizer, [ids])
    module.load_state_dict(state)
    assert module(ids).equal(rows)


def test_copies_have_rows_of_their_own_and_can_be_averaged_and_trained(local):
    def loop(model, optimizer):
        average, frozen = torch.optim.swa_utils.AveragedModel(model), copy.deepcopy(model)
        for ids in batches(4):
            train(model, optimizer, [ids])
            average.update_parameters(model)
        train(frozen, optimizer_for(frozen), batches(2))
        return average(ids), frozen(ids)

    train_both(twins(local, sw.SGD(LR)), loop)


@pytest.mark.parametrize("use", ["call", "state_dict", "materialize", "optimizer"])
def test_beyond_the_limit_a_copy_raises_once_the_rows_have_moved_on(local, use):
    model, _ = twins(local, matrix_bytes_max=0)
    best, ids = copy.deepcopy(model), batches(1)[0]
    torch.testing.assert_close(best(ids), model(ids))
    train(model, optimizer_for(model), batches(1))
    uses = {"state_dict": best.state_dict, "materialize": lambda: swt.materialize(best)}
    uses |= {"call": lambda: best(ids), "optimizer": lambda: optimizer_for(best)}
    with pytest.raises(sw.InvalidInputError, match="a copy of a model shares the rows"):
        uses[use]()


def test_beyond_the_limit_a_copy_may_take_the_original_s_place_or_be_frozen(local):
    ours, theirs = twins(local, sw.SGD(LR), matrix_bytes_max=0)

    def loop(model, optimizer):
        train(model, optimizer, batches(3))
        frozen = copy.deepcopy(model.users.requires_grad_(False))
        train(model, optimizer, batches(3))
        return frozen(torch.arange(ROWS))

    train_both((copy.deepcopy(ours), theirs), loop)


def test_beyond_the_limit_a_state_dict_is_only_restored_over_its_rows(local, name):
    model, _ = twins(local, matrix_bytes_max=0)
    best = copy.deepcopy(model.state_dict())
    with pytest.warns(UserWarning, match="lacks the rows of table 'twin"):
        torch.save(best, file := io.BytesIO())
    model(batches(1)[0]), model.load_state_dict(best)
    local.save(name)
    train(model, optimizer_for(model), batches(1))
    with pytest.raises(sw.InvalidInputError, match="have changed"):
        model.load_state_dict(best)
    local.load(name)
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_same(model, Scorer(), 0)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("limit", [0, 2**20])
def test_a_load_in_place_restores_the_rows_or_raises(local, tmp_path, limit):
    from torch.distributed import checkpoint

    model, theirs = twins(local, matrix_bytes_max=limit)
    checkpoint.save(
        copy.deepcopy({k: v + 0 for k, v in model.state_dict().items()}), checkpoint_id=tmp_path
    )
    train(model, optimizer_for(model), batches(1))
    checkpoint.load(model.state_dict(), checkpoint_id=tmp_path)
    if limit:
        assert_same(model, theirs, 0)
    else:
        with pytest.raises(sw.InvalidInputError, match="have changed"):
            model(batches(1)[0])


@pytest.mark.slow
def test_with_the_cluster_down_a_state_dict_waits_only_once(clusters, connect):
    ps = connect(2, timeout_s=0.5, deadline_s=3)
    model = nn.Sequential(*(nn.Embedding(3, 2) for _ in range(20)), nn.Linear(2, 1))
    swt.offload(model, ps)
    os.kill(pid := clusters[2].processes[1].pid, signal.SIGSTOP)
    try:
        start, state = time.monotonic(), model.state_dict()
        assert time.monotonic() - start < 20 * 0.5
    finally:
        os.kill(pid, signal.SIGCONT)
    assert state["20.bias"].equal(model[20].bias)
    with pytest.warns(UserWarning, match="lacks the rows"):
        torch.save(state, io.BytesIO())


@pytest.mark.slow
def test_importing_and_training_install_no_hook_in_pytorch():
    program = """
import torch, shardwell as sw, shardwell.torch as swt
from torch.nn.modules import module
with sw.connect_sync("local") as ps:
    model = swt.offload(torch.nn.Embedding(3, 2), ps)
    model(torch.arange(3)).sum().backward(), swt.TableOptimizer(model).step()
import sys
for home in (module, sys.modules["torch.optim.optimizer"]):
    hooks = {name: held for name, held in vars(home).items() if name.startswith("_global_")}
    assert hooks and not any(hooks.values()), hooks
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def two_embeddings():
    return nn.ModuleList([nn.Embedding(ROWS, DIM), nn.Embedding(ROWS, DIM)])


def test_a_new_weight_for_one_of_two_tied_modules_is_refused(local):
    ours, theirs = twins(local)
    with pytest.raises(sw.InvalidInputError, match="other modules share"):
        ours.history.weight = nn.Parameter(torch.zeros(ROWS, DIM))
    assert_same(ours, theirs, 0)


def test_a_tie_through_memory_is_refused_but_a_flat_buffer_is_not(local):
    model = two_embeddings()
    model[1].weight.data = model[0].weight.data
    with pytest.raises(sw.InvalidInputError, match="shares memory with"):
        swt.offload(model, local)
    assert not local.tables()
    as_vector(model := two_embeddings())
    expected = weights_of(model)
    swt.offload(model, local)
    with pytest.raises(sw.InvalidInputError, match="another table's memory"):
        model[1].weight.data = model[0].weight.data
    assert_same(model, expected, 0)


def test_frozen_modules_may_start_from_one_matrix(local):
    vectors = torch.rand(ROWS, DIM)
    model = nn.ModuleList(nn.Embedding.from_pretrained(vectors) for _ in range(2))
    assert all(module(torch.arange(ROWS)).equal(vectors) for module in swt.offload(model, local))


def test_a_shallow_copy_shares_its_table(local):
    for model in (pair := twins(local, sw.SGD(LR))):
        model.users = copy.copy(model.users)
    train_both(pair, lambda *both: train(*both, batches(3)))


def test_a_parametrization_survives_a_copy_and_materialize(local):
    def loop(model, optimizer):
        nn.utils.parametrize.register_parametrization(model.users, "weight", nn.Tanh())
        copies = copy.deepcopy(model), swt.materialize(model)
        train(model, optimizer, batches(2))
        with pytest.raises((RuntimeError, sw.InvalidInputError), match="parametrized"):
            pickle.dumps(model)
        outputs = [duplicate(batches(1)[0]) for duplicate in copies]
        nn.utils.parametrize.remove_parametrizations(model.users, "weight")
        return outputs

    train_both(twins(local, sw.SGD(LR)), loop)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("tool", ["script", "fx"])
def test_graph_tools_ask_for_materialize(local, tool):
    model = swt.offload(nn.Sequential(nn.Embedding(3, 2)), local)
    with pytest.raises(sw.InvalidInputError, match="materialize"):
        {"script": torch.jit.script, "fx": torch.fx.symbolic_trace}[tool](model)


def test_the_meta_device_is_refused_and_changes_nothing(local):
    ours, theirs = twins(local)
    by_type(ours)
    with pytest.raises(sw.InvalidInputError, match="meta device"):
        ours.to("meta")
    assert_same(ours, theirs, 0)


def test_beyond_the_limit_nothing_takes_the_weight_s_shape_from_a_step(local):
    ours, _ = twins(local, matrix_bytes_max=0)
    with pytest.raises(sw.InvalidInputError, match="matrix_bytes_max"):
        torch.zeros_like(ours.items.weight)


def test_beyond_the_limit_an_empty_table_is_reset_only_to_pytorch_s_distribution(local):
    def offloaded(**options):
        return swt.offload(nn.Embedding(9, 64, device="meta"), local, matrix_bytes_max=0, **options)

    with pytest.raises(sw.InvalidInputError, match=r"Normal\(std=1\)"):
        offloaded(prefix="a").reset_parameters()
    (module := offloaded(initializer=sw.Normal(std=1))).reset_parameters()
    assert 0.9 < module(torch.arange(99)).std() < 1.1
