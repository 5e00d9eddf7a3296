"""A PyTorch model on a read-only cluster, whose dense weights and rows must move together."""

import itertools
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest

import shardwell as sw
from support import needs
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


def test_the_code_that_offloads_a_model_builds_it_for_serving(trainer, reader):
    def build(ps):
        model = torch.nn.Sequential(torch.nn.Embedding(12, 4, padding_idx=0), torch.nn.Linear(4, 1))
        return swt.offload(model, ps)

    trained = build(trainer.ps)
    swt.save(trainer.ps, "v0", {"model": trained})
    trainer.ps.publish("v0", force=True)  # its tables are not those of the last release
    trainer.until_served(0)
    assert torch.equal(swt.Served(reader, build(reader))(IDS), trained(IDS))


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
