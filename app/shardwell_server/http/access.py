"""Authenticates a request by its token, which gives it a scope."""

import base64
import hashlib
from contextlib import suppress
from pathlib import Path

from shardwell.protocol.errors import AccessError, InvalidInputError
from shardwell.protocol.routes import Scope
from shardwell.transport.credentials import read_tokens


class TokenStore:
    """The tokens in a folder whose files are named by scope: `read`, `write` and `admin`.

    A scope may have further files, such as `read.next` during a rotation.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.reload()

    def reload(self) -> None:
        """Read the folder again. If that raises, the earlier tokens stay in force."""
        tokens = {
            scope: [
                token
                for file in sorted(self._folder.glob(f"{scope.name.lower()}*"))
                for token in read_tokens(file)
            ]
            for scope in Scope
        }
        if not tokens[Scope.ADMIN]:
            raise InvalidInputError(f"{self._folder / 'admin'} has no token: shards need one")
        # Tokens are looked up by digest, so that timing reveals nothing about them.
        self._scopes = {_digest(token): scope for scope in Scope for token in tokens[scope]}
        self.peer_token = tokens[Scope.ADMIN][0]

    def scope_of(self, authorization: str) -> Scope:
        """Return the scope that an `Authorization` header grants, or raise `AccessError`."""
        scheme, _, token = authorization.partition(" ")
        if scheme.lower() == "basic":  # how a browser opens /docs: the token is the password
            with suppress(ValueError):
                token = base64.b64decode(token).decode().partition(":")[2]
        elif scheme.lower() != "bearer":
            raise AccessError(
                "the shard needs a token: set SHARDWELL_TOKEN, or send a Bearer token"
            )
        scope = self._scopes.get(_digest(token.strip()))
        if scope is None:
            raise AccessError("the shard does not know this token")
        return scope


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
