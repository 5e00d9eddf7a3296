"""Request heads, parsed by httptools. A client repeats its heads, so they are remembered."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from urllib.parse import unquote

import httptools

from shardwell.protocol.errors import InvalidInputError
from shardwell.runtime.cache import Cache
from shardwell_server.api.endpoint import Endpoint

_LENGTH = b"\r\ncontent-length: "
_KNOWN_BYTES_MAX = 1 << 20
_PATH_BYTES_MAX = 256  # of any route


@dataclass(frozen=True, slots=True)
class Head:
    method: str
    path: str
    query: bytes
    headers: dict[bytes, bytes]
    keeps_alive: bool
    endpoint: Endpoint | None


class Heads:
    def __init__(self, endpoint_for: Callable[[str, str], Endpoint | None]) -> None:
        self._endpoint_for = lru_cache(maxsize=4096)(endpoint_for)
        self._known = Cache[bytes, Head](_KNOWN_BYTES_MAX)

    def read(self, text: bytes) -> tuple[Head, int | None]:
        """From a head without its empty line. The body's size is None if it comes in chunks."""
        template, _, length = text.rpartition(_LENGTH)
        is_template = length.isdigit() and len(length) < 19
        if is_template and (head := self._known.get(template)) is not None:
            return head, int(length)
        head = self._parse(text)
        if b"transfer-encoding" in head.headers:
            return head, None
        if is_template:  # the length is the last line, so all before it can be remembered
            self._known.keep(template, head, 512 + len(text))
        return head, int(head.headers.get(b"content-length", 0))

    def _parse(self, text: bytes) -> Head:
        parts = _Parts()
        try:
            # An offer to upgrade is passed over, and the body is read all the same.
            with suppress(httptools.HttpParserUpgrade):
                parts.parser.feed_data(text + b"\r\n\r\n")
            url = httptools.parse_url(parts.url)
            method, path = parts.parser.get_method().decode(), unquote(url.path.decode("ascii"))
        except (httptools.HttpParserError, UnicodeError, AttributeError):
            raise not_http() from None
        if (
            parts.heads != 1
            or parts.headers.get(b"transfer-encoding", b"chunked").lower() != b"chunked"
        ):
            raise not_http()
        endpoint = self._endpoint_for(method, path) if len(path) < _PATH_BYTES_MAX else None
        return Head(method, path, url.query or b"", parts.headers, parts.keeps_alive, endpoint)


def could_begin_a_head(text: bytes) -> bool:
    try:
        httptools.HttpRequestParser(None).feed_data(text)
    except (httptools.HttpParserError, httptools.HttpParserUpgrade):
        return False
    return True


def not_http() -> InvalidInputError:
    return InvalidInputError("the request is not valid HTTP", "malformed_body")


class _Parts:
    """httptools calls the `on_` methods."""

    def __init__(self) -> None:
        self.parser = httptools.HttpRequestParser(self)
        self.url = b""
        self.headers: dict[bytes, bytes] = {}
        self.heads = 0
        self.keeps_alive = False

    def on_url(self, url: bytes) -> None:
        self.url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value.strip()

    def on_headers_complete(self) -> None:
        self.heads += 1
        self.keeps_alive = (
            self.parser.get_http_version() == "1.1" and self.parser.should_keep_alive()
        )
