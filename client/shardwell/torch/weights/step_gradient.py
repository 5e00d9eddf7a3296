"""The gradient of an offloaded module that is too large for a full matrix."""

from typing import Any

import torch

from shardwell.protocol.errors import InvalidInputError
from shardwell.torch.weights.weight import Unguarded

_BY_AXIS = "narrow", "select", "index_select", "index_fill", "index_copy", "index_add", "gather"
_OVER_ALL_ROWS = "mean", "std", "var", "median", "quantile"


class StepGradient(torch.Tensor):
    """A gradient of the step's rows in no set order, which refuses to be indexed by id."""

    has_rows = True  # as its first axis

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", "").strip("_"), kwargs or {}
        grad = args[0] if args and isinstance(args[0], cls) else None
        if grad is not None and _needs_every_row(name, args[1:], kwargs, grad.has_rows):
            raise InvalidInputError(
                "this table is over offload's matrix_bytes_max, so its gradient has only the rows "
                "of this step, in no set order. Raise that, or use the module's output's gradient"
            )
        with Unguarded():
            result = func(*args, **kwargs)
            if grad is None or type(result) is not torch.Tensor or not result.ndim:
                return result
            if result.numel() != grad.numel():
                return result
            # What is computed from each value, such as its size, also lacks the other rows.
            wrapped_result = result.as_subclass(cls)
            wrapped_result.has_rows = grad.has_rows and result.shape == grad.shape
            return wrapped_result

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(torch.Tensor).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


def _needs_every_row(
    name: str, args: tuple[Any, ...], kwargs: dict[str, Any], has_rows: bool
) -> bool:
    if not has_rows:
        return name in _OVER_ALL_ROWS
    if name in ("getitem", "setitem"):
        rows = args[0][0] if isinstance(args[0], tuple) and args[0] else args[0]
        if isinstance(rows, torch.Tensor):
            return rows.dtype is not torch.bool
        return not (rows is Ellipsis or (isinstance(rows, slice) and rows == slice(None)))
    axis = kwargs.get("dim", args[0] if args else None)
    return name in (*_BY_AXIS, *_OVER_ALL_ROWS) and axis not in (1, -1)
