"""The shard's TLS certificate, which can be replaced while it runs."""

import ssl
from pathlib import Path

from shardwell.protocol.errors import InvalidInputError


class Certificate:
    def __init__(self, certificate: Path, key: Path) -> None:
        self._files = certificate, key
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.context.sni_callback = self._use_newest
        self.reload()

    def reload(self) -> None:
        """Read the files again, for new connections. If that raises, the old certificate stays."""
        newest = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            newest.load_cert_chain(*self._files, password="")
        except OSError as error:
            raise InvalidInputError(
                f"cannot use the certificate {self._files[0]} with key {self._files[1]}: {error}"
            ) from None
        self._newest = newest

    def _use_newest(self, connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        connection.context = self._newest
