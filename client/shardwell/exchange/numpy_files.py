"""Reads NumPy's `.npy` and `.npz` files a few rows at a time, and never unpickles them."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from shardwell.data.files import bad_data
from shardwell.exchange.array_files import from_arrays
from shardwell.exchange.source import ImportJob, ImportSource, row_ranges

FAULTS = (zipfile.BadZipFile, NotImplementedError)
_STEP_BYTES = 1 << 24  # so that a damaged header cannot make it allocate more than the file holds


class _Array(NamedTuple):
    path: Path
    member: str | None  # within an archive
    shape: tuple[int, ...]
    is_fortran_order: bool
    dtype: np.dtype[Any]

    def parts(self, ranges: list[slice]) -> Iterator[NDArray[Any]]:
        if self.dtype.hasobject:
            cause = "holds Python objects, which are not read: save ids with .astype(str)"
            raise bad_data(self.path, None, f"{self.member or 'it'} {cause}")
        with _opened(self.path, self.member) as file:
            _header(file)
            if self.is_fortran_order or not self.shape:
                array = self._read_rows(file, self.shape[::-1]).T
                yield from (array[rows] for rows in ranges) if self.shape else [array]
            else:
                for rows in ranges:
                    yield self._read_rows(file, (rows.stop - rows.start, *self.shape[1:]))

    def _read_rows(self, file: IO[bytes], shape: tuple[int, ...]) -> NDArray[Any]:
        content, size = bytearray(), math.prod(shape) * self.dtype.itemsize
        while len(content) < size:
            if not (more := file.read(min(_STEP_BYTES, size - len(content)))):
                raise bad_data(self.path, None, "it is cut off")
            content += more
        array = np.frombuffer(content, self.dtype).reshape(shape)
        return array.astype(self.dtype.newbyteorder("="), copy=False)


def is_numpy(path: Path, start: bytes) -> bool:
    return start.startswith(npy.MAGIC_PREFIX) or (start.startswith(b"PK") and bool(_members(path)))


def from_numpy(request: ImportJob, start: bytes) -> ImportSource:
    path, arrays = request.path, {}
    for member in [None] if start.startswith(npy.MAGIC_PREFIX) else _members(path):
        with _opened(path, member) as file:
            arrays[Path(member or path.name).name.removesuffix(".npy")] = _Array(
                path, member, *_header(file)
            )
    shapes = {name: array.shape for name, array in arrays.items()}
    ids = [
        name
        for name, array in arrays.items()
        if array.dtype.kind in "iuUSO" and len(array.shape) == 1
    ]

    def read(names: list[str], weights: str) -> Iterator[tuple[NDArray[Any], ...]]:
        ranges = row_ranges(shapes[weights] or (0,))
        return zip(*(arrays[name].parts(ranges) for name in names), strict=True)

    return from_arrays(request, {}, shapes, ids, read)


def _members(path: Path) -> list[str]:
    with zipfile.ZipFile(path) as archive:
        return [name for name in archive.namelist() if name.endswith(".npy")]


@contextmanager
def _opened(path: Path, member: str | None) -> Iterator[IO[bytes]]:
    if member is None:
        with path.open("rb") as plain:
            yield plain
    else:
        with zipfile.ZipFile(path) as archive, archive.open(member) as file:
            yield file


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    is_short = npy.read_magic(file) == (1, 0)
    return (npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0)(file)
