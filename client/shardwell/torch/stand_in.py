"""An anchor's `grad`. PyTorch's tools see only parameters, so through this they reach the rows.

It has the anchor's shape. Any call on it is made on the rows' gradient instead, so clipping,
unscaling, zeroing and logging work as on an `nn.Embedding`, and cost nothing unless they are used.
"""

import threading
import warnings
from collections.abc import Callable
from copy import deepcopy
from typing import Any, Self

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from shardwell.protocol.errors import InvalidInputError
from shardwell.torch.gradients import NORM_TYPES, RowGradient

# These are about the tensor itself, and not its values.
_OWN = {"__get__", "__set__", "__hash__", "__len__", "__repr__", "__format__", "requires_grad_"}
_OWN |= {"detach_", "dim", "size", "numel", "stride", "is_floating_point", "is_complex", "type"}
_OWN |= {"is_contiguous", "element_size", "data_ptr", "untyped_storage", "get_device"}
_UNSCALING = "amp_foreach_non_finite_check_and_unscale"
_SCALINGS = {"mul", "multiply", "div", "divide", "true_divide", "__imul", "__itruediv", _UNSCALING}
# Like scalings, these leave a zero as it is, so the rows without a gradient need not be there.
_CLAMPS = {"clamp", "clip", "clamp_min", "clamp_max", "nan_to_num", "neg", "sign"}
_NORMS = {"norm", "linalg_norm", "linalg_vector_norm", "_foreach_norm"}
# A 2-norm serves these as well as the values do, since squares are taken to be summed.
_TRUE_OF_NORM = _NORMS | {"isfinite", "isnan", "isinf", "pow", "__pow__", "square"}
# These take a row's place for its id.
_PICKS = {"__getitem__", "select", "narrow", "index_select"}
# These count the zeros of the rows that were not used.
_STATISTICS = {"mean", "std", "var", "std_mean", "var_mean", "median", "quantile", "histc"}
_ELEMENTWISE = {"abs", "pow", "__pow__", "square", "view", "reshape", "flatten", "detach"}
_CONVERSIONS = {"to", "cpu", "cuda", "float", "double", "contiguous"}


class _InOptimizer(threading.local):
    """Another optimizer's step treats the anchor as the small parameter that it seems."""

    is_stepping = False


other_optimizer = _InOptimizer()


class StandIn(torch.Tensor):
    """It serves until the anchor's grad is set to None, so that one kept beyond that is known."""

    _source: RowGradient
    drops: int
    table: str

    @classmethod
    def of(cls, zeros: torch.Tensor, gradient: RowGradient, table: str) -> Self:
        stand_in: Self = torch.Tensor._make_subclass(cls, zeros)  # noqa: SLF001
        stand_in._source, stand_in.drops, stand_in.table = gradient, gradient.drops, table
        return stand_in

    @property
    def gradient(self) -> RowGradient:
        """An empty one if its own is gone, so that nothing done to it reaches a later one."""
        return deepcopy(self._source) if self.warn_if_gone() else self._source

    def warn_if_gone(self) -> bool:
        if is_gone := self.drops != self._source.drops:
            warnings.warn(
                f"a gradient of table {self.table!r} was kept beyond zero_grad, and has lost its "
                "values. Take its norm before that, or let the backward passes add up",
                stacklevel=1,
            )
        return is_gone

    def check_after_backward(self) -> None:
        warn_if_graph_is_made(self.table)
        if self._version:  # autograd adds to it only if the loss has used the anchor's own value
            remedy = "For a penalty on rows, use the module's output or the table's weight_decay"
            warn_of_anchor(self.table, "is a part of the loss", remedy)

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(
        cls, func: Callable[..., Any], _: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            is_data = name in ("__get__", "__set__") and func.__self__ is torch.Tensor.data  # type: ignore[attr-defined]
            if is_data and args[-1] is not args[0]:
                raise _unsupported(args[0], "setting `data`")
            if is_data or name == "detach":
                return args[0]
            if name in _OWN or other_optimizer.is_stepping:
                return func(*args, **kwargs)
            if name in _CONVERSIONS and (moved := func(*args, **kwargs)) is args[0]:
                return moved
            if name == "all_reduce":
                return _all_reduce(func, *args, **kwargs)
            if _is_in_place(name) and (ours := _stand_ins(args[0])):
                return _change(func, name, ours, args, kwargs)
            if isinstance(kwargs.get("out"), StandIn):
                raise _unsupported(kwargs["out"], f"{name}(out=)")
            first = args[0] if args else None
            if name in _PICKS and isinstance(first, StandIn) and _picks_rows(name, args, kwargs):
                _warn_of_used_rows(first, "a row's place in it is not its id")
            order = _order_of(args, kwargs) if name in _NORMS else 2
            args, kwargs = tree_map_only(
                StandIn, lambda each: _read(each, name, order), (args, kwargs)
            )
            return _watched(func(*args, **kwargs), name, first, args[0] if args else None)


class _UsedRows(torch.Tensor):
    """A view of a stand-in, or what was worked out from one element by element."""

    table: str
    is_view: bool

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(
        cls, func: Callable[..., Any], kinds: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if StandIn in kinds:
            return NotImplemented
        with torch._C.DisableTorchFunctionSubclass():
            name, first = getattr(func, "__name__", ""), args[0] if args else None
            rows = first if isinstance(first, _UsedRows) and first.is_view else None
            kwargs, may_add = kwargs or {}, _is_in_place(name) and _verb_of(name) not in _SCALINGS
            if rows is not None and may_add and _changes_zeros(func, [rows], args, kwargs):
                _warn_of_used_rows(rows, f"{name} does not reach the others")
            return _watched(func(*args, **kwargs), name, first, rows)

    def __format__(self, spec: str) -> str:
        return format(self.as_subclass(torch.Tensor), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(torch.Tensor).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, _: object) -> torch.Tensor:
        return self.clone()


def _watched(result: Any, name: str, source: object, rows: Any) -> Any:
    """`rows` are the gradient's own, if `source` stands for those or is a view of them."""
    if isinstance(source, StandIn | _UsedRows):
        is_view = isinstance(result, torch.Tensor) and rows is not None and _overlap(result, rows)
        if name in _STATISTICS:
            _warn_of_used_rows(source, f"its {name} lacks the others' zeros")
        elif name in _ELEMENTWISE or is_view:
            result = result.as_subclass(_UsedRows)
            result.table, result.is_view = source.table, is_view
    return result


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    return not first.is_sparse and first.untyped_storage() is second.untyped_storage()


def _changes_zeros(
    func: Callable[..., Any], rows: list[torch.Tensor], args: tuple[Any, ...], kwargs: Any
) -> bool:
    """An in-place call is tried on zeros, which are what the rows that were not used would have."""
    zeros = list(map(torch.zeros_like, rows))
    func(zeros if isinstance(args[0], list | tuple) else zeros[0], *args[1:], **kwargs)
    return any(each.any() for each in zeros)


def _verb_of(name: str) -> str:
    verb = name.removeprefix("_foreach_").rstrip("_")
    return _UNSCALING if verb.endswith(_UNSCALING) else verb


def _warn_of_used_rows(gradient: StandIn | _UsedRows, outcome: str) -> None:
    warnings.warn(
        f"the gradient of table {gradient.table!r} has only the rows that were used, so {outcome}. "
        "Use only sums, norms, scaling and clamping, or leave out its anchor",
        stacklevel=1,
    )


def _picks_rows(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if name != "__getitem__":
        return (args[1] if len(args) > 1 else kwargs.get("dim")) in (0, -2)
    index = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
    if isinstance(index, torch.Tensor):  # a mask of elements is made from the gradient itself
        return index.dtype != torch.bool
    is_all = isinstance(index, slice) and index == slice(None)
    return not (is_all or index is None or index is ...)


def warn_if_graph_is_made(table: str) -> None:
    """For the end of a backward pass, where gradients are enabled only with `create_graph`."""
    if torch.is_grad_enabled():
        warnings.warn(
            f"create_graph gives the gradient of table {table!r} no graph, so second derivatives "
            "lack its part. Use torch.autograd.grad by the module's output",
            stacklevel=1,
        )


def _is_in_place(name: str) -> bool:
    is_operator = name.startswith("__i") and name not in ("__iter__", "__int__", "__index__")
    return is_operator or name == "__setitem__" or (name.endswith("_") and name[-2:] != "__")


def _stand_ins(target: object) -> list[StandIn]:
    return [each for each in _listed(target) if isinstance(each, StandIn)]


def _listed(target: Any) -> list[Any]:
    return list(target) if isinstance(target, list | tuple) else [target]


def _order_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> float:
    order = args[1] if len(args) > 1 else kwargs.get("ord", kwargs.get("p"))
    return 2 if order is None or order == "fro" else float(order)


def _read(stand_in: StandIn, name: str, order: float) -> torch.Tensor:
    gradient = stand_in.gradient
    if gradient.is_zeroed:
        return stand_in.new_zeros(1)
    if not gradient.is_spread:
        return gradient.lend(stand_in)
    if gradient.norms is None or order not in NORM_TYPES:
        raise InvalidInputError(
            f"the gradient of table {stand_in.table!r} is spread over the ranks, which know only "
            "its norms of type 1, 2 and inf, until it is clamped. Use the TableOptimizer's "
            "clip_grad_norm_, on every rank"
        )
    if name not in _TRUE_OF_NORM:
        warnings.warn(
            f"the gradient of table {stand_in.table!r} is spread over the ranks, so {name} gets "
            "its 2-norm in place of its values. Use only norm, or leave out its anchor",
            stacklevel=1,
        )
    return gradient.norms[NORM_TYPES.index(order), None].to(stand_in.device)


def _change(
    func: Callable[..., Any], name: str, ours: list[StandIn], args: tuple[Any, ...], kwargs: Any
) -> Any:
    verb, (target, *rest) = _verb_of(name), args
    if verb == "zero" or (verb == "fill" and rest == [0]):
        for each in ours:
            each.gradient.is_zeroed = True
        return func(*args, **kwargs)
    if verb not in _SCALINGS | _CLAMPS:
        raise _unsupported(ours[0], name)
    # An anchor may be in two optimizers, but its rows are unscaled once.
    is_unscaling = verb == _UNSCALING and float(rest[1]) != 1

    def in_place_of(each: torch.Tensor, *, norms: bool) -> torch.Tensor:
        if not isinstance(each, StandIn):
            return each.new_zeros(1) if norms else each
        gradient = each.gradient
        if norms and gradient.norms is not None:
            gradient.norms = gradient.norms.to(each.device)
        own = gradient.norms if norms else gradient.lend(each)
        if own is None or gradient.is_zeroed:
            return each.new_zeros(1)
        return own.clone() if is_unscaling and gradient.is_unscaled else own

    if verb in _CLAMPS:
        rows = [in_place_of(each, norms=False) for each in _listed(target)]
        if _changes_zeros(func, rows, args, kwargs):
            raise _unsupported(ours[0], f"{name}, which would change a zero,")
    for norms in (False, True) if verb in _SCALINGS else (False,):
        if not norms or any(each.gradient.norms is not None for each in ours):
            real = [in_place_of(each, norms=norms) for each in _listed(target)]
            func(real if isinstance(target, list | tuple) else real[0], *rest, **kwargs)
    for each in ours:
        gradient = each.gradient
        gradient.is_unscaled |= is_unscaling
        gradient.changes += verb != _UNSCALING
        if gradient.norms is not None:
            gradient.norms = gradient.norms.abs() if verb in _SCALINGS else None
    return None if isinstance(target, list | tuple) else target


def _all_reduce(func: Callable[..., Any], tensor: StandIn, *args: Any, **kwargs: Any) -> Any:
    """The step takes the mean over the ranks, so a sum only has to multiply."""
    operation = args[0] if args else kwargs.get("op", dist.ReduceOp.SUM)
    if operation == dist.ReduceOp.SUM:
        group = args[1] if len(args) > 1 else kwargs.get("group")
        _change(torch.Tensor.mul_, "mul_", [tensor], (tensor, dist.get_world_size(group)), {})
    elif operation != dist.ReduceOp.AVG:
        raise _unsupported(tensor, "all_reduce")
    return func(tensor.new_zeros(1), *args, **kwargs)


def _unsupported(stand_in: StandIn, what: str) -> InvalidInputError:
    return InvalidInputError(
        f"{what} cannot be done to the gradient of table {stand_in.table!r}, which has only the "
        "rows that were used. It can be scaled, clamped and zeroed. Else leave out its anchor"
    )


def warn_of_anchor(table: str, fact: str, remedy: str) -> None:
    warnings.warn(
        f"the anchor of table {table!r} {fact}, which does not reach the rows. {remedy}",
        stacklevel=1,
    )
