"""The deep copy of an offloaded module, which has rows of its own and needs no cluster."""

import functools
from typing import Any

import torch
from torch import nn


class OtherRows(nn.Module):
    """A base for the copy of a module whose table has ids beyond `num_embeddings`.

    They are in `other_ids`, in order, and their rows in `other_values`. An unseen id gives zeros.
    """

    other_ids: torch.Tensor
    other_values: torch.Tensor
    weight: torch.Tensor

    def forward(self, input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        rows, others = len(self.weight), len(self.other_ids)
        places = torch.searchsorted(self.other_ids, input.long().contiguous()).clamp(max=others - 1)
        places = torch.where(self.other_ids[places] == input, places, others)
        numbers = torch.where((input >= 0) & (input < rows), input, rows + places).to(input.dtype)
        zeros = self.weight.new_zeros(1, self.weight.shape[1])
        view = object.__new__(
            nn.EmbeddingBag if isinstance(self, nn.EmbeddingBag) else nn.Embedding
        )
        vars(view).update(vars(self), weight=torch.cat([self.weight, self.other_values, zeros]))
        return view.forward(numbers, *args, **kwargs)  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return new_copy, (self.class_before, True), vars(self)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name in ("other_ids", "other_values"):  # whose number may have changed
            if (saved_tensor := state_dict.get(prefix + name)) is not None:
                tensor = getattr(self, name)
                tensor.data = tensor.new_empty(saved_tensor.shape)
        super()._load_from_state_dict(state_dict, prefix, *rest)


class CopiedEmbedding(OtherRows, nn.Embedding):
    """The copy of an offloaded `nn.Embedding` that has further ids."""


class CopiedEmbeddingBag(OtherRows, nn.EmbeddingBag):
    """The copy of an offloaded `nn.EmbeddingBag` that has further ids."""


class _EqualToStockClass(type):
    """Makes `type(module) == nn.Embedding` hold, by which many initializers choose modules."""

    _stock_class: type

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls._stock_class

    def __hash__(cls) -> int:
        return hash(cls._stock_class)


def new_copy(kind: Any, has_other_rows: bool) -> Any:
    """Return an empty module for the copy of one whose class was `kind` before `offload`."""
    base = CopiedEmbeddingBag if issubclass(kind, nn.EmbeddingBag) else CopiedEmbedding
    return object.__new__(class_with(kind, base) if has_other_rows else kind)


@functools.cache
def class_with(kind: type, base: type) -> Any:
    """Return a class with the name of `kind`, in which `base` takes the place of PyTorch's."""
    if issubclass(base, kind):
        return _EqualToStockClass(kind.__name__, (base,), {"_stock_class": kind})
    return type(kind.__name__, (kind, base), {})
