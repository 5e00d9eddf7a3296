"""The limit: the same bytes over plain loopback sockets, with no HTTP and no table.

Run as a script, this file is the other end. A message is two sizes, then the first size in bytes;
its answer is the second size in bytes.
"""

import socket
import struct
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

_SIZES = struct.Struct("<QQ")

Exchange = Callable[[Sequence[tuple[int, int]]], None]


@contextmanager
def raw_peers(count: int, message_bytes_max: int) -> Iterator[Exchange]:
    """A function that sends to, then receives from, each peer the bytes that it is told."""
    buffer = memoryview(bytearray(b"\1" * message_bytes_max))
    with ExitStack() as stack:
        connections = []
        for _ in range(count):
            with socket.create_server(("127.0.0.1", 0)) as listener:
                near = socket.create_connection(listener.getsockname())
                far, _ = listener.accept()
            with far:
                command = [sys.executable, "-P", __file__, str(message_bytes_max)]
                stack.enter_context(
                    subprocess.Popen(command, stdin=far.fileno(), start_new_session=True)
                )
            near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connections.append(stack.enter_context(near))

        def exchange(sizes: Sequence[tuple[int, int]]) -> None:
            for connection, (sent, received) in zip(connections, sizes, strict=True):
                _SIZES.pack_into(buffer, 0, sent, received)
                connection.sendall(buffer[: _SIZES.size + sent])
            for connection, (_, received) in zip(connections, sizes, strict=True):
                connection.recv_into(buffer[: received or 1], 0, socket.MSG_WAITALL)

        yield exchange


def _answer(message_bytes_max: int) -> None:
    buffer = memoryview(bytearray(b"\1" * message_bytes_max))
    with socket.socket(fileno=0) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while sizes := connection.recv(_SIZES.size, socket.MSG_WAITALL):
            sent, received = _SIZES.unpack(sizes)
            if sent:
                connection.recv_into(buffer[:sent], 0, socket.MSG_WAITALL)
            connection.sendall(buffer[: received or 1])


if __name__ == "__main__":
    _answer(int(sys.argv[1]))
