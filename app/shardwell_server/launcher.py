"""A cluster of shard processes on this machine, which ends when its starter does."""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from shardwell.protocol.errors import InvalidInputError
from shardwell_server.memory import container_limit
from shardwell_server.storage.locations import open_writable_store

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class LocalCluster:
    urls: list[str]
    processes: list[subprocess.Popen[bytes]]


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise InvalidInputError(f"cannot listen on {host}, port {port}: {error}") from None


def url_of(listener: socket.socket, scheme: str = "http") -> str:
    host, port = listener.getsockname()[:2]
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"


@contextmanager
def local_cluster(
    shards: int, store: str | None = None, port: int = 0, log_level: str = "error"
) -> Iterator[LocalCluster]:
    """Shards on `port` and the next ones, or on free ports. They may still be starting."""
    processes: list[subprocess.Popen[bytes]] = []
    share_bytes = os.environ.get("SHARDWELL_MAX_MEMORY") or container_limit() // shards
    flags = [f"--log-level={log_level}", f"--max-memory={share_bytes}"]
    if store:
        open_writable_store(store)
        flags.append(f"--checkpoints={store}")
    try:
        with ExitStack() as stack:
            listeners = [
                stack.enter_context(listen(LOOPBACK, port and port + shard))
                for shard in range(shards)
            ]
            urls = [url_of(listener) for listener in listeners]
            for shard, listener in enumerate(listeners):
                command = [sys.executable, "-P", "-m", "shardwell_server", "serve"]
                command += flags
                command += [f"--shard={shard}", f"--shards={shards}", f"--peers={','.join(urls)}"]
                processes.append(
                    subprocess.Popen(
                        [*command, f"--launcher-socket={listener.fileno()}"],
                        pass_fds=[listener.fileno()],
                        stdin=subprocess.PIPE,  # closes if this process dies, and the shard stops
                        stdout=subprocess.DEVNULL,
                        start_new_session=True,  # Ctrl-C is for this process to act on
                    )
                )
        yield LocalCluster(urls, processes)
    finally:
        _stop(processes)


def _stop(processes: list[subprocess.Popen[bytes]]) -> None:
    try:
        for process in processes:
            process.terminate()
        for process in processes:
            process.wait()  # for a save, if need be; a second Ctrl-C ends the wait
    finally:
        for process in processes:
            process.kill()
            process.communicate()
