"""Keeps a shard under its memory limit by refusing work, so that it is never killed for it.

What the limit leaves beyond the idle process is split in two. Rows may fill the larger part. The
rest is a reserve for requests in flight, saves and recycled buffers.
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

from shardwell.protocol.errors import MemoryLimitError, UnavailableError
from shardwell.runtime import buffers
from shardwell.runtime.threads import in_thread
from shardwell_server.tables.table_set import forget_lookups

_RESERVE_BYTES_MIN = 512 << 20
_ALWAYS_ADMITTED_BYTES = 16 << 10  # so that a busy shard can still be asked to save
_PAUSE_S = 0.5
_M_ARENA_MAX = -8
_libc = ctypes.CDLL(None)


class Use(NamedTuple):
    """What memory is wanted for, and how much of the reserve that may take."""

    share_of_reserve: float
    refusal: str
    code: str = "out_of_memory"


ROWS = Use(0, "new rows are refused; stored ones still train and save. Add memory or shards")
# With part of the reserve, so that what a full shard saved fits an empty one.
LOAD = Use(
    0.25,
    "the checkpoint does not fit beside the live tables. Drop those first, or add memory",
    "load_too_large",
)
GROUPS = Use(0.5, "it has no room to hold this for the group")
# A shard that spills fills the larger part with its cache, which gives way only after a write.
CACHE = Use(
    0.6,
    "the rows of one request, or of one step of a load or shrink, do not fit in memory at once. "
    "Add memory, or send smaller requests",
)
# More than any record had when it was accepted, so that what was accepted can be replayed.
REPLAY = Use(
    0.75, "what it has logged does not fit. Give it more memory, or use --spill", "load_too_large"
)
FROM_DISK = CACHE._replace(share_of_reserve=REPLAY.share_of_reserve)


def use_one_heap() -> None:
    """glibc gives each thread a heap of its own, whose end it never trims."""
    if hasattr(_libc, "malloc_trim"):
        _libc.mallopt(_M_ARENA_MAX, 1)


def give_back() -> None:
    """What requests have left behind. It takes milliseconds."""
    forget_lookups()
    buffers.release_idle()
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def resident_bytes() -> int:
    """Every push of a new key asks, so the file stays open."""
    return int(os.pread(_own_sizes(os.getpid()), 256, 0).split()[1]) * mmap.PAGESIZE


@functools.cache
def _own_sizes(process: int) -> int:
    return os.open("/proc/self/statm", os.O_RDONLY)


class Memory:
    """Only a shard that `owns_process` collects garbage, which takes long among others' objects."""

    def __init__(self, limit_bytes: int, *, owns_process: bool = False) -> None:
        self.limit_bytes = limit_bytes
        self.in_flight_bytes = 0
        self.spills = False
        self.rows_bytes = limit_bytes  # the larger part
        self.shortfall_bytes = 0  # of what was last refused
        self._owns_process = owns_process
        self._reserve_bytes = 0
        self._has_worked = self._may_hold_garbage = False
        self._in_vain_at = -math.inf  # when giving back last left too little room
        self._promised_bytes = 0  # to records that are prepared and not yet applied
        self._promising = threading.RLock()  # a collection under it may end a reservation

    def set_baseline(self) -> None:
        """Call once the idle process has reached its size."""
        spare = self.limit_bytes - resident_bytes()
        if spare <= 0:
            raise MemoryLimitError(
                f"--max-memory is {_mib(self.limit_bytes)}, "
                f"but an empty shard takes {_mib(resident_bytes())}"
            )
        self._reserve_bytes = min(spare // 2, max(spare // 8, _RESERVE_BYTES_MIN))
        self.rows_bytes = spare - self._reserve_bytes
        buffers.limit_idle(self._reserve_bytes // 4)

    @property
    def rows_limit_bytes(self) -> int:
        """The resident size beyond which new rows are refused."""
        return self.limit_bytes - self._reserve_bytes

    def excess_bytes(self) -> int:
        """What a cache must give up, so that half of the reserve stays free."""
        ceiling = self.rows_limit_bytes + self._reserve_bytes // 2
        if resident_bytes() > ceiling:
            buffers.release_idle()
        return max(0, resident_bytes() - ceiling)

    def promise(self, size_bytes: int, use: Use) -> None:
        """Refuse, unless this much fits. Until it is `kept`, it counts as resident."""
        with self._promising:
            self.require_room(size_bytes, use)
            self._promised_bytes += size_bytes

    def kept(self, size_bytes: int) -> None:
        with self._promising:
            self._promised_bytes -= size_bytes

    def require_room(self, size_bytes: int, use: Use) -> None:
        ceiling = self.rows_limit_bytes + int(self._reserve_bytes * use.share_of_reserve)
        if self._used_bytes() + size_bytes <= ceiling or self._frees_down_to(ceiling - size_bytes):
            return
        used = self._used_bytes()
        self.shortfall_bytes = max(0, used + size_bytes - ceiling)
        raise MemoryLimitError(
            f"{use.refusal}. It uses {_mib(used)}, needs {_mib(size_bytes)} more, and keeps "
            f"{_mib(self.limit_bytes - ceiling)} of its {_mib(self.limit_bytes)} in reserve",
            use.code,
        )

    def _used_bytes(self) -> int:
        return resident_bytes() + self._promised_bytes

    def _frees_down_to(self, size_bytes: int) -> bool:
        """What was freed is no reason to refuse. A full shard does not trim for every refusal."""
        buffers.release_idle()
        if self._used_bytes() > size_bytes and time.monotonic() > self._in_vain_at + _PAUSE_S:
            self._collect_and_give_back()
            if self._used_bytes() > size_bytes:
                self._in_vain_at = time.monotonic()
        return self._used_bytes() <= size_bytes

    def _collect_and_give_back(self) -> None:
        if self._may_hold_garbage and self._owns_process:
            self._may_hold_garbage = False
            gc.collect()  # the traceback of a refusal can hold a whole table, in a cycle
        give_back()

    def admit(self, size_bytes: int, held_bytes: int = 0) -> None:
        """Count more bytes in flight, for a request that holds some already. One always fits."""
        others = self.in_flight_bytes - held_bytes
        over = self.in_flight_bytes + size_bytes > self._reserve_bytes // 4
        if over and others > _ALWAYS_ADMITTED_BYTES and size_bytes > _ALWAYS_ADMITTED_BYTES:
            raise UnavailableError(f"it is overloaded: {_mib(others)} are in flight", "busy")
        self.in_flight_bytes += size_bytes
        self._has_worked |= size_bytes > _ALWAYS_ADMITTED_BYTES

    def release(self, size_bytes: int) -> None:
        self.in_flight_bytes -= size_bytes

    def give_back_soon(self) -> None:
        """For what was freed long after the request that brought it."""
        self._has_worked = self._may_hold_garbage = True
        self._in_vain_at = -math.inf

    async def keep_lean(self) -> None:
        """Give memory back once large requests pause. It runs until cancelled."""
        is_due = False
        while True:
            await asyncio.sleep(_PAUSE_S)
            if is_due and not self._has_worked:
                await in_thread(self._collect_and_give_back)
            is_due, self._has_worked = self._has_worked, False


class Reservation:
    """The memory that one record has been promised, from its check until it is applied."""

    __slots__ = ("_bytes", "_is_replay", "_memory", "asked_at")

    def __init__(self, memory: Memory | None, is_replay: bool) -> None:
        self.asked_at = time.perf_counter()
        self._memory = memory
        self._is_replay = is_replay
        self._bytes = 0

    def for_rows(self, size_bytes: int) -> None:
        self._take(size_bytes, ROWS)

    def for_load(self, size_bytes: int) -> None:
        self._take(size_bytes, LOAD)

    def at_once(self, size_bytes: int) -> None:
        """For memory that a replay takes as soon as it has asked."""
        if self._memory is not None:
            self._memory.require_room(size_bytes, REPLAY)

    def spent(self) -> "Reservation":
        """One that refuses nothing, for preparing again what this has covered."""
        return Reservation(None, self._is_replay)

    def release(self) -> None:
        if self._bytes and self._memory is not None:
            self._memory.kept(self._bytes)

    def _take(self, size_bytes: int, use: Use) -> None:
        if self._memory is not None:
            use = CACHE if self._memory.spills else use
            self._memory.promise(size_bytes, REPLAY if self._is_replay else use)
            self._bytes += size_bytes


def _mib(size_bytes: int) -> str:
    return f"{math.ceil(size_bytes / 2**20):,} MiB"
