"""The optimizer whose step pushes."""

import math
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.distributed.algorithms.join import Joinable, JoinHook

from shardwell.protocol.arrays import not_finite
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.optimizers import GradientOptimizer, Optimizer, checked_rate
from shardwell.sync import SyncCommunicator, SyncSparseTable
from shardwell.tables.outgoing import Outgoing
from shardwell.torch import ddp, notices  # noqa: F401
from shardwell.torch.averaging import Averaging
from shardwell.torch.courier import Courier
from shardwell.torch.dense import DenseParameters
from shardwell.torch.gradients import Share, as_one_push
from shardwell.torch.inner_optimizer import InnerOptimizer, by_parameter, numbered, parameters_in
from shardwell.torch.table_module import OwnOptimizer, TableModule


class TableOptimizer(torch.optim.Optimizer, OwnOptimizer, Joinable):
    """Its `step` pushes the gradients of the model's tables, each of which is a parameter group.

    `dense` trains the other parameters in the same step. It is a PyTorch optimizer, whose groups
    follow the tables'; or one of Shardwell's, and then each parameter lives in a dense table of the
    `communicator`, named `prefix` plus its own name.
    Under `torch.distributed`, gradients are averaged over the ranks unless `average` is false.
    """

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
        if isinstance(dense, torch.optim.LBFGS):
            raise InvalidInputError("LBFGS tries several steps, and a table takes each for good")
        if hasattr(dense, "gradient_state"):
            warnings.warn(
                "Accelerate's accumulation and scaling do not reach the tables of a TableOptimizer "
                "that is built around a prepared optimizer. Build it first, and give it to prepare",
                stacklevel=2,
            )
        self.table_modules = [each for each in model.modules() if isinstance(each, TableModule)]
        self._tables: dict[tuple[Courier, str], list[TableModule]] = {}
        for module in self.table_modules:
            own = self._tables.setdefault((module.slot.courier, module.slot.name), [])
            if all(module.slot.gradient is not each.slot.gradient for each in own):
                own.append(module)
        self._anchors = [module.anchor for module in self.table_modules]
        anchors = set(self._anchors)
        self._others = {
            name: each for name, each in model.named_parameters() if each not in anchors
        }
        groups = self._table_groups()
        self._inner = (
            InnerOptimizer(dense, anchors) if isinstance(dense, torch.optim.Optimizer) else None
        )
        self.dense_tables: DenseParameters | None = None
        if dense is not None and not isinstance(dense, torch.optim.Optimizer):
            if communicator is None:
                raise InvalidInputError("dense parameters in tables need communicator=")
            named = {prefix + name: each for name, each in self._others.items()}
            self.dense_tables = DenseParameters(named, dense, communicator)
            groups.append({"params": self.dense_tables.parameters, "lr": getattr(dense, "lr", 0.0)})
        if not groups:
            raise InvalidInputError("the model has no Shardwell Embedding or EmbeddingBag")
        super().__init__(groups, dict(self._inner.optimizer.defaults) if self._inner else {})
        Joinable.__init__(self)
        self._own_groups = list(self.param_groups)
        # PyTorch's checkpoints take a step of their own with an optimizer that shows no state.
        self.state.update({each: {} for each in parameters_in(groups)})
        self._link_groups()
        shared = [Courier.of(communicator)] if communicator else []
        self._couriers = list(dict.fromkeys([*(courier for courier, _ in self._tables), *shared]))
        is_shared = any(courier.communicator for courier in self._couriers)
        # A communicator's ranks all step, even one whose scaler skips, so it must leave that to us.
        self._step_supports_amp_scaling = is_shared
        self._averages = average
        self.notices = notices.Notices(self._own_groups)
        tables = list(self._tables.values())
        self.averaging = Averaging(model, tables if average and not is_shared else [])
        self._rates: dict[Courier, tuple[object, Any]] = {}
        for modules in tables:
            tied = [module.slot.gradient for module in modules]
            for gradient in tied:
                gradient.tied = tied
        for module in self.table_modules:
            module.slot.warn_if_stale_copy()
            module.slot.optimizer = weakref.ref(self)
            module.slot.warn_if_written(module.anchor)

    def __setattr__(self, name: str, value: Any) -> None:
        """Lightning's fine-tuning assigns the groups that it had, when it resumes."""
        if name == "param_groups" and hasattr(self, "_own_groups"):
            own, others = value[: len(self._own_groups)], value[len(self._own_groups) :]
            if _outline(own) != _outline(self._own_groups) or (others and self._inner is None):
                raise InvalidInputError("a TableOptimizer's groups must start with its tables'")
            self._own_groups, value = list(own), list(value)
            if self._inner is not None:
                self._inner.replace_groups(others)
        super().__setattr__(name, value)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters to the PyTorch optimizer that was given as `dense`."""
        if not hasattr(self, "_own_groups"):
            super().add_param_group(param_group)
        elif self._inner is None:
            raise InvalidInputError("more parameters need a PyTorch optimizer as `dense`")
        else:
            self._inner.add_group(param_group)
            self._link_groups()
            notices.log_if_first_rate_misleads(self.param_groups[0], self._inner.groups()[0])

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget the tables' gradients and the dense ones."""
        self._link_groups()
        self.averaging.is_due = True
        if self.averaging.is_round_open:
            self.averaging.end_round()
        for module in self.table_modules:
            module.slot.gradient.clear(is_dropped=set_to_none)
        if not set_to_none:
            super().zero_grad(set_to_none)
            return
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """As PyTorch's, over the model's dense and table gradients together, for any norm."""
        self._drop_what_was_zeroed()
        self.averaging.run()
        grads = [each.grad for each in self._others.values() if each.grad is not None]
        dense = [each.coalesce().values() if each.is_sparse else each for each in grads]
        gradients = [(own[0].slot.gradient.holder, own[0].anchor) for own in self._tables.values()]
        rows = [gradient.lend(anchor) for gradient, anchor in gradients]
        theirs, ours = (
            float(torch.nn.utils.get_total_norm([g for g in each if g.numel()], norm_type))
            for each in (dense, rows)
        )
        if self.averaging.ranks is not None:
            ours = self.averaging.ranks.norm(ours, norm_type)
        total = torch.linalg.vector_norm(
            torch.tensor([theirs, ours], dtype=torch.float64), norm_type
        )
        factor = float(torch.clamp(max_norm / (total + 1e-6), max=1.0))
        norms = [gradient.norms for gradient, _ in gradients if gradient.norms is not None]
        for each in (*grads, *rows, *norms):
            each.mul_(factor)
        result: torch.Tensor = total.float()
        return result

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Push and step `dense`. Without a `Prefetcher`, all ranks' pushes are then applied.

        If a table's gradient is not finite, it raises an error, and nothing has changed.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        is_skipped = bool(getattr(self, "found_inf", False))  # a GradScaler sets this
        try:
            for courier in self._couriers:
                courier.settle()
            self._drop_what_was_zeroed()
            self.averaging.run()
            if is_skipped:
                pushes: dict[Courier, list[Outgoing]] = {each: [] for each in self._couriers}
            else:
                self._unscale()
                pushes = self._pushes()
        finally:
            self.averaging.is_due = True
            for module in self.table_modules:
                slot = module.slot
                slot.gradient.is_spent, slot.preloaded, slot.was_stepped = True, None, False
        for courier, own in pushes.items():
            courier.push(own)
        self.notices.compare_decays(self._own_groups)
        if self._inner is not None and not is_skipped:
            self._inner.compare(self._own_groups, self.table_modules)
            self._inner.step()
        if self.dense_tables is not None:
            self.dense_tables.pull()
        self._wait_for_pushes()
        for module in self.table_modules:
            if module.slot.copies:
                module.slot.warn_of_written_copies()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """The groups' settings and the state of `dense`. The rows' state is in their tables."""
        self._link_groups()
        for before in self._optimizer_state_dict_pre_hooks.values():
            before(self)
        if (inner := self._inner) is None or inner.has_usual_state:
            state = numbered(inner.state() if inner else {}, self.param_groups)
        else:  # the first release's form, in which that of `dense` may be anything
            state = {"groups": _settings(self._own_groups), "dense": inner.optimizer.state_dict()}
        return self._through(self._optimizer_state_dict_post_hooks, state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the `state_dict` of an optimizer with the same tables."""
        self._link_groups()
        state_dict = self._through(self._optimizer_load_state_dict_pre_hooks, dict(state_dict))
        inner, own, is_usual = self._inner, self._own_groups, "groups" not in state_dict
        groups = state_dict["param_groups" if is_usual else "groups"]
        if is_usual:
            is_alike = _outline(groups) == _outline(self.param_groups)
        else:
            is_alike = [each.get("table") for each in groups] == [each.get("table") for each in own]
            is_alike &= (state_dict["dense"] is None) == (inner is None)
        if not is_alike:
            tables = [each["table"] for each in groups if "table" in each]
            raise InvalidInputError(
                f"the saved optimizer had the tables {tables}, or another `dense`"
            )
        if inner is not None and is_usual:
            inner.load(by_parameter(state_dict, self.param_groups), groups[len(own) :])
        elif inner is not None:
            inner.optimizer.load_state_dict(state_dict["dense"])
        for group, settings in zip(own, _settings(groups), strict=False):
            group.update(settings)
        self._link_groups()
        self.notices.accept_decays(own)
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    # The next three let it take part in `torch.distributed.algorithms.Join`.

    def join_hook(self, **_: Any) -> JoinHook:
        self.averaging.is_joinable = True
        return _Shadow(self)

    @property
    def join_device(self) -> torch.device:
        ranks = self.averaging.ranks
        return ranks.device if ranks else torch.device("cpu")

    @property
    def join_process_group(self) -> Any:
        ranks = self.averaging.ranks
        return (ranks and ranks.group) or torch.distributed.group.WORLD

    def _table_groups(self) -> list[dict[str, Any]]:
        """Each starts with the rate that is in force on the shards."""
        groups, in_force = [], {}
        for (courier, name), modules in self._tables.items():
            connection = courier.planner.connection
            if courier not in in_force:
                in_force[courier] = courier.run(connection.survey())
            optimizer = connection.checked(name, in_force[courier]).optimizer
            anchors = [module.anchor for module in modules]
            groups.append({"params": anchors, "lr": getattr(optimizer, "lr", 0.0), "table": name})
        return groups

    def _through(self, hooks: Mapping[int, Any], state: dict[str, Any]) -> dict[str, Any]:
        for hook in hooks.values():
            state = state if (changed := hook(self, state)) is None else changed
        return state

    def _link_groups(self) -> None:
        if (inner := self._inner) is not None:
            self.param_groups[len(self._own_groups) :] = inner.groups()  # type: ignore[assignment]
            self.state = inner.optimizer.state

    def _drop_what_was_zeroed(self) -> None:
        for module, anchor in zip(self.table_modules, self._anchors, strict=True):
            module.slot.drop_if_zeroed(anchor, is_step=True)

    def _unscale(self) -> None:
        """For a GradScaler that has left it to the step."""
        if (scale := getattr(self, "grad_scale", None)) is None:
            return
        anchors = set(self._anchors)
        for parameter in {p for group in self.param_groups for p in group["params"]} - anchors:
            if parameter.grad is not None:
                parameter.grad.mul_(1 / float(scale))
        for first, *_ in self._tables.values():
            if not (holder := first.slot.gradient.holder).is_unscaled:
                holder.lend(first.anchor).mul_(1 / float(scale))

    def _pushes(self) -> dict[Courier, list[Outgoing]]:
        """All are checked before any is sent."""
        shares: dict[Courier, list[Share]] = {each: [] for each in self._couriers}
        for (courier, name), modules in self._tables.items():
            first = modules[0].slot.gradient
            if first.norms is not None and not first.norms.isfinite().all():
                raise not_finite(name)  # on every rank, though one alone may hold the key
            shares[courier] += first.take()
            for module in modules[1:]:
                shares[courier] += module.slot.gradient.take()
                if module.slot.gradient.changes > first.holder.changes:
                    notices.warn_of_tied_change(name)
        pushes: dict[Courier, list[Outgoing]] = {}
        for courier, own in shares.items():
            pushes[courier] = []
            if own and (push := as_one_push(own, courier.planner)) is not None:
                push.require_finite()
                push.rates = self._rates_for(courier, push.routing.plan.order)
                pushes[courier].append(push)
        if (dense := self.dense_tables) is not None:
            has_rate = isinstance(dense.optimizer, GradientOptimizer)
            pushes[dense.courier] += dense.gradients(
                self._own_groups[-1]["lr"] if has_rate else None
            )
        for courier, own_pushes in pushes.items():
            shared = courier.communicator
            if shared is not None and shared.settings.mode == "sync" and self._averages:
                for push in own_pushes:
                    push.values /= np.float32(shared.group.size)
        return pushes

    def _rates_for(self, courier: Courier, names: tuple[str, ...]) -> Any:
        asked = names, [float(group["lr"]) for group in self._own_groups]
        if (known := self._rates.get(courier)) is None or known[0] != asked:
            rates = {}
            is_cycled = "max_momentum" in self._own_groups[0]  # as PyTorch's schedulers mark it
            for ((own, name), modules), rate in zip(self._tables.items(), asked[1], strict=False):
                if own is courier:
                    table = modules[0].table
                    is_direct = isinstance(table, SyncSparseTable)
                    optimizer = table.spec.applied_optimizer if is_direct else table.spec.optimizer
                    has_rate = isinstance(optimizer, GradientOptimizer)
                    rates[name] = checked_rate(optimizer, rate, name) if has_rate else math.nan
                    if is_cycled and hasattr(optimizer, "betas"):
                        notices.warn_of_cycled_momentum(name)
            self._rates[courier] = known = asked, np.array([rates[name] for name in names])
        return known[1]

    def _wait_for_pushes(self) -> None:
        ranks = self.averaging.ranks
        waited_for = [each for each in self._couriers if not each.overlaps]
        try:
            for courier in waited_for:
                courier.settle()
        finally:
            if self.averaging.is_joined:
                self.averaging.end_round()
            elif ranks is not None and waited_for:
                ranks.gather([0])


class _Shadow(JoinHook):
    """On a rank that has run out of data, it answers the others' mean and the end of their step."""

    def __init__(self, optimizer: TableOptimizer) -> None:
        self._optimizer = optimizer

    def main_hook(self) -> None:
        self._optimizer.averaging.answer()


def _settings(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{name: each for name, each in group.items() if name != "params"} for group in groups]


def _outline(groups: list[dict[str, Any]]) -> list[tuple[str | None, int]]:
    return [(group.get("table"), len(group["params"])) for group in groups]
