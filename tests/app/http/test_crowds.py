"""Healthy callers beside crowds of slow, stalled, refused and idle ones, on real shards."""

import asyncio
import json
import resource
import signal
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise

import httpx
import numpy as np
import psutil
import pytest
import trustme

import shardwell as sw
from support.crowds import Crowd, head, metric, post, status_on
from support.proxy import proxy_for
from support.shards import Shards, http, peak_bytes, wait_for
from support.wire import FRAME, frame, unframe

pytestmark = pytest.mark.slow
LIMIT = 512 << 20
DIM, KEYS = 128, np.arange(8000)
PULL, PUSH, LOOKUP = (f"/v1/tables/t/{verb}" for verb in ("pull", "push", "lookup"))
HUGE_PULL = post(PULL, frame(keys=np.zeros(100_000, "u8")))  # of 49 MiB


@pytest.fixture(scope="module", params=["own", "stock"])
def cluster(request, tmp_path_factory):
    flags = ["--max-memory=512Mi", *["--stock-http"] * (request.param == "stock")]
    with Shards(2, tmp_path_factory.mktemp("store"), flags) as shards:
        with sw.connect_sync(shards.url) as ps:
            table = ps.create_table(sw.SparseSpec("t", DIM, sw.Sum()))
            table.set(KEYS, np.repeat(KEYS[:, None], DIM, 1))
        yield shards


@pytest.fixture
def shards(cluster):
    """Every test must leave nothing in flight, and the peak under the limit."""
    yield cluster
    for url, process in zip(cluster.urls, cluster.processes, strict=True):
        wait_for(lambda url=url: not metric(url, "in_flight_bytes"), 20)
        wait_for(lambda url=url: metric(url, "connections") < 100, 20)
        assert peak_bytes(process) < LIMIT


def assert_healthy_calls_succeed(url):
    """Small and large calls, by a client that makes a single attempt."""
    with httpx.Client(trust_env=False, timeout=30) as client:
        for keys in (KEYS[:200:2], np.tile(KEYS[::2], 8)):
            body = frame(keys=keys.astype("u8"))
            pulled = client.post(url + PULL, content=body, headers=FRAME).raise_for_status()
            assert (unframe(pulled.content)["values"][:, 0] == keys).all()
            body = frame(keys=keys.astype("u8"), values=np.zeros((keys.size, DIM), "f4"))
            client.post(url + PUSH, content=body, headers=FRAME).raise_for_status()


@pytest.mark.parametrize("size", [None, 60 << 20], ids=["chunked", "sized"])
def test_a_body_counts_only_as_it_arrives(shards, size):
    with Crowd(shards.ports[0]) as crowd:
        crowd.stall(head(PUSH, size), 50)
        wait_for(lambda: metric(shards.url, "connections") > 50)
        assert metric(shards.url, "in_flight_bytes") < 1 << 20
        crowd.send(head(PUSH, size) + b"3c00000\r\n" * (size is None) + bytes(1 << 20))
        wait_for(lambda: metric(shards.url, "in_flight_bytes") > 1 << 20)
        assert_healthy_calls_succeed(shards.url)
        assert metric(shards.url, "in_flight_bytes") < 5 << 20


def test_tiny_chunked_lookups_are_all_answered(shards):
    body = frame(keys=np.uint64([1]))
    with Crowd(shards.ports[0]) as crowd:
        callers = [crowd.send(head(LOOKUP, None)) for _ in range(20)]
        assert_healthy_calls_succeed(shards.url)
        for caller in callers:
            caller.sendall(b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body))
        assert {status_on(caller) for caller in callers} == {200}


def test_a_body_arrives_whole_in_chunks_of_any_size(shards, rng):
    for count in (1, 1007, 1008, 1009, 30_000):  # 1008 keys fill the first buffer exactly
        keys = 2 * rng.integers(4000, size=count, dtype="u8")
        body = frame(keys=keys)
        cuts = [0, *sorted(rng.integers(len(body), size=12)), len(body)]
        chunks = (body[start:stop] for start, stop in pairwise(cuts))
        answer = http.post(shards.url + PULL, content=chunks, headers=FRAME)
        assert (unframe(answer.content)["values"][:, 0] == keys).all()


def test_large_lookups_at_two_shards_do_not_wait_for_each_other(shards):
    def look_up(url):
        answer = http.post(url + LOOKUP, json={"keys": KEYS.tolist()}).raise_for_status()
        return [row[0] for row in json.loads(answer.content)["values"]]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(look_up, 2 * shards.urls)) == [KEYS.tolist()] * 4


def test_lookups_that_wait_for_a_stopped_shard_hold_up_no_pull(shards):
    with Crowd(shards.ports[0]) as crowd:
        shards.processes[1].send_signal(signal.SIGSTOP)
        try:
            crowd.stall(post(LOOKUP, frame(keys=KEYS.astype("u8"))), 30)
            wait_for(lambda: metric(shards.url, "queued_requests"))
            assert_healthy_calls_succeed(shards.url)
        finally:
            shards.processes[1].send_signal(signal.SIGCONT)


@pytest.mark.anyio
async def test_pulls_between_shards_leave_connections_for_their_other_calls(clusters, connect):
    connect(1).create_table(sw.SparseSpec("t", 1))
    async with proxy_for(clusters[1].ports[0]) as proxy, sw.connect(proxy.url, namespace="*") as ps:
        table = await ps.table("t")
        proxy.fate = lambda head: "stall" if "/pull" in head else "pass"
        pulls = asyncio.gather(*(table.pull([key]) for key in range(100)))
        await asyncio.sleep(0.2)
        assert list(await asyncio.wait_for(ps.tables(), 5)) == ["t"]
        pulls.cancel()
        await asyncio.gather(pulls, return_exceptions=True)


def test_uploads_that_together_exceed_the_budget_all_finish(shards):
    body = frame(keys=np.zeros(40_000, "u8"), values=np.zeros((40_000, DIM), "f4"))
    with Crowd(shards.ports[0]) as crowd, ThreadPoolExecutor(8) as pool:
        callers = pool.map(crowd.send, [post(PUSH, body)] * 8)
        assert {status_on(caller) for caller in callers} == {200}


@pytest.mark.parametrize(
    ("data", "count"),
    [(HUGE_PULL, 40), (head(PUSH, 2 << 20) + bytes(1 << 20), 150)],
    ids=["answers that are not read", "uploads that stop"],
)
def test_stalled_callers_make_way(shards, data, count):
    with Crowd(shards.ports[0]) as crowd:
        crowd.stall(data, count)
        wait_for(lambda: metric(shards.url, "queued_requests"))
        assert_healthy_calls_succeed(shards.url)


def test_a_caller_that_trickles_is_disconnected_only_when_others_wait(shards):
    with Crowd(shards.ports[0]) as crowd, ThreadPoolExecutor(1) as pool:
        slow = crowd.send(head(PUSH, 60 << 20) + bytes(40 << 20))
        for _ in range(15):
            slow.sendall(bytes(1000))
            time.sleep(0.1)
        dropped = metric(shards.url, "dropped_callers_total")
        healthy = pool.submit(lambda: status_on(crowd.send(HUGE_PULL)))
        with pytest.raises(ConnectionError):
            for _ in range(100):
                slow.sendall(bytes(1000))
                time.sleep(0.1)
        assert healthy.result() == 200 and metric(shards.url, "dropped_callers_total") > dropped


@pytest.mark.parametrize(
    "data",
    [
        head("/v1/nothing", 1 << 20) + bytes(300_000),
        head(PUSH, 1 << 20) + bytes(1000),
        b"GET /healthz HTTP/1.1\r\nx: " + b"y" * 60_000,
    ],
    ids=["refused", "stalled", "long head"],
)
def test_thousands_of_uploads_stay_within_memory(shards, data):
    with Crowd(shards.ports[0]) as crowd:
        crowd.stall(data, 2000)
        assert_healthy_calls_succeed(shards.url)


@pytest.mark.parametrize("flags", [[], ["--stock-http"]], ids=["own", "stock"])
def test_idle_connections_leave_descriptors_for_the_log_and_for_newcomers(tmp_path, flags):
    with (
        Shards(1, tmp_path / "store", [f"--data-dir={tmp_path}/data", *flags]) as shards,
        sw.connect_sync(shards.url) as ps,
        Crowd(shards.ports[0]) as crowd,
    ):
        resource.prlimit(shards.processes[0].pid, resource.RLIMIT_NOFILE, (256, 256))
        table = ps.create_table(sw.SparseSpec("t", 1, sw.Sum(), sw.Zeros()))
        for step in range(10):
            crowd.stall(b"GET /" * (step % 2), 50)
            table.push([1], [[1]])
            ps.save("during")
        assert http.post(shards.url + PULL, json={"keys": [1]}).json() == {"values": [[10]]}
        assert psutil.Process(shards.processes[0].pid).num_fds() < 180


def test_lookups_cannot_take_the_connections_that_shards_need_for_each_other():
    with Shards(2) as shards, Crowd(shards.ports[0]) as one, Crowd(shards.ports[1]) as other:
        http.put(f"{shards.url}/v1/tables/t", json={"kind": "sparse", "dim": 1})
        for process in shards.processes:
            resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (160, 160))
            process.send_signal(signal.SIGSTOP)
        lookup = post(LOOKUP, frame(keys=np.uint64([0, 1])))
        callers = [crowd.send(lookup) for crowd in (one, other) for _ in range(150)]
        for process in shards.processes:
            process.send_signal(signal.SIGCONT)
        statuses = [status_on(caller) for caller in callers]
        assert set(statuses) <= {200, 503} and statuses.count(200) >= 80


@pytest.mark.parametrize("flags", [[], ["--stock-http"]], ids=["own", "stock"])
def test_a_shard_s_own_pauses_cost_no_newcomer_its_connection(flags):
    with Shards(1, None, flags) as shards, Crowd(shards.ports[0]) as crowd:
        resource.prlimit((process := shards.processes[0]).pid, resource.RLIMIT_NOFILE, (128, 128))
        process.send_signal(signal.SIGSTOP)
        callers = [crowd.send(b"GET /v1/cluster HTTP/1.1\r\n\r\n") for _ in range(200)]
        for _ in range(4):
            process.send_signal(signal.SIGCONT)
            time.sleep(0.002)
            process.send_signal(signal.SIGSTOP)
            time.sleep(0.3)
        process.send_signal(signal.SIGCONT)
        assert {status_on(caller) for caller in callers} == {200}
        process.terminate()
        assert process.wait(20) == 0


def test_tls_handshakes_and_unread_answers_are_counted_too(tmp_path):
    authority, pem = trustme.CA(), tmp_path / "shard.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.configure_trust(trust := ssl.create_default_context())
    flags = ["--max-memory=512Mi", f"--tls-cert={pem}", f"--tls-key={pem}"]
    with (
        httpx.Client(verify=trust, trust_env=False, timeout=30) as https,
        Shards(1, None, flags, https=https) as shards,
        Crowd(shards.ports[0], trust) as readers,
        Crowd(shards.ports[0]) as silent,
    ):
        resource.prlimit(pid := shards.processes[0].pid, resource.RLIMIT_NOFILE, (256, 256))
        https.put(f"{shards.url}/v1/tables/t", json={"kind": "sparse", "dim": DIM})
        for _ in range(10):
            readers.send(HUGE_PULL)
        silent.stall(b"", 400)
        body = frame(keys=np.zeros(100_000, "u8"))
        answer = https.post(shards.url + PULL, content=body, headers=FRAME).raise_for_status()
        assert unframe(answer.content)["values"].shape == (100_000, DIM)
        assert status_on(readers.send(b"GET /healthz HTTP/1.1\r\n\r\n")) == 200
        assert psutil.Process(pid).num_fds() < 180 and peak_bytes(shards.processes[0]) < LIMIT


@pytest.mark.anyio
async def test_any_number_of_long_reads_stays_within_memory(shards, name):
    async def count_rows(table):
        return sum([page.keys.size async for page in table.scan()])

    async def read(ps):
        table = await ps.table("wide")
        reads = count_rows(table), table.digest(), table.describe(), ps.verify_checkpoint(name)
        rows, digest, description, checkpoint = await asyncio.gather(*reads)
        return rows, description.rows, checkpoint.tables["wide"], digest

    async with sw.connect(shards.url) as ps, sw.connect(shards.url) as other:
        table = await ps.create_table(sw.SparseSpec("wide", 1024, sw.SGD()))
        await table.set(np.arange(0, 5000, 2), np.ones((2500, 1024)))
        await ps.save(name, tables=["wide"])
        outcomes = await asyncio.gather(*map(read, [ps, other] * 24))
        assert set(outcomes) == {(2500, 2500, 2500, await table.digest())}
        await ps.drop_table("wide")


def test_a_short_request_for_many_dense_tables_is_refused_within_memory(shards):
    with sw.connect_sync(shards.url) as ps:
        ps.create_table(sw.DenseSpec("dense", (8_000_000,), sw.SGD()))
        answer = http.post(f"{shards.url}/v1/pull", json={"pulls": [{"table": "dense"}] * 1024})
        ps.drop_table("dense")
    assert answer.json()["code"] == "too_large"


@pytest.mark.parametrize("count", [1, 3])
def test_a_client_that_half_closes_gets_every_answer(shards, count):
    requests = b"GET /v1/checkpoints HTTP/1.1\r\n\r\n" + post(LOOKUP, frame(keys=KEYS.astype("u8")))
    with Crowd(shards.ports[0]) as crowd, ThreadPoolExecutor(1) as pool:
        caller = crowd.connect()
        answers = pool.submit(crowd.enter_context(caller.makefile("rb")).read)
        caller.sendall(requests * count)
        caller.shutdown(socket.SHUT_WR)
        assert answers.result().count(b"HTTP/1.1 200") == 2 * count
        assert len(answers.result()) > count * KEYS.size * DIM * 4


@pytest.mark.parametrize("data", [b"", b"GET /", head(PUSH, 100) + b"SHWL"])
def test_a_request_that_a_half_close_cuts_off_ends_at_once(shards, data):
    with Crowd(shards.ports[0]) as crowd, suppress(ConnectionResetError):
        (caller := crowd.send(data)).shutdown(socket.SHUT_WR)
        caller.settimeout(5)
        assert b" 200 " not in crowd.enter_context(caller.makefile("rb")).read()


@pytest.mark.parametrize(("version", "status"), [("1.0", 200), ("1.1", 100)])
def test_only_http_1_1_is_told_to_continue(shards, version, status):
    body = frame(keys=np.uint64([0]))
    request = head(PULL, len(body), "expect: 100-continue").replace(b"1.1", version.encode(), 1)
    with Crowd(shards.ports[0]) as crowd:
        caller = crowd.send(request)
        time.sleep(0.2)
        caller.sendall(body)
        assert status_on(caller) == status
