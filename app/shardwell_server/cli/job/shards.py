"""Runs one node's shards of a job's cluster, and restarts those that die."""

import fcntl
import os
import secrets
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import httpx

from shardwell.protocol.errors import ConflictError, InvalidInputError, UnavailableError
from shardwell.protocol.job import AgentStart
from shardwell.protocol.routes import Scope
from shardwell.runtime.private_files import make_private_folder, private_opener
from shardwell_server import launcher
from shardwell_server.cli.job import channel
from shardwell_server.shard import resource_limits

_POLL_EVERY_S = 0.1
_RESTART_EVERY_S = 5  # so that a shard which cannot start does not spin
_LOCK_WAIT_S = 15  # for the shards of a job that was just killed
_SHARDS_MEMORY_SHARE = 0.5  # the rest of the node is for the trainers


class RunningCluster(NamedTuple):
    url: str
    token: str  # with the admin scope
    tokens_dir: Path  # on this node


@contextmanager
def running_cluster(
    start: AgentStart, placement: list[int], folders: Path | None, flags: list[str]
) -> Iterator[RunningCluster]:
    """Start this node's shards in `placement`, and yield once those of all nodes are ready."""
    local_shards = [shard for shard, node in enumerate(placement) if node == start.node]
    with ExitStack() as stack:
        # The listeners stay open here, so that no other program takes a restarting shard's port.
        listeners = {
            shard: stack.enter_context(launcher.listen(start.host, 0)) for shard in local_shards
        }
        locks = {
            shard: [stack.enter_context(_folder_lock(folders, shard, start.parent))]
            if folders
            else []
            for shard in local_shards
        }
        local_urls = [[shard, launcher.url_of(listener)] for shard, listener in listeners.items()]
        by_node = channel.all_gather(local_urls)
        urls = [url for _, url in sorted(pair for pairs in by_node for pair in pairs)]
        tokens = {scope.name.lower(): secrets.token_urlsafe(32) for scope in Scope}
        tokens = channel.all_gather(None if start.node else tokens)[0]
        tokens_dir = stack.enter_context(_token_files(tokens))
        flags = [
            *flags,
            *_limit_flags(start, max(1, len(local_shards))),
            f"--peers={','.join(urls)}",
            f"--shards={len(urls)}",
            f"--host={start.host}",
            f"--tokens={tokens_dir}",
            f"--checkpoints={start.settings.checkpoints}",
            "--log-level=warning",
        ]
        supervisor = _Supervisor()
        stack.callback(supervisor.stop)
        for shard, listener in listeners.items():
            storage = (
                f"--data-dir={launcher.shard_dir(folders, shard)}" if folders else "--in-memory"
            )
            supervisor.add(shard, [*flags, storage], listener, locks[shard])
        supervisor.wait_until_ready(urls)
        channel.all_gather()
        yield RunningCluster(urls[0], tokens["admin"], tokens_dir)


class _Supervisor:
    """Starts shard processes. Once they are ready, a thread restarts any that dies."""

    def __init__(self) -> None:
        self._commands: dict[int, tuple[list[str], list[int]]] = {}  # arguments and open files
        self._processes: dict[int, launcher.Process] = {}
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._restart_dead_shards, daemon=True)

    def add(self, shard: int, flags: list[str], listener: socket.socket, locks: list[int]) -> None:
        arguments = ["serve", *flags, f"--shard={shard}", f"--launcher-socket={listener.fileno()}"]
        self._commands[shard] = arguments, [listener.fileno(), *locks]
        self._spawn(shard)

    def wait_until_ready(self, urls: list[str]) -> None:
        while not all(_is_ready(urls[shard]) for shard in self._processes):
            for shard, process in self._processes.items():
                if (status := process.poll()) is not None:
                    cause = f"it did not start (status {status}). Its node's stderr has the cause"
                    raise UnavailableError(cause, shard=shard, url=urls[shard])
            time.sleep(_POLL_EVERY_S)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join()
        launcher.stop(list(self._processes.values()))

    def _spawn(self, shard: int) -> None:
        arguments, files = self._commands[shard]
        self._processes[shard] = launcher.spawn(arguments, *files)

    def _restart_dead_shards(self) -> None:
        next_restart_at: dict[int, float] = {}
        while not self._stopping.wait(_POLL_EVERY_S):
            for shard, process in self._processes.items():
                status = process.poll()  # None while it runs, and 0 if a client has stopped it
                if status and time.monotonic() >= next_restart_at.get(shard, 0):
                    next_restart_at[shard] = time.monotonic() + _RESTART_EVERY_S
                    print(f"shard {shard} ended with status {status}: restarting", file=sys.stderr)
                    launcher.stop([process])
                    self._spawn(shard)


def _limit_flags(start: AgentStart, local_shards: int) -> list[str]:
    """Divide the node between its shards, except where the program or environment has a limit."""
    flags = ["--spill"] if start.settings.spill else []
    share_bytes = int(resource_limits.memory_bytes() * _SHARDS_MEMORY_SHARE / local_shards)
    memory = start.settings.max_memory or os.environ.get("SHARDWELL_MAX_MEMORY") or share_bytes
    cores = max(1, int(resource_limits.cores() / local_shards))
    threads = os.environ.get("SHARDWELL_THREADS") or min(cores, 256)
    return [*flags, f"--max-memory={memory}", f"--threads={threads}"]


@contextmanager
def _token_files(tokens: dict[str, str]) -> Iterator[Path]:
    """Write the tokens to a folder that only this user can enter."""
    with tempfile.TemporaryDirectory(prefix="shardwell-tokens-") as folder:
        for scope, token in tokens.items():
            Path(folder, scope).write_text(f"{token}\n")
        yield Path(folder)


@contextmanager
def _folder_lock(folders: Path, shard: int, rank_pid: int) -> Iterator[int]:
    """Hold a lock, which the shard inherits, that keeps other runs of the job off its folder.

    The file names the rank that the shard stops with, for the error that another run raises.
    """
    path, deadline = folders / f"shard-{shard}.lock", time.monotonic() + _LOCK_WAIT_S
    try:
        make_private_folder(folders)
        descriptor = private_opener(str(path), os.O_RDWR | os.O_CREAT)
    except OSError as error:
        raise InvalidInputError(f"cannot write {path}: {error.strerror}. Give data_dir=") from None
    try:
        while not _try_lock(descriptor):
            if time.monotonic() > deadline:
                holder = path.read_text() or "another process"
                raise ConflictError(
                    f"this job is still running on {folders}, as {holder}. Stop that and the "
                    "job's other ranks. For a separate job, give another name=",
                    "job_conflict",
                )
            time.sleep(_POLL_EVERY_S)
        with suppress(OSError):  # a job must still start on a full disk, to save its rows
            os.ftruncate(descriptor, 0)
            os.write(descriptor, f"process {rank_pid} on {socket.gethostname()}".encode())
        yield descriptor
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_ready(url: str) -> bool:
    try:
        return httpx.get(f"{url}/readyz", timeout=1, trust_env=False).is_success
    except httpx.TransportError:
        return False
