"""Connects to a name that may have many addresses, of which some are silent."""

import asyncio
import socket

import aiohappyeyeballs

_NEXT_ADDRESS_AFTER_S = 0.25


async def connect_to_any(host: str, port: int) -> socket.socket:
    """A headless Service lists every shard, and one whose machine is gone answers nothing."""
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return await aiohappyeyeballs.start_connection(
        found, happy_eyeballs_delay=_NEXT_ADDRESS_AFTER_S
    )
