"""A client or shard of another protocol version gets one refusal, at once."""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import shardwell as sw
from shardwell.protocol.routes import ROUTES
from support.errors import raises_code
from support.shards import ROOT, http

ADVICE = "run one release"


@contextmanager
def other_shard(status, media_type, body, headers):
    """Serve one fixed response. Yield the server's URL, and the paths that it was asked for."""
    paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            content = json.dumps(body).encode()
            self.send_response(status)
            fixed = {"content-type": media_type, "content-length": len(content)}
            for name, value in (fixed | headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", paths
        finally:
            server.shutdown()


OLD = {"x-request-id": "1"}
NOT_READY = {"status": 503, "title": "t", "detail": "d", "code": "not_ready", "request_id": "1"}


@pytest.mark.parametrize(
    ("response", "version"),
    [
        ((200, "application/json", {"shard": 0, "shards": 1, "peers": ["x"]}, OLD), "2 or earlier"),
        ((200, "application/json", ["does not parse"], OLD), "2 or earlier"),
        ((503, "application/problem+json", NOT_READY, OLD), "2 or earlier"),
        ((404, "text/plain", "", {"shardwell-protocol": 4}), "4"),
    ],
)
def test_a_client_refuses_a_shard_of_another_version_without_retrying(response, version):
    with other_shard(*response) as (url, paths):
        with raises_code("upgrade_needed", match=f"version {version}.*version 3: {ADVICE}"):
            sw.connect_sync(url)
        assert paths == ["/v1/cluster"]


def test_a_server_that_is_no_shard_is_not_told_to_upgrade():
    with other_shard(200, "text/html", "", OLD) as (url, _), raises_code("cluster_mismatch"):
        sw.connect_sync(url)


def test_a_resize_refuses_a_spare_of_another_version(clusters, connect):
    ps = connect(1)
    with other_shard(200, "application/json", {}, OLD) as (url, paths):
        with raises_code("upgrade_needed", match=re.escape(url)):
            ps.resize([clusters[1].url, url])
        assert paths == ["/v1/shard"]
    assert ps.num_shards == 1


@pytest.mark.parametrize(
    ("header", "version", "code"),
    [(None, "2 or earlier", "cluster_mismatch"), ("4", "4", "upgrade_needed")],
)
def test_a_shard_refuses_a_caller_of_another_version(either_server, header, version, code):
    headers = {"shardwell-protocol": header} if header else {}
    for route in ROUTES.values():
        if route.is_internal or (header and not route.path.startswith("/v2")):
            url = either_server[1].url + re.sub(r"\{\w+\}", "t", route.path)
            problem = http.request(route.method, url, headers=headers).json()
            assert (problem["status"], problem["code"]) == (409, code), route.path
            assert re.search(f"version 3.*version {version}.*{ADVICE}", problem["detail"])


def test_no_route_that_a_release_has_documented_needs_a_version():
    surface = (ROOT / "tests/promises/surface/core.txt").read_text()
    documented = set(re.findall(r"(?m)^([A-Z]+ /v\S+) exists$", surface))
    public = {
        f"{route.method} " + re.sub(r"\{\w+\}", "{}", route.path)
        for route in ROUTES.values()
        if not route.is_internal
    }
    assert documented and documented <= public
