"""Search on a read-only cluster, and rows that it keeps as 8-bit codes."""

import asyncio
from functools import partial

import numpy as np
import pytest

import shardwell as sw
from shardwell_server.node.config import NodeConfig
from shardwell_server.storage.rows.int8_codes import dequantize, quantize
from support.errors import raises_code
from support.readers import reading
from support.retrieval import assert_same_ranking, brute_force, stored_rows
from support.shards import Shards, http, run
from support.spill import HastyDisk, scanned

DIM = 21


@pytest.fixture
def quantizes(request, monkeypatch):
    monkeypatch.setattr("support.readers.NodeConfig", partial(NodeConfig, quantizes=request.param))
    return request.param


@pytest.fixture(params=[0, 2], ids=["in memory", "spilling"])
def disks(request, tmp_path_factory):
    disks = [HastyDisk(tmp_path_factory.mktemp("rows")) for _ in range(request.param)]
    yield disks
    for disk in disks:
        disk.leave()


def assert_within_half_a_step(decoded, weights):
    """The bound of row-wise quantization to 256 levels, and a little for float32's grid."""
    weights = weights.astype(np.float64)
    bound = np.ptp(weights, axis=1) / 510 + np.abs(weights).max(axis=1) * 7e-5 + 1e-42
    assert (np.abs(decoded - weights) <= bound[:, None]).all()


@pytest.mark.anyio
@pytest.mark.parametrize("quantizes", [False, True], indirect=True)
async def test_every_search_is_of_one_release(tmp_path, rng, quantizes, disks):
    queries, releases = rng.normal(size=(6, DIM)), {}

    async def publish():
        name, keys = f"v{len(releases)}", rng.permutation(3000)
        await trained.set(keys[:1200], rng.normal(size=(1200, DIM)))
        await trained.delete(keys[1200:1500])
        await trainer.save(name, base=next(reversed(releases), None))
        await trainer.publish(name)
        keys, rows = await scanned(trained)
        releases[name] = keys, dequantize(quantize(rows), DIM) if quantizes else rows

    async def check():
        for count, among in (1, None), (6, None), (2, np.arange(0, 3000, 7)):
            found = await served.search(queries[:count], k=15, among=among)
            expected = brute_force(*releases[client.version], queries[:count], 15, among=among)
            assert_same_ranking(found, expected)

    async with sw.connect("local", checkpoints=tmp_path) as trainer:
        trained = await trainer.create_table(sw.SparseSpec("items", DIM))
        await publish()
        async with reading(tmp_path, 2, disks=disks) as (client, readers):
            served = await client.table("items")
            for change in publish, publish, trainer.rollback:
                await change()
                for shard in 0, 1:
                    switch = asyncio.create_task(readers.catch_up(shard))
                    while not switch.done():
                        await check()
                    await switch
                    await check()
            assert readers.versions == ["v1", "v1"]
            np.testing.assert_equal(await scanned(served), releases["v1"])
            assert np.isin((await served.sample(500)).keys, releases["v1"][0]).all()


@pytest.mark.parametrize("seed", range(10))
def test_quantizing_is_accurate_and_idempotent(seed):
    rng = np.random.default_rng(seed)
    shape = 2000, int(rng.choice([3, 5, 16, 67]))
    spread = 10.0 ** rng.integers(-9, 1, (shape[0], 1))
    centre = rng.choice([0, 1, -2, 0.1, 255], (shape[0], 1))
    size = 10.0 ** rng.choice([0, 0, -3, -40, 30], (shape[0], 1))
    weights = ((centre + spread * rng.normal(size=shape)) * size).astype(np.float32)
    weights[:50] = weights[:50, :1]
    decoded = dequantize(words := quantize(weights), shape[1])
    assert_within_half_a_step(decoded, weights)
    np.testing.assert_array_equal(decoded[:50], weights[:50])
    np.testing.assert_array_equal(quantize(decoded).view(np.uint32), words.view(np.uint32))


def test_a_row_that_is_not_finite_stays_so():
    weights = np.array([[1, np.nan, 2], [1, np.inf, 2], [-np.inf, np.inf, 0]], np.float32)
    assert np.isnan(dequantize(quantize(weights), 3)).all()


@pytest.mark.slow
def test_a_quantizing_cluster_answers_every_read(tmp_path, rng):
    keys, weights = np.arange(20_000), rng.normal(size=(20_000, 64)).astype(np.float32)
    with sw.connect_sync("local", checkpoints=tmp_path) as trainer:
        trainer.create_table(sw.SparseSpec("items", 64, sw.Adam())).set(keys, weights)
        trainer.create_table(sw.SparseSpec("narrow", 1)).set(keys, weights[:, :1])
        trainer.create_table(sw.DenseSpec("dense", (64,))).set(weights[0])
        trainer.save("first")
        trainer.publish("first")
    flags = ["--read-only", "--channel=prod", "--quantize=int8"]
    with Shards(2, tmp_path, flags) as shards, sw.connect_sync(shards.url) as ps:
        table = ps.table("items")
        assert_within_half_a_step(rows := table.pull(keys), weights)
        assert table.stats().bytes < 0.36 * keys.size * (8 + 4 * 64 + 12)
        np.testing.assert_array_equal(ps.table("narrow").pull(keys), weights[:, :1])
        np.testing.assert_array_equal(ps.table("dense").pull(), weights[0])
        assert not table.pull([10**6], missing="zeros").any()
        assert table.contains([1, 10**6]).tolist() == [True, False]
        scanned_keys, scanned_rows = stored_rows(table)
        np.testing.assert_array_equal(scanned_rows, rows[scanned_keys])
        assert (table.describe().rows, len(table.digest())) == (keys.size, 16)
        assert list(table.scan(since="first")) == []
        url = f"{shards.urls[1]}/v1/tables/items"
        looked_up = http.post(f"{url}/lookup", json={"keys": [4, 5]}).json()
        np.testing.assert_array_equal(np.float32(looked_up["values"]), rows[4:6])
        found = http.post(f"{url}/search", json={"queries": weights[7:8].tolist(), "k": 1}).json()
        assert (found["keys"], found["version"]) == ([["7"]], "first")


@pytest.mark.anyio
@pytest.mark.parametrize("dim", [2, 8])
async def test_an_open_handle_notices_a_release_of_another_dim(tmp_path, dim):
    async def publish(dim):
        await (await trainer.create_table(sw.SparseSpec("t", dim))).set([1], np.ones((1, dim)))
        await trainer.save(f"dim-{dim}")
        await trainer.publish(f"dim-{dim}")
        await trainer.drop_table("t")

    async with sw.connect("local", checkpoints=tmp_path) as trainer:
        await publish(4)
        async with reading(tmp_path, 1) as (client, readers):
            table = await client.table("t")
            await publish(dim)
            await readers.catch_up()
            with raises_code("table_replaced"):
                await scanned(table)
            assert (await table.search(np.ones((1, dim)), k=1)).scores == dim


def test_only_a_read_only_shard_quantizes():
    refusal = run("serve", "--in-memory", "--quantize=int8", check=False, timeout=30)
    assert refusal.returncode and "--read-only" in refusal.stderr
