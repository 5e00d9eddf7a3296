"""Bearer tokens, and what each scope may do."""

import base64
import hashlib
from contextlib import suppress
from pathlib import Path

from shardwell.network.credentials import read_tokens
from shardwell.protocol.errors import AccessError, InvalidInputError
from shardwell.protocol.routes import Scope


class Keyring:
    """A folder with the files `read`, `write` and `admin`, and any more such as `read.next`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.reload()

    def reload(self) -> None:
        """A folder that cannot be used leaves the tokens as they were."""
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
        # Looked up by digest, so that timing tells nothing about a token.
        self._scopes = {_digest(token): scope for scope in Scope for token in tokens[scope]}
        self.for_peers = tokens[Scope.ADMIN][0]

    def scope_of(self, authorization: str) -> Scope:
        scheme, _, token = authorization.partition(" ")
        if scheme.lower() == "basic":  # how a browser opens /docs: the token is the password
            with suppress(ValueError):
                token = base64.b64decode(token).decode().partition(":")[2]
        elif scheme.lower() != "bearer":
            raise AccessError("it needs a token: set SHARDWELL_TOKEN, or send it as a Bearer")
        scope = self._scopes.get(_digest(token.strip()))
        if scope is None:
            raise AccessError("it does not know this token")
        return scope


def forbidden(needed: Scope, held: Scope) -> AccessError:
    return AccessError(
        f"this needs the {needed.name.lower()} scope, and the token has {held.name.lower()}",
        "forbidden",
    )


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
