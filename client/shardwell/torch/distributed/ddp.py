"""Takes tables out of DDP's hands, and has their gradients averaged when it averages the others.

DDP needs gradients of a fixed shape, which tables lack. It is given one small marker parameter in
their place, to which every lookup gives a gradient. Frameworks wrap a model out of its owner's
sight, so each wrapper is noticed as it is built, by a hook that only a distributed job installs.
"""

import functools
from typing import Any

import torch
from torch.distributed.algorithms.join import Join, Joinable, JoinHook
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from shardwell.protocol.errors import InvalidInputError
from shardwell.torch.distributed.averaging import Averaging
from shardwell.torch.distributed.data_parallel import each_float
from shardwell.torch.distributed.ranks import ranks_of
from shardwell.torch.weights.parameter import TableParameter
from shardwell.torch.weights.weight import TableWeight

_engine = torch.autograd.Variable._execution_engine
# The method that lists what DDP reduces. Its name differs between releases of PyTorch.
_BUILDER = "_build_params_for_reducer"
if not hasattr(DistributedDataParallel, _BUILDER):
    _BUILDER = "_build_parameters_for_reducer"


def watch_wrappers() -> None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        _install_hook()


class _WrapperHooks:
    """The hooks of one wrapper."""

    def __init__(self, model: torch.nn.Module, marker: torch.Tensor) -> None:
        self._model = model
        self._marker = marker
        self._weights: list[TableWeight] | None = None
        self._in_forward: Any = None  # the wrapper, during its call
        self._began_in = -1

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_weights": None}  # those of a copy of the model are its own

    @property
    def weights(self) -> list[TableWeight]:
        if self._weights is None:
            self._weights = list(dict.fromkeys(_weights_by_name(self._model).values()))
            self._marker.register_hook(self._on_lookup_backward)  # type: ignore[no-untyped-call]
        return self._weights

    def averagings(self) -> list[Averaging]:
        trainers = dict.fromkeys([weight.trainer for weight in self.weights])
        return [trainer for trainer in trainers if isinstance(trainer, Averaging)]

    def followers(self, ddp: Any) -> list[Averaging]:
        """Return those that average over this wrapper's ranks."""
        averagings = self.averagings()
        return [averaging for averaging in averagings if averaging.follow(ddp, averagings)]

    def parameters_for_reducer(self, ddp: Any) -> tuple[list[torch.Tensor], list[bool]]:
        parameters, are_sparse = getattr(type(ddp), _BUILDER)(ddp)
        if any(weight.parameter.requires_grad for weight in _weights_by_name(self._model).values()):
            return [self._marker, *parameters], [False, *are_sparse]
        return parameters, are_sparse

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def before_forward(self, ddp: Any, _: object) -> None:
        self._in_forward = ddp
        for weight in self.weights:
            weight.ddp_marker = self._marker
        for averaging in self.followers(ddp):
            averaging.end_round()
        for hook, _ in getattr(ddp, "_comm_hooks", ()):
            # PyTorch's default hooks and PowerSGD all estimate the mean, which tables take.
            if not getattr(hook, "__module__", "").endswith(("default_hooks", "powerSGD_hook")):
                raise InvalidInputError(
                    "DDP's communication hook cannot reach the tables, whose gradients are always "
                    "averaged. Remove it, or use one of PyTorch's default hooks"
                )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def after_forward(self, ddp: Any, _: object, outputs: Any) -> None:
        self._in_forward = None
        if torch.is_grad_enabled():
            begin = functools.partial(self._begin, ddp.require_backward_grad_sync)
            each_float(lambda out: out.requires_grad and out.register_hook(begin), outputs)  # type: ignore[no-untyped-call]

    def _on_lookup_backward(self, _: object) -> None:
        """Notice a backward pass inside the wrapper's call, as in Lightning's manual mode."""
        if self._in_forward is not None:
            self._begin(self._in_forward.require_backward_grad_sync)

    def _begin(self, is_synced: bool, *_: object) -> None:
        if self._began_in != (task := torch._C._current_graph_task_id()):
            self._began_in = task
            # A callback that another queues runs after all the first ones, and so after DDP's.
            _engine.queue_callback(lambda: _engine.queue_callback(lambda: self._end(is_synced)))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _end(self, is_synced: bool) -> None:
        for averaging in self.averagings():
            averaging.after_backward(is_synced)


class JoinableAveraging(Joinable):
    """Lets an optimizer's averaging take part in `torch.distributed.algorithms.Join`."""

    def __init__(self, averaging: Averaging) -> None:
        Joinable.__init__(self)
        self.averaging = averaging

    def join_hook(self, **_: Any) -> Any:
        self.averaging.is_joinable = True
        hook = JoinHook()
        hook.main_hook = self.averaging.shadow_step  # type: ignore[method-assign]
        return hook

    @property
    def join_device(self) -> torch.device:
        ranks = self.averaging.ranks
        return ranks.device if ranks else torch.device("cpu")

    @property
    def join_process_group(self) -> Any:
        ranks = self.averaging.ranks
        return ranks.group if ranks else torch.distributed.group.WORLD


class _JoinWithTables(Join):
    """DDP's `join()`, in which a rank that has run out of data also shadows its tables' means."""

    def __init__(
        self,
        hooks: _WrapperHooks,
        ddp: DistributedDataParallel,
        divide_by_initial_world_size: bool = True,
        enable: bool = True,
        throw_on_early_termination: bool = False,
    ) -> None:
        self._averagings = hooks.followers(ddp)
        super().__init__(
            [ddp, *map(JoinableAveraging, self._averagings)],
            enable,
            throw_on_early_termination,
            divide_by_initial_world_size=divide_by_initial_world_size,
        )

    def __exit__(self, *failure: Any) -> None:
        for averaging in self._averagings if failure[0] is None else ():
            averaging.end_round()
        super().__exit__(*failure)


@functools.cache
def _install_hook() -> None:
    register_module_module_registration_hook(_on_registration)


def _on_registration(parent: Any, name: str, child: torch.nn.Module | None) -> None:
    if not isinstance(parent, DistributedDataParallel) or name != "module" or child is None:
        return
    if not (weights := _weights_by_name(child)):
        return
    others = {f"{name.rpartition('.')[0]}.other_rows".lstrip(".") for name in weights}
    ignored_names = {*weights, *others}
    parent.parameters_to_ignore |= ignored_names | {f".{name}" for name in ignored_names}
    marker = torch.nn.Parameter(next(iter(weights.values())).parameter.new_zeros(1))
    hooks = _WrapperHooks(child, marker)
    parent.register_forward_pre_hook(hooks.before_forward)
    parent.register_forward_hook(hooks.after_forward, always_call=True)
    vars(parent)[_BUILDER] = functools.partial(hooks.parameters_for_reducer, parent)
    vars(parent).update(
        _module_parameters=[p for n, p in child.named_parameters() if n not in ignored_names]
        or [marker],
        _build_debug_param_to_name_mapping=_no_names,
        join=functools.partial(_JoinWithTables, hooks, parent),
    )
    _agree_on_rows(hooks.weights, parent.process_group, child)


def _agree_on_rows(weights: list[TableWeight], group: Any, model: Any) -> None:
    """Start every rank from the lowest one's rows, as DDP does with the dense weights."""
    if (ranks := ranks_of(model, group)) is None:
        return
    # If they offloaded before they met, the others have taken one rank's rows for foreign.
    are_own = ranks.gather([weight.is_own for weight in weights]).max(0)
    for weight, is_own in zip(weights, are_own, strict=True):
        if is_own and not weight.is_own:
            weight.foreign_generation = None
    matrices = [weight.matrix for weight in weights if weight.matrix is not None]
    for matrix in matrices if ranks.rank == 0 else ():
        matrix.write_back()
    ranks.gather([0])
    for matrix in matrices:
        matrix.refresh(keep_writes=False)
    for weight in weights:
        weight.queue.forget_rows()
        weight.queue.has_other_ranks = True
    ranks.gather([0])


def _weights_by_name(model: torch.nn.Module) -> dict[str, TableWeight]:
    parameters = model.named_parameters(remove_duplicate=False)
    return {name: p.table_weight for name, p in parameters if isinstance(p, TableParameter)}


def _no_names(_: object) -> dict[int, str]:
    return {}
