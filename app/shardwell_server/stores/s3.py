"""A checkpoint store in an S3 bucket. Endpoint and credentials come from the AWS_ variables."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta

import numpy as np
from obstore import store as obstore
from obstore.exceptions import BaseError

from shardwell.protocol.errors import CheckpointError
from shardwell.runtime import buffers
from shardwell_server.stores.store import File

_RETRIES_MAX = 1000  # so that only the time counts
_PAUSE_MAX = timedelta(seconds=10)


class S3Store:
    def __init__(self, url: str, deadline_s: float) -> None:
        """A request that fails, or stalls for 30 s, is sent again, until the deadline."""
        deadline = timedelta(seconds=deadline_s)
        with _reported("open", url):
            self._bucket = obstore.S3Store.from_url(
                url.rstrip("/"),
                retry_config={
                    "retry_timeout": deadline,
                    "max_retries": _RETRIES_MAX,
                    "backoff": {
                        "init_backoff": timedelta(seconds=0.1),
                        "max_backoff": min(_PAUSE_MAX, deadline / 4),
                        "base": 2,
                    },
                },
            )

    def put(self, key: str, parts: Sequence[memoryview]) -> None:
        with _reported("write", key):
            self._bucket.put(key, b"".join(parts), use_multipart=False)

    def get(self, key: str) -> memoryview | None:
        with _reported("read", key), suppress(FileNotFoundError):
            received = memoryview(self._bucket.get(key).bytes())
            aligned = buffers.empty((len(received),), np.uint8).data
            aligned[:] = received
            return aligned
        return None

    def files(self, folder: str) -> dict[str, File]:
        with _reported("list", folder):
            files = self._bucket.list_with_delimiter(folder or None)["objects"]
        return {
            file["path"].rpartition("/")[2]: File(file["size"], file["last_modified"].timestamp())
            for file in files
        }

    def folders(self, folder: str) -> list[str]:
        with _reported("list", folder):
            prefixes = self._bucket.list_with_delimiter(folder or None)["common_prefixes"]
        return [prefix.rpartition("/")[2] for prefix in prefixes]

    def delete(self, key: str) -> None:
        with _reported("delete", key), suppress(FileNotFoundError):
            inside = [file["path"] for file in self._bucket.list(key).collect()]
            self._bucket.delete(inside or key)


@contextmanager
def _reported(action: str, key: str) -> Iterator[None]:
    try:
        yield
    except (BaseError, OSError, ValueError) as error:
        cause = str(error).split("\n\nDebug source")[0].split("<AWSAccessKeyId")[0][:500]
        raise CheckpointError(
            f"cannot {action} {key!r} in the checkpoint store: {cause}", "store_failed"
        ) from error
