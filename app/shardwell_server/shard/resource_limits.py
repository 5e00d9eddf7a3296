"""Detects the memory and CPUs available to this process, honoring cgroup v1 and v2 limits."""

import ctypes
import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from shardwell.runtime.buffers import HUGE_PAGE_BYTES

_PR_SET_THP_DISABLE = 41  # a prctl option, from linux/prctl.h


def memory_bytes(root: Path = Path("/")) -> int:
    """Return the tightest cgroup memory limit, or the machine's memory if that is less."""
    limits = [psutil.virtual_memory().total]
    for folder in _cgroup_folders(root, "memory"):
        # Above memory.high the kernel throttles a process, which without swap is a standstill.
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # the file is absent, or says "max"
                limits.append(int((folder / name).read_text()))
    return min(limits)


def cores(root: Path = Path("/")) -> int:
    """Return the number of CPUs that the affinity mask and the cgroup quotas allow."""
    limits = [len(os.sched_getaffinity(0))]
    for folder in _cgroup_folders(root, "cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                text = " ".join((folder / name).read_text() for name in names)
                quota, period = map(int, text.split())
                limits += [max(1, quota // period)] if quota > 0 else []
    return min(limits)


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """Yield the folders of the process's cgroup and its ancestors, whose limits all apply."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers == "" or controller in controllers.split(","):
                group_path = Path(group.lstrip("/"))
                for ancestor in (group_path, *group_path.parents):
                    yield root / "sys/fs/cgroup" / controllers / ancestor


def raise_open_file_limit() -> None:
    """Raise the soft limit on open files, often 1,024, since every connection needs one."""
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def refuse_oversized_huge_pages(root: Path = Path("/")) -> None:
    """Turn transparent huge pages off for this process, if they are larger than we reserve for.

    An Arm kernel with pages of 64 KiB has huge pages of 512 MiB, so that writing one row could take
    the shard's whole reserve.
    """
    with suppress(OSError):  # the kernel has no transparent huge pages
        page_bytes = int((root / "sys/kernel/mm/transparent_hugepage/hpage_pmd_size").read_text())
        if page_bytes > HUGE_PAGE_BYTES:
            ctypes.CDLL(None).prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))
