"""A data folder whose rows are read past the page cache, many blocks at once.

It uses Linux's asynchronous I/O, since containers' default profiles forbid io_uring. Where that
is not to be had, or the file system refuses direct reads, it reads as any `Disk` does.
"""

import ctypes
import errno
import logging
import os
import platform
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shardwell_server.log.disk import Disk

# io_setup, io_destroy, io_submit and io_getevents
_CALLS = {"x86_64": (206, 207, 209, 208), "aarch64": (0, 1, 2, 4)}.get(platform.machine())
_DEPTH = 256  # reads in flight, for each thread
_REQUEST_WORDS, _EVENT_WORDS = 8, 4  # struct iocb and struct io_event
_FILE, _BUFFER, _SIZE, _OFFSET = 2, 3, 4, 5  # the file is its word's upper half; 0 below is a read
_RESULT = 2
_libc = ctypes.CDLL(None, use_errno=True)
_log = logging.getLogger("shardwell")


class DirectDisk(Disk):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._idle: list[int] = []  # contexts
        self._is_asynchronous = True

    def open_blocks(self, name: str) -> int:
        try:
            file = os.open(self.path / name, os.O_RDONLY | os.O_DIRECT)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            return os.open(self.path / name, os.O_RDONLY)
        os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)  # what writing it has left
        return file

    def read_blocks(
        self, files: NDArray[np.int64], offsets: NDArray[np.int64], into: NDArray[np.uint8]
    ) -> None:
        if _CALLS is None or (context := self._context()) is None:
            return super().read_blocks(files, offsets, into)
        _, destroy, submit, collect = _CALLS
        count, size = into.shape
        requests = np.zeros((count, _REQUEST_WORDS), np.int64)
        requests[:, _FILE], requests[:, _SIZE], requests[:, _OFFSET] = files << 32, size, offsets
        requests[:, _BUFFER] = into.ctypes.data + size * np.arange(count)
        pointers = requests.ctypes.data + requests.strides[0] * np.arange(count)
        events = np.zeros((count, _EVENT_WORDS), np.int64)
        pointers_at, events_at, sent, done = pointers.ctypes.data, events.ctypes.data, 0, 0
        try:
            while done < count:
                if more := min(count - sent, _DEPTH - (sent - done)):
                    sent += _call(submit, context, more, pointers_at + 8 * sent)
                least = sent - done if sent == count else (sent - done + 1) // 2
                target = events_at + events.strides[0] * done
                done += _call(collect, context, least, sent - done, target, 0)
        except BaseException:
            _call(destroy, context)  # which waits for the reads that would still fill `into`
            raise
        self._idle.append(context)
        if (events[:, _RESULT] != size).any():
            raise OSError(errno.EIO, "a read failed or fell short")
        return None

    def _context(self) -> int | None:
        try:
            return self._idle.pop()
        except IndexError:
            context = ctypes.c_ulong()
        if self._is_asynchronous and _CALLS is not None:
            try:
                _call(_CALLS[0], _DEPTH, ctypes.addressof(context))
            except OSError as error:
                self._is_asynchronous = False
                _log.warning("rows are read one block at a time, for want of AIO: %s", error)
        return context.value or None


def _call(*arguments: int) -> int:
    while (result := _libc.syscall(*map(ctypes.c_long, arguments))) < 0:
        if (code := ctypes.get_errno()) != errno.EINTR:
            raise OSError(code, os.strerror(code))
    return int(result)
