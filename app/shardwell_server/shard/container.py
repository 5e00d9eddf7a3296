"""What this process may use: the tightest limit of its control groups, or else the machine's."""

import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil


def memory_bytes(root: Path = Path("/")) -> int:
    limits = [psutil.virtual_memory().total]
    for folder in _groups(root, "memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # absent, or "max"
                limits.append(int((folder / name).read_text()))
    return min(limits)


def cores(root: Path = Path("/")) -> int:
    limits = [len(os.sched_getaffinity(0))]
    for folder in _groups(root, "cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                text = " ".join((folder / name).read_text() for name in names)
                quota, period = map(int, text.split())
                limits += [max(1, quota // period)] if quota > 0 else []
    return min(limits)


def _groups(root: Path, controller: str) -> Iterator[Path]:
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers == "" or controller in controllers.split(","):
                own = Path(group.lstrip("/"))
                for each in (own, *own.parents):
                    yield root / "sys/fs/cgroup" / controllers / each


def allow_most_files() -> None:
    """Each connection takes one, and the usual soft limit is 1,024."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
