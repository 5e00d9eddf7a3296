"""One line in and one line out: `offload`, `from_pretrained` and `materialize`."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shardwell as sw
from support import needs
from support.devices import DEVICE
from support.shards import Shards

torch = needs.module("torch")
swt = needs.module("shardwell.torch")
from support.twins import (  # noqa: E402
    DIM,
    ROWS,
    Scorer,
    assert_same,
    batches,
    optimizer_for,
    train,
    train_both,
    twins,
    weights_of,
)

nn = torch.nn
EXTREMES = [0, -1, 1, 2**63 - 1, -(2**63), 2**53 + 1, 2**32]


@pytest.fixture
def local():
    with sw.connect_sync("local") as ps:
        yield ps


def test_it_keeps_weights_ties_padding_and_frozen_state(ps):
    theirs = Scorer()
    theirs.users.weight.data[0] = 3  # PyTorch gives a padding row as it is, and never trains it
    theirs.again = theirs.users
    theirs.frozen = nn.Embedding.from_pretrained(torch.rand(5, 2)).eval()
    ours = swt.offload(copy.deepcopy(theirs), ps, optimizer=sw.AdaGrad(0.1, 1e-3))
    assert list(ps.tables()) == ["frozen", "items", "users"] and ours.again is ours.users
    assert not ours.frozen(torch.tensor([1])).requires_grad and not ours.frozen.training
    for model in (ours, theirs):
        train(model, optimizer := optimizer_for(model), batches(20))
        model.history.requires_grad_(False)  # and so the module that it is tied to
        train(model, optimizer, batches(2))
    assert_same(ours, theirs)
    assert ours(torch.tensor([EXTREMES[3:6]])).isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("device", ["cpu", pytest.param(DEVICE, marks=pytest.mark.cuda)])
def test_device_and_dtype_are_kept_on_the_way_in_and_out(local, device, dtype):
    theirs, some = Scorer().to(device, dtype), batches(4).to(device)
    theirs.users.weight.data[0] = 3
    ours, _ = twins(local, sw.SGD(0.1), theirs)
    for model, own in ((ours, swt.Prefetcher(some, ours.ids_of, exact=True)), (theirs, some)):
        train(model, optimizer_for(model, torch.optim.SGD), own)
    ours.users.missing = ours.items.missing = ours.history.missing = "zeros"
    tolerance = 0.1 if dtype is torch.bfloat16 else 1e-4  # a table adds in float32
    found = [each(some[0]) for each in (ours, swt.materialize(ours))]
    torch.testing.assert_close(found, [theirs(some[0])] * 2, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    "hold", [lambda m: [m], lambda m: {"a": m}, lambda m: ([("w", m.weight)],)]
)
def test_a_plain_container_still_holds_the_live_module(local, hold):
    model = Scorer()
    model.fields = hold(model.users)
    swt.offload(model, local)
    assert repr(model.fields) == repr(hold(model.users)) and "'users'" in repr(model.fields)


def test_a_materialized_module_keeps_the_attributes_that_models_read(local):
    live = swt.offload(nn.Embedding(6, 4, padding_idx=2), local, initializer=sw.Zeros())
    plain = swt.materialize(live)
    assert (plain.num_embeddings, plain.embedding_dim, plain.padding_idx) == (6, 4, 2)


def test_it_never_overwrites_a_trained_table(ps):
    first = swt.offload(Scorer(), ps)
    train(first, swt.TableOptimizer(first), batches(2))
    trained, grown = weights_of(first), nn.Module()
    for name, module in [("extra", nn.Embedding(3, 2)), *Scorer().named_children()]:
        grown.add_module(name, module)
    with torch.device("meta"):
        weightless = Scorer()
    for model in (grown, weightless):
        model.head = first.head
        found = weights_of(swt.offload(model, ps))
        assert_same({key: found[key] for key in trained}, trained, 0)
        with pytest.raises(sw.ConflictError, match="resume=True"):
            train(model.users, swt.TableOptimizer(model), batches(1))
        assert_same(weights_of(first), trained, 0)
    with pytest.raises(sw.ShardwellError, match="optimizer"):
        swt.offload(model := Scorer(), ps, optimizer=sw.Adam())
    assert type(model.users) is nn.Embedding


@pytest.mark.parametrize("way", ["resume", "load", "load_state_dict"])
def test_rows_that_are_there_are_trained_after_resume_or_a_load(connect, name, way):
    ps, theirs = connect("local"), Scorer()
    state = copy.deepcopy(swt.offload(Scorer(), ps, optimizer=sw.SGD(0.1)).state_dict())
    ps.save(name)
    ours = swt.offload(Scorer(), ps, optimizer=sw.SGD(0.1), resume=way == "resume")
    if way != "resume":
        nn.init.zeros_(ours.items.weight)  # which must reach neither the table nor the result
        assert table_rows(ours.items).equal(theirs.items.weight)
        ps.load(name) if way == "load" else ours.load_state_dict(state)
    train_both((ours, theirs), lambda *both: train(*both, batches(3)))


def table_rows(module):
    return torch.from_numpy(module.table.pull(range(module.num_embeddings)))


def test_tables_sets_spec_fields_by_pattern(local):
    counts, rule = sw.Counts(max_idle=30), sw.SGD(0.5)
    tables = {"*": {"optimizer": rule}, "user*": {"counts": counts, "dtype": "float16"}}
    for bad in ({"absent": {}}, {"users": {"dim": 3}}, {"users": {"dtype": "int4"}}, {"users": 1}):
        with pytest.raises(sw.InvalidInputError):
            swt.offload(Scorer(), local, tables=bad)
    assert not local.tables()
    model = swt.offload(Scorer(), local, tables=tables)
    users, items = model.users.table.spec, model.items.table.spec
    assert (users.counts, users.dtype, users.optimizer) == (counts, "float16", rule)
    assert (items.counts, items.dtype, items.optimizer) == (None, "float32", rule)
    optimizer = swt.TableOptimizer(model)
    (
        model.users(torch.tensor([3, 3])).sum() + model.users(torch.tensor([3]), shows=0)
    ).sum().backward()
    optimizer.step()
    assert model.users.table.pull([3], counts=True)[0, 0] == 2
    assert model.users.table.shrink(min_score=1e-3) == ROWS - 1


def test_an_unseen_id_is_evaluated_as_it_is_exported(local):
    model, unseen = swt.offload(nn.Sequential(nn.Embedding(3, 2)), local), torch.tensor([12345])
    swt.TableOptimizer(model)
    with torch.no_grad():
        assert model(unseen).all()
        assert (
            model.eval()(unseen).equal(swt.materialize(model)(unseen)) and not model(unseen).any()
        )
    assert model(unseen).all()
    with torch.no_grad():
        assert model.requires_grad_(False)(unseen).all()
        model.requires_grad_(True)[0].missing = "initial"
        assert model(unseen).all()


def test_trainers_that_know_nothing_of_each_other_get_one_model_s_rows(connect):
    def start(number):
        module = nn.Embedding.from_pretrained(torch.full((5000, DIM), float(number)))
        return swt.offload(module, clients[number])(torch.arange(5000)).unique().tolist()

    clients = [connect(2) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(start, range(4))
    assert len(first) == 1 and others == [first] * 3 and list(clients[0].tables()) == ["embedding"]


def test_a_write_token_is_enough(tmp_path):
    (tmp_path / "admin").write_text("admin-token-0123456789")
    (tmp_path / "write").write_text(token := "write-token-0123456789")
    with (
        Shards(1, flags=[f"--tokens={tmp_path}"]) as shards,
        sw.connect_sync(shards.url, token=token) as ps,
    ):
        assert_same(*twins(ps), 0)


class Scaled(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


def changed(change):
    change(module := nn.Embedding(ROWS, 2))
    return module


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Embedding(ROWS, 2, max_norm=1),
        lambda: nn.EmbeddingBag(ROWS, 2, max_norm=1, norm_type=1),
        lambda: nn.Embedding(ROWS, 2, scale_grad_by_freq=True),
        lambda: Scaled(ROWS, 2),
        lambda: changed(lambda own: own.register_forward_hook(lambda *call: 3 * call[-1])),
        lambda: changed(lambda own: own.register_forward_pre_hook(lambda _, ids: ids[0] // 2)),
        lambda: changed(lambda own: own.weight.register_hook(abs)),
    ],
)
@pytest.mark.parametrize("limit", [0, 2**20])
def test_options_subclasses_and_hooks_work_as_in_pytorch(local, build, limit):
    pair = [torch.manual_seed(0) and nn.Sequential(build()) for _ in range(2)]
    swt.offload(pair[0], local, optimizer=sw.SGD(0.1), matrix_bytes_max=limit)
    assert isinstance(pair[0][0], type(pair[1][0]))
    train_both(pair, lambda *both: train(*both, batches(4)))


def test_what_a_table_cannot_be_is_refused_by_name(local):
    odd = changed(nn.utils.parametrizations.weight_norm)
    model = nn.ModuleDict({"plain": nn.Embedding(3, 2), "odd": odd, "tied": nn.Linear(2, 3)})
    model["tied"].weight = model["plain"].weight
    with pytest.raises(sw.InvalidInputError, match=r"keep=\['odd'\]"):
        swt.offload(model, local)
    with pytest.raises(sw.InvalidInputError, match=r"shares its weight with 'tied.weight'"):
        swt.offload(model, local, keep=["odd"], matrix_bytes_max=8)
    assert not local.tables() and type(model["plain"]) is nn.Embedding
    swt.offload(model, local, keep=["odd"])
    assert list(local.tables()) == ["plain"] and model["odd"] is odd


def test_weights_that_are_refused_leave_no_table(local):
    module = nn.Embedding.from_pretrained(torch.tensor([[1], [torch.nan]]))
    with pytest.raises(sw.InvalidInputError, match=r"module '0'.*NaN"):
        swt.offload(nn.Sequential(module), local)
    assert not local.tables()


@pytest.mark.parametrize("padding", [None, 1, -1])
@pytest.mark.parametrize("kind", ["Embedding", "EmbeddingBag"])
def test_from_pretrained_is_torch_s(local, kind, padding):
    table, rows = local.create_table(sw.SparseSpec("t", DIM, sw.SGD(1))), torch.randn(ROWS, DIM)
    assert not getattr(swt, kind).from_pretrained(table, rows).anchor.requires_grad
    options, ids = {"freeze": False, "padding_idx": padding}, torch.arange(ROWS).view(-1, 2)
    ours = getattr(swt, kind).from_pretrained(table, nn.Parameter(rows + 1), **options)
    theirs = getattr(nn, kind).from_pretrained(rows, **options)  # which the table has kept
    train(ours, swt.TableOptimizer(ours), [ids] * 2)
    train(theirs, torch.optim.SGD(theirs.parameters(), 1), [ids] * 2)
    torch.testing.assert_close(ours(ids), theirs(ids))


@pytest.mark.parametrize("form", [list, tuple, np.array, lambda ids: np.array(ids, object)])
@pytest.mark.parametrize("slot", [None, "word"])
def test_from_pretrained_hashes_strings_as_datasets_do(local, form, slot):
    table, words = local.create_table(sw.SparseSpec("t", 2)), ["ada", "12", "Ünï"]
    module = swt.Embedding.from_pretrained(table, rows := torch.rand(3, 2), form(words), slot=slot)
    assert module(torch.from_numpy(sw.hash_ids(slot or "t", words))).equal(rows)


def test_from_pretrained_takes_any_int64_id_and_checks_shapes(local):
    table, ids = local.create_table(sw.SparseSpec("t", 2)), torch.tensor(EXTREMES)
    with pytest.raises(sw.InvalidInputError, match="shape"):
        swt.Embedding.from_pretrained(table, torch.rand(3, 2), ids)
    assert swt.Embedding.from_pretrained(table, rows := torch.rand(7, 2), ids)(ids).equal(rows)


def test_missing_and_padding_may_change_and_differ_on_one_table(local):
    table, ids = local.create_table(sw.SparseSpec("t", 1)), torch.tensor([1, 2])
    table.set([1], [[5]])
    first, zeros = table.pull([2]).item(), swt.Embedding(table, missing="zeros")
    features = swt.EmbeddingCollection({"a": zeros, "b": swt.Embedding(table)})

    def found():
        return features({"a": ids, "b": ids}, joined=True).T.tolist()

    assert found() == [[5, 0], [5, first]] and first
    features["a"].missing, features["b"].padding_idx = "initial", 1
    assert found() == [[5, first], [0, first]] and zeros(ids)[1] == first


class Everything(nn.Module):
    """Each kind of lookup, on two tables."""

    def __init__(self, ps):
        super().__init__()
        torch.manual_seed(0)
        users, items = (ps.create_table(sw.SparseSpec(name, DIM)) for name in ("users", "items"))
        for table in (users, items):
            table.set(keys := [*EXTREMES, *range(5, 40, 2)], torch.randn(len(keys), DIM))
        options = {"missing": "zeros", "padding_idx": -1}
        self.features = swt.EmbeddingCollection(
            {"user": swt.Embedding(users, **options)}
            | {mode: swt.EmbeddingBag(items, mode, **options) for mode in ("sum", "mean", "max")}
        )
        self.best = swt.EmbeddingBag(items, "max", **options)
        self.ended = swt.EmbeddingBag(users, "sum", include_last_offset=True, missing="zeros")
        self.head = nn.Linear(6 * DIM, 2)

    def forward(self, users, pairs, ids, edges, weights):
        bags = ids, edges[:-1]
        swt.preload({self.best: pairs})
        given = {"user": users, "sum": (*bags, weights), "mean": bags, "max": bags}
        found = [self.features(given, joined=True), self.best(pairs), self.ended(ids, edges)]
        return self.head(torch.cat(found, 1))


def inputs(seed, batch):
    random = np.random.default_rng(seed)
    known = np.array([*EXTREMES, *range(40), 2**53, 2**63 - 2, -2, -1, -1, -1])
    edges = np.cumsum([0, *random.integers(0, 4, batch)])
    arrays = [random.choice(known, shape) for shape in (batch, (batch, 2), edges[-1])]
    return tuple(map(torch.from_numpy, (*arrays, edges, random.random(edges[-1], np.float32))))


def free_sizes(given):
    return tuple({0: torch.export.Dim.DYNAMIC} for _ in given)


def rows_for(model, users, pairs, ids, *_):
    given = {"features.user": users, "best": pairs, "ended": ids}
    given |= {f"features.{mode}": ids for mode in ("sum", "mean", "max")}
    return {
        name: torch.from_numpy(model.get_submodule(name).table.pull(own, missing="zeros"))
        for name, own in given.items()
    }


@pytest.mark.slow
@torch.no_grad()
def test_a_materialized_model_needs_no_cluster_and_exports():
    with sw.connect_sync("local") as ps:
        live = Everything(ps).eval()
        cases = [inputs(seed, 2 + 3 * seed) for seed in range(1, 12)]
        expected, rows = [live(*each) for each in cases], [rows_for(live, *each) for each in cases]
        plain, dense = swt.materialize(live), swt.materialize(live, rows_as_inputs=True)
    assert not any(each.training for each in (*plain.modules(), dense) if each._parameters)
    assert sum(each.numel() for each in dense.parameters()) == 6 * DIM * 2 + 2
    torch.save(plain.state_dict(), io.BytesIO())
    exported = torch.export.export(plain, cases[0], dynamic_shapes=free_sizes(cases[0])).module()
    for given, own, scores in zip(cases, rows, expected, strict=True):
        torch.testing.assert_close([plain(*given), exported(*given)], [scores] * 2)
        torch.testing.assert_close(dense(own, *given), scores)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.filterwarnings("ignore:# The axis name")
@pytest.mark.parametrize("rows_as_inputs", [False, True])
def test_onnx_runtime_gives_the_live_model_s_scores(local, rows_as_inputs):
    runtime, _ = needs.module("onnxruntime"), needs.module("onnxscript")
    live = Everything(local).eval()

    def arguments(given):
        return (rows_for(live, *given), *given) if rows_as_inputs else given

    example, sizes = arguments(inputs(0, 7)), torch.export.ShapesCollection()
    for each in torch.utils._pytree.tree_leaves(example):
        sizes[each] = {0: torch.export.Dim.DYNAMIC}
    plain = swt.materialize(live, rows_as_inputs=rows_as_inputs)
    program = torch.onnx.export(torch.export.export(plain, example, dynamic_shapes=sizes))
    session = runtime.InferenceSession(program.model_proto.SerializeToString())
    empty = (*inputs(0, 2)[:2], torch.empty(0).long(), torch.zeros(3).long(), torch.empty(0))
    for given in [*(inputs(seed, seed) for seed in range(1, 20)), empty]:
        flat = torch.utils._pytree.tree_leaves(arguments(given))
        feed = {
            own.name: each.numpy() for own, each in zip(session.get_inputs(), flat, strict=True)
        }
        torch.testing.assert_close(torch.from_numpy(session.run(None, feed)[0]), live(*given))


@pytest.mark.parametrize("count", [0, 1, 2, 3, 7, 8, 9, 70_000])
def test_every_row_is_found_whatever_their_number(connect, count):
    table = connect(2).create_table(sw.SparseSpec("t", 1, counts=sw.Counts()))
    keys = torch.randint(-(2**62), 2**62, (count,), generator=torch.Generator().manual_seed(0)) * 2
    table.set(keys, rows := torch.arange(1.0, count + 1)[:, None])
    plain = swt.materialize(swt.Embedding(table, missing="zeros"))
    assert plain(keys).equal(rows) and not plain(torch.cat([keys + 1, torch.zeros(1).long()])).any()


def test_a_materialized_copy_keeps_its_rows_and_trains_as_the_twin_does(local):
    theirs = Scorer()
    theirs.users.weight.data[0] = 3
    ours, _ = twins(local, model=theirs)
    plain = swt.materialize(torch.compile(ours, backend="eager"))
    train(ours, optimizer_for(ours), batches(2))
    for model in (plain, theirs):
        train(model, optimizer_for(model), batches(5))
    torch.testing.assert_close(plain(ids := batches(1, 50)[0]), theirs(ids))


def test_what_materializing_or_a_collection_would_drop_is_refused(local):
    class Doubled(swt.Embedding):
        def forward(self, ids):
            return 2 * super().forward(ids)

    table = local.create_table(sw.SparseSpec("t", 2))
    (hooked := swt.Embedding(table)).register_forward_hook(lambda *call: 2 * call[-1])
    for module, cause in ((Doubled(table), "a forward of its own"), (hooked, "a hook")):
        with pytest.raises(sw.InvalidInputError, match=f"module '0' has {cause}"):
            swt.materialize(nn.Sequential(module))
    with pytest.raises(sw.InvalidInputError, match="own forward"):
        swt.EmbeddingCollection({"a": Doubled(table)})


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("tracer", ["jit", "export", "strict", "make_fx", "symbolic"])
@pytest.mark.parametrize("kind", ["single", "bag", "collection"])
def test_tracing_a_live_module_raises(local, tracer, kind):
    from torch.fx.experimental.proxy_tensor import make_fx

    if tracer == "jit" and torch.__version__ >= "2.16":
        pytest.skip("left out: this PyTorch no longer has torch.jit.trace")
    table, ids = local.create_table(sw.SparseSpec("t", 2)), torch.tensor([[1, 2]])
    module = swt.Embedding(table) if kind == "single" else swt.EmbeddingBag(table)
    if kind == "collection":
        module, ids = swt.EmbeddingCollection({"a": module}), {"a": ids}
    module = nn.Sequential(module)
    trace = {
        "jit": lambda: torch.jit.trace(module, (ids,), strict=False),
        "export": lambda: torch.export.export(module, (ids,)),
        "strict": lambda: torch.export.export(module, (ids,), strict=True),
        "make_fx": lambda: make_fx(module)(ids),
        "symbolic": lambda: torch.fx.symbolic_trace(module),
    }[tracer]
    with pytest.raises(
        Exception, match="materialize|mapping" if tracer == "symbolic" else "materialize"
    ):
        trace()
