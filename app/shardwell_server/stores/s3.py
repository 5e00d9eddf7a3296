"""A checkpoint store in an S3 bucket. Its settings come from the AWS_ variables and profile."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TypeVar, cast

import numpy as np
from obstore import store as obstore
from obstore.exceptions import BaseError, GenericError

from shardwell.protocol.errors import CheckpointError
from shardwell.runtime import buffers
from shardwell_server.stores.aws_profile import profile_options
from shardwell_server.stores.store import FileInfo

_RETRIES_MAX = 1000  # so high that only the deadline ends the retries
_PAUSE_FIRST, _PAUSE_MAX = timedelta(seconds=0.1), timedelta(seconds=10)
_CONNECTION_ERROR = re.compile("HTTP error: (error sending request|request or response body error)")

R = TypeVar("R")


class S3Store:
    watch_interval_s = 0.2  # each request is billed

    def __init__(self, url: str, deadline_s: float) -> None:
        """Open the bucket. Requests that fail or stall for 30 s are retried for `deadline_s`."""
        self._deadline_s, deadline = deadline_s, timedelta(seconds=deadline_s)
        with _as_checkpoint_error("open", url):
            self._bucket = obstore.S3Store.from_url(
                url.rstrip("/"),
                config=cast("obstore.S3Config", profile_options()),
                disable_bulk_delete=True,  # some stores lack it, and single deletes run in parallel
                retry_config={
                    "retry_timeout": deadline,
                    "max_retries": _RETRIES_MAX,
                    "backoff": {
                        "init_backoff": _PAUSE_FIRST,
                        "max_backoff": min(_PAUSE_MAX, deadline / 4),
                        "base": 2,
                    },
                },
            )

    def put(self, key: str, parts: Sequence[memoryview]) -> None:
        content = b"".join(parts)
        self._with_retries(
            "write", key, lambda: self._bucket.put(key, content, use_multipart=False)
        )

    def get(self, key: str) -> memoryview | None:
        def read() -> memoryview | None:
            with suppress(FileNotFoundError):
                received = memoryview(self._bucket.get(key).bytes())
                aligned = buffers.empty((len(received),), np.uint8).data
                aligned[:] = received
                return aligned
            return None

        return self._with_retries("read", key, read)

    def signature(self, key: str) -> str | None:
        def head() -> str | None:
            with suppress(FileNotFoundError):
                file = self._bucket.head(key)
                return f"{file['e_tag']}-{file['last_modified']}-{file['size']}"
            return None

        return self._with_retries("read", key, head)

    def files(self, folder: str) -> dict[str, FileInfo]:
        listed = self._with_retries(
            "list", folder, lambda: self._bucket.list_with_delimiter(folder or None)
        )
        return {
            file["path"].rpartition("/")[2]: FileInfo(
                file["size"], file["last_modified"].timestamp()
            )
            for file in listed["objects"]
        }

    def folders(self, folder: str) -> list[str]:
        listed = self._with_retries(
            "list", folder, lambda: self._bucket.list_with_delimiter(folder or None)
        )
        return [prefix.rpartition("/")[2] for prefix in listed["common_prefixes"]]

    def delete(self, key: str) -> None:
        def delete() -> None:
            with suppress(FileNotFoundError):
                inside = [file["path"] for file in self._bucket.list(key).collect()]
                self._bucket.delete(inside or key)

        self._with_retries("delete", key, delete)

    def _with_retries(self, action: str, key: str, request: Callable[[], R]) -> R:
        """Retry what obstore does not: a stalled delete, or a listing whose body was cut off."""
        deadline = time.monotonic() + self._deadline_s
        with _as_checkpoint_error(action, key):
            while True:
                try:
                    return request()
                except GenericError as error:  # obstore gives the cause only as text
                    if not _CONNECTION_ERROR.search(str(error)) or time.monotonic() > deadline:
                        raise
                time.sleep(_PAUSE_FIRST.total_seconds())


@contextmanager
def _as_checkpoint_error(action: str, key: str) -> Iterator[None]:
    try:
        yield
    except (BaseError, OSError, ValueError) as error:
        cause = str(error).split("\n\nDebug source")[0].split("<AWSAccessKeyId")[0][:500]
        raise CheckpointError(
            f"cannot {action} {key!r} in the checkpoint store: {cause}", "store_failed"
        ) from error
