"""Reads the arrays of a `.pdparams` file.

The file is a pickle, but it is never unpickled. Its opcodes are read as plain data: no name in it
is imported, nothing is called, and whatever does not describe an array is refused.
"""

import io
import pickletools
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

_OPCODES_MAX = 4_000_000
_PLAIN_DTYPE = re.compile(r"b1|[iu][1248]|f[248]")
_LITERALS = re.compile(r"BININT[12]?|LONG1|BINFLOAT|(SHORT_)?BIN(UNICODE|BYTES)8?|BYTEARRAY8")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_NAMES = "StructuredToParameterName@@"
_SLICES = "UnpackBigParamInfor@@"


class _Name(NamedTuple):
    module: str
    name: str


@dataclass
class _Unbuilt:
    """A dtype or an array, which a later opcode describes."""

    code: str | None = None
    built: Any = None


def read_pdparams(content: bytes) -> dict[str, NDArray[Any]]:
    """Return the arrays by name. Raise ValueError if the file holds anything else."""
    try:
        saved = _OpcodeReader().read(content)
        saved.pop(_NAMES, None)
        slices = saved.pop(_SLICES, {})
        arrays = {name: _array(name, value) for name, value in saved.items()}
        for name, cut in slices.items():  # Paddle splits large arrays for pickle's older protocols
            pieces = [arrays.pop(piece) for piece in cut["slices"]]
            arrays[name] = np.concatenate(pieces).reshape(cut["OriginShape"])
        return arrays
    except (AttributeError, IndexError, KeyError, TypeError, OverflowError):
        raise ValueError("it is not a dictionary of arrays") from None


def _array(name: str, value: Any) -> NDArray[Any]:
    if isinstance(value, tuple) and len(value) == 2:  # (the tensor's name, its array)
        value = value[1]
    if not isinstance(value, _Unbuilt) or not isinstance(value.built, np.ndarray):
        raise ValueError(f"its entry {name[:80]!r} is not an array")
    # Paddle has no uint16: that is how it saves bfloat16.
    return value.built.view(ml_dtypes.bfloat16) if value.built.dtype == "<u2" else value.built


class _OpcodeReader:
    def __init__(self) -> None:
        self._stack: list[Any] = []
        self._marked: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        self._bytes: dict[str | bytes, bytearray] = {}  # so that repeats take no more memory

    def read(self, content: bytes) -> Any:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(io.BytesIO(content))):
            if count > _OPCODES_MAX:
                raise ValueError(f"it is over the limit of {_OPCODES_MAX} items")
            self._step(opcode.name, argument)
        return self._stack.pop()

    def _step(self, opcode: str, argument: Any) -> None:
        stack = self._stack
        match opcode:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _ if opcode in _CONSTANTS or _LITERALS.fullmatch(opcode):
                stack.append(_CONSTANTS.get(opcode, argument))
            case "EMPTY_DICT" | "EMPTY_LIST":
                stack.append({} if opcode == "EMPTY_DICT" else [])
            case "MEMOIZE" | "BINPUT" | "LONG_BINPUT":
                self._memo[len(self._memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case "MARK":
                self._marked.append(stack)
                self._stack = []
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                items = self._pop(int(opcode[5:] or 0))
                self._stack.append(tuple(items))
            case "APPEND" | "APPENDS":
                items = self._pop(1 if opcode == "APPEND" else 0)
                self._stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._pop(2 if opcode == "SETITEM" else 0)
                if not all(isinstance(key, str) for key in items[::2]):
                    raise TypeError
                self._stack[-1].update(zip(items[::2], items[1::2], strict=True))
            case "GLOBAL":
                stack.append(_Name(*argument.split(" ", 1)))
            case "STACK_GLOBAL":
                stack.append(_Name(*self._pop(2)))
            case "REDUCE":
                stack.append(self._reduce(*self._pop(2)))
            case "BUILD":
                self._build(stack[-2], stack.pop())
            case _:
                raise ValueError(f"it holds more than arrays (pickle's {opcode})")

    def _pop(self, count: int) -> list[Any]:
        """Pop the last `count` items, or with 0 all items since the last mark."""
        if count:
            return [self._stack.pop() for _ in range(count)][::-1]
        items, self._stack = self._stack, self._marked.pop()
        return items

    def _reduce(self, function: Any, arguments: Any) -> Any:
        match function, arguments:
            case _Name("numpy.core.multiarray" | "numpy._core.multiarray", "_reconstruct"), _:
                return _Unbuilt()
            case _Name("numpy", "dtype"), (str(code), *_) if _PLAIN_DTYPE.fullmatch(code):
                return _Unbuilt(code)
            case _Name("collections", "OrderedDict"), ():
                return {}
            case _Name("_codecs", "encode"), (str(text), "latin1"):
                return text
            case _Name("builtins" | "__builtin__", "bytes"), ():
                return b""
            case _Name("builtins" | "__builtin__", "tuple"), (tuple(items),):
                return items
            case _Name(str(module), str(name)), _:
                raise ValueError(
                    f"it holds more than arrays of numbers ({module[:60]}.{name[:60]})"
                )
        raise TypeError

    def _build(self, target: Any, state: Any) -> None:
        match target, state:
            case _Unbuilt(str(code)), (_, "<" | ">" | "|" as order, *_):
                target.built = np.dtype(order + code)
            case _Unbuilt(None), (_, tuple(shape), _Unbuilt(_, np.dtype() as dtype), fortran, raw):
                if not isinstance(raw, str | bytes):
                    raise TypeError
                if raw not in self._bytes:
                    self._bytes[raw] = bytearray(
                        raw.encode("latin1") if isinstance(raw, str) else raw
                    )
                flat = np.frombuffer(self._bytes[raw], dtype)
                target.built = flat.reshape(shape, order="F" if fortran else "C")
            case _:
                raise TypeError
