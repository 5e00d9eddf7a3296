"""Compiled kernels: the decorator that makes one, and what kernels have in common.

A kernel's annotations are its one signature, so no request can start a compile. Kernels release
the GIL, allocate nothing and check no bounds: their callers validate first.
"""

import inspect
import logging
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Generic, ParamSpec, TypeVar, cast

import numba
import numpy as np
import xxhash
from numba import types
from numba.core import event
from numba.core.caching import InTreeCacheLocator
from numba.extending import register_jitable
from numpy.typing import NDArray

P = ParamSpec("P")
R = TypeVar("R")


def _read(dtype: object, dimensions: int = 1) -> object:
    return types.Array(dtype, dimensions, "C", readonly=True)


Int = Annotated[int, types.int64]
Flag = Annotated[bool, types.boolean]
Bits = Annotated[np.uint64, types.uint64]
Bytes = Annotated[NDArray[np.uint8], _read(types.uint8)]
BytesOut = Annotated[NDArray[np.uint8], types.uint8[::1]]
Keys = Annotated[NDArray[np.uint64], _read(types.uint64)]
KeysOut = Annotated[NDArray[np.uint64], types.uint64[::1]]
Ints = Annotated[NDArray[np.int64], _read(types.int64)]
IntsOut = Annotated[NDArray[np.int64], types.int64[::1]]
IntRows = Annotated[NDArray[np.int64], _read(types.int64, 2)]
IntRowsOut = Annotated[NDArray[np.int64], types.int64[:, ::1]]
DoubleRows = Annotated[NDArray[np.float64], _read(types.float64, 2)]
Doubles = Annotated[NDArray[np.float64], _read(types.float64)]
DoublesOut = Annotated[NDArray[np.float64], types.float64[::1]]
Vector = Annotated[NDArray[np.float32], _read(types.float32)]
VectorOut = Annotated[NDArray[np.float32], types.float32[::1]]
Matrix = Annotated[NDArray[np.float32], _read(types.float32, 2)]
MatrixOut = Annotated[NDArray[np.float32], types.float32[:, ::1]]
Words = Annotated[NDArray[np.uint32], _read(types.uint32)]
WordsOut = Annotated[NDArray[np.uint32], types.uint32[::1]]
Shorts = Annotated[NDArray[np.uint16], _read(types.uint16)]
ShortsOut = Annotated[NDArray[np.uint16], types.uint16[::1]]

# Without the runtime, slicing a row costs no reference counting.
_OPTIONS = {"error_model": "numpy", "_nrt": False}
_kernels: list["Kernel[..., Any]"] = []
_helper_files: dict[int, str] = {}
_compiling = threading.Lock()


class _Announcer(event.Listener):  # type: ignore[misc]
    """Numba tells it only of a real compile, not of a kernel that is read from the cache."""

    has_spoken = False

    def on_start(self, _: object) -> None:
        if not self.has_spoken:
            self.has_spoken = True
            logging.getLogger("shardwell").warning(
                "Shardwell is compiling its kernels. That takes some seconds, and is done only once"
            )

    def on_end(self, _: object) -> None:
        pass


_announcer = _Announcer()


class Kernel(Generic[P, R]):
    """A function that is compiled, or read from the disk cache, on first use."""

    def __init__(self, function: Callable[P, R]) -> None:
        self._function = function
        self._compiled: Callable[P, R] | None = None
        _kernels.append(self)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return (self._compiled or self.compile())(*args, **kwargs)

    def compile(self) -> Callable[P, R]:
        with _compiling, event.install_listener("numba:compile", _announcer):
            if self._compiled is None:
                parameters = inspect.signature(self._function).parameters.values()
                signature = tuple(each.annotation.__metadata__[0] for each in parameters)
                compiler = partial(numba.njit, [signature], nogil=True, **_OPTIONS)
                self._function.__qualname__ += f"_{_helpers_checksum(self._function)}"
                try:
                    self._compiled = compiler(cache=True)(self._function)
                except (RuntimeError, OSError):  # there is nowhere to write a cache
                    self._compiled = compiler()(self._function)
            return self._compiled


class BakedCache(InTreeCacheLocator):  # type: ignore[misc]
    """For NUMBA_CACHE_LOCATOR_CLASSES in an image: Numba ignores a cache that it cannot write."""

    def ensure_cache_path(self) -> None:
        Path(self.get_cache_path()).mkdir(exist_ok=True)


def _helpers_checksum(function: Callable[..., Any]) -> str:
    """Numba notices changes to a kernel's own file, but not to the files of what it calls."""
    captured = [cell.cell_contents for cell in function.__closure__ or ()]
    imported = map(id, [*function.__globals__.values(), *captured])
    files = {__file__, *(_helper_files[each] for each in imported if each in _helper_files)}
    return xxhash.xxh32_hexdigest(b"".join(Path(file).read_bytes() for file in sorted(files)))


def kernel(function: Callable[P, R]) -> Kernel[P, R]:
    return Kernel(function)


def inlined(function: Callable[P, R]) -> Callable[P, R]:
    """Let kernels call `function`."""
    _helper_files[id(function)] = inspect.getfile(function)
    return cast(Callable[P, R], register_jitable(forceinline=True, **_OPTIONS)(function))


def intrinsic(typer: Callable[..., Any]) -> Any:
    """Let kernels call code that is written in LLVM's own language."""
    defined = numba.extending.intrinsic(typer)
    _helper_files[id(defined)] = inspect.getfile(typer)
    return defined


def warm_kernels() -> None:
    """Compile every kernel that has been imported."""
    for each in _kernels:
        each.compile()


@inlined
def mix(bits: np.uint64) -> np.uint64:
    """SplitMix64's finalizer: a bijection in which every input bit moves every output bit."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


mix_each = cast(Callable[[NDArray[np.uint64]], NDArray[np.uint64]], mix)  # outside kernels
