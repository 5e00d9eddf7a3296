"""Has tables' gradients averaged when DDP averages the dense ones, so that tools see the mean.

Frameworks wrap a model out of its owner's sight, so each wrapper is noticed as it is built.
"""

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.algorithms.join import Join
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from shardwell.torch.reducer import each_float
from shardwell.torch.table_module import TableModule

if TYPE_CHECKING:
    from shardwell.torch.optimizer import TableOptimizer

_engine = torch.autograd.Variable._execution_engine


def _on_registration(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    if not isinstance(parent, DistributedDataParallel) or name != "module" or child is None:
        return
    if modules := [each for each in child.modules() if isinstance(each, TableModule)]:
        for module in modules:
            module.slot.is_under_ddp = True
        parent.register_forward_hook(functools.partial(_after_forward, modules))
        parent.join = functools.partial(_join, modules, parent)  # type: ignore[method-assign]


def _optimizers_of(modules: list[TableModule]) -> list["TableOptimizer"]:
    references = dict.fromkeys(module.slot.optimizer for module in modules)
    return [each for reference in references if reference and (each := reference()) is not None]


def _after_forward(modules: list[TableModule], ddp: Any, _: object, outputs: Any) -> None:
    if not torch.is_grad_enabled():
        return
    optimizers, is_synced, began_in = _optimizers_of(modules), ddp.require_backward_grad_sync, [-1]
    for optimizer in optimizers:
        optimizer.averaging.follow(ddp)

    def begin(_: torch.Tensor) -> None:
        if began_in[0] != (task := torch._C._current_graph_task_id()):
            began_in[0] = task
            for module in modules:  # now, since DDP is about to fill in gradients that are None
                module.slot.drop_if_zeroed(module.anchor, is_step=False)
            # A callback that another queues runs after all the first ones, and so after DDP's.
            _engine.queue_callback(lambda: _engine.queue_callback(end))

    def end() -> None:
        for module in modules:
            if module.anchor.grad is not None:
                module.slot.show_gradient(module.anchor)
        for optimizer in optimizers:
            optimizer.averaging.is_due = True
            if is_synced:
                optimizer.averaging.run()

    each_float(lambda each: each.requires_grad and each.register_hook(begin), outputs)  # type: ignore[no-untyped-call]


def _join(
    modules: list[TableModule],
    ddp: DistributedDataParallel,
    divide_by_initial_world_size: bool = True,
    enable: bool = True,
    throw_on_early_termination: bool = False,
) -> Join:
    """As DDP's own, but a rank that has run out of data also answers for its optimizers."""
    optimizers = [each for each in _optimizers_of(modules) if each.averaging.follow(ddp)]
    return Join(
        [ddp, *optimizers],
        enable,
        throw_on_early_termination,
        divide_by_initial_world_size=divide_by_initial_world_size,
    )


register_module_module_registration_hook(_on_registration)
