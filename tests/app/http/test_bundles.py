"""Frames of version 2, as a client in another language would send them."""

import httpx
import numpy as np
import pytest

import shardwell as sw
from support.shards import http
from support.wire import FRAME, bundle, frame, frame_2

A, B = ("a", 2, [2, 4], [[1, 2], [3, 4]]), ("b", 1, [2], [[5]])
GOOD = frame_2(bundle(A, B))


@pytest.fixture(scope="module")
def clusters(either_server):
    return either_server


@pytest.fixture
def ps(connect):
    ps = connect(2)
    for name, dim in ("a", 2), ("b", 1):
        ps.create_table(sw.SparseSpec(name, dim, sw.SGD(1), sw.Zeros()))
    return ps


@pytest.fixture
def post(clusters, ps):
    def post(path, body, **headers):
        return http.post(clusters[2].url + path, content=body, headers=FRAME | headers)

    return post


def floats(response):
    return np.frombuffer(response.raise_for_status().content, "<f4").tolist()


@pytest.mark.slow
def test_one_request_pushes_to_several_tables_and_then_pulls(post):
    both = frame_2(bundle(A, B, rates=[np.nan, 2]), bundle(("b", 1, [2, 6]), ("a", 2, [4])))
    assert floats(post("/v2/push", both)) == [-10, 0, -3, -4]
    assert floats(post("/v2/set", frame_2(bundle(("a", 2, [2, 2], [[7, 7], [8, 9]]))))) == []
    assert floats(post("/v2/pull", frame_2(bundle(("a", 2, [2, 4, 2]))))) == [8, 9, -3, -4, 8, 9]


def test_a_write_id_applies_a_push_once_and_its_pull_each_time(clusters, ps, post):
    http.put(f"{clusters[2].url}/v1/clients/me").raise_for_status()
    body = frame_2(bundle(B), bundle(("b", 1, [2])), client="me")
    assert floats(post("/v2/push", body)) == [-5]
    ps.table("b").push([2], [[1]])
    assert floats(post("/v2/push", body)) == [-6]
    assert post("/v2/push", frame_2(bundle(B), client="you")).json()["code"] == "unknown_client"


def both_ways(pushes, pulls):
    """The same request as JSON of version 1, and as a frame of version 2."""
    arrays = {f"{n}.keys": each[2] for n, each in enumerate([*pushes, *pulls])}
    arrays |= {f"{n}.values": each[3] for n, each in enumerate(pushes)}
    fields = {"pushes": pushes, "pulls": pulls}
    fields = {name: [{"table": each[0]} for each in own] for name, own in fields.items()}
    types = {"keys": "u8", "values": "f4"}
    arrays = {f"arrays/{n}": np.array(own, types[n.split(".")[1]]) for n, own in arrays.items()}
    bundles = [bundle(*own) for own in (pushes, pulls) if own]
    return {"/v1/push": frame(fields, **arrays), "/v2/push": frame_2(*bundles)}


@pytest.mark.parametrize("path", ["/v1/push", "/v2/push"])
@pytest.mark.parametrize(
    ("pushes", "pulls", "status"),
    [
        ([A], [("b", 1, [3])], 422),
        ([A], [("absent", 1, [2])], 404),
        ([A, ("b", 1, [3], [[1]])], [], 422),
        ([A, ("b", 1, [2], [[np.nan]])], [], 422),
        ([A, ("b", 1, [2, 2], [[3e38], [3e38]])], [], 422),
        ([A, ("absent", 1, [2], [[1]])], [], 404),
        ([A], [("b", 1, np.zeros(2**20))], 413),
    ],
    ids=["stray pull", "no table to pull", "stray", "NaN", "overflow", "no table", "too many"],
)
def test_one_bad_part_refuses_the_whole_request(ps, post, path, pushes, pulls, status):
    assert post(path, both_ways(pushes, pulls)[path]).status_code == status
    assert [each.rows for each in ps.tables().values()] == [0, 0]


def test_an_answer_too_large_for_json_is_refused_before_the_push(clusters, ps):
    body = {"pushes": [{"table": "b"}], "pulls": [{"table": "a"}]}
    body["arrays"] = {"0.keys": [2], "0.values": [[1]], "1.keys": [2] * 600_000}
    assert http.post(f"{clusters[2].url}/v1/push", json=body).status_code == 413
    assert ps.table("b").stats().rows == 0


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (GOOD[:-8], "malformed_body"),
        (GOOD + bytes(8), "malformed_body"),
        (GOOD[:30], "malformed_body"),
        (frame(keys=np.uint64([2])), "unsupported_version"),
        (frame_2(bundle(A[:3])), "malformed_body"),
        (frame_2(bundle(A, A)), "invalid_input"),
        (frame_2(bundle(("a", 1, [2], [[1]]))), "table_replaced"),
        (frame_2(bundle(("../a", 2, [2], [[1, 1]]))), "malformed_body"),
        (frame_2(bundle(A, rates=[-1])), "invalid_input"),
        (frame_2(bundle(A, rates=[np.inf])), "invalid_input"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_frames(ps, post, body, code):
    assert post("/v2/push", body).json()["code"] == code
    assert [each.rows for each in ps.tables().values()] == [0, 0]


@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_request_that_offers_an_upgrade_is_served_with_its_body(
    request, clusters, connect, is_chunked
):
    table = connect(2).create_table(sw.SparseSpec("t", 2, counts=sw.Counts(min_score=5)))
    table.push(np.arange(100), np.ones((100, 2)))
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAMA"}
    body = b'{"min_score": 0}'
    response = http.post(
        f"{clusters[2].url}/v1/tables/t/shrink",
        content=iter([body]) if is_chunked else body,
        headers=offer,
    )
    assert table.stats().rows == 100
    # Uvicorn's own connection drops such a body, which the app then refuses.
    is_stock = request.node.callspec.params["either_server"] == "stock"
    assert response.status_code in ((200, 400) if is_stock else (200,))


def test_a_table_may_come_twice_in_a_push_of_version_1(ps, post):
    keys = [np.arange(0, 6000, 2), np.arange(3000, 60_000, 2)]
    pushes = [("b", 1, own, np.ones((own.size, 1))) for own in keys]
    post("/v1/push", both_ways(pushes, [])["/v1/push"]).raise_for_status()
    rows = ps.table("b").pull(np.arange(60_000))[:, 0]
    assert (-rows).tolist() == np.bincount(np.concatenate(keys), minlength=60_000).tolist()
    assert ps.table("b").stats().rows == 30_000


@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_refused_body_is_passed_over_and_its_connection_serves_on(clusters, ps, is_chunked):
    piece = b" " * (3 << 20)  # two of them are over the limit for JSON
    with httpx.Client(base_url=clusters[2].url, trust_env=False, timeout=60) as client:
        for path, status in ("/v1/tables/a/pull", 413), ("/v1/absent", 404):
            refused = client.post(path, content=iter([piece] * 2) if is_chunked else piece * 2)
            assert refused.status_code == status
            assert client.post("/v1/tables/b/pull", json={"keys": [2]}).json() == {"values": [[0]]}
