"""A table's gradient, as an optimizer other than its `TableOptimizer` sees it."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from shardwell.protocol.errors import InvalidInputError
from shardwell.torch.weights.weight import Unguarded

LEAVE_OUT_TABLES = "Build that optimizer without the embeddings' parameters"
_CLAMPS = {"clamp_", "clamp_min_", "clamp_max_", "clip_", "nan_to_num_"}
_SCALINGS = {"mul_", "div_", "__imul__", "__idiv__", "__itruediv__"}
_ADDITIONS = {"add_", "sub_", "__iadd__", "__isub__"}


class ForeignGradient(torch.Tensor):
    """A gradient that may be clipped in place, and refuses any other write.

    Many optimizers compute their update in the gradient's memory, which would then be pushed.
    """

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", "").removeprefix("_foreach_"), kwargs or {}
        is_write = name in {*_SCALINGS, *_ADDITIONS, "__setitem__", "__set__"} or (
            name.endswith("_") and not name.endswith("__")
        )
        targets = [kwargs.get("out"), args[0] if is_write else None]
        if any(isinstance(t, cls) for t in tree_leaves(targets)) and not _is_clipping(name, args):
            raise InvalidInputError(
                f"another optimizer would change a table's gradient with {name}, before the "
                f"table's own optimizer has used it. {LEAVE_OUT_TABLES}"
            )
        source = args[0] if args and isinstance(args[0], cls) else None
        args, kwargs = tree_map_only(cls, _plain, (args, kwargs))
        result = func(*args, **kwargs)
        if source is not None and type(result) is torch.Tensor and _is_view(result, args[0]):
            return result.as_subclass(cls)
        return result


def _is_clipping(name: str, args: tuple[Any, ...]) -> bool:
    """Return whether a write clamps, scales all values alike, or leaves them as they are."""
    operands = [value for value in tree_leaves(args[1:]) if isinstance(value, torch.Tensor)]
    if name == "__set__":  # with which `grad.data *= factor` ends
        return all(_is_view(operand, args[0]) for operand in operands)
    if name in _ADDITIONS:  # coupled weight decay adds the zeros that stand for the rows
        return bool(operands) and not any(operand.any() for operand in operands)
    return name in _CLAMPS or (name in _SCALINGS and all(o.numel() == 1 for o in operands))


def _plain(grad: torch.Tensor) -> torch.Tensor:
    with Unguarded():
        return grad.as_subclass(torch.Tensor)


def _is_view(result: torch.Tensor, grad: torch.Tensor) -> bool:
    with Unguarded():
        return not result.is_sparse and torch._C._is_alias_of(result, grad)  # type: ignore[attr-defined]  # noqa: SLF001
