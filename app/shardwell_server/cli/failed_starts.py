"""Removes the folders that a refused start of `up` or `serve` has created."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


class NewFolder:
    """Remembers whether a folder and its parents were missing, before a start creates them."""

    def __init__(self, folder: Path | None) -> None:
        chain = [folder.absolute(), *folder.absolute().parents] if folder else []
        self._missing = [path for path in chain if not os.path.lexists(path)]

    def remove_if_empty(self) -> None:
        for path in self._missing:
            with suppress(OSError):
                path.rmdir()

    @contextmanager
    def removed_on_failure(self, has_served: Callable[[], bool]) -> Iterator[None]:
        """Delete the folder with its contents, if it is new and the shard exits before it serves.

        Enter this only once the folder is locked, since another process may have created it too.
        """
        try:
            yield
        except BaseException:
            if self._missing and not has_served():
                shutil.rmtree(self._missing[0], ignore_errors=True)
                self.remove_if_empty()
            raise
