"""Safetensors and Parquet: a table's keys, weights and counts, without optimizer state.

Both hold `keys`, `weights` and, if the table counts them, `shows` and `clicks`. Under the metadata
key `shardwell` is JSON with the format's `version` and the table's `spec`. Parquet has a
checksum on each page, and a safetensors file has one of all its contents in its metadata.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, Literal

import ml_dtypes  # noqa: F401  (safetensors needs NumPy to know bfloat16)
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import safetensors.numpy
import xxhash
from numpy.typing import NDArray
from pydantic import ValidationError

from shardwell.data import parquet_files as parquet
from shardwell.data.discovery import Files, is_integer, partitions
from shardwell.data.files import bad_data
from shardwell.exchange.source import NEEDS_SLOT, ImportJob, ImportSource, as_weights, row_ranges
from shardwell.protocol.arrays import as_keys
from shardwell.protocol.chunks import Chunk
from shardwell.protocol.errors import describe_errors
from shardwell.protocol.model import Model
from shardwell.protocol.specs import DenseSpec, Spec
from shardwell.runtime.private_files import PRIVATE_FILE_MODE
from shardwell.tables.hashing import hash_ids

FAULTS = (safetensors.SafetensorError, *parquet.FAULTS)
Arrays = Mapping[str, NDArray[Any]]
_METADATA, _CHECKSUM = "shardwell", "shardwell_checksum"
_COUNTS = ("shows", "clicks")
_KEY_NAMES = ("keys", "key", "ids", "id")
_ROW_GROUP_BYTES = 16 << 20


class _FileMetadata(Model):
    version: Literal[1]
    spec: Spec


def write_safetensors(path: Path, spec: Spec, arrays: Arrays) -> None:
    path.touch(PRIVATE_FILE_MODE)
    mode = path.stat().st_mode
    metadata, shapes = _metadata(spec), {name: array.shape for name, array in arrays.items()}
    metadata[_CHECKSUM] = _checksum(metadata[_METADATA], shapes, arrays)
    safetensors.numpy.save_file(dict(arrays), path, metadata)
    path.chmod(mode)  # the library would shut out the owner's group too


def write_parquet(path: Path, spec: Spec, arrays: Arrays) -> None:
    if isinstance(spec, DenseSpec):
        arrays = {"weights": arrays["weights"].reshape(-1)}
    group_rows = max(1, _ROW_GROUP_BYTES // (8 + 4 * getattr(spec, "dim", 0)))

    def table(rows: slice) -> pa.Table:
        columns = {name: pa.array(array[rows].reshape(-1)) for name, array in arrays.items()}
        if (weights := arrays["weights"]).ndim == 2:
            columns["weights"] = pa.FixedSizeListArray.from_arrays(
                columns["weights"], weights.shape[1]
            )
        return pa.table(columns, metadata=_metadata(spec))

    schema = table(slice(0)).schema
    path.touch(PRIVATE_FILE_MODE)
    with pq.ParquetWriter(
        path, schema, compression="zstd", use_dictionary=False, write_page_checksum=True
    ) as writer:
        for start in range(0, len(arrays["weights"]), group_rows):
            writer.write_table(table(slice(start, start + group_rows)), group_rows)


def is_export(path: Path) -> bool:
    """Return whether an export wrote this file, as its metadata shows."""
    try:
        with path.open("rb") as file:
            if file.read(4) == b"PAR1":
                return _METADATA.encode() in (pq.read_metadata(path).metadata or {})
        tensors: Any = safetensors.safe_open(path, "numpy")
        return _METADATA in (tensors.metadata() or {})
    except (OSError, *FAULTS):
        return False


def from_safetensors(request: ImportJob) -> ImportSource:
    file: Any = safetensors.safe_open(request.path, "numpy")
    tensors = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
    shapes = {name: tuple(tensor.get_shape()) for name, tensor in tensors.items()}
    integers = [
        n for n, tensor in tensors.items() if tensor.get_dtype()[0] in "IU" and len(shapes[n]) == 1
    ]

    def read(names: list[str], weights: str) -> Iterator[Sequence[NDArray[Any]]]:
        if (dtype := tensors[weights].get_dtype()).startswith(("F8", "F6", "F4")):
            cause = f"{weights} is {dtype}: convert it to 16 bits or more"
            raise bad_data(request.path, None, cause)
        if not shapes[weights]:
            yield [file.get_tensor(weights)]
        for rows in row_ranges(shapes[weights] or (0,)):
            yield [tensors[name][rows] for name in names]

    metadata = file.metadata() or {}
    stated = metadata.get(_CHECKSUM)
    if stated and stated != _checksum(metadata.get(_METADATA, ""), shapes, tensors):
        cause = f"it is damaged. If it was edited on purpose, remove {_CHECKSUM} from its metadata"
        raise bad_data(request.path, None, cause)
    return from_arrays(request, metadata, shapes, integers, read)


def from_arrays(
    request: ImportJob,
    metadata: Mapping[str, str],
    shapes: Mapping[str, tuple[int, ...]],
    ids: list[str],
    read: Callable[[list[str], str], Iterator[Sequence[NDArray[Any]]]],
) -> ImportSource:
    """Choose the weights and the keys among a file's arrays.

    `ids` names the flat arrays of integers or text. `read(names, weights)` yields slices of the
    named arrays, in step with the rows of the array `weights`.
    """
    wanted = request.options.get("keys")
    # Keys that went through pandas may be doubles, or a matrix of one column.
    named = [n for n in shapes if n == wanted or n.lower() in _KEY_NAMES]
    ids = ids + [n for n in named if n not in ids and shapes[n] and shapes[n][1:] in ((), (1,))]
    others = [name for name in shapes if name not in (*ids, *_COUNTS)]
    weights = request.choose_variable(
        [*shapes] if request.options.get("variable") else others or [*shapes]
    )
    keys = [n for n in ids if n != weights and (shapes[n] == shapes[weights][:1] or n in named)]
    return _source(request, metadata, shapes, keys, weights, lambda names: read(names, weights))


def from_parquet(request: ImportJob, files: Files) -> ImportSource:
    """Import one file, or the parts of a data set as one table."""

    def open_part(path: Path) -> AbstractContextManager[parquet.ParquetPart]:
        return parquet.open_parquet(path, partitions(path.parent.relative_to(files[path])))

    parts, columns = {}, dict[str, pa.DataType]()
    for path in files:
        with open_part(path) as part:
            parts[path], columns = part, part.types | columns
    stored, *other_stored = {part.metadata.get(_METADATA.encode()) for part in parts.values()}
    if other_stored:
        raise bad_data(request.path, None, "it holds exports of different tables: give one file")
    lists = [name for name, kind in columns.items() if parquet.is_list(kind)]
    if not lists and stored is None:
        raise bad_data(request.path, None, f"none of {', '.join(columns)} holds a vector per row")
    weights, count = (
        request.choose_variable(lists or list(columns)),
        sum(p.rows for p in parts.values()),
    )
    shapes: dict[str, tuple[int, ...]] = {
        n: (count, 0) if n in lists else (count,) for n in columns
    }
    if lists:
        with open_part(next((p for p in files if parts[p].rows), next(iter(files)))) as part:
            first = next(part.frames([weights], 1))[1][weights][0].as_py() if count else None
        shapes[weights] = (
            count,
            getattr(columns[weights], "list_size", 0) if first is None else len(first),
        )
        if count and not shapes[weights][1]:
            raise bad_data(request.path, None, f"in row 0, {weights} is missing or empty")

    def read(names: list[str]) -> Iterator[list[NDArray[Any]]]:
        if names == [weights] and len(files) > 1:
            cause = "its rows have no keys, and the order of several files is not known: join them"
            raise bad_data(request.path, None, cause)
        for path in files:
            with open_part(path) as part:
                if lost := part.lost_indexes.intersection(names):
                    cause = (
                        f"pandas did not store its index {min(lost)}: save it after reset_index()"
                    )
                    raise bad_data(path, None, cause)
                for start, frame in part.frames(names):
                    for name in names if request.options.get("slot") is None else ():
                        if is_integer(value := part.partitions.get(name) or ""):
                            frame[name] = frame[name].cast(_integer_type(int(value)))
                    yield [
                        _to_numpy(path, name, frame[name], start, shapes[name]) for name in names
                    ]

    # A partition column is seldom a key, so only its name or the option can make it one.
    folders = {name for part in parts.values() for name in part.partitions}
    unnamed = {n for n in folders if n.lower() not in _KEY_NAMES} - {request.options.get("keys")}
    keys = [name for name in columns if name not in (*lists, weights, *_COUNTS, *unnamed)]
    return _source(request, {_METADATA: stored} if stored else {}, shapes, keys, weights, read)


def _to_numpy(
    path: Path, name: str, column: pa.Array, start: int, shape: tuple[int, ...]
) -> NDArray[Any]:
    is_bad = np.asarray(column.is_null())
    if shape[1:] and parquet.is_list(column.type):
        is_bad = np.asarray(pc.list_value_length(column).fill_null(-1)) != shape[1]
    if is_bad.any():
        cause = "is missing" + (f", or does not have {shape[1]} values" if shape[1:] else "")
        raise bad_data(path, None, f"in row {start + is_bad.argmax()}, {name} {cause}")
    flat = parquet.plain(column.flatten() if shape[1:] else column)
    if pa.types.is_decimal(flat.type):  # as warehouses write all numbers
        flat = _from_decimals(flat, are_weights=bool(shape[1:]))
    elif shape[1:] and not pa.types.is_primitive(flat.type):
        raise bad_data(path, None, f"{name} is {column.type}, not real numbers in a list")
    return np.asarray(flat).reshape(len(column), *shape[1:])


def _from_decimals(decimals: pa.Array, *, are_weights: bool) -> pa.Array:
    """Convert to floats or integers. Ids beyond 64 bits stay as they are, to be hashed."""
    if not are_weights and not decimals.type.scale:
        with suppress(pa.ArrowInvalid):
            return decimals.cast(_integer_type(pc.min(decimals).as_py() or 0))
        return decimals
    return decimals.cast(pa.float64())


def _integer_type(lowest: int) -> pa.DataType:
    return pa.int64() if lowest < 0 else pa.uint64()


def _metadata(spec: Spec) -> dict[str, str]:
    return {_METADATA: _FileMetadata(1, spec).model_dump_json()}


def _checksum(metadata: str, shapes: Mapping[str, tuple[int, ...]], arrays: Arrays) -> str:
    """Hash the metadata, and each array's name, type and bytes, a few megabytes at a time."""
    digest = xxhash.xxh3_64(metadata.encode())
    for name in sorted(arrays):
        for rows in row_ranges(shapes[name]):
            part = np.ascontiguousarray(arrays[name][rows])
            digest.update(f"{name} {part.dtype}".encode() if rows.start == 0 else b"")
            digest.update(part.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _source(
    request: ImportJob,
    metadata: Mapping[str, str],
    shapes: Mapping[str, tuple[int, ...]],
    keys: list[str],
    weights: str,
    read: Callable[[list[str]], Iterator[Sequence[NDArray[Any]]]],
) -> ImportSource:
    """Build the source. `keys` names the arrays that could hold the keys."""
    request.reject_options("config", "names")
    spec, shape = _stored_spec(request, metadata), shapes[weights]
    wanted = request.options.get("keys")
    named = [name for name in keys if (name == wanted if wanted else name.lower() in _KEY_NAMES)]
    if not (wanted or named) and len(keys) == 1 and request.options.get("slot") is not None:
        named = keys
    if (wanted or (keys and not request.options.get("kind"))) and len(named) != 1:
        cause = f"say which of {', '.join(keys) or 'its arrays'} has the keys with --keys"
        raise bad_data(request.path, None, f"{cause}, or give --kind if none has")
    if not (keys := named) or request.options.get("kind") == "dense":
        shape = spec.shape if isinstance(spec, DenseSpec) and np.prod(shape) == spec.size else shape
        default = "sparse" if len(shape) == 2 and not isinstance(spec, DenseSpec) else "dense"
        source = ImportSource.of_tensor(
            request, shape, (arrays[0] for arrays in read([weights])), default
        )
    else:
        names = [*keys, weights, *(_COUNTS if set(_COUNTS) <= set(shapes) else ())]
        columns = shape[:1], (*shape[:1], 1)
        if len(shape) != 2 or any(shapes[n] not in columns for n in names if n != weights):
            listed = ", ".join(f"{name} {shapes[name]}" for name in names)
            raise bad_data(request.path, None, f"{listed} are not a row for each key")

        def chunk(arrays: Sequence[NDArray[Any]]) -> Chunk:
            chunk_keys = _exact_integers(request.path, keys[0], arrays[0].reshape(-1))
            counts = [column.reshape(-1) for column in arrays[2:]]
            if (slot := request.options.get("slot")) is not None:
                chunk_keys = hash_ids(slot, chunk_keys)
            elif chunk_keys.dtype.kind not in "iu":
                raise bad_data(request.path, None, f"{keys[0]} are not integers: {NEEDS_SLOT}")
            if any(column.dtype.kind not in "iuf" for column in counts):
                raise bad_data(request.path, None, "shows and clicks must be numbers")
            stacked = np.stack(counts, axis=1, dtype=np.float64) if counts else None
            return Chunk.of(as_keys(chunk_keys), as_weights(request, arrays[1]), counts=stacked)

        source = ImportSource.of_rows(request, shape, map(chunk, read(names)))
        source.has_counts = _COUNTS[0] in names
    if spec is not None and spec.layout == source.spec.layout:
        source.spec = spec
    return source


def _exact_integers(path: Path, name: str, keys: NDArray[Any]) -> NDArray[Any]:
    """Convert floats to integers. Raise unless all are whole and too small to have been rounded."""
    if keys.dtype.kind != "f":
        return keys
    is_exact = (keys == np.floor(keys)) & (np.abs(keys) < 2.0 ** (np.finfo(keys.dtype).nmant + 1))
    if not is_exact.all():
        cause = f"{name} has {keys[is_exact.argmin()]}, which is no exact id"
        raise bad_data(path, None, f"{cause}: save ids as integers or text, not as {keys.dtype}")
    return keys.astype(np.int64)


def _stored_spec(request: ImportJob, metadata: Mapping[str, str]) -> Spec | None:
    if _METADATA not in metadata:
        return None
    try:
        spec = _FileMetadata.model_validate_json(metadata[_METADATA]).spec
    except ValidationError as error:
        cause = f"its metadata is damaged, or from a newer Shardwell ({describe_errors(error)})"
        raise bad_data(request.path, None, cause) from None
    return spec.with_changes({"name": request.table})
