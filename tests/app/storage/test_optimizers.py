"""Every optimizer against an independent model: PyTorch where it has one, else plain NumPy."""

import numpy as np
import pytest

import shardwell as sw
from shardwell.rows.rules import Updater, UpdateTarget
from shardwell.rows.slab import KEY_WORDS, descriptor_of
from support import needs

DIM, KEYS, STEPS = 5, 12, 60
EXTRAS = [{}, {"weight_decay": 0.1}, {"clip_value": 0.5}, {"weight_decay": 0.1, "clip_value": 0.5}]
TORCH = [
    (sw.SGD, {}, "SGD", {}),
    (sw.AdaGrad, {}, "Adagrad", {}),
    (sw.AdaGrad, {"initial_accumulator": 0.3}, "Adagrad", {"initial_accumulator_value": 0.3}),
    (sw.Adam, {}, "Adam", {}),
    (sw.Adam, {"betas": (0.5, 0.9), "eps": 0.1}, "Adam", {"betas": (0.5, 0.9), "eps": 0.1}),
]


def torch_stepper(torch, parameters, kind, options, extras):
    decay = extras.get("weight_decay", 0)
    optimizer = getattr(torch.optim, kind)(parameters, lr=0.1, weight_decay=decay, **options)

    def step(lr):
        if "clip_value" in extras:
            torch.nn.utils.clip_grad_value_(parameters, extras["clip_value"])
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
        optimizer.zero_grad()

    return step


@pytest.mark.parametrize("extras", EXTRAS, ids=str)
@pytest.mark.parametrize(("ours", "our_options", "theirs", "their_options"), TORCH)
def test_sparse_rows_follow_pytorch(connect, rng, ours, our_options, theirs, their_options, extras):
    torch = needs.module("torch")
    spec = sw.SparseSpec("t", DIM, ours(lr=0.1, **our_options, **extras), sw.Normal(0, 1))
    table = connect("local").create_table(spec)
    # A parameter per row: PyTorch then skips untouched rows and counts steps per row.
    rows = [torch.nn.Parameter(torch.from_numpy(row)) for row in table.pull(np.arange(KEYS))]
    step = torch_stepper(torch, rows, theirs, their_options, extras)
    for number in range(STEPS):
        keys, grads = rng.integers(KEYS, size=6), rng.normal(size=(6, DIM)).astype("f4")
        lr = 0.02 if number % 3 == 0 else None
        table.push(keys, grads, lr=lr)
        (torch.stack([rows[key] for key in keys]) * torch.from_numpy(grads)).sum().backward()
        step(lr or 0.1)
    expected = torch.stack(rows).detach().numpy()
    np.testing.assert_allclose(table.pull(np.arange(KEYS)), expected, rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize(("ours", "our_options", "theirs", "their_options"), TORCH)
def test_dense_tables_follow_pytorch(connect, rng, ours, our_options, theirs, their_options):
    torch = needs.module("torch")
    optimizer = ours(lr=0.1, **our_options, **EXTRAS[-1])
    table = connect(3).create_table(sw.DenseSpec("t", (13, 17), optimizer, sw.Normal(0, 1)))
    weights = torch.nn.Parameter(torch.from_numpy(table.pull()))
    step = torch_stepper(torch, [weights], theirs, their_options, EXTRAS[-1])
    for number in range(STEPS):
        if number == STEPS // 2:
            table.configure(lr=0.01)
        weights.grad = torch.from_numpy(rng.normal(size=(13, 17)).astype("f4"))
        table.push(weights.grad.numpy())
        step(0.1 if number < STEPS // 2 else 0.01)
    np.testing.assert_allclose(table.pull(), weights.detach().numpy(), rtol=1e-5, atol=2e-6)


def row_wise_adagrad(o, w, g, state):
    state["sum"] = state.get("sum", o.initial_accumulator) + np.mean(g**2)
    return w - o.lr * g / (np.sqrt(state["sum"]) + o.eps)


def ftrl(o, w, g, state):
    n = state.get("n", 0)
    sigma = (np.sqrt(n + g**2) - np.sqrt(n)) / o.lr
    z = state["z"] = state.get("z", 0) + g - sigma * w
    n = state["n"] = n + g**2
    proximal = -(z - np.sign(z) * o.l1) / ((o.beta + np.sqrt(n)) / o.lr + o.l2)
    return np.where(np.abs(z) <= o.l1, 0, proximal)


@pytest.mark.parametrize(
    ("optimizer", "model"),
    [
        *[(sw.RowWiseAdaGrad(0.1, **extras), row_wise_adagrad) for extras in EXTRAS],
        (sw.RowWiseAdaGrad(0.1, eps=0.5, initial_accumulator=2), row_wise_adagrad),
        *[(sw.Ftrl(0.1, l1=1.5, l2=0.3, **extras), ftrl) for extras in EXTRAS],
        (sw.Ftrl(0.1, beta=0), ftrl),
        (sw.Sum(), lambda o, w, g, state: w + g),
    ],
)
def test_other_optimizers_follow_a_numpy_model(connect, rng, optimizer, model):
    table = connect("local").create_table(sw.SparseSpec("t", DIM, optimizer, sw.Normal(0, 1)))
    expected = table.pull(np.arange(KEYS)).astype(np.float64)
    states = [{} for _ in range(KEYS)]
    clip, decay = getattr(optimizer, "clip_value", None), getattr(optimizer, "weight_decay", 0)
    for _ in range(STEPS):
        keys, grads = rng.integers(KEYS, size=6), rng.normal(size=(6, DIM)).astype("f4")
        table.push(keys, grads)
        for key in set(keys):
            grad = grads[keys == key].sum(0, dtype=np.float64)
            grad = (np.clip(grad, -clip, clip) if clip else grad) + decay * expected[key]
            expected[key] = model(optimizer, expected[key], grad, states[key])
    np.testing.assert_allclose(table.pull(np.arange(KEYS)), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "optimizer", [sw.SGD(), sw.AdaGrad(), sw.RowWiseAdaGrad(), sw.Adam(), sw.Ftrl(beta=0)], ids=repr
)
def test_a_zero_or_tiny_gradient_leaves_weights_finite(connect, optimizer):
    table = connect("local").create_table(sw.SparseSpec("t", 2, optimizer))
    table.push([1, 2], [[0, 0], [1e-30, 0]])
    assert np.isfinite(table.pull([1, 2])).all()


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.5, 0.99999), (0.0, 0.0)])
def test_adam_corrects_the_bias_of_any_step_count(betas):
    steps = np.array([1, 2, 2.5, 1000, 39_999, 40_000, 40_001, 1 << 24])
    rows = np.zeros((steps.size, KEY_WORDS + 4), np.float32)  # a weight, two moments and the count
    rows[:, -1], descriptor = steps - 1, descriptor_of(rows)
    target = UpdateTarget(
        descriptor.ctypes.data, sw.Adam(lr=1, betas=betas, eps=1e-20), 0, range(1, 4)
    )
    grads = np.ones(steps.size, np.float32)
    Updater([target], np.array([1])).run(np.array([steps.size]), np.arange(steps.size), grads)
    mean, square = ((1 - beta) / (1 - beta**steps) for beta in betas)
    np.testing.assert_allclose(rows[:, KEY_WORDS], -mean / np.sqrt(square), rtol=5e-7)
