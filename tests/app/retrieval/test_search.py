"""Top-K search against a brute-force ranking in NumPy."""

import asyncio
import threading

import numpy as np
import pytest

import shardwell as sw
from shardwell.paddle import PaddleSpec
from shardwell.protocol.limits import SEARCH_K_MAX, SEARCH_QUERIES_MAX
from shardwell.runtime import threads
from shardwell_server.service import polled_reads
from support.errors import raises_code
from support.retrieval import NO_KEY, assert_same_ranking, brute_force, stored_rows
from support.shards import Shards, http, peak_bytes
from support.spill import evict_all, files_of, scanned, spilling


def filled(ps, rng, count=3000, dim=24, **fields):
    table = ps.create_table(sw.SparseSpec("items", dim, sw.AdaGrad(0.1), **fields))
    keys = rng.integers(2**64, size=count, dtype=np.uint64)
    table.set(keys, rng.normal(size=(count, dim)))
    return table, keys, table.pull(keys)


@pytest.mark.parametrize("where", ["local", 1, 2, 3])
@pytest.mark.parametrize("metric", ["dot", "cosine"])
def test_the_answer_is_exact_on_any_shard_count(connect, where, metric, rng):
    table, keys, rows = filled(connect(where), rng)
    for count in (1, 5, 6, 37):
        queries = rng.normal(size=(count, 24))
        found = table.search(queries, k=20, metric=metric)
        assert_same_ranking(found, brute_force(keys, rows, queries, 20, metric))


@pytest.mark.parametrize("seed", range(24))
def test_near_ties_and_extreme_sizes_are_ranked_exactly(connect, seed):
    """The approximate pass may not lose a row that float32 rounding puts below another."""
    rng = np.random.default_rng(seed)
    dim, count = int(rng.choice([1, 7, 16, 33, 100])), 1500
    rows = [
        rng.normal(size=dim) + 1e-7 * rng.normal(size=(count, dim)),
        rng.integers(-1, 2, (count, dim)),
        rng.normal(size=(count, dim)) * 10.0 ** rng.integers(-40, 35, (count, 1)),
        rng.normal(size=(count, dim)) * 1e-24,
    ][seed % 4].astype(np.float32)
    queries = rng.normal(size=(int(rng.choice([2, 18])), dim)) * rng.choice([1, 1e-25, 1e20])
    queries[0] = 0
    table = connect("local").create_table(sw.SparseSpec("items", dim))
    table.set(keys := rng.permutation(count), rows)
    for metric in ("dot", "cosine"):
        found = table.search(queries, k=9, metric=metric)
        assert_same_ranking(found, brute_force(keys, rows, queries, 9, metric))


@pytest.mark.parametrize("query_count", [2, 20])
def test_exclusions_and_an_allow_list(ps, rng, query_count):
    table, keys, rows = filled(ps, rng)
    queries = rng.normal(size=(query_count, 24))
    best = table.search(queries, k=30).keys
    exclude = [best[number, : 3 * number % 31] for number in range(query_count)]
    among = np.concatenate([keys[:900], keys[:50], np.arange(40, dtype=np.uint64)])
    for options in ({"exclude": exclude}, {"among": among}, {"exclude": exclude, "among": among}):
        found = table.search(queries, k=10, **options)
        assert_same_ranking(found, brute_force(keys, rows, queries, 10, **options))
    as_sets = table.search(
        queries, exclude=(set(seen.tolist()) for seen in exclude), among=map(int, keys)
    )
    assert_same_ranking(as_sets, brute_force(keys, rows, queries, 10, exclude=exclude))


def test_a_short_answer_is_padded_and_has_no_deleted_key(ps):
    table = ps.create_table(sw.SparseSpec("items", 2))
    assert table.search([[1, 0]], k=2).scores.tolist() == [[-np.inf, -np.inf]]
    table.set([1, 2, 3, NO_KEY], [[1, 0], [2, 0], [3, 0], [0, 0]])
    table.delete([3])
    keys, scores = table.search([[1, 0]], k=4)
    assert keys.tolist() == [[2, 1, NO_KEY, NO_KEY]]
    assert scores.tolist() == [[2, 1, 0, -np.inf]]
    assert table.search([[1, 0]], k=1, among=[]).scores.tolist() == [[-np.inf]]
    assert table.search(np.empty((0, 2)), k=3).keys.shape == (0, 3)


@pytest.mark.parametrize(
    "fields",
    [{"dtype": "float16"}, {"dtype": "bfloat16"}, {"counts": sw.Counts()}],
    ids=lambda fields: str(*fields.values())[:8],
)
def test_every_kind_of_table_is_searched_as_it_is_pulled(ps, rng, fields):
    table, keys, rows = filled(ps, rng, dim=9, **fields)
    for queries in rng.normal(size=(1, 9)), rng.normal(size=(9, 9)):
        assert_same_ranking(table.search(queries), brute_force(keys, rows, queries, 10))


def test_waiting_keys_are_not_found_and_short_rows_count_as_padded(ps, rng):
    admitting = sw.SparseSpec("a", 4, counts=sw.Counts(), admission=sw.AdmitByCount(2))
    for spec in admitting, PaddleSpec("p", 4, embedx_threshold=0.15):
        table = ps.create_table(spec)
        for keys in np.arange(200), np.arange(60), np.arange(60):
            table.push(keys, rng.normal(size=(keys.size, spec.dim)))
        stats = table.stats()
        assert stats.waiting + stats.short_rows == 140
        for count in 1, 8:
            queries = rng.normal(size=(count, spec.dim))
            for metric in ("dot", "cosine"):
                expected = brute_force(*stored_rows(table), queries, 100, metric)
                assert_same_ranking(table.search(queries, k=100, metric=metric), expected)


def test_a_shards_threads_share_a_search(connect, rng, monkeypatch):
    table, keys, rows = filled(connect("local"), rng)
    monkeypatch.setattr(threads, "_PART_BYTES_MIN", 1000)
    monkeypatch.setattr(threads, "_threads", 3)
    for queries in rng.normal(size=(1, 24)), rng.normal(size=(9, 24)):
        assert_same_ranking(table.search(queries), brute_force(keys, rows, queries, 10))


def test_bad_input_is_refused_with_its_cause(ps):
    table = ps.create_table(sw.SparseSpec("items", 2))
    for arguments, cause in [
        ({"queries": [[1, 2, 3]]}, "3 values each"),
        ({"queries": [1, 2]}, r"shape \(n, dim\)"),
        ({"queries": [[1, 2], [np.nan, 0]]}, "query 1 holds NaN"),
        ({"queries": [[1e39, 2]]}, "infinity"),
        ({"queries": [[1, 2]], "k": 0}, "k"),
        ({"queries": [[1, 2]], "k": SEARCH_K_MAX + 1}, str(SEARCH_K_MAX)),
        ({"queries": np.ones((SEARCH_QUERIES_MAX + 1, 2))}, str(SEARCH_QUERIES_MAX)),
        ({"queries": np.ones((2000, 2)), "k": 2000}, "k times"),
        ({"queries": [[1, 2]], "metric": "l2"}, "cosine"),
        ({"queries": [[1, 2]], "exclude": [[1], [2]]}, "2 lists of keys, for 1"),
        ({"queries": [[1, 2]], "exclude": [7]}, "for each query"),
        ({"queries": [[1, 2]], "exclude": 7}, "for each query"),
        ({"queries": np.ones((2, 2**20 + 1))}, "values in all"),
        ({"queries": [[1, 2]], "among": [0.5]}, "integers"),
    ]:
        with raises_code("invalid_input", match=cause):
            table.search(**arguments)


def test_any_shard_answers_in_json(connect, clusters):
    table = connect(3).create_table(sw.SparseSpec("items", 2))
    connect(3).create_table(sw.DenseSpec("bias", (2,)))
    table.set([7, 8, 2**63 + 1], [[1, 0], [2, 0], [3, 0]])
    url = f"{clusters[3].urls[1]}/v1/tables"
    body = {"queries": [[1, 0], [-1, 0]], "k": 3, "exclude": [[], ["8"]]}
    assert http.post(f"{url}/items/search", json=body).json() == {
        "keys": [[str(2**63 + 1), "8", "7"], ["7", str(2**63 + 1), str(NO_KEY)]],
        "scores": [[3, 2, 1], [-1, -3, "-Infinity"]],
    }
    for path, body, cause in [
        ("items", {"queries": [[1, 0, 0]]}, "3 values each"),
        ("bias", {"queries": [[1, 0]]}, "dense"),
        ("none", {"queries": [[1, 0]]}, "no table"),
    ]:
        assert cause in http.post(f"{url}/{path}/search", json=body).json()["detail"]
    rounded = {"queries": [[1, 0]], "exclude": [[2**63 + 1]]}
    answer = http.post(f"{url}/items/search", json=rounded, headers={"sec-fetch-mode": "cors"})
    assert "as strings" in answer.json()["detail"]


def test_namespaces_are_searched_apart(connect):
    for namespace, key in (("", 1), ("other", 2)):
        connect(2, namespace=namespace).create_table(sw.SparseSpec("items", 1)).set([key], [[1]])
    found = connect(2, namespace="other").table("items").search([[1]], k=2)
    assert found.keys.tolist() == [[2, NO_KEY]]


@pytest.mark.anyio
async def test_rows_on_disk_are_found(tmp_path, rng):
    async with spilling(tmp_path) as (ps, node):
        table = await ps.create_table(sw.SparseSpec("items", 8, sw.AdaGrad(0.1)))
        await table.set(np.arange(4000), rng.normal(size=(4000, 8)))
        await evict_all(node)
        await table.delete(np.arange(0, 4000, 3))
        await table.push(np.arange(100), rng.normal(size=(100, 8)))
        assert files_of(tmp_path)
        keys, rows = await scanned(table)
        for count in 1, 9:
            queries = rng.normal(size=(count, 8))
            for among in None, np.arange(2000):
                found = await table.search(queries, k=50, among=among)
                assert_same_ranking(found, brute_force(keys, rows, queries, 50, among=among))


@pytest.mark.anyio
async def test_a_long_search_is_polled_while_rows_move(rng, monkeypatch):
    """Deletes move the last rows into the holes, past the scan's cursor."""
    monkeypatch.setattr(polled_reads, "POLL_S", 1e-4)
    monkeypatch.setattr("shardwell_server.service.handlers.search._ONE_QUERY_BYTES", 2000)
    async with sw.connect("local") as ps:
        table = await ps.create_table(sw.SparseSpec("items", 4))
        keys, rows = np.arange(6000), rng.uniform(1, 2, (6000, 4)).astype(np.float32)
        rows[:3000] *= -1
        await table.set(keys, rows)
        search, deleted = asyncio.create_task(table.search([[1] * 4], k=3000)), 0
        while not search.done() and deleted < 3000:
            deleted += await table.delete(keys[deleted : deleted + 20])
        assert deleted > 40
        assert_same_ranking(await search, brute_force(keys, rows, [[1] * 4], 3000))


@pytest.mark.slow
@pytest.mark.anyio
async def test_a_crowd_of_the_largest_searches_stays_within_the_memory_limit(rng):
    queries = rng.standard_normal((SEARCH_QUERIES_MAX, 512), np.float32)
    with Shards(1, flags=["--max-memory=1Gi"]) as shards:
        async with sw.connect(shards.url) as ps:
            table = await ps.create_table(sw.SparseSpec("items", 512))
            await table.set(np.arange(100), queries[:100])
            idle_bytes = peak_bytes(shards.processes[0])
            answers = await asyncio.gather(*(table.search(queries, k=256) for _ in range(10)))
        assert peak_bytes(shards.processes[0]) - idle_bytes < 256 << 20
    assert all(keys[:100, 0].tolist() == list(range(100)) for keys, _ in answers)


@pytest.mark.slow
def test_searches_and_samples_continue_across_resizes(rng):
    with Shards(3) as shards, sw.connect_sync(shards.url) as ps:
        table, keys, rows = filled(ps, rng, count=60_000, dim=8)
        expected = brute_force(keys, rows, queries := rng.normal(size=(6, 8)), 40)

        def resize():
            with sw.connect_sync(shards.url) as admin:
                admin.resize(shards.urls[:2])

        (resizing := threading.Thread(target=resize)).start()
        for is_running in iter(resizing.is_alive, None):
            assert_same_ranking(table.search(queries, k=40), expected)
            np.testing.assert_allclose(table.sample(50).probabilities, 1 / keys.size)
            if not is_running:
                break
        assert ps.num_shards == 2
