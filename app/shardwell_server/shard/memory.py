"""Keeps a shard under its memory limit by refusing work, so that it is never killed for it.

What the limit leaves beyond the idle process is split in two. Rows may fill the larger part. The
rest is a reserve for requests in flight, saves and recycled buffers.
"""

import asyncio
import ctypes
import math
import mmap
from pathlib import Path

from shardwell.protocol.errors import MemoryLimitError, UnavailableError
from shardwell.runtime import buffers
from shardwell.runtime.threads import in_thread
from shardwell_server.tables.rows.row_store import recent_lookups

_RESERVE_BYTES_MIN = 512 << 20
_ALWAYS_ADMITTED_BYTES = 16 << 10  # so that a busy shard can still be asked to save
_PAUSE_S = 0.5
_M_ARENA_MAX = -8
_libc = ctypes.CDLL(None)


def use_one_heap() -> None:
    """glibc gives each thread a heap of its own, whose end it never trims."""
    if hasattr(_libc, "malloc_trim"):
        _libc.mallopt(_M_ARENA_MAX, 1)


def resident_bytes() -> int:
    """Every push of a new key asks, and psutil takes ten times as long."""
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE


class Memory:
    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.in_flight_bytes = 0
        self._reserve_bytes = 0
        self._has_worked = False

    def set_baseline(self) -> None:
        """Call once the idle process has reached its size."""
        spare = self.limit_bytes - resident_bytes()
        if spare <= 0:
            raise MemoryLimitError(
                f"--max-memory is {_mib(self.limit_bytes)}, "
                f"but an empty shard takes {_mib(resident_bytes())}"
            )
        self._reserve_bytes = min(spare // 2, max(spare // 8, _RESERVE_BYTES_MIN))
        buffers.limit_idle(self._reserve_bytes // 4)

    @property
    def rows_limit_bytes(self) -> int:
        """The resident size beyond which new rows are refused."""
        return self.limit_bytes - self._reserve_bytes

    def claim_for_rows(self, size_bytes: int) -> None:
        self._claim(
            size_bytes,
            self.rows_limit_bytes,
            "new rows are refused; stored ones still train and save. Add memory or shards",
        )

    def claim_for_load(self, size_bytes: int) -> None:
        # With part of the reserve, so that what a full shard saved fits an empty one.
        ceiling = self.rows_limit_bytes + self._reserve_bytes // 4
        refusal = (
            "the checkpoint does not fit beside the live tables. Drop those first, or add memory"
        )
        self._claim(size_bytes, ceiling, refusal, "load_too_large")

    def claim_for_groups(self, size_bytes: int) -> None:
        ceiling = self.rows_limit_bytes + self._reserve_bytes // 2
        self._claim(size_bytes, ceiling, "it has no room to hold this for the group")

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

    async def keep_lean(self) -> None:
        """Give back what requests left behind, once large ones pause. It runs until cancelled."""
        is_due = False
        while True:
            await asyncio.sleep(_PAUSE_S)
            if is_due and not self._has_worked:
                recent_lookups.clear()
                buffers.release_idle()
                if hasattr(_libc, "malloc_trim"):
                    await in_thread(_libc.malloc_trim, 0)
            is_due, self._has_worked = self._has_worked, False

    def _claim(self, size_bytes: int, ceiling: int, refusal: str, code: str | None = None) -> None:
        if resident_bytes() + size_bytes <= ceiling:
            return
        buffers.release_idle()
        if (resident := resident_bytes()) + size_bytes > ceiling:
            raise MemoryLimitError(
                f"{refusal}. It uses {_mib(resident)}, needs {_mib(size_bytes)} more, and keeps "
                f"{_mib(self.limit_bytes - ceiling)} of its {_mib(self.limit_bytes)} in reserve",
                code,
            )


def _mib(size_bytes: int) -> str:
    return f"{math.ceil(size_bytes / 2**20):,} MiB"
