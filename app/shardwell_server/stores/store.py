"""Where checkpoints live: whole files under slash-separated keys."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol


class File(NamedTuple):
    size: int
    modified: float


class Store(Protocol):
    """Every method blocks, and fails with a CheckpointError."""

    def put(self, key: str, parts: Sequence[memoryview]) -> None:
        """Durably, and all or nothing."""

    def get(self, key: str) -> memoryview | None: ...

    def files(self, folder: str) -> dict[str, File]:
        """The files in a folder, by name."""

    def folders(self, folder: str) -> list[str]: ...

    def delete(self, key: str) -> None:
        """A file or a whole folder, if it exists."""
