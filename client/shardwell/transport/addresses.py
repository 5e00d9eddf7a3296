"""Connects to a host name that resolves to several addresses, some of which may be unreachable."""

import asyncio
import socket

import aiohappyeyeballs

_NEXT_ADDRESS_AFTER_S = 0.25


async def connect_to_any(host: str, port: int) -> socket.socket:
    """Race staggered connections to the host's addresses (Happy Eyeballs), and return the first.

    A headless Kubernetes Service resolves to every shard. Trying the addresses one at a time would
    spend the whole timeout on a shard whose machine is down.
    """
    addresses = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return await aiohappyeyeballs.start_connection(
        addresses, happy_eyeballs_delay=_NEXT_ADDRESS_AFTER_S
    )
