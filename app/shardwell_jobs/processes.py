"""The interface through which a job starts processes on this machine.

The `shardwell` command passes in the server's launcher, so that no job imports the server.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from subprocess import Popen
from typing import Protocol

Process = Popen[bytes]


class ShardProcesses(Protocol):
    """A cluster that runs as child processes. Both lists are indexed by shard number."""

    urls: list[str]
    processes: list[Process]


class ProcessLauncher(Protocol):
    """Starts `shardwell` processes that exit when their context ends or their parent dies."""

    def local_cluster(
        self, shards: int, store: str | None, /
    ) -> AbstractContextManager[ShardProcesses]:
        """Start in-memory shards on free loopback ports, with `store` as the checkpoint store."""

    def child_processes(
        self, commands: Sequence[Sequence[str]], /
    ) -> AbstractContextManager[list[Process]]:
        """Run the `shardwell` command once for each argument list."""

    def stop_with_parent(self) -> None:
        """Make this process, which `child_processes` started, exit when its parent does."""
