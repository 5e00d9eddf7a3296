"""Validates what callers and JSON bodies supply, and converts it to the arrays that kernels need.

A "plain" array is C-contiguous and aligned. Input that is already plain is not copied.
"""

import re
import sys
from contextlib import suppress
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import PlainValidator, WithJsonSchema

from shardwell.protocol.counts import IDLE
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.half_precision import HALVES, LARGEST_BITS, dtype_named, narrow, widen
from shardwell.protocol.limits import ARRAY_AXES_MAX
from shardwell.protocol.model import Name
from shardwell.runtime.jit import Vector, kernel
from shardwell.runtime.simd import address_of, uint32_at

DTYPES = {
    *("bool", "float32", "float64", *HALVES),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
}
NAMES = {np.dtype(name): name for name in DTYPES - {"bfloat16"}}  # faster than `dtype.name`
EXACT_IN_DOUBLES = 1 << 53  # from here up, a double cannot represent every integer
_KEY, _SIGNED_KEY, _VALUE = map(np.dtype, ("uint64", "int64", "float32"))


def as_plain_array(value: object) -> NDArray[Any]:
    """Convert to a plain array of a dtype that frames support."""
    array = _as_array("values", value, None)
    if array.dtype in NAMES and array.ndim <= ARRAY_AXES_MAX and _is_plain(array):
        return array
    if array.dtype.name not in DTYPES or array.ndim > ARRAY_AXES_MAX:
        raise InvalidInputError(f"expected numbers or booleans, on at most {ARRAY_AXES_MAX} axes")
    return np.require(array, dtype_named(array.dtype.name), ("C", "A"))


PlainArray = Annotated[
    NDArray[Any], PlainValidator(as_plain_array), WithJsonSchema({"type": "array"})
]
NamedArrays = dict[Name, PlainArray]


def as_keys(keys: object) -> NDArray[np.uint64]:
    """Convert integers of any shape to uint64. A negative integer keeps its 64 bits."""
    if type(keys) is np.ndarray and keys.dtype in (_KEY, _SIGNED_KEY) and _is_plain(keys):
        return keys.view(_KEY)
    if type(keys) is list and set(map(type, keys)) == {int}:
        with suppress(OverflowError):  # a negative key overflows, and takes the slow path
            return np.array(keys, _KEY)
    # Left to itself, NumPy turns a list that holds both -1 and 2**63 into floats.
    array = _as_array("keys", keys, object if isinstance(keys, list | tuple | int) else None)
    if array.size == 0:
        return np.empty(array.shape, np.uint64)
    if array.dtype == object:
        array = _from_python_integers(array)
    if array.dtype.kind not in "iu":
        raise InvalidInputError(f"keys must be integers, not {array.dtype}: see hash_ids")
    if array.dtype == np.int64:
        array = array.view(np.uint64)
    return np.require(array, np.uint64, ("C", "A"))


def keys_from_the_wire(keys: object) -> NDArray[np.uint64]:
    """Convert keys as `as_keys` does, but also accept decimal strings.

    JSON clients may need strings, because JavaScript rounds numbers above 2**53.
    """
    if not isinstance(keys, list) or str not in set(map(type, keys)):
        return as_keys(keys)
    text = " ".join(map(str, keys))
    if not re.fullmatch(r"-?[0-9]{1,20}( -?[0-9]{1,20})*", text) or text.count(" ") >= len(keys):
        raise InvalidInputError(
            "keys must be integers, or strings of their digits. "
            "For raw ids, use a lookup with `slot` and `ids`"
        )
    return as_keys(list(map(int, keys)))


def as_values(values: object) -> NDArray[np.float32]:
    """Convert real numbers to a plain float32 array."""
    array = _as_array("values", values, None)
    if array.dtype == _VALUE and _is_plain(array):
        return array
    if array.dtype.name in HALVES and array.dtype.isnative:
        return widen(np.require(array, None, ("C", "A")))
    if array.dtype.kind not in "fiu":
        raise InvalidInputError(f"values must be real numbers, not {array.dtype}")
    with np.errstate(over="ignore"):  # an overflow becomes infinity, which is refused later
        return np.require(array, np.float32, ("C", "A"))


def for_transfer(rows: Any, precision: str) -> Any:
    """Convert sparse rows to half precision, unless a value is too large for it.

    An array that is not a float32 matrix is returned unchanged.
    """
    if rows.dtype != _VALUE or rows.ndim != 2:
        return rows
    fits = _largest_magnitude(rows.reshape(-1)) <= LARGEST_BITS[precision]
    return narrow(rows, precision) if fits else rows


def as_counts(counts: object) -> NDArray[np.float64]:
    array = as_plain_array(counts).astype(np.float64, copy=False)
    if array.ndim != 2 or not (np.abs(array) < 1e30).all():
        raise InvalidInputError("counts must be a row of finite numbers for each key")
    if (array[:, : IDLE + 1] < 0).any():
        raise InvalidInputError("shows, clicks and ages cannot be negative")
    return array


def require_shape(values: NDArray[np.float32], shape: tuple[int, ...], table: str) -> None:
    if values.shape != shape and not (values.size == 0 and 0 in shape):
        raise InvalidInputError(
            f"table {table!r} needs values of shape {shape} here, not {values.shape}"
        )


def is_finite(values: NDArray[np.float32]) -> bool:
    return _largest_magnitude(values.reshape(-1)) < 0x7F800000


def require_finite(values: NDArray[np.float32], table: str | None = None) -> None:
    if not is_finite(values):
        raise not_finite(table)


def not_finite(table: str | None) -> InvalidInputError:
    location = f" for table {table!r}" if table else ""
    return InvalidInputError(
        f"values{location} hold NaN or infinity, or a repeated key's sum overflows float32"
    )


@kernel
def _largest_magnitude(values: Vector) -> int:
    """Return the bits of the largest absolute value. Infinity and NaN rank above all others."""
    largest, words = np.uint32(0), uint32_at(address_of(values))
    for i in range(values.size):
        largest = max(largest, np.uint32(words[i] & 0x7FFFFFFF))
    return int(largest)


def _is_plain(array: NDArray[Any]) -> bool:
    flags = array.flags
    return flags.c_contiguous and flags.aligned


def from_tensor(value: Any) -> Any:
    """Convert a PyTorch tensor on any device to an array. Return other values unchanged."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return value
    tensor = value.detach().to_dense()
    if tensor.is_floating_point() and tensor.itemsize < 4:
        tensor = tensor.float()
    return tensor.cpu().numpy()


def _as_array(label: str, value: object, dtype: type | None) -> NDArray[Any]:
    try:
        if isinstance(value, list | tuple) and value and from_tensor(value[0]) is not value[0]:
            value = list(map(from_tensor, value))  # a tensor for each row
        return np.asarray(from_tensor(value), dtype)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InvalidInputError(f"{label} are not a regular array: {error}") from None


def _from_python_integers(array: NDArray[Any]) -> NDArray[np.uint64]:
    flat = array.reshape(-1)
    for kind in set(map(type, flat)):
        if kind is bool or not issubclass(kind, int | np.integer):
            raise InvalidInputError(
                f"keys must be a regular array of integers, but one is a {kind.__name__}"
                + ": turn ids into keys with hash_ids" * (kind in (str, bytes))
            )
    flat = np.frompyfunc(int, 1, 1)(flat)
    if flat.min() < -(1 << 63) or flat.max() >= 1 << 64:
        raise InvalidInputError("keys must fit in 64 bits")
    keys: NDArray[np.uint64] = (flat & (1 << 64) - 1).astype(np.uint64)
    return keys.reshape(array.shape)
