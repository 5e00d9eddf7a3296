"""Has tables' gradients averaged when DDP averages the dense ones, so that tools see the mean.

Frameworks wrap a model out of its owner's sight, so each wrapper is noticed as it is built.
"""

import functools
import warnings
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


class _Watch:
    """Over one wrapper's forward and backward passes."""

    def __init__(self, modules: list[TableModule]) -> None:
        self._modules = modules
        self._in_forward: Any = None  # the wrapper, during its call
        self._began_in = -1
        self._hooks_seen = 0

    def optimizers(self) -> list["TableOptimizer"]:
        references = dict.fromkeys(module.slot.optimizer for module in self._modules)
        return [each for own in references if own and (each := own()) is not None]

    def followers(self, ddp: Any) -> list["TableOptimizer"]:
        """The optimizers that average over this wrapper's ranks."""
        optimizers = self.optimizers()
        together = [each.averaging for each in optimizers]
        return [each for each in optimizers if each.averaging.follow(ddp, together)]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def before_forward(self, ddp: Any, _: object) -> None:
        self._in_forward = ddp
        for optimizer in self.followers(ddp):
            optimizer.averaging.end_round()
        if len(hooks := getattr(ddp, "_comm_hooks", [])) > self._hooks_seen:
            self._hooks_seen = len(hooks)
            _warn_of_hook(hooks[-1][0])

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def after_forward(self, ddp: Any, _: object, outputs: Any) -> None:
        self._in_forward = None
        if torch.is_grad_enabled():
            begin = functools.partial(self._begin, ddp.require_backward_grad_sync)
            each_float(lambda each: each.requires_grad and each.register_hook(begin), outputs)  # type: ignore[no-untyped-call]

    def on_lookup_backward(self) -> None:
        """With manual optimization, Lightning runs backward within the wrapper's call."""
        if self._in_forward is not None:
            self._begin(self._in_forward.require_backward_grad_sync)

    def _begin(self, is_synced: bool, *_: object) -> None:
        if self._began_in != (task := torch._C._current_graph_task_id()):
            self._began_in = task
            for module in self._modules:  # now, since DDP will fill in gradients that are None
                module.slot.drop_if_zeroed(module.anchor, is_step=False)
            # A callback that another queues runs after all the first ones, and so after DDP's.
            _engine.queue_callback(lambda: _engine.queue_callback(lambda: self._end(is_synced)))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _end(self, is_synced: bool) -> None:
        for module in self._modules:
            if module.anchor.grad is not None:
                module.slot.show_gradient(module.anchor)
        for optimizer in self.optimizers():
            optimizer.averaging.is_due, optimizer.averaging.is_held_back = True, not is_synced
            if is_synced:
                optimizer.averaging.run()


class _Join(Join):
    """As DDP's `join()`, but a rank that has run out of data also answers for its optimizers."""

    def __init__(
        self,
        watch: _Watch,
        ddp: DistributedDataParallel,
        divide_by_initial_world_size: bool = True,
        enable: bool = True,
        throw_on_early_termination: bool = False,
    ) -> None:
        self._optimizers = watch.followers(ddp)
        super().__init__(
            [ddp, *self._optimizers],
            enable,
            throw_on_early_termination,
            divide_by_initial_world_size=divide_by_initial_world_size,
        )

    def __exit__(self, *failure: Any) -> None:
        for optimizer in self._optimizers if failure[0] is None else ():
            optimizer.averaging.end_round()
        super().__exit__(*failure)


def _warn_of_hook(hook: object) -> None:
    """PyTorch's default hooks all take the mean, as tables do."""
    if not getattr(hook, "__module__", "").endswith("ddp_comm_hooks.default_hooks"):
        warnings.warn(
            "DDP's communication hook does not reach the tables, whose gradients are averaged",
            stacklevel=1,
        )


def _on_registration(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    if not isinstance(parent, DistributedDataParallel) or name != "module" or child is None:
        return
    if modules := [each for each in child.modules() if isinstance(each, TableModule)]:
        watch = _Watch(modules)
        for module in modules:
            module.slot.tell_ddp = watch.on_lookup_backward
        parent.register_forward_pre_hook(watch.before_forward)
        parent.register_forward_hook(watch.after_forward, always_call=True)
        parent.join = functools.partial(_Join, watch, parent)  # type: ignore[method-assign]


register_module_module_registration_hook(_on_registration)
