"""Datasets: shares, shuffles, positions, patches, and networks that use some of the slots."""

import re
import subprocess
import sys
from dataclasses import astuple

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import shardwell as sw
from shardwell.data import Batch, Dataset, Network, Ragged, Reader, Slot, sharing, streams
from support import needs
from support.golden import GOLDEN, recorded
from support.groups import in_group
from support.shards import ROOT
from support.slots import records

PATCHED = recorded("dataset/expected.json")
PADDLE = {"unmatched": "drop", "conflicts": "drop"}


def write_log(folder, sizes):
    folder.mkdir(exist_ok=True)
    for file, rows in enumerate(np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])):
        (folder / f"part-{file}").write_text(
            "".join(f"n:{n}{f' tag:{n + 1}' * (n % 3)}\n" for n in rows)
        )
    return folder


def numbers(batches):
    found = records(batches) if isinstance(batches, Batch) or (batches := list(batches)) else []
    assert all(each["tag"] == [each["n"][0] + 1] * (each["n"][0] % 3) for each in found)
    return [each["n"][0] for each in found]


@given(st.lists(st.integers(0, 9), max_size=6), st.integers(1, 7), st.integers(0, 30))
def test_streams_keep_every_instance_once(sizes, size, cut):
    every = np.arange(total := sum(sizes), dtype="u8")
    blocks = [
        Batch.of({Slot("n"): Ragged(rows, np.arange(rows.size + 1))}, rows)
        for rows in np.split(every, np.cumsum(sizes, dtype=int))
    ]

    def flat(stream):
        return [n for block in stream for n in block["n"].values]

    batches, rng = list(streams.batched(blocks, size)), np.random.default_rng(0)
    assert flat(batches) == [*range(total)] == sorted(flat(streams.shuffled(blocks, size, rng)))
    assert {len(batch) for batch in batches[:-1]} <= {size}
    assert flat(streams.between(blocks, cut, 30)) == [*range(cut, min(30, total))]
    assert flat(streams.strided(blocks, cut % size, size)) == [*range(cut % size, total, size)]


@pytest.mark.parametrize("size", [1, 3, 7])
def test_trainers_share_the_instances(tmp_path, size):
    log = Reader(write_log(tmp_path, [90, 0, 30, 30, 40, 10]))
    shares = [numbers(Dataset(log, rank=rank, size=size).batches(8)) for rank in range(size)]
    assert sorted(n for share in shares for n in share) == [*range(200)]
    assert min(map(len, shares)) > 100 / size


@pytest.mark.parametrize("in_memory", [False, True])
def test_a_position_gives_the_rest_of_the_run(tmp_path, in_memory):
    log = Reader(write_log(tmp_path, [40, 25, 35]))

    def run(position=None, **options):
        data = Dataset(log, **{"seed": 3, "window": 30} | options)
        data.load() if in_memory else None
        data.seek(position) if position else None
        return [batch for _ in range(data.epoch, 3) for batch in data.batches(16, shuffle=True)]

    whole = run()
    first, second = numbers(whole[:7]), numbers(whole[7:14])
    assert sorted(first) == sorted(second) == [*range(100)] != first != second
    for done in (1, 7, 10):
        assert numbers(run(whole[done - 1].position)) == numbers(whole[done:])
    with pytest.raises(sw.InvalidInputError, match="seed"):
        run(whole[0].position, seed=4)
    in_memory = not in_memory
    with pytest.raises(sw.InvalidInputError, match="another order"):
        run(whole[0].position)


@pytest.mark.slow
def test_a_global_shuffle_loses_and_doubles_nothing_and_can_be_resumed(
    tmp_path, clusters, connect, name, monkeypatch
):
    monkeypatch.setattr(sharing, "_MESSAGE_WORDS", 500)
    log = Reader(write_log(tmp_path, [700, 0, 200]))

    def work(ps, member, position=None):
        data, passes = Dataset(log, rank=member.rank, size=3), []
        data.seek(position[member.rank]) if position else None
        with member.communicator("sync") as communicator:
            communicator.create_table(sw.DenseSpec("d", (1,)))
            while data.epoch < 2:
                member.shuffle(data)
                passes.append(numbers(batches := list(data.batches(50 + member.rank))))
            communicator.save(name, position=batches[1].position)
        return passes

    ps = connect(2)
    ranks = in_group(clusters[2].url, 3, work)
    for epoch in range(2):
        assert sorted(n for passes in ranks for n in passes[epoch]) == [*range(900)]
    assert all(
        250 < len(first) < 350 and len(set(first) & set(second)) < 150 for first, second in ranks
    )
    positions = ps.load(name)["positions"]
    resumed = in_group(clusters[2].url, 3, lambda ps, member: work(ps, member, positions))
    assert resumed == [[passes[1][2 * (50 + rank) :]] for rank, passes in enumerate(ranks)]


def test_one_rank_s_bad_file_stops_the_shuffle_for_all(tmp_path, clusters):
    log = Reader(write_log(tmp_path, [30, 20]))
    (tmp_path / "part-1").write_text("n:x\n")

    def work(ps, member):
        with pytest.raises(sw.ShardwellError) as caught:
            member.shuffle(Dataset(log, rank=member.rank, size=2))
        return str(caught.value)

    other, own = in_group(clusters[2].url, 2, work)
    assert "ranks [1]" in other and "part-1, line 1" in own


def as_paddle_yields(batch):
    texts = (
        {
            n: [x if isinstance(x, float) else str(x) for x in v] or [0.0 if n == "w" else "0"]
            for n, v in r.items()
        }
        for r in records(batch)
    )
    return dict(zip(map(bytes.decode, batch.ids), texts, strict=True))


def test_one_policy_gives_paddle_s_merge_here_and_across_trainers(tmp_path, clusters):
    lines = (GOLDEN / "dataset/multislot.txt").read_text().splitlines(keepends=True)
    for part in range(4):
        (tmp_path / f"part-{part}").write_text("".join(lines[part::4]))
    log = Reader(tmp_path, slots=PATCHED["slots"])
    report = (data := Dataset(log)).merge(**PADDLE)
    assert as_paddle_yields(data.instances) == PATCHED["merged"]
    assert astuple(report)[:-1] == (48, 16, 16, 8, 4, 0, 16)

    def work(ps, member):
        data = Dataset(log, rank=member.rank, size=3)
        assert astuple(member.merge_lines(data, **PADDLE))[:-1] == astuple(report)[:-1]
        member.shuffle(data)
        return as_paddle_yields(data.instances)

    shares = in_group(clusters[3].url, 3, work)
    assert sum(map(len, shares)) == 16 and shares[0] | shares[1] | shares[2] == PATCHED["merged"]


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ({}, [("a", [1], [5]), ("b", [2], []), ("c", [3], [7])]),
        ({"unmatched": "keep"}, [("a", [1], [5]), ("b", [2], []), ("c", [3], [7]), ("z", [], [8])]),
        ({"unmatched": "main"}, [("a", [1], [5]), ("b", [2], []), ("c", [3], [7])]),
        (PADDLE, [("a", [1], [5])]),
        ({"unmatched": "error"}, r"id 'b' \(.*log, line 2\) has 1 lines, not 2"),
        ({"conflicts": "error"}, "id 'c' .* slot 'old' in two lines"),
    ],
)
def test_a_patch_with_its_own_slots(tmp_path, caplog, policy, expected):
    (tmp_path / "log").write_text("1 a 1 1\n1 b 1 2\n1 c 1 3\n")
    (tmp_path / "patch").write_text("id:z new:8\nid:c new:7 old:9\nid:a new:5\n")
    data = Dataset(Reader(tmp_path / "log", slots=["old"]), Reader(tmp_path / "patch", ids="id"))
    if isinstance(expected, str):
        with pytest.raises(sw.InvalidInputError, match=expected):
            data.merge(**policy)
        assert len(data.instances) == 6
        return
    report, merged = data.merge(**policy), data.instances
    assert [
        (i.decode(), r["old"], r["new"]) for i, r in zip(merged.ids, records(merged), strict=True)
    ] == expected
    assert (report.unmatched, report.conflicts) == (2, 1) and "unmatched=2" in caplog.text


def test_a_table_can_patch_a_log(tmp_path):
    (tmp_path / "log").write_text("id:1 click:1\nid:2 click:0\n")
    (tmp_path / "patch.csv").write_text("ID,price\n2,0.5\n1,1.5\n")
    data = Dataset(*(Reader(tmp_path / name, ids="id") for name in ("log", "patch.csv")))
    data.merge()
    assert records(data.instances) == [
        {"click": [1], "price": [1.5]},
        {"click": [0], "price": [0.5]},
    ]


@pytest.fixture
def phases(tmp_path):
    (tmp_path / "log").write_text(
        "click:1 a:1 a:2 a:1 b:11 c:21 x:0.5\nclick:0 b:12 c:22\nclick:1 a:2\n"
    )
    return Dataset(tmp_path / "log")


@pytest.mark.parametrize("pooling", ["sum", "mean"])
def test_pooling_and_its_gradient_are_pytorch_s(connect, phases, rng, pooling):
    torch = needs.module("torch")
    table = connect("local").create_table(sw.SparseSpec("t", 3, sw.SGD(1)))
    weights = torch.tensor(table.pull(range(30)), requires_grad=True)
    feed, grads = (
        Network(["b", "a"], pooling=pooling).feed(phases.instances),
        rng.random((3, 2, 3), "f4"),
    )
    ids, starts = torch.tensor([11, 1, 2, 1, 12, 2]), torch.tensor([0, 1, 4, 5, 5, 5])
    expected = torch.nn.functional.embedding_bag(ids, weights, starts, mode=pooling).reshape(
        3, 2, 3
    )
    assert_allclose(feed.pool(table.pull(feed.keys)), expected.detach(), atol=1e-7)
    expected.backward(torch.tensor(grads))
    feed.push(table, grads)
    assert_allclose(table.pull(range(30)), (weights - weights.grad).detach(), atol=1e-6)


def test_slots_that_a_network_lacks_cost_nothing_and_stay_as_they_are(connect, phases):
    ps = connect(2)
    table = ps.create_table(sw.SparseSpec("t", 2, sw.Adam(weight_decay=0.1), counts=sw.Counts()))

    def train(network):
        before = ps.shards()
        for batch in phases.batches(3, network.inputs):
            feed = network.feed(batch)
            feed.push(table, feed.pool(table.pull(feed.keys)) + 1)
        pairs = list(zip(before, ps.shards(), strict=True))
        return [
            sum(getattr(b, n) - getattr(a, n) for a, b in pairs)
            for n in ("keys_pulled", "keys_pushed")
        ]

    assert train(Network(["a", "b", "c"], "click")) == [6, 6]
    others = table.pull([11, 12, 21, 22], counts=True)
    assert train(Network(["a", "b"], "click", frozen=["b"])) == [4, 2]
    assert train(Network([], "click")) == [0, 0]
    assert_array_equal(table.pull([11, 12, 21, 22], counts=True), others)
    assert table.pull([1, 2], counts=True)[:, :2].tolist() == [[4, 4], [4, 4]]
    for slots, cause in (
        (["a", "d"], "no slot 'd'"),
        (["x"], "holds floats"),
        (["a", "a"], "twice"),
    ):
        with pytest.raises(sw.InvalidInputError, match=cause):
            train(Network(slots))


@pytest.mark.slow
def test_the_example_takes_a_model_through_a_patch():
    output = subprocess.check_output(
        [sys.executable, ROOT / "examples/patched_model.py"], text=True
    )
    before, after = map(float, re.findall(r"AUC (.*)", output))
    assert output.count(": True") == 2 and after > before + 0.05 > 0.75


def test_a_patch_neither_changes_a_label_of_zero_nor_joins_two_impressions(tmp_path):
    (tmp_path / "log").write_text("id:1 click:0 u:1\nid:2 click:1 u:2\nid:2 click:0 u:3\n")
    pl.DataFrame({"id": [1.0], "click": [1], "c": [9.0]}).write_parquet(tmp_path / "patch")
    data = Dataset(
        Reader(tmp_path / "log", ids="id"), Reader(tmp_path / "patch", ids="id", categorical=["c"])
    )
    report = data.merge()
    assert (report.merged, report.dense_conflicts, report.unmatched) == (1, 1, 2)
    assert [each["click"] + each["u"] + each["c"] for each in records(data.instances)] == [
        [0, 1, 9],
        [1, 2],
        [0, 3],
    ]


def test_batches_check_what_they_are_given(phases):
    batch = phases.instances
    assert (
        records(batch.take([False, True, False])) == records(batch.take([1])) == records(batch)[1:2]
    )
    for call in (
        lambda: batch.take([3]),
        lambda: Batch.join([batch, batch.select(["a"])]),
        lambda: Batch.join([]),
    ):
        with pytest.raises(sw.InvalidInputError):
            call()
