"""A real S3 server (SeaweedFS) on loopback, with dummy credentials."""

import json
import subprocess
from contextlib import ExitStack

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
