"""A real S3 server behind a front that throttles, stalls and counts."""

import os
import time

import numpy as np
import pytest

import shardwell as sw
from shardwell_server.serving.targets import ChannelSource, CheckpointChainSource
from shardwell_server.stores.locations import open_store
from support.s3 import unreliable
from support.shards import Shards

CONTENT = bytes(range(256)) * 100


@pytest.fixture
def front(s3, monkeypatch):
    with unreliable(s3) as front:
        for name in [each for each in os.environ if each.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in front.environment.items():
            monkeypatch.setenv(name, value)
        yield front


def trained(url):
    ps = sw.connect_sync("local", checkpoints=url)
    ps.create_table(sw.SparseSpec("t", 4)).push(np.arange(100), np.ones((100, 4)))
    return ps


@pytest.mark.parametrize("seconds", [1, pytest.param(35, marks=pytest.mark.slow)])
def test_a_save_rides_out_503s(front, name, seconds):
    with trained(f"s3://models/{name}") as ps:
        end = time.monotonic() + seconds
        front.fate = lambda verb, _: "slow down" if time.monotonic() < end else "pass"
        ps.save("model")
        assert ps.load_table("t", "model", into="copy").digest() == ps.table("t").digest()


@pytest.mark.parametrize(
    "fate", ["slow down", "stall", "lose reply", "stall in the body", "close in the body"]
)
def test_every_kind_of_request_is_sent_again(front, name, monkeypatch, fate):
    monkeypatch.setenv("AWS_TIMEOUT", "300ms")
    store = open_store(f"s3://models/{name}")
    front.fate = lambda verb, _: fate if front.seen.count(verb) == 1 else "pass"
    store.put("a/b/file", [memoryview(CONTENT)])
    assert store.get("a/b/file") == CONTENT
    assert store.files("a/b")["file"].size == len(CONTENT)
    store.delete("a/b")
    assert store.get("a/b/file") is None
    assert min(map(front.seen.count, ["GET", "LIST"])) >= 2
    assert front.seen.count("DELETE") >= 2 or fate.endswith("in the body")  # its reply has none


@pytest.mark.parametrize("fate", ["slow down", "stall", "stall in the body"])
def test_a_store_that_stays_away_fails_at_the_deadline(front, name, monkeypatch, fate):
    monkeypatch.setenv("AWS_TIMEOUT", "200ms")
    front.fate = lambda verb, _: fate
    with pytest.raises(
        sw.CheckpointError, match="cannot list 'a' in the checkpoint store"
    ) as error:
        open_store(f"s3://models/{name}", deadline_s=0.5).files("a")
    assert error.value.code == "store_failed"


@pytest.mark.parametrize("kind", [ChannelSource, CheckpointChainSource])
def test_an_idle_follower_makes_one_request_per_poll(front, name, kind):
    with trained(url := f"s3://models/{name}") as ps:
        targets, names = kind(open_store(url), "prod"), ["prod", "prod-1", "prod-2"]
        for base, new in zip([None, *names], names, strict=False):
            ps.save(new, base=base)
            ps.publish(new)
            assert targets.poll().newest.name == new
        front.seen.clear()
        assert {targets.poll().newest.name for _ in range(10)} == {"prod-2"}
        assert front.seen == ["GET"] * 10


@pytest.mark.slow
def test_a_store_without_bulk_delete_starts_a_shard_and_deletes_checkpoints(s3, front, name):
    front.fate = lambda verb, _: "refuse" if verb == "POST" else "pass"
    with Shards(1, f"s3://models/{name}") as shards, sw.connect_sync(shards.url) as ps:
        ps.create_table(sw.SparseSpec("t", 4)).push(np.arange(100), np.ones((100, 4)))
        ps.save("model")
        assert s3.keys(f"{name}/model")
        ps.delete_checkpoint("model")
    assert s3.keys(name) == [f"{name}/.changed"]
