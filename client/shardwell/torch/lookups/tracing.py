"""A lookup goes to the cluster, so no graph can hold one."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.fx._symbolic_trace import is_fx_symbolic_tracing

from shardwell.protocol.errors import InvalidInputError

F = TypeVar("F", bound=Callable[..., Any])
_MAKE_FX = torch._C._TorchDispatchModeKey.PROXY  # noqa: SLF001
TRACING_REFUSAL = (
    "a module whose rows are in a table cannot be traced or exported, since the result would hold "
    "only the example's rows. Use shardwell.torch.materialize first"
)


def outside_graphs(forward: F) -> F:
    """Have `torch.compile` break its graph here. Where it may not, its error quotes the reason."""
    return cast(F, torch.compiler.disable(forward, reason=TRACING_REFUSAL))  # type: ignore[no-untyped-call]


def refuse_tracing() -> None:
    if (
        torch._C._is_tracing()  # noqa: SLF001
        or torch.compiler.is_exporting()
        or is_fx_symbolic_tracing()
        or torch._C._get_dispatch_mode(_MAKE_FX) is not None  # noqa: SLF001
    ):
        raise InvalidInputError(TRACING_REFUSAL)
    if torch._C._are_functorch_transforms_active():  # noqa: SLF001
        raise InvalidInputError(
            "torch.func cannot transform a module whose rows are in a table. Call it outside, "
            "and pass its output in; or use shardwell.torch.materialize first"
        )
