"""Validates the flags of `serve` against each other, and derives the settings that they imply.

Nothing here creates a data folder or opens a port, so a bad flag leaves neither behind.
"""

import ipaddress
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import typer

from shardwell_server.cli.common import format_size, split_urls
from shardwell_server.cli.data_folders import DEFAULT_STORE, choose_data_dir, default_data_dir
from shardwell_server.cli.serve_flags import ServeFlags

_DISK_BYTES_MIN = 16 << 20


class PeerUrls(NamedTuple):
    members: list[str]  # empty for a lone shard that was given no --peers
    this_shard: str | None  # None unless --peers has it
    url_of: Callable[[int], str] | None  # returns any shard's URL, if --peers is a template


@dataclass(frozen=True)
class ServeSettings:
    """The flags that needed parsing, or whose defaults depend on other flags."""

    peers: PeerUrls
    allowed_hosts: list[str]
    is_loopback: bool
    data_dir: Path | None
    checkpoints: str | None
    served_name: str | None  # the value of --channel or --follow, with its namespace
    memory_bytes: int | None
    disk_bytes: int | None
    log_bytes_min: int


def check_flags(flags: ServeFlags) -> ServeSettings:
    """Return the settings, or raise an error that names the flags at fault."""
    is_loopback = _check_network(flags)
    allowed_hosts = _allowed_hosts(flags)
    peers = _peer_urls(flags.shard, flags.shards, flags.peers)
    folder_name = f"shard-{flags.shard}" + (f"-replica-{flags.replica}" if flags.lease else "")
    data_dir = choose_data_dir(
        flags.data_dir,
        default_data_dir(flags.port) / folder_name,
        in_memory=flags.in_memory or (flags.read_only and not flags.spill),
        context=flags.context,
    )
    served_name = _served_name(flags)
    _check_replication(flags, peers, data_dir)
    return ServeSettings(
        peers=peers,
        allowed_hosts=allowed_hosts,
        is_loopback=is_loopback,
        data_dir=data_dir,
        served_name=served_name,
        disk_bytes=disk_limit(data_dir, flags.spill, flags.max_disk),
        memory_bytes=_parse_size(flags.max_memory, "--max-memory") if flags.max_memory else None,
        log_bytes_min=_parse_size(flags.snapshot_after, "--snapshot-after"),
        checkpoints=_checkpoint_store(flags, peers, data_dir),
    )


def disk_limit(data_dir: Path | None, spill: bool, max_disk: str | None) -> int | None:
    """Validate --spill and --max-disk, and return the latter in bytes."""
    if spill and not data_dir:
        raise typer.BadParameter("--spill needs a data folder, so it excludes --in-memory")
    if max_disk and not spill:
        raise typer.BadParameter("--max-disk needs --spill")
    size_bytes = _parse_size(max_disk, "--max-disk") if max_disk else None
    if size_bytes is not None and size_bytes < _DISK_BYTES_MIN:
        raise typer.BadParameter(f"--max-disk must be at least {format_size(_DISK_BYTES_MIN)}")
    return size_bytes


def _check_network(flags: ServeFlags) -> bool:
    """Validate the flags for TLS and tokens. Return whether only this machine can connect."""
    from shardwell.protocol.errors import InvalidInputError

    if bool(flags.tls_cert) != bool(flags.tls_key):
        raise typer.BadParameter("--tls-cert and --tls-key go together")
    try:
        addresses = socket.getaddrinfo(flags.host or None, 0, flags=socket.AI_PASSIVE)
    except (socket.gaierror, UnicodeError) as error:
        raise typer.BadParameter(f"cannot resolve --host {flags.host}: {error}") from None
    is_loopback = all(ipaddress.ip_address(address[4][0]).is_loopback for address in addresses)
    if not (flags.tokens or flags.no_auth or is_loopback):
        raise InvalidInputError(
            f"--host {flags.host} lets other machines change the model: give --tokens, or "
            "--no-auth if everything that can reach this port is trusted"
        )
    return is_loopback


def _allowed_hosts(flags: ServeFlags) -> list[str]:
    from shardwell_server.http.hosts import is_always_allowed, parse_allowed_hosts

    hosts = list(flags.allow_host or ())
    if flags.host and not is_always_allowed(flags.host):
        hosts.append(f"{flags.host}:{flags.port}")
    parse_allowed_hosts(hosts)  # raises for a bad name
    return hosts


def _peer_urls(shard: int, shards: int | None, peers: str) -> PeerUrls:
    from shardwell.protocol.errors import InvalidInputError
    from shardwell.protocol.limits import SHARDS_MAX
    from shardwell.transport.http import check_url

    def url_of(number: int) -> str:
        return check_url(peers.replace("{shard}", str(number)))

    if max(shards or 0, shard + 1, len(split_urls(peers))) > SHARDS_MAX:
        raise InvalidInputError(f"a cluster is limited to {SHARDS_MAX} shards")
    if "{shard}" in peers:
        if shards is None:
            raise InvalidInputError("--peers with {shard} needs --shards")
        return PeerUrls(list(map(url_of, range(shards))), url_of(shard), url_of)
    urls = [check_url(url) for url in split_urls(peers)]
    shards = shards or len(urls) or 1
    urls_max = max(shards, shard + 1)  # a spare that has a replica must list its own URLs as well
    has_duplicates = len(set(urls)) < len(urls)
    has_wrong_count = (urls or shards > 1) and not shards <= len(urls) <= urls_max
    if has_duplicates or has_wrong_count:
        raise InvalidInputError(f"--peers must list {shards} different URLs, one for each shard")
    if shard >= shards and not urls:
        raise InvalidInputError(
            f"--shard is {shard}, so it is a spare, which needs the cluster's --peers"
        )
    return PeerUrls(urls[:shards], urls[shard] if shard < len(urls) else None, None)


def _served_name(flags: ServeFlags) -> str | None:
    """Validate the flags of a read-only shard, and return the name of what it serves."""
    from shardwell.protocol.model import checked_namespace, qualified
    from shardwell.protocol.requests import ListReleases

    name = flags.channel or flags.follow
    if not flags.read_only:
        if name:
            raise typer.BadParameter("--channel and --follow need --read-only")
        if flags.quantize:
            raise typer.BadParameter("--quantize needs --read-only")
        return None
    if not name or (flags.channel and flags.follow):
        raise typer.BadParameter("--read-only needs exactly one of --channel and --follow")
    if not flags.checkpoints:
        raise typer.BadParameter("--read-only needs --checkpoints")
    if flags.save_every:
        raise typer.BadParameter("--read-only cannot be used with --save-every")
    return ListReleases(qualified(name, checked_namespace(flags.namespace))).channel  # validates


def _check_replication(flags: ServeFlags, peers: PeerUrls, data_dir: Path | None) -> None:
    from shardwell.transport.link import replica_urls

    urls_per_shard = {len(replica_urls(url)) for url in peers.members or [""]}
    if not flags.lease:
        if urls_per_shard != {1} or flags.replica:
            raise typer.BadParameter("replicas (--replica, or A|B in --peers) need --lease")
    elif flags.read_only:
        raise typer.BadParameter("--lease cannot be used with --read-only")
    elif data_dir is None:
        raise typer.BadParameter("--lease needs a --data-dir, so it excludes --in-memory")
    elif urls_per_shard != {2} or not peers.this_shard:
        raise typer.BadParameter(
            "with --lease, --peers must list two URLs, as A|B, for this and every other shard"
        )


def _checkpoint_store(flags: ServeFlags, peers: PeerUrls, data_dir: Path | None) -> str | None:
    """Validate the flags for saves, and return the location of the checkpoint store, if any."""
    from shardwell_server.stores.locations import require_writable

    # Only a lone shard has a default store. Several must name one that they all reach.
    is_lone = not (flags.read_only or flags.lease or flags.shard or len(peers.members) > 1)
    is_started_by_launcher = flags.launcher_socket is not None  # which chooses the store itself
    uses_default = is_lone and not flags.checkpoints and not is_started_by_launcher
    location = DEFAULT_STORE if uses_default else flags.checkpoints
    if flags.save_every and not location:
        raise typer.BadParameter("--save-every needs --checkpoints")
    if flags.publish and not flags.save_every:
        raise typer.BadParameter("--publish needs --save-every")
    # A store that is full or unreachable must not turn a restart into an outage.
    is_restart = data_dir is not None and (flags.lease or (data_dir / "shard.json").exists())
    # The default store is not checked, so that a read-only working directory allows a start.
    expects_saves = not flags.read_only and (flags.save_every or not uses_default)
    if location and expects_saves and not is_restart:
        require_writable(location)
    return location


def _parse_size(text: str, flag: str) -> int:
    from shardwell.runtime.sizes import parse_size

    try:
        return parse_size(text)
    except ValueError:
        raise typer.BadParameter(f"{flag} must be a size such as 8Gi or 500MB") from None
