"""A shard at its memory limit, overloaded, or held up by slow clients."""

import asyncio
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import psutil
import pytest

import shardwell as sw
from shardwell_server.shard import memory, resource_limits
from support.crowds import Crowd
from support.proxy import proxy_for
from support.shards import Shards, http, peak_bytes, run, wait_for
from support.wire import FRAME, frame

LIMIT = 600 << 20
SPEC = sw.SparseSpec("t", 64, sw.Adam())


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    flags = ["--max-memory=600Mi", "--request-timeout=3"]
    with Shards(1, tmp_path_factory.mktemp("store"), flags) as shards:
        yield shards


@pytest.fixture
def ps(small):
    with sw.connect_sync(small.url) as ps:
        ps.create_table(SPEC)
        yield ps
        for table in ps.tables():
            ps.drop_table(table)


def metric(shards, series):
    text = http.get(f"{shards.url}/metrics").text
    return float(re.search(rf"^shardwell_{re.escape(series)} (.*)", text, re.MULTILINE)[1])


def half_sent(shards, request):
    connection = socket.create_connection(("127.0.0.1", shards.ports[0]), 20)
    connection.sendall(request)
    return connection


def head(path, size):
    lines = [f"POST /v1/tables/t/{path} HTTP/1.1", f"content-type: {FRAME['content-type']}"]
    return "\r\n".join([*lines, f"content-length: {size}", "", ""]).encode()


@pytest.mark.slow
def test_a_full_shard_refuses_new_rows_and_does_everything_else(small, ps):
    table, ones, rows = ps.table("t"), np.ones((20_000, 64), "f4"), 0
    with pytest.raises(sw.MemoryLimitError, match=r"shard 0 .*new rows are refused.*600 MiB"):
        while rows < 1_000_000:
            table.push(np.arange(rows, rows + 20_000), ones)
            rows += 20_000
    assert table.stats().rows == rows and table.stats().bytes > LIMIT / 5
    with pytest.raises(sw.MemoryLimitError):
        ps.create_table(sw.DenseSpec("huge", (2**30,)))
    assert list(ps.tables()) == ["t"]

    before = table.pull(np.arange(rows + 100_000))
    table.push(np.arange(20_000), ones)
    assert (table.pull(np.arange(20_000)) < before[:20_000]).all()
    digest = table.digest()
    ps.save("full")
    with pytest.raises(sw.MemoryLimitError, match="does not fit beside the live tables"):
        ps.load("full")
    ps.drop_table("t")
    assert ps.load_table("t", "full").digest() == digest
    assert metric(small, 'refusals_total{code="out_of_memory"}') == 2
    assert peak_bytes(small.processes[0]) < LIMIT


@pytest.mark.slow
def test_busy_tables_keep_a_full_shard_under_its_limit(small, ps):
    keys = np.arange(250_000)
    ones, tables = np.ones((250_000, 1), "f4"), []
    with pytest.raises(sw.MemoryLimitError):
        while True:
            tables.append(ps.create_table(sw.SparseSpec(f"t{len(tables)}", 1, sw.SGD())))
            tables[-1].push(keys, ones)

    def train(table):
        for shift in range(3):
            table.push(np.roll(keys, shift), table.pull(np.roll(keys, shift)))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(train, tables[:-1]))
    assert len(tables) > 16 and peak_bytes(small.processes[0]) < LIMIT


@pytest.mark.parametrize("use", [memory.ROWS, memory.LOAD, memory.GROUPS, memory.REPLAY])
def test_memory_that_was_freed_is_no_reason_to_refuse(use):
    memory.trim_heap()
    guard = memory.MemoryBudget(memory.resident_bytes() + (50 << 20))
    pieces = [b"x" * (64 << 10) + bytes([n % 256]) for n in range(1600)]
    del pieces[:-1]  # the last holds the heap's end, so the others stay resident
    assert memory.resident_bytes() > guard.limit_bytes
    guard.require_available(10 << 20, use)
    with pytest.raises(sw.MemoryLimitError):
        guard.require_available(100 << 20, use)


def filled(ps, spec):
    table, ones, rows = ps.create_table(spec), np.ones((20_000, 64), "f4"), 0
    with pytest.raises(sw.MemoryLimitError):
        while True:
            table.push(np.arange(rows, rows + 20_000), ones)
            rows += 20_000
    return table


@pytest.mark.slow
def test_a_refused_load_keeps_none_of_what_it_read(tmp_path):
    flags = ["--max-memory=600Mi", f"--data-dir={tmp_path}/data"]
    with Shards(1, tmp_path / "store", flags) as shards, sw.connect_sync(shards.url) as ps:
        # A table with counts is not refused before it is read, since its size is not known.
        filled(ps, sw.SparseSpec("counted", 64, sw.Adam(), counts=sw.Counts(0.9)))
        ps.save("counted")
        with pytest.raises(sw.MemoryLimitError):
            ps.load("counted")
        shard, full = psutil.Process(shards.processes[0].pid), metric(shards, "rows_limit_bytes")
        wait_for(lambda: shard.memory_info().rss < full + (20 << 20), 30)


@pytest.mark.slow
def test_a_load_waits_for_the_snapshot_that_holds_the_dropped_tables(tmp_path):
    flags = ["--max-memory=600Mi", f"--data-dir={tmp_path}/data", "--snapshot-after=1Mi"]
    draft = tmp_path / "data/snapshot.draft"
    with Shards(1, tmp_path / "store", flags) as shards, sw.connect_sync(shards.url) as ps:
        table = filled(ps, SPEC)
        ps.save("full")
        digest = table.digest()
        wait_for(lambda: not draft.exists())
        while not draft.exists():
            table.push(np.arange(20_000), np.ones((20_000, 64), "f4"))
        ps.drop_table("t")
        assert ps.load_table("t", "full").digest() == digest


def test_a_create_that_one_shard_has_no_room_for_leaves_nothing():
    with Shards(2) as shards:
        shards.flags = ["--max-memory=400Mi"]
        shards.restart(1)
        with sw.connect_sync(shards.url) as ps:
            with pytest.raises(sw.MemoryLimitError, match="shard 1"):
                ps.create_table(sw.DenseSpec("wide", (60_000_000,)))
            assert ps.tables() == {}


@pytest.mark.slow
def test_an_overloaded_shard_says_when_to_retry_and_clients_wait(small, ps):
    table, keys = ps.table("t"), np.arange(200_000)
    body, refused = frame(keys=keys.astype("u8")), metric(small, 'refusals_total{code="busy"}')
    with Crowd(small.ports[0]) as crowd:
        # Each answer is larger than the budget, and holds it until its caller is disconnected.
        callers = [crowd.send(head("pull", len(body)) + body) for _ in range(10)]
        wait_for(lambda: metric(small, "queued_requests"))
        assert ps.save("busy").name == "busy"
        wait_for(lambda: metric(small, 'refusals_total{code="busy"}') > refused)
        answers = []
        for caller in callers:
            with suppress(ConnectionError):
                answers.append(caller.recv(4096))
        refusals = [answer for answer in answers if answer.startswith(b"HTTP/1.1 503")]
        assert refusals and all(b"retry-after: 1\r\n" in answer for answer in refusals)
        table.push(keys[:1000], table.pull(keys)[:1000])
    assert 1 <= metric(small, 'refusals_total{code="busy"}') - refused <= 9
    wait_for(lambda: not metric(small, "in_flight_bytes"))
    assert table.stats().rows == 1000


@pytest.mark.anyio
async def test_a_proxy_s_429_is_honoured_too(small, ps):
    async with proxy_for(small.ports[0]) as proxy, sw.connect(proxy.url) as client:
        table, start = await client.table("t"), time.monotonic()
        proxy.fate = lambda _: "throttle" if proxy.count("/pull") == 1 else "pass"
        await asyncio.wait_for(table.pull([1]), 20)
    assert time.monotonic() - start >= 1 and proxy.count("/pull") == 2


def test_requests_that_stall_are_ended(small, ps):
    answered = b"GET /healthz HTTP/1.1\r\n\r\n"
    stalled = [b"", b"POST /v1/sa", head("push", 1000) + b"SHWL", answered + b"GET /"]
    connections = [half_sent(small, request) for request in stalled]
    for connection in connections:
        with connection, connection.makefile("rb") as stream:
            assert b'"code":"request_timeout"' in stream.read()
    assert ps.table("t").stats().rows == 0


def test_an_answer_that_is_not_read_is_dropped(small, ps):
    body = frame(keys=np.arange(200_000, dtype="u8"))
    with half_sent(small, head("pull", len(body)) + body):
        wait_for(lambda: metric(small, "in_flight_bytes") > 50e6)
        wait_for(lambda: metric(small, "in_flight_bytes") == 0, timeout_s=20)


@pytest.mark.parametrize(
    ("request_bytes", "code"),
    [
        (b"GET / HTTP/1.1\r\nx: " + b"y" * 66_000, b"too_large"),
        (b"\x16\x03hello", b"malformed_body"),
    ],
    ids=["endless header", "not HTTP"],
)
def test_what_is_not_a_request_gets_a_problem_too(small, request_bytes, code):
    with half_sent(small, request_bytes) as connection:
        assert code in connection.recv(4096)


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"memory.max": "1000000"}, 1_000_000),
        ("0::/pod/app", {"pod/memory.max": "2000000", "pod/app/memory.max": "max"}, 2_000_000),
        ("4:memory:/host/view\n0::/", {"memory/memory.limit_in_bytes": "3000000"}, 3_000_000),
        ("4:memory:/", {"memory/memory.limit_in_bytes": str(2**63 - 4096)}, None),
        ("0::/", {"memory.max": "max"}, None),
        ("0::/unit", {"unit/memory.max": "5000000", "unit/memory.high": "4000000"}, 4_000_000),
        ("0::/unit", {"unit/memory.max": "5000000", "unit/memory.high": "max"}, 5_000_000),
    ],
)
def test_the_default_limit_is_the_container_s(tmp_path, groups, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert resource_limits.memory_bytes(tmp_path) == (expected or psutil.virtual_memory().total)


@pytest.mark.parametrize(("size", "cause"), [("10MB", "an empty shard takes"), ("lots", "8Gi")])
def test_a_limit_that_cannot_work_stops_the_start(size, cause, tmp_path):
    done = run("serve", "--port=0", f"--max-memory={size}", check=False, cwd=tmp_path)
    assert done.returncode and cause in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("cgroup", "files", "is_limited"),
    [
        (
            "0::/pod/shard",
            {"pod/cpu.max": "150000 100000", "pod/shard/cpu.max": "max 100000"},
            True,
        ),
        ("0::/", {"cpu.max": "max 100000"}, False),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "50000"}, True),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, False),
    ],
)
def test_threads_default_to_the_container_s_cores(tmp_path, cgroup, files, is_limited):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files |= {"proc/self/cgroup": cgroup, "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert resource_limits.cores(tmp_path) == (
        1 if is_limited else len(psutil.Process().cpu_affinity())
    )


def test_a_row_costs_its_payload_and_24_bytes_once_requests_pause():
    with Shards(1) as shards, sw.connect_sync(shards.url) as ps:
        table = ps.create_table(sw.SparseSpec("t", 32, sw.RowWiseAdaGrad()))
        before = ps.shards()[0].resident_bytes
        for keys in np.arange(1_100_000).reshape(11, -1):
            table.push(keys, table.pull(keys))
        wait_for(lambda: ps.shards()[0].resident_bytes - before < 1_100_000 * (132 + 24), 20, 0.2)
