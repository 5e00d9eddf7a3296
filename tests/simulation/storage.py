"""A disk that fails as real ones do, and a checkpoint store.

- Until a file is synced, each of its sectors may or may not have reached the disk, and so may its
  length. Until the folder is synced, only some first part of the changes to its names has.
- A sync that fails writes some sectors and forgets the others. They can still be read, but no later
  sync writes them, as on Linux.
- A write that fails may have written a first part.
"""

import errno
import hashlib
import os
import time

from shardwell.protocol.errors import CheckpointError
from shardwell_server.stores.store import FileInfo
from shardwell_server.wal.disk import Disk

_SECTOR = 512


class _Inode:
    def __init__(self):
        self.cached, self.durable, self.dirty = bytearray(), bytearray(), set()

    def write(self, data, offset):
        self.resize(max(len(self.cached), offset + len(data)))
        self.cached[offset : offset + len(data)] = data
        self._touch(offset, offset + len(data))

    def resize(self, size):
        self._touch(*sorted((size, len(self.cached))))
        _resize(self.cached, size)

    def write_back(self, sectors):
        for start in (_SECTOR * each for each in sectors):
            data = self.cached[start : start + _SECTOR].ljust(_SECTOR, b"\0")
            room = len(self.durable[start : start + _SECTOR])
            self.durable[start : start + room] = data[:room]
        self.dirty.clear()

    def _touch(self, start, stop):
        self.dirty.update(range(start // _SECTOR, -(-stop // _SECTOR)) if stop > start else ())


def _resize(content, size):
    content += bytes(max(0, size - len(content)))
    del content[size:]


class Drive:
    """What outlives a process. `fault` is "full", "write" or "sync" while it has one."""

    def __init__(self, rng):
        self.rng, self.fault = rng, None
        self.errors = 0  # that it has answered with
        self.delete_folder()

    def delete_folder(self):
        self.names, self.has_folder = {}, False
        self.histories = [{}]  # the names as they were synced, and after each change since

    def lose_power(self):
        self.names = self.rng.choice(self.histories)
        self.histories = [dict(self.names)]
        for inode in self.names.values():
            sizes = len(inode.durable), len(inode.cached)
            _resize(inode.durable, self.rng.choice([*sizes, self.rng.randint(*sorted(sizes))]))
            inode.write_back(self.some_of(inode.dirty))
            inode.cached = inode.durable.copy()

    def some_of(self, sectors):
        share = self.rng.choice([0, 0.5, 0.9, 1])
        return [each for each in sorted(sectors) if self.rng.random() < share]

    def failure(self, number):
        self.errors += 1
        return OSError(number, os.strerror(number))


class FakeDisk(Disk):
    """One process's `Disk`. Before each change it calls `on_step`, which may kill the process."""

    path, scratch_dir = "simulated", None

    def __init__(self, drive, process, on_step):
        self._drive, self._process, self._on_step = drive, process, on_step
        self._files = []

    def lock_folder(self):
        self._step("claim")
        self._drive.has_folder = True

    def free_bytes(self):
        return 0 if self._drive.fault == "full" else 1 << 40

    def list_files(self):
        return sorted(self._folder())

    def open(self, name):
        if name not in self._folder():
            self._step(f"create {name}")
            if self._drive.fault == "full" and self._drive.rng.random() < 0.5:
                raise self._drive.failure(errno.ENOSPC)
            self._drive.names[name] = _Inode()
            self._names_changed()
        self._files.append(self._drive.names[name])
        return len(self._files) - 1

    def close(self, file):
        assert self._files[file] is not None or not self._process.is_alive, "it is closed twice"
        self._files[file] = None

    def size(self, file):
        return len(self._files[file].cached)

    def is_deleted(self, file):
        return self._files[file] not in self._drive.names.values()

    def read(self, file, into, offset):
        data = self._files[file].cached[offset : offset + len(into)]
        into[: len(data)] = data
        return into[: len(data)]

    def write(self, file, parts, offset):
        self._step("write")
        drive, inode, data = self._drive, self._files[file], b"".join(parts)
        is_full = drive.fault == "full" and offset + len(data) > len(inode.cached)
        if is_full or drive.fault == "write":
            inode.write(data[: drive.rng.randrange(len(data))], offset)
            raise drive.failure(errno.ENOSPC if is_full else errno.EIO)
        inode.write(data, offset)

    def truncate(self, file, size):
        self._step("truncate")
        self._files[file].resize(size)

    def sync(self, file):
        self._step("sync")
        drive, inode = self._drive, self._files[file]
        if drive.fault == "sync":
            inode.write_back(drive.some_of(inode.dirty))
            raise drive.failure(errno.EIO)
        _resize(inode.durable, len(inode.cached))
        inode.write_back(inode.dirty)

    def rename(self, name, new_name):
        self._step(f"rename {name}")
        if name not in self._folder():
            raise self._drive.failure(errno.ENOENT)
        self._drive.names[new_name] = self._drive.names.pop(name)
        self._names_changed()

    def delete(self, name):
        if name in self._drive.names:
            self._step(f"delete {name}")
            self._drive.names.pop(name, None)
            self._names_changed()

    def sync_folder(self):
        self._step("sync names")
        if self._drive.fault == "sync":
            raise self._drive.failure(errno.EIO)
        self._drive.histories = [dict(self._folder())]

    def _folder(self):
        if not self._drive.has_folder:
            raise self._drive.failure(errno.ENOENT)
        return self._drive.names

    def _names_changed(self):
        self._drive.histories.append(dict(self._drive.names))

    def _step(self, what):
        if self._process.is_alive:
            self._on_step(what)
        if not self._process.is_alive:
            raise OSError(errno.EIO, "the process is dead")


class FakeStore:
    """One process's `Store`, over files that all share. It fails while `is_away()`."""

    def __init__(self, files, is_away):
        self._files, self._is_away = files, is_away

    def put(self, key, parts):
        self._reach()[key] = b"".join(parts)

    def get(self, key):
        content = self._reach().get(key)
        return None if content is None else memoryview(bytearray(content))

    def signature(self, key):
        content = self._reach().get(key)
        return None if content is None else hashlib.sha256(content).hexdigest()

    def files(self, folder):
        under = self._under(folder).items()
        return {name: FileInfo(len(each), time.time()) for name, each in under if "/" not in name}

    def folders(self, folder):
        return sorted({name.partition("/")[0] for name in self._under(folder) if "/" in name})

    def delete(self, key):
        for each in [key, *(f"{key}/{name}" for name in self._under(key))]:
            self._files.pop(each, None)

    def _under(self, folder):
        prefix, files = f"{folder}/".lstrip("/"), self._reach().items()
        return {key[len(prefix) :]: each for key, each in files if key.startswith(prefix)}

    def _reach(self):
        if self._is_away():
            raise CheckpointError("the store is away", "store_failed")
        return self._files
