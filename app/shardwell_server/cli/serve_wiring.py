"""Builds a node and its HTTP server from the checked flags of `serve`, and runs them."""

import logging
import signal
import socket
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import typer

from shardwell.protocol.layout import ShardLayout, ShardPlace
from shardwell.protocol.model import EVERY_NAMESPACE
from shardwell.runtime.threads import use_threads
from shardwell.transport.connection_pool import DirectTransport
from shardwell.transport.credentials import tls_context_for_ca
from shardwell.transport.http import HttpClient, HttpLink
from shardwell.transport.link import Link
from shardwell.transport.peer import RetryPolicy
from shardwell_server import launcher
from shardwell_server.cli.common import format_size
from shardwell_server.cli.data_folders import describe_storage
from shardwell_server.cli.failed_starts import NewFolder
from shardwell_server.cli.serve_checks import ServeSettings
from shardwell_server.cli.serve_flags import ServeFlags
from shardwell_server.coordinator.schedule import SaveSchedule
from shardwell_server.http import logs, server
from shardwell_server.http.access import TokenStore
from shardwell_server.http.tls import Certificate
from shardwell_server.monitoring.settings import ProcessSettings
from shardwell_server.node.config import NodeConfig
from shardwell_server.node.failures import FailureCounts
from shardwell_server.node.node import Node
from shardwell_server.replication.lease_state import Lease
from shardwell_server.resizing.machine_share import MachineShare
from shardwell_server.service.status import RELEASE
from shardwell_server.serving.targets import ChannelSource, CheckpointChainSource, TargetSource
from shardwell_server.shard import resource_limits
from shardwell_server.shard.maintenance import SpillConfig
from shardwell_server.shard.memory import MemoryBudget, use_one_heap
from shardwell_server.stores.locations import open_store, store_id
from shardwell_server.stores.store import CheckpointStore
from shardwell_server.wal.data_dir import DataDir, open_empty_run_folder
from shardwell_server.wal.direct_disk import DirectDisk
from shardwell_server.wal.write_ahead_log import WriteAheadLog

_log = logging.getLogger("shardwell")


def run_shard(flags: ServeFlags, settings: ServeSettings) -> None:
    """Run a shard until it is told to stop."""
    use_one_heap()
    resource_limits.raise_open_file_limit()
    resource_limits.refuse_oversized_huge_pages()
    security = _security_config(flags, settings)
    dial = _dialer(flags, security.tokens)
    store = open_store(settings.checkpoints, flags.store_deadline) if settings.checkpoints else None
    if flags.launcher_socket is None:
        listener = launcher.listen(flags.host, flags.port)
    else:
        listener = socket.socket(fileno=flags.launcher_socket)
    address = launcher.url_of(listener, "https" if security.certificate else "http")
    stop_requested = threading.Event()
    memory, machine_share = _divide_machine(flags, settings)
    new_folder = NewFolder(settings.data_dir)
    config = _node_config(flags, settings, store, address, stop_requested.set)
    config = replace(config, machine_share=machine_share)
    logs.configure(flags.shard, flags.log_level, flags.log_format)
    limit = format_size(memory.limit_bytes)
    _log.info("Shardwell %s is listening on %s, with %s of memory", RELEASE, address, limit)
    if flags.read_only:
        _log.info("serving %s from %s", settings.served_name, settings.checkpoints)
    else:
        _log.info("%s", describe_storage(settings.data_dir, settings.checkpoints))
    if security.tokens is None and not settings.is_loopback:
        _log.warning("with --no-auth, anyone who reaches this port can change the model")

    # A launcher restarts a shard that a signal has stopped, but not one that a client has stopped.
    signal_status = 0 if flags.launcher_socket is None else 128 + signal.SIGTERM
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(signal_status))
    layout = ShardLayout(0, tuple(settings.peers.members or [address]))
    node = Node(ShardPlace(flags.shard, layout), store, memory, dial, config)
    if flags.launcher_socket is not None:
        launcher.stop_with_parent(node.coordinator.resizer.report_launch_failure)
    with new_folder.removed_on_failure(lambda: node.availability.is_ready):
        server.run(node, listener, security, stop_requested, use_stock_http=flags.stock_http)


def _divide_machine(
    flags: ServeFlags, settings: ServeSettings
) -> tuple[MemoryBudget, MachineShare | None]:
    """Apply the limits. By default a shard has the machine, or shares it with its launcher's."""
    is_launched = flags.launcher_socket is not None
    sharers = max(len(settings.peers.members), flags.shard + 1) if is_launched else 1
    machine_bytes, cores = resource_limits.memory_bytes(), resource_limits.cores()
    use_threads(flags.threads or max(1, cores // sharers))
    if settings.memory_bytes is not None:
        return MemoryBudget(settings.memory_bytes, owns_process=True), None
    memory = MemoryBudget(machine_bytes // sharers, owns_process=True)
    share = MachineShare(
        memory, machine_bytes, None if flags.threads else cores, spills=flags.spill
    )
    return memory, share if is_launched else None


def _security_config(flags: ServeFlags, settings: ServeSettings) -> server.SecurityConfig:
    return server.SecurityConfig(
        TokenStore(flags.tokens) if flags.tokens else None,
        Certificate(flags.tls_cert, flags.tls_key) if flags.tls_cert and flags.tls_key else None,
        flags.request_timeout,
        settings.allowed_hosts,
    )


def _dialer(flags: ServeFlags, tokens: TokenStore | None) -> Callable[[str], Link]:
    """Return the function that opens a link to another shard."""
    transport = DirectTransport(tls_context_for_ca(flags.ca) if flags.ca else None)
    http = HttpClient(
        transport, lambda: tokens.peer_token if tokens else None, namespace=EVERY_NAMESPACE
    )
    return partial(HttpLink, http)


def _node_config(
    flags: ServeFlags,
    settings: ServeSettings,
    store: CheckpointStore | None,
    address: str,
    request_stop: Callable[[], None],
) -> NodeConfig:
    """Open the data folder and the Lease, and collect the node's settings."""
    failures, data_dir = FailureCounts(), settings.data_dir
    # These may be refused, which must not leave a new data folder behind.
    schedule = _schedule(flags)
    lease = _lease(f"{flags.lease}-{flags.shard}", flags.lease_seconds) if flags.lease else None
    wal = served_rows = None
    if data_dir is not None and flags.read_only:
        served_rows = open_empty_run_folder(DirectDisk(data_dir / "served"))
    elif data_dir is not None:
        place = ShardPlace(flags.shard, ShardLayout(0, tuple(settings.peers.members or [""])))
        folder = DataDir(DirectDisk(data_dir), place, is_standalone=not flags.lease)
        wal = WriteAheadLog(
            folder, syncs_always=flags.fsync == "always", on_failure=failures.record
        )
    return NodeConfig(
        wal=wal,
        log_bytes_min=settings.log_bytes_min,
        spill=SpillConfig(settings.disk_bytes, flags.cache_bytes) if flags.spill else None,
        rows=served_rows,
        lease=lease,
        replica=flags.replica,
        schedule=schedule,
        store_id=store_id(settings.checkpoints) if settings.checkpoints else None,
        serves=_served_source(flags, settings.served_name, store),
        namespace=flags.namespace,
        quantizes=flags.quantize is not None,
        url=settings.peers.this_shard or address,
        url_of=_shard_urls(flags, settings),
        reported=ProcessSettings(
            has_tokens=flags.tokens is not None,
            has_tls=flags.tls_cert is not None,
            is_exposed=not settings.is_loopback or bool(flags.allow_host),
            data_dir=data_dir,
            store_location=settings.checkpoints,
            save_every_s=flags.save_every,
        ),
        retry_policy=RetryPolicy(deadline_s=flags.deadline),
        failures=failures,
        request_stop=request_stop,
        request_shards=launcher.request_shards if flags.launcher_port and not flags.shard else None,
    )


def _schedule(flags: ServeFlags) -> SaveSchedule | None:
    if not flags.save_every:
        return None
    return SaveSchedule(flags.save_every, flags.save_name, flags.keep, flags.publish)


def _served_source(
    flags: ServeFlags, name: str | None, store: CheckpointStore | None
) -> TargetSource | None:
    if store is None or name is None:
        return None
    return ChannelSource(store, name) if flags.channel else CheckpointChainSource(store, name)


def _shard_urls(flags: ServeFlags, settings: ServeSettings) -> Callable[[int], str] | None:
    """Return a function from a shard's number to its URL, if the URLs of spares are known."""
    if not flags.launcher_port:
        return settings.peers.url_of
    urls = settings.peers.members

    def url_of(number: int) -> str:
        return urls[number] if number < len(urls) else launcher.url_at(flags.launcher_port, number)

    return url_of


def _lease(name: str, seconds: int) -> Lease:
    try:
        from shardwell_server.replication.lease import KubernetesLease
    except ModuleNotFoundError:
        raise typer.BadParameter("--lease needs Shardwell's k8s extra") from None
    return KubernetesLease(name, seconds)
