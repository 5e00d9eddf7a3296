"""`Embedding` and `EmbeddingBag`: forward pulls, and backward keeps gradients for the step."""

from typing import Any, Literal

import torch

from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.requests import Missing
from shardwell.torch import features
from shardwell.torch.embed import embed
from shardwell.torch.lookups import Lineup
from shardwell.torch.table_module import SparseHandle, TableModule
from shardwell.torch.tracing import outside_graphs, refuse_tracing


class Embedding(TableModule):
    """As `torch.nn.Embedding`, for any int64 id. `padding_idx` is an id, which gives zeros.

    With `missing="zeros"`, so does an id that has no row yet, in place of its first value.
    """

    def __init__(
        self, table: SparseHandle, padding_idx: int | None = None, *, missing: Missing = "initial"
    ) -> None:
        super().__init__(table, padding_idx, missing)
        self.register_buffer("padding_row", None)  # of given weights, if it is not zeros

    def keep_padding_row(self) -> None:
        if self.padding_key is not None:
            row = torch.from_numpy(self.plain_table.pull([self.padding_key], missing="zeros")[0])
            self.padding_row = row.to(self.anchor) if row.any() else None

    @outside_graphs
    def forward(self, input: torch.Tensor, *, clicks: Any = None) -> torch.Tensor:
        """The ids' rows. `clicks`, with the axes of the ids, are for a table that counts them."""
        refuse_tracing()
        return _alone(self, features.single(input, clicks))

    def feature(self, given: Any, clicks: Any) -> features.Feature:
        return features.single(given, clicks)


class EmbeddingBag(TableModule):
    """As `torch.nn.EmbeddingBag`, for any int64 id. `padding_idx` is an id, which is left out."""

    def __init__(
        self,
        table: SparseHandle,
        mode: Literal["sum", "mean", "max"] = "mean",
        *,
        padding_idx: int | None = None,
        include_last_offset: bool = False,
        missing: Missing = "initial",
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
        clicks: Any = None,
    ) -> torch.Tensor:
        """Each bag's pooled rows. `clicks` are as for `Embedding`."""
        refuse_tracing()
        return _alone(self, self.feature((input, offsets, per_sample_weights), clicks))

    def feature(self, given: Any, clicks: Any) -> features.Feature:
        arguments = given if isinstance(given, tuple | list) else (given,)
        if not 1 <= len(arguments) <= 3:
            raise InvalidInputError("a bag takes ids, or a tuple of ids, offsets and weights")
        return features.bagged(self.mode, self.include_last_offset, *arguments, clicks=clicks)  # type: ignore[misc]


def _alone(module: TableModule, feature: features.Feature) -> torch.Tensor:
    slot = module.slot
    if slot.lineup is None:
        slot.lineup = Lineup([module])
    output: torch.Tensor = embed(slot.lineup, [feature], joined=False)[0]
    return output
