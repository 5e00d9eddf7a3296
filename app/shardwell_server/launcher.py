"""Runs shards and trainers as child processes, which exit when their parent does.

A child watches its stdin, which closes if the parent dies. The pipes also carry a small protocol
for resizes: shard 0 writes to its stdout how many shards must run, and the launcher writes to
shard 0's stdin the reason if it cannot start one.
"""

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
from shardwell_server.stores.locations import require_writable

LOOPBACK = "127.0.0.1"

# The environment may configure another shard, as in a container. These settings would be wrong
# for the shards that we start.
_NOT_INHERITED = {
    f"SHARDWELL_{name}"
    for name in (
        "DATA_DIR",
        "IN_MEMORY",
        "SPILL",
        "MAX_DISK",
        "LEASE",
        "REPLICA",
        "SAVE_EVERY",
        "READ_ONLY",
        "FOLLOW",
        "CHANNEL",
        "PUBLISH",
        "QUANTIZE",
        "HOST",
        "TLS_CERT",
        "TLS_KEY",
    )
}
Process = subprocess.Popen[bytes]


class LocalCluster:
    """The shard processes of a cluster on loopback. `command` returns a shard's arguments."""

    def __init__(self, listeners: list[socket.socket], command: Callable[[int], list[str]]) -> None:
        self.urls = [url_of(listener) for listener in listeners]
        self.processes: list[Process] = []
        self.shards_needed = len(listeners)  # as shard 0 last requested
        self._ports = [listener.getsockname()[1] for listener in listeners]
        self._command = command
        self._flags = [f"--peers={','.join(self.urls)}", f"--launcher-port={self._ports[0]}"]

    def start(self, shard: int, listener: socket.socket) -> Process:
        """Start a shard that inherits `listener`, so that clients can connect before it is up."""
        with listener:
            flags = [*self._flags, f"--launcher-socket={listener.fileno()}"]
            arguments = [*self._command(shard), *flags]
            process = spawn(arguments, listener.fileno(), pipes_stdout=shard == 0)
        if process.stdout is not None:
            threading.Thread(
                target=self._read_shard_requests, args=[process.stdout], daemon=True
            ).start()
        return process

    def restart(self, shard: int) -> None:
        """Replace a shard's process with a new one on the same port."""
        stop([self.processes[shard]])
        self.processes[shard] = self.start(shard, listen(LOOPBACK, self._ports[shard]))

    def add(self) -> None:
        """Start the next shard, on the port that it had before or else the one `url_at` gives."""
        shard = len(self.processes)
        port = self._ports[shard] if shard < len(self._ports) else self._ports[0] + shard
        listener = listen(LOOPBACK, port)
        self._ports[shard : shard + 1] = [port]
        self.urls[shard:] = [url_of(listener)]
        self.processes.append(self.start(shard, listener))

    def report_launch_failure(self, cause: str) -> None:
        """Tell shard 0 that it will get no more shards than are running."""
        self.shards_needed = len(self.processes)
        pipe = self.processes[0].stdin
        assert pipe is not None
        with suppress(OSError):  # shard 0 has exited
            os.write(pipe.fileno(), cause.encode())

    def remove(self) -> None:
        """Stop the last shard."""
        stop([self.processes.pop()])
        self.urls.pop()

    def _read_shard_requests(self, lines: IO[bytes]) -> None:
        with lines:
            for line in lines:
                self.shards_needed = int(line)


def request_shards(shards: int) -> None:
    """Tell the launcher how many shards must run. Only shard 0 calls this."""
    with suppress(OSError):  # the launcher has exited, so this shard is about to stop
        os.write(1, b"%d\n" % shards)


def url_at(first_port: int, shard: int) -> str:
    """Return the URL at which a launcher starts a shard that a resize adds."""
    return f"http://{LOOPBACK}:{first_port + shard}"


def shard_dir(data_dir: Path, shard: int) -> Path:
    """Return one shard's data folder within a local cluster's."""
    return data_dir / f"shard-{shard}"


def listen(host: str, port: int) -> socket.socket:
    """Open a listening socket. `::` means all IPv6 and IPv4 addresses, or IPv4 if that is all."""
    is_dual_stack = host == "::" and socket.has_dualstack_ipv6()
    host = "0.0.0.0" if host == "::" and not is_dual_stack else host
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, dualstack_ipv6=is_dual_stack)
    except (OSError, OverflowError) as error:
        raise InvalidInputError(f"cannot listen on {host}, port {port}: {error}") from None


def url_of(listener: socket.socket, scheme: str = "http") -> str:
    """Return the URL that a listening socket serves."""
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
    """Start shards on `port` and the next ports, or on free ones, without waiting for them.

    They divide the machine's memory and cores between them, unless the environment gives limits.
    With no `data_dir`, they keep their rows in memory only.
    """
    flags = [f"--log-level={log_level}"]
    if store:
        # A store that is full or unreachable must not prevent a restart.
        if data_dir is None or not any(data_dir.glob("shard-*")):
            require_writable(store)
        flags.append(f"--checkpoints={store}")

    def command(shard: int) -> list[str]:
        storage = f"--data-dir={shard_dir(data_dir, shard)}" if data_dir else "--in-memory"
        return ["serve", *flags, *more_flags, f"--shard={shard}", f"--shards={shards}", storage]

    with ExitStack() as stack:
        listeners = [
            stack.enter_context(listen(LOOPBACK, port + shard if port else 0))
            for shard in range(shards)
        ]
        cluster = LocalCluster(listeners, command)
        stack.callback(stop, cluster.processes)
        for shard, listener in enumerate(listeners):
            cluster.processes.append(cluster.start(shard, listener))
        yield cluster


@contextmanager
def child_processes(commands: Sequence[Sequence[str]]) -> Iterator[list[Process]]:
    """Run `shardwell` once for each argument list, and stop the processes on exit."""
    processes: list[Process] = []
    try:
        for arguments in commands:
            processes.append(spawn(arguments))
        yield processes
    finally:
        stop(processes)


def spawn(arguments: Sequence[str], *files: int, pipes_stdout: bool = False) -> Process:
    """Start `shardwell` with these file descriptors. The child must call `stop_with_parent`."""
    inherited = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "shardwell_server", *arguments],
        pass_fds=files,
        # A child shares its parent's stderr, which has text for people even when it is a pipe.
        env={"SHARDWELL_LOG_FORMAT": "text"} | inherited,
        stdin=subprocess.PIPE,  # closes if this process dies
        stdout=subprocess.PIPE if pipes_stdout else subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C is for this process to act on
    )


def stop_with_parent(on_launch_failure: Callable[[str], None] = lambda cause: None) -> None:
    """Send this process SIGTERM when its parent dies.

    If the parent cannot satisfy `request_shards`, a background thread calls `on_launch_failure`
    with the reason.
    """

    def watch() -> None:
        while cause := os.read(0, 4096):  # end of file means that the parent is gone
            on_launch_failure(cause.decode(errors="replace"))
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


def stop(processes: list[Process]) -> None:
    """Send the processes SIGTERM, and wait until they have exited."""
    try:
        for process in processes:
            process.terminate()
        for process in processes:
            process.wait()  # a shard may be saving; a second Ctrl-C ends the wait
    finally:
        for process in processes:
            process.kill()
            process.wait()
            assert process.stdin is not None
            process.stdin.close()
