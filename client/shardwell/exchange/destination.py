"""Puts a finished export in place: atomically, privately, and without destroying another file."""

import itertools
import os
import shutil
import time
from pathlib import Path

from shardwell.data.files import bad_data
from shardwell.exchange.array_files import is_export
from shardwell.runtime.private_files import PRIVATE_FILE_MODE


def require_usable(path: Path, *, is_folder: bool) -> None:
    """Raise unless an export can go to `path`. A folder of parts must not mix with older ones."""
    if path.exists() and (any(path.iterdir()) if path.is_dir() else is_folder):
        raise bad_data(path, None, "it exists, and is not an empty folder")


def move_into_place(draft: Path, path: Path) -> Path | None:
    """Rename `draft` to `path`, and return the new name of a file that was in the way.

    Only an empty file or an earlier export is overwritten.
    """
    _sync(draft)  # or a crash could leave an empty file in place of the earlier export
    backup_path = None
    if draft.is_dir() and path.is_dir():
        shutil.copymode(path, draft)  # the user made this folder, and chose its mode
    elif path.is_file():
        status = path.stat()
        draft.chmod(draft.stat().st_mode & status.st_mode & PRIVATE_FILE_MODE)
        if status.st_size and not is_export(path):
            backup_path = path.rename(_unused_name(path))
    draft.replace(path)
    return backup_path


def _unused_name(path: Path) -> Path:
    stem = f"{path.stem}.kept-{time.strftime('%Y%m%d-%H%M%S')}"
    stems = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(name for name in map(path.with_stem, stems) if not os.path.lexists(name))


def _sync(draft: Path) -> None:
    for path in [*draft.iterdir(), draft] if draft.is_dir() else [draft]:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
