"""Builds the real Dockerfile with buildah, on a Debian stand-in for its base image.

It needs only the standard library, so that CI can run it beside the installation.
"""

import fcntl
import json
import os
import shutil
import ssl
import subprocess
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Image:
    root: Path
    config: dict


def image_in(folder):
    """Builds it, unless another process has or is at it."""
    with (folder / "image.json").open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if not file.seek(0, os.SEEK_END):
            json.dump(_build(folder), file)
        file.seek(0)
        root, config = json.load(file)
    return Image(Path(root), config)


def buildah_in(folder, *arguments):
    command = ["buildah", f"--root={folder}/store", f"--runroot={folder}/run"]
    command += ["--storage-driver=vfs", *arguments]
    environment = os.environ | {"BUILDAH_ISOLATION": "chroot"}
    return subprocess.check_output(command, env=environment, text=True).strip()


def _build(folder):
    buildah = partial(buildah_in, folder)
    base = buildah("from", "scratch")
    root = buildah("mount", base)
    packages = "--include=python3,python3-venv,ca-certificates,libstdc++6"
    subprocess.check_output(
        ["mmdebstrap", "--quiet", "--variant=essential", packages, "bookworm", root]
    )
    # pip in the build must trust what pip on this machine trusts.
    shutil.copy(
        os.environ.get("PIP_CERT") or ssl.get_default_verify_paths().cafile, f"{root}/ca.crt"
    )
    settings = ["PATH=/usr/local/bin:/usr/bin:/bin:/usr/sbin", "PIP_CERT=/ca.crt"]
    buildah("config", *(f"--env={each}" for each in settings), base)
    buildah("commit", "--quiet", "--rm", "--disable-compression", base, "stand-in")
    options = ["--pull-never", "--build-arg=BASE=stand-in", "--tag=shardwell"]
    buildah("build", *options, f"--file={ROOT}/docker/Dockerfile", ROOT)
    config = json.loads(buildah("inspect", "--type=image", "shardwell"))["OCIv1"]["config"]
    return buildah("mount", buildah("from", "--pull-never", "shardwell")), config


if __name__ == "__main__":
    image_in(Path(sys.argv[1]))
