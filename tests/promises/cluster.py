"""Shard processes on the data folders of one directory, started with documented flags only."""

import fcntl
import os
import socket
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx

http = httpx.Client(trust_env=False, timeout=120, limits=httpx.Limits(max_keepalive_connections=0))
_START_TIMEOUT_S = 600


@contextmanager
def fixed_ports_lock():
    """Wait until no other test on this machine uses the ports that some fixtures name."""
    with Path(tempfile.gettempdir(), f"shardwell-ports-{os.getuid()}").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


class FolderCluster:
    """Shard N keeps its data in `folder/shard-N`, and the checkpoint store is `folder/store`.

    `launch` starts a `shardwell` process from a list of arguments. Ports beyond `shard_count` are
    for spares. Leaving the `with` block kills every shard, as a crash would.
    """

    def __init__(self, launch, folder, ports, shard_count=None, flags=()):
        self.folder = folder
        self.urls = [f"http://127.0.0.1:{port}" for port in ports]
        self.url = self.urls[0]
        self.processes = []
        self._launch = launch
        self._ports = ports
        self._peers = ",".join(self.urls[:shard_count])
        self._flags = flags

    def __enter__(self):
        for port in self._ports:  # fail here, or another program's answers could pass for ours
            socket.create_server(("127.0.0.1", port)).close()
        try:
            self._start()
        except BaseException:
            self._kill()
            raise
        return self

    def __exit__(self, *_):
        self._kill()

    def restart(self):
        self._kill()
        self._start()

    def _start(self):
        self.processes = []
        for shard, port in enumerate(self._ports):
            arguments = [
                "serve",
                f"--shard={shard}",
                f"--port={port}",
                f"--peers={self._peers}",
                f"--data-dir={self.folder}/shard-{shard}",
                f"--checkpoints={self.folder}/store",
                "--log-level=error",
            ]
            self.processes.append(self._launch([*arguments, *self._flags]))
        deadline = time.monotonic() + _START_TIMEOUT_S
        while not all(map(_is_ready, self.urls)):
            assert all(process.poll() is None for process in self.processes), "a shard has exited"
            assert time.monotonic() < deadline, "a shard did not become ready"
            time.sleep(0.02)

    def _kill(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.wait()


def _is_ready(url):
    try:
        return http.get(f"{url}/readyz").is_success
    except httpx.TransportError:
        return False
