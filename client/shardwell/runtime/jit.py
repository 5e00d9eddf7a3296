"""Numba kernels: the `kernel` decorator, the argument types, and shared helper functions.

A kernel is compiled for exactly one signature, taken from its annotations, so no input can trigger
another compilation. Types whose names end in `Out` are writable, and other arrays are read-only.
Kernels release the GIL, allocate nothing and check no bounds: callers must validate first.
"""

import errno
import inspect
import logging
import os
import socket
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


def _read_only(dtype: object, dimensions: int = 1) -> object:
    return types.Array(dtype, dimensions, "C", readonly=True)


Int = Annotated[int, types.int64]
Flag = Annotated[bool, types.boolean]
Bits = Annotated[np.uint64, types.uint64]
Bytes = Annotated[NDArray[np.uint8], _read_only(types.uint8)]
BytesOut = Annotated[NDArray[np.uint8], types.uint8[::1]]
Keys = Annotated[NDArray[np.uint64], _read_only(types.uint64)]
KeysOut = Annotated[NDArray[np.uint64], types.uint64[::1]]
Ints = Annotated[NDArray[np.int64], _read_only(types.int64)]
IntsOut = Annotated[NDArray[np.int64], types.int64[::1]]
IntRows = Annotated[NDArray[np.int64], _read_only(types.int64, 2)]
IntRowsOut = Annotated[NDArray[np.int64], types.int64[:, ::1]]
DoubleRows = Annotated[NDArray[np.float64], _read_only(types.float64, 2)]
Doubles = Annotated[NDArray[np.float64], _read_only(types.float64)]
DoublesOut = Annotated[NDArray[np.float64], types.float64[::1]]
Vector = Annotated[NDArray[np.float32], _read_only(types.float32)]
VectorOut = Annotated[NDArray[np.float32], types.float32[::1]]
Matrix = Annotated[NDArray[np.float32], _read_only(types.float32, 2)]
MatrixOut = Annotated[NDArray[np.float32], types.float32[:, ::1]]
Words = Annotated[NDArray[np.uint32], _read_only(types.uint32)]
WordsOut = Annotated[NDArray[np.uint32], types.uint32[::1]]
Shorts = Annotated[NDArray[np.uint16], _read_only(types.uint16)]
ShortsOut = Annotated[NDArray[np.uint16], types.uint16[::1]]

# With Numba's runtime (NRT) off, slicing an array does no reference counting.
_OPTIONS = {"error_model": "numpy", "_nrt": False}
_kernels: list["Kernel[..., Any]"] = []
_helper_files: dict[int, str] = {}  # by the id of a function that kernels call, its source file
_compile_lock = threading.Lock()
_log = logging.getLogger("shardwell")


class _CompileListener(event.Listener):  # type: ignore[misc]
    """Logs a notice at the first compilation. Loading a cached kernel does not trigger it."""

    has_logged = False

    def on_start(self, _: object) -> None:
        if not self.has_logged:
            self.has_logged = True
            if _log.isEnabledFor(logging.WARNING) and _claim_notice():
                _log.warning(
                    "Shardwell is compiling its kernels. That can take about a minute, "
                    "and later starts reuse them"
                )

    def on_end(self, _: object) -> None:
        pass


def _claim_notice() -> bool:
    """Return False if a running process has already given the notice on this process's stderr.

    A job's shards and trainers compile at the same time, and share a terminal. The claim is a name
    in Linux's abstract socket namespace, which needs no file and ends with the process. Nothing
    listens on it. On other systems, every process gives the notice.
    """
    try:
        stderr = os.fstat(2)
        with socket.socket(socket.AF_UNIX) as claim:
            claim.bind(f"\0shardwell-compiling-{stderr.st_dev}-{stderr.st_ino}")
            claim.detach()
    except OSError as error:
        return error.errno != errno.EADDRINUSE
    return True


_compile_listener = _CompileListener()


class Kernel(Generic[P, R]):
    """A function that is compiled, or read from the disk cache, on first use."""

    def __init__(self, function: Callable[P, R]) -> None:
        self._function = function
        self._compiled: Callable[P, R] | None = None
        _kernels.append(self)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return (self._compiled or self.compile())(*args, **kwargs)

    def compile(self) -> Callable[P, R]:
        with _compile_lock, event.install_listener("numba:compile", _compile_listener):
            if self._compiled is None:
                parameters = inspect.signature(self._function).parameters.values()
                signature = tuple(param.annotation.__metadata__[0] for param in parameters)
                compiler = partial(numba.njit, [signature], nogil=True, **_OPTIONS)
                self._function.__qualname__ += f"_{_helpers_checksum(self._function)}"
                try:
                    self._compiled = compiler(cache=True)(self._function)
                except (RuntimeError, OSError):  # there is nowhere to write a cache
                    self._compiled = compiler()(self._function)
            return self._compiled


class BakedCache(InTreeCacheLocator):  # type: ignore[misc]
    """Lets Numba use a read-only kernel cache, as in a container image. By default it would not.

    Select it with the variable NUMBA_CACHE_LOCATOR_CLASSES.
    """

    def ensure_cache_path(self) -> None:
        Path(self.get_cache_path()).mkdir(exist_ok=True)


def _helpers_checksum(function: Callable[..., Any]) -> str:
    """Return a checksum of the source files of the helpers that a kernel can call.

    It becomes part of the kernel's cache key. Numba itself invalidates a cached kernel only when
    the file that defines the kernel changes.
    """
    captured = [cell.cell_contents for cell in function.__closure__ or ()]
    imported = map(id, [*function.__globals__.values(), *captured])
    files = {__file__, *(_helper_files[key] for key in imported if key in _helper_files)}
    return xxhash.xxh32_hexdigest(b"".join(Path(file).read_bytes() for file in sorted(files)))


def kernel(function: Callable[P, R]) -> Kernel[P, R]:
    """Make `function` a kernel that Python code can call."""
    return Kernel(function)


def inlined(function: Callable[P, R]) -> Callable[P, R]:
    """Make `function` a helper that is inlined into the kernels that call it."""
    _helper_files[id(function)] = inspect.getfile(function)
    return cast(Callable[P, R], register_jitable(forceinline=True, **_OPTIONS)(function))


def intrinsic(typer: Callable[..., Any]) -> Any:
    """Define a helper for kernels that emits LLVM IR directly."""
    defined = numba.extending.intrinsic(typer)
    _helper_files[id(defined)] = inspect.getfile(typer)
    return defined


def warm_kernels() -> None:
    """Compile every kernel that has been imported."""
    for registered in _kernels:
        registered.compile()


@inlined
def mix(bits: np.uint64) -> np.uint64:
    """SplitMix64's finalizer: a bijection in which every input bit affects every output bit."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


mix_array = cast(Callable[[NDArray[np.uint64]], NDArray[np.uint64]], mix)  # `mix` for NumPy arrays
