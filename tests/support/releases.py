"""An earlier release, installed from the git history, beside this one's dependencies."""

import fcntl
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from support import needs
from support.shards import ROOT

FIRST = "59366d7"


@dataclass(frozen=True)
class Release:
    """Without a `folder`, it is the code under test."""

    folder: Path | None = None

    def environment(self, base=None):
        return dict(base or os.environ) | ({"PYTHONPATH": str(self.folder)} if self.folder else {})

    def start(self, *arguments, environment=None, **options):
        """A Python process that imports this release."""
        command = [sys.executable, "-P", *map(str, arguments)]
        return subprocess.Popen(command, env=self.environment(environment), text=True, **options)

    def run(self, *arguments):
        with self.start(*arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            output, errors = process.communicate()
        assert process.returncode == 0, errors
        return output


def installed(commit, cache):
    """It stays in `cache` with its compiled kernels, for later runs."""
    git = [needs.program("git"), "-C", ROOT]
    if subprocess.run([*git, "cat-file", "-e", commit], capture_output=True).returncode:
        needs.lacking(f"the git history, with commit {commit}")
    release = Release(cache / commit)
    with (cache / "lock").open("w") as lock, tempfile.TemporaryDirectory() as source:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not release.folder.exists():
            archive = subprocess.check_output([*git, "archive", commit])
            subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
            pip = ["-m", "pip", "install", "--quiet", "--no-deps"]
            Release().run(*pip, f"--target={release.folder}", source)
        warm = (
            "import shardwell; shardwell.connect_sync('local').close(); print(shardwell.__file__)"
        )
        assert Path(release.run("-c", warm).strip()).is_relative_to(release.folder)
    return release
