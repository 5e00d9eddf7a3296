"""The interface of a checkpoint store: files under slash-separated keys, never partly written."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol


class FileInfo(NamedTuple):
    size: int
    modified: float


class CheckpointStore(Protocol):
    """A folder or a bucket. Every method blocks, and raises CheckpointError on failure."""

    watch_interval_s: float  # between the signatures that a serving shard asks for, day and night

    def put(self, key: str, parts: Sequence[memoryview]) -> None:
        """Write the concatenated `parts` to `key`, atomically and durably."""

    def get(self, key: str) -> memoryview | None:
        """Return the file's content, or None if there is no such file."""

    def signature(self, key: str) -> str | None:
        """Return a text that changes with the file, or None if there is no such file."""

    def files(self, folder: str) -> dict[str, FileInfo]:
        """List the files directly in `folder`, by name."""

    def folders(self, folder: str) -> list[str]:
        """List the names of the folders directly in `folder`."""

    def delete(self, key: str) -> None:
        """Delete a file, or a folder with all that it holds. A missing key is no error."""
