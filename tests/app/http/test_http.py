"""A shard as curl, or a client in another language, sees it."""

import os
import secrets
import shutil
import socket
import struct

import numpy as np
import psutil
import pytest
from numba.core.caching import UserProvidedCacheLocator

import shardwell as sw
from shardwell.protocol.routes import ROUTES
from shardwell.runtime.jit import warm_kernels
from support.shards import ROOT, Shards, http, run, status_of, wait_for
from support.wire import FRAME, frame, unframe

KEYS, VALUES = np.uint64([2, 4]), np.float32([[1, 2], [3, 4]])
PUSH = frame(keys=KEYS, values=VALUES)


@pytest.fixture(scope="module")
def clusters(either_server):
    return either_server


@pytest.fixture
def shard(clusters, connect):
    """Shard 0 of 2, with a sparse and a dense table. The test must leave both unchanged."""
    ps = connect(2)
    ps.create_table(sw.SparseSpec("t", 2, sw.SGD(lr=1), sw.Zeros()))
    dense = ps.create_table(sw.DenseSpec("d", (100,), sw.SGD(lr=1)))
    before = ps.tables()
    yield clusters[2].url
    assert ps.tables() == before
    assert not dense.pull().any()


def assert_problem(response, status, code):
    assert response.headers["content-type"] == "application/problem+json"
    problem = response.json()
    assert (response.status_code, problem["status"], problem["code"]) == (status, status, code)
    assert problem["title"] and 0 < len(problem["detail"]) < 1500


def test_json_and_frames_reach_the_same_rows(clusters, connect):
    ps, urls = connect(2), clusters[2].urls
    spec = {
        "kind": "sparse",
        "dim": 2,
        "optimizer": {"kind": "sum"},
        "initializer": {"kind": "zeros"},
    }
    http.put(f"{urls[1]}/v1/tables/t", json=spec).raise_for_status()
    table = f"{urls[0]}/v1/tables/t"
    http.post(f"{table}/push", content=PUSH, headers=FRAME).raise_for_status()
    body = {"keys": [2, 2, -2, 2**64 - 2], "values": [[1, 1]] * 4}
    http.post(f"{table}/push", json=body).raise_for_status()
    expected = [[3, 4], [3, 4], [2, 2]]
    keys = [2, 4, 2**64 - 2]
    assert http.post(f"{table}/pull", json={"keys": keys}).json() == {"values": expected}
    reply = http.post(f"{table}/pull", content=frame(keys=np.uint64(keys)), headers=FRAME)
    assert unframe(reply.content)["values"].tolist() == expected
    assert ps.table("t").pull(keys).tolist() == expected
    assert http.post(f"{table}/pull", json={"keys": []}).json() == {"values": []}
    assert http.get(table).json()["rows_per_shard"] == [3, 0]
    assert http.get(f"{urls[1]}/v1/cluster").json() == {"shard": 1, "shards": 2, "peers": urls}
    http.delete(table).raise_for_status()
    assert http.get(f"{urls[1]}/v1/tables").json() == {"tables": {}}


@pytest.mark.parametrize(
    ("body", "status", "code"),
    [
        (b"", 400, "malformed_body"),
        (PUSH[:-1], 400, "malformed_body"),
        (PUSH + b"\0", 400, "malformed_body"),
        (PUSH[:8] + struct.pack("<I", 2**32 - 1) + PUSH[12:], 400, "malformed_body"),
        (PUSH.replace(b"[2, 2]", b"[2,-2]"), 400, "malformed_body"),
        (frame(keys=KEYS, values=VALUES.astype("c8")), 400, "malformed_body"),
        (frame({"keys": [2, 4]}, keys=KEYS, values=VALUES), 400, "malformed_body"),
        (frame(version=2, keys=KEYS, values=VALUES), 400, "unsupported_version"),
        (frame(keys=KEYS, values=VALUES.reshape(1, 4)), 422, "invalid_input"),
        (frame(keys=KEYS, values=VALUES[:1]), 422, "invalid_input"),
        (frame(keys=KEYS.reshape(1, 2), values=VALUES), 422, "invalid_input"),
        (frame(keys=KEYS.astype("f4"), values=VALUES), 422, "invalid_input"),
        (frame(keys=KEYS), 422, "invalid_input"),
        (frame(values=VALUES), 422, "invalid_input"),
        (frame(keys=KEYS, values=VALUES, lr=VALUES), 422, "invalid_input"),
        (frame(keys=KEYS, values=VALUES, table=KEYS), 422, "invalid_input"),
        (frame(keys=KEYS, values=VALUES * np.float32([1, np.nan])), 422, "invalid_input"),
        (frame(keys=KEYS, values=VALUES * np.float32([1, np.inf])), 422, "invalid_input"),
        (frame(keys=KEYS * 0, values=np.full((2, 2), 3e38, "f4")), 422, "invalid_input"),
        (frame(keys=np.uint64([2, 3]), values=VALUES), 422, "wrong_shard"),
        (frame({"generation": "old"}, keys=KEYS, values=VALUES), 409, "table_replaced"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_frames(shard, body, status, code):
    assert_problem(
        http.post(f"{shard}/v1/tables/t/push", content=body, headers=FRAME), status, code
    )


@pytest.mark.parametrize(
    ("request_line", "body", "status", "code"),
    [
        ("POST tables/t/push", '{"keys": [2], "values": [[1, NaN]]}', 400, "malformed_body"),
        ("POST tables/t/push", '{"keys": [2], "values": [[1, 1e39]]}', 422, "invalid_input"),
        ("POST tables/t/push", '{"keys": [2], "values": [[1, null]]}', 422, "invalid_input"),
        ("POST tables/t/push", '{"keys": [2, 4], "values": [[1], [1, 2]]}', 422, "invalid_input"),
        ("POST tables/t/set", '{"keys": [2.5], "values": [[1, 1]]}', 422, "invalid_input"),
        ("POST tables/t/set", '{"keys": [2], "values": [[1, 1]], "lr": 1}', 422, "invalid_input"),
        ("POST tables/t/pull", '{"keys": [18446744073709551616]}', 422, "invalid_input"),
        ("POST tables/t/pull", '{"keys": 2}', 422, "invalid_input"),
        ("POST tables/t/pull", '{"keys": ' + "[" * 500 + "]" * 500 + "}", 422, "invalid_input"),
        ("POST tables/t/pull", "[" * 100_000, 400, "malformed_body"),
        ("POST tables/t/pull", "[2]", 400, "malformed_body"),
        ("POST tables/t/pull", " " * (4 * 2**20 + 1), 413, "too_large"),
        ("POST tables/t/pull", '{"keys": [' + "2," * 600_000 + "2]}", 413, "too_large"),
        ("POST tables/d/push", '{"values": [1, 2]}', 422, "invalid_input"),
        ("POST tables/d/push", '{"values": [1, 2], "start": 0}', 422, "invalid_input"),
        ("POST tables/d/push", '{"values": [1, 2], "start": 64}', 422, "wrong_shard"),
        ("POST tables/d/pull", '{"keys": [0]}', 422, "invalid_input"),
        ("POST tables/nope/pull", '{"keys": [2]}', 404, "table_not_found"),
        ("GET tables/nope", "", 404, "table_not_found"),
        ("DELETE tables/nope", "", 404, "table_not_found"),
        ("PUT tables/..%2Fx", '{"kind": "sparse", "dim": 2}', 404, "not_found"),
        ("PUT tables/%2E%2E", '{"kind": "sparse", "dim": 2}', 422, "invalid_input"),
        ("PUT tables/u", '{"kind": "sparse", "dim": 2, "name": "v"}', 422, "invalid_input"),
        ("PUT tables/u", '{"kind": "sparse", "dim": 65537}', 422, "invalid_input"),
        ("PUT tables/u", '{"kind": "dense", "shape": [99999, 99999]}', 422, "invalid_input"),
        ("PUT tables/t", '{"kind": "sparse", "dim": 3}', 409, "spec_mismatch"),
        ("PATCH tables/t", '{"lr": null}', 422, "invalid_input"),
        ("POST save", '{"name": "../x"}', 422, "invalid_input"),
        ("POST load", '{"name": "/etc"}', 422, "invalid_input"),
        ("POST load", '{"name": "never"}', 404, "checkpoint_not_found"),
        ("GET save", "", 405, "method_not_allowed"),
        ("GET nothing", "", 404, "not_found"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_requests(shard, request_line, body, status, code):
    method, path = request_line.split()
    assert_problem(http.request(method, f"{shard}/v1/{path}", content=body), status, code)


def test_an_oversized_body_is_refused_before_it_is_sent(shard):
    head = f"POST /v1/tables/t/push HTTP/1.1\r\nhost: localhost\r\ncontent-length: {2**40}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", int(shard.rsplit(":")[2])), 10) as connection:
        connection.sendall(head.encode())
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")
    chunked = (b" " * 2**20 for _ in range(5))
    assert_problem(http.post(f"{shard}/v1/tables/t/push", content=chunked), 413, "too_large")


@pytest.mark.parametrize("way", ["whole", "in two", "expecting", "chunked"])
def test_large_bodies_follow_each_other_on_one_connection(clusters, connect, way):
    table = connect(1).create_table(sw.SparseSpec("t", 64, sw.Sum(), sw.Zeros()))
    body = frame(keys=np.arange(5000, dtype="u8"), values=np.ones((5000, 64), "f4"))
    head = f"POST /v1/tables/t/push HTTP/1.1\r\ncontent-type: {FRAME['content-type']}\r\n".encode()
    if way == "chunked":
        head, body = (
            head + b"transfer-encoding: chunked",
            b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body),
        )
    else:
        head += b"expect: 100-continue\r\n" * (way == "expecting") + b"content-length: %d" % len(
            body
        )
    last = b"HEAD /v1/tables HTTP/1.1\r\n\r\nGET /healthz HTTP/1.1\r\nconnection: close\r\n\r\nmore"
    requests = (head + b"\r\n\r\n" + body) * 3 + last
    with socket.create_connection(("127.0.0.1", clusters[1].ports[0]), 60) as connection:
        cut = len(head) + 1000 if way == "in two" else 0
        connection.sendall(requests[:cut])
        http.get(f"{clusters[1].url}/healthz")  # by now it has read that much
        connection.sendall(requests[cut:])
        with connection.makefile("rb") as stream:
            assert stream.read().count(b"HTTP/1.1 200") == 5
    assert (table.pull(np.arange(5000)) == 3).all()


def test_a_large_body_that_is_cut_off_changes_nothing(shard, clusters):
    body = frame(keys=np.arange(0, 200_000, 2, dtype="u8"), values=np.ones((100_000, 2), "f4"))
    head = f"POST /v1/tables/t/push HTTP/1.1\r\ncontent-type: {FRAME['content-type']}\r\n"

    def in_flight():
        return "shardwell_in_flight_bytes 0.0" not in http.get(f"{shard}/metrics").text

    with socket.create_connection(("127.0.0.1", clusters[2].ports[0])) as connection:
        connection.sendall(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body[:-1])
        wait_for(in_flight)
    wait_for(lambda: not in_flight(), 10)
    assert http.get(f"{shard}/v1/tables/t").json()["rows"] == 0
    assert http.post(f"{shard}/v1/tables/t/pull", json={"keys": [0]}).json()["values"] == [[0, 0]]


def test_an_answer_too_big_to_send_is_refused(clusters, connect):
    connect(1).create_table(sw.SparseSpec("t", 65_536))
    body = frame(keys=np.zeros(1_000_000, np.uint64))
    response = http.post(f"{clusters[1].url}/v1/tables/t/pull", content=body, headers=FRAME)
    assert_problem(response, 413, "too_large")


def test_other_web_sites_cannot_write(shard):
    headers = {"sec-fetch-site": "cross-site"}
    assert_problem(http.delete(f"{shard}/v1/tables/t", headers=headers), 403, "cross_site")


@pytest.mark.parametrize(
    "agent", ["curl/8", "gotham-ranker/1.0", "bundle-sync/2", "Mozilla/5.0 PowerShell/7.4", "node"]
)
def test_the_user_agent_changes_nothing(clusters, connect, agent):
    key, table = 2**60 + 1, f"{clusters[1].url}/v1/tables/t"
    connect(1).create_table(sw.SparseSpec("t", 1)).set([key], [[3]])
    headers = {"user-agent": agent}
    answer = http.post(f"{table}/lookup", json={"keys": [key]}, headers=headers)
    assert answer.json()["values"] == [[3]]
    assert http.post(f"{table}/scan", headers=headers).json()["arrays"]["0.keys"] == [key]
    assert_problem(
        http.post(f"{table}/lookup", json={"keys": [float(key)]}, headers=headers),
        422,
        "invalid_input",
    )


def test_axios_gets_large_keys_as_strings_and_may_send_them_as_numbers(clusters, connect):
    keys, table = [2**53 - 1, 2**53, 2**60 + 1], f"{clusters[1].url}/v1/tables/t"
    connect(1).create_table(sw.SparseSpec("t", 1)).set(keys, [[1], [2], [3]])
    headers = {"user-agent": "axios/1.7.9"}
    page = http.post(f"{table}/scan", headers=headers).json()
    assert set(page["arrays"]["0.keys"]) == {2**53 - 1, str(2**53), str(2**60 + 1)}
    answer = http.post(f"{table}/lookup", json={"keys": keys}, headers=headers)
    assert answer.json()["values"] == [[1], [2], [3]]


@pytest.mark.parametrize("path", ["/v1/tables/t/push", "/v1/push"])
def test_a_retried_push_gets_its_first_outcome_after_its_table_was_dropped(clusters, connect, path):
    ps, url, client = connect(1), clusters[1].url, secrets.token_hex(8)
    ps.create_table(sw.SparseSpec("t", 1))
    body = {"keys": [1], "values": [[1]]}
    if path == "/v1/push":
        body = {"pushes": [{"table": "t"}], "arrays": {"0.keys": [1], "0.values": [[1]]}}

    def push(number, **more):
        headers = {"shardwell-write-id": f"{client}:{number}:0"}
        return http.post(url + path, json=body | more, headers=headers)

    http.put(f"{url}/v1/clients/{client}").raise_for_status()
    first = push(0).raise_for_status().json()
    ps.drop_table("t")
    assert push(0).raise_for_status().json() == first
    assert_problem(push(1), 404, "table_not_found")
    if path == "/v1/push":
        assert_problem(push(0, pulls=[{"table": "t"}]), 502, "partial_write")


def test_requests_for_several_tables_may_name_none(shard):
    assert http.post(f"{shard}/v1/pull", json={"pulls": []}).json() == {"arrays": {}}
    assert http.post(f"{shard}/v1/push", json={}).json() == {"arrays": {}}


def test_the_api_document_has_every_route(shard):
    paths = http.get(f"{shard}/openapi.json?all").json()["paths"]
    assert all(paths[route.path][route.method.lower()]["summary"] for route in ROUTES.values())
    assert (
        FRAME["content-type"] in paths["/v1/tables/{table}/push"]["post"]["requestBody"]["content"]
    )
    assert status_of(f"{shard}/docs") == 200


def test_a_shard_binds_to_loopback(clusters):
    sockets = psutil.Process(clusters[1].processes[0].pid).net_connections()
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}


@pytest.mark.slow
def test_ready_waits_for_the_kernels_and_clients_wait_for_ready(tmp_path):
    warm_kernels()
    for package in (ROOT / "client", ROOT / "app"):  # all but Paddle's rules, which take seconds
        for file in package.rglob("__pycache__/*.nb?"):
            subfolder = UserProvidedCacheLocator.get_suitable_cache_subpath(str(file.parent))
            if "paddle" not in file.name:
                (tmp_path / subfolder).mkdir(exist_ok=True)
                shutil.copy(file, tmp_path / subfolder)
    with Shards(1, wait=False, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}) as shards:
        wait_for(lambda: status_of(f"{shards.url}/healthz") == 200)
        assert_problem(http.get(f"{shards.url}/readyz"), 503, "not_ready")
        with sw.connect_sync(shards.url) as ps:
            assert status_of(f"{shards.url}/readyz") == 200
            compiled = set(tmp_path.rglob("*.nbc"))
            ps.create_table(sw.SparseSpec("t", 3, sw.Ftrl())).push([1], [[1, 2, 3]])
            assert set(tmp_path.rglob("*.nbc")) == compiled != set()


def test_sigterm_finishes_a_request_in_flight():
    with Shards(1) as shards:
        spec = {"kind": "sparse", "dim": 2}
        http.put(f"{shards.url}/v1/tables/t", json=spec).raise_for_status()

        def slowly():
            yield PUSH[:20]
            wait_for(lambda: status_of(f"{shards.url}/healthz"))
            shards.processes[0].terminate()
            wait_for(lambda: status_of(f"{shards.url}/healthz") is None)
            yield PUSH[20:]

        response = http.post(f"{shards.url}/v1/tables/t/push", content=slowly(), headers=FRAME)
        assert (response.status_code, shards.processes[0].wait(60)) == (200, 0)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--shards", "2"], "--peers must list 2"),
        (["--shards", "1", "--peers", "http://127.0.0.1:1,http://127.0.0.1:2"], "--peers"),
        (["--shard", "1"], "--shard is 1"),
    ],
)
def test_serve_checks_its_flags(flags, cause):
    done = run("serve", *flags, check=False)
    assert done.returncode == 1 and cause in done.stderr


def test_serve_takes_its_flags_from_the_environment(clusters):
    done = run("serve", check=False, env=os.environ | {"SHARDWELL_PORT": str(clusters[1].ports[0])})
    assert f"cannot listen on 127.0.0.1, port {clusters[1].ports[0]}" in done.stderr
