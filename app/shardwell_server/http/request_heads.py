"""Parses a request's head (its request line and headers) with httptools.

A trainer sends the same head again and again, apart from the body's length, so heads are cached.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from urllib.parse import unquote, urlsplit

import httptools

from shardwell.protocol.errors import InvalidInputError
from shardwell.runtime.cache import BoundedCache
from shardwell_server.http.call import Headers, headers_by_name
from shardwell_server.http.endpoint import Endpoint

_LENGTH_HEADER = b"\r\ncontent-length: "
_CACHE_BYTES_MAX = 1 << 20
_PATH_BYTES_MAX = 256  # no route is longer, so longer paths need not fill the cache


@dataclass(frozen=True, slots=True)
class RequestHead:
    method: str
    path: str
    query: bytes
    headers: dict[bytes, bytes]
    keeps_alive: bool
    expects_continue: bool
    endpoint: Endpoint | None


class RequestHeadParser:
    def __init__(self, endpoint_for: Callable[[str, str], Endpoint | None]) -> None:
        self._endpoint_for = lru_cache(maxsize=4096)(endpoint_for)
        self._cache = BoundedCache[bytes, RequestHead](_CACHE_BYTES_MAX)

    def read(self, text: bytes) -> tuple[RequestHead, int | None]:
        """Parse a head, given without its blank line.

        Return it with the size of the body, which is None if that is chunked.
        """
        template, _, length = text.rpartition(_LENGTH_HEADER)
        is_template = length.isdigit() and len(length) < 19
        if is_template and (head := self._cache.get(template)) is not None:
            return head, int(length)
        head = self._parse(text)
        if b"transfer-encoding" in head.headers:
            return head, None
        if is_template:  # the length is the last line, so all before it can be cached
            self._cache.put(template, head, 512 + len(text))
        return head, int(head.headers.get(b"content-length", 0))

    def _parse(self, text: bytes) -> RequestHead:
        builder = _HeadBuilder()
        try:
            # An offer to upgrade is ignored, and the body is read as usual.
            with suppress(httptools.HttpParserUpgrade):
                builder.parser.feed_data(text + b"\r\n\r\n")
            url = httptools.parse_url(builder.url)
            method, path = builder.parser.get_method().decode(), unquote(url.path.decode("ascii"))
            if url.host:  # a target such as http://host/path names a host too
                builder.headers.append((b"host", urlsplit(builder.url).netloc))
        except (httptools.HttpParserError, ValueError, AttributeError):
            raise invalid_http() from None
        headers = headers_by_name(builder.headers)
        if (
            builder.heads != 1
            or headers.get(b"transfer-encoding", b"chunked").lower() != b"chunked"
        ):
            raise invalid_http()
        endpoint = self._endpoint_for(method, path) if len(path) < _PATH_BYTES_MAX else None
        # HTTP/1.0 has no interim responses (RFC 9110, section 15.2).
        expects_continue = b"expect" in headers and builder.parser.get_http_version() != "1.0"
        return RequestHead(
            method, path, url.query or b"", headers, builder.keeps_alive, expects_continue, endpoint
        )


def is_http_prefix(text: bytes) -> bool:
    """Return whether these bytes could be the start of an HTTP request."""
    try:
        httptools.HttpRequestParser(None).feed_data(text)
    except (httptools.HttpParserError, httptools.HttpParserUpgrade):
        return False
    return True


def invalid_http() -> InvalidInputError:
    return InvalidInputError("the request is not valid HTTP", "malformed_body")


class _HeadBuilder:
    """Collects the parts of a head. The httptools parser calls the `on_` methods."""

    def __init__(self) -> None:
        self.parser = httptools.HttpRequestParser(self)
        self.url = b""
        self.headers: Headers = []
        self.heads = 0
        self.keeps_alive = False

    def on_url(self, url: bytes) -> None:
        self.url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name.lower(), value.strip()))

    def on_headers_complete(self) -> None:
        self.heads += 1
        self.keeps_alive = (
            self.parser.get_http_version() == "1.1" and self.parser.should_keep_alive()
        )
