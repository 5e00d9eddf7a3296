"""A TCP proxy in front of one shard that loses or holds back the replies to chosen requests."""

import asyncio
import re
from contextlib import asynccontextmanager, suppress


class Proxy:
    def __init__(self, port):
        self._port = port
        self.fate = lambda head: "pass"  # or one of the others in `_relay`
        self.seen = []
        self.tasks = set()

    def count(self, word):
        return sum(word in head.split("\r\n")[0] for head in self.seen)

    async def serve(self, reader, writer):
        self.tasks.add(asyncio.current_task())
        far_writer = None
        try:
            with suppress(asyncio.IncompleteReadError, OSError, asyncio.CancelledError):
                far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._port)
                while await self._relay(reader, writer, far_reader, far_writer):
                    pass
        finally:
            for each in filter(None, (writer, far_writer)):
                each.transport.abort()

    async def _relay(self, reader, writer, far_reader, far_writer):
        head, body = await _message(reader)
        self.seen.append(head.decode())
        fate = self.fate(head.decode())
        if fate == "lose request":
            return False
        if fate == "throttle":
            writer.write(b"HTTP/1.1 429 Slow Down\r\nretry-after: 1\r\ncontent-length: 0\r\n\r\n")
            return True
        if fate == "time out":
            writer.write(b"HTTP/1.1 408 Request Timeout\r\nconnection: close\r\n\r\n")
            return False
        far_writer.write(head + body)
        head, body = await _message(far_reader)
        reply = head + body
        if fate == "hint":
            writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            await asyncio.sleep(0.01)
            writer.write(
                b"HTTP/1.1 103 Early Hints\r\ncontent-length: 1\r\nlink: </>\r\n\r\n" + reply
            )
            return True
        if fate == "close early":
            head = re.sub(rb"content-length: \d+", b"connection: close", head)
            writer.write(head + body[: len(body) // 8 * 6])
        if fate == "stall":
            writer.write(reply[: len(reply) // 2])
            await reader.read()
        if fate != "pass":
            return False
        writer.write(reply)
        return True


async def _message(reader):
    head = await reader.readuntil(b"\r\n\r\n")
    length = re.search(rb"content-length: (\d+)", head, re.IGNORECASE)
    return head, await reader.readexactly(int(length[1]) if length else 0)


@asynccontextmanager
async def proxy_for(port):
    proxy = Proxy(port)
    async with await asyncio.start_server(proxy.serve, "127.0.0.1", 0) as server:
        proxy.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        try:
            yield proxy
        finally:
            for task in proxy.tasks:
                task.cancel()
            await asyncio.gather(*proxy.tasks)
