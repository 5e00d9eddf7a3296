"""A cluster of shard processes on this machine, which ends when its starter does."""

import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from shardwell.protocol.errors import InvalidInputError

LOOPBACK = "127.0.0.1"
_STOP_WAIT_S = 30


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


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


@contextmanager
def local_cluster(shards: int, flags: Sequence[str] = (), port: int = 0) -> Iterator[LocalCluster]:
    """Shards on `port` and the next ones, or on free ports. They may still be starting."""
    processes: list[subprocess.Popen[bytes]] = []
    try:
        with ExitStack() as stack:
            listeners = [
                stack.enter_context(listen(LOOPBACK, port and port + shard))
                for shard in range(shards)
            ]
            urls = [url_of(listener) for listener in listeners]
            for shard, listener in enumerate(listeners):
                command = [sys.executable, "-P", "-m", "shardwell_server", "serve", *flags]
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
            process.wait(_STOP_WAIT_S)
    except subprocess.TimeoutExpired:
        pass
    finally:
        for process in processes:
            process.kill()
            process.communicate()
