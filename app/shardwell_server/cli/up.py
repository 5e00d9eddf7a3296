"""`up`: run a whole cluster on this machine, and restart the shards that die."""

import shlex
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shardwell_server.cli.common import DEFAULT_URL, stderr_console, stdout_console
from shardwell_server.cli.data_folders import (
    DEFAULT_STORE,
    choose_data_dir,
    default_data_dir,
    describe_storage,
)
from shardwell_server.cli.failed_starts import NewFolder
from shardwell_server.cli.serve_checks import disk_limit
from shardwell_server.cli.serve_flags import (
    AllowHost,
    Checkpoints,
    DataDir,
    Fsync,
    InMemory,
    Keep,
    LogFormat,
    LogLevel,
    MaxDisk,
    MaxMemory,
    Publish,
    SaveEvery,
    SaveName,
    Spill,
    Threads,
    Tokens,
)

if TYPE_CHECKING:
    from shardwell_server.launcher import LocalCluster

_POLL_EVERY_S = 0.2
_RESTART_EVERY_S = 5  # the least interval, so that a shard which cannot start does not spin
_PASSED_TO_SHARDS = (
    "max_disk",
    "max_memory",
    "threads",
    "fsync",
    "save_every",
    "save_name",
    "keep",
    "publish",
    "tokens",
    "log_format",
)


def up(
    context: typer.Context,
    shards: Annotated[int, typer.Option(min=1, max=256, help="How many shards to run.")] = 2,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The first shard's port, or 0 for a free one.")
    ] = 8470,
    checkpoints: Checkpoints = DEFAULT_STORE,
    data_dir: DataDir = None,
    in_memory: InMemory = False,
    spill: Spill = False,
    max_disk: MaxDisk = None,
    max_memory: MaxMemory = None,
    threads: Threads = None,
    fsync: Fsync = "always",
    save_every: SaveEvery = None,
    save_name: SaveName = "auto",
    keep: Keep = 5,
    publish: Publish = None,
    tokens: Tokens = None,
    allow_host: AllowHost = None,
    log_level: LogLevel = "warning",
    log_format: LogFormat = "text",
) -> None:
    """Run a cluster on this machine until Ctrl-C. The same command resumes it, with its rows."""
    from shardwell_server.cli.stable_ports import choose_first_port, remember_first_port
    from shardwell_server.launcher import local_cluster

    data_dir = choose_data_dir(
        data_dir, default_data_dir(port), in_memory=in_memory, context=context
    )
    disk_limit(data_dir, spill, max_disk)
    _check_shard_flags(context.params)
    flags = ["--spill"] if spill else []
    flags += [f"--allow-host={name}" for name in allow_host or ()]
    flags += [
        f"--{name.replace('_', '-')}={value}"
        for name in _PASSED_TO_SHARDS
        if (value := context.params[name]) is not None
    ]
    stored_shards = len(list(data_dir.glob("shard-*"))) if data_dir else 0
    if data_dir is not None:
        _require_known_count(data_dir, shards)
        port = port or choose_first_port(data_dir, shards)
    with ExitStack() as stack:
        stack.callback(NewFolder(data_dir).remove_if_empty)  # as shards that fail to start leave it
        cluster = stack.enter_context(
            local_cluster(shards, checkpoints, port, log_level, data_dir, flags)
        )
        # If the cluster grew in an earlier run, shard 0 requests the added shards as it recovers.
        while not all(map(_is_ready, cluster.urls)) or _follow_resize(cluster, stored_shards):
            if any(process.poll() is not None for process in cluster.processes):
                raise typer.Exit(1)  # the shard has logged the cause
            time.sleep(_POLL_EVERY_S)
        if data_dir is not None:
            remember_first_port(data_dir, port)
        stderr_console.print(describe_storage(data_dir, checkpoints))
        stdout_console.print(f"{len(cluster.urls)} shards are ready at {cluster.urls[0]}")
        stderr_console.print(_next_steps(cluster.urls[0], tokens))
        _supervise(cluster, has_data_dir=data_dir is not None)
    stderr_console.print("a client has stopped every shard")


def _check_shard_flags(flags: Mapping[str, Any]) -> None:
    """Refuse here, once, what every shard would refuse."""
    from shardwell.runtime.sizes import parse_size
    from shardwell_server.coordinator.schedule import SaveSchedule
    from shardwell_server.http.access import TokenStore

    if flags["publish"] and not flags["save_every"]:
        raise typer.BadParameter("--publish needs --save-every")
    if flags["save_every"]:
        SaveSchedule(flags["save_every"], flags["save_name"], flags["keep"], flags["publish"])
    if flags["max_memory"]:
        try:
            parse_size(flags["max_memory"])
        except ValueError:
            raise typer.BadParameter("--max-memory must be a size such as 8Gi or 500MB") from None
    if flags["tokens"]:
        TokenStore(Path(flags["tokens"]))


def _next_steps(url: str, tokens: Path | None) -> str:
    variables = {} if url == DEFAULT_URL else {"SHARDWELL_URL": url}
    if tokens is not None:
        variables["SHARDWELL_TOKEN_FILE"] = str(tokens.absolute() / "admin")
    commands = [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
    lines = ["Open that URL in a browser, or in another terminal run:", *commands]
    return "\n  ".join([*lines, "shardwell status"]) + "\nCtrl-C or `shardwell down` stops them."


def _supervise(cluster: "LocalCluster", *, has_data_dir: bool) -> None:
    """Restart every shard that dies, until a client has stopped them all."""
    from shardwell.protocol.errors import InvalidInputError

    recovery = "from its log" if has_data_dir else "with no rows: load a checkpoint"
    next_restart_at: dict[int, float] = {}  # by shard, the earliest time of its next restart
    while any(process.poll() != 0 for process in cluster.processes):
        time.sleep(_POLL_EVERY_S)
        _follow_resize(cluster)
        for shard, process in enumerate(cluster.processes):
            status = process.poll()  # None while it runs, and 0 if a client has stopped it
            if not status or time.monotonic() < next_restart_at.get(shard, 0):
                continue
            # A shard that a signal killed restarts at once. One that exited may fail every time.
            next_restart_at[shard] = time.monotonic() + (_RESTART_EVERY_S if status > 0 else 0)
            stderr_console.print(f"shard {shard} ended with status {status}")
            try:
                cluster.restart(shard)
            except InvalidInputError as error:  # keep running: the others may hold unsaved rows
                next_restart_at[shard] = time.monotonic() + _RESTART_EVERY_S
                stderr_console.print(f"shard {shard} was not started: {error}")
            else:
                stderr_console.print(f"shard {shard} is starting again {recovery}")


def _require_known_count(data_dir: Path, shards: int) -> None:
    """Reject a shard count that the cluster never had, before new shards create folders for it."""
    from shardwell.protocol.errors import InvalidInputError
    from shardwell_server.launcher import shard_dir
    from shardwell_server.wal.data_dir import first_shard_count

    first_count = first_shard_count(shard_dir(data_dir, 0))
    if first_count and shards > first_count and not shard_dir(data_dir, shards - 1).exists():
        raise InvalidInputError(
            f"{data_dir} holds the data of shard 0 of {first_count}, not of {shards} shards. Start "
            f"with --shards {first_count} and run `shardwell resize {shards}`, or give another "
            "--data-dir for an empty cluster"
        )


def _follow_resize(cluster: "LocalCluster", required_shards: int = 0) -> bool:
    """Run as many shards as shard 0 needs. Return whether any had to be started or stopped.

    Raise if one of the first `required_shards` cannot start. The failure of any other only makes
    shard 0 refuse the resize, which a client may request even before `up` has seen it get ready.
    """
    from shardwell.protocol.errors import InvalidInputError

    needed, running = cluster.shards_needed, len(cluster.processes)
    for shard in range(running, needed):
        try:
            cluster.add()
        except InvalidInputError as error:
            cause = f"shard {shard} was not started: {error}"
            cluster.report_launch_failure(cause)
            if shard < required_shards:
                raise
            stderr_console.print(cause)
            break
        stderr_console.print(f"shard {shard} is starting at {cluster.urls[shard]}")
    for shard in reversed(range(needed, running)):
        cluster.remove()
        stderr_console.print(f"shard {shard} is stopped: the cluster no longer needs it")
    return needed != running


def _is_ready(url: str) -> bool:
    import httpx

    try:
        return httpx.get(f"{url}/readyz", timeout=1, trust_env=False).is_success
    except httpx.TransportError:
        return False
