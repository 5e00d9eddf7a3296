"""The earlier releases, as they are in the git history."""

import io
import shutil
import subprocess
import tarfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
COMMITS = {"0.1": "59366d7", "0.2": "41de64d", "0.3": "89b82dd"}


def extract(release, folder):
    """Write the release's files into `folder`, and return that."""
    command = ["git", "-C", ROOT, "archive", COMMITS[release]]
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(command))) as archive:
        archive.extractall(folder, filter="data")
    return folder


def is_in_history(release):
    command = ["git", "-C", ROOT, "cat-file", "-e", COMMITS[release]]
    return bool(shutil.which("git")) and not subprocess.run(command, capture_output=True).returncode
