"""A real S3 server (SeaweedFS) on loopback, with dummy credentials."""

import json
import subprocess
import threading
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from obstore.store import S3Store

from support import needs
from support.shards import free_ports, running, wait_for

KEY, SECRET = "dummy-key", "dummy-secret-0123456789"


class S3Server(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._folder = folder
        services = [
            f"{s}.port{g}" for s in ("s3", "master", "volume", "filer") for g in ("", ".grpc")
        ]
        self._ports = dict(zip(services, free_ports(8), strict=True))
        endpoint = f"http://127.0.0.1:{self._ports['s3.port']}"
        self.environment = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ALLOW_HTTP": "true",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
        }
        self.bucket = S3Store(
            "models",
            endpoint=endpoint,
            region="us-east-1",
            access_key_id=KEY,
            secret_access_key=SECRET,
            client_options={"allow_http": True, "timeout": "5s"},
            retry_config={"max_retries": 0},
        )
        credentials = [{"accessKey": KEY, "secretKey": SECRET}]
        identity = {"name": "test", "credentials": credentials, "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))

    def start(self):
        command = [needs.program("weed"), "-logtostderr", "server", "-s3", f"-dir={self._folder}"]
        command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
        command += [f"-s3.config={self._folder}/s3.json", "-s3.port.iceberg=0"]
        command += ["-master.volumeSizeLimitMB=256", "-volume.max=50", "-master.electionTimeout=1s"]
        command += [f"-{name}={port}" for name, port in self._ports.items()]
        self.process = self.enter_context(running(command, self._folder / "weed.log"))
        wait_for(self._takes_writes, pause_s=0.3)

    def _takes_writes(self):
        assert self.process.poll() is None, (self._folder / "weed.log").read_text()
        create = [
            needs.program("curl"),
            "-s",
            "--noproxy",
            "*",
            "-X",
            "PUT",
            "-u",
            f"{KEY}:{SECRET}",
        ]
        url = f"{self.environment['AWS_ENDPOINT_URL']}/models"
        subprocess.run([*create, "--aws-sigv4", "aws:amz:us-east-1:s3", url], capture_output=True)
        try:
            self.bucket.put("ready", b"yes")
        except Exception:
            return False
        return True

    def keys(self, prefix):
        return [file["path"] for file in self.bucket.list(prefix).collect()]


class _Relay(BaseHTTPRequestHandler):
    def relay(self):
        front = self.server
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        verb = "LIST" if "list-type" in self.path else self.command
        front.seen.append(verb)
        fate = front.fate(verb, self.path)
        status, headers, content = 503, [], b"<Error><Code>SlowDown</Code></Error>"
        if fate == "refuse":
            status, content = 400, b"<Error><Code>InvalidArgument</Code></Error>"
        elif fate not in ("slow down", "stall"):
            with closing(HTTPConnection(front.behind)) as far:
                far.request(self.command, self.path, body, dict(self.headers))
                answer = far.getresponse()
                status, headers, content = answer.status, answer.getheaders(), answer.read()
        if fate not in ("stall", "lose reply"):
            self.send_response_only(status)
            for name, value in headers:
                if name.lower() not in ("content-length", "transfer-encoding"):
                    self.send_header(name, value)
            sizes = [value for name, value in headers if name.lower() == "content-length"]
            is_head = self.command == "HEAD" and sizes
            self.send_header("content-length", sizes[0] if is_head else len(content))
            self.end_headers()
            self.wfile.write(
                content[: len(content) // 2] if fate.endswith("in the body") else content
            )
        if fate.startswith("stall"):
            self.rfile.read()  # until the client gives up

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay  # noqa: N815


@contextmanager
def unreliable(s3):
    """A front for the server, which does to each request what `fate` says."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Relay) as front:
        front.behind = s3.environment["AWS_ENDPOINT_URL"].removeprefix("http://")
        front.environment = s3.environment | {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{front.server_port}"
        }
        front.seen, front.fate = [], lambda verb, path: "pass"
        front.handle_error = lambda *_: None  # a client that has given up
        threading.Thread(target=front.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield front
        finally:
            front.shutdown()
