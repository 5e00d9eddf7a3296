"""Every route, with another namespace's name in each of its fields in turn."""

import json
from contextlib import ExitStack

import numpy as np
import pytest

import shardwell as sw
from shardwell.protocol import bundles, group_requests, replies, requests, shard_requests
from shardwell.protocol.plans import plan_of, plan_table
from shardwell.protocol.routes import ROUTES
from shardwell.transport.http_codec import encode_request
from support.shards import Shards, http
from support.wire import FRAME, INTERNAL

SPEC = sw.SparseSpec("secret", 1, sw.Sum(), sw.Zeros(), counts=sw.Counts())
VALUE, KEYS, ONE = 4242.0, np.uint64([0]), np.ones((1, 1), "f4")
# These may name another namespace's checkpoint, to read it.
READS = (requests.Load, requests.GetCheckpoint, requests.VerifyCheckpoint, requests.ReadAttachment)
PLACEMENT = {"epoch": 9, "peers": ["http://127.0.0.1:1"], "counts": [1]}


def values_for(kind, name, generation, piece):
    """A valid value for each field that is neither a plain name nor a number."""
    spec = SPEC.with_changes({"name": name})
    address = [{"table": name}]
    tables = {
        "SavePart": {name: generation},
        "AcquireTables": {name: generation},
        "StageLoad": [shard_requests.TableLoad(name, spec, spec.optimizer, False)],
        "PlanResize": [shard_requests.AddPart(spec, "g")],
    }
    values = {
        **dict.fromkeys(("values", "weights", "state", "data"), ONE),
        **dict.fromkeys(("targets", "keep_specs"), (name,)),
        "tables": tables.get(kind.__name__, [name]),
        "generation": generation,
        "spec": spec,
        "keys": KEYS,
        "queries": ONE,
        "excluded": KEYS[:0],
        "excluded_counts": np.zeros(len(ONE), np.int64),
        "power": 0,
        "count": 1,
        "seed": 0,
        "pulls": address,
        "pushes": address,
        "upload": "save-1-a",
        "file": piece.file,
        "placement": PLACEMENT,
        "problems": {name: sw.ClusterError("lost", "table_lost").to_problem()},
        "generations": {name: [generation]},
        "memos": [(f"group/{name}", "messages", {})],
        "namespace": name.partition("@")[2],
        "namespaces": [name.partition("@")[2]],
        "pattern": "*" + "".join(name.partition("@")[1:]),
        "marks": {},
        "shards": 1,
        "size": 1,
        "lease_s": 60,
        "duration_s": 2,
    }
    if issubclass(kind, shard_requests.Command):
        values |= {"counts": sw.Counts(min_score=9), "optimizer": sw.SGD(1)}
    elif kind is requests.Save:
        foreign = piece.with_changes({"folder": (name, "save-1-a")})
        values["attachments"] = {"note": [foreign]} if "@" in name else {}
    elif kind in (requests.Pulls, requests.Pushes):
        values["arrays"] = {"0.keys": KEYS, "0.values": ONE, "1.keys": KEYS}
    elif kind.__name__ == "ReadSavedFile":
        values["save_id"] = "save-1-a"
    elif kind.__name__ == "MoveRows":
        values["counts"] = ONE
    return values


def fields_for(kind, name, generation, piece):
    """Valid fields for a request, with `name` wherever a name can be."""
    values, fields = values_for(kind, name, generation, piece), {}
    for key, field in kind.model_fields.items():
        if key in values and field.annotation is not bool:
            fields[key] = values[key]
        elif field.is_required() or key in ("base", "into"):
            fields[key] = {int: 0, float: 1, bool: False}.get(field.annotation, name)
    return fields


def requests_naming(kind, name, generation, piece):
    """Requests with `name` in one field, and the caller's own names in the others."""
    if issubclass(kind, bundles.BundleRequest):
        plan = plan_of((plan_table(SPEC.with_changes({"name": name}), None),))
        read = bundles.Bundle(plan, np.int64([1]), KEYS, 1)
        write = bundles.Bundle(plan, np.int64([1]), KEYS, 1, ONE.ravel())
        if kind is bundles.StepBundle:
            step = group_requests.Step("own", 0, "own", 0)
            yield "bundle", kind(bundle=write, step=step, piece=0, pieces=1)
        else:
            yield "bundle", kind(read if kind is bundles.PullBundle else write)
        return
    own, theirs = (fields_for(kind, each, generation, piece) for each in ("own", name))
    yield "all", kind(**theirs)
    for key in own:
        if repr(own[key]) != repr(theirs[key]):
            yield key, kind(**own | {key: theirs[key]})


def send(url, namespace, request):
    route, encoded = ROUTES[type(request)], encode_request(request, None, "float32")
    path = route.path.format(**{route.parameter: encoded.path_parameter})
    headers = INTERNAL | {"shardwell-namespace": namespace} | (FRAME if route.binary else {})
    return http.request(route.method, url + path, content=b"".join(encoded.body), headers=headers)


@pytest.mark.slow
@pytest.mark.parametrize(("caller", "owner"), [("", "exp"), ("other", "exp"), ("other", "")])
def test_no_route_reads_or_changes_another_namespace(tmp_path, caller, owner):
    def state():
        table = theirs.table("secret")
        table.push(KEYS, 0 * ONE)  # nobody has leased it
        table.set(KEYS, [[VALUE]])
        member.barrier()  # nobody has taken its rank
        saved = [(each.name, each.created) for each in theirs.checkpoints()]
        tables = {name: (each.generation, each.optimizer) for name, each in theirs.tables().items()}
        return tables, saved, theirs.releases("secret")

    with Shards(1, tmp_path) as shards, ExitStack() as stack:
        own, theirs = (
            stack.enter_context(sw.connect_sync(shards.url, namespace=each))
            for each in (caller, owner)
        )
        member = stack.enter_context(sw.SyncMember(theirs, "secret", 0, 1))
        (table := theirs.create_table(SPEC)).set(KEYS, [[VALUE]])
        theirs.create_table(SPEC.with_changes({"name": "hidden"}))
        for name in ("secret", "hidden-1", "hidden-2"):
            theirs.save(name, metadata={"hidden": 1}, attachments={"secret": b"hidden"})
        for name in ("hidden-1", "hidden-2"):  # not the first, which a release would protect
            theirs.publish(name, channel="secret")
        upload = requests.Attach("secret", "save-1-a", np.frombuffer(b"hidden", "u1"))
        piece = replies.Piece(**send(shards.url, owner, upload).json())
        own.create_table(SPEC.with_changes({"name": "own"}))
        own.save("own")
        send(shards.url, caller, group_requests.Join("own", 0, "own", 1, 600))
        before, generation = state(), table.stats().generation

        for kind in (each for each in ROUTES if each is not shard_requests.StopShard):
            for name in ("secret", f"secret@{owner}"):
                for field, request in requests_naming(kind, name, generation, piece):
                    own.create_table(SPEC.with_changes({"name": "own"}))
                    digest, case = table.digest(), (kind.__name__, field, name)
                    answer = send(shards.url, caller, request)
                    assert answer.status_code != 500, case
                    if not (issubclass(kind, READS) and "@" in request.name):
                        marks = b"hidden", json.dumps(VALUE).encode(), np.float32(VALUE).tobytes()
                        assert not any(mark in answer.content for mark in marks), case
                    assert field != "attachments" or answer.json()["code"] == "invalid_input"
                    assert (table.digest(), state()) == (digest, before), case
