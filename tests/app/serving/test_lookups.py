"""Lookups over plain HTTP, and keys as strings in every JSON body."""

import json
import subprocess

import numpy as np
import pytest

import shardwell as sw
from shardwell.protocol.specs import GeoSpec
from support import needs
from support.shards import Shards, http, wait_for
from support.wire import FRAME, INTERNAL, frame, unframe

SPEC = sw.SparseSpec("t", 2, sw.Sum())
LARGE = [2**53 + 1, 2**63 + 5, 2**64 - 1]


@pytest.fixture
def ps(connect):
    return connect(3)


def post(url, path, headers=None, **body):
    return http.post(f"{url}/v1{path}", json=body, headers=headers)


def values_in(answer):
    return np.array(answer["values"], np.float32)


@pytest.mark.parametrize(
    "spec",
    [
        SPEC,
        SPEC.with_changes({"dtype": "bfloat16"}),
        SPEC.with_changes({"admission": sw.AdmitByCount(2)}),
    ],
)
@pytest.mark.parametrize("missing", ["initial", "zeros"])
def test_any_shard_answers_for_any_keys(ps, clusters, spec, missing):
    table, stored = ps.create_table(spec), [0, 1, 2, *LARGE]
    table.set(stored, np.arange(12).reshape(6, 2))
    keys = [*stored, 1, 77, 2**53]
    sent = [0, "1", 2, str(LARGE[0]), LARGE[1], "-1", 1, "77", str(2**53)]
    for url in clusters[3].urls:
        answer = post(url, "/tables/t/lookup", keys=sent, missing=missing).json()
        assert answer.keys() == {"values", "found"} and answer["found"] == [True] * 7 + [False] * 2
        assert answer["values"][:7] == [[2 * n, 2 * n + 1] for n in (0, 1, 2, 3, 4, 5, 1)]
        assert (values_in(answer) == table.pull(keys, missing=missing)).all()


def test_raw_ids_are_hashed_as_in_training(ps, clusters):
    table, ids = ps.create_table(SPEC), ["ada", "Zoë 🙂", 7, -3, 2**63 + 1, 1.5, None]
    table.set(sw.hash_ids("user", ids), rows := np.arange(14).reshape(7, 2))
    same = ["ada", "Zoë 🙂", "7", -3.0, 2**63 + 1, "1.5", ""]
    for sent in (ids, same):
        answer = post(clusters[3].urls[2], "/tables/t/lookup", slot="user", ids=sent).json()
        assert answer == {"values": rows.tolist(), "found": [True] * 7}
    answer = post(clusters[3].url, "/tables/t/lookup", slot="item", ids=ids).json()
    assert not any(answer["found"])


def test_a_lookup_may_be_empty_large_or_a_frame(ps, clusters):
    url, keys = clusters[3].urls[1], np.arange(50_000, dtype=np.uint64)
    ps.create_table(SPEC).set(keys, rows := np.arange(100_000).reshape(-1, 2))
    for body in ({"keys": []}, {"slot": "s", "ids": []}):
        assert post(url, "/tables/t/lookup", **body).json() == {"values": [], "found": []}
    answer = post(url, "/tables/t/lookup", keys=list(map(str, keys))).json()
    assert (values_in(answer) == rows).all()
    arrays = unframe(
        http.post(f"{url}/v1/tables/t/lookup", content=frame(keys=keys), headers=FRAME).content
    )
    assert (arrays["values"] == rows).all() and arrays["found"].all()


@pytest.mark.parametrize(
    ("table", "body", "cause"),
    [
        ("t", {}, "either keys, or ids"),
        ("t", {"ids": ["a"]}, "with their slot"),
        ("t", {"keys": [1], "slot": "s", "ids": ["a"]}, "either keys, or ids"),
        ("t", {"keys": ["ada"]}, "`slot` and `ids`"),
        *(("t", {"keys": ["1", each]}, "integers") for each in ("", "1 2", "1e3", "٣", 1.0, True)),
        ("t", {"keys": [str(2**64)]}, "64 bits"),
        ("t", {"keys": [2**64]}, "integers"),
        ("t", {"keys": [[1, 2]]}, "flat list"),
        ("t", {"slot": "s", "ids": [2**70 + 1]}, "as a string"),
        ("t", {"slot": "s", "ids": [["a"]]}, "ids"),
        ("d", {"keys": [1]}, "is dense"),
        ("absent", {"keys": [1]}, "no table 'absent'"),
    ],
)
def test_a_bad_lookup_is_refused_with_its_cause(ps, clusters, table, body, cause):
    ps.create_table(SPEC), ps.create_table(sw.DenseSpec("d", (3,)))
    refusal = post(clusters[3].url, f"/tables/{table}/lookup", **body)
    assert refusal.status_code in (404, 422) and cause in refusal.json()["detail"]


def test_every_body_takes_keys_as_strings(connect, clusters):
    table, url, keys = connect(1).create_table(SPEC), clusters[1].url, list(map(str, LARGE))
    ones, mixed = [[1, 1]] * 3, [keys[0], *LARGE[1:]]

    def call(path, **body):
        return post(url, path, **body).raise_for_status().json()

    call("/tables/t/restore", headers=INTERNAL, keys=keys, weights=ones)
    call("/tables/t/set", keys=keys[:1], values=[[5, 5]])
    call("/tables/t/push", keys=mixed, values=ones)
    call("/push", pushes=[{"table": "t"}], arrays={"0.keys": mixed, "0.values": ones})
    expected = [[7, 7], [3, 3], [3, 3]]
    assert table.pull(LARGE).tolist() == call("/tables/t/pull", keys=keys)["values"] == expected
    assert (
        call("/pull", pulls=[{"table": "t"}], arrays={"0.keys": mixed})["arrays"]["0"] == expected
    )
    assert call("/tables/t/delete", keys=keys[1:]) == {"rows": 2}
    assert table.contains(LARGE).tolist() == [True, False, False]


def test_javascript_can_neither_send_nor_get_a_rounded_key(connect, clusters):
    table = connect(1).create_table(GeoSpec("t", 1))
    table.set([5, 2**53, 2**53 + 1], [[1], [2], [3]])
    program = """
        const post = async (path, body) => (await fetch(
            `${process.argv[1]}/v1/${path}`, {method: "POST", body: JSON.stringify(body)})).json();
        console.log(JSON.stringify([
            await post("tables/t/lookup", {keys: [9007199254740993]}),
            await post("tables/t/lookup", {slot: "s", ids: [9007199254740993]}),
            await post("pull", {pulls: [{table: "t"}], arrays: {"0.keys": [9007199254740993]}}),
            await post("tables/t/lookup", {slot: "s", ids: ["a, 9007199254740993, b"]}),
            await post("tables/t/lookup", {keys: ["9007199254740993", 5]}),
            await post("tables/t/scan", {}),
        ]));
    """
    node = [needs.program("node"), "--input-type=module", "-e", program, clusters[1].url]
    *refused, text, exact, page = json.loads(subprocess.check_output(node))
    assert all("as strings" in each["detail"] for each in refused)
    assert text["found"] == [False] and exact["values"] == [[3], [1]]
    assert set(page["arrays"]["0.keys"]) == {5, str(2**53), str(2**53 + 1)}
    assert 2**53 + 1 in post(clusters[1].url, "/tables/t/scan").json()["arrays"]["0.keys"]


@pytest.mark.parametrize("flags", [[], ["--stock-http"]], ids=["own", "stock"])
def test_a_header_holds_several_lookups_to_one_version(tmp_path, flags):
    def look_up(headers=None):
        return post(serving.urls[1], "/tables/t/lookup", space | (headers or {}), keys=[0, 1])

    def release(value):
        table.set([0, 1], [[value] * 2] * 2)
        ps.save(f"v{value}")
        ps.publish(f"v{value}")

    space = {"Shardwell-Namespace": "ads"}
    flags = [*flags, "--read-only", "--channel=prod", "--namespace=ads"]
    with sw.connect_sync("local", checkpoints=tmp_path, namespace="ads") as ps:
        table = ps.create_table(SPEC)
        release(1)
        with Shards(2, tmp_path, flags) as serving:
            first = look_up()
            held = {"Shardwell-Version": first.headers["Shardwell-Version"]}
            assert first.json() == {"values": [[1, 1]] * 2, "found": [True] * 2, "version": "v1"}
            release(2)
            wait_for(lambda: look_up().json()["version"] == "v2")
            assert look_up(held).json() == first.json()
            assert look_up().json()["values"] == [[2, 2]] * 2
            pulled = post(serving.url, "/tables/t/pull", space | held, keys=[0]).json()
            assert pulled == {"values": [[1, 1]], "version": "v1"}
            held = {"Shardwell-Version": look_up().headers["Shardwell-Version"]}
            ps.drop_table("t")
            if "--stock-http" in flags:
                ps.create_table(sw.SparseSpec("t", 3))
            ps.create_table(sw.SparseSpec("other", 1))
            ps.publish(ps.save("v3").name, force=True)
            for url in serving.urls:
                wait_for(lambda url=url: http.get(f"{url}/v1/standing").json()["version"] == "v3")
            assert look_up(held).json()["values"] == [[2, 2]] * 2
            pulled = post(serving.url, "/tables/t/pull", space | held, keys=[0]).json()
            assert pulled == {"values": [[2, 2]], "version": "v2"}
            gone = look_up({"Shardwell-Version": "v0/save-1-0"})
            assert (gone.status_code, gone.json()["code"]) == (409, "version_gone")
