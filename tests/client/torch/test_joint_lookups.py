"""Lookups that are learned and joined make fewer requests, and change no bit of the result."""

import threading
from functools import partial

import pytest

import shardwell as sw
from support import needs
from support.shards import Shards, requests_seen

torch = needs.module("torch")
swt = needs.module("shardwell.torch")
needs.module("torch.utils.checkpoint")
from support.twins import ROWS, batches, loss_of, train, train_both, twins  # noqa: E402

nn = torch.nn
# How a batch is given to the model, and how the model finds feature `n` in that.
FORMS = {
    "columns": (lambda ids: ids, lambda given, n: given[:, n]),
    "rows": (lambda ids: ids.T.contiguous(), lambda given, n: given[n]),
    "floats": (lambda ids: ids.float(), lambda given, n: given[:, n : n + 1].long().squeeze(1)),
    "mapping": (lambda ids: dict(enumerate(ids.T.clone())), lambda given, n: given[n]),
}


class Fields(nn.Module):
    def __init__(self, pick=FORMS["columns"][1]):
        super().__init__()
        torch.manual_seed(0)
        self.fields = nn.ModuleList(nn.Embedding(ROWS, 2, padding_idx=n or None) for n in range(3))
        self.head, self.pick = nn.Linear(2, 1), pick

    def forward(self, given):
        rows = [field(self.pick(given, n)) for n, field in enumerate(self.fields)]
        return self.head(sum(rows) * self.fields[0](self.pick(given, 1)))[:, 0]


class Fickle(Fields):
    """What it does with its ids changes from step to step."""

    steps = 0

    def forward(self, ids):
        self.steps += 1
        kind, (a, b, c) = self.steps // 3 % 7, self.fields
        first = a(ids[:, int(kind == 1)].clone())
        if kind == 2:
            ids[:, 1] = (ids[:, 1] + 1) % ROWS
        if kind == 3:
            b.weight.data.mul_(0.5)
        with torch.set_grad_enabled(kind != 4):
            second = b(ids[:, 1])
        if kind == 5:
            return self.head(first * second)
        if kind == 6:
            return first + torch.utils.checkpoint.checkpoint(c, ids[:, 2], use_reentrant=False)
        return self.head(first * second + c(ids[:, 2]) + a(ids[:, 2]) * a(ids[:, 0]))


@pytest.mark.parametrize("form", FORMS)
def test_a_model_soon_makes_one_pull_and_one_push_a_step(connect, clusters, form):
    given_as, pick = FORMS[form]

    def loop(model, optimizer):
        train(model, optimizer, map(given_as, batches(2)))
        before = requests_seen(clusters[2].url)
        train(model, optimizer, map(given_as, [*batches(4, 30), *batches(1, 17)]))
        requests.append(requests_seen(clusters[2].url) - before)

    requests = []
    train_both(twins(connect(2), sw.SGD(0.1), Fields(pick)), loop)
    assert requests == [10, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_wrong_guess_changes_nothing(connect, dtype):
    pair = twins(connect("local"), sw.SGD(0.1), Fickle().to(dtype))
    train_both(pair, lambda *both: train(*both, [ids.clone() for ids in batches(45)]))


@pytest.mark.parametrize("kind", [Fields, Fickle])
def test_joining_and_prefetching_keep_every_bit(connect, kind):
    def digests(call, wrap):
        model, _ = twins(ps, sw.Adam(0.1), kind())
        optimizer = swt.TableOptimizer(model)
        for ids in wrap([ids.clone() for ids in batches(25, 40)]):
            optimizer.zero_grad()
            loss_of(call(model, ids)).backward()
            optimizer.step()
        return [field.table.digest() for field in model.fields]

    ps = connect("local")
    alone = digests(kind.forward, iter)  # which passes the hooks by
    assert digests(kind.__call__, iter) == digests(kind.__call__, swt.Prefetcher) == alone


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_checkpointed_model_may_be_joined_only_when_it_is_repeated(connect, dtype):
    def loop(model, optimizer):
        call = partial(torch.utils.checkpoint.checkpoint, model, use_reentrant=False)
        train(call, optimizer, batches(4))

    model = Fields().to(dtype)
    nn.init.normal_(model.fields[1].weight)  # its padding row too
    train_both(twins(connect("local"), sw.SGD(0.1), model), loop)


def test_a_prefetcher_needs_no_map(connect, clusters):
    model, _ = twins(connect(2), model=Fields())
    optimizer, marks = swt.TableOptimizer(model), []
    for batch in swt.Prefetcher(
        [{"label": 1, "ids": [ids]} for ids in batches(12, 30)], exact=False
    ):
        marks.append(requests_seen(clusters[2].url))
        optimizer.zero_grad()
        loss_of(model.forward(batch["ids"][0])).backward()
        optimizer.step()
    assert marks[10] - marks[4] <= 6 + 1  # each push carries a pull, and one may be under way


@pytest.mark.slow
def test_a_failed_push_reaches_the_loop_though_another_thread_met_it(tmp_path):
    for scope in ("read", "admin"):
        (tmp_path / scope).write_text(f"{scope}-token-0123456789")

    def monitor():
        with pytest.raises(sw.ShardwellError):
            ps.tables()

    with (
        Shards(1, flags=[f"--tokens={tmp_path}"]) as shards,
        sw.connect_sync(shards.url, token="admin-token-0123456789") as admin,
        sw.connect_sync(shards.url, token="read-token-0123456789") as ps,
    ):
        admin.create_table(sw.SparseSpec("t", 2))
        module = swt.Embedding(ps.table("t"))
        optimizer = swt.TableOptimizer(module)
        with pytest.raises(sw.ShardwellError) as raised:
            for ids in swt.Prefetcher(batches(1), lambda ids: {module: ids}):
                train(module, optimizer, [ids])
                (thread := threading.Thread(target=monitor)).start()
                thread.join()
    assert raised.value.code == "forbidden"
