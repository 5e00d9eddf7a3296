"""`EmbeddingCollection` against the same features on torch.nn."""

import os
import signal

import numpy as np
import pytest
from numpy.testing import assert_allclose

import shardwell as sw
from support import needs
from support.devices import DEVICE
from support.groups import in_group
from support.shards import Shards, requests_seen

torch = needs.module("torch")
swt = needs.module("shardwell.torch")
nn = torch.nn
ROWS, BATCH = 30, 6
DIMS = {"users": 3, "items": 16, "tags": 9}
CUDA = pytest.param(DEVICE, marks=pytest.mark.cuda)
# By feature: its table, and a bag's mode.
FEATURES = {
    "user": ("users", None),
    "history": ("items", "mean"),
    "weighted": ("tags", "sum"),
    "item": ("items", None),
    "best": ("tags", "max"),
}


def collection(create_table, optimizer=None, prefix=""):
    specs = [
        sw.SparseSpec(prefix + name, dim, optimizer or sw.SGD(0.1), sw.Normal(0, 1), seed)
        for seed, (name, dim) in enumerate(DIMS.items())
    ]
    tables = dict(zip(DIMS, map(create_table, specs), strict=True))
    return swt.EmbeddingCollection(
        {
            name: swt.EmbeddingBag(tables[table], mode, padding_idx=0)
            if mode
            else swt.Embedding(tables[table], padding_idx=1 if name == "user" else None)
            for name, (table, mode) in FEATURES.items()
        }
    )


def rows_of(features):
    tables = {FEATURES[name][0]: module.table for name, module in features.items()}
    return {name: getattr(t, "table", t).pull(range(ROWS)) for name, t in tables.items()}


class Twin(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.rows = nn.ParameterDict({f"_{n}": torch.tensor(each) for n, each in rows.items()})

    def forward(self, ids, joined=False):
        found = {name: self._look_up(name, ids[name]) for name in FEATURES if name in ids}
        return torch.cat(list(found.values()), 1) if joined else found

    def _look_up(self, name, given):
        (table, mode), functional = FEATURES[name], nn.functional
        rows = self.rows[f"_{table}"]
        if mode is None:
            is_padding = (given == 1) & (name == "user")
            return functional.embedding(given, rows).masked_fill(is_padding[..., None], 0)
        ids, offsets, weights = (
            (*given, None)[:3] if isinstance(given, tuple) else (given, None, None)
        )
        options = {"mode": mode, "per_sample_weights": weights, "padding_idx": 0}
        return functional.embedding_bag(ids, rows, offsets, **options)


def batch(seed, device="cpu", dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)

    def ids(*shape):
        return torch.randint(ROWS, shape, generator=generator).to(device)

    def offsets():
        return torch.cat([ids(1) * 0, ids(BATCH - 1).sort().values % 15]).sort().values

    weights = torch.rand(14, generator=generator).to(device, dtype).requires_grad_()
    return {
        "best": ids(BATCH, 4),
        "item": ids(BATCH),
        "user": ids(BATCH).int(),
        "history": (ids(14), offsets()),
        "weighted": (ids(14), offsets(), weights),
    }


def loss_of(found):
    outputs = found.values() if isinstance(found, dict) else [found]
    return sum(
        (each.sin() * torch.linspace(1, 2, each.shape[-1]).to(each)).sum() for each in outputs
    )


def train(model, optimizer, batches, **options):
    seen = []
    for ids in batches:
        optimizer.zero_grad()
        seen.append(found := model(ids, **options))
        loss_of(found).backward()
        optimizer.step()
        seen.append(ids["weighted"][2].grad if "weighted" in ids else None)
    return seen


def assert_same_rows(ours, theirs):
    for name, rows in rows_of(ours).items():
        assert_allclose(rows, theirs.rows[f"_{name}"].detach().cpu(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])  # which takes the device path
@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_outputs_and_training_are_torch_s(ps, joined, dtype, device):
    ours = collection(ps.create_table, sw.AdaGrad(0.1, 1e-3))
    theirs = Twin(rows_of(ours))
    ours.to(device, dtype), theirs.to(device, dtype)
    results = [
        train(model, optimizer, [batch(seed, device, dtype) for seed in range(8)], joined=joined)
        for model, optimizer in (
            (ours, swt.TableOptimizer(ours)),
            (theirs, torch.optim.Adagrad(theirs.parameters(), 0.1, eps=1e-3)),
        )
    ]
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
    assert_same_rows(ours, theirs)


@pytest.mark.cuda
def test_the_device_gives_what_the_processor_does(connect):
    results = []
    for device in ("cpu", DEVICE):
        model = collection(connect("local").create_table).to(device)
        batches = [batch(seed, device) for seed in range(8)]
        results.append((train(model, swt.TableOptimizer(model), batches), rows_of(model)))
    torch.testing.assert_close(*results, check_device=False, rtol=1e-4, atol=1e-5)


def test_sequences_and_features_that_are_left_out_unused_or_frozen(connect):
    ours = collection(connect("local").create_table)
    theirs, ids = Twin(rows_of(ours)), batch(0)
    ids = {"item": ids["best"].reshape(2, 3, 4), "user": ids["user"], "best": ids["best"]}
    ours["user"].requires_grad_(False), theirs.rows["_users"].requires_grad_(False)
    for model, optimizer in (
        (ours, swt.TableOptimizer(ours)),
        (theirs, torch.optim.SGD(theirs.parameters(), 0.1)),
    ):
        found = model(ids)
        assert [each.requires_grad for each in found.values()] == [False, True, True]
        assert found["item"].shape == (2, 3, 4, 16)
        loss_of(found["item"]).backward()
        optimizer.step()
    assert_same_rows(ours, theirs)
    assert [ours[name].table.stats().rows for name in ("user", "best")] == [0, 0]


def test_it_is_one_autograd_node_and_one_request_each_way(connect, clusters):
    features = collection(connect(2).create_table)
    optimizer, before = swt.TableOptimizer(features), list(map(requests_seen, clusters[2].urls))
    found = features(batch(0))
    assert len({each.grad_fn for each in found.values()}) == 1
    loss_of(found).backward()
    optimizer.step()
    assert list(map(requests_seen, clusters[2].urls)) == [each + 2 for each in before]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo's own, at any break
def test_it_costs_a_compiled_model_one_graph_break(connect):
    features, head, graphs = collection(connect("local").create_table), nn.Linear(53, 1), []

    def model(ids, amounts):
        return head(amounts.cos() * features(ids, joined=True)).tanh()

    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    for seed in range(3):
        arguments = batch(seed), torch.rand(BATCH, 1)
        torch.testing.assert_close(compiled(*arguments), model(*arguments))
    assert len(graphs) == 2


@pytest.mark.slow
@pytest.mark.parametrize("where", ["local", 3])
def test_exact_prefetching_gives_the_bits_of_none(connect, where):
    def run(ps, wrap, prefix):
        features = collection(ps.create_table, sw.Adam(0.1), prefix)
        optimizer, seen = swt.TableOptimizer(features), []
        for step, ids in enumerate(wrap([batch(seed) for seed in range(30)], features)):
            loss_of(found := features(ids, joined=True)).backward()
            seen.append(found.tolist())
            if step % 5:  # else its gradient is added to the next one's
                optimizer.step()
                optimizer.zero_grad()
            if step == 7:
                features["user"].table.set(range(ROWS), np.ones((ROWS, 3)))
            if step == 12:  # a second step, on ids that were not announced
                train(features, optimizer, [batch(99)])
                optimizer.zero_grad()
        return seen, [module.table.digest() for module in features.values()]

    def prefetched(exact):
        return lambda batches, module: swt.Prefetcher(
            batches, lambda ids: {module: ids}, exact=exact
        )

    plain, ps = run(connect("local"), lambda batches, _: batches, ""), connect(where)
    assert run(ps, prefetched(True), "exact.") == plain != run(ps, prefetched(False), "stale.")


@pytest.mark.slow
@pytest.mark.parametrize("exact", [None, False, True])
@pytest.mark.parametrize("mode", ["sync", "half-async", "async", "geo"])
def test_it_trains_through_communicators(connect, clusters, mode, exact):
    connect(2)
    theirs = Twin(rows_of(collection(connect("local").create_table)))
    start = loss_of(theirs(batch(0))).item()

    def work(ps, member):
        with member.communicator(mode, steps_per_round=2) as communicator:
            features = collection(communicator.create_table, sw.SGD(0.02))
            batches = [batch(2 * step + member.rank) for step in range(10)]
            if exact is not None:
                batches = swt.Prefetcher(batches, lambda ids: {features: ids}, exact=exact)
            train(features, swt.TableOptimizer(features), batches)
            communicator.barrier()
            if mode == "sync" and exact is not False:
                assert_same_rows(features, theirs)
            return loss_of(features(batch(0))).item()

    optimizer = torch.optim.SGD(theirs.parameters(), 0.02)
    for step in range(10):
        optimizer.zero_grad()
        sum(loss_of(theirs(batch(2 * step + rank))) / 2 for rank in range(2)).backward()
        optimizer.step()
    first, second = in_group(clusters[2].url, 2, work)
    assert first == second < (start + loss_of(theirs(batch(0))).item()) / 2


@pytest.mark.slow
def test_a_lookup_goes_on_when_its_shard_restarts(tmp_path):
    with Shards(1, flags=[f"--data-dir={tmp_path}"]) as shards, sw.connect_sync(shards.url) as ps:
        features = collection(ps.create_table)
        train(features, swt.TableOptimizer(features), [batch(0)])
        before = features(batch(1))
        shards.restart(0)
        torch.testing.assert_close(features(batch(1)), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        ({"stranger": torch.tensor([1])}, {}, "no feature 'stranger'"),
        ({"user": torch.rand(BATCH)}, {}, "integers"),
        ({"user": [1, 2]}, {}, "'user': ids must be a tensor"),
        ({"history": (torch.arange(4), torch.tensor([0, 5]))}, {}, "'history': offsets"),
        ({"history": (torch.arange(4), torch.tensor([0, 3, 2]))}, {}, "'history': offsets"),
        ({"history": torch.arange(4)}, {}, "with offsets"),
        ({"user": torch.arange(BATCH + 1)}, {"joined": True}, "as many in every feature"),
        ({"user": None}, {"joined": True}, "also needs 'user'"),
    ],
)
def test_bad_input_names_its_feature(connect, change, options, cause):
    ids = {name: each for name, each in (batch(0) | change).items() if each is not None}
    with pytest.raises(sw.InvalidInputError, match=cause):
        collection(connect("local").create_table)(ids, **options)


@pytest.mark.slow
def test_a_lookup_on_a_suspended_shard_ends_within_the_deadline(clusters, connect, name):
    ps, ids = connect(2, timeout_s=0.5, deadline_s=3), torch.arange(8)
    module = swt.Embedding(ps.create_table(sw.SparseSpec(name, 4, sw.SGD())))
    before, shard = module(ids), clusters[2].processes[1]
    os.kill(shard.pid, signal.SIGSTOP)
    try:
        with pytest.raises(sw.UnavailableError, match="shard 1"):
            module(ids)
    finally:
        os.kill(shard.pid, signal.SIGCONT)
    assert torch.equal(module(ids.flip(0)), before.flip(0))
