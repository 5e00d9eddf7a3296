"""A small file system for a test to fill."""

from contextlib import contextmanager
from pathlib import Path

from support import needs
from support.shards import running, wait_for


@contextmanager
def small_disk(tmp_path, mib):
    """Yield the path of a tmpfs, which is mounted in a namespace of its own."""
    (mount := tmp_path / "mount").mkdir()
    script = f'mount -t tmpfs -o size={mib}m tmpfs "$0" && mkdir "$0/data" && exec sleep 600'
    command = [needs.program("unshare"), "--map-root-user", "--mount", "sh", "-c", script, mount]
    with running(command, tmp_path / "unshare.log") as holder:
        wait_for((data := Path(f"/proc/{holder.pid}/root{mount}/data")).exists, timeout_s=30)
        yield data
