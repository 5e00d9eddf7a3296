"""A checkpoint store in a folder, which may be on a shared file system."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from shardwell.protocol.errors import CheckpointError
from shardwell.protocol.paths import expand_home
from shardwell.runtime import buffers
from shardwell.runtime.private_files import make_private_folder, private_opener
from shardwell_server.stores.store import FileInfo


class FolderStore:
    watch_interval_s = 0.01

    def __init__(self, root: Path) -> None:
        self._root = expand_home(root).absolute()

    def put(self, key: str, parts: Sequence[memoryview]) -> None:
        path = self._root / key
        draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
        with _as_checkpoint_error("write", key):
            make_private_folder(path.parent)
            try:
                with open(draft, "wb", opener=private_opener) as file:
                    file.writelines(parts)
                    file.flush()
                    os.fsync(file.fileno())
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
            for folder in Path(key).parents:
                sync_folder(self._root / folder)

    def get(self, key: str) -> memoryview | None:
        with (
            _as_checkpoint_error("read", key),
            suppress(*_ABSENT),
            (self._root / key).open("rb") as file,
        ):
            content = buffers.empty((os.fstat(file.fileno()).st_size,), np.uint8).data
            return content[: file.readinto(content)]
        return None

    def signature(self, key: str) -> str | None:
        # NFS answers a plain stat from its cache, but asks the server when a file is opened.
        with (
            _as_checkpoint_error("read", key),
            suppress(*_ABSENT),
            (self._root / key).open("rb", buffering=0) as file,
        ):
            status = os.fstat(file.fileno())
            return f"{status.st_ino}-{status.st_mtime_ns}-{status.st_size}"
        return None

    def files(self, folder: str) -> dict[str, FileInfo]:
        files = {}
        with _as_checkpoint_error("list", folder):
            for entry in (entry for entry in self._entries(folder) if entry.is_file()):
                with suppress(FileNotFoundError):  # another writer has renamed its draft since
                    status = entry.stat()
                    files[entry.name] = FileInfo(status.st_size, status.st_mtime)
        return files

    def folders(self, folder: str) -> list[str]:
        with _as_checkpoint_error("list", folder):
            # Skip folders that this process cannot enter, such as lost+found, and broken links.
            entries = self._entries(folder)
            return [
                entry.name
                for entry in entries
                if os.access(entry, os.R_OK | os.X_OK) and entry.is_dir()
            ]

    def delete(self, key: str) -> None:
        path = self._root / key
        with _as_checkpoint_error("delete", key), suppress(*_ABSENT):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
            sync_folder(path.parent)

    def _entries(self, folder: str) -> list[os.DirEntry[str]]:
        with suppress(*_ABSENT), os.scandir(self._root / folder) as entries:
            return sorted(entries, key=lambda entry: entry.name)
        return []


_ABSENT = (FileNotFoundError, NotADirectoryError)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _as_checkpoint_error(action: str, key: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        detail = f"cannot {action} {key!r} in the checkpoint store: {error.strerror}"
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            detail += ". Delete or prune checkpoints, or give the store more space"
        raise CheckpointError(detail, "store_failed") from error
