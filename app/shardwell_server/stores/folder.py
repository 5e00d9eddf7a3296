"""A checkpoint store in a folder, which may be on a shared file system."""

import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from shardwell.protocol.errors import CheckpointError
from shardwell.runtime import buffers
from shardwell_server.stores.store import File


class FolderStore:
    def __init__(self, root: Path) -> None:
        self._root = root.expanduser().absolute()

    def put(self, key: str, parts: Sequence[memoryview]) -> None:
        path = self._root / key
        draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
        with _reported("write", key):
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                with draft.open("wb") as file:
                    file.writelines(parts)
                    file.flush()
                    os.fsync(file.fileno())
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
            for folder in Path(key).parents:
                sync_folder(self._root / folder)

    def get(self, key: str) -> memoryview | None:
        with _reported("read", key), suppress(*_ABSENT), (self._root / key).open("rb") as file:
            content = buffers.empty((os.fstat(file.fileno()).st_size,), np.uint8).data
            return content[: file.readinto(content)]
        return None

    def files(self, folder: str) -> dict[str, File]:
        found = {}
        with _reported("list", folder):
            for path in filter(Path.is_file, self._entries(folder)):
                with suppress(FileNotFoundError):  # another writer's draft
                    status = path.stat()
                    found[path.name] = File(status.st_size, status.st_mtime)
        return found

    def folders(self, folder: str) -> list[str]:
        with _reported("list", folder):
            # One that may not be entered, such as lost+found, is not ours.
            entries = self._entries(folder)
            return [
                each.name
                for each in entries
                if each.is_dir() and os.access(each, os.R_OK | os.X_OK)
            ]

    def delete(self, key: str) -> None:
        path = self._root / key
        with _reported("delete", key), suppress(*_ABSENT):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()

    def _entries(self, folder: str) -> list[Path]:
        with suppress(*_ABSENT):
            return sorted((self._root / folder).iterdir())
        return []


_ABSENT = (FileNotFoundError, NotADirectoryError)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _reported(action: str, key: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"cannot {action} {key!r} in the checkpoint store: {error.strerror}", "store_failed"
        ) from error
