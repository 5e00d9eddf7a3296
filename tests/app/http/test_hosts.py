"""A shard without tokens refuses web pages, by `Host` and `Origin`."""

import json
import re
import socket
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

import shardwell as sw
from shardwell.protocol import requests
from shardwell.protocol.layout import ShardLayout, ShardPlace
from shardwell.protocol.routes import ROUTES
from shardwell_server.http.call import HttpCall
from shardwell_server.http.endpoint import Endpoint
from shardwell_server.http.hosts import HostPolicy
from support.shards import Forked, Shards, free_ports, http, run, status_of, wait_for

PASSING = [
    "",
    "host: 127.0.0.1:PORT",
    "host: 192.0.2.7",
    "host: [::1]:PORT",
    "host: [fe80::1%25eth0]:PORT",
    "HOST: LocalHost.:PORT",
    "host: localhost|host: localhost",
    "host: localhost:PORT|origin: http://LOCALHOST:PORT|sec-fetch-site: same-origin",
    "host: [::1]:PORT|origin: http://[::1]:PORT",
    "host: localhost|origin: http://localhost:80",
    "host: localhost|sec-fetch-site: none",
    "host: localhost|sec-fetch-site: cross-site|sec-fetch-mode: navigate",
]
REFUSED = [
    "host: page.example:PORT",
    "host: page.example:PORT|origin: http://page.example:PORT|sec-fetch-site: same-origin",
    "host: localhost.page.example",
    "host: page.localhost",
    "host: 127.0.0.1.page.example",
    "host: localhost:PORT@page.example",
    "host: [page.example]",
    "host: localhost..",
    "host: \xe9",
    "host:",
    "host: page.example|host: localhost",
    "host: localhost|host: page.example",
    "host: 127.0.0.1:PORT|origin: http://127.0.0.1:3000",
    "host: 127.0.0.1:PORT|origin: http://127.0.0.1",
    "host: 127.0.0.1:PORT|origin: http://192.0.2.7:PORT",
    "host: 127.0.0.1:PORT|origin: http://page.example:PORT",
    "host: 127.0.0.1:PORT|origin: file://127.0.0.1:PORT",
    "host: 127.0.0.1:PORT|origin: null",
    "host: 127.0.0.1:PORT|origin:",
    "host: 127.0.0.1:PORT|origin: http://page.example|origin: http://127.0.0.1:PORT",
    "origin: http://127.0.0.1:PORT",
    "host: localhost|sec-fetch-site: same-site|sec-fetch-mode: no-cors",
]


def send(port, headers, target="/v1/cluster"):
    """Send a GET with exactly these headers, which have bars between them. Return the answer."""
    lines = [f"GET {target} HTTP/1.1", *filter(None, headers.split("|")), "connection: close"]
    # With the length last, the shard's own connection caches the head.
    head = "\r\n".join([*lines, "content-length: 0", "", ""]).replace("PORT", str(port))
    with socket.create_connection(("127.0.0.1", port), 60) as connection:
        connection.sendall(head.encode("latin-1"))
        with connection.makefile("rb") as stream:
            return json.loads(stream.read().partition(b"\r\n\r\n")[2])


def passes(port, headers, target="/v1/cluster"):
    answer = send(port, headers, target)
    assert "peers" in answer or (answer["status"], answer["code"]) == (403, "cross_site")
    return "peers" in answer


def test_only_the_shard_s_own_hosts_and_origins_pass(either_server):
    port = either_server[1].ports[0]
    for _ in range(2):  # the second time from the cache of heads
        assert [headers for headers in PASSING + REFUSED if passes(port, headers)] == PASSING
    assert "--allow-host page.example" in send(port, "host: Page.Example:1")["detail"]


def test_an_absolute_target_does_not_hide_the_host(either_server):
    port = either_server[1].ports[0]
    assert passes(port, "host: localhost:PORT", "http://localhost:PORT/v1/cluster")
    assert not passes(port, "host: page.example", "http://page.example/v1/cluster")
    assert not passes(port, "host: page.example", "http://localhost:PORT/v1/cluster")


@pytest.mark.parametrize("headers", [{"host": "page.example"}, {"origin": "http://127.0.0.1:3000"}])
def test_every_route_but_the_probes_is_checked(either_server, headers):
    url = either_server[1].url
    calls = [(route.method, re.sub(r"\{\w+\}", "t", route.path)) for route in ROUTES.values()]
    others = ("/metrics", "/docs", "/docs/start.js", "/openapi.json", "/unknown", "/healthz/")
    calls += [("GET", path) for path in others] + [("OPTIONS", "/v1/save"), ("PUT", "/docs")]
    with sw.connect_sync(url) as ps:
        table = ps.create_table(sw.SparseSpec("t", 1))
        table.set([7], [[1]])
        for method, path in calls:
            answer = http.request(method, url + path, headers=headers, content="{}")
            assert (answer.status_code, answer.json()["code"]) == (403, "cross_site"), path
        assert table.pull([7]).tolist() == [[1]]
        ps.drop_table("t")
    for probe in ("/healthz", "/readyz"):
        assert http.get(url + probe, headers=headers).status_code == 200


@pytest.mark.slow
def test_allowed_names_pass_as_hosts_and_as_origins():
    flags = ["--allow-host=PS.example.,other.example:8443", "--allow-host=third.example"]
    allowed = [
        "host: ps.example:PORT",
        "host: other.example",
        "host: third.example|origin: https://third.example",
        "host: 127.0.0.1:PORT|origin: https://ps.example",
        "host: 127.0.0.1:PORT|origin: https://other.example:8443",
    ]
    refused = [
        "host: sub.ps.example",
        "host: ps.example:PORT|origin: http://ps.example:3000",
        "host: other.example|origin: https://page.example",
    ]
    with Shards(1, flags=flags) as shards:
        assert [
            headers for headers in allowed + refused if passes(shards.ports[0], headers)
        ] == allowed


@pytest.mark.parametrize("name", ["*", "https://ps.example"])
def test_an_allowed_name_must_be_a_host(tmp_path, name):
    done = run("serve", "--port=0", f"--allow-host={name}", check=False, timeout=60, cwd=tmp_path)
    assert done.returncode == 1 and "--allow-host" in done.stderr


@pytest.mark.slow
def test_peers_names_pass_also_after_a_resize(tmp_path):
    # These short forms resolve to loopback with no DNS, and to the check they are names.
    names, ports = ["127.1", "127.0.1"], free_ports(2)
    urls = [f"http://{name}:{port}" for name, port in zip(names, ports, strict=True)]
    with ExitStack() as stack:
        for shard, port in enumerate(ports):
            flags = [f"--shard={shard}", "--shards=1", f"--peers={','.join(urls[: shard + 1])}"]
            flags.append(f"--checkpoints={tmp_path}/store")
            process = Forked(
                ["serve", f"--port={port}", "--log-level=error", *flags], folder=tmp_path
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
        wait_for(lambda: all(status_of(f"{url}/readyz") == 200 for url in urls))
        ps = stack.enter_context(sw.connect_sync(urls[0]))
        table = ps.create_table(sw.SparseSpec("t", 1))
        table.set([0, 1], [[1], [2]])
        assert [passes(ports[0], f"host: {name}") for name in names] == [True, False]
        ps.resize(urls)
        assert table.pull([0, 1]).tolist() == [[1], [2]]
        assert all(passes(port, f"host: {name}") for port in ports for name in names)


def test_both_replicas_names_pass():
    urls = ("http://a-0:8470|http://b-0:8470", "http://A-1.svc.:8470 | http://b_1:8470")
    placement = SimpleNamespace(target=None, retired=[])
    shard = SimpleNamespace(place=ShardPlace(0, ShardLayout(0, urls)), placement=placement)
    policy = HostPolicy(SimpleNamespace(url=urls[0], shard=shard))
    for host in (b"a-0", b"b-0:8470", b"a-1.svc", b"b_1"):
        policy.check_without_token(SimpleNamespace(headers={b"host": host}))
    with pytest.raises(sw.InvalidInputError, match="--allow-host a-2"):
        policy.check_without_token(SimpleNamespace(headers={b"host": b"a-2"}))


@pytest.mark.anyio
async def test_a_request_that_has_not_passed_the_middleware_has_no_scope():
    class UncheckedCall(HttpCall):
        read = respond = None

    endpoint = Endpoint(SimpleNamespace(handle=None, lane_of=str), requests.ListTables, {})
    with pytest.raises(sw.AccessError) as raised:
        await endpoint.serve(UncheckedCall("GET", {}, 0, None))
    assert raised.value.code == "forbidden"
