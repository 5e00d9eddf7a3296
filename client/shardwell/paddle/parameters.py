"""Reads a Paddle model's dense parameters, in any of the forms that Paddle saves."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwell.data.files import bad_data, file_errors
from shardwell.paddle.lod_tensor import parameter_names, read_tensors
from shardwell.paddle.pdparams import read_pdparams

_PICKLE_START = b"\x80"
_NOT_TENSORS = {"__model__", "__params__", "_SUCCESS"}


def read_dense(
    path: str | os.PathLike[str], names: Sequence[str] | None = None
) -> dict[str, NDArray[Any]]:
    """Arrays by name, from a folder of tensor files, a combined file or a `.pdparams`.

    `names` chooses among them. A combined file holds no names: it needs all of them, in any
    order, unless its program (`.pdmodel` or `__model__`) lies beside it.
    """
    path = Path(path)
    names = [names] if isinstance(names, str) else names
    with file_errors(path, ValueError):
        if path.is_dir():
            files = {file.name: file for file in sorted(path.iterdir()) if _is_tensor_file(file)}
            if not files:
                raise bad_data(path, None, "it holds no file of a single tensor")
            return {name: _read_one(files[name]) for name in _chosen(path, list(files), names)}
        with path.open("rb") as file:
            is_pickle = file.read(1) == _PICKLE_START
        if is_pickle:
            arrays = read_pdparams(path.read_bytes())
            return {name: arrays[name] for name in _chosen(path, list(arrays), names)}
        return _read_combined(path, names)


def _is_tensor_file(path: Path) -> bool:
    is_other = path.name.startswith(".") or path.suffix.startswith((".pd", ".crc", ".info"))
    return path.is_file() and not is_other and path.name not in _NOT_TENSORS


def _chosen(path: Path, available: list[str], names: Sequence[str] | None) -> Sequence[str]:
    if unknown := sorted(set(names or ()).difference(available)):
        raise bad_data(path, None, f"it has no {unknown[0]!r}, only {', '.join(available[:20])}")
    return available if names is None else names


def _tensors(path: Path) -> list[NDArray[Any]]:
    with file_errors(path, ValueError):
        return list(read_tensors(np.memmap(path, np.uint8, "r").data))


def _read_one(path: Path) -> NDArray[Any]:
    if len(tensors := _tensors(path)) != 1:
        raise bad_data(
            path, None, f"it is a combined file of {len(tensors)} tensors: give its path"
        )
    return tensors[0].copy()


def _read_combined(path: Path, names: Sequence[str] | None) -> dict[str, NDArray[Any]]:
    tensors, all_names = _tensors(path), names
    programs = [path.with_suffix(".pdmodel"), path.with_name("__model__")]
    if len(tensors) == 1 and len(names or ()) <= 1 and path.suffix != ".pdiparams":
        all_names = names or [path.name]
    elif len(names or ()) != len(tensors) and (
        program := next(filter(Path.is_file, programs), None)
    ):
        with file_errors(program, ValueError):
            all_names = parameter_names(memoryview(program.read_bytes()))
    if all_names is None or len(set(all_names)) != len(tensors):
        cause = f"it holds {len(tensors)} tensors and no names: give all {len(tensors)} names"
        raise bad_data(path, None, cause + (f", not {len(set(all_names))}" if all_names else ""))
    arrays = dict(zip(sorted(set(all_names)), tensors, strict=True))
    return {name: arrays[name].copy() for name in _chosen(path, list(arrays), names)}
