"""`Embedding` and `EmbeddingBag`: forward pulls rows, and backward keeps their gradient."""

from typing import Any, Literal

import torch

from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.requests import Missing
from shardwell.torch.lookups import features
from shardwell.torch.lookups.tracing import outside_graphs
from shardwell.torch.modules.base import TableModule
from shardwell.torch.weights.weight import SparseHandle


class Embedding(TableModule):
    """A `torch.nn.Embedding` for any int64 id. `padding_idx` is an id, which gives zeros.

    An id that has no row yet gives its initial value, or zeros when a trainable module is in eval
    mode and no gradients are recorded. `missing` chooses one of the two for every call.
    """

    def __init__(
        self, table: SparseHandle, padding_idx: int | None = None, *, missing: Missing | None = None
    ) -> None:
        super().__init__(table, padding_idx, missing)

    def keep_padding_row(self) -> None:
        self.keeps_padding_row = True

    @outside_graphs
    def forward(
        self, input: torch.Tensor, *, shows: Any = None, clicks: Any = None
    ) -> torch.Tensor:
        """Return the ids' rows. `shows` and `clicks` are for a table with counts, as in a push."""
        return self.look_up((input,), shows, clicks)

    def feature(self, arguments: Any, counts: dict[str, Any] | None) -> features.Feature:
        is_call = type(arguments) is tuple and len(arguments) == 1
        return features.single(arguments[0] if is_call else arguments, counts)


class EmbeddingBag(TableModule):
    """A `torch.nn.EmbeddingBag` for any int64 id. `padding_idx` is an id, which is left out."""

    def __init__(
        self,
        table: SparseHandle,
        mode: Literal["sum", "mean", "max"] = "mean",
        *,
        padding_idx: int | None = None,
        include_last_offset: bool = False,
        missing: Missing | None = None,
    ) -> None:
        super().__init__(table, padding_idx, missing)
        if mode not in ("sum", "mean", "max"):
            raise InvalidInputError(f"mode must be 'sum', 'mean' or 'max', not {mode!r}")
        self.mode = mode
        self.include_last_offset = include_last_offset

    @outside_graphs
    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
        *,
        shows: Any = None,
        clicks: Any = None,
    ) -> torch.Tensor:
        """Return each bag's pooled rows. `shows` and `clicks` are as for `Embedding`."""
        count = 3 if per_sample_weights is not None else 1 if offsets is None else 2
        return self.look_up((input, offsets, per_sample_weights)[:count], shows, clicks)

    def feature(self, arguments: Any, counts: dict[str, Any] | None) -> features.Feature:
        arguments = arguments if isinstance(arguments, tuple | list) else (arguments,)
        if not 1 <= len(arguments) <= 3:
            raise InvalidInputError("a bag takes ids, or a tuple of ids, offsets and weights")
        return features.bagged(self.mode, self.include_last_offset, counts, *arguments)
