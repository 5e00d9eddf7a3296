"""Two experiments that use the same names on one cluster, with each feature in turn."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

import shardwell as sw
from support.faults import Durable
from support.shards import Shards, http, run, wait_for
from support.wire import bundle, frame_2

SPEC = sw.SparseSpec("t", 1, sw.Sum(), sw.Zeros(), counts=sw.Counts())
KEYS = np.arange(40)
LONGEST = "n" * 64
SPACES = {"": 1, "exp": 2, LONGEST: 3}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    with Shards(2, tmp_path_factory.mktemp("store")) as shards:
        yield shards


@pytest.fixture
def clients(shards):
    """By namespace. Each has a table `t` with its own number in every row."""
    with ExitStack() as stack:
        clients = {
            space: stack.enter_context(sw.connect_sync(shards.urls[1], namespace=space))
            for space in SPACES
        }
        for space, ps in clients.items():
            fill(ps, SPACES[space])
        yield clients
        for ps in clients.values():
            for table in ps.tables():
                ps.drop_table(table)
            for channel in shards.store.glob(".channels/*"):
                channel.unlink()
            ps.prune("*", keep=0)


def fill(ps, value, name="t"):
    ps.create_table(SPEC.with_changes({"name": name})).set(KEYS, np.full((KEYS.size, 1), value))


def value(ps, name="t"):
    return np.unique(ps.table(name).pull(KEYS)).item()


def names(listed):
    return [each.name for each in listed]


@pytest.mark.parametrize("space", ["", "exp"])
def test_no_change_to_a_table_reaches_another_namespace(clients, space):
    clients = dict(clients)
    ps = clients.pop(space)
    before = {own: (each.tables(), each.table("t").digest()) for own, each in clients.items()}
    table = ps.table("t")
    assert repr(table) == "<SparseTable 't': sparse with dim 1, Sum>" and list(ps.tables()) == ["t"]
    pulled = ps.push({"t": (KEYS, np.ones((40, 1)))}, then_pull={"t": KEYS})
    assert (pulled["t"] == SPACES[space] + 1).all()
    assert table.delete([0]) == 1 and table.describe().rows == 39
    assert sum(page.keys.size for page in table.scan()) == 39
    assert table.shrink(min_score=9) == 39
    table.clear()
    ps.drop_table("t")
    ps.create_table(sw.DenseSpec("t", (100,))).configure(lr=0.5)
    assert before == {
        own: (each.tables(), each.table("t").digest()) for own, each in clients.items()
    }


def test_saves_loads_and_deletions_stay_in_their_namespace(clients):
    name = "c" * 128
    for space, ps in clients.items():
        saved = ps.save(name, attachments={"note": space.encode()})
        assert (saved.name, saved.tables) == (name, {"t": 40})
        fill(ps, 10)
        assert ps.save("next", base=name, tables=["t"]).base == name
    clients["exp"].load(name)
    assert [value(ps) for ps in clients.values()] == [10, 2, 10]
    assert clients[""].prune("*", keep=0) == [name, "next"]
    clients["exp"].delete_checkpoint("next")
    assert [names(ps.checkpoints()) for ps in clients.values()] == [[], [name], [name, "next"]]
    assert clients[LONGEST].attachment(name, "note") == LONGEST.encode()
    with pytest.raises(sw.NotFoundError):
        clients[""].load(name)


def test_one_starts_from_another_s_checkpoint_and_cannot_change_it(clients):
    default, exp, _ = clients.values()
    default.save("day"), exp.save("day")
    exp.load("day@")
    default.load_table("t", "day@exp", into="theirs")
    assert [value(exp), value(default), value(default, "theirs")] == [1, 1, 2]
    assert list(exp.tables()) == ["t"]
    exp.save("mine")
    default.delete_checkpoint("day")
    exp.verify_checkpoint("mine")
    for attempt in (
        *(default.save, default.delete_checkpoint, default.publish, default.rollback),
        *(default.drop_table, default.table, lambda name: fill(default, 0, name)),
        lambda name: default.prune(name, keep=0),
        lambda name: default.save("x", base=name),
        lambda name: default.save("x", tables=[name]),
        lambda name: default.load_table("t", "day@exp", into=name),
    ):
        with pytest.raises(sw.InvalidInputError, match="@ only says whose checkpoint to read"):
            attempt("day@exp")
    with pytest.raises(sw.NotFoundError):
        default.pull({"t@exp": KEYS})


def test_each_has_its_own_channels(clients):
    default, exp, _ = clients.values()
    for ps in (default, exp):
        ps.save("a"), ps.save("b")
    assert [exp.publish("a").name, exp.publish("b").name] == names(exp.releases()) == ["a", "b"]
    assert default.releases() == [] and default.prune("*", keep=0) == ["a", "b"]
    assert exp.prune("*", keep=0) == [] and exp.rollback().name == "a"


@pytest.mark.parametrize("mode", ["sync", "async", "geo"])
def test_groups_of_one_name_do_not_meet(clients, shards, mode):
    def work(place):
        space, rank = place
        with (
            sw.connect_sync(shards.url, namespace=space) as ps,
            sw.SyncMember(ps, f"job-{mode}", rank, 2, timeout_s=60) as member,
        ):
            with member.communicator(mode, deltas="sum") as communicator:
                table = communicator.create_table(sw.SparseSpec("g", 1, sw.Sum(), sw.Zeros()))
                table.push(KEYS, np.full((40, 1), SPACES[space]))
                communicator.step()
                communicator.save("together")
            return member.sum(np.array([SPACES[space]])).item()

    with ThreadPoolExecutor(4) as pool:
        sums = list(pool.map(work, [(space, rank) for space in ("", "exp") for rank in (0, 1)]))
    assert sums == [2, 2, 4, 4]
    for space in ("", "exp"):
        clients[space].load("together")
        assert value(clients[space], "g") == 2 * SPACES[space]


@pytest.mark.parametrize("merge", [False, True])
def test_imports_and_exports_use_their_own_tables(clients, tmp_path, merge):
    file = tmp_path / "t.safetensors"
    clients[LONGEST].export_table("t", file)
    clients["exp"].import_table("t", file, merge=merge)
    assert [value(ps) for ps in clients.values()] == [1, 3, 3]
    assert [list(ps.tables()) for ps in clients.values()] == [["t"]] * 3


def test_plain_http_takes_the_header_on_any_shard(clients, shards):
    def call(method, path, space, **body):
        headers, url = {"Shardwell-Namespace": space}, f"{shards.urls[1]}/v1{path}"
        return http.request(method, url, json=body or None, headers=headers).json()

    call("POST", "/save", "exp", name="c")
    fill(clients["exp"], 10)
    assert call("POST", "/load", "exp", name="c")["tables"] == ["t"]
    for space, own in SPACES.items():
        assert call("POST", "/tables/t/lookup", space, keys=[0, 1])["values"] == [[own]] * 2
        assert call("GET", "/tables", space)["tables"]["t"]["spec"]["name"] == "t"
    assert call("GET", "/tables", "no/such")["code"] == "invalid_input"


@pytest.mark.parametrize("space", ["", LONGEST])
def test_no_body_or_frame_reaches_another_namespace(clients, shards, space):
    write, read = bundle(("t@exp", 1, [0], [[9]])), bundle(("t@exp", 1, [0]))
    arrays = {"0.keys": [0], "0.values": [[9]]}
    for path, body in [
        ("/v2/set", {"content": frame_2(write)}),
        ("/v2/push", {"content": frame_2(write)}),
        ("/v2/push", {"content": frame_2(bundle(("t", 1, [0], [[9]])), read)}),
        ("/v2/pull", {"content": frame_2(read)}),
        ("/v1/tables/t@exp/set", {"json": {"keys": [0], "values": [[9]]}}),
        ("/v1/push", {"json": {"pushes": [{"table": "t@exp"}], "arrays": arrays}}),
        ("/v1/pull", {"json": {"pulls": [{"table": "t@exp"}], "arrays": arrays}}),
    ]:
        answer = http.post(shards.urls[0] + path, headers={"Shardwell-Namespace": space}, **body)
        assert (answer.status_code, answer.json()["code"]) == (422, "invalid_input"), path
    assert [value(ps) for ps in clients.values()] == [1, 2, 3]


def test_the_error_for_a_missing_table_lists_only_its_own_namespace(clients):
    clients["exp"].create_table(sw.SparseSpec("secret", 1))
    for space in ("", LONGEST):
        with pytest.raises(sw.NotFoundError, match=r"'typo' \(tables: t\)"):
            clients[space].drop_table("typo")


def test_the_commands_take_the_flag_or_the_variable(clients, shards):
    def shardwell(*arguments, variable=None):
        environment = os.environ | ({"SHARDWELL_NAMESPACE": variable} if variable else {})
        return run(*arguments, "--url", shards.url, env=environment).stdout

    def tables(*arguments, variable=None):
        return list(
            json.loads(shardwell("status", "--json", *arguments, variable=variable))["tables"]
        )

    shardwell("save", "c", "--namespace=exp", variable=LONGEST)
    shardwell("load", "c@exp", variable=LONGEST)
    shardwell("drop", "t", variable="exp")
    assert [names(ps.checkpoints()) for ps in clients.values()] == [[], ["c"], []]
    assert value(clients[LONGEST]) == 2
    assert tables() == ["t", f"t@{LONGEST}"]
    assert tables("--namespace=exp") == tables(variable="exp") == []


def test_every_command_that_concerns_tables_or_checkpoints_has_the_flag():
    import typer.main

    from shardwell_server.cli.main import app

    def lacking(name, command):
        if inner := getattr(command, "commands", None):
            return [each for key in inner for each in lacking(f"{name} {key}".strip(), inner[key])]
        return [] if "namespace" in [each.name for each in command.params] else [name]

    assert set(lacking("", typer.main.get_command(app))) == {
        *("slots", "up", "down", "resize", "doctor", "purge", "job-agent"),
        *("namespaces list", "namespaces drop"),
    }


def test_the_variable_is_the_default_and_a_bad_namespace_is_refused(monkeypatch):
    monkeypatch.setenv("SHARDWELL_NAMESPACE", "exp")
    assert [sw.connect("local", namespace=n).namespace for n in (None, "", "x")] == ["exp", "", "x"]
    for bad in ("a@b", "a b", ".a", LONGEST + "n", "a\n", 7):
        with pytest.raises(sw.InvalidInputError, match="a namespace is"):
            sw.connect("local", namespace=bad)


def test_a_resize_and_a_crash_carry_every_namespace_along(tmp_path):
    with Durable(tmp_path, 2, spares=1, has_wires=False) as cluster, ExitStack() as stack:
        clients = [
            stack.enter_context(sw.connect_sync(cluster.urls[0], namespace=space))
            for space in SPACES
        ]
        for number, ps in enumerate(clients, 1):
            fill(ps, number)
        clients[1].resize(cluster.all_urls)
        cluster.restart((0, 0))
        for ps in clients:
            ps.push({"t": (KEYS, np.ones((40, 1)))})
        assert [value(ps) for ps in clients] == [2, 3, 4]
        assert {tuple(ps.tables()["t"].rows_per_shard) for ps in clients} == {(14, 13, 13)}
        headers = {"Shardwell-Namespace": "exp"}
        url = f"{cluster.all_urls[2]}/v1/tables/t/lookup"
        assert (
            http.post(url, json={"keys": [0, 1, 2]}, headers=headers).json()["values"] == [[3]] * 3
        )


def test_scheduled_saves_cover_and_publish_each_namespace(tmp_path):
    flags = ["--save-every=0.1", "--keep=1", "--publish=prod"]
    with Shards(1, tmp_path, flags) as shards, ExitStack() as stack:
        for space, own in SPACES.items():
            fill(ps := stack.enter_context(sw.connect_sync(shards.url, namespace=space)), own)
            seen = len(ps.releases())
            wait_for(lambda ps=ps, seen=seen: len(ps.releases()) > seen + 3)
            assert len(ps.checkpoints()) <= 4
    for space, own in SPACES.items():
        with sw.connect_sync("local", checkpoints=tmp_path, namespace=space) as ps:
            ps.load(ps.releases()[-1].name)
            assert list(ps.tables()) == ["t"] and value(ps) == own
