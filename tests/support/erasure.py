"""Searches files for the bytes of rows."""

import numpy as np


def files_with(folder, rows):
    """Return the files under a folder that have any of these float32 rows, by relative path."""
    patterns = [row.tobytes() for row in np.asarray(rows, np.float32)]
    contents = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    return sorted(
        str(path.relative_to(folder))
        for path, content in contents.items()
        if any(pattern in content for pattern in patterns)
    )
