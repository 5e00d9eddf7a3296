"""A PyTorch model on a read-only cluster, whose dense weights and rows must move together."""

import copy
import itertools
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest

import shardwell as sw
from support import needs
from support.errors import raises_code
from support.shards import Shards, wait_for

torch = needs.module("torch")
swt = needs.module("shardwell.torch")

IDS = torch.arange(12)
_numbers = itertools.count(1)


class Model(torch.nn.Module):
    """It pulls twice, so that a switch can fall between its tables."""

    def __init__(self, ps, width=1):
        super().__init__()
        self.users = swt.Embedding(ps.create_table(sw.SparseSpec("users", 1, counts=sw.Counts())))
        self.items = swt.EmbeddingBag(ps.create_table(sw.SparseSpec("items", 1, sw.Adam())))
        self.dense = torch.nn.Parameter(torch.zeros(width))

    def forward(self, ids, between=lambda: None):
        users = self.users(ids, clicks=torch.zeros(len(ids)))
        between()
        return torch.cat([users[:, 0], self.items(ids[:, None])[:, 0], self.dense]).unique()


class Trainer:
    def __init__(self, ps, serving):
        self.ps, self.serving = ps, serving

    def release(self, width=1, save=swt.save):
        """Every weight is the number that it returns, and that names the checkpoint."""
        number, model = next(_numbers), Model(self.ps, width)
        for module in (model.users, model.items):
            module.table.set(IDS, torch.full((12, 1), number))
        model.dense.data[:] = number
        base = self.ps.releases()[-1].name if number % 2 and self.ps.releases() else None
        save(self.ps, f"v{number}", {"model": model}, base=base)
        self.ps.publish(f"v{number}", force=save is not swt.save)
        self.until_served(number)
        return number

    def until_served(self, number):
        wait_for(
            lambda: {each.standing.version for each in self.serving.shards()} == {f"v{number}"}
        )


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    store, flags = tmp_path_factory.mktemp("store"), ["--read-only", "--channel=prod"]
    with Shards(2, store, [*flags, "--namespace=shop"]) as shards:
        yield shards


@pytest.fixture
def reader(cluster):
    with sw.connect_sync(cluster.url, namespace="shop") as reader:
        yield reader


@pytest.fixture
def trainer(cluster):
    with (
        sw.connect_sync("local", checkpoints=cluster.store, namespace="shop") as ps,
        sw.connect_sync(cluster.url) as serving,
    ):
        yield Trainer(ps, serving)


@pytest.mark.slow
def test_dense_weights_and_rows_move_together_forwards_and_back(trainer, reader):
    first = trainer.release()
    served, seen, is_over = swt.Served(reader, Model(reader)), set(), []

    def score():
        while not is_over:
            (value,) = served(IDS).tolist()
            assert served.version == f"v{value:.0f}"
            seen.add(value)

    def until_scored(number):
        seen.clear()
        wait_for(lambda: seen >= {number} or any(each.done() for each in scoring))

    with ThreadPoolExecutor(2) as pool:
        scoring = [pool.submit(score) for _ in range(2)]
        try:
            until_scored(first)
            until_scored(second := trainer.release())
            until_scored(trainer.release())
            trainer.ps.rollback()
            until_scored(second)
        finally:
            is_over.append(True)
        for each in scoring:
            each.result()


def test_releases_in_the_middle_of_a_call_do_not_reach_it_halfway(trainer, reader):
    numbers = [trainer.release()]
    served = swt.Served(reader, Model(reader))

    def release_until(count):
        while len(numbers) < count:
            numbers.append(trainer.release())

    assert served(IDS, lambda: release_until(2)).tolist() == numbers[:1]
    swt.preload({served.model.users: IDS})  # from the newer version
    assert len(served(IDS)) == 1
    assert served(IDS, lambda: release_until(4)).tolist() == numbers[-1:]  # it was called again


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"width": 2}, "does not fit"),
        ({"save": lambda ps, name, *_, base: ps.save(name)}, "save it with shardwell.torch.save"),
    ],
)
def test_a_release_without_weights_that_fit_is_not_taken(trainer, reader, caplog, options, cause):
    good = trainer.release()
    served = swt.Served(reader, Model(reader))
    served(IDS)
    trainer.release(**options)
    with caplog.at_level(logging.ERROR):
        wait_for(lambda: served(IDS).tolist() == [good] and cause in caplog.text)
    with pytest.raises(sw.InvalidInputError, match=cause):
        swt.Served(reader, Model(reader))(IDS)


def test_load_takes_the_dense_weights_of_what_is_served_and_no_others(trainer, reader):
    number = trainer.release()
    model = Model(reader)
    swt.TableOptimizer(model)  # as training code would
    swt.load(reader, f"v{number}", {"model": model})
    with torch.no_grad():
        assert model(IDS).tolist() == [number]
    swt.save(trainer.ps, "unpublished", {"model": Model(trainer.ps)})
    with pytest.raises(sw.InvalidInputError, match="would not match its rows"):
        swt.load(reader, "unpublished", {"model": model})
    with pytest.raises(sw.InvalidInputError, match="--read-only"):
        swt.Served(trainer.ps, Model(trainer.ps))(IDS)
    with pytest.raises(sw.InvalidInputError, match="opened with this client"):
        swt.Served(reader, Model(trainer.ps))


@pytest.mark.parametrize(
    "training",
    [
        {},
        {"optimizer": sw.Adam(), "initializer": sw.Uniform(-1, 1)},
        {"tables": {"0": {"counts": sw.Counts(), "dtype": "float16"}}},
    ],
    ids=["defaults", "optimizer", "tables"],
)
def test_offload_builds_a_model_for_serving_however_it_was_trained(trainer, reader, training):
    number = next(_numbers)

    def build(ps, dim=4, prefix=f"v{number}.", **options):
        model = torch.nn.Sequential(torch.nn.Embedding(12, dim, 0), torch.nn.Linear(dim, 1))
        return swt.offload(model, ps, prefix=prefix, **options)

    trained = build(trainer.ps, **training)
    swt.save(trainer.ps, f"v{number}", {"model": trained})
    trainer.ps.publish(f"v{number}", force=True)  # its tables are not those of the last release
    trainer.until_served(number)
    for options in (training, {}):
        assert torch.equal(swt.Served(reader, build(reader, **options))(IDS), trained(IDS))
    with pytest.raises(sw.ConflictError, match="but its module is"):
        build(reader, dim=5)
    with pytest.raises(sw.NotFoundError, match="typo"):
        build(reader, prefix="typo.")


@pytest.fixture
def process_group(tmp_path):
    store = torch.distributed.FileStore(str(tmp_path / "rendezvous"), 1)
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.slow
@pytest.mark.usefixtures("process_group")
def test_wrappers_do_not_matter_to_a_load_or_to_serving(trainer, reader):
    def build(ps, wrap=lambda model: model):
        model = torch.nn.Sequential(torch.nn.Embedding(12, 4), torch.nn.Linear(4, 1))
        return wrap(swt.offload(model, ps, prefix="wrapped.", resume=True))

    parallel = torch.nn.parallel.DistributedDataParallel
    compiled = partial(torch.compile, backend="eager")
    wrappers = [lambda model: model, parallel, lambda model: compiled(parallel(model))]
    for wrap in wrappers:
        saved, name = build(trainer.ps, wrap), f"v{(number := next(_numbers))}"
        swt.save(trainer.ps, name, {"model": saved})
        *_, bias = saved.parameters()
        for other, strict in itertools.product(wrappers, (True, False)):
            swt.load(
                trainer.ps, name, {"model": (loaded := build(trainer.ps, other))}, strict=strict
            )
            assert torch.equal(list(loaded.parameters())[-1], bias)
        swt.load(trainer.ps, name, {"model": (plain := build(trainer.ps))})
        trainer.ps.publish(name, force=True)
        trainer.until_served(number)
        assert torch.equal(swt.Served(reader, build(reader))(IDS), plain(IDS))


@pytest.mark.slow
def test_an_offloaded_model_scores_against_the_full_matrix_of_each_release(trainer, reader):
    def build(ps, value, lr):
        model = torch.nn.Sequential(torch.nn.Embedding(12, 1), torch.nn.Linear(1, 12, bias=False))
        model[1].weight = torch.nn.init.constant_(model[0].weight, value)
        return swt.offload(model, ps, optimizer=sw.SGD(lr), prefix="tied.")

    model, served = build(trainer.ps, 0, lr=0.1), None
    for number in itertools.islice(_numbers, 3):
        torch.nn.init.constant_(model[0].weight, number)
        swt.save(trainer.ps, f"v{number}", {"model": model})
        trainer.ps.publish(f"v{number}", force=True)
        trainer.until_served(number)
        served = served or swt.Served(reader, build(reader, -1, lr=0.5).eval())
        while served.version != f"v{number}":
            scores = served(IDS)
            assert scores.unique().tolist() == [int(served.version[1:]) ** 2]


class Towers(torch.nn.Module):
    """In release `n` every weight is `n`, so each answer is `n` squared, or else a mixture."""

    def __init__(self, ps, value=-1.0):
        super().__init__()
        self.towers = torch.nn.ModuleDict()
        for name in ("user", "item"):
            layers = torch.nn.Embedding(12, 1), torch.nn.Linear(1, 1, bias=False)
            self.towers[name] = torch.nn.Sequential(*layers)
        self.fill(value)
        swt.offload(self, ps, resume=True)

    def fill(self, value):
        for parameter in self.parameters():
            torch.nn.init.constant_(parameter, value)

    def encode(self, ids):
        return self.towers["user"](ids)

    def all_items(self):
        embedding, linear = self.towers["item"]
        return linear(embedding.weight)


@pytest.fixture
def release_towers(trainer):
    model = Towers(trainer.ps)

    def release():
        model.fill(number := next(_numbers))
        swt.save(trainer.ps, f"v{number}", {"model": model})
        trainer.ps.publish(f"v{number}", force=True)
        trainer.until_served(number)
        return number

    return release


def value_of(scores):
    return scores.unique().item()


@pytest.mark.slow
def test_any_method_or_submodule_answers_from_one_version(release_towers, reader):
    release_towers()
    served = swt.Served(reader, Towers(reader).eval())
    for call in (
        lambda: served.encode(IDS),
        lambda: served.towers["item"](IDS),
        lambda: served.towers.user.forward(IDS),
        served.all_items,
    ):
        newest = f"v{release_towers()}"
        while served.version != newest:
            scores = call()
            assert value_of(scores) == int(served.version[1:]) ** 2
            assert not scores.requires_grad
    assert served.training is False


def test_attributes_are_set_on_the_model(release_towers, reader):
    number = release_towers()
    served = swt.Served(reader, model := Towers(reader))
    served.mode, served._lock, served.towers["user"].training = "user", "its own", False
    assert (model.mode, model._lock, model.towers["user"].training) == ("user", "its own", False)
    served.towers.user = torch.nn.Identity()
    assert torch.equal(served.encode(IDS), IDS)
    del served.mode
    assert not hasattr(model, "mode") and not hasattr(served, "mode")
    for name in ("model", "version"):
        with pytest.raises(AttributeError, match=name):
            setattr(served, name, None)
    assert copy.copy(served).version == f"v{number}"


@pytest.mark.slow
def test_a_module_that_a_method_returns_follows_too(release_towers, reader):
    release_towers()
    served = swt.Served(reader, Towers(reader))
    assert served.eval().to("cpu") is served
    for tower in (served.towers["user"].eval(), served.get_submodule("towers.item")):
        number = release_towers()
        wait_for(lambda tower=tower, number=number: value_of(tower(IDS)) == number**2)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["Served", "load"])
def test_old_dense_weights_never_meet_new_rows(release_towers, reader, way):
    def start(model, number):
        if way == "load":
            swt.load(reader, f"v{number}", {"model": model})
        else:
            swt.Served(reader, model)
        return model.eval()

    def prefetched(model):
        batches = swt.Prefetcher([IDS] * 3, lambda ids: {model.towers["user"][0]: ids})
        return torch.cat([model.encode(ids) for ids in batches])

    first = release_towers()
    old = start(Towers(reader), first)
    assert value_of(swt.materialize(old).encode(IDS)) == first**2
    second = release_towers()
    new = start(Towers(reader), second)  # of the same client
    with torch.no_grad():
        swt.preload({new.towers["user"][0]: IDS})
        for model, number in ((old, first), (new, second)):
            for scores in (model.encode(IDS), prefetched(model), model.all_items()):
                assert value_of(scores) == number**2
        for read_in_full in (swt.materialize, Towers.state_dict):
            with raises_code("version_gone", sw.ClusterError, match="Load the model again"):
                read_in_full(old)
        last = [release_towers() for _ in range(2)][-1]
        with raises_code("version_gone", sw.ClusterError, match="Load the model again"):
            old.encode(IDS)
        assert value_of(start(old, last).all_items()) == last**2


def test_a_model_that_threads_share_is_not_called_directly(release_towers, reader):
    number = release_towers()
    served = swt.Served(reader, Towers(reader).eval())
    with ThreadPoolExecutor(1) as pool:
        assert value_of(pool.submit(served.encode, IDS).result()) == number**2
    with pytest.raises(sw.InvalidInputError, match="through its Served"), torch.no_grad():
        served.model.encode(IDS)
    assert value_of(served.encode(IDS)) == number**2
