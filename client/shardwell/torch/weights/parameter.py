"""The class of a table's parameter, which notices when it is used as the full matrix.

Any use of its values makes it the full matrix first, or raises if there can be none. So no code
ever takes the rows of one step for the weight of an `nn.Embedding`.
"""

from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from shardwell.protocol.errors import InvalidInputError
from shardwell.torch.weights.callers import calling_frame, foreign_optimizer, module_of
from shardwell.torch.weights.step_gradient import StepGradient
from shardwell.torch.weights.weight import TableWeight, Unguarded, unguarded

_STEPS_KEPT = 2
# These say nothing about the rows.
_METADATA = {"device", "dtype", "layout", "element_size", "itemsize", "get_device", "names"}
_METADATA |= {"requires_grad", "requires_grad_", "grad_fn", "grad_dtype", "retain_grad"}
_METADATA |= {"ndim", "dim", "ndimension", "retains_grad", "_version", "_base", "_cdata", "__dir__"}
_METADATA |= {"_backward_hooks", "_post_accumulate_grad_hooks", "_has_compatible_shallow_copy_type"}
_SHAPE = frozenset(["shape", "size", "numel", "nelement", "nbytes", "__len__"])
_CLIPPING = "torch.nn.utils.clip_grad"
# PyTorch's tools in these modules treat all rows of a gradient alike, and leave zeros as they are.
_ROW_WISE_TOOLS = _CLIPPING, "torch.amp.", "torch.distributed.checkpoint."


class TableParameter(torch.nn.Parameter):
    """The parameter of a `TableWeight`, which intercepts every operation on it."""

    table_weight: TableWeight

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        is_setter = name == "__set__"
        if is_setter or name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        if name in _METADATA or name.startswith(("is_", "new_")):
            with Unguarded():
                return func(*args, **kwargs)
        if func is torch.autograd.grad:
            return _autograd_grad(*args, **kwargs)
        if func is torch.autograd.backward:
            return _autograd_backward(*args, **kwargs)
        caller = calling_frame()
        optimizer = None if module_of(caller) == _CLIPPING else foreign_optimizer(caller)
        with Unguarded():
            if name in ("grad", "_grad"):
                weight = args[0].table_weight
                if not is_setter and len(args) == 1:
                    return _get_grad(weight, caller, optimizer)
                if optimizer is not None:
                    return _set_foreign_grad(weight, args[1])
                return _set_grad(weight, args[1])
            if optimizer is not None:
                # The shards update the rows, so another optimizer is given zeros to work on.
                for weight in _weights_in(args) if "norm" in name else ():
                    weight.foreign_use.has_measured_rows = True
                args, kwargs = tree_map_only(TableParameter, torch.zeros_like, (args, kwargs))
                return func(*args, **kwargs)
            if name in _SHAPE and (rows := args[0].table_weight.num_embeddings) is not None:
                full_shape = torch.empty(rows, args[0].shape[1], dtype=args[0].dtype, device="meta")
                return func(full_shape, *args[1:], **kwargs)
            if name == "equal" and (answer := _equal_by_identity(*args)) is not None:
                return answer
            if name.endswith("_like") and module_of(caller).startswith(_ROW_WISE_TOOLS):
                for weight in _weights_in(args):
                    _expand_if_possible(weight)
                return func(*args, **kwargs)
            result = _use(func, name, args, kwargs)
            if name == "detach" and module_of(caller) == "torch.nn.parameter":
                result.__class__ = cls  # `nn.Parameter(weight)` insists on that until it is done
            return result

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        """Intercept this too, since PyTorch does not pass it through `__torch_function__`."""
        return self.__torch_function__(torch.Tensor.set_, (), (self, *args), kwargs)

    @property
    def _is_param(self) -> bool:
        return True

    @_is_param.setter
    def _is_param(self, _: bool) -> None:
        """Become the plain result of `nn.Parameter(weight)`, which sets this when it is done."""
        self.__class__ = torch.nn.Parameter  # type: ignore[assignment]

    def register_hook(self, hook: Callable[[torch.Tensor], Any]) -> Any:
        _expand_if_possible(self.table_weight)
        with Unguarded():
            return super().register_hook(_skipping_none(hook))  # type: ignore[no-untyped-call]

    def register_post_accumulate_grad_hook(self, hook: Callable[[torch.Tensor], None]) -> Any:
        _expand_if_possible(self.table_weight)
        with Unguarded():
            return super().register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.nn.Parameter:
        return torch.nn.Parameter(self.detach().clone(), self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return torch.nn.Parameter(self.detach(), self.requires_grad).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Parameter of table {self.table_weight.name!r}"


@unguarded
def guard(weight: TableWeight) -> None:
    """Make the weight's parameter a `TableParameter` in place, so that all its holders have one."""
    parameter: Any = weight.parameter
    parameter.__class__, parameter.table_weight = TableParameter, weight
    hooks = parameter._backward_hooks or {}  # noqa: SLF001
    hooks.update({key: _skipping_none(hook) for key, hook in hooks.items()})
    if weight.matrix is not None:
        weight.matrix.values = parameter.data


def overlaps(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Return whether one contiguous tensor has any of the other's memory."""
    if first.layout is not torch.strided or second.layout is not torch.strided:
        return False
    if not torch._C._is_alias_of(first, second):  # type: ignore[attr-defined]  # noqa: SLF001
        return False
    starts = first.data_ptr(), second.data_ptr()
    return max(starts) < min(starts[0] + first.nbytes, starts[1] + second.nbytes) and all(starts)


def _use(func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    needs_values = not (name in _SHAPE or name.endswith("_like"))
    # A tensor such as that in `x.to(weight)` only lends its shape, dtype or device.
    is_model = name in ("to", "type_as", "view_as", "reshape_as", "expand_as")
    weights = [
        weight
        for weight in _weights_in((*args, *kwargs.values()))
        if weight.has_matrix_room
        or (name.endswith("_like") and weight.num_embeddings is not None)
        or (needs_values and (not is_model or args[0] is weight.parameter))
    ]
    matrices = [weight.expand() for weight in weights]
    result = func(*args, **kwargs)
    for weight, matrix in zip(weights, matrices, strict=True):
        if name in ("data", "set_") and len(args) > 1:
            _adopt_data(weight, matrix.values)
        elif torch.is_grad_enabled() and weight.parameter.requires_grad:
            outputs = result if isinstance(result, list | tuple) else [result]
            if any(getattr(output, "grad_fn", None) for output in outputs):
                matrix.steps_kept = _STEPS_KEPT
    return result


def _equal_by_identity(first: torch.Tensor, second: torch.Tensor) -> bool | None:
    """Answer tools that look for a parameter among others with `equal`, as Lightning's do."""
    has_values = all(weight.has_matrix_room for weight in _weights_in((first, second)))
    is_pair = isinstance(first, torch.nn.Parameter) and isinstance(second, torch.nn.Parameter)
    return first is second if first is second or (is_pair and not has_values) else None


def _adopt_data(weight: TableWeight, old_values: torch.Tensor) -> None:
    assert weight.matrix is not None
    others = [other.parameter for other in weight.queue.write_backs if other is not weight]
    if weight.parameter.shape != old_values.shape:
        cause = "cannot change its shape. Resize it before offload"
    elif any(overlaps(weight.parameter, other) for other in others):
        cause = "cannot share another table's memory. Assign the weight itself, or a clone"
    else:
        weight.matrix.values = weight.parameter.data
        return
    weight.parameter.data = old_values
    raise InvalidInputError(f"the weight of table {weight.name!r} {cause}")


def _get_grad(weight: TableWeight, caller: FrameType, optimizer: FrameType | None) -> Any:
    if optimizer is not None and _hides_gradient(weight, optimizer):
        return None
    if caller.f_code.co_name == "zero_grad":
        weight.slots.zero()
        return weight.parameter.grad
    module = module_of(caller)
    if weight.trainer is not None:
        scaled_optimizer = caller.f_locals.get("optimizer") if "grad_scaler" in module else None
        if scaled_optimizer is not None and "table" not in scaled_optimizer.param_groups[0]:
            return None  # it is unscaled with its own optimizer, and must not be twice
        if scaled_optimizer is not None:
            weight.foreign_use.steps = 0  # the scaler may now skip the table's step alone
        weight.trainer.before_gradient_read()
        if module == _CLIPPING:
            return weight.trainer.gradient_to_clip(weight)
    if optimizer is not None and (grad := weight.parameter.grad) is not None:
        return weight.foreign_use.guarded(grad)
    if not module.startswith(_ROW_WISE_TOOLS) and weight.parameter.grad is not None:
        _expose(weight)
        if weight.matrix is None and weight.num_embeddings is not None:
            return weight.parameter.grad.as_subclass(StepGradient)
    return weight.parameter.grad


def _set_grad(weight: TableWeight, grad: torch.Tensor | None) -> None:
    if grad is None:
        weight.zero_grad()
    elif grad is not weight.parameter.grad:
        if weight.has_matrix_room:
            _expose(weight)
        elif not weight.slots.is_exposed and grad.any():
            raise InvalidInputError(
                f"the gradient of table {weight.name!r} has the rows of one step in no set order, "
                "so it can only be given one that was computed from this step's"
            )
        if weight.is_gradient_stale:
            weight.zero_grad()
        weight.parameter.grad = (
            grad.as_subclass(torch.Tensor) if type(grad) is StepGradient else grad
        )


def _set_foreign_grad(weight: TableWeight, grad: torch.Tensor | None) -> None:
    """Take a gradient from another optimizer, which has computed it from the one that it read."""
    if grad is None:
        weight.zero_grad_for_foreign_optimizer()
    else:
        weight.parameter.grad = grad.as_subclass(torch.Tensor)


def _expose(weight: TableWeight) -> None:
    """Prepare the gradient for code that may do anything with it."""
    if weight.has_matrix_room:
        weight.expand().steps_kept = _STEPS_KEPT
    else:
        weight.slots.is_exposed = True


def _hides_gradient(weight: TableWeight, frame: FrameType) -> bool:
    """Note a read by another optimizer. PyTorch's own then pass over a parameter with no grad."""
    if frame.f_code.co_name == "zero_grad":
        weight.zero_grad_for_foreign_optimizer()
        return True
    if weight.parameter.grad is not None:
        weight.require_trainer()
        weight.foreign_use.optimizers.add(frame.f_locals["self"])
    return module_of(frame).startswith("torch.optim.")


def _autograd_grad(outputs: Any, inputs: Any, **options: Any) -> tuple[torch.Tensor | None, ...]:
    """Do as `torch.autograd.grad`, and include lookups from before a parameter changed shape."""
    weights = list(dict.fromkeys(_weights_in(inputs)))
    allows_unused, materializes = options.pop("allow_unused"), options.pop("materialize_grads")
    with Unguarded():
        for weight in weights:
            _expose(weight)
            weight.collected = []
        try:
            edges = [edge for weight in weights for edge in weight.old_edges]
            grads = torch.autograd.grad(outputs, [*inputs, *edges], allow_unused=True, **options)
            totals = []
            for tensor, grad in zip(inputs, grads, strict=False):
                parts = [] if grad is None else [grad]
                if isinstance(tensor, TableParameter):
                    parts += tensor.table_weight.collected or []
                if not parts and not allows_unused:
                    raise RuntimeError("an input was not used in the graph: set allow_unused=True")
                parts = parts or ([torch.zeros_like(tensor)] if materializes else [])
                totals.append(sum(parts[1:], parts[0]) if parts else None)
            return tuple(totals)
        finally:
            for weight in weights:
                weight.collected = None


def _autograd_backward(outputs: Any, *, inputs: Any = None, **options: Any) -> None:
    """Do as `torch.autograd.backward`, and include those lookups likewise."""
    weights = list(_weights_in(inputs or ()))
    with Unguarded():
        try:
            for weight in weights:
                weight.is_input = True
                inputs = (*inputs, *weight.old_edges)
            torch.autograd.backward(outputs, inputs=inputs, **options)
        finally:
            for weight in weights:
                weight.is_input = False


def _expand_if_possible(weight: TableWeight) -> None:
    if weight.has_matrix_room:
        weight.expand()


def _skipping_none(hook: Callable[[torch.Tensor], Any]) -> Callable[[torch.Tensor | None], Any]:
    """Wrap a hook so that it skips the None that a joint lookup gives an unused table."""
    return lambda grad: None if grad is None else hook(grad)


def _weights_in(values: Any) -> Iterator[TableWeight]:
    for value in values:
        if isinstance(value, TableParameter):
            yield value.table_weight
        elif isinstance(value, list | tuple):
            yield from _weights_in(value)
