"""Memory admission control: a shard refuses work near its limit, so that it is never OOM-killed.

The memory between the idle process's size and the limit is split in two. Rows may fill the larger
part. The rest is headroom (the manual's "reserve") for requests in flight, saves and pooled
buffers. Usage is the resident size, plus what is reserved for writes that are not yet applied.

Any thread may reserve and release memory.
"""

import asyncio
import ctypes
import functools
import gc
import math
import mmap
import os
import threading
import time
from typing import NamedTuple

import psutil

from shardwell.protocol.errors import MemoryLimitError
from shardwell.runtime import buffers
from shardwell.runtime.threads import in_thread
from shardwell_server.storage.table_set import clear_lookup_cache

_RESERVE_BYTES_MIN = 512 << 20
_TRIM_INTERVAL_S = 0.5
_M_ARENA_MAX = -8  # a mallopt parameter, from glibc's malloc.h
_libc = ctypes.CDLL(None)


class MemoryPurpose(NamedTuple):
    """A kind of allocation: the share of the headroom it may use, and its error if refused."""

    share_of_headroom: float
    refusal: str
    code: str = "out_of_memory"


ROWS = MemoryPurpose(
    0, "new rows are refused; existing rows can still be trained and saved. Add memory or shards"
)
# A load may use some headroom, so that the checkpoint of a full shard fits into an empty one.
LOAD = MemoryPurpose(
    0.25,
    "the checkpoint does not fit beside the live tables. Drop those first, or add memory",
    "load_too_large",
)
GROUPS = MemoryPurpose(0.5, "the shard has no memory to buffer this data for the group")
# A spilling shard's cache fills the memory for rows, and is evicted only after a write.
CACHE = MemoryPurpose(
    0.6,
    "the rows of one request, or of one step of a load or shrink, do not fit in memory at once. "
    "Add memory, or send smaller requests",
)
# A sample's index, or the list of a scan's changes. It must also fit beside a full cache.
LONG_READ = MemoryPurpose(
    0.6, "this read needs memory for each key. Add memory or shards, or divide a scan among workers"
)
# Replay may use more than any write could, so that every accepted write can be replayed.
REPLAY = MemoryPurpose(
    0.75,
    "the shard's logged data does not fit in memory. Add memory, or use --spill",
    "load_too_large",
)
# Cold rows are loaded under the replay limit, since replay loads them too.
FROM_DISK = CACHE._replace(share_of_headroom=REPLAY.share_of_headroom)


def use_one_heap() -> None:
    """Limit glibc to one malloc arena, because it never trims the end of per-thread arenas."""
    if hasattr(_libc, "malloc_trim"):
        _libc.mallopt(_M_ARENA_MAX, 1)


def trim_heap() -> None:
    """Return cached and freed memory to the operating system. This takes milliseconds."""
    clear_lookup_cache()
    buffers.release_idle()
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def resident_bytes() -> int:
    """Return the process's resident size. Every push of a new key calls this."""
    if (statm := _open_statm(os.getpid())) is None:
        return psutil.Process().memory_info().rss  # portable, but many times slower
    return int(os.pread(statm, 256, 0).split()[1]) * mmap.PAGESIZE


@functools.cache
def _open_statm(pid: int) -> int | None:
    """Open the file once per process, for speed. `pid` is the cache key, in case of a fork."""
    try:
        return os.open("/proc/self/statm", os.O_RDONLY)
    except FileNotFoundError:  # only Linux has it
        return None


class MemoryBudget:
    """Tracks a shard's memory, and refuses allocations that would exceed its limit.

    Garbage collection is forced only with `owns_process`. In a process shared with an application,
    it would be slowed by the application's objects.
    """

    def __init__(self, limit_bytes: int, *, owns_process: bool = False) -> None:
        self.limit_bytes = limit_bytes
        self.idle_bytes = 0  # the resident size with no tables
        self.rows_bytes = limit_bytes  # the memory for rows
        self.shortfall_bytes = 0  # how much memory the last refused request lacked
        self._owns_process = owns_process
        self._headroom_bytes = 0
        self._had_large_request = self._may_hold_garbage = False
        self._failed_trim_at = -math.inf  # when a trim last freed too little
        self._reserved_bytes = 0  # for records that are prepared but not yet applied
        # Reentrant, because a garbage collection under this lock may release a reservation.
        self._reservation_lock = threading.RLock()

    def set_baseline(self) -> None:
        """Divide the memory into rows and headroom. Call this once the process is warmed up."""
        self.idle_bytes = resident_bytes()
        if self.limit_bytes <= self.idle_bytes:
            raise MemoryLimitError(
                f"--max-memory is {_mib(self.limit_bytes)}, "
                f"but an empty shard takes {_mib(self.idle_bytes)}"
            )
        self.set_limit(self.limit_bytes)

    def set_limit(self, limit_bytes: int) -> None:
        """Change the limit, after `set_baseline`. Rows beyond it stay, and new ones are refused."""
        rows_limit_bytes = self.rows_limit_at(limit_bytes)
        self.limit_bytes, self._headroom_bytes = limit_bytes, limit_bytes - rows_limit_bytes
        self.rows_bytes = max(0, rows_limit_bytes - self.idle_bytes)
        buffers.limit_idle(self._headroom_bytes // 4)

    def rows_limit_at(self, limit_bytes: int) -> int:
        """Return what `rows_limit_bytes` would be with another limit."""
        usable_bytes = max(0, limit_bytes - self.idle_bytes)
        return limit_bytes - min(usable_bytes // 2, max(usable_bytes // 8, _RESERVE_BYTES_MIN))

    @property
    def rows_limit_bytes(self) -> int:
        """The resident size beyond which new rows are refused."""
        return self.limit_bytes - self._headroom_bytes

    def excess_bytes(self) -> int:
        """Return how much the caches must evict so that half of the headroom stays free."""
        ceiling = self.rows_limit_bytes + self._headroom_bytes // 2
        if resident_bytes() > ceiling:
            buffers.release_idle()
        return max(0, resident_bytes() - ceiling)

    def reserve(self, size_bytes: int, purpose: MemoryPurpose) -> None:
        """Count this much as used until `release_reservation`, or raise `MemoryLimitError`."""
        with self._reservation_lock:
            self.require_available(size_bytes, purpose)
            self._reserved_bytes += size_bytes

    def release_reservation(self, size_bytes: int) -> None:
        with self._reservation_lock:
            self._reserved_bytes -= size_bytes

    def require_available(self, size_bytes: int, purpose: MemoryPurpose) -> None:
        """Raise `MemoryLimitError` unless this much fits, without reserving it."""
        ceiling = self.rows_limit_bytes + int(self._headroom_bytes * purpose.share_of_headroom)
        if self._used_bytes() + size_bytes <= ceiling or self._try_trim_to(ceiling - size_bytes):
            return
        used_bytes = self._used_bytes()
        self.shortfall_bytes = max(0, used_bytes + size_bytes - ceiling)
        raise MemoryLimitError(
            f"{purpose.refusal}. The shard uses {_mib(used_bytes)}, needs {_mib(size_bytes)} more, "
            f"and keeps {_mib(self.limit_bytes - ceiling)} of its {_mib(self.limit_bytes)} "
            "in reserve",
            purpose.code,
        )

    def _used_bytes(self) -> int:
        return resident_bytes() + self._reserved_bytes

    def _try_trim_to(self, size_bytes: int) -> bool:
        """Release freed memory, and return whether usage is then at most `size_bytes`.

        Trimming is slow, so after a trim that freed too little, the next has to wait an interval.
        """
        buffers.release_idle()
        if (
            self._used_bytes() > size_bytes
            and time.monotonic() > self._failed_trim_at + _TRIM_INTERVAL_S
        ):
            self._collect_and_trim()
            if self._used_bytes() > size_bytes:
                self._failed_trim_at = time.monotonic()
        return self._used_bytes() <= size_bytes

    def _collect_and_trim(self) -> None:
        if self._may_hold_garbage and self._owns_process:
            self._may_hold_garbage = False
            gc.collect()  # a reference cycle through a traceback can hold an entire table
        trim_heap()

    @property
    def headroom_bytes(self) -> int:
        return self._headroom_bytes

    def note_large_request(self) -> None:
        """Have the heap trimmed once large requests pause."""
        self._had_large_request = True

    def schedule_trim(self) -> None:
        """Request a trim and a garbage collection, after memory was freed outside any request."""
        self._had_large_request = self._may_hold_garbage = True
        self._failed_trim_at = -math.inf

    async def trim_loop(self) -> None:
        """Trim the heap whenever large requests pause, until cancelled."""
        is_due = False
        while True:
            await asyncio.sleep(_TRIM_INTERVAL_S)
            if is_due and not self._had_large_request:
                await in_thread(self._collect_and_trim)
            is_due, self._had_large_request = self._had_large_request, False


class Reservation:
    """The memory reserved for one record, from when it is prepared until it is applied.

    If `purpose` is given, its limit applies to every allocation, whatever that is for.
    """

    __slots__ = ("_bytes", "_memory", "_purpose", "asked_at")

    def __init__(self, memory: MemoryBudget | None, purpose: MemoryPurpose | None) -> None:
        self.asked_at = time.perf_counter()
        self._memory = memory
        self._purpose = purpose
        self._bytes = 0

    def for_rows(self, size_bytes: int) -> None:
        self._reserve(size_bytes, ROWS)

    def for_load(self, size_bytes: int) -> None:
        self._reserve(size_bytes, LOAD)

    def require_for_replay(self, size_bytes: int) -> None:
        """Check, without reserving, memory that replay is about to allocate."""
        if self._memory is not None:
            self._memory.require_available(size_bytes, REPLAY)

    def unlimited(self) -> "Reservation":
        """Return a reservation with no limit, to prepare again a record that this one covers."""
        return Reservation(None, None)

    def release(self) -> None:
        if self._bytes and self._memory is not None:
            self._memory.release_reservation(self._bytes)

    def _reserve(self, size_bytes: int, purpose: MemoryPurpose) -> None:
        if self._memory is not None:
            self._memory.reserve(size_bytes, self._purpose or purpose)
            self._bytes += size_bytes


def _mib(size_bytes: int) -> str:
    return f"{math.ceil(size_bytes / 2**20):,} MiB"
