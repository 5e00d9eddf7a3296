"""A `Disk` that uses direct I/O for large writes, and to read many blocks of spilled rows at once.

Its reads use Linux's native asynchronous I/O (AIO), since containers' default seccomp profiles
forbid io_uring. Without AIO it reads one block at a time. On a file system without O_DIRECT,
everything goes through the page cache.
"""

import ctypes
import errno
import logging
import mmap
import os
import platform
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shardwell.runtime import buffers
from shardwell.runtime.buffers import byte_range
from shardwell_server.wal.disk import Disk

DIRECT_WRITE_BYTES_MIN = 256 << 10  # a write of this size waits for the device
_WRITE_BUFFER_BYTES = 2 << 20
_WITHOUT_DIRECT_WRITES = errno.EINVAL, errno.ENOENT, errno.EACCES  # or without /proc
# The system call numbers of io_setup, io_destroy, io_submit and io_getevents.
_SYSCALLS = {"x86_64": (206, 207, 209, 208), "aarch64": (0, 1, 2, 4)}.get(platform.machine())
_QUEUE_DEPTH = 256  # the most reads that one thread has in flight
_REQUEST_WORDS, _EVENT_WORDS = 8, 4  # 64-bit words in a struct iocb and a struct io_event
# Word indices in an iocb. The descriptor is the upper half of its word. The lower half holds the
# opcode, which is 0 for a read.
_FILE, _BUFFER, _SIZE, _OFFSET = 2, 3, 4, 5
_RESULT = 2  # the word of an io_event that has the count of bytes read
_libc = ctypes.CDLL(None, use_errno=True)
_log = logging.getLogger("shardwell")


class DirectDisk(Disk):
    """Threads may call `read_blocks` concurrently, since every call borrows an AIO context."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._idle_contexts: list[int] = []
        self._has_aio = self._has_direct_writes = True

    def write(self, file: int, parts: Sequence[memoryview], offset: int) -> None:
        """Keep a large write out of the page cache, since it is seldom read back.

        In a virtual machine, new pages can cost ten times the processor time of the write itself.
        """
        size = sum(map(len, parts))
        if size < DIRECT_WRITE_BYTES_MIN or not self._has_direct_writes:
            return super().write(file, parts, offset)
        # The last page stays cached, or the next append would have to read it from the disk.
        start, stop = -offset % mmap.PAGESIZE, size - 1 - (offset + size - 1) % mmap.PAGESIZE
        super().write(file, byte_range(parts, 0, start), offset)
        try:
            self._write_pages(file, parts, range(start, stop, _WRITE_BUFFER_BYTES), offset)
        except OSError as error:
            if error.errno not in _WITHOUT_DIRECT_WRITES:
                raise
            self._has_direct_writes, stop = False, start
        return super().write(file, byte_range(parts, stop, size), offset + stop)

    def open_blocks(self, name: str) -> int:
        try:
            file = os.open(self.path / name, os.O_RDONLY | os.O_DIRECT)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            return os.open(self.path / name, os.O_RDONLY)
        os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)  # drop pages cached by writing it
        return file

    def read_blocks(
        self, files: NDArray[np.int64], offsets: NDArray[np.int64], into: NDArray[np.uint8]
    ) -> None:
        if _SYSCALLS is None or (context := self._borrow_context()) is None:
            return super().read_blocks(files, offsets, into)
        _, destroy, submit, get_events = _SYSCALLS
        count, size = into.shape
        requests = np.zeros((count, _REQUEST_WORDS), np.int64)
        requests[:, _FILE], requests[:, _SIZE], requests[:, _OFFSET] = files << 32, size, offsets
        requests[:, _BUFFER] = into.ctypes.data + size * np.arange(count)
        pointers = requests.ctypes.data + requests.strides[0] * np.arange(count)
        events = np.zeros((count, _EVENT_WORDS), np.int64)
        pointers_address, events_address = pointers.ctypes.data, events.ctypes.data
        submitted = completed = 0
        try:
            while completed < count:
                if batch := min(count - submitted, _QUEUE_DEPTH - (submitted - completed)):
                    submitted += _call(submit, context, batch, pointers_address + 8 * submitted)
                in_flight = submitted - completed
                # While more reads remain, wait for only half, so that the queue never runs empty.
                min_events = in_flight if submitted == count else (in_flight + 1) // 2
                next_event = events_address + events.strides[0] * completed
                completed += _call(get_events, context, min_events, in_flight, next_event, 0)
        except BaseException:
            _call(destroy, context)  # this waits for the reads in flight, which write to `into`
            raise
        self._idle_contexts.append(context)
        if (events[:, _RESULT] != size).any():
            raise OSError(errno.EIO, "a block could not be read in full")
        return None

    def _write_pages(
        self, file: int, parts: Sequence[memoryview], starts: range, offset: int
    ) -> None:
        """Write whole pages from an aligned copy. Other threads may need `file` in its own mode."""
        direct_file = os.open(f"/proc/self/fd/{file}", os.O_WRONLY | os.O_DIRECT)
        try:
            aligned = buffers.flat(starts.step, np.uint8)
            for start in starts:
                stop = min(start + starts.step, starts.stop)
                pages = np.concatenate(byte_range(parts, start, stop), out=aligned[: stop - start])
                super().write(direct_file, [pages.data], offset + start)
        finally:
            os.close(direct_file)

    def _borrow_context(self) -> int | None:
        """Return an idle or new AIO context, or None if the kernel provides none."""
        try:
            return self._idle_contexts.pop()
        except IndexError:
            context = ctypes.c_ulong()
        if self._has_aio and _SYSCALLS is not None:
            try:
                _call(_SYSCALLS[0], _QUEUE_DEPTH, ctypes.addressof(context))
            except OSError as error:
                self._has_aio = False
                _log.warning("AIO is unavailable, so blocks are read one at a time: %s", error)
        return context.value or None


def _call(*arguments: int) -> int:
    """Make a system call, given its number and arguments. Retry if a signal interrupts it."""
    while (result := _libc.syscall(*map(ctypes.c_long, arguments))) < 0:
        if (code := ctypes.get_errno()) != errno.EINTR:
            raise OSError(code, os.strerror(code))
    return int(result)
