"""A module's settings and the arguments of its call, checked, in the form that a lookup takes."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.requests import Missing
from shardwell.torch.weights.weight import TableWeight


class Settings(NamedTuple):
    """What a lookup needs to know of a module. `missing` is None for the default."""

    weight: TableWeight
    padding_id: int | None
    keeps_padding_row: bool
    missing: Missing | None
    is_training: bool
    max_norm: float | None
    norm_type: float
    scale_grad_by_freq: bool


class Bags(NamedTuple):
    """How a feature's ids are pooled.

    Bag `n` has the flat ids from `edges[n]` up to `edges[n + 1]`.
    """

    mode: str
    edges: NDArray[np.int64] | torch.Tensor  # a tensor only on an accelerator
    weights: torch.Tensor | None


class Feature(NamedTuple):
    """The arguments of one module's call.

    `jagged` is the nested tensor that the ids came in, which their rows are to match.
    """

    ids: Any
    bags: Bags | None = None
    counts: dict[str, Any] | None = None  # its shows and clicks, if they were given
    jagged: torch.Tensor | None = None


def counts_given(shows: Any, clicks: Any) -> dict[str, Any] | None:
    if shows is None and clicks is None:
        return None
    return {"shows": _values_of(shows), "clicks": _values_of(clicks)}


def single(ids: Any, counts: dict[str, Any] | None) -> Feature:
    if not isinstance(ids, torch.Tensor):
        raise InvalidInputError(f"ids must be a tensor, not {type(ids).__name__}")
    if ids.is_nested:
        return Feature(_values_of(ids), None, counts, ids)
    return Feature(ids, None, counts)


def bagged(
    mode: str,
    has_last_offset: bool,
    counts: dict[str, Any] | None,
    ids: Any,
    offsets: torch.Tensor | None = None,
    weights: torch.Tensor | None = None,
) -> Feature:
    """Refuse what `torch.nn.EmbeddingBag` does, since the kernels check nothing."""
    edges: Any
    if not isinstance(ids, torch.Tensor):
        raise InvalidInputError(f"ids must be a tensor, not {type(ids).__name__}")
    if ids.is_nested and ids.ndim == 2 and offsets is None:
        offsets, has_last_offset = ids.offsets(), True  # type: ignore[attr-defined]
        ids, weights = _values_of(ids), _values_of(weights)
    if ids.ndim == 2 and offsets is None:
        edges = np.arange(len(ids) + 1) * ids.shape[1]
    elif ids.ndim == 1 and isinstance(offsets, torch.Tensor) and offsets.ndim == 1:
        if offsets.is_floating_point():
            raise InvalidInputError(f"offsets must be integers, not {offsets.dtype}")
        if not offsets.is_cpu:  # PyTorch checks them there, and fetching them would be a wait
            end = [] if has_last_offset else [offsets.new_full((1,), len(ids))]
            edges = torch.cat([offsets, *end]).long()
        elif (end_at := (edges := _edges(offsets, has_last_offset, len(ids)))[-1]) < len(ids):
            # The ids beyond the last bag are in none.
            is_alike = weights is not None and weights.shape == ids.shape
            weights = weights[:end_at] if weights is not None and is_alike else weights
            ids = ids[:end_at]
    else:
        raise InvalidInputError("bags are ids of two axes, or ids of one axis with offsets")
    if weights is not None and (mode != "sum" or weights.shape != ids.shape):
        raise InvalidInputError("per_sample_weights need the mode 'sum', and the shape of the ids")
    return Feature(ids, Bags(mode, edges, weights), counts)


def _edges(offsets: torch.Tensor, has_last_offset: bool, ids: int) -> NDArray[np.int64]:
    edges = np.array(offsets.numpy(), np.int64)
    edges = edges if has_last_offset else np.append(edges, ids)
    is_ordered = edges.size > 0 and not (edges[1:] < edges[:-1]).any()
    if not is_ordered or edges[-1] > ids or (offsets.numel() and edges[0]):
        raise InvalidInputError("offsets must start at 0, never fall, and end within the ids")
    return edges


def _values_of(argument: Any) -> Any:
    if not isinstance(argument, torch.Tensor) or not argument.is_nested:
        return argument
    if argument.layout != torch.jagged or argument.lengths() is not None:  # type: ignore[attr-defined]
        raise InvalidInputError("nested ids must have the layout torch.jagged, and be contiguous")
    return argument.values()
