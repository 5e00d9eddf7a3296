"""What a module is called with, checked, in the one form that a lookup takes."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from shardwell.protocol.errors import InvalidInputError


class Bags(NamedTuple):
    """Bag `n` has the flat ids from `edges[n]` up to `edges[n + 1]`."""

    mode: str
    edges: NDArray[np.int64]
    weights: torch.Tensor | None


class Feature(NamedTuple):
    """`jagged` is the nested tensor that the ids came in, which their rows are to match."""

    ids: Any
    bags: Bags | None = None
    clicks: Any = None
    jagged: torch.Tensor | None = None


def single(ids: Any, clicks: Any = None) -> Feature:
    if not isinstance(ids, torch.Tensor):
        raise InvalidInputError(f"ids must be a tensor, not {type(ids).__name__}")
    if ids.is_nested:
        return Feature(_values_of(ids), None, _values_of(clicks), ids)
    return Feature(ids, None, clicks)


def bagged(
    mode: str,
    has_last_offset: bool,
    ids: Any,
    offsets: torch.Tensor | None = None,
    weights: torch.Tensor | None = None,
    clicks: Any = None,
) -> Feature:
    """It refuses what `torch.nn.EmbeddingBag` does: the kernels check nothing."""
    if not isinstance(ids, torch.Tensor):
        raise InvalidInputError(f"ids must be a tensor, not {type(ids).__name__}")
    if ids.is_nested and ids.ndim == 2 and offsets is None:
        offsets, has_last_offset = ids.offsets(), True  # type: ignore[attr-defined]
        ids, weights, clicks = map(_values_of, (ids, weights, clicks))
    if ids.ndim == 2 and offsets is None:
        edges = np.arange(len(ids) + 1) * ids.shape[1]
    elif ids.ndim == 1 and isinstance(offsets, torch.Tensor) and offsets.ndim == 1:
        if offsets.is_floating_point():
            raise InvalidInputError(f"offsets must be integers, not {offsets.dtype}")
        edges = np.array(offsets.cpu().numpy(), np.int64)
        edges = edges if has_last_offset else np.append(edges, len(ids))
        is_ordered = edges.size > 0 and not (edges[1:] < edges[:-1]).any()
        if not is_ordered or edges[-1] > len(ids) or (offsets.numel() and edges[0]):
            raise InvalidInputError("offsets must start at 0, never fall, and end within the ids")
        if edges[-1] < len(ids):  # those beyond the last bag are in none
            end = int(edges[-1])
            is_alike = weights is not None and weights.shape == ids.shape
            ids, weights = ids[:end], weights[:end] if weights is not None and is_alike else weights
    else:
        raise InvalidInputError("bags are ids of two axes, or ids of one axis with offsets")
    if weights is not None and (mode != "sum" or weights.shape != ids.shape):
        raise InvalidInputError("per_sample_weights need the mode 'sum', and the shape of the ids")
    return Feature(ids, Bags(mode, edges, weights), clicks)


def _values_of(given: Any) -> Any:
    if not isinstance(given, torch.Tensor) or not given.is_nested:
        return given
    if given.layout != torch.jagged or given.lengths() is not None:  # type: ignore[attr-defined]
        raise InvalidInputError("nested ids must have the layout torch.jagged, and be contiguous")
    return given.values()
