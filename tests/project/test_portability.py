"""The client and `"local"` work without what only Linux has. Its absence is simulated."""

import subprocess
import sys

import pytest

PROGRAM = """
import builtins, mmap, os, sys
import httpx, numba, numpy as np, psutil, pyarrow, uvloop

def without_proc(real):
    def open_file(path, *args, **kwargs):
        is_ours = sys._getframe(1).f_globals["__name__"].startswith(("shardwell", "pathlib"))
        if is_ours and str(path).startswith(("/proc/", "/sys/")):
            raise FileNotFoundError(2, "No such file or directory", path)
        return real(path, *args, **kwargs)
    return open_file

class WithoutRemap(mmap.mmap):
    def resize(self, size):
        raise SystemError("mmap: resizing not available--no mremap()")

os.open, builtins.open, mmap.mmap = without_proc(os.open), without_proc(open), WithoutRemap
del os.fdatasync, os.sched_getaffinity, os.posix_fadvise, os.O_DIRECT, mmap.MADV_HUGEPAGE
sys.platform = "darwin"

import shardwell as sw

with sw.connect_sync("local", checkpoints=sys.argv[1]) as ps:
    table = ps.create_table(sw.SparseSpec("t", 8, sw.SGD(1), sw.Zeros()))
    for keys in np.arange(400_000).reshape(4, -1):
        table.push(keys, np.ones((keys.size, 8)))
    ps.save("one")
    table.delete(np.arange(300_000))
    ps.load("one")
    assert (table.pull(np.arange(400_000)) == -1).all()
    assert ps.shards()[0].resident_bytes > 400_000 * 32
"""


@pytest.mark.slow
def test_a_local_client_trains_saves_and_loads_as_on_macos(tmp_path):
    subprocess.run([sys.executable, "-c", PROGRAM, tmp_path], check=True)
