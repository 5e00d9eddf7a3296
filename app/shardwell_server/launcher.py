"""Shards and trainers as processes on this machine, which end when their starter does."""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from shardwell.protocol.errors import InvalidInputError
from shardwell_server import container
from shardwell_server.storage.locations import open_writable_store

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
        "TLS_CERT",
        "TLS_KEY",
    )
}
Process = subprocess.Popen[bytes]


@dataclass(frozen=True)
class LocalCluster:
    urls: list[str]
    processes: list[Process]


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
        open_writable_store(store)
        flags.append(f"--checkpoints={store}")
    with ExitStack() as stack:
        listeners = [
            stack.enter_context(listen(LOOPBACK, port and port + n)) for n in range(shards)
        ]
        urls = [url_of(listener) for listener in listeners]
        flags += [f"--shards={shards}", f"--peers={','.join(urls)}"]
        sockets = [listener.fileno() for listener in listeners]
        commands = [
            ["serve", *flags, f"--shard={shard}", f"--launcher-socket={number}"]
            + ([f"--data-dir={data_dir / f'shard-{shard}'}"] if data_dir else [])
            for shard, number in enumerate(sockets)
        ]
        processes = stack.enter_context(children(commands, sockets))
        for listener in listeners:
            listener.close()
        yield LocalCluster(urls, processes)


@contextmanager
def children(
    commands: Sequence[Sequence[str]], files: Sequence[int] = ()
) -> Iterator[list[Process]]:
    """Each runs `shardwell` with its arguments, inherits its file, and must `stop_with_parent`."""
    processes: list[Process] = []
    try:
        for number, arguments in enumerate(commands):
            processes.append(
                subprocess.Popen(
                    [sys.executable, "-P", "-m", "shardwell_server", *arguments],
                    pass_fds=files[number : number + 1],
                    env={k: v for k, v in os.environ.items() if k not in _NOT_INHERITED},
                    stdin=subprocess.PIPE,  # closes if this process dies
                    stdout=subprocess.DEVNULL,
                    start_new_session=True,  # Ctrl-C is for this process to act on
                )
            )
        yield processes
    finally:
        _stop(processes)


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
