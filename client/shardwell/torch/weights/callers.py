"""Finds out from the stack which code is using a table's parameter.

PyTorch has no hook that tells another optimizer, clipping and user code apart, and each of them
must see the parameter differently.
"""

import sys
from types import FrameType

from torch.optim import Optimizer

_DISPATCHERS = {"torch._dynamo.eval_frame", "torch.overrides", "torch._tensor"}
_DISPATCHERS |= {"shardwell.torch.weights.parameter"}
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
    while frame is not None and module_of(frame) in (module_of(caller), *_DISPATCHERS):
        if frame.f_code.co_name in _OPTIMIZER_METHODS:
            if isinstance(optimizer := frame.f_locals.get("self"), Optimizer):
                groups = getattr(optimizer, "param_groups", None)
                return None if groups and "table" in groups[0] else frame
        elif frame.f_code.co_name == "closure":
            break
        frame = frame.f_back
    return None


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
