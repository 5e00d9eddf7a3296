"""Large arrays whose memory is recycled, because page faults cost more than the tables do.

Memory returns to the pool only when the last view of an array is gone, so an array from `empty`
is its holder's like any other.
"""

import math
import mmap
import operator
import sys
import weakref
from collections import defaultdict
from contextlib import suppress
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T", bound=np.generic)

HUGE_PAGE_BYTES = 2 << 20
_MADV_COLLAPSE = 25
_POOLED_BYTES_MIN = 128 << 10
_POOLED_BYTES_MAX = 256 << 20
_idle_bytes_max = _POOLED_BYTES_MAX

# Finalizers run on any thread at any moment, so this is only changed by atomic list operations.
_idle: defaultdict[int, list[mmap.mmap]] = defaultdict(list)
_lent: dict[int, tuple[object, mmap.mmap]] = {}


def map_memory(size_bytes: int, *, takes_huge_pages: bool = True) -> mmap.mmap:
    """Zeroed memory that is resident only once written, and returns to the system when freed."""
    memory = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
    if takes_huge_pages:
        prefer_huge_pages(memory)
    return memory


def prefer_huge_pages(memory: mmap.mmap) -> None:
    if sys.platform == "linux" and len(memory) >= 2 * HUGE_PAGE_BYTES:
        with suppress(OSError):  # a kernel built without them
            memory.madvise(mmap.MADV_HUGEPAGE)


def gather_huge_pages(memory: mmap.mmap, start: int, stop: int) -> None:
    """Move this written range to huge pages, as far as it fills them."""
    if sys.platform == "linux":
        with suppress(OSError):  # before Linux 6.1, or none is free
            memory.madvise(_MADV_COLLAPSE, start, stop - start)


def empty(shape: tuple[int, ...], dtype: type[T]) -> NDArray[T]:
    return flat(math.prod(shape), dtype).reshape(shape)


def flat(count: int, dtype: type[T]) -> NDArray[T]:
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
    watch = weakref.ref(array, _recycle)
    _lent[id(watch)] = watch, memory
    return array


def limit_idle(size_bytes: int) -> None:
    global _idle_bytes_max
    _idle_bytes_max = min(size_bytes, _POOLED_BYTES_MAX)


def release_idle() -> None:
    _idle.clear()


def _recycle(watch: object) -> None:
    _, memory = _lent.pop(id(watch))
    idle = _idle.copy()
    if sum(map(operator.mul, idle, map(len, idle.values()))) + len(memory) > _idle_bytes_max:
        release_idle()  # or sizes that are no longer asked for would hold the pool for good
    if len(memory) <= _idle_bytes_max:
        _idle[len(memory)].append(memory)
