"""Loads a client's bearer token, and the certificate authority that it trusts."""

import functools
import os
import re
import ssl
import time
from collections.abc import Callable
from pathlib import Path

from shardwell.protocol.errors import InvalidInputError

RELOAD_EVERY_S = 2
_TOKEN = re.compile(r"[A-Za-z0-9._~+/=-]{16,1024}")


def checked_token(token: object, source: str) -> str:
    """Validate a token and strip its whitespace. The error names `source`, never the token."""
    if not isinstance(token, str) or not _TOKEN.fullmatch(token.strip()):
        raise InvalidInputError(
            f"{source} must be 16 to 1024 letters, digits and ._~+/=- (try openssl rand -hex 32)"
        )
    return token.strip()


def read_tokens(file: Path) -> list[str]:
    """Read a file that has one token per line."""
    try:
        lines = file.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    except OSError as error:
        raise InvalidInputError(f"cannot read {file}: {error.strerror}") from None
    return [
        checked_token(line, f"{file}, line {number}: a token")
        for number, line in enumerate(lines, 1)
        if line.strip()
    ]


def token_source(explicit_token: str | None) -> Callable[[], str | None]:
    """Return a function that returns the current token, or None if there is none.

    The token is `explicit_token`, SHARDWELL_TOKEN, or the first line of SHARDWELL_TOKEN_FILE. The
    file is read again every few seconds, so that a running client survives a token rotation.
    """
    if explicit_token := explicit_token or os.environ.get("SHARDWELL_TOKEN"):
        token = checked_token(explicit_token, "the token")
        return lambda: token
    if not (file := os.environ.get("SHARDWELL_TOKEN_FILE")):
        return lambda: None
    read = functools.lru_cache(maxsize=1)(lambda _: next(iter(read_tokens(Path(file))), None))
    return lambda: read(time.monotonic() // RELOAD_EVERY_S)


def tls_context_for_ca(ca: str | os.PathLike[str]) -> ssl.SSLContext:
    """Return a TLS context that accepts only certificates signed by the CA in this file."""
    try:
        return ssl.create_default_context(cafile=ca)
    except OSError as error:
        raise InvalidInputError(f"cannot read CA certificates from {ca}: {error}") from None
