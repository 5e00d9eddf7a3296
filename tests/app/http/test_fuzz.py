"""Generated input: no 500, no crash, and no change of state on a refusal."""

import json
import struct

import numpy as np
import pytest
import schemathesis
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import shardwell as sw
from shardwell.protocol import frames
from shardwell.protocol.routes import ROUTES
from support.shards import Shards, http
from support.wire import AS_A_SHARD, FRAME, INTERNAL, bundle, frame, frame_2

# A stop would work, and the routes of version 2 take no JSON.
FUZZED = [
    route for route in ROUTES.values() if not route.path.startswith(("/v1/shard/stop", "/v2"))
]
SPECS = [sw.SparseSpec("t", 2, sw.Adam()), sw.DenseSpec("d", (3,), sw.Adam())]


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    with Shards(1, tmp_path_factory.mktemp("store"), ["--max-memory=1Gi"]) as shards:
        yield shards


@pytest.fixture(scope="module")
def document(shard):
    return schemathesis.openapi.from_dict(http.get(f"{shard.url}/openapi.json?all").json())


@pytest.fixture
def attempt(shard):
    """Makes a call on a shard that has two tables and a checkpoint, and checks what it did."""

    def state():
        digests = {name: ps.table(name).digest() for name in ps.tables()}
        return ps.tables(), digests, sorted(shard.store.rglob("*.json"))

    def attempt(call):
        response = call()
        assert response.status_code != 500, response.text
        known.append(state())
        if response.status_code >= 400:
            assert response.headers["content-type"] == "application/problem+json"
            assert known[-1] == known[-2], response.text
        return response

    with sw.connect_sync(shard.url) as ps:
        for name in ps.tables():
            ps.drop_table(name)
        sparse, _ = map(ps.create_table, SPECS)
        sparse.push([1, 2], np.ones((2, 2)))
        ps.save("t")
        known = [state()]
        yield attempt


@pytest.mark.parametrize("route", FUZZED, ids=lambda route: f"{route.method} {route.path}")
def test_schemathesis(shard, document, attempt, route):
    operation = document[route.path][route.method]
    modes = schemathesis.GenerationMode
    cases = st.one_of(operation.as_strategy(generation_mode=mode) for mode in modes)

    @settings(max_examples=15, phases=[Phase.generate])
    @given(cases, st.sampled_from([None, "t", "d"]))
    def check(case, existing):
        if existing and route.parameter:  # or nearly every case would end at "no such table"
            case.path_parameters = {route.parameter: existing}
            case.headers.pop("shardwell-write-id", None)
        headers = AS_A_SHARD if route.path.startswith("/v1/shard/") else INTERNAL
        options = {"base_url": shard.url, "headers": headers, "proxies": {"http": ""}}
        response = attempt(lambda: _Answer(case.call(**options)))
        checks = schemathesis.checks
        case.validate_response(
            response.original,
            checks=[checks.content_type_conformance, checks.response_schema_conformance],
        )

    check()


class _Answer:
    def __init__(self, response):
        self.original = response
        self.status_code = response.status_code
        self.text = response.content.decode(errors="replace")
        self.headers = {name: values[0] for name, values in response.headers.items()}


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "t", "zeros"]),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=4,
)
names = st.sampled_from(
    [
        "keys",
        "values",
        "lr",
        "start",
        "stop",
        "missing",
        "select",
        "generation",
        "table",
        "write_id",
    ]
)
entries = st.fixed_dictionaries(
    {
        "name": st.sampled_from(["keys", "values"]) | names,
        "dtype": st.sampled_from(["uint64", "float32", "bool", "object"]),
        "shape": st.lists(st.integers(0, 3) | st.sampled_from([-1, 2**31 - 1, 2**64]), max_size=3),
    }
)


@st.composite
def almost_frames(draw):
    """Headers of any content, followed by as many bytes as they promise, or not quite."""
    arrays = draw(st.lists(entries, max_size=3))
    header = json.dumps(
        {"fields": draw(st.dictionaries(names, values, max_size=2)), "arrays": arrays}
    )
    body = b"SHWL" + struct.pack("<II", 1, len(header)) + header.encode()
    for entry in arrays:
        size = np.prod(entry["shape"], dtype=object) * np.dtype(entry["dtype"]).itemsize
        size = size if 0 <= size <= 256 else 0
        body += bytes(-len(body) % 64) + draw(st.binary(min_size=size, max_size=size))
    return body


@st.composite
def mutated_frames(draw):
    valid = frame({"lr": 0.1}, keys=np.uint64([1, 1, 9]), values=np.ones((3, 2), "f4"))
    at, removed = draw(st.integers(0, len(valid))), draw(st.integers(0, 8))
    return valid[:at] + draw(st.binary(max_size=8)) + valid[at + removed :]


bodies = almost_frames() | mutated_frames()


@settings(max_examples=1000)
@given(bodies)
def test_the_decoder_refuses_or_stays_inside_the_frame(body):
    try:
        content = frames.decode(memoryview(body))
    except sw.InvalidInputError:
        return
    assert sum(each.nbytes for each in content.values() if isinstance(each, np.ndarray)) < len(body)


@pytest.mark.slow
def test_no_frame_fails_a_shard(shard, attempt):
    @settings(max_examples=250, phases=[Phase.generate])
    @given(st.sampled_from(["t", "d"]), st.sampled_from(["pull", "push", "set"]), bodies)
    def check(table, verb, body):
        url = f"{shard.url}/v1/tables/{table}/{verb}"
        attempt(lambda: http.post(url, content=body, headers=FRAME))

    check()


@pytest.mark.slow
def test_no_frame_of_version_2_fails_a_shard(shard, attempt):
    pull = bundle(("t", 2, [1, 9]))
    push = bundle(("t", 2, [1, 1, 9], np.ones((3, 2))), rates=[0.1])
    valid = {"pull": frame_2(pull), "push": frame_2(push, pull), "set": frame_2(push)}
    words = st.sampled_from([0, 1, 2, 3, 8, 2**31, 2**32 - 1])

    @settings(max_examples=400, phases=[Phase.generate])
    @given(st.sampled_from([*valid, "step"]), st.integers(0, 70), words, st.integers(0, 2))
    def check(verb, at, word, removed):
        body = valid.get(verb, valid["set"])
        body = body[: 4 * at] + struct.pack("<I", word) + body[4 * (at + removed) :]
        attempt(lambda: http.post(f"{shard.url}/v2/{verb}", content=body, headers=FRAME))

    check()
