"""Proxies, names with many addresses, IPv6, and shards that are away for long."""

import asyncio
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

import shardwell as sw
from shardwell.transport.cluster import _may_be_shared
from support import needs
from support.nginx import nginx
from support.proxy import proxy_for
from support.shards import SHARDWELL, Shards, free_ports, http, wait_for

COUNTER = sw.SparseSpec("t", 16, sw.Sum(), sw.Zeros())
KEYS, ONES = np.arange(1000), np.ones((1000, 16), "f4")
# A filter that may change the body makes nginx drop its length.
FILTER = "sub_filter no-such-text x; sub_filter_types *;"
SETTINGS = {
    "default": "",  # HTTP/1.0 to the shard, and bodies of up to 1 MiB
    "streaming": """proxy_http_version 1.1; proxy_set_header Connection "";
        proxy_request_buffering off; proxy_buffering off; keepalive_requests 3;""",
    "chunked": FILTER,
    "closing": f"{FILTER} chunked_transfer_encoding off;",
}


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    folder = tmp_path_factory.mktemp("proxied")
    with Shards(1, folder / "store", [f"--data-dir={folder}/data"]) as shard:
        yield shard


@pytest.fixture(scope="module")
def proxies(shard, tmp_path_factory):
    with nginx(tmp_path_factory.mktemp("nginx"), shard.url, SETTINGS) as urls:
        yield urls


@pytest.fixture(autouse=True)
def no_tables_left(shard):
    yield
    for name in ("t", "d"):
        http.delete(f"{shard.url}/v1/tables/{name}")


@pytest.mark.parametrize("transfer", ["float32", "float16"])
@pytest.mark.parametrize("way", SETTINGS)
def test_everything_works_through_nginx(proxies, way, transfer):
    framing = http.get(f"{proxies[way]}/v1/tables").headers.keys()
    assert ("content-length" in framing, "transfer-encoding" in framing) == (
        way in ("default", "streaming"),
        way == "chunked",
    )
    with sw.connect_sync(proxies[way], transfer=transfer) as ps:
        table, dense = ps.create_table(COUNTER), ps.create_table(sw.DenseSpec("d", (99,), sw.Sum()))
        for step in range(1, 6):
            rows = ps.push({"t": (KEYS, ONES)}, then_pull={"t": KEYS, "d": None})
            assert (rows["t"] == step).all() and (table.pull(KEYS) == step).all()
            assert (rows["d"] == dense.pull()).all()
        ps.save("model", attachments={"state": b"123"})
        table.clear()
        ps.load("model")
        assert (table.pull(KEYS) == 5).all() and ps.attachment("model", "state") == b"123"
        with pytest.raises(sw.NotFoundError, match="no checkpoint 'absent'"):
            ps.load("absent")
        assert ps.traffic[0] and proxies[way] in repr(ps)


@pytest.mark.parametrize("rows", [20_000, 200_000])
def test_nginx_s_413_is_named_and_its_remedy_works(proxies, rows):
    keys, ones = np.arange(rows), np.ones((rows, 16), "f4")
    with sw.connect_sync(proxies["default"]) as ps:
        table = ps.create_table(COUNTER)
        with pytest.raises(sw.InvalidInputError, match="client_max_body_size") as refusal:
            table.push(keys, ones)
        assert refusal.value.code == "too_large" and table.stats().rows == 0
    with sw.connect_sync(proxies["default"], request_bytes_max=900_000) as ps:
        ps.table("t").push(keys, ones)
        assert (ps.table("t").pull(keys) == 1).all()


def test_nginx_s_502_is_ridden_out_while_a_shard_restarts(shard, proxies):
    with sw.connect_sync(proxies["default"], deadline_s=120) as ps, ThreadPoolExecutor() as pool:
        table = ps.create_table(COUNTER)
        table.push(KEYS, ONES)
        shard.kill(0)
        sent, pushing = ps.traffic[0], pool.submit(table.push, KEYS, ONES)
        wait_for(lambda: ps.traffic[0] > sent + 3 * ONES.nbytes or pushing.done())
        shard.start(0)
        pushing.result()
        assert (table.pull(KEYS) == 2).all()


@pytest.mark.anyio
@pytest.mark.parametrize("transfer", ["float32", "float16"])
@pytest.mark.parametrize("fate", ["hint", "time out", "close early"])
async def test_1xx_408_and_a_body_that_ends_too_soon_change_no_result(shard, fate, transfer):
    async with proxy_for(shard.ports[0]) as proxy:
        proxy.fate = lambda head: fate if fate == "hint" or len(proxy.seen) % 2 else "pass"
        async with sw.connect(proxy.url, transfer=transfer) as ps:
            table = await ps.create_table(COUNTER)
            dense = await ps.create_table(sw.DenseSpec("d", (9000,), sw.Sum(), sw.Zeros()))
            for step in range(1, 4):
                await table.push(KEYS, ONES), await dense.push(np.ones(9000))
                rows = await ps.pull({"t": KEYS, "d": None})
                assert (rows["t"] == step).all() and (rows["d"] == step).all()


@pytest.mark.anyio
async def test_a_silent_address_behind_a_name_does_not_cost_an_attempt(shard, monkeypatch):
    with ExitStack() as stack:
        # Once its queue is full, a listener answers nothing, as a machine that is gone.
        silent = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
        stack.enter_context(socket.create_connection(silent.getsockname()))
        with pytest.raises(TimeoutError):
            socket.create_connection(silent.getsockname(), 0.1)
        addresses = [silent.getsockname(), ("127.0.0.1", shard.ports[0])]

        async def look_up(*_, **__):
            return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", each) for each in addresses]

        monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", look_up)
        # Every attempt would begin with the silent one, so none could succeed by waiting.
        async with sw.connect(f"http://localhost:{shard.ports[0]}", deadline_s=10) as ps:
            assert await ps.tables() == {}


@pytest.mark.parametrize(
    ("given", "is_shared"),
    [("ps", True), ("ps.ml.svc.cluster.local", True), ("localhost", False), ("ps-0.ps", False)],
)
def test_a_lone_shard_is_reached_by_its_own_name_only_behind_its_service(given, is_shared):
    assert _may_be_shared(f"http://{given}:8470", ["http://ps-0.ps.ml.svc:8470"]) == is_shared
    assert not _may_be_shared(f"http://{given}:8470", ["http://[::]:8470"])


def test_the_variable_sets_the_deadline(monkeypatch):
    url = f"http://127.0.0.1:{free_ports(1)[0]}"
    monkeypatch.setenv("SHARDWELL_DEADLINE", "0.2")
    with pytest.raises(sw.UnavailableError, match=r"within 0\.2 s"):
        sw.connect_sync(url)
    with pytest.raises(sw.UnavailableError, match=r"within 0\.1 s"):
        sw.connect_sync(url, deadline_s=0.1)
    monkeypatch.setenv("SHARDWELL_DEADLINE", "10m")
    with pytest.raises(sw.InvalidInputError, match="SHARDWELL_DEADLINE"):
        sw.connect_sync(url)


BOTH_FAMILIES = """
import shardwell as sw
for number, host in enumerate(["[::1]", "127.0.0.1"], 1):
    with sw.connect_sync(f"http://{host}:8470", deadline_s=120) as ps:
        table = ps.create_table(sw.SparseSpec("t", 1, sw.Sum(), sw.Zeros()))
        table.push([1], [[1]])
        assert table.pull([1]).item() == table.pull([1]).item() == number
"""


@pytest.mark.slow
def test_the_image_s_address_takes_ipv6_and_ipv4():
    """In a network namespace of its own, since it listens on every address."""
    apart = [needs.program("unshare"), "--map-root-user", "--net", "sh", "-ec"]
    ip = needs.program("ip")
    check = f"{ip} link set lo up; grep -q lo /proc/net/if_inet6"
    if subprocess.run([*apart, check], capture_output=True).returncode:
        needs.lacking("a network namespace with IPv6")
    flags = "--host=:: --no-auth --in-memory --log-level=error"
    script = f'{check}; "$1" serve {flags} & trap "kill $!" EXIT; "$2" -c "$3"'
    subprocess.run([*apart, script, "-", SHARDWELL, sys.executable, BOTH_FAMILIES], check=True)
