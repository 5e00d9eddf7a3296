"""The errors that a data folder raises: at startup if it is unusable, and later if a disk fails."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from shardwell.protocol.errors import DiskFullError, InvalidInputError
from shardwell_server.wal.disk import Disk

_OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def unusable_error(disk: Disk, cause: str) -> InvalidInputError:
    """Build the error that stops a shard from starting on this folder."""
    return InvalidInputError(f"--data-dir {disk.path} cannot be used: {cause}")


def corrupt_error(disk: Disk, damage: str) -> InvalidInputError:
    """Build the error for damage that recovery cannot repair, with the operator's remedy."""
    return unusable_error(
        disk,
        f"{damage}. Move the folder away and start again: a replica then copies from its primary, "
        "and a standalone shard needs `shardwell load`",
    )


@contextmanager
def translate_os_errors() -> Iterator[None]:
    """Turn an OSError into the `DiskFullError` that clients see, with the OSError as its cause."""
    try:
        yield
    except OSError as error:
        detail = f"the shard takes no writes while it cannot write to --data-dir: {error.strerror}"
        if error.errno in _OUT_OF_SPACE:  # even a drop must be logged, so it cannot be the way out
            raise DiskFullError(f"{detail}. Free some space on that disk, or grow it") from error
        raise DiskFullError(detail, "disk_failed") from error
