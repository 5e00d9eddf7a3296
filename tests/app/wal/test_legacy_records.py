"""Writes replay to the same rows from today's records and from those of earlier releases."""

import shutil

import numpy as np
import pytest

import shardwell as sw
from shardwell.protocol import requests
from shardwell.protocol.shard_requests import CommitLoad, MergeRange, NoOpRecord
from shardwell_server.shard.records import PushSequence
from shardwell_server.shard.table_writes import as_bundle, as_record
from support.nodes import in_process

pytestmark = pytest.mark.anyio
in_both_forms = pytest.mark.parametrize(
    "is_legacy", [False, True], ids=["today", "earlier releases"]
)


def substitute_logged_records(monkeypatch, substitute):
    """Make the log store `substitute(record)`, while the shard still applies `record`."""

    async def encode_substitute(_, encode, entry):
        return encode(entry._replace(record=substitute(entry.record)))

    monkeypatch.setattr("shardwell_server.wal.commit_pipeline.run_by_size", encode_substitute)


def after_a_crash(tmp_path):
    return in_process(shutil.copytree(tmp_path / "data", tmp_path / "copy"))


@in_both_forms
async def test_writes_to_one_table_are_replayed(is_legacy, tmp_path, monkeypatch):
    writes = [
        requests.Set("sparse", np.full((2, 2), 5), [1, 2]),
        requests.Push("sparse", np.ones((2, 2)), [2, 2], lr=0.5, counts=[[1, 0], [1, 1]]),
        requests.Set("dense", np.arange(70)),
        requests.Push("dense", np.ones(6), start=64),
    ]
    async with in_process(tmp_path / "data") as (ps, node):
        await ps.create_table(sw.SparseSpec("sparse", 2, sw.SGD(1), counts=sw.Counts()))
        await ps.create_table(sw.DenseSpec("dense", (70,), sw.SGD(1)))
        if is_legacy:
            substitute_logged_records(monkeypatch, lambda _: write)
        for write in writes:
            await node.pipeline.commit(as_record(node.shard.catalog, write))
    async with after_a_crash(tmp_path) as (ps, _):
        rows = await (await ps.table("sparse")).pull([1, 2], counts=True)
        assert rows.tolist() == [[0, 0, 5, 5], [2, 1, 4, 4]]
        assert (await (await ps.table("dense")).pull()).tolist() == [*range(64), *range(63, 69)]


@in_both_forms
async def test_a_push_that_repeats_a_table_is_replayed(is_legacy, tmp_path, monkeypatch):
    many_keys = np.arange(10_001, dtype=np.uint64)  # so that its frame has several buffers
    push = requests.Pushes(
        pushes=[requests.TableAddress(*part) for part in [["a"], ["b"], ["a", None, 0.5]]],
        arrays={
            "0.keys": np.array([1], np.uint64),
            "0.values": np.array([[1]], np.float32),
            "1.keys": many_keys,
            "1.values": np.full((many_keys.size, 1), 3, np.float32),
            "2.keys": np.array([1, 2], np.uint64),
            "2.values": np.array([[4], [8]], np.float32),
        },
    )
    async with in_process(tmp_path / "data") as (ps, node):
        for name in "ab":
            await ps.create_table(sw.SparseSpec(name, 1, sw.SGD(1), sw.Zeros()))
        if is_legacy:
            substitute_logged_records(monkeypatch, lambda _: push)
        bundles = [as_bundle(node.shard.catalog, part) for part in push.unpacked()]
        await node.pipeline.commit(PushSequence(bundles))
    async with after_a_crash(tmp_path) as (ps, _):
        assert (await (await ps.table("a")).pull([1, 2])).tolist() == [[-3], [-4]]
        assert set((await (await ps.table("b")).pull(many_keys)).flat) == {-3}


@in_both_forms
async def test_a_merging_load_is_replayed(is_legacy, tmp_path, monkeypatch):
    def without_merge_steps(record):
        if isinstance(record, CommitLoad):
            return record.with_changes({"is_merged": None})
        return NoOpRecord() if isinstance(record, MergeRange) else record

    async with in_process(tmp_path / "data", tmp_path / "store") as (ps, node):
        table = await ps.create_table(sw.SparseSpec("t", 1, sw.Sum(), sw.Zeros()))
        await table.set([1, 2], [[1], [1]])
        await ps.save("ones")
        await table.set([2, 3], [[2], [2]])
        if is_legacy:
            substitute_logged_records(monkeypatch, without_merge_steps)
        await ps.load("ones", merge=True)
        last_lsn = node.pipeline.last_lsn
    async with after_a_crash(tmp_path) as (ps, node):
        assert node.pipeline.last_lsn == last_lsn
        assert (await (await ps.table("t")).pull([1, 2, 3])).tolist() == [[1], [1], [2]]
