"""Tokens and TLS, on real shards."""

import json
import ssl
from types import SimpleNamespace

import httpx
import pytest
import trustme

import shardwell as sw
from shardwell.protocol.routes import ROUTES
from support.shards import Shards, run, wait_for

TOKENS = {scope: f"{scope}-token-0123456789" for scope in ("read", "write", "admin")}
SPEC = sw.SparseSpec("t", 1, sw.Sum(), sw.Zeros())


def issue(authority, folder):
    pem = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    pem.write_to_path(folder / "shard.pem")


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("secrets"), trustme.CA()
    for scope, token in TOKENS.items():
        (folder / scope).write_text(f"\ufeff{token} \r\n\r\n")
    authority.cert_pem.write_to_path(folder / "ca.crt")
    issue(authority, folder)
    flags = [f"--tokens={folder}", f"--ca={folder}/ca.crt", "--log-level=debug"]
    flags += [f"--tls-cert={folder}/shard.pem", f"--tls-key={folder}/shard.pem"]
    trust = ssl.create_default_context(cafile=folder / "ca.crt")
    with (
        httpx.Client(verify=trust, trust_env=False) as http,
        (folder / "log").open("w") as log,
        Shards(2, folder / "store", flags, https=http, stderr=log) as shards,
    ):

        def connect(scope, **options):
            token = TOKENS.get(scope, scope)
            return sw.connect_sync(
                shards.url, **{"token": token, "ca": folder / "ca.crt"} | options
            )

        def call(method, path, scope=None, shard=0, headers=None, **options):
            headers = dict(headers or {})
            if scope:
                headers["authorization"] = f"Bearer {TOKENS.get(scope, scope)}"
            return http.request(method, shards.urls[shard] + path, headers=headers, **options)

        def entries():
            return [json.loads(line) for line in (folder / "log").read_text().splitlines()]

        yield SimpleNamespace(**locals())
    assert "token-0123456789" not in (folder / "log").read_text()


def test_every_route_but_the_probes_needs_a_token(guarded):
    paths = [
        (r.method, r.path.format(table="t", name="n", client="c", group="g", channel="p"))
        for r in ROUTES.values()
    ]
    for method, path in [
        *paths,
        *(("GET", p) for p in ("/metrics", "/docs", "/openapi.json", "/x")),
    ]:
        for token in (None, "wrong-token-0123456789"):
            response = guarded.call(method, f"{path}?token={TOKENS['admin']}", token)
            assert (response.status_code, response.json()["code"]) == (401, "unauthorized")
            assert "Bearer" in response.headers["www-authenticate"]
            assert "0123456789" not in response.text
    assert [guarded.call("GET", path).status_code for path in ("/healthz", "/readyz")] == [200, 200]
    assert guarded.call("GET", "/docs", auth=("me", TOKENS["read"])).status_code == 200


def test_another_page_cannot_use_a_browser_s_login(guarded):
    def status(headers, **options):
        return guarded.call("POST", "/v1/prune", headers=headers, json=body, **options).status_code

    body, login = {"pattern": "none", "keep": 0}, ("me", TOKENS["admin"])
    assert status({"origin": "https://127.0.0.1:3000"}, auth=login) == 403
    assert (
        status({"origin": "https://page.example", "sec-fetch-site": "cross-site"}, auth=login)
        == 403
    )
    assert status({"origin": guarded.shards.url}, auth=login) == 200
    proxied = {"origin": "https://proxy.example", "sec-fetch-site": "same-origin"}
    assert status(proxied, auth=login) == 200
    assert status({"host": "any.example", "origin": "https://app.example"}, scope="admin") == 200


def test_each_scope_may_do_its_part_and_no_more(guarded):
    def table(ps):
        return ps.table("t")

    steps = [
        ("write", lambda ps: ps.create_table(SPEC)),
        ("write", lambda ps: table(ps).push([0, 1], [[1], [1]])),
        ("write", lambda ps: table(ps).set([2], [[1]])),
        ("read", lambda ps: (table(ps).pull([0, 1]), table(ps).digest(), ps.checkpoints())),
        ("write", lambda ps: ps.save("model")),
        ("read", lambda ps: ps.pull({"t": [0, 1]})),
        ("write", lambda ps: ps.push({"t": ([0, 1], [[1], [1]])}, then_pull={"t": [0]})),
        ("admin", lambda ps: ps.resize(2)),
        ("admin", lambda ps: ps.load("model")),
        ("admin", lambda ps: ps.delete_checkpoint("model")),
        ("admin", lambda ps: ps.drop_table("t")),
    ]
    with guarded.connect("read") as r, guarded.connect("write") as w, guarded.connect("admin") as a:
        clients = dict(zip(TOKENS, (r, w, a), strict=True))
        for needed, step in steps:
            for lesser in list(clients)[: list(clients).index(needed)]:
                with pytest.raises(sw.AccessError, match=f"needs the {needed} scope"):
                    step(clients[lesser])
            step(clients[needed])
    for step in ("add", "drop", "configure", "save", "stage", "commit", "discard", "stop"):
        assert guarded.call("POST", f"/v1/shard/{step}", "write").status_code == 403
    for route in ROUTES.values():
        if "resize" in route.path or "layout" in route.path:
            assert guarded.call("POST", route.path, "write").status_code == 403


@pytest.mark.parametrize("token", [None, "wrong-token-0123456789", "bad-token-0123456789\nx: y"])
def test_a_client_s_error_does_not_repeat_its_token(guarded, token):
    with pytest.raises(sw.ShardwellError, match="token") as raised:
        guarded.connect(token)
    assert "0123456789" not in str(raised.value)


def test_a_token_in_a_url_is_refused_and_not_repeated():
    with pytest.raises(sw.InvalidInputError, match=r"^a shard's URL takes no user[a-z, ]*$"):
        sw.connect_sync(f"me:{TOKENS['read']}@127.0.0.1:1")


def test_only_the_chosen_authority_is_trusted(guarded, tmp_path):
    trustme.CA().cert_pem.write_to_path(tmp_path / "other.crt")
    for ca in (None, tmp_path / "other.crt"):
        with pytest.raises(sw.AccessError, match="certificate is not trusted"):
            guarded.connect("read", ca=ca)


def test_one_request_id_runs_through_every_shard_s_log(guarded):
    body, headers = {"kind": "sparse", "dim": 1}, {"x-request-id": "trace-1"}
    response = guarded.call("PUT", "/v1/tables/traced", "write", 1, headers, json=body)
    assert response.headers["x-request-id"] == "trace-1"

    def traced():
        mine = [each for each in guarded.entries() if each["request_id"] == "trace-1"]
        return {(each["shard"], each["operation"]) for each in mine}

    wait_for(lambda: {(1, "CreateTable"), (0, "CreateTable"), (1, "AddPart")} <= traced(), 5)
    with guarded.connect("read") as ps, pytest.raises(sw.AccessError) as raised:
        ps.drop_table("traced")
    (entry,) = wait_for(
        lambda: [e for e in guarded.entries() if e["request_id"] == raised.value.request_id], 5
    )
    assert (entry["level"], entry["code"], entry["status"]) == ("warning", "forbidden", 403)


@pytest.mark.slow
def test_tokens_and_certificates_change_without_a_restart(guarded):
    def statuses(token):
        return {guarded.call("GET", "/v1/cluster", token, shard).status_code for shard in (0, 1)}

    def certificate():
        return ssl.get_server_certificate(("127.0.0.1", guarded.shards.ports[0]))

    folder, new, before = guarded.folder, "newer-token-0123456789", certificate()
    (folder / "read.next").write_text(new)
    issue(guarded.authority, folder)
    wait_for(lambda: statuses(new) == {200} and certificate() != before, 20)
    (folder / "read.next").write_text("too short")
    (folder / "shard.pem").write_text("broken")
    wait_for(lambda: sum("keeping" in each["message"] for each in guarded.entries()) >= 4, 20)
    guarded.connect(new).close()
    (folder / "read.next").unlink()
    wait_for(lambda: statuses(new) == {401}, 20)


@pytest.mark.slow
def test_a_shard_does_not_start_without_an_admin_token(tmp_path):
    done = run("serve", "--port=0", "--tokens", tmp_path, check=False)
    assert done.returncode == 1 and "admin has no token" in done.stderr
