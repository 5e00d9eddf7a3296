"""`serve`: run one shard."""

import gc
import ipaddress
import logging
import signal
import socket
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from pydantic import ByteSize, TypeAdapter, ValidationError

from shardwell_server.cli.common import size, split_urls

_DISK_BYTES_MIN = 16 << 20


def _flag(name: str, help: str, **limits: Any) -> Any:
    return typer.Option(envvar=f"SHARDWELL_{name}", help=help, **limits)


Port = Annotated[int, _flag("PORT", "The port to listen on.", min=0, max=65535)]
Checkpoints = Annotated[
    str | None, _flag("CHECKPOINTS", "A folder or s3://bucket/prefix, shared by all shards.")
]
DataDir = Annotated[Path | None, _flag("DATA_DIR", "A folder for the log and snapshots.")]
Spill = Annotated[bool, _flag("SPILL", "Keep the rows beyond --max-memory in --data-dir.")]
MaxDisk = Annotated[
    str | None, _flag("MAX_DISK", "For a shard's rows on disk, as 500Gi.", show_default="the disk")
]


def serve(
    shard: Annotated[
        int, _flag("SHARD", "This shard's number, from 0. One beyond the count is a spare.", min=0)
    ] = 0,
    shards: Annotated[
        int | None, _flag("SHARDS", "How many shards there are.", min=1, show_default="of --peers")
    ] = None,
    peers: Annotated[
        str,
        _flag(
            "PEERS",
            "Every shard's URL, with commas; or one with {shard}. Replicas have a | between.",
        ),
    ] = "",
    host: Annotated[str, _flag("HOST", "The address to listen on.")] = "127.0.0.1",
    port: Port = 8470,
    checkpoints: Checkpoints = None,
    data_dir: DataDir = None,
    spill: Spill = False,
    max_disk: MaxDisk = None,
    fsync: Annotated[
        Literal["second", "always"], _flag("FSYNC", "When the log is synced to the disk.")
    ] = "second",
    snapshot_after: Annotated[
        str, _flag("SNAPSHOT_AFTER", "The log's size, or the tables' if that is more.")
    ] = "1Gi",
    lease: Annotated[
        str | None, _flag("LEASE", "With two replicas: the Kubernetes Leases' name, less -<shard>.")
    ] = None,
    lease_seconds: Annotated[
        int, _flag("LEASE_SECONDS", "Silence after which the backup takes over.", min=2)
    ] = 5,
    replica: Annotated[
        int, _flag("REPLICA", "Which of its shard's two URLs it has.", min=0, max=1)
    ] = 0,
    save_every: Annotated[
        float | None, _flag("SAVE_EVERY", "Seconds between scheduled saves.", min=0.1)
    ] = None,
    save_name: Annotated[str, _flag("SAVE_NAME", "Of scheduled saves, less the time.")] = "auto",
    keep: Annotated[int, _flag("KEEP", "How many scheduled saves stay.", min=1)] = 5,
    publish: Annotated[
        str | None, _flag("PUBLISH", "A channel to which scheduled saves are published.")
    ] = None,
    read_only: Annotated[
        bool, _flag("READ_ONLY", "Serve only; it goes with --channel or --follow.")
    ] = False,
    channel: Annotated[str | None, _flag("CHANNEL", "The channel whose release is served.")] = None,
    namespace: Annotated[str, _flag("NAMESPACE", "That of --channel or --follow.")] = "",
    follow: Annotated[
        str | None, _flag("FOLLOW", "The checkpoint, or the scheduled saves, to serve.")
    ] = None,
    max_memory: Annotated[
        str | None, _flag("MAX_MEMORY", "As 8Gi or 500MB.", show_default="the container's limit")
    ] = None,
    threads: Annotated[
        int | None,
        _flag(
            "THREADS",
            "Cores for a large request.",
            min=1,
            max=256,
            show_default="all that it may use",
        ),
    ] = None,
    tokens: Annotated[
        Path | None, _flag("TOKENS", "A folder with the token files read, write and admin.")
    ] = None,
    tls_cert: Annotated[Path | None, _flag("TLS_CERT", "This shard's certificate.")] = None,
    tls_key: Annotated[Path | None, _flag("TLS_KEY", "Its private key.")] = None,
    ca: Annotated[Path | None, _flag("CA", "The CA of the other shards' certificates.")] = None,
    request_timeout: Annotated[
        float, _flag("REQUEST_TIMEOUT", "Seconds in which a request must arrive.", min=0.1)
    ] = 30,
    deadline: Annotated[
        float, _flag("DEADLINE", "Seconds for which another shard is waited for.", min=0.1)
    ] = 30,
    store_deadline: Annotated[
        float, _flag("STORE_DEADLINE", "Seconds for which a request to S3 is retried.", min=1)
    ] = 270,
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"],
        _flag("LOG_LEVEL", "At debug, pulls and pushes are logged too.", case_sensitive=False),
    ] = "info",
    launcher_socket: Annotated[int | None, typer.Option(hidden=True)] = None,
    launcher_port: Annotated[int, typer.Option(hidden=True)] = 0,
    cache_bytes: Annotated[int | None, typer.Option(hidden=True)] = None,
    stock_http: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Run one shard."""
    gc.disable()  # until it is ready: starting makes many objects and little garbage
    from shardwell.network.credentials import trusting
    from shardwell.network.http import HttpClient, HttpLink
    from shardwell.network.link import replica_urls
    from shardwell.network.peer import Patience
    from shardwell.network.transport import DirectTransport
    from shardwell.protocol import requests
    from shardwell.protocol.layout import Layout, Place
    from shardwell.protocol.model import EVERY_NAMESPACE, checked_namespace, qualified
    from shardwell.runtime.threads import use_threads
    from shardwell_server import launcher
    from shardwell_server.api import logs, server
    from shardwell_server.api.access import Keyring
    from shardwell_server.api.tls import Certificate
    from shardwell_server.cluster.schedule import Schedule
    from shardwell_server.log import data_dir as data_dirs
    from shardwell_server.log.direct_disk import DirectDisk
    from shardwell_server.log.log import Log
    from shardwell_server.node.node import Duties, Node
    from shardwell_server.serving import targets
    from shardwell_server.shard import container
    from shardwell_server.shard.memory import Memory, use_one_heap
    from shardwell_server.shard.upkeep import Spilling
    from shardwell_server.stores.locations import open_store, require_writable, store_id

    use_one_heap()
    container.allow_most_files()
    if bool(tls_cert) != bool(tls_key):
        raise typer.BadParameter("--tls-cert and --tls-key go together")
    urls, own_url, url_of = _peer_urls(shard, shards, peers)
    if launcher_port:

        def url_of(number: int) -> str:
            return urls[number] if number < len(urls) else launcher.url_at(launcher_port, number)

    if bool(follow) + bool(channel) != read_only or (
        read_only and ((data_dir and not spill) or save_every or not checkpoints)
    ):
        raise typer.BadParameter(
            "--read-only goes with --checkpoints and one of --channel and --follow, "
            "and with no --save-every. It takes --data-dir only for --spill"
        )
    if (
        {len(replica_urls(url)) for url in urls or [""]} != {2 if lease else 1}
        or (lease and (read_only or not (data_dir and own_url)))
        or (replica and not lease)
    ):
        raise typer.BadParameter(
            "replicas need --lease, --data-dir, and two URLs for each of --peers, as A|B"
        )
    disk_bytes = disk_limit(data_dir, spill, max_disk)
    if save_every and not checkpoints:
        raise typer.BadParameter("--save-every needs --checkpoints")
    if publish and not save_every:
        raise typer.BadParameter("--publish needs --save-every")
    store = open_store(checkpoints, store_deadline) if checkpoints else None
    # A store that is full or away must not turn a restart into an outage.
    is_restart = data_dir is not None and (lease or (data_dir / "shard.json").exists())
    if checkpoints and not read_only and not is_restart:
        require_writable(checkpoints)
    served = None
    if store is not None and (name := channel or follow):
        name = requests.ListReleases(qualified(name, checked_namespace(namespace))).channel
        served = targets.Published(store, name) if channel else targets.Followed(store, name)
    log_bytes_min = _parse_size(snapshot_after, "--snapshot-after")
    record_log = served_rows = None
    if data_dir is not None and read_only:
        served_rows = data_dirs.emptied_rows(DirectDisk(data_dir / "served"))
    elif data_dir is not None:
        folder = data_dirs.DataDir(
            DirectDisk(data_dir), Place(shard, Layout(0, tuple(urls or [""]))), is_lone=not lease
        )
        record_log = Log(folder, syncs_always=fsync == "always")
    duties = Duties(
        log=record_log,
        log_bytes_min=log_bytes_min,
        spill=Spilling(disk_bytes, cache_bytes) if spill else None,
        rows=served_rows,
        lease=_lease(f"{lease}-{shard}", lease_seconds) if lease else None,
        replica=replica,
        schedule=Schedule(save_every, save_name, keep, publish) if save_every else None,
        store_id=store_id(checkpoints) if checkpoints else None,
        serves=served,
        namespace=namespace,
        url_of=url_of,
        patience=Patience(deadline_s=deadline),
    )
    memory = Memory(
        _parse_size(max_memory, "--max-memory") if max_memory else container.memory_bytes(),
        owns_process=True,
    )
    use_threads(threads or container.cores())
    known = Keyring(tokens) if tokens else None
    certificate = Certificate(tls_cert, tls_key) if tls_cert and tls_key else None
    transport = DirectTransport(trusting(ca) if ca else None)
    http = HttpClient(
        transport, lambda: known.for_peers if known else None, namespace=EVERY_NAMESPACE
    )
    if launcher_socket is None:
        listener = launcher.listen(host, port)
    else:
        listener = socket.socket(fileno=launcher_socket)
    address = launcher.url_of(listener, "https" if certificate else "http")
    logs.configure(shard, log_level)
    log = logging.getLogger("shardwell")
    log.info("listening on %s, with %s of memory", address, size(memory.limit_bytes))
    if known is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        log.warning("without --tokens, anyone who reaches this port can change the model")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    place = Place(shard, Layout(0, tuple(urls or [address])))
    node = Node(
        place, store, memory, partial(HttpLink, http), replace(duties, url=own_url or address)
    )
    if launcher_socket is not None:
        launcher.stop_with_parent(node.coordinator.resizer.give_up)
    if launcher_port and not shard:
        node.coordinator.resizer.on_need = launcher.ask_for
    protection = server.Protection(known, certificate, request_timeout)
    server.run(node, listener, protection, is_stock=stock_http)


def disk_limit(data_dir: Path | None, spill: bool, max_disk: str | None) -> int | None:
    if (spill and not data_dir) or (max_disk and not spill):
        raise typer.BadParameter("--spill needs --data-dir, and --max-disk needs --spill")
    size_bytes = _parse_size(max_disk, "--max-disk") if max_disk else None
    if size_bytes is not None and size_bytes < _DISK_BYTES_MIN:
        raise typer.BadParameter(f"--max-disk must be at least {size(_DISK_BYTES_MIN)}")
    return size_bytes


def _peer_urls(
    shard: int, shards: int | None, peers: str
) -> tuple[list[str], str | None, Callable[[int], str] | None]:
    """The cluster's URLs; this shard's, if they say it; and any shard's by its number, if so."""
    from shardwell.network.http import check_url
    from shardwell.protocol.errors import InvalidInputError
    from shardwell.protocol.limits import SHARDS_MAX

    def url_of(number: int) -> str:
        return check_url(peers.replace("{shard}", str(number)))

    if max(shards or 0, shard + 1, len(split_urls(peers))) > SHARDS_MAX:
        raise InvalidInputError(f"a cluster is limited to {SHARDS_MAX} shards")
    if "{shard}" in peers:
        if shards is None:
            raise InvalidInputError("--peers with {shard} needs --shards")
        return list(map(url_of, range(shards))), url_of(shard), url_of
    urls = [check_url(url) for url in split_urls(peers)]
    shards = shards or len(urls) or 1
    most = max(shards, shard + 1)  # a spare with a replica must list its own as well
    if (urls or shards > 1) and not shards <= len(set(urls)) == len(urls) <= most:
        raise InvalidInputError(f"--peers must list {shards} different URLs, one for each shard")
    if shard >= shards and not urls:
        raise InvalidInputError(
            f"--shard is {shard}, so it is a spare, which needs the cluster's --peers"
        )
    return urls[:shards], urls[shard] if shard < len(urls) else None, None


def _lease(name: str, seconds: int) -> Any:
    try:
        from shardwell_server.replication.lease import ShardLease
    except ModuleNotFoundError:
        raise typer.BadParameter("--lease needs Shardwell's k8s extra") from None
    return ShardLease(name, seconds)


def _parse_size(text: str, flag: str) -> int:
    try:  # with the B that Kubernetes leaves out
        return TypeAdapter(ByteSize).validate_python(text.upper().removesuffix("B") + "B")
    except ValidationError:
        raise typer.BadParameter(f"{flag} must be a size such as 8Gi or 500MB") from None
