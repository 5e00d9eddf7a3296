"""Optimizers other than the `TableOptimizer` that hold a table's parameter.

Such an optimizer is given zeros in place of the rows, so it cannot update them. It is given the
real gradient, so that it can clip it.
"""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from shardwell.protocol.errors import InvalidInputError

LEAVE_OUT_TABLES = "Build that optimizer without the embeddings' parameters"
_CLAMPS = {"clamp_", "clamp_min_", "clamp_max_", "clip_", "nan_to_num_"}
_PRODUCTS, _QUOTIENTS = {"mul_", "__imul__"}, {"div_", "__idiv__", "__itruediv__"}
_ADDITIONS = {"add_", "sub_", "__iadd__", "__isub__"}
_WRITES = {*_PRODUCTS, *_QUOTIENTS, *_ADDITIONS, "__setitem__", "__set__"}
_Unguarded = torch._C.DisableTorchFunctionSubclass


class ForeignUse:
    """What other optimizers have done with one table's parameter since the last step or lookup."""

    def __init__(self) -> None:
        self.optimizers: set[torch.optim.Optimizer] = set()  # that have read the gradient
        self.steps = 0  # that they have taken since the table's last one
        self.wants_zeroing = False  # by a `zero_grad` that came before the table's step
        self.has_measured_gradient = self.has_measured_rows = False

    def count_step(self, table: str) -> None:
        """Raise if a loop steps only another optimizer, which leaves the rows as they are."""
        if self.steps:
            raise InvalidInputError(
                f"table {table!r} is not being trained: an optimizer that holds its parameter has "
                "stepped twice, and its TableOptimizer has not. Call the TableOptimizer's step. "
                f"{LEAVE_OUT_TABLES} if the tables are to step less often"
            )
        self.steps += 1

    def forget(self, parameter: torch.Tensor) -> None:
        """Drop the optimizers' state for the parameter, which has the shape of one step's rows."""
        for optimizer in self.optimizers:
            optimizer.state.pop(parameter, None)
        self.optimizers = set()
        self.wants_zeroing = self.has_measured_gradient = self.has_measured_rows = False

    def may_clip_by(self, factor: float) -> bool:
        """Return whether a factor may come from the gradient's size, and from nothing else.

        A trust ratio also depends on the rows, and a rate or a momentum is a setting.
        """
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        settings = [value for value in tree_leaves(groups) if isinstance(value, float)]
        is_setting = any(factor in (value, 1 - value) for value in settings)
        return self.has_measured_gradient and not (self.has_measured_rows or is_setting)

    def guarded(self, grad: torch.Tensor) -> "ForeignGradient":
        guarded_grad = grad.as_subclass(ForeignGradient)
        guarded_grad.use = self
        return guarded_grad


class ForeignGradient(torch.Tensor):
    """A gradient that may be clipped in place, and refuses any other write.

    Many optimizers compute their update in the gradient's memory, which would then be pushed.
    """

    use: ForeignUse

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", "").removeprefix("_foreach_"), kwargs or {}
        is_write = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
        for target in _gradients_in([kwargs.get("out"), args[0] if is_write else None]):
            if not _is_clipping(name, target, tree_leaves(args[1:])):
                raise InvalidInputError(
                    f"another optimizer would change a table's gradient with {name}, before the "
                    f"table's own optimizer has used it. {LEAVE_OUT_TABLES}"
                )
        sources = _gradients_in(args)
        args, kwargs = tree_map_only(cls, _plain, (args, kwargs))
        result = func(*args, **kwargs)
        if sources and type(result) is torch.Tensor and _is_view(result, sources[0]):
            return sources[0].use.guarded(result)
        if not is_write and not name.endswith("_like") and _has_tensor(result):
            for source in sources:
                source.use.has_measured_gradient = True
        return result


def _is_clipping(name: str, grad: ForeignGradient, operands: list[Any]) -> bool:
    """Return whether a write clamps, shrinks all values by their size, or changes nothing."""
    tensors = [operand for operand in operands if isinstance(operand, torch.Tensor)]
    if name == "__set__":  # with which `grad.data *= factor` ends
        return all(_is_view(tensor, grad) for tensor in tensors)
    if name in _ADDITIONS:  # coupled weight decay adds the zeros that stand for the rows
        return bool(tensors) and not any(tensor.any() for tensor in tensors)
    if name not in _PRODUCTS | _QUOTIENTS or any(tensor.numel() != 1 for tensor in tensors):
        return name in _CLAMPS
    numbers = [float(operand) for operand in operands]
    if not all(number == 1 or grad.use.may_clip_by(number) for number in numbers):
        return False
    if name in _QUOTIENTS:
        return not any(number < 1 for number in numbers)
    return not any(number < 0 or number > 1 for number in numbers)


def _gradients_in(values: Any) -> list[ForeignGradient]:
    return [value for value in tree_leaves(values) if isinstance(value, ForeignGradient)]


def _has_tensor(result: Any) -> bool:
    return any(isinstance(value, torch.Tensor) for value in tree_leaves(result))


def _plain(grad: torch.Tensor) -> torch.Tensor:
    with _Unguarded():
        return grad.as_subclass(torch.Tensor)


def _is_view(result: torch.Tensor, grad: torch.Tensor) -> bool:
    with _Unguarded():
        return not result.is_sparse and torch._C._is_alias_of(result, grad)  # type: ignore[attr-defined]  # noqa: SLF001
