"""Large writes bypass the page cache, and a file still reads as a plain one would."""

import errno
import os
from itertools import pairwise

import numpy as np
import pytest

from shardwell_server.wal.direct_disk import DIRECT_WRITE_BYTES_MIN, DirectDisk

SIZES = [1, 4096, DIRECT_WRITE_BYTES_MIN - 1, DIRECT_WRITE_BYTES_MIN, 2 << 20, (4 << 20) + 4097]


@pytest.mark.parametrize("refusal", [None, errno.EINVAL, errno.ENOENT])
def test_appends_and_overwrites_read_back(tmp_path, monkeypatch, rng, refusal):
    disk, expected, direct_opens, plain_open = DirectDisk(tmp_path), bytearray(), [], os.open

    def open_file(path, flags, *mode):
        if flags & os.O_DIRECT:
            direct_opens.append(path)
            if refusal:
                raise OSError(refusal, os.strerror(refusal))
        return plain_open(path, flags, *mode)

    monkeypatch.setattr(os, "open", open_file)
    file = disk.open("log")
    for size in rng.permutation(3 * SIZES).tolist():
        end = len(expected)
        offset = int(rng.choice([end, end // 4096 * 4096, rng.integers(end + 1)]))
        expected[offset : offset + size] = content = rng.bytes(size)
        edges = [0, *np.sort(rng.integers(size + 1, size=3)), size]
        disk.write(file, [memoryview(content)[a:b] for a, b in pairwise(edges)], offset)
        assert (tmp_path / "log").read_bytes() == expected  # which also fills the page cache
    disk.close(file)
    assert len(direct_opens) == 1 if refusal else direct_opens


def test_a_failed_direct_write_is_not_taken_for_a_lack_of_direct_io(tmp_path, monkeypatch):
    disk = DirectDisk(tmp_path)
    file, plain_write = disk.open("log"), os.pwritev

    def write(descriptor, parts, offset):
        if descriptor != file:
            raise OSError(errno.EIO, "the device has failed")
        return plain_write(descriptor, parts, offset)

    monkeypatch.setattr(os, "pwritev", write)
    with pytest.raises(OSError, match="the device has failed"):
        disk.write(file, [memoryview(bytes(1 << 20))], 0)
    disk.close(file)
