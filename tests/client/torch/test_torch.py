"""Shardwell's modules against the same models on torch.nn."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import shardwell as sw
from support import needs
from support.groups import in_group
from support.shards import Shards, http

torch = needs.module("torch")
swt = needs.module("shardwell.torch")
nn = torch.nn
needs.module("torch.utils.checkpoint")
pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")
ROWS, DIM = 40, 4
KEYS = torch.tensor([0, -1, 2**63 - 1, -(2**63), *range(10**12, 10**12 + ROWS - 4)])


class Model(nn.Module):
    """It uses one module twice, and one table through two modules."""

    def __init__(self, single, bag, keys=None):
        super().__init__()
        torch.manual_seed(0)
        self.single, self.bag, self.head = single, bag, nn.Linear(DIM, 1)
        self.keys = torch.arange(ROWS) if keys is None else keys

    def forward(self, rows):
        ids = self.keys[rows]
        return (
            self.head(self.single(ids[:, 0]) * self.single(ids[:, 1]) + self.bag(ids))
            .square()
            .mean()
        )


def twins(ps, optimizer, *, shared=False, sparse=True, name=""):
    first, second = (
        ps.create_table(sw.SparseSpec(name + n, DIM, optimizer, sw.Normal(0, 1), s))
        for s, n in enumerate("ab")
    )
    ours = Model(swt.Embedding(first), swt.EmbeddingBag(first if shared else second), KEYS)
    single, bag = (
        kind.from_pretrained(torch.from_numpy(table.pull(KEYS)), freeze=False, sparse=sparse)
        for kind, table in ((nn.Embedding, first), (nn.EmbeddingBag, second))
    )
    bag.weight = single.weight if shared else bag.weight
    return ours, Model(single, bag)


def assert_same(ours, theirs):
    for name in ("single", "bag"):
        table = getattr(ours, name).table
        found = getattr(table, "table", table).pull(KEYS)
        assert_allclose(found, getattr(theirs, name).weight.detach(), rtol=1e-4, atol=1e-5)
    assert_allclose(ours.head.weight.detach(), theirs.head.weight.detach(), rtol=1e-4, atol=1e-5)


def batches(count, size=8):
    return torch.randint(ROWS, (count, size, 3), generator=torch.Generator().manual_seed(1))


@pytest.mark.slow
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("kind", ["SGD", "AdaGrad"])
def test_100_steps_with_accumulation_and_a_schedule(ps, kind, shared):
    ours, theirs = twins(ps, getattr(sw, kind)(0.05), shared=shared)
    stock = getattr(torch.optim, kind.replace("G", "g") if kind != "SGD" else kind)
    for model, optimizer in (
        (ours, swt.TableOptimizer(ours, stock(ours.parameters(), 0.05))),
        (theirs, stock(theirs.parameters(), 0.05)),
    ):
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 30, 0.5)
        for pair in batches(200).split(2):
            optimizer.zero_grad()
            for rows in pair:
                model(rows).backward()
            optimizer.step()
            schedule.step()
    assert_same(ours, theirs)


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize("norm", [None, 2.0, float("inf")])
def test_scaling_skips_and_clipping(connect, apart, norm):
    ours, theirs = twins(connect("local"), sw.SGD(0.1), sparse=False, shared=True)
    dense = torch.optim.SGD(ours.parameters(), 0.1)
    tables = swt.TableOptimizer(ours, None if apart else dense)
    norms = {}
    for model, optimizers, clip in (
        (ours, [dense, tables] if apart else [tables], tables.clip_grad_norm_),
        (
            theirs,
            [torch.optim.SGD(theirs.parameters(), 0.1)],
            lambda *a: nn.utils.clip_grad_norm_(theirs.parameters(), *a),
        ),
    ):
        scaler = torch.amp.GradScaler("cpu", init_scale=1024)
        for step, rows in enumerate(batches(12)):
            scaler.scale(model(rows) * (float("inf") if step in (3, 4) else 1)).backward()
            if norm:
                for optimizer in optimizers:
                    scaler.unscale_(optimizer)
                norms[model] = clip(0.05, norm)
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
            model.zero_grad()
        assert scaler.get_scale() == 256
    assert_same(ours, theirs)
    assert not norm or norms[ours] == pytest.approx(float(norms[theirs]), rel=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "sum"},
        {"mode": "mean", "padding_idx": 1},
        {"mode": "max"},
        {"mode": "sum", "padding_idx": 1, "include_last_offset": True},
    ],
)
@pytest.mark.parametrize("rows", [[3, 1, 3, 0, 1, 7], [1] * 6])
def test_bags_are_torch_s(connect, options, rows):
    table = connect("local").create_table(sw.SparseSpec("t", DIM, sw.SGD(1)))
    theirs = nn.EmbeddingBag.from_pretrained(
        torch.from_numpy(table.pull(KEYS)), freeze=False, **options
    )
    ours = swt.EmbeddingBag(
        table, **options | {"padding_idx": -1 if "padding_idx" in options else None}
    )
    offsets, results = torch.tensor([0, 2, 2, 6], dtype=torch.int32), []
    for bag, ids in ((ours, KEYS[rows]), (theirs, torch.tensor(rows, dtype=torch.int32))):
        weights = torch.linspace(1, 2, 6, requires_grad=True)
        pooled = bag(ids, offsets, weights if options["mode"] == "sum" else None)
        (pooled * torch.arange(DIM)).sum().backward()
        results.append((pooled, weights.grad))
    torch.testing.assert_close(*results)
    swt.TableOptimizer(ours).step()
    assert_allclose(table.pull(KEYS), (theirs.weight - theirs.weight.grad).detach(), atol=1e-6)
    assert table.contains([-1])[0] == ("padding_idx" not in options)


def test_frozen_unrecorded_and_zeroed_gradients_push_nothing(connect):
    table = connect("local").create_table(sw.SparseSpec("t", DIM, counts=sw.Counts()))
    model = nn.Sequential(swt.Embedding(table, padding_idx=0), nn.Linear(DIM, 1)).double()
    optimizer, ids = swt.TableOptimizer(model), torch.tensor([[5, 0], [5, 6]])
    with torch.no_grad():
        assert model[0](ids).dtype == torch.float64 and not model[0](ids)[0, 1].any()
        assert model[0](ids[:0]).shape == (0, 2, DIM)
    model(ids).sum().backward()
    model.zero_grad()
    optimizer.step()
    model[0].requires_grad_(False)
    model(ids).sum().backward()
    optimizer.step()
    assert table.stats().rows == 0
    model[0].requires_grad_(True)
    copy.deepcopy(model)(ids).sum().backward()
    model[0](ids, clicks=torch.tensor([[1], [0]])).sum().backward()
    (dense := torch.optim.SGD(model.parameters(), 0.1)).step()
    dense.zero_grad()
    optimizer.step()
    assert table.pull([5, 6, 0], counts=True)[:, :2].tolist() == [[2, 1], [1, 0], [0, 0]]


@pytest.mark.slow
def test_many_tables_take_one_pull_and_one_push_per_shard(connect, clusters):
    def requests():
        lines = http.get(f"{clusters[2].url}/metrics").text.splitlines()
        return sum(
            float(line.split()[-1])
            for line in lines
            if line.startswith('shardwell_request_seconds_count{operation="Pu')
        )

    ps = connect(2)
    model = nn.ModuleList(
        swt.Embedding(ps.create_table(sw.SparseSpec(f"t{n}", 1 + n, sw.SGD(1)))) for n in range(10)
    )
    optimizer, before, first = (
        swt.TableOptimizer(model),
        requests(),
        [each(KEYS).detach() for each in model],
    )
    assert requests() - before == 10
    swt.preload(dict.fromkeys(model, (KEYS[:5], KEYS[5:])))
    sum(each(part).sum() for each in model for part in KEYS.split(5)).backward()
    optimizer.step()
    assert requests() - before == 12
    torch.testing.assert_close([each(KEYS) + 1 for each in model], first)
    before = requests()
    for ids in swt.Prefetcher([KEYS] * 20, lambda ids: dict.fromkeys(model, ids), exact=False):
        sum(each(ids).sum() for each in model).backward()
        optimizer.step()
    assert requests() - before == 20 + 2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_prefetched_rows_lack_exactly_the_last_push(connect):
    table = connect(2).create_table(sw.SparseSpec("t", 1, sw.SGD(1), sw.Zeros()))
    module, seen = swt.Embedding(table), []
    optimizer = swt.TableOptimizer(module)
    loader = torch.utils.data.DataLoader([torch.tensor([1, 2])] * 6, num_workers=2)
    for _ in range(2):
        for ids in swt.Prefetcher(loader, lambda ids: {module: ids}, exact=False):
            (-(rows := module(ids)).sum()).backward()
            optimizer.step()
            seen.append(rows[0, 0].item())
    assert seen == [0, 0, 1, 2, 3, 4, 6, 6, 7, 8, 9, 10]
    with pytest.raises(sw.InvalidInputError, match="NaN"):
        for ids in swt.Prefetcher(loader, lambda ids: {module: ids}):
            (module(ids).sum() * np.nan).backward()
            optimizer.step()
    assert table.pull([1, 2]).tolist() == [[12], [12]]


@pytest.mark.slow
def test_one_checkpoint_resumes_to_the_same_bits_on_other_shards(connect, name):
    def start(where):
        model, _ = twins(ps := connect(where), sw.Adam(0.05))
        optimizer = swt.TableOptimizer(model, torch.optim.Adam(model.head.parameters()))
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 7])
        return ps, {"model": model, "optimizer": optimizer, "schedule": schedule}

    def train(some, model, optimizer, schedule):
        for rows in some:
            optimizer.zero_grad()
            model(rows).backward()
            optimizer.step()
            schedule.step()
        return model.single.table.digest(), model.bag.table.digest(), model.head.weight.tolist()

    (ps, first), (other, second) = start(2), start(3)
    train(batches(10)[:5], **first)
    swt.save(ps, name, first, metadata={"step": 5})
    assert swt.load(other, name, second) == {"step": 5}
    assert train(batches(10)[5:], **first) == train(batches(10)[5:], **second)
    assert list(ps.tables()) == list(other.tables()) == ["a", "b"]
    with pytest.raises(sw.InvalidInputError, match="no 'scaler'"):
        swt.load(ps, name, {"scaler": torch.amp.GradScaler("cpu")})


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sync", "half-async", "async", "geo"])
def test_dense_parameters_in_tables(connect, clusters, name, mode):
    _, theirs = twins(connect("local"), sw.SGD(0.02))
    start, every = copy.deepcopy(theirs), batches(30)

    def work(ps, member):
        with member.communicator(mode, steps_per_round=4) as communicator:
            specs = (
                sw.SparseSpec(n, DIM, sw.SGD(0.02), sw.Normal(0, 1), s) for s, n in enumerate("ab")
            )
            first, second = map(communicator.create_table, specs)
            model = Model(swt.Embedding(first), swt.EmbeddingBag(second), KEYS)
            model.head.load_state_dict(
                {n: each + member.rank for n, each in start.head.state_dict().items()}
            )
            optimizer = swt.TableOptimizer(model, sw.SGD(0.02), communicator=communicator)
            schedule = torch.optim.lr_scheduler.StepLR(optimizer, 10, 0.5)
            for rows in every:
                optimizer.zero_grad()
                model(rows[member.rank :: 2]).backward()
                optimizer.step()
                schedule.step()
            swt.save(ps, name, {"model": model, "optimizer": optimizer})
            saved = model(every[0]).item()
            model(every[1]).backward()
            optimizer.step()
            swt.load(ps, name, {"model": model, "optimizer": optimizer})
            assert model(every[0]).item() == saved < start(every[0]).item() / 2
            if mode == "sync":
                assert_same(model, theirs)
            return model.head.weight.detach()

    optimizer = torch.optim.SGD(theirs.parameters(), 0.02)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 10, 0.5)
    for rows in every:
        optimizer.zero_grad()
        theirs(rows).backward()
        optimizer.step()
        schedule.step()
    connect(2)
    assert_array_equal(*in_group(clusters[2].url, 2, work))


def test_nested_backward_passes_zeroing_in_place_and_later_groups(connect):
    table = connect("local").create_table(sw.SparseSpec("t", 1, sw.SGD(1), sw.Zeros()))
    module, late, ids = swt.Embedding(table), nn.Parameter(torch.zeros(1)), torch.arange(4)[:, None]
    optimizer = swt.TableOptimizer(module, torch.optim.SGD(module.parameters(), 1))
    optimizer.add_param_group({"params": [late]})
    module(ids[3]).sum().backward()
    module.zero_grad(set_to_none=False)
    inner = torch.utils.checkpoint.checkpoint(
        lambda x: x + module(ids[1]), module(ids[0]), use_reentrant=True
    )
    (inner + module(ids[2]) + late).sum().backward()
    optimizer.step()
    assert (table.pull(range(4))[:, 0].tolist(), late.item()) == ([-1, -1, -1, 0], -1)


def test_a_prefetcher_s_last_push_is_sent_when_the_client_closes(connect, clusters):
    table = connect(2).create_table(sw.SparseSpec("t", 1, sw.SGD(1), sw.Zeros()))
    with sw.connect_sync(clusters[2].url) as ps:
        module = swt.Embedding(ps.table("t"))
        optimizer, batches = (
            swt.TableOptimizer(module),
            iter(swt.Prefetcher([KEYS] * 5, lambda ids: {module: ids})),
        )
        for _ in range(3):
            module(next(batches)).sum().backward()
            optimizer.step()
    batches.close()
    assert table.pull([0]).tolist() == [[-3]]


@pytest.mark.slow
def test_a_write_token_saves_and_can_drop_nothing_else(tmp_path):
    for scope in ("write", "admin"):
        (tmp_path / scope).write_text(f"{scope}-token-0123456789")
    with (
        Shards(2, tmp_path / "store", [f"--tokens={tmp_path}"]) as shards,
        sw.connect_sync(shards.url, token="write-token-0123456789") as ps,
        sw.connect_sync(shards.url, token="admin-token-0123456789") as admin,
    ):
        objects = {"model": twins(ps, sw.SGD(1))[0]}
        swt.save(ps, "first", objects)
        swt.save(ps, "second", objects, base="first")
        with pytest.raises(sw.NotFoundError):
            swt.save(ps, "third", objects, base="absent")
        assert list(ps.tables()) == ["a", "b"] and ps.checkpoints()[-1].base == "first"
        swt.load(admin, "second", objects)
        ps.create_table(admin.create_table(sw.DenseSpec("_torch.other", (1,))).spec)
        ps.save("third", tables=["a", "_torch.other"])
        assert "_torch.other" in ps.tables()


def test_a_plain_load_and_save_do_not_pass_old_state_on(connect, name):
    objects = {"model": twins(ps := connect("local"), sw.SGD(1))[0]}
    swt.save(ps, name, objects)
    ps.load(name)
    assert list(ps.tables()) == ["a", "b"]
    ps.load(name, tables=list(ps.verify_checkpoint(name).tables))
    ps.save(name)
    with pytest.raises(sw.InvalidInputError, match="no PyTorch state"):
        swt.load(ps, name, objects)
