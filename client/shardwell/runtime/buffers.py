"""A memory pool for large arrays, whose page faults would cost more than the work done on them.

Memory returns to the pool only when the last view of an array is garbage collected. An array from
`empty` or `flat` can therefore be used and kept like any other, and needs no explicit release.
"""

import math
import mmap
import operator
import sys
import weakref
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T", bound=np.generic)

HUGE_PAGE_BYTES = 2 << 20
_MADV_WIPEONFORK, _MADV_COLLAPSE = 18, 25
_POOLED_BYTES_MIN = 128 << 10
_POOLED_BYTES_MAX = 256 << 20
_idle_bytes_max = _POOLED_BYTES_MAX

# Free memory, by size class. Weak reference callbacks can run on any thread at any time, so these
# two are changed only by atomic operations.
_idle: defaultdict[int, list[mmap.mmap]] = defaultdict(list)
_in_use: dict[int, tuple[object, mmap.mmap]] = {}  # by the id of the array's weak reference


def map_memory(size_bytes: int, *, takes_huge_pages: bool = True) -> mmap.mmap:
    """Map zeroed memory, which is resident only once written and is unmapped when freed."""
    memory = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
    if takes_huge_pages:
        prefer_huge_pages(memory)
    return memory


def prefer_huge_pages(memory: mmap.mmap) -> None:
    if sys.platform == "linux" and len(memory) >= 2 * HUGE_PAGE_BYTES:
        with suppress(OSError):  # Linux may be built without transparent huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)


def gather_huge_pages(memory: mmap.mmap, start: int, stop: int) -> None:
    """Collapse a range that has been written into huge pages, wherever it covers a full one."""
    if sys.platform == "linux":
        with suppress(OSError):  # before Linux 6.1, or no huge page is free
            memory.madvise(_MADV_COLLAPSE, start, stop - start)


def withhold_from_children(memory: mmap.mmap) -> None:
    """Give forked processes zeros in its place, so that later writes to it copy no pages."""
    if sys.platform == "linux":
        with suppress(OSError):  # some sandboxes lack it
            memory.madvise(_MADV_WIPEONFORK)


def empty(shape: tuple[int, ...], dtype: type[T]) -> NDArray[T]:
    """Like `np.empty`, but a large array takes its memory from the pool."""
    return flat(math.prod(shape), dtype).reshape(shape)


def flat(count: int, dtype: type[T]) -> NDArray[T]:
    """Return an uninitialized one-dimensional array, from the pool if it is large."""
    if count < _POOLED_BYTES_MIN // 8:
        return np.empty(count, dtype)
    size_bytes = count * np.dtype(dtype).itemsize
    if not _POOLED_BYTES_MIN <= size_bytes <= _POOLED_BYTES_MAX:
        return np.empty(count, dtype)
    size_class = 1 << (size_bytes - 1).bit_length()
    try:
        memory = _idle[size_class].pop()
    except IndexError:
        memory = map_memory(size_class)
    array = np.frombuffer(memory, dtype, count)
    reference = weakref.ref(array, _recycle)
    _in_use[id(reference)] = reference, memory
    return array


def byte_range(parts: Sequence[memoryview], start: int, stop: int) -> list[memoryview]:
    """Return the buffers that hold a slice of the concatenated parts."""
    pieces = []
    for part in parts:
        if piece := part[max(0, start) : max(0, stop)]:
            pieces.append(piece)
        start, stop = start - len(part), stop - len(part)
    return pieces


def limit_idle(size_bytes: int) -> None:
    """Limit how much free memory the pool keeps."""
    global _idle_bytes_max
    _idle_bytes_max = min(size_bytes, _POOLED_BYTES_MAX)


def release_idle() -> None:
    """Return the pool's free memory to the operating system."""
    _idle.clear()


def _recycle(reference: object) -> None:
    _, memory = _in_use.pop(id(reference))
    idle = _idle.copy()
    if sum(map(operator.mul, idle, map(len, idle.values()))) + len(memory) > _idle_bytes_max:
        release_idle()  # otherwise size classes that are no longer used could fill the pool
    if len(memory) <= _idle_bytes_max:
        _idle[len(memory)].append(memory)
