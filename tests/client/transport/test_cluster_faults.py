"""Shards that die, stall or are not the ones that the client expects."""

import json
import os
import signal
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shardwell as sw
from support.shards import Shards, free_ports, http
from support.wire import AS_A_SHARD

SPEC = sw.SparseSpec("t", 2, sw.SGD(lr=1))
KEYS = np.arange(6)


@pytest.mark.slow
def test_a_shard_that_restarted_empty_is_an_error_until_a_load(tmp_path):
    with Shards(2, tmp_path) as shards, sw.connect_sync(shards.url) as ps:
        table = ps.create_table(SPEC)
        table.push(KEYS, np.ones((6, 2)))
        rows = table.pull(KEYS)
        ps.save("good")
        shards.restart(1)
        with sw.connect_sync(shards.url) as newcomer:
            for call in (
                lambda: table.pull(KEYS),
                lambda: table.push([1], [[1, 1]]),
                lambda: table.push([0], [[1, 1]]),  # nor does the healthy shard train on alone
                table.stats,
                lambda: ps.save("good"),
                lambda: newcomer.create_table(SPEC),
                lambda: newcomer.table("t"),
            ):
                with pytest.raises(sw.ClusterError, match="restarted empty") as raised:
                    call()
                assert (raised.value.shard, raised.value.url) == (1, shards.urls[1])
        ps.load("good")
        table.push(KEYS, np.zeros((6, 2)))
        assert_array_equal(table.pull(KEYS), rows)

        shards.restart(0, 1)
        for call in (lambda: table.pull(KEYS), lambda: ps.create_table(SPEC)):
            with pytest.raises(sw.ClusterError, match="restarted empty"):
                call()
        with sw.connect_sync(shards.url) as newcomer:
            with pytest.raises(sw.ConflictError, match="no tables"):
                newcomer.save("good")
            newcomer.create_table(SPEC)
        for call in (lambda: ps.save("good"), table.stats, lambda: ps.create_table(SPEC)):
            with pytest.raises(sw.ClusterError, match="restarted empty"):
                call()
        ps.drop_table("t")
        assert ps.create_table(SPEC).stats().rows == 0


def test_a_load_that_was_cut_off_stops_service(clusters, connect, name):
    ps, url = connect(2), clusters[2].urls[1]
    table = ps.create_table(SPEC)
    ps.save(name)
    save_id = json.loads((clusters[2].store / name / "manifest.json").read_text())["save_id"]
    spec = SPEC.model_dump()
    plan = {"source": "t", "spec": spec, "optimizer": spec["optimizer"], "weights_only": False}
    stage = {"name": name, "save_id": save_id, "generation": "g", "merge": False, "tables": [plan]}
    http.post(f"{url}/v1/shard/stage", json=stage, headers=AS_A_SHARD).raise_for_status()
    commit = {"generation": "g", "merge": False}
    http.post(f"{url}/v1/shard/commit", json=commit, headers=AS_A_SHARD).raise_for_status()
    with pytest.raises(sw.ClusterError, match="loaded or created anew"):
        table.pull(KEYS)
    with pytest.raises(sw.ClusterError, match="a load was cut off"):
        ps.create_table(SPEC)
    ps.load(name)
    assert table.pull(KEYS).shape == (6, 2)


def test_another_client_s_load_is_not_trained_on_unawares(connect, name):
    mine, theirs = connect(2), connect(2)
    table = mine.create_table(SPEC)
    mine.save(name)
    theirs.load(name)
    with pytest.raises(sw.ClusterError, match="Open it again"):
        table.push(KEYS, np.ones((6, 2)))
    with pytest.raises(sw.ClusterError, match="Open it again"):
        table.configure(lr=9)
    assert mine.table("t").stats().rows == 0


def test_url_lists_are_checked(clusters):
    two, three = clusters[2].urls, clusters[3].urls
    for urls, cause in [
        (three[:2], r"incomplete: of 3 shards it lacks \[2\]"),
        (two[:1], "incomplete"),
        ([two[0], three[1]], "two clusters"),
        ([two[0], two[0]], "both shard 0"),
    ]:
        with pytest.raises(sw.ClusterError, match=cause):
            sw.connect_sync(urls)
    for target in (three[2], three[::-1], three[1] + "/"):
        with sw.connect_sync(target) as ps:
            assert [shard.shard for shard in ps.shards()] == [0, 1, 2]


@pytest.mark.parametrize("target", ["127.0.0.1:8470", "", [], "http://a:b@127.0.0.1", [5], None])
def test_bad_targets_are_refused(target):
    with pytest.raises(sw.InvalidInputError, match="URL"):
        sw.connect_sync(target)


def test_an_absent_server_is_named():
    url = f"http://127.0.0.1:{free_ports(1)[0]}"
    with pytest.raises(sw.UnavailableError, match=f"{url}: .*cannot connect"):
        sw.connect_sync(url, deadline_s=1)


@pytest.mark.slow
def test_a_suspended_shard_is_named_within_the_deadline(clusters, connect, name):
    connect(2).create_table(SPEC)  # this client drops it too, once the save has ended
    ps = connect(2, timeout_s=0.5, deadline_s=2)
    table, shard = ps.table(SPEC.name), clusters[2].processes[1]
    os.kill(shard.pid, signal.SIGSTOP)
    try:
        for call in (
            lambda: table.pull(KEYS),
            lambda: table.push([1], [[1, 1]]),
            lambda: ps.save(name),
        ):
            start = time.monotonic()
            with pytest.raises(sw.UnavailableError, match=rf"shard 1 \({clusters[2].urls[1]}\)"):
                call()
            assert time.monotonic() - start < 20  # the default deadline is 30
    finally:
        os.kill(shard.pid, signal.SIGCONT)
