"""Keeps web pages away from a shard, by the `Host`, `Origin` and `Sec-Fetch-Site` headers.

A browser lets any page send requests to any address, including its user's loopback. It names the
page in `Origin`. After DNS rebinding the page and the shard have the same origin, but `Host` is
then the page's domain, which is not a name of this cluster.
"""

import ipaddress
import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import NamedTuple

import httpx

from shardwell.protocol.errors import InvalidInputError
from shardwell.transport.link import replica_urls
from shardwell_server.http.call import HttpCall
from shardwell_server.node.node import Node

_AUTHORITY = re.compile(
    r"(?P<name>[a-z0-9_.-]{1,254}|\[[0-9a-f:.]{2,45}(?:%[a-z0-9_.-]{1,32})?\])"
    r"(?::(?P<port>[0-9]{1,5}))?"
)
_DEFAULT_PORTS = {"http": 80, "https": 443}


class Authority(NamedTuple):
    """A host and an optional port. The name is in lower case and has no trailing dot."""

    name: str
    port: int | None

    def __str__(self) -> str:
        return self.name if self.port is None else f"{self.name}:{self.port}"


class HostPolicy:
    """Decides which hosts and origins may reach a shard. A refusal has the code `cross_site`."""

    def __init__(self, node: Node | None, allowed_hosts: Collection[str] = ()) -> None:
        self._node = node
        allowed = parse_allowed_hosts(allowed_hosts)
        # A bare address in --allow-host must not let in that machine's page on port 80.
        self._allowed_origins = [
            host for host in allowed if host.port is not None or not is_always_allowed(host.name)
        ]
        self._fixed_names = {"localhost", *(host.name for host in allowed)}
        self._fixed_names |= _names_in([node.url] if node else [])
        # Every request needs this check, nearly always with the same header.
        self._is_fixed_host = lru_cache(maxsize=64)(self._names_fixed_host)

    def check_without_token(self, call: HttpCall) -> None:
        """Check a request to a shard that has no tokens."""
        headers = call.headers
        # Browsers always send Host, so a request without it is not from a page.
        if (host := headers.get(b"host")) is not None and not self._is_fixed_host(host):
            self._require_peer(host)
        if b"origin" in headers or b"sec-fetch-site" in headers:
            self._require_same_origin(call)

    def check_with_token(self, call: HttpCall) -> None:
        """Check a request that has a valid token.

        A page cannot know a bearer token. But once a user has logged in to `/docs`, the browser
        adds that password to the requests that any other page sends to the shard.
        """
        headers = call.headers
        if (
            (b"origin" in headers or b"sec-fetch-site" in headers)
            and headers.get(b"sec-fetch-site") != b"same-origin"
            and headers[b"authorization"].lower().startswith(b"basic")
        ):
            self._require_same_origin(call)

    def _names_fixed_host(self, header: bytes) -> bool:
        host = _parse_authority(header.decode("latin-1"))
        return host is not None and (host.name in self._fixed_names or _is_address(host.name))

    def _require_peer(self, header: bytes) -> None:
        if (host := _parse_authority(header.decode("latin-1"))) is None:
            raise _refusal("the request must name one host, as in `Host: 127.0.0.1:8470`")
        if host.name not in self._peer_names():
            raise _refusal(
                f"this shard has no tokens, and {host.name} is not one of its names: call it by "
                f"its IP address, or start it with --allow-host {host.name}"
            )

    def _peer_names(self) -> set[str]:
        """Return the host names of the other shards. A resize changes them, so none is cached."""
        if self._node is None:
            return set()
        shard = self._node.shard
        placement = shard.placement
        return _names_in([*shard.place.layout.peers, *(placement.target or ()), *placement.retired])

    def _require_same_origin(self, call: HttpCall) -> None:
        """Raise if the request comes from a web page that this shard did not serve."""
        if (origin := call.headers.get(b"origin")) is not None:
            self._require_origin(origin, call.headers.get(b"host", b""))
        elif call.headers[b"sec-fetch-site"] not in (b"same-origin", b"none"):
            # Images and scripts are fetched with no Origin. So are links, which may lead here.
            is_link = call.method == "GET" and call.headers.get(b"sec-fetch-mode") == b"navigate"
            if not is_link:
                raise _refusal("requests from other web pages are refused")

    def _require_origin(self, origin_header: bytes, host_header: bytes) -> None:
        scheme, _, authority = origin_header.decode("latin-1").lower().partition("://")
        default_port, origin = _DEFAULT_PORTS.get(scheme), _parse_authority(authority)
        if default_port is None or origin is None:  # such as `null`, from a file or a sandbox
            raise _refusal("requests from other web pages are refused")
        for trusted in (_parse_authority(host_header.decode("latin-1")), *self._allowed_origins):
            if (
                trusted is not None
                and trusted.name == origin.name
                and (trusted.port or default_port) == (origin.port or default_port)
            ):
                return
        suggestion = Authority(origin.name, origin.port or default_port)
        raise _refusal(
            f"requests from the web page at {scheme}://{origin} are refused: if that is a proxy "
            f"for this shard, start the shard with --allow-host {suggestion}"
        )


def parse_allowed_hosts(values: Iterable[str]) -> list[Authority]:
    """Parse the values of --allow-host. Each is one `NAME[:PORT]`, or several with commas."""
    hosts = []
    for text in filter(None, (part.strip() for value in values for part in value.split(","))):
        if (host := _parse_authority(text)) is None:
            raise InvalidInputError(
                f"--allow-host takes names such as ps.example.com or ps.example.com:8443, with no "
                f"scheme or wildcard, not {text!r}"
            )
        hosts.append(host)
    return hosts


def is_always_allowed(name: str) -> bool:
    """Return whether a host name passes without --allow-host, as no web page can rebind it."""
    return name.lower() == "localhost" or _is_address(name)


def _parse_authority(text: str) -> Authority | None:
    if (match := _AUTHORITY.fullmatch(text.lower())) is None:
        return None
    return Authority(match["name"].removesuffix("."), int(match["port"]) if match["port"] else None)


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        return False
    return True


def _names_in(shard_urls: Iterable[str]) -> set[str]:
    return {
        _name_in(url) for shard_url in shard_urls if shard_url for url in replica_urls(shard_url)
    }


@lru_cache(maxsize=4096)
def _name_in(url: str) -> str:
    """Return the name that the client puts in `Host` when it calls `url`."""
    return httpx.URL(url).raw_host.decode().lower().removesuffix(".")


def _refusal(detail: str) -> InvalidInputError:
    return InvalidInputError(detail, "cross_site")
