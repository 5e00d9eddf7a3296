"""Keyed reads and writes of full rows: what they hold, and that they are ordinary writes."""

import asyncio
from contextlib import asynccontextmanager

import numpy as np
import pytest

import shardwell as sw
from shardwell.protocol import full_rows
from shardwell.protocol.bundles import Bundle, PushBundle, SetBundle
from shardwell.protocol.plans import Plan, plan_table
from shardwell.protocol.specs import GeoSpec
from shardwell.tables.lease import TableLease
from support.errors import raises_code
from support.groups import new_name
from support.nodes import in_process
from support.spill import evict_all, facts_of, files_of, spilling

pytestmark = pytest.mark.anyio

SPECS = [
    sw.SparseSpec("sgd", 3, sw.SGD(0.1), sw.Normal()),
    sw.SparseSpec("adam", 17, sw.Adam()),
    sw.SparseSpec("counted", 4, sw.AdaGrad(), counts=sw.Counts()),
    sw.SparseSpec("by_count", 5, sw.Adam(), admission=sw.AdmitByCount(2)),
    sw.SparseSpec("by_chance", 1, sw.SGD(0.1), admission=sw.AdmitByProbability(0.3)),
]
NAMES = [spec.name for spec in SPECS]
KEYS = np.arange(400, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
ALL = np.full(len(SPECS), KEYS.size), np.tile(KEYS, len(SPECS))


@asynccontextmanager
async def leased(ps, names=NAMES):
    lease = TableLease(ps.planner, names, lambda _: asyncio.sleep(0))
    await lease.acquire()
    yield lease
    await lease.release()


async def train(ps, seed):
    rng = np.random.default_rng(seed)
    for spec in SPECS:
        keys = rng.choice(KEYS[:300], 150)
        table = await ps.create_table(spec)
        await table.push(keys, rng.normal(size=(150, spec.dim)), **clicks_for(spec, keys))


def clicks_for(spec, keys):
    return {"clicks": keys % np.uint64(2)} if spec.counts else {}


async def read_tables(ps):
    async with leased(ps) as lease:
        rows = await lease.read(*ALL)
    ends = KEYS.size * lease.widths.cumsum()
    return [part.reshape(KEYS.size, -1) for part in np.split(rows, ends[:-1])]


async def copy_rows(source, target):
    found = [(rows, rows[:, -1] != full_rows.ABSENT) for rows in await read_tables(source)]
    for spec in SPECS:
        await target.create_table(spec)
    async with leased(target) as lease:
        await lease.write(
            np.array([is_found.sum() for _, is_found in found]),
            np.concatenate([KEYS[is_found] for _, is_found in found]),
            np.concatenate([rows[is_found].reshape(-1) for rows, is_found in found]),
        )


async def facts(ps):
    return [await facts_of(await ps.table(name)) for name in NAMES]


async def test_a_full_row_has_what_a_scan_has_and_an_absent_one_what_a_push_would_start_from():
    async with sw.connect("local") as ps:
        await train(ps, 0)
        before = await facts(ps)
        for spec, rows in zip(SPECS, await read_tables(ps), strict=True):
            assert rows.shape[1] == full_rows.width(spec)
            twin = await ps.create_table(
                sw.SparseSpec("twin", spec.dim, sw.Sum(), spec.initializer)
            )
            weights, state = await twin.pull(KEYS), spec.optimizer.initial_state(spec.dim)
            await ps.drop_table("twin")
            states, statuses = np.tile(state, (KEYS.size, 1)), np.zeros(KEYS.size)
            shows_and_clicks = np.zeros((KEYS.size, 2 * bool(spec.counts)))
            async for chunk in (await ps.table(spec.name)).chunks(1000, state=True):
                places = [KEYS.tolist().index(key) for key in chunk.keys.tolist()]
                shows_and_clicks[places] = chunk.counts[:, :2]
                statuses[places] = full_rows.STORED if chunk.weights.size else full_rows.WAITING
                if chunk.weights.size:
                    weights[places], states[places] = chunk.weights, chunk.state
            expected = np.hstack([weights, states, shows_and_clicks.view(np.float32)])
            assert rows[:, : expected.shape[1]].tobytes() == expected.tobytes()
            assert rows[:, -1].tolist() == statuses.tolist()
            assert len(set(statuses)) == 2 + bool(spec.admission)
        assert await facts(ps) == before


@pytest.mark.parametrize("shards", [1, 3])
async def test_written_rows_are_the_source_s_bit_for_bit_and_are_in_an_incremental_save(
    clusters, name, shards
):
    options = {"namespace": new_name(), "request_bytes_max": 1 << 16}
    async with sw.connect("local") as source, sw.connect(clusters[shards].url, **options) as ps:
        for seed in range(3):  # so that keys are new, overwritten and admitted
            await train(source, seed)
            await copy_rows(source, ps)
            assert await facts(ps) == await facts(source)
            await ps.save(name, base=name if seed else None)
        for table in NAMES:
            await ps.drop_table(table)
        await ps.load(name)
        assert await facts(ps) == await facts(source)


async def test_rows_on_disk_are_read_and_overwritten_and_the_log_replays_that(tmp_path):
    async with sw.connect("local") as source:
        async with spilling(tmp_path) as (ps, node):
            for seed in range(3):
                await train(source, seed)
                await copy_rows(source, ps)
                await evict_all(node)
                for found, expected in zip(
                    *[await read_tables(p) for p in (ps, source)], strict=True
                ):
                    assert found.tobytes() == expected.tobytes()
                await evict_all(node)
            assert files_of(tmp_path)
            assert await facts(ps) == await facts(source)
        async with spilling(tmp_path) as (ps, _):
            assert await facts(ps) == await facts(source)


async def test_values_that_are_not_finite_keep_their_bits(clusters):
    bits = np.array([0x7F800000, 0xFF800000, 0x7FA00001, 0x80000000, 1, 0xFFFFFFFF], np.uint32)
    rows = np.hstack([bits.view(np.float32).reshape(2, 3), np.full((2, 1), 2, np.float32)])
    async with sw.connect(clusters[2].url, namespace=new_name()) as ps:
        await ps.create_table(SPECS[0])
        async with leased(ps, ["sgd"]) as lease:
            await lease.write(np.array([2]), KEYS[:2], rows.reshape(-1))
            assert (await lease.read(np.array([2]), KEYS[:2])).tobytes() == rows.tobytes()


async def test_a_malformed_write_changes_nothing(tmp_path):
    async with in_process(tmp_path) as (ps, node):
        await train(ps, 0)
        before = await facts(ps)
        async with leased(ps, ["sgd"]) as lease:
            token = lease._token

            def bundle(keys=(1, 2), status=2, specs=SPECS[:1], token=token, selects=("full",)):
                tables = [plan_table(s, None, how, token=token) for s in specs for how in selects]
                plan, sizes = Plan(tables), np.array([len(keys), *[0] * (len(tables) - 1)])
                values = np.full(len(keys) * plan.widths[0], status, np.float32)
                return Bundle(plan, sizes, np.array(keys, np.uint64), values.size, values)

            for code, request in (
                ("invalid_input", SetBundle(bundle(keys=(1, 1)))),
                ("invalid_input", SetBundle(bundle(status=full_rows.ABSENT))),
                ("invalid_input", SetBundle(bundle(status=full_rows.WAITING))),
                ("invalid_input", SetBundle(bundle(status=np.nan))),
                ("invalid_input", SetBundle(bundle(specs=SPECS[:1] * 2))),
                ("invalid_input", SetBundle(bundle(specs=SPECS[1:2]))),
                ("invalid_input", SetBundle(bundle(selects=("full", "weights")))),
                ("invalid_input", PushBundle(bundle())),
                ("lease_expired", SetBundle(bundle(token=None))),
                ("lease_expired", SetBundle(bundle(token="guess"))),
            ):
                with raises_code(code):
                    await node.link.send(request)
            with raises_code("invalid_input"):
                await lease.write(np.array([2]), KEYS[:2], np.zeros(7, np.float32))
        assert await facts(ps) == before


@pytest.mark.parametrize("spec", [sw.SparseSpec("t", 4, dtype="float16"), GeoSpec("t", 4)])
async def test_a_table_without_full_rows_cannot_be_leased(spec):
    async with sw.connect("local") as ps:
        await ps.create_table(spec)
        with raises_code("invalid_input", match="'t'"):
            await TableLease(ps.planner, ["t"], None).acquire()
