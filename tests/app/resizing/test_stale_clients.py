"""Clients that learn of a resize only from a refusal."""

import httpx
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shardwell as sw
from shardwell.protocol.specs import GeoSpec
from support.faults import Durable
from support.shards import http

ONES = sw.SparseSpec("t", 1, sw.Sum(), sw.Zeros())
SPECS = [
    sw.DenseSpec("dense", (13, 31), sw.Adam(0.1)),
    sw.SparseSpec("adam", 5, sw.Adam(0.1)),
    sw.SparseSpec("half", 3, sw.SGD(0.1), dtype="float16"),
    sw.SparseSpec("counted", 2, counts=sw.Counts(), admission=sw.AdmitByCount(2)),
    GeoSpec("geo", 4),
]


@pytest.fixture
def cluster(tmp_path):
    with Durable(tmp_path, 2, spares=2, has_log=False, has_wires=False) as cluster:
        yield cluster


def resize(cluster, urls):
    with sw.connect_sync(cluster.urls[0]) as operator:
        operator.resize(urls)


class FullShardTransport(httpx.AsyncHTTPTransport):
    """A transport that passes `allowed` requests to `path`, and then answers as a full shard."""

    path, allowed = None, 0

    async def handle_async_request(self, request):
        if request.url.path == self.path:
            self.allowed -= 1
            if self.allowed < 0:
                problem = sw.MemoryLimitError("it is full").to_problem()
                return httpx.Response(507, content=problem.model_dump_json())
        return await super().handle_async_request(request)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"request_bytes_max": 700, "transfer": "bfloat16", "namespace": "trial"}]
)
def test_every_call_on_many_tables_gives_the_bits_of_a_cluster_that_stayed(
    cluster, connect, rng, options
):
    def both(call):
        ours, theirs = call(ps), call(model)
        for name in theirs or ():
            assert_array_equal(ours[name], theirs[name], strict=True)
        return ours

    def batch():
        return {spec.name: rng.integers(90, size=60) for spec in SPECS} | {"dense": None}

    with sw.connect_sync(cluster.urls, **options) as ps:
        model = connect(1, **options)
        for spec in SPECS:
            ps.create_table(spec), model.create_table(spec)
        keys, lr = batch(), {"adam": 0.5}
        rows = both(lambda client: client.pull(keys))
        for count in (3, 1, 4, 2):
            grads = {name: (keys[name], pulled - 1) for name, pulled in rows.items()}
            grads["dense"], clicks = rows["dense"] - 1, {"counted": keys["counted"] % 2}
            keys = batch()
            resize(cluster, cluster.all_urls[:count])
            rows = both(lambda client: client.push(grads, lr=lr, clicks=clicks, then_pull=keys))  # noqa: B023
        for count, call in [
            (3, lambda client: client.table("adam").set(range(40), np.ones((40, 5)))),
            (1, lambda client: {"deleted": client.table("counted").delete(range(40))}),
            (4, lambda client: client.pull(keys)),
        ]:
            handles = [
                {spec.name: client.table(spec.name) for spec in SPECS} for client in (ps, model)
            ]
            ps.table, model.table = (tables.get for tables in handles)  # opening would reveal it
            resize(cluster, cluster.all_urls[:count])
            both(call)
        both(lambda client: {spec.name: client.table(spec.name).digest() for spec in SPECS})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "path", "allowed", "applied"),
    [(1, "/v2/push", 2, [1, 0] * 3), (3, "/v2/pull", 0, [1] * 6)],
    ids=["the rest of the push", "the pull after it"],
)
def test_a_failure_after_a_part_was_routed_anew_is_a_partial_write(
    cluster, count, path, allowed, applied
):
    transport, keys = FullShardTransport(), np.arange(6)
    with sw.connect_sync(cluster.urls, transport=transport) as ps:
        table = ps.create_table(ONES)
        resize(cluster, cluster.all_urls[:count])
        transport.path, transport.allowed = path, allowed
        with pytest.raises(sw.PartialWriteError, match="it is full"):
            ps.push({"t": (keys, np.ones((6, 1)))}, then_pull={"t": keys})
        transport.path = None
        assert table.pull(keys)[:, 0].tolist() == applied


@pytest.mark.slow
def test_a_failure_before_any_part_was_applied_is_none(cluster):
    transport = FullShardTransport()
    with sw.connect_sync(cluster.urls, transport=transport) as ps:
        table = ps.create_table(ONES)
        resize(cluster, cluster.all_urls[:3])
        transport.path, transport.allowed = "/v2/push", 2
        with pytest.raises(sw.MemoryLimitError):
            table.push(np.arange(6), np.ones((6, 1)))
        assert table.stats().rows == 0


def test_all_of_the_shards_are_profiled_and_stopped(cluster):
    with sw.connect_sync(cluster.urls) as ps, sw.connect_sync(cluster.urls) as idle:
        table = ps.create_table(ONES)
        ps.start_profiler()
        resize(cluster, cluster.all_urls[:3])
        table.pull(range(6))
        assert [shard["t"]["pull"] > 0 for shard in ps.stop_profiler()] == [True] * 3
        idle.stop_shards()
    for shard in range(3):
        assert cluster.processes[shard, 0].wait(30) is not None


@pytest.mark.parametrize(("count", "code"), [(1, "pull_moved"), (3, "pull_moved"), (4, None)])
def test_a_rest_push_that_is_sent_again_is_not_told_to_go_elsewhere(cluster, count, code):
    def push(number):
        body = {"pushes": [{"table": "t"}], "pulls": [{"table": "t"}]}
        body["arrays"] = {"0.keys": [5], "0.values": [[1]], "1.keys": [5]}
        headers = {"Shardwell-Write-Id": f"me:{number}:0"}
        return http.post(f"{cluster.urls[1]}/v1/push", json=body, headers=headers).json()

    with sw.connect_sync(cluster.urls) as ps:
        table = ps.create_table(ONES)
        http.put(f"{cluster.urls[1]}/v1/clients/me").raise_for_status()
        assert push(0)["arrays"] == {"0": [[1]]}
        ps.resize(cluster.all_urls[:count])
        assert push(0).get("code") == code
        assert table.pull([5]).tolist() == [[1]]
        assert push(1).get("code") in (("resized", "wrong_shard") if code else (None,))
