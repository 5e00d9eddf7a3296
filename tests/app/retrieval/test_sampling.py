"""Draws of keys, against the distribution that the pushed shows define."""

import numpy as np
import pytest

import shardwell as sw
from shardwell_server.service.handlers import sampling
from shardwell_server.storage.retrieval.sampling import SamplingIndex
from shardwell_server.storage.row_table import RowTable
from support.errors import raises_code
from support.spill import evict_all, spilling

COUNTED = sw.SparseSpec("items", 2, counts=sw.Counts())


def show(table, keys, shows):
    return table.push(keys, np.zeros((len(keys), 2)), shows=shows)


def assert_drawn_from(sample, weights):
    """Check the probabilities exactly, and the frequencies by Pearson's test at 6 sigma."""
    keys = np.array(sorted(key for key in weights if weights[key]), np.uint64)
    expected = np.array([weights[key] for key in keys.tolist()], float)
    expected /= expected.sum()
    assert np.isin(sample.keys, keys).all()
    places = keys.searchsorted(sample.keys)
    np.testing.assert_allclose(sample.probabilities, expected[places], rtol=1e-6)
    means = expected * places.size
    chi_square = ((np.bincount(places, minlength=keys.size) - means) ** 2 / means).sum()
    assert chi_square < keys.size + 6 * np.sqrt(2 * keys.size)


@pytest.mark.parametrize("where", ["local", 3])
@pytest.mark.parametrize("power", [0, 0.75, 1, 2])
def test_keys_are_drawn_by_their_shows(connect, where, power, rng):
    table = connect(where).create_table(COUNTED)
    keys = np.unique(rng.integers(100, size=200) * rng.choice([1, 3, 3], 200))  # uneven shards
    show(table, keys, shows := rng.integers(3, 20, keys.size))
    weights = dict(zip(keys.tolist(), shows**power, strict=True))
    assert_drawn_from(table.sample(200_000, power=power, seed=1), weights)


def test_a_seed_repeats_a_draw_whatever_the_history(ps, name, rng):
    table, keys = ps.create_table(COUNTED), rng.permutation(500)
    for part in np.split(keys, 5):
        show(table, part, part + 1)
        first = table.sample(300, power=0.75, seed=7)
    ps.save(name)
    ps.load(name)
    again = ps.table("items").sample(300, power=0.75, seed=7)
    np.testing.assert_array_equal(again.keys, first.keys)
    np.testing.assert_allclose(again.probabilities, first.probabilities)
    for seeds in (7, 8), (None, None):
        assert len({ps.table("items").sample(300, seed=seed).keys.tobytes() for seed in seeds}) == 2


def test_a_draw_sees_every_earlier_write(ps):
    table = ps.create_table(COUNTED)
    show(table, [1, 2, 3, 4], [1, 2, 3, 4])
    for change, weights in [
        (lambda: None, {1: 1, 2: 2, 3: 3, 4: 4}),
        (lambda: show(table, [1, 9], [5, 2]), {1: 6, 2: 2, 3: 3, 4: 4, 9: 2}),
        (lambda: table.delete([3, 9]), {1: 6, 2: 2, 4: 4}),
        (lambda: table.set([5], [[0, 0]]), {1: 6, 2: 2, 4: 4}),
        (lambda: table.shrink(decay=0.5, min_score=0.15), {1: 3, 4: 2}),
        (lambda: show(table, [4], [7]), {1: 3, 4: 9}),
        (lambda: (table.clear(), show(table, [8], [1])), {8: 1}),
    ]:
        change()
        assert_drawn_from(table.sample(5000, power=1, seed=0), weights)


def test_only_the_first_draw_scans_the_table(connect, monkeypatch, rng):
    table, scans, snapshot = connect("local").create_table(COUNTED), [], RowTable.snapshot
    monkeypatch.setattr(RowTable, "snapshot", lambda *given: scans.append(1) or snapshot(*given))
    for _ in range(10):
        show(table, np.unique(rng.integers(1000, size=50)), 1)
        table.sample(10, power=0.5)
    assert len(scans) == 1


def test_an_index_that_falls_behind_or_is_displaced_is_built_again(connect, monkeypatch):
    monkeypatch.setattr(sampling, "_LOGGED_WRITES_MAX", 2)
    table = connect("local").create_table(COUNTED)
    for round_number in range(1, 3):
        for power in (0.2, 0.4, 0.6, 0.8, 1):
            for key in range(4):
                show(table, [key], [key + 1])
            shown = 5 * (round_number - 1) + round(5 * power)
            weights = {key: (shown * (key + 1)) ** power for key in range(4)}
            assert_drawn_from(table.sample(2000, power=power, seed=0), weights)
        show(table, [0], [0])


def test_waiting_keys_are_not_drawn(ps):
    table = ps.create_table(COUNTED.with_changes({"admission": sw.AdmitByCount(2)}))
    show(table, [1, 2, 3], [1, 2, 4])
    assert_drawn_from(table.sample(1000, seed=0), {2: 1, 3: 1})
    assert_drawn_from(table.sample(1000, power=1, seed=0), {2: 2, 3: 4})


def test_bad_input_is_refused_with_its_cause(ps):
    plain, counted = ps.create_table(sw.SparseSpec("plain", 2)), ps.create_table(COUNTED)
    counted.set([1], [[0, 0]])
    assert plain.sample(0).keys.shape == (0,)
    for call, cause in [
        (lambda: plain.sample(1), "no rows"),
        (lambda: plain.sample(1, power=0.5), "counts="),
        (lambda: counted.sample(1, power=0.5), "no row has been shown"),
        (lambda: counted.sample(-1), "count"),
        (lambda: counted.sample(2**20 + 1), str(2**20)),
        (lambda: counted.sample(1, power=np.nan), "power"),
        (lambda: counted.sample(1, seed=-1), "seed"),
    ]:
        with raises_code("invalid_input", match=cause):
            call()


@pytest.mark.anyio
async def test_rows_on_disk_are_drawn(tmp_path):
    async with spilling(tmp_path) as (ps, node):
        table, keys = await ps.create_table(COUNTED), np.arange(3000)
        await show(table, keys, keys % 3 + 1)
        await table.sample(1, power=1)
        await table.delete(keys[100:])
        await show(table, keys[:10], 5)
        await evict_all(node)
        weights = {key: key % 3 + 1 + 5 * (key < 10) for key in range(100)}
        assert_drawn_from(await table.sample(20_000, power=1, seed=0), weights)
        assert_drawn_from(await table.sample(20_000, seed=0), dict.fromkeys(range(100), 1))


@pytest.mark.parametrize("seed", range(12))
def test_the_index_inverts_the_distribution_of_its_current_weights(seed):
    rng, weights = np.random.default_rng(seed), {}
    index = SamplingIndex(np.empty(0, np.uint64), np.empty(0))
    for _ in range(40):
        keys = np.unique(rng.integers(5000, size=rng.choice([1, 30, 3000])).astype(np.uint64))
        keys = rng.permutation(keys - np.uint64(seed % 2))  # also the largest key
        values = rng.integers(4, size=keys.size) * rng.choice([1.0, 1.0, 2.0**30])
        weights |= zip(keys.tolist(), values, strict=True)
        index.update(keys, values)
        live = sorted(key for key in weights if weights[key])
        ends = np.cumsum([weights[key] for key in live])
        assert index.total == (ends[-1] if live else 0)
        if live:
            uniforms = np.append(rng.random(200), [0, 1 - 2**-53])
            places = ends.searchsorted(uniforms * ends[-1], "right").clip(max=len(live) - 1)
            drawn, drawn_weights = index.draw(uniforms)
            assert drawn.tolist() == [live[place] for place in places]
            assert drawn_weights.tolist() == [weights[live[place]] for place in places]
