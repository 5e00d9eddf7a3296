"""The benchmark's upper bound: plain loopback sockets, with no HTTP and no table.

Run as a script, this file is the peer process. A request is a header with the request size and the
reply size, followed by that many request bytes. The peer answers with that many reply bytes.
"""

import socket
import struct
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

_HEADER = struct.Struct("<QQ")

Exchange = Callable[[Sequence[tuple[int, int]]], None]


@contextmanager
def raw_peers(count: int, message_bytes_max: int) -> Iterator[Exchange]:
    """Start `count` peers, and yield a function that makes one round trip to all of them.

    That function takes a pair of (request bytes, reply bytes) for each peer.
    """
    buffer = memoryview(bytearray(b"\1" * message_bytes_max))
    with ExitStack() as stack:
        connections = []
        for _ in range(count):
            with socket.create_server(("127.0.0.1", 0)) as listener:
                client_end = socket.create_connection(listener.getsockname())
                peer_end, _ = listener.accept()
            with peer_end:
                command = [sys.executable, "-P", __file__, str(message_bytes_max)]
                stack.enter_context(
                    subprocess.Popen(command, stdin=peer_end.fileno(), start_new_session=True)
                )
            client_end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connections.append(stack.enter_context(client_end))

        def exchange(sizes: Sequence[tuple[int, int]]) -> None:
            for connection, (sent, received) in zip(connections, sizes, strict=True):
                _HEADER.pack_into(buffer, 0, sent, received)
                connection.sendall(buffer[: _HEADER.size + sent])
            for connection, (_, received) in zip(connections, sizes, strict=True):
                connection.recv_into(buffer[: received or 1], 0, socket.MSG_WAITALL)

        yield exchange


def _serve(message_bytes_max: int) -> None:
    buffer = memoryview(bytearray(b"\1" * message_bytes_max))
    with socket.socket(fileno=0) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while sizes := connection.recv(_HEADER.size, socket.MSG_WAITALL):
            sent, received = _HEADER.unpack(sizes)
            if sent:
                connection.recv_into(buffer[:sent], 0, socket.MSG_WAITALL)
            connection.sendall(buffer[: received or 1])


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
