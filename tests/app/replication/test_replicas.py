"""Primaries and backups, with their Leases on a real API server."""

import asyncio
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import AsyncMock, Mock, patch

import numpy as np
import pytest

import shardwell as sw
from shardwell.protocol import requests
from shardwell.protocol.replies import Done
from shardwell.protocol.shard_requests import DropPart
from shardwell_server.coordinator.commands import CommandBroadcaster
from shardwell_server.coordinator.coordinator import Coordinator
from shardwell_server.replication.lease import KubernetesLease
from support.faults import Durable, run_faults
from support.groups import new_name
from support.nodes import in_process
from support.shards import Shards, http, status_of, wait_for

pytestmark = pytest.mark.slow
SPEC = sw.SparseSpec("t", 4, sw.Sum(), sw.Zeros())


@pytest.fixture
def pair(shared_plane, tmp_path):
    with (
        Durable(tmp_path, 1, shared_plane.environment, ["--lease-seconds=2"]) as cluster,
        sw.connect_sync(cluster.urls[0]) as ps,
    ):
        cluster.table = ps.create_table(SPEC)
        cluster.push = lambda: cluster.table.push(range(100), np.ones((100, 4)))
        cluster.pushes = lambda: set(cluster.table.pull(range(100)).flat)
        cluster.push()
        yield cluster


def test_a_paused_primary_is_replaced_and_can_acknowledge_nothing(pair):
    old = pair.with_role(0, "primary")
    term = pair.standing(old)["term"]
    pair.processes[old].send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        late = pool.submit(
            http.post,
            f"{pair.direct(old)}/v1/tables/t/push",
            json={"keys": [0], "values": [[9] * 4]},
        )
        pair.push()
        pair.processes[old].send_signal(signal.SIGCONT)
        assert late.result().json()["code"] == "not_primary"
    pair.wait_until_whole()
    pair.stop(pair.with_role(0, "primary"), signal.SIGTERM)
    pair.push()
    assert (pair.standing(old)["role"], pair.standing(old)["term"], pair.pushes()) == (
        "primary",
        term + 2,
        {3},
    )


def test_a_backup_that_is_behind_or_empty_never_takes_over(pair):
    primary, backup = pair.with_role(0, "primary"), pair.with_role(0, "backup")
    pair.stop(backup)
    pair.push()
    assert not pair.standing(primary)["in_step"]
    pair.stop(primary)
    pair.start(backup)
    with pytest.raises(
        sw.UnavailableError, match=r"not the shard's primary|cannot connect|closed|reset"
    ):
        sw.connect_sync(pair.urls, deadline_s=4)
    assert status_of(f"{pair.direct(backup)}/readyz") == 503
    pair.start(primary)
    pair.wait_until_whole()
    pair.stop(primary)
    shutil.rmtree(pair.data(primary))
    pair.start(primary)
    assert pair.pushes() == {2}
    pair.wait_until_whole()
    assert pair.with_role(0, "primary") == backup


def records_in_the_lease(pair, plane):
    name = next(flag for flag in pair.flags if flag.startswith("--lease=")).partition("=")[2]

    async def read():
        with patch.dict(os.environ, KUBECONFIG=plane.environment["KUBECONFIG"]):
            lease = KubernetesLease(f"{name}-0", 2)
        try:
            return (await lease.read()).records
        finally:
            await lease.close()

    return asyncio.run(read())


@pytest.mark.parametrize("copied", ["backup", "primary"])
def test_an_old_copy_of_a_folder_does_not_erase_the_other(pair, shared_plane, tmp_path, copied):
    places = {role: pair.with_role(0, role) for role in ("primary", "backup")}
    shutil.copytree(pair.data(places[copied]), tmp_path / "old")
    for _ in range(4):
        pair.push()
    records = pair.standing(places["primary"])["records"]
    wait_for(lambda: records_in_the_lease(pair, shared_plane) >= records)
    pair.stop(places["backup"])
    if copied == "backup":
        pair.stop(places["primary"])
    else:
        wait_for(lambda: not pair.standing(places["primary"])["in_step"])
    shutil.rmtree(pair.data(places["backup"]))
    (tmp_path / "old").rename(pair.data(places["backup"]))
    for place in pair.places if copied == "backup" else [places["backup"]]:
        pair.start(place)
    pair.wait_until_whole()
    assert pair.pushes() == {5}


def test_a_replica_with_another_lease_does_not_become_a_second_primary(pair):
    first, second = pair.places
    if pair.with_role(0, "primary") == first:
        pair.stop(first, signal.SIGTERM), pair.start(first), pair.wait_until_whole()
    pair.flags = [*pair.flags, f"--lease={new_name()}"]
    pair.restart(first)  # it would win a tie
    wait_for(lambda: status_of(f"{pair.direct(first)}/v1/standing") == 200)
    time.sleep(2)  # four polls of its Lease
    assert [pair.standing(place)["role"] for place in pair.places] == ["backup", "primary"]
    pair.push()
    pair.restart(second)
    pair.wait_until_whole()
    assert pair.pushes() == {2}


def test_only_losing_both_the_backup_and_the_api_server_stops_writes(pair, shared_plane):
    primary, backup = pair.with_role(0, "primary"), pair.with_role(0, "backup")
    term = pair.standing(primary)["term"]
    with ThreadPoolExecutor() as pool:
        shared_plane.apiserver.send_signal(signal.SIGSTOP)
        try:
            pair.push()
            pair.stop(backup)
            waiting = pool.submit(pair.push)
            with pytest.raises(TimeoutError):
                waiting.result(timeout=2.5)
            assert pair.pushes() <= {2, 3}
        finally:
            shared_plane.apiserver.send_signal(signal.SIGCONT)
        waiting.result()
    assert (pair.standing(primary)["term"], pair.pushes()) == (term, {3})
    assert "shardwell_backup_in_step 0.0" in http.get(f"{pair.direct(primary)}/metrics").text


def test_no_fault_loses_or_doubles_a_write(shared_plane, tmp_path):
    flags = ["--snapshot-after=1MB", "--lease-seconds=2"]
    with Durable(tmp_path, 2, shared_plane.environment, flags) as cluster:
        outcome = run_faults(cluster, 8, seed=2)
    assert outcome.lost == 0
    assert outcome.doubled == 0
    assert outcome.has_equal_bits


def test_a_paused_primary_does_not_execute_a_load_that_waited_for_it(pair):
    with sw.connect_sync(pair.urls) as ps, ThreadPoolExecutor() as pool:
        ps.save("early")
        old = pair.with_role(0, "primary")
        pair.processes[old].send_signal(signal.SIGSTOP)
        late = pool.submit(http.post, f"{pair.direct(old)}/v1/load", json={"name": "early"})
        pair.push()
        pair.processes[old].send_signal(signal.SIGCONT)
        assert (late.result().json()["code"], pair.pushes()) == ("not_primary", {2})


def test_other_shards_accept_shard_0_s_term_after_its_lease_was_deleted(shared_plane, tmp_path):
    with Durable(tmp_path, 2, shared_plane.environment, ["--lease-seconds=2"]) as cluster:
        cluster.stop(old := cluster.with_role(0, "primary"), signal.SIGTERM)
        cluster.start(old)
        cluster.wait_until_whole()
        with sw.connect_sync(cluster.urls) as ps:
            ps.create_table(SPEC)  # which tells shard 1 the second term
        for place in (0, 0), (0, 1):
            cluster.stop(place)
        shared_plane.kubectl("delete", "lease", f"{cluster.flags[-1].partition('=')[2]}-0")
        for place in (0, 0), (0, 1):
            cluster.start(place)
        cluster.wait_until_whole()
        with sw.connect_sync(cluster.urls) as ps:
            ps.drop_table("t")


@pytest.mark.anyio
async def test_the_rollback_of_a_create_carries_the_term(tmp_path):
    cluster = Mock(peers=[AsyncMock(), AsyncMock()])
    cluster.peers[1].call.side_effect = [sw.MemoryLimitError("full"), Done()]
    commands = CommandBroadcaster(cluster, AsyncMock(return_value=7))
    commands.describe_cluster = AsyncMock(return_value=Mock(tables={}))
    async with in_process(tmp_path) as (_, node):
        with pytest.raises(sw.MemoryLimitError):
            await Coordinator(node.pipeline, commands, None).execute(requests.CreateTable(SPEC))
    assert cluster.peers[0].call.call_args.args[0] == DropPart("t", term=7)


def run_alone(pair, place, pushes):
    with (
        Shards(1, flags=[f"--data-dir={pair.data(place)}"]) as lone,
        sw.connect_sync(lone.url) as ps,
    ):
        for _ in range(pushes):
            ps.table("t").push(range(100), np.ones((100, 4)))


def test_a_folder_that_took_writes_without_a_lease_is_not_emptied(pair, shared_plane):
    old, new = pair.with_role(0, "primary"), pair.with_role(0, "backup")
    pair.stop(old)
    run_alone(pair, old, pushes=3)
    wait_for(lambda: pair.standing(new)["role"] == "primary")
    pair.start(old)
    wait_for(lambda: status_of(f"{pair.direct(old)}/v1/standing") == 200)
    wait_for(lambda: pair.standing(old)["in_step"] or pair.standing(old)["problem"])
    assert "without --lease" in str(pair.standing(old)["problem"])
    assert status_of(f"{pair.direct(old)}/readyz") == 503
    pair.stop(new)
    shutil.rmtree(pair.data(new))
    shared_plane.kubectl("delete", "lease", f"{pair.flags[-1].partition('=')[2]}-0")
    pair.start(new)
    pair.wait_until_whole()
    assert pair.pushes() == {4}
    pair.restart(old)  # its writes are now the pair's, so it may be emptied
    pair.wait_until_whole()
    assert (pair.with_role(0, "primary"), pair.pushes()) == (new, {4})


def test_a_folder_that_was_only_read_without_a_lease_rejoins(pair):
    backup = pair.with_role(0, "backup")
    pair.stop(backup)
    run_alone(pair, backup, pushes=0)
    pair.push()
    pair.start(backup)
    wait_for(lambda: status_of(f"{pair.direct(backup)}/readyz") == 200, timeout_s=30)
    assert pair.pushes() == {2}
