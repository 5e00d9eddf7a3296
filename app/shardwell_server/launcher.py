"""Shards and trainers as processes on this machine, which end when their starter does."""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from shardwell.protocol.errors import InvalidInputError
from shardwell_server.shard import container
from shardwell_server.stores.locations import require_writable

LOOPBACK = "127.0.0.1"

# Settings of a shard that this command runs beside, which would not suit the ones that it starts.
_NOT_INHERITED = {
    f"SHARDWELL_{name}"
    for name in (
        "DATA_DIR",
        "LEASE",
        "REPLICA",
        "SAVE_EVERY",
        "READ_ONLY",
        "FOLLOW",
        "CHANNEL",
        "PUBLISH",
        "TLS_CERT",
        "TLS_KEY",
    )
}
Process = subprocess.Popen[bytes]


class LocalCluster:
    def __init__(self, listeners: list[socket.socket], commands: list[list[str]]) -> None:
        self.urls = [url_of(listener) for listener in listeners]
        self.processes: list[Process] = []
        self._ports = [listener.getsockname()[1] for listener in listeners]
        self._commands = commands

    def start(self, shard: int, listener: socket.socket) -> Process:
        with listener:
            flags = [f"--peers={','.join(self.urls)}", f"--launcher-socket={listener.fileno()}"]
            return _spawn([*self._commands[shard], *flags], listener.fileno())

    def restart(self, shard: int) -> None:
        self.processes[shard].communicate()
        self.processes[shard] = self.start(shard, listen(LOOPBACK, self._ports[shard]))


def listen(host: str, port: int) -> socket.socket:
    """`::` is every address of both families, or on a machine with no IPv6, of IPv4."""
    is_both = host == "::" and socket.has_dualstack_ipv6()
    host = "0.0.0.0" if host == "::" and not is_both else host
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, dualstack_ipv6=is_both)
    except (OSError, OverflowError) as error:
        raise InvalidInputError(f"cannot listen on {host}, port {port}: {error}") from None


def url_of(listener: socket.socket, scheme: str = "http") -> str:
    host, port = listener.getsockname()[:2]
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"


@contextmanager
def local_cluster(
    shards: int,
    store: str | None = None,
    port: int = 0,
    log_level: str = "error",
    data_dir: Path | None = None,
) -> Iterator[LocalCluster]:
    """Shards on `port` and the next ones, or on free ports. They may still be starting."""
    share_bytes = os.environ.get("SHARDWELL_MAX_MEMORY") or container.memory_bytes() // shards
    threads = os.environ.get("SHARDWELL_THREADS") or max(1, container.cores() // shards)
    flags = [f"--log-level={log_level}", f"--max-memory={share_bytes}", f"--threads={threads}"]
    if store:
        if data_dir is None or not any(data_dir.glob("shard-*")):  # a restart needs no store
            require_writable(store)
        flags.append(f"--checkpoints={store}")
    with ExitStack() as stack:
        listeners = [
            stack.enter_context(listen(LOOPBACK, port and port + n)) for n in range(shards)
        ]
        commands = [
            ["serve", *flags, f"--shard={shard}", f"--shards={shards}"]
            + ([f"--data-dir={data_dir / f'shard-{shard}'}"] if data_dir else [])
            for shard in range(shards)
        ]
        cluster = LocalCluster(listeners, commands)
        stack.callback(_stop, cluster.processes)
        for shard, listener in enumerate(listeners):
            cluster.processes.append(cluster.start(shard, listener))
        yield cluster


@contextmanager
def children(commands: Sequence[Sequence[str]]) -> Iterator[list[Process]]:
    processes: list[Process] = []
    try:
        for arguments in commands:
            processes.append(_spawn(arguments))
        yield processes
    finally:
        _stop(processes)


def _spawn(arguments: Sequence[str], *files: int) -> Process:
    """It runs `shardwell`, inherits the files, and must `stop_with_parent`."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "shardwell_server", *arguments],
        pass_fds=files,
        env={name: value for name, value in os.environ.items() if name not in _NOT_INHERITED},
        stdin=subprocess.PIPE,  # closes if this process dies
        stdout=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C is for this process to act on
    )


def stop_with_parent() -> None:
    def watch() -> None:
        os.read(0, 1)  # the parent writes nothing, so this returns when it is gone
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


def _stop(processes: list[Process]) -> None:
    try:
        for process in processes:
            process.terminate()
        for process in processes:
            process.wait()  # for a save, if need be; a second Ctrl-C ends the wait
    finally:
        for process in processes:
            process.kill()
            process.communicate()
