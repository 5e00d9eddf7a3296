"""The optimizer whose step pushes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.optimizers import Optimizer
from shardwell.sync import SyncCommunicator
from shardwell.tables.gradients import Gradient
from shardwell.torch.averaging import ranks_of
from shardwell.torch.courier import Courier, by_courier, plain
from shardwell.torch.dense import DenseParameters
from shardwell.torch.modules import TableModule


class TableOptimizer(torch.optim.Optimizer):
    """Its `step` pushes the gradients of the model's tables, each of which is a parameter group.

    `dense` trains the other parameters in the same step. It is a PyTorch optimizer, whose groups
    follow the tables'; or one of Shardwell's, and then each parameter lives in a dense table of the
    `communicator`, named `prefix` plus its own name.
    Under `torch.distributed`, gradients are averaged over the ranks unless `average` is false.
    """

    _step_supports_amp_scaling = True  # so that every rank steps, even to skip

    def __init__(
        self,
        model: torch.nn.Module,
        dense: torch.optim.Optimizer | Optimizer | None = None,
        *,
        communicator: SyncCommunicator | None = None,
        prefix: str = "dense.",
        average: bool = True,
    ) -> None:
        if not isinstance(model, torch.nn.Module) or isinstance(dense, type):
            raise InvalidInputError(
                "TableOptimizer takes the model itself, and an optimizer that is built"
            )
        modules = [each for each in model.modules() if isinstance(each, TableModule)]
        self._modules = modules
        self._tables: dict[tuple[Courier, str], list[TableModule]] = {}
        for module in modules:
            module.has_optimizer = True
            self._tables.setdefault((Courier.of(module.table), module.table.name), []).append(
                module
            )
        anchors = {module.anchor for module in modules}
        self._others = {
            name: each for name, each in model.named_parameters() if each not in anchors
        }
        groups = [
            {
                "params": [each for m in users for each in (m.pending.carrier, m.anchor)],
                "lr": getattr(_in_force(users[0].table), "lr", 0.0),
                "table": name,
            }
            for (_, name), users in self._tables.items()
        ]
        self._torch_dense = dense if isinstance(dense, torch.optim.Optimizer) else None
        self._dense: DenseParameters | None = None
        if dense is not None and not isinstance(dense, torch.optim.Optimizer):
            if communicator is None:
                raise InvalidInputError("dense parameters in tables need communicator=")
            named = {prefix + name: each for name, each in self._others.items()}
            self._dense = DenseParameters(named, dense, communicator)
            groups.append({"params": self._dense.parameters, "lr": getattr(dense, "lr", 0.0)})
        if not groups:
            raise InvalidInputError("the model has no Shardwell Embedding or EmbeddingBag")
        super().__init__(groups, dict(self._torch_dense.defaults) if self._torch_dense else {})
        self._own_groups = list(self.param_groups)
        self._link_groups()
        self._couriers = list(
            dict.fromkeys(
                [
                    *(courier for courier, _ in self._tables),
                    *([Courier.of(communicator)] if communicator else []),
                ]
            )
        )
        is_shared = any(courier.communicator for courier in self._couriers)
        self._ranks = ranks_of(model) if average and not is_shared else None
        self._averages = average
        self._reduced_at: int | None = None  # the modules' count of backward passes

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters to the PyTorch optimizer that was given as `dense`."""
        if not hasattr(self, "_own_groups"):
            super().add_param_group(param_group)
        elif self._torch_dense is None:
            raise InvalidInputError("more parameters need a PyTorch optimizer as `dense`")
        else:
            self._torch_dense.add_param_group(param_group)
            self._link_groups()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget the tables' gradients and the dense ones."""
        self._link_groups()
        self._drop_gradients()
        super().zero_grad(set_to_none)

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """As PyTorch's, over the model's dense and table gradients together."""
        dense = [each.grad for each in self._others.values() if each.grad is not None]
        dense = [each.coalesce().values() if each.is_sparse else each for each in dense]
        rows = [
            grad for users in self._reduce() if (grad := users[0].pending.carrier.grad) is not None
        ]
        theirs, ours = (
            torch.nn.utils.get_total_norm([g for g in each if g.numel()], norm_type).double().cpu()
            for each in (dense, rows)
        )
        if self._ranks is not None and math.isinf(norm_type):
            ours = ours.fill_(self._ranks.sum(float(ours), dist.ReduceOp.MAX))
        elif self._ranks is not None:
            ours = ours.fill_(self._ranks.sum(float(ours**norm_type))) ** (1 / norm_type)
        total: torch.Tensor = torch.linalg.vector_norm(
            torch.stack([theirs, ours]), norm_type
        ).float()
        factor = float(torch.clamp(max_norm / (total + 1e-6), max=1.0))
        for grad in (
            *(each.grad for each in self._others.values() if each.grad is not None),
            *rows,
        ):
            grad.mul_(factor)
        return total

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Push and step `dense`. Without a `Prefetcher`, all ranks' pushes are then applied."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        try:
            is_skipped = bool(getattr(self, "found_inf", False))  # a GradScaler sets these two
            if (scale := getattr(self, "grad_scale", None)) is not None and not is_skipped:
                for grad in {p.grad for g in self.param_groups for p in g["params"]} - {None}:
                    grad.mul_(1 / float(scale))
            for courier in self._couriers:
                courier.settle()
            self._push(self._reduce(), is_skipped)
        finally:
            self._drop_gradients()
            for module in self._modules:
                module.preloaded = None
        if self._torch_dense is not None and not is_skipped:
            self._torch_dense.step()
        if self._dense is not None:
            self._dense.pull()
        if waited_for := [each for each in self._couriers if not each.overlaps]:
            self._settle(waited_for)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """The groups' settings and the state of `dense`. The rows' state is in their tables."""
        groups = [
            {name: value for name, value in each.items() if name != "params"}
            for each in self._own_groups
        ]
        return {"groups": groups, "dense": self._torch_dense and self._torch_dense.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the `state_dict` of an optimizer with the same tables."""
        saved, own = (
            [each.get("table") for each in groups]
            for groups in (state_dict["groups"], self._own_groups)
        )
        if saved != own or (state_dict["dense"] is None) != (self._torch_dense is None):
            raise InvalidInputError(
                f"the saved optimizer had the tables {saved}, or another `dense`"
            )
        if self._torch_dense is not None:
            self._torch_dense.load_state_dict(state_dict["dense"])
        for group, settings in zip(self._own_groups, state_dict["groups"], strict=True):
            group.update(settings)
        self._link_groups()

    def _link_groups(self) -> None:
        self.param_groups = [*self._own_groups, *getattr(self._torch_dense, "param_groups", ())]

    def _drop_gradients(self) -> None:
        self._reduced_at = None
        for module in self._modules:
            module.pending.clear()

    def _reduce(self) -> list[list[TableModule]]:
        """Leave each table's whole gradient, or this rank's keys of it, with its first module."""
        if self._reduced_at == (backwards := sum(each.backwards for each in self._modules)):
            return list(self._tables.values())
        for first, *others in self._tables.values():
            for module in (first, *others):
                module._drop_if_zeroed(is_step=True)
            for module in others:
                if (grads := module.pending.carrier.grad) is not None:
                    first.pending.add(module.pending.keys, grads, module.pending.counts)
                    module.pending.clear()
        if self._ranks is not None:
            self._ranks.average(
                [(users[0].pending, users[0].table.spec) for users in self._tables.values()]
            )
        self._reduced_at = backwards
        return list(self._tables.values())

    def _push(self, tables: list[list[TableModule]], is_skipped: bool) -> None:
        pairs = []
        for (module, *_), group in zip(tables, self._own_groups, strict=False):
            table, pending = module.table, module.pending
            if pending.carrier.grad is not None and pending.keys.size:
                rate = _rate(table.spec.optimizer, group)
                pairs.append(
                    (
                        table,
                        Gradient(
                            plain(table),
                            pending.keys,
                            pending.carrier.grad.numpy(),
                            pending.counts,
                            rate,
                        ),
                    )
                )
        gradients = by_courier(pairs)
        if self._dense is not None and self._dense.tables:
            rate = _rate(self._dense.optimizer, self._own_groups[-1])
            gradients.setdefault(self._dense.courier, []).extend(self._dense.gradients(rate))
        for courier in self._couriers:
            own = [] if is_skipped else gradients.get(courier, [])
            if (
                (shared := courier.communicator)
                and shared._settings.mode == "sync"
                and self._averages
            ):
                for gradient in own:
                    np.divide(gradient.values, shared._group.size, out=gradient.values)
            courier.push(own)

    def _settle(self, couriers: list[Courier]) -> None:
        try:
            for courier in couriers:
                courier.settle()
        finally:
            if self._ranks is not None:
                self._ranks.sum(0)


def _in_force(table: Any) -> Any:
    return getattr(table, "table", table).stats().optimizer


def _rate(optimizer: Optimizer, group: dict[str, Any]) -> float | None:
    return float(group["lr"]) if hasattr(optimizer, "lr") else None
