"""A shard takes huge pages only if they are as small as its memory budget assumes."""

import pytest

from support.shards import run

PROGRAM = """
import sys
from pathlib import Path
from shardwell_server.shard.resource_limits import refuse_oversized_huge_pages

def state():
    return Path("/proc/self/status").read_text().split("THP_enabled:")[1].split()[0]

before = state()
refuse_oversized_huge_pages(Path(sys.argv[1]))
print(before, state())
"""


@pytest.mark.parametrize("mib", [None, 2, 32, 512])
def test_the_kernel_is_told_to_give_none_that_are_larger_than_2_mib(tmp_path, mib):
    if mib:
        (folder := tmp_path / "sys/kernel/mm/transparent_hugepage").mkdir(parents=True)
        (folder / "hpage_pmd_size").write_text(f"{mib << 20}\n")
    before, after = run(tmp_path, code=PROGRAM).stdout.split()
    assert after == ("0" if mib in (32, 512) else before)
