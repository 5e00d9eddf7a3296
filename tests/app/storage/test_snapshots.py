"""Snapshots, iterated or read by key, against a dict model under random writes and evictions."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shardwell as sw
from shardwell.protocol.errors import MemoryLimitError
from shardwell.protocol.specs import GeoSpec, PaddleSpec
from shardwell_server.storage.table import no_limit
from support.spill import evict_all, spilling

pytestmark = pytest.mark.anyio

KEYS = np.arange(600, dtype=np.uint64)
PLAIN = sw.SparseSpec("t", 3, sw.SGD(1.0), sw.Zeros())


@pytest.fixture(params=["memory", "disk"])
async def running(request, tmp_path):
    """Return a client, its shard, and a function that evicts every row if the shard spills."""
    spills = request.param == "disk"
    async with spilling(tmp_path, **({} if spills else {"spill": None})) as (client, node):

        async def evict():
            if spills:
                await evict_all(node)

        yield client, node.shard, evict


def as_dict(chunks):
    rows = [
        (key, weights)
        for chunk in chunks
        for key, weights in zip(chunk.keys.tolist(), chunk.weights.tolist(), strict=True)
    ]
    assert len(rows) == len(dict(rows)), "a key came twice"
    return dict(rows)


def read_through(snapshot, table, select="weights"):
    rows = table.read(KEYS, select, "zeros")
    snapshot.roll_back(KEYS, select, "zeros", rows)
    return rows


async def write_at_random(client_table, model, rng):
    """Make one write to the table and to the model. Small integers are exact in every dtype."""
    keys = rng.choice(KEYS, rng.choice([1, 20, 150]), replace=False).tolist()
    values = rng.integers(-3, 4, (len(keys), client_table.spec.dim)).astype(np.float32)
    action = rng.choice(["set", "push", "delete"])
    await getattr(client_table, action)(keys, *([] if action == "delete" else [values]))
    for key, value in zip(keys, values, strict=True):
        if action == "delete":
            model.pop(key, None)
        else:
            model[key] = (value if action == "set" else model.get(key, 0) - value).tolist()


@pytest.mark.parametrize(
    ("seed", "dtype"),
    [
        (0, "float32"),
        pytest.param(1, "float32", marks=pytest.mark.slow),
        pytest.param(2, "float16", marks=pytest.mark.slow),
    ],
)
async def test_overlapping_snapshots_each_show_the_model_as_it_was(running, seed, dtype):
    (client, shard, evict), rng, model = running, np.random.default_rng(seed), {}
    client_table = await client.create_table(PLAIN.with_changes({"dtype": dtype}))
    table, snapshots = shard.catalog.tables["t"], []
    for step in range(40):
        if step % 10 == 5:
            snapshots.append(
                (dict(model), table.indexed_snapshot(50, no_limit), table.snapshot(None))
            )
        await write_at_random(client_table, model, rng)
        if rng.random() < 0.3:
            await evict()
        await client_table.pull(rng.choice(KEYS, 30))  # loads rows without changing them
        for expected, indexed, _ in snapshots:
            weights = [expected.get(key, [0, 0, 0]) for key in KEYS.tolist()]
            assert read_through(indexed, table).tolist() == weights
            assert KEYS[read_through(indexed, table, "exists") > 0].tolist() == sorted(expected)
    for expected, _, iterated in snapshots:
        chunks = []
        for read_chunk in iterated.steps:
            chunks.append(read_chunk())
            await write_at_random(client_table, model, rng)
        assert as_dict(chunks) == expected and iterated.key_count == len(expected)
    for expected, indexed, _ in [snapshots[1], snapshots[3], snapshots[0]]:
        for chunk in indexed.reverting_changes(64):
            if chunk.weights.shape[1]:
                table.prepare_restore(chunk, None, no_limit)()
            else:
                table.prepare_delete(chunk.keys)()
        assert as_dict(table.chunks_of(KEYS)[0]) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "spec",
    [
        sw.SparseSpec(
            "t", 2, sw.Adam(), admission=sw.AdmitByCount(2), counts=sw.Counts(max_idle=1)
        ),
        PaddleSpec("t", 4, embedx_threshold=0.15),
        GeoSpec("t", 2),
    ],
    ids=["admitted", "paddle", "geo"],
)
async def test_a_snapshot_is_unchanged_when_keys_move_between_segments(running, spec):
    (client, shard, evict), rng = running, np.random.default_rng(0)
    client_table = await client.create_table(spec)
    table, snapshots = shard.catalog.tables["t"], []
    select = "counted" if spec.count_columns else "weights"
    for step in range(24):
        if step % 8 == 3:
            snapshots.append(
                (table.read(KEYS, select, "zeros"), table.indexed_snapshot(0, no_limit))
            )
        await client_table.push(rng.choice(KEYS, 150), rng.random((150, spec.dim)))
        await client_table.delete(rng.choice(KEYS, 20))
        if spec.counts and step % 7 == 6:
            await client_table.shrink()
        if step % 3 == 0:
            await evict()
        for expected, indexed in snapshots:
            assert_array_equal(read_through(indexed, table, select), expected)


async def test_evictions_and_loads_preserve_no_rows(running):
    client, shard, evict = running
    client_table = await client.create_table(PLAIN)
    await client_table.set(KEYS, np.ones((KEYS.size, 3)))
    snapshot = shard.catalog.tables["t"].indexed_snapshot(0, no_limit)
    await evict()
    await client_table.pull(KEYS)
    await client_table.set([7], [[2, 2, 2]])
    await evict()
    assert snapshot.changed_key_count == 1


async def test_a_snapshot_that_is_refused_memory_is_not_attached(running):
    def refuse(size_bytes):
        raise MemoryLimitError(f"{size_bytes} bytes are too many")

    client, shard, _ = running
    await client.create_table(PLAIN)
    table = shard.catalog.tables["t"]
    with pytest.raises(MemoryLimitError):
        table.indexed_snapshot(1000, refuse)
    assert not table.full_segment.store.live_table_snapshots
