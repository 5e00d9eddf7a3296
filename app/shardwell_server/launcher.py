"""Shards and trainers as processes on this machine, which end when their starter does."""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from shardwell.protocol.errors import InvalidInputError
from shardwell_server.shard import container
from shardwell_server.stores.locations import require_writable

LOOPBACK = "127.0.0.1"

# Settings of a shard that this command runs beside, which would not suit the ones that it starts.
_NOT_INHERITED = {
    f"SHARDWELL_{name}"
    for name in (
        "DATA_DIR",
        "SPILL",
        "MAX_DISK",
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
    """`command` gives a shard's arguments by its number."""

    def __init__(self, listeners: list[socket.socket], command: Callable[[int], list[str]]) -> None:
        self.urls = [url_of(listener) for listener in listeners]
        self.processes: list[Process] = []
        self.needed = len(listeners)  # as shard 0 last said, which a resize changes
        self._ports = [listener.getsockname()[1] for listener in listeners]
        self._command = command
        self._flags = [f"--peers={','.join(self.urls)}", f"--launcher-port={self._ports[0]}"]

    def start(self, shard: int, listener: socket.socket) -> Process:
        with listener:
            flags = [*self._flags, f"--launcher-socket={listener.fileno()}"]
            process = _spawn([*self._command(shard), *flags], listener.fileno(), is_heard=not shard)
        if process.stdout is not None:
            threading.Thread(target=self._hear, args=[process.stdout], daemon=True).start()
        return process

    def restart(self, shard: int) -> None:
        _stop([self.processes[shard]])
        self.processes[shard] = self.start(shard, listen(LOOPBACK, self._ports[shard]))

    def add(self) -> None:
        shard = len(self.processes)
        port = self._ports[shard] if shard < len(self._ports) else self._ports[0] + shard
        listener = listen(LOOPBACK, port)
        self._ports[shard : shard + 1], self.urls[shard:] = [port], [url_of(listener)]
        self.processes.append(self.start(shard, listener))

    def refuse(self, cause: str) -> None:
        """Tell shard 0 that it will get no more shards than are running."""
        self.needed, pipe = len(self.processes), self.processes[0].stdin
        assert pipe is not None
        with suppress(OSError):  # it has ended
            os.write(pipe.fileno(), cause.encode())

    def remove(self) -> None:
        _stop([self.processes.pop()])
        self.urls.pop()

    def _hear(self, lines: IO[bytes]) -> None:
        with lines:
            for line in lines:
                self.needed = int(line)


def ask_for(shards: int) -> None:
    """Shard 0 tells its launcher how many shards must run."""
    with suppress(OSError):  # the launcher has gone, and this shard is about to
        os.write(1, b"%d\n" % shards)


def url_at(first_port: int, shard: int) -> str:
    """Where a launcher starts a further shard."""
    return f"http://{LOOPBACK}:{first_port + shard}"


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
    more_flags: Sequence[str] = (),
) -> Iterator[LocalCluster]:
    """Shards on `port` and the next ones, or on free ports. They may still be starting."""
    share_bytes = os.environ.get("SHARDWELL_MAX_MEMORY") or container.memory_bytes() // shards
    threads = os.environ.get("SHARDWELL_THREADS") or max(1, container.cores() // shards)
    flags = [f"--log-level={log_level}", f"--max-memory={share_bytes}", f"--threads={threads}"]
    if store:
        if data_dir is None or not any(data_dir.glob("shard-*")):  # a restart needs no store
            require_writable(store)
        flags.append(f"--checkpoints={store}")

    def command(shard: int) -> list[str]:
        own = [f"--data-dir={data_dir / f'shard-{shard}'}"] if data_dir else []
        return ["serve", *flags, *more_flags, f"--shard={shard}", f"--shards={shards}", *own]

    with ExitStack() as stack:
        listeners = [
            stack.enter_context(listen(LOOPBACK, port and port + n)) for n in range(shards)
        ]
        cluster = LocalCluster(listeners, command)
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


def _spawn(arguments: Sequence[str], *files: int, is_heard: bool = False) -> Process:
    """It runs `shardwell`, inherits the files, and must `stop_with_parent`."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "shardwell_server", *arguments],
        pass_fds=files,
        env={name: value for name, value in os.environ.items() if name not in _NOT_INHERITED},
        stdin=subprocess.PIPE,  # closes if this process dies
        stdout=subprocess.PIPE if is_heard else subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C is for this process to act on
    )


def stop_with_parent(on_refusal: Callable[[str], None] = lambda cause: None) -> None:
    """`on_refusal` is called in another thread, if the parent cannot do what `ask_for` said."""

    def watch() -> None:
        while cause := os.read(0, 4096):  # which is empty once the parent is gone
            on_refusal(cause.decode(errors="replace"))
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
            process.wait()
            assert process.stdin is not None
            process.stdin.close()
