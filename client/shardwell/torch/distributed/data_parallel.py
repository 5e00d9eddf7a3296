"""Data parallelism in which sparse gradients stay sparse. DDP does the dense ones."""

import copy
import dataclasses
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map

from shardwell.protocol.errors import InvalidInputError
from shardwell.torch.weights.parameter import TableParameter

_NONE, _DENSE = -1, -2  # in place of a gradient's number of rows


class DataParallel(torch.nn.Module):
    """DDP in which sparse gradients stay sparse, and any parameter may go unused.

    The sparse parameters are the weights of embeddings with `sparse=True`, and those in `sparse`.
    Other arguments are DDP's.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        *,
        sparse: Iterable[torch.nn.Parameter] = (),
        process_group: Any = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.module = module
        self.process_group = process_group
        tables = (
            m for m in module.modules() if isinstance(m, torch.nn.Embedding | torch.nn.EmbeddingBag)
        )
        sparse_parameters = {*sparse, *(table.weight for table in tables if table.sparse)}
        sparse_parameters = {
            parameter
            for parameter in sparse_parameters
            if not isinstance(parameter, TableParameter)
        }
        self._sparse = [weight for weight in module.parameters() if weight in sparse_parameters]
        for parameter in self._sparse:
            dist.broadcast(parameter.detach(), group=process_group, group_src=0)
        wrapper = _WithTrainableZero(module, self._on_backward)
        names = [
            name
            for name, weight in wrapper.named_parameters(remove_duplicate=False)
            if weight in sparse_parameters
        ]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(wrapper, names)  # type: ignore[no-untyped-call]
        options = {"find_unused_parameters": True} | options
        # Not a submodule, so that the parameters have the names that they have under DDP.
        self.__dict__["_dense"] = DistributedDataParallel(
            wrapper, process_group=process_group, **options
        )
        self._queued_in = -1

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the module. The backward pass then averages its gradients over the ranks."""
        return self.__dict__["_dense"](*args, **kwargs)

    def no_sync(self) -> AbstractContextManager[None]:
        """Gradients of the forward passes inside only add up, until the next one outside."""
        return self.__dict__["_dense"].no_sync()  # type: ignore[no-any-return]

    def _on_backward(self, zero: torch.Tensor) -> None:
        def queue(_: torch.Tensor) -> None:
            if self._queued_in != (task := torch._C._current_graph_task_id()):
                self._queued_in = task
                torch.autograd.Variable._execution_engine.queue_callback(self._reduce)

        if self._sparse and self.__dict__["_dense"].require_backward_grad_sync:
            zero.register_hook(queue)  # type: ignore[no-untyped-call]

    def _reduce(self) -> None:
        """Average the sparse gradients. This runs after backward, and so after DDP's collectives.

        The mean is over all ranks, even those with no rows. It has a row once for each rank that
        used it, unless some rank's gradient is dense. A parameter that no rank used keeps its
        gradient. Only `all_reduce` and `broadcast` are needed, which every backend has.
        """
        group, device = self.process_group, self._sparse[0].device
        ranks = dist.get_world_size(group)
        local_grads = [_summed(weight.grad) for weight in self._sparse]
        counts = torch.zeros((ranks, len(local_grads)), dtype=torch.int64, device=device)
        counts[dist.get_rank(group)] = torch.tensor([_row_count(grad) for grad in local_grads])
        dist.all_reduce(counts, group=group)
        for parameter, grad, sizes in zip(
            self._sparse, local_grads, counts.T.tolist(), strict=True
        ):
            if _DENSE in sizes:  # the weight is also used outside its embedding
                total = (
                    torch.zeros_like(parameter)
                    if parameter.grad is None
                    else parameter.grad.to_dense()
                )
                dist.all_reduce(total.div_(ranks), group=group)
                parameter.grad = total
            elif max(sizes) != _NONE:
                parameter.grad = self._gathered(parameter, grad, [max(0, size) for size in sizes])

    def _gathered(self, parameter: torch.Tensor, local_grad: Any, sizes: list[int]) -> torch.Tensor:
        """Return every rank's rows in rank order. Each is sent from its place in the result."""
        rows = torch.empty(sum(sizes), dtype=torch.int64, device=parameter.device)
        values, broadcasts = parameter.new_empty((sum(sizes), *parameter.shape[1:])), []
        for rank, places in enumerate(
            zip(torch.split(rows, sizes), torch.split(values, sizes), strict=True)
        ):
            if sizes[rank] and rank == dist.get_rank(self.process_group):
                places[0].copy_(local_grad[0])
                torch.div(local_grad[1], len(sizes), out=places[1])
            for place in places if sizes[rank] else ():
                broadcasts.append(
                    dist.broadcast(place, group=self.process_group, group_src=rank, async_op=True)
                )
        for broadcast in broadcasts:
            broadcast.wait()
        return torch.sparse_coo_tensor(rows[None], values, parameter.shape, check_invariants=False)


def _row_count(grad: Any) -> int:
    if isinstance(grad, tuple):
        return len(grad[0])
    return _NONE if grad is None else _DENSE


def _summed(grad: torch.Tensor | None) -> Any:
    """Return a sparse gradient as its distinct rows and their values, and any other as it is."""
    if grad is None or not grad.is_sparse:
        return grad
    rows, places = torch.unique(grad._indices()[0], return_inverse=True)
    values = grad._values()
    return rows, values.new_zeros((len(rows), *values.shape[1:])).index_add_(0, places, values)


class _WithTrainableZero(torch.nn.Module):
    """Adds a trainable zero to the outputs, so backward reaches DDP whatever else is unused."""

    def __init__(
        self, module: torch.nn.Module, on_backward: Callable[[torch.Tensor], None]
    ) -> None:
        super().__init__()
        self.module = module
        self._on_backward = on_backward
        device = next((parameter.device for parameter in module.parameters()), None)
        self.zero = torch.nn.Parameter(torch.zeros((), device=device))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        outputs, floats = self.module(*args, **kwargs), list[torch.Tensor]()
        if not torch.is_grad_enabled():
            return outputs
        self.zero.grad = None
        self._on_backward(zero := self.zero.view(()))
        each_float(floats.append, outputs)
        if not floats:
            raise InvalidInputError(
                "the module must return tensors, alone or in lists, tuples, dicts or dataclasses"
            )
        is_trained = any(output.requires_grad for output in floats)
        return each_float(
            lambda output: (
                output + zero.to(output) if output.requires_grad or not is_trained else output
            ),
            outputs,
        )


def each_float(change: Callable[[torch.Tensor], Any], outputs: Any) -> Any:
    def visit(leaf: Any) -> Any:
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            duplicate = copy.copy(leaf)
            for field in dataclasses.fields(leaf):
                object.__setattr__(
                    duplicate, field.name, each_float(change, getattr(leaf, field.name))
                )
            return duplicate
        return change(leaf) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() else leaf

    return tree_map(visit, outputs)
