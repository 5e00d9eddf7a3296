"""Groups a job's ranks into nodes, and chooses the address on which each node's shards listen."""

import ipaddress
import os
import socket
from pathlib import Path
from typing import NamedTuple

from shardwell.launching.rendezvous import Rendezvous
from shardwell.protocol.errors import InvalidInputError

_LOOPBACK = "127.0.0.1"


class Nodes(NamedTuple):
    leaders: list[int]  # each node's lowest rank, which runs its agent
    host: str  # this node's address


def find_nodes(job: Rendezvous, host: str | None) -> Nodes:
    """Return the job's nodes. A job on one machine listens on loopback, unless it gives `host`."""
    # A machine is a network stack, since containers may share a host name. torchrun may run
    # several of its nodes on one.
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
    machine = [boot_id, str(Path("/proc/thread-self/ns/net").readlink())]
    places = job.all_gather([machine, os.environ.get("GROUP_RANK")])
    leaders = [rank for rank, place in enumerate(places) if places.index(place) == rank]
    if all(other == machine for other, _ in places):
        return Nodes(leaders, host or _LOOPBACK)
    address = host or _address_toward(job.master or socket.gethostname())
    # On Debian a machine's own name resolves to loopback, so the master may have found only that.
    routable = [other for other in job.all_gather(address) if not _is_loopback(other)]
    if not routable:
        raise InvalidInputError("no node knows an address that the others reach: give launch host=")
    return Nodes(leaders, _address_toward(routable[0]) if _is_loopback(address) else address)


def _address_toward(host: str) -> str:
    """Return the address of the interface through which this machine reaches `host`."""
    try:
        routes = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)
        family, kind, _, _, target = min(routes, key=lambda route: route[0] != socket.AF_INET)
        with socket.socket(family, kind) as probe:
            probe.connect(target)  # only looks up the route, and sends nothing
            return str(probe.getsockname()[0])
    except OSError as error:
        raise InvalidInputError(f"cannot find a route to {host} ({error}): give host=") from None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
