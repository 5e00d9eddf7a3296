"""Builds the real Dockerfile with buildah, on a Debian stand-in for its base image."""

import json
import os
import shutil
import ssl
import subprocess
from dataclasses import dataclass
from pathlib import Path

from support import needs
from support.shards import ROOT


@dataclass(frozen=True)
class Image:
    root: Path
    config: dict


def build_image(folder):
    if os.geteuid():
        needs.lacking("root, to build and run the image")
    command = [
        needs.program("buildah"),
        f"--root={folder}/store",
        f"--runroot={folder}/run",
    ]
    command.append("--storage-driver=vfs")
    environment = os.environ | {"BUILDAH_ISOLATION": "chroot"}

    def buildah(*arguments):
        return subprocess.check_output([*command, *arguments], env=environment, text=True).strip()

    bootstrap, base = needs.program("mmdebstrap"), buildah("from", "scratch")
    root = buildah("mount", base)
    packages = "--include=python3,python3-venv,ca-certificates,libstdc++6"
    subprocess.check_output(
        [bootstrap, "--quiet", "--variant=essential", packages, "bookworm", root]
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
    return Image(Path(buildah("mount", buildah("from", "--pull-never", "shardwell"))), config)
