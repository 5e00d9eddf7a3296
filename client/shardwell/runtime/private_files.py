"""Creates files and folders that hold users' data, with no access for other users.

The owner and the group get what the umask allows, because shards or people in one group often
share a store. The process's umask and the modes of existing paths are never changed.
"""

import os
from pathlib import Path

PRIVATE_FILE_MODE = 0o660
PRIVATE_FOLDER_MODE = 0o770


def private_opener(path: str, flags: int) -> int:
    """Open a file for the built-in `open`, as in `open(path, "wb", opener=private_opener)`."""
    return os.open(path, flags, PRIVATE_FILE_MODE)


def make_private_folder(folder: Path) -> None:
    """Create `folder` and its missing parents. Folders that exist are left as they are."""
    # `mkdir(parents=True)` would give the parents the default mode.
    try:
        folder.mkdir(PRIVATE_FOLDER_MODE, exist_ok=True)
    except FileNotFoundError:
        if folder.parent == folder:
            raise
        make_private_folder(folder.parent)
        folder.mkdir(PRIVATE_FOLDER_MODE, exist_ok=True)
