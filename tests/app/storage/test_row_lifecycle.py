"""Rows that come and go: admission, shrink, delete, clear and scan."""

import asyncio

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import shardwell as sw


def counted(dim=2, **options):
    return sw.SparseSpec("t", dim, sw.SGD(lr=1), **options)


def contents(table):
    pages = list(table.scan(page_rows=37))
    assert all(0 < page.keys.size <= 37 for page in pages)
    keys = [key for page in pages for key in page.keys.tolist()]
    rows = [row for page in pages for row in np.c_[page.shows, page.clicks, page.rows]]
    assert len(set(keys)) == len(keys)
    return dict(zip(keys, rows, strict=True))


@pytest.mark.parametrize("admission", [None, sw.AdmitByCount(4), sw.AdmitByScore(1.25)])
def test_a_table_follows_a_plain_model(ps, rng, admission):
    counts = sw.Counts(decay=0.5, min_score=0.12, max_idle=1, nonclick_weight=0.125)
    table = ps.create_table(counted(initializer=sw.Zeros(), counts=counts, admission=admission))
    model = {}

    def score(row):
        return (row["shows"] - row["clicks"]) / 8 + row["clicks"]

    def admitted(row):
        by_count = isinstance(admission, sw.AdmitByCount)
        return not admission or (row["shows"] >= 4 if by_count else score(row) >= 1.25)

    for step in range(40):
        keys, grads = rng.zipf(1.2, 60) % 300, rng.integers(-3, 4, (60, 2))
        shows, clicks = rng.integers(1, 4, 60), rng.integers(2, size=60)
        table.push(keys, grads, shows=shows, clicks=clicks)
        for key in set(keys.tolist()):
            row = model.setdefault(key, {"shows": 0, "clicks": 0, "weights": None})
            row["shows"] += shows[keys == key].sum()
            row["clicks"] += clicks[keys == key].sum()
            row["shrinks"] = 0
            if row["weights"] is not None or admitted(row):
                before = 0 if row["weights"] is None else row["weights"]
                row["weights"] = before - grads[keys == key].sum(0)
        if step % 3 == 0:
            for row in model.values():
                row.update(
                    shows=row["shows"] / 2, clicks=row["clicks"] / 2, shrinks=row["shrinks"] + 1
                )
            gone = [key for key, row in model.items() if score(row) < 0.12 or row["shrinks"] > 2]
            assert table.shrink() == len(gone)
        else:
            gone = [key for key in range(step, 300, 29) if key in model]
            assert table.delete(range(step, 300, 29)) == len(gone)
        for key in gone:
            del model[key]
    admitted_rows = {key: row for key, row in model.items() if row["weights"] is not None}
    stored = contents(table)
    assert stored.keys() == admitted_rows.keys()
    for key, row in admitted_rows.items():
        assert_allclose(stored[key], [row["shows"], row["clicks"], *row["weights"]])
    assert (table.stats().rows, table.stats().waiting) == (
        len(admitted_rows),
        len(model) - len(admitted_rows),
    )
    assert table.contains(range(300)).tolist() == [key in admitted_rows for key in range(300)]


def test_a_waiting_key_pulls_zeros_and_holds_only_its_counts(connect):
    table, keys = (
        connect("local").create_table(counted(128, admission=sw.AdmitByCount(2))),
        np.arange(50_000),
    )
    table.push(keys, np.ones((keys.size, 128)))
    assert not table.pull(keys).any()
    assert table.pull([3], counts=True)[0, :2].tolist() == [1, 0]
    assert table.stats().bytes / keys.size < 20 + 24
    table.push([3], np.ones((1, 128)))
    table.set([4], np.ones((1, 128)))
    assert_allclose(table.pull([3, 4]), np.tile([[-1], [1]], 128), atol=0.01)
    assert table.pull([3, 4], counts=True)[:, 0].tolist() == [2, 1]


def test_each_show_admits_with_the_probability_on_any_shards(connect):
    spec, keys = counted(admission=sw.AdmitByProbability(0.2)), np.arange(20_000)
    often, once = connect("local").create_table(spec), connect(3).create_table(spec)
    for shows in (1, 2, 3):
        often.push(keys, np.zeros((keys.size, 2)))
        assert often.contains(keys).mean() == pytest.approx(1 - 0.8**shows, abs=0.01)
    once.push(keys, np.zeros((keys.size, 2)), shows=3)
    assert often.digest() == once.digest()
    for _ in range(7):  # admission depends on all shows ever, which do not decay
        often.shrink(decay=0.1)
        often.push(keys, np.zeros((keys.size, 2)))
    assert often.contains(keys).mean() == pytest.approx(1 - 0.8**10, abs=0.01)


def test_shows_are_exact_past_float32(connect):
    table = connect("local").create_table(counted(counts=sw.Counts()))
    for shows in (2**24, 1, 1, 1):
        table.push([1], [[0, 0]], shows=shows)
    assert contents(table)[1][0] == 2**24 + 3


def test_ever_new_keys_run_in_flat_memory_and_hot_ones_stay(connect):
    ps = connect(1)
    table, resident = ps.create_table(counted(32, counts=sw.Counts(max_idle=0))), []
    for day in range(1, 17):
        keys = np.r_[:100, day * 10**6 : day * 10**6 + 50_000]
        table.push(keys, np.ones((keys.size, 32), "f4"))
        table.shrink()
        resident.append(ps.shards()[0].resident_bytes)
        assert table.stats().rows == keys.size
    assert max(resident[8:]) - max(resident[:8]) < 20e6  # without reuse, 70 MB
    assert_allclose(table.pull(range(100)), -16, atol=0.011)


def test_deleted_and_cleared_rows_start_again(ps):
    spec = sw.SparseSpec("t", 3, sw.Adam())
    table, dense = (
        ps.create_table(spec),
        ps.create_table(sw.DenseSpec("d", (200,), sw.Adam(), sw.Normal())),
    )
    empty, first = table.digest(), dense.digest()
    table.push([1, 2, -1], np.ones((3, 3)))
    once = table.digest()
    assert table.delete([[2, 2], [-1, 9]]) == 2
    table.push([2, -1], np.ones((2, 3)))
    assert table.digest() == once
    dense.push(np.ones(200))
    table.clear()
    dense.clear()
    assert (table.digest(), table.stats().rows, dense.digest()) == (empty, 0, first)
    assert list(table.scan()) == []


@pytest.mark.anyio
async def test_a_save_misses_no_key_while_rows_move(clusters, connect, name):
    connect(1)
    async with sw.connect(clusters[1].url) as ps:
        table, keys = (
            await ps.create_table(counted(512, admission=sw.AdmitByCount(2))),
            np.arange(30_000),
        )
        await table.push(keys, np.zeros((keys.size, 512), "f4"), shows=1 + keys % 2)
        saving = asyncio.create_task(ps.save(name))
        for batch in np.array_split(keys, 100):
            await table.delete(batch[batch % 4 == 1])
            await table.push(batch[batch % 2 == 0], np.zeros((150, 512), "f4"))
        saved = await saving
        await ps.load(name)
        stats = await table.stats()
        assert (await table.pull(keys[keys % 4 != 1], counts=True))[:, 0].all()
        assert saved.tables["t"] == stats.rows + stats.waiting


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda plain, _: plain.push([1], [[1, 1]], shows=1), "keeps no shows"),
        (lambda plain, _: plain.pull([1], counts=True), "keeps no shows"),
        (lambda plain, _: plain.shrink(), "keeps no shows"),
        (
            lambda _, table: table.push([[1, 2]] * 2, np.ones((2, 2, 2)), clicks=[0, 1]),
            "do not fit",
        ),
        (lambda _, table: table.push([1], [[1, 1]], shows=-1), "from 0"),
        (lambda _, table: table.push([1], [[1, 1]], clicks=[np.nan]), "from 0"),
        (lambda _, table: table.push([1], [[1, 1]], click=1), "not click"),
        (lambda _, table: table.shrink(decay=2), "decay"),
        (lambda _, table: list(table.scan(0)), "rows"),
    ],
)
def test_bad_calls_change_nothing(ps, call, cause):
    tables = (
        ps.create_table(sw.SparseSpec("plain", 2)),
        ps.create_table(counted(counts=sw.Counts())),
    )
    with pytest.raises(sw.InvalidInputError, match=cause):
        call(*tables)
    assert_array_equal([table.stats().rows for table in tables], 0)
