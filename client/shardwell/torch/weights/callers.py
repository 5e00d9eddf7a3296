"""Finds out from the stack which code is using a table's parameter.

PyTorch has no hook that tells another optimizer, clipping and user code apart, and each of them
must see the parameter differently.
"""

import inspect
import sys
from types import FrameType
from typing import Any

from torch.optim import Optimizer

_DISPATCHERS = {"torch._dynamo.eval_frame", "torch.overrides", "torch._tensor"}
_DISPATCHERS |= {"shardwell.torch.weights.parameter", "shardwell.torch.weights.foreign_optimizers"}
_DECORATORS = {"torch.utils._contextlib"}  # such as `torch.no_grad()`
_OPTIMIZER_METHODS = {"step", "zero_grad", "__init__", "load_state_dict"}


def calling_frame() -> FrameType:
    """Return the frame that uses the parameter, beyond any that only dispatch the call."""
    frame = sys._getframe(1)  # noqa: SLF001
    while frame.f_back is not None and (
        module_of(frame) in _DISPATCHERS or frame.f_code.co_name.endswith(("comp>", "<genexpr>"))
    ):
        frame = frame.f_back
    return frame


def foreign_optimizer(caller: FrameType) -> FrameType | None:
    """Return the method of another optimizer that the caller is, or is a helper of.

    An optimizer that wraps a `TableOptimizer` has its groups, and is ordinary user code.
    """
    frame: FrameType | None = caller
    callees = []
    while frame is not None and _is_in_library_of(caller, frame):
        if _is_optimizer_method(frame):
            variables = frame.f_locals
            if _code_of(variables.get("closure")) in callees:
                return None  # a closure is the user's training code
            # A wrapper that is being built may have the `TableOptimizer` only as an argument.
            return None if any(map(_has_tables, variables.values())) else frame
        callees.append(frame.f_code)
        frame = frame.f_back
    return None


def _is_in_library_of(caller: FrameType, frame: FrameType) -> bool:
    """Return whether the frame is in the caller's package, or only passes a call on."""
    caller_module, module = module_of(caller), module_of(frame)
    if module == caller_module or module in _DISPATCHERS or module in _DECORATORS:
        return True
    package = caller_module.partition(".")[0]
    return package != "torch" and package == module.partition(".")[0]


def _is_optimizer_method(frame: FrameType) -> bool:
    """Test the frame's names first, since reading its variables keeps them all alive."""
    code = frame.f_code
    owner = frame.f_globals.get(code.co_qualname.partition(".")[0])
    is_possible = code.co_name in _OPTIMIZER_METHODS or (
        isinstance(owner, type) and issubclass(owner, Optimizer)
    )
    return is_possible and isinstance(frame.f_locals.get("self"), Optimizer)


def _code_of(function: Any) -> object:
    function = inspect.unwrap(function)
    return getattr(getattr(function, "func", function), "__code__", None)  # or a `partial`'s


def _has_tables(value: object) -> bool:
    groups = getattr(value, "param_groups", None) if isinstance(value, Optimizer) else None
    return bool(groups and "table" in groups[0])


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
