"""Writes the fixtures in `stored/` by running an earlier release from the git history.

    PYTHONPATH=tests python -m promises.generate RELEASE [FIXTURE...]

Run it once for a new release, or to add a fixture. Never run it to make a failing test pass.
The release runs with this environment's dependencies, which must include those of `.ci`.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from support.releases import COMMITS, extract

TESTS = Path(__file__).parents[1]


def write_entry_points(source, folder):
    """Point `connect("local")` and `launch` at the release's modules, as installing it would."""
    project = tomllib.loads((source / "pyproject.toml").read_text())["project"]
    local = project["entry-points"]["shardwell.links"]["local"]
    (metadata := folder / f"shardwell-{project['version']}.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Name: shardwell\nVersion: {project['version']}\n")
    command = project["scripts"]["shardwell"]
    entry_points = f"[shardwell.links]\nlocal = {local}\n[console_scripts]\nshardwell = {command}\n"
    (metadata / "entry_points.txt").write_text(entry_points)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", choices=COMMITS)
    parser.add_argument("fixtures", nargs="*", help="by default, all of them")
    parser.add_argument("--source", type=Path, help="a checkout of the release, to reuse kernels")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        source = (options.source or extract(options.release, Path(scratch, "source"))).resolve()
        write_entry_points(source, Path(scratch))
        paths = os.pathsep.join(map(str, [source / "client", source / "app", scratch, TESTS]))
        command = ["-m", "promises.scenarios", options.release, source, *options.fixtures]
        sys.exit(
            subprocess.call([sys.executable, *command], env=os.environ | {"PYTHONPATH": paths})
        )
