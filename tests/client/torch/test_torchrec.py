"""TorchRec's collection on tables, beside the one on its own weights."""

import copy
import runpy
import warnings
from functools import partial
from types import SimpleNamespace

import pytest

import shardwell as sw
from support import needs
from support.shards import ROOT

torch = needs.module("torch")
swt = needs.module("shardwell.torch")
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def torchrec():
    with warnings.catch_warnings(action="ignore"):
        return needs.module("torchrec")


@pytest.fixture(scope="module")
def stand_in(torchrec):
    return needs.module("shardwell.torch.torchrec").EmbeddingBagCollection


@pytest.fixture(scope="module")
def example(torchrec):
    with warnings.catch_warnings(action="ignore"):
        return SimpleNamespace(**runpy.run_path(ROOT / "examples/with_torchrec.py"))


def configs(torchrec, pooling="SUM", **options):
    config = partial(torchrec.EmbeddingBagConfig, 20, **options)
    return [
        config(4, "goods", feature_names=["seen", "bought"]),
        config(8, "users"),
        config(2, "more", feature_names=["seen"], pooling=torchrec.PoolingType[pooling]),
    ]


def batch(torchrec, seed, has_distinct_bags=False):
    torch.manual_seed(seed)
    keys, options = ["bought", "unused", "users", "seen"], {}
    sizes = [2, 5, 3, 4] if has_distinct_bags else [5] * 4
    if has_distinct_bags:
        options["stride_per_key_per_rank"] = [[size] for size in sizes]
        options["inverse_indices"] = keys, torch.stack([torch.randint(n, (5,)) for n in sizes])
    count = int((lengths := torch.randint(4, (sum(sizes),), dtype=torch.int32)).sum())
    ids, weights = torch.randint(20, (count,)), torch.rand(count)
    return torchrec.KeyedJaggedTensor(keys, ids, weights, lengths, **options)


def doubled(_, __, output):
    output.values().mul_(2)


@pytest.mark.parametrize("has_distinct_bags", [False, True])
@pytest.mark.parametrize("kind", ["mean", "weighted", "hooked"])
def test_outputs_and_training_are_torchrec_s(connect, torchrec, stand_in, kind, has_distinct_bags):
    def own():
        torch.manual_seed(0)
        tables = configs(torchrec, "MEAN" if kind == "mean" else "SUM")
        module = torchrec.EmbeddingBagCollection(tables, kind == "weighted")
        if kind == "hooked":
            module.register_forward_hook(doubled)
        return module

    ours, theirs = swt.offload(own(), connect("local"), optimizer=sw.SGD(0.1)), own()
    assert isinstance(ours, stand_in) and isinstance(ours, torchrec.EmbeddingBagCollection)
    pairs = (ours, swt.TableOptimizer(ours)), (theirs, torch.optim.SGD(theirs.parameters(), 0.1))
    for seed in range(5):
        outputs = []
        for model, optimizer in pairs:
            optimizer.zero_grad()
            outputs.append(found := model(batch(torchrec, seed, has_distinct_bags)))
            found.values().sin().sum().backward()
            optimizer.step()
        assert isinstance(outputs[0], torchrec.KeyedTensor) and outputs[0].keys() == found.keys()
        torch.testing.assert_close(outputs[0].to_dict(), found.to_dict())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    features = batch(torchrec, 9, has_distinct_bags)
    swt.preload({ours.collection: ours.ids(features)})
    for plain in (swt.materialize(ours.eval()), copy.deepcopy(ours)):
        torch.testing.assert_close(plain(features).values(), theirs(features).values())


def test_a_reset_gives_torchrec_s_rows(connect, torchrec):
    theirs = torchrec.EmbeddingBagCollection(configs(torchrec))
    ours = swt.offload(copy.deepcopy(theirs), connect("local"))
    for model in (ours, theirs):
        torch.manual_seed(5)
        model.reset_parameters()
    features = batch(torchrec, 0)
    torch.testing.assert_close(ours(features).values(), theirs(features).values())


def test_it_loads_the_state_that_earlier_releases_stored_by_feature(connect, torchrec, stand_in):
    model = torch.nn.Sequential(stand_in(configs(torchrec), connect("local")))
    loaded = model.load_state_dict({f"0.collection.{n}.anchor": torch.zeros(1) for n in range(4)})
    assert loaded == ([], [])


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_clipping_optimizer_gives_torchrec_s_rows(connect, torchrec, is_inside):
    from torchrec.optim import GradientClipping, GradientClippingOptimizer, KeyedOptimizerWrapper

    def clipping(model, make_inner=partial(torch.optim.SGD, lr=0.1)):  # noqa: B008
        keyed = KeyedOptimizerWrapper(dict(model.named_parameters()), make_inner)
        return GradientClippingOptimizer(keyed, GradientClipping.NORM, max_gradient=0.5)

    theirs = torchrec.EmbeddingBagCollection(configs(torchrec))
    ours = swt.offload(copy.deepcopy(theirs), connect("local"), optimizer=sw.SGD(0.1))
    if is_inside:
        our_optimizer = swt.TableOptimizer(ours, clipping(ours))
    else:
        our_optimizer = clipping(ours, lambda _: swt.TableOptimizer(ours))
    for model, optimizer in ((ours, our_optimizer), (theirs, clipping(theirs))):
        for seed in range(3):
            optimizer.zero_grad()
            model(batch(torchrec, seed)).values().sin().sum().backward()
            optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_half_precision_tables_give_float32(connect, torchrec):
    theirs = torchrec.EmbeddingBagCollection(configs(torchrec, data_type=torchrec.DataType.FP16))
    expected = theirs(features := batch(torchrec, 0)).values()
    found = swt.offload(theirs, connect("local"))(features).values()
    torch.testing.assert_close(found, expected, rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("is_offloaded", [False, True])
def test_rows_start_in_the_range_of_their_config(connect, torchrec, stand_in, is_offloaded):
    def build(**options):
        tables = configs(torchrec, **options)
        if is_offloaded:
            return swt.offload(torchrec.EmbeddingBagCollection(tables, device="meta"), ps)
        return stand_in(tables, ps)

    ps = connect("local")
    with pytest.raises(sw.InvalidInputError, match="'goods' has an init_fn"):
        build(init_fn=torch.nn.init.normal_)
    assert not ps.tables()
    model = build(weight_init_min=2, weight_init_max=3)
    rows = model.embedding_bags["users"].table.pull(range(10**15, 10**15 + 100))
    assert 2 <= rows.min() < 2.1 < 2.9 < rows.max() <= 3
    assert model(batch(torchrec, 0)).keys() == ["seen@goods", "bought", "users", "seen@more"]
    assert model.embedding_bag_configs()[1].feature_names == ["users"]


@pytest.mark.parametrize("are_ids_raw", [False, True])
def test_dlrm_trains_on_criteo_to_the_same_weights(connect, example, are_ids_raw):
    raw, *rest = (each[:4096] for each in example.read(needs.public_data("criteo_10k.tsv")))
    distinct, numbers = zip(*(each.unique(return_inverse=True) for each in raw.T), strict=True)
    rows, numbered = max(map(len, distinct)), torch.stack(numbers, 1)
    ours = swt.offload(example.dlrm(rows), connect(2), optimizer=sw.AdaGrad(0.02, 1e-3))
    theirs = example.dlrm(rows)
    bags, own = (each.sparse_arch.embedding_bag_collection for each in (ours, theirs))
    keys = distinct if are_ids_raw else [torch.arange(len(each)) for each in distinct]
    tables = {name: bags.embedding_bags[name].table for name in example.IDS}
    if are_ids_raw:
        assert raw.abs().float().median() > 1e15
        for name, ids in zip(example.IDS, keys, strict=True):
            own.embedding_bags[name].weight.data[: len(ids)] = torch.tensor(tables[name].pull(ids))
    stock = partial(torch.optim.Adagrad, lr=0.02, eps=1e-3)
    batches = example.batches_of(raw if are_ids_raw else numbered, *rest)
    example.train(ours, swt.TableOptimizer(ours, stock(ours.parameters())), batches)
    example.train(theirs, stock(theirs.parameters()), example.batches_of(numbered, *rest))
    same = partial(torch.testing.assert_close, rtol=1e-3, atol=1e-4)
    for name, ids in zip(example.IDS, keys, strict=True):
        same(torch.tensor(tables[name].pull(ids)), own.embedding_bags[name].weight[: len(ids)])
    for part in ("dense_arch", "over_arch"):
        same(*(each.get_submodule(part).state_dict() for each in (ours, theirs)))


def test_the_example_learns(connect, example, capsys):
    example.main(connect(2), needs.public_data("criteo_10k.tsv"))
    assert float(capsys.readouterr().out.split()[-1]) > 0.7
