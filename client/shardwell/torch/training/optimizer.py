"""The optimizer whose step pushes."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch

from shardwell.cache.stats import CacheStats
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.optimizers import Optimizer
from shardwell.sync import SyncCommunicator
from shardwell.torch.distributed.ddp import JoinableAveraging
from shardwell.torch.modules.base import TableModule
from shardwell.torch.modules.collection import join_lookups_in
from shardwell.torch.rows.request_queue import RequestQueue
from shardwell.torch.training.caching import attach_cache
from shardwell.torch.training.dense_tables import DenseParameters
from shardwell.torch.training.inner_optimizer import (
    InnerOptimizer,
    numbered,
    parameters_in,
    setting_refused,
)
from shardwell.torch.training.row_state import HASH_KEY, RowStates
from shardwell.torch.training.updating import TableUpdater, Update
from shardwell.torch.weights.parameter import TableParameter
from shardwell.torch.weights.weight import TableWeight, Unguarded


class TableOptimizer(torch.optim.Optimizer, JoinableAveraging):
    """An optimizer that pushes the gradients of a model's tables, each a parameter group.

    `dense` trains the other parameters in the same step. It is a PyTorch optimizer, whose groups
    follow the tables'; or one of Shardwell's, and then each parameter lives in a dense table of the
    `communicator`, named `prefix` plus its own name.
    Under `torch.distributed`, gradients are averaged over the ranks unless `average` is false.
    With `cache`, which is bytes or a size such as "2Gi", hot rows are kept and trained in this
    process, with bit-identical results. This job is then the only writer of its tables.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        dense: torch.optim.Optimizer | Optimizer | None = None,
        *,
        communicator: SyncCommunicator | None = None,
        prefix: str = "dense.",
        average: bool = True,
        cache: int | str | None = None,
    ) -> None:
        if not isinstance(model, torch.nn.Module) or isinstance(dense, type):
            raise InvalidInputError(
                "TableOptimizer takes the model itself, and an optimizer that is built"
            )
        if isinstance(dense, torch.optim.LBFGS):
            raise InvalidInputError("LBFGS tries several steps, and a table takes each for good")
        if hasattr(dense, "gradient_state"):
            raise InvalidInputError(
                "Accelerate's accumulation and scaling would not reach the tables of a "
                "TableOptimizer around a prepared optimizer. Build it first, and give it to prepare"
            )
        self.table_modules = [
            module for module in model.modules() if isinstance(module, TableModule)
        ]
        tables = {module.table_weight.parameter for module in self.table_modules}
        _tie_modules_of_one_table(self.table_modules)
        self._tables: dict[tuple[RequestQueue, str], list[TableWeight]] = {}
        for weight in dict.fromkeys(module.table_weight for module in self.table_modules):
            self._tables.setdefault((weight.queue, weight.name), []).append(weight)
        self._weights = [weight for weights in self._tables.values() for weight in weights]
        self._row_states = RowStates([weights[0] for weights in self._tables.values()])
        other_rows = {weight.other_rows for weight in self._weights}
        self._others = {
            name: parameter
            for name, parameter in model.named_parameters()
            if not isinstance(parameter, TableParameter) and parameter not in other_rows
        }
        groups = self._table_groups()
        self._inner: InnerOptimizer | None = None
        if isinstance(dense, torch.optim.Optimizer):
            self._inner = InnerOptimizer(dense, tables)
            groups = [self._inner.extra_settings(group["params"]) | group for group in groups]
        self.dense_tables: DenseParameters | None = None
        if dense is not None and not isinstance(dense, torch.optim.Optimizer):
            if communicator is None:
                raise InvalidInputError("dense parameters in tables need communicator=")
            dense_parameters = {
                prefix + name: parameter for name, parameter in self._others.items()
            }
            self.dense_tables = DenseParameters(dense_parameters, dense, communicator)
            groups.append({"params": self.dense_tables.parameters, "lr": getattr(dense, "lr", 0.0)})
        if not groups:
            raise InvalidInputError("the model has no Shardwell Embedding or EmbeddingBag")
        super().__init__(groups, dict(self._inner.optimizer.defaults) if self._inner else {})
        self._own_groups = list(self.param_groups)
        # PyTorch's checkpoints take a step of their own with an optimizer that shows no state.
        self.state.update({parameter: {} for parameter in parameters_in(groups)})
        self._link_groups()
        self._updater = TableUpdater(
            model, self._tables, self.dense_tables, communicator, average=average
        )
        # A communicator's ranks all step, even one whose scaler skips, so it must leave that to us.
        self._step_supports_amp_scaling = self._updater.has_communicator
        JoinableAveraging.__init__(self, self._updater.averaging)
        self._decays = [group.get("weight_decay") for group in self._own_groups]
        if self._inner is not None:
            self._inner.apply_settings(self._own_groups)
        self._cache = attach_cache(self, self.table_modules, cache, self.averaging)
        for weight in self._weights:
            weight.trainer = self.averaging
            weight.run_checks()
        self._bind_groups()
        join_lookups_in(model)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Let a copy be made, since a model may hold its optimizer, but not be used."""
        super().__setstate__(state)
        vars(self).update(step=_refuse_copy, zero_grad=_refuse_copy)

    def __setattr__(self, name: str, value: Any) -> None:
        """Check and adopt new `param_groups`, which Lightning's fine-tuning assigns on resuming."""
        if name == "param_groups" and hasattr(self, "_own_groups"):
            table_groups = value[: len(self._own_groups)]
            dense_groups = value[len(self._own_groups) :]
            is_alike = _group_shapes(table_groups) == _group_shapes(self._own_groups)
            if not is_alike or (dense_groups and self._inner is None):
                raise InvalidInputError("a TableOptimizer's groups must start with its tables'")
            self._own_groups, value = list(table_groups), list(value)
            self._bind_groups()
            if self._inner is not None:
                self._inner.replace_groups(dense_groups)
        super().__setattr__(name, value)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters to the PyTorch optimizer that was given as `dense`."""
        if not hasattr(self, "_own_groups"):
            super().add_param_group(param_group)
        elif self._inner is None:
            raise InvalidInputError("more parameters need a PyTorch optimizer as `dense`")
        else:
            self._inner.optimizer.add_param_group(param_group)
            self._link_groups()
            self._inner.apply_settings(self._own_groups)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget the tables' gradients and the dense ones."""
        self._link_groups()
        self.averaging.reset()
        self.averaging.end_round()
        with Unguarded():
            for weight in self._weights:
                weight.zero_grad(set_to_none)
        if not set_to_none:
            super().zero_grad(set_to_none)
            return
        for group in self.param_groups[len(self._tables) :]:
            for parameter in group["params"]:
                parameter.grad = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """Clip as PyTorch does, over all the model's gradients, also if some are sparse or sharded.

        On several ranks, all must call it, and the tables' gradients are averaged first.
        """
        self.averaging.average()
        with Unguarded():
            weights = [weight for weight in self._weights if not weight.is_gradient_stale]
            parameters = [p for weight in weights for p in (weight.parameter, weight.other_rows)]
            rows = [p.grad for p in parameters if p is not None and p.grad is not None]
        dense = [
            parameter.grad for parameter in self._others.values() if parameter.grad is not None
        ]
        values = [grad.coalesce().values() if grad.is_sparse else grad for grad in dense]
        parts = [[grad for grad in grads if grad.numel()] for grads in (values, rows)]
        norms = [torch.nn.utils.get_total_norm(grads, norm_type) for grads in parts if grads]
        norms = [norm.full_tensor() if hasattr(norm, "full_tensor") else norm for norm in norms]
        total = torch.nn.utils.get_total_norm([norm.float() for norm in norms], norm_type)
        factor = torch.clamp(max_norm / (total + 1e-6), max=1.0)
        for grad in (*dense, *rows):
            grad.mul_(factor.to(grad.device))
        return total

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Push and step `dense`. Without a `Prefetcher`, all ranks' pushes are then applied.

        If a table's gradient is not finite, it raises an error, and nothing has changed.
        """
        loss, inner = None, self._inner
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        is_skipped = bool(getattr(self, "found_inf", False))  # a GradScaler sets this
        try:
            self._before_step(is_skipped)
            if inner is not None and inner.may_change_gradients and not is_skipped:
                self.averaging.average()
                self._prepare_updates(is_skipped)
                inner.step()
                inner = None
            for update in self._prepare_updates(is_skipped):
                update()
        finally:
            self.averaging.reset()
            for weight in self._weights:
                weight.end_step()
        try:
            if inner is not None and not is_skipped:
                inner.step()
        finally:
            self._updater.finish_step()
        return loss

    def flush(self) -> None:
        """Return once the shards have every step so far, and so other clients can read them."""
        self._updater.settle()
        if self._cache is not None:
            self._cache.flush()

    @property
    def cache_stats(self) -> CacheStats:
        """The cache's hit rate, contents and traffic. Without a cache, they are all 0."""
        return CacheStats() if self._cache is None else self._cache.stats

    def state_dict(self) -> dict[str, Any]:
        """Return the groups' settings, the state of `dense`, and that of small tables' rows."""
        self._link_groups()
        for hook in self._optimizer_state_dict_pre_hooks.values():
            hook(self)
        if (inner := self._inner) is None or inner.has_usual_state:
            groups = list(map(_without_other_rows, self.param_groups))
            state = numbered(inner.state(groups) if inner else {}, groups)
        else:  # the first release's form, in which that of `dense` may be anything
            state = {"groups": _settings(self._own_groups), "dense": inner.optimizer.state_dict()}
        self._row_states.add_to(state, _groups_in(state))
        return self._apply_hooks(self._optimizer_state_dict_post_hooks, state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the `state_dict` of an optimizer with the same tables."""
        self._link_groups()
        state_dict = self._apply_hooks(self._optimizer_load_state_dict_pre_hooks, dict(state_dict))
        inner, own_groups, is_usual = self._inner, self._own_groups, "groups" not in state_dict
        groups = _groups_in(state_dict)
        if is_usual:
            is_alike = _group_shapes(groups) == _group_shapes(self.param_groups)
        else:
            is_alike = _table_names(groups) == _table_names(own_groups)
            is_alike &= (state_dict["dense"] is None) == (inner is None)
        if not is_alike:
            tables = list(filter(None, _table_names(groups)))
            raise InvalidInputError(
                f"the saved optimizer had the tables {tables}, or another `dense`"
            )
        self._row_states.load_from(state_dict, groups)
        if inner is not None and is_usual:
            dense_state = {"state": state_dict["state"], "param_groups": groups[len(own_groups) :]}
            inner.load(dense_state, set(parameters_in(groups[: len(own_groups)])))
        elif inner is not None:
            inner.optimizer.load_state_dict(state_dict["dense"])
        for group, settings in zip(own_groups, _settings(groups), strict=False):
            group.update(settings)
            group.pop(HASH_KEY, None)
        self._link_groups()
        self._decays = [group.get("weight_decay") for group in own_groups]
        for hook in self._optimizer_load_state_dict_post_hooks.values():
            hook(self)

    def _table_groups(self) -> list[dict[str, Any]]:
        """Return a parameter group for each table, with its current rate on the shards."""
        groups, cluster_states = [], {}
        for (queue, name), weights in self._tables.items():
            connection = queue.planner.connection
            if queue not in cluster_states:
                cluster_states[queue] = queue.run(connection.describe_cluster())
            optimizer = connection.healthy_table(name, cluster_states[queue]).optimizer
            parameters = [weight.parameter for weight in weights]
            groups.append(
                {"params": parameters, "lr": getattr(optimizer, "lr", 0.0), "table": name}
            )
        return groups

    def _bind_groups(self) -> None:
        for group, weights in zip(self._own_groups, self._tables.values(), strict=False):
            for weight in weights:
                weight.group = group["params"]

    def _apply_hooks(self, hooks: Mapping[int, Any], state: dict[str, Any]) -> dict[str, Any]:
        for hook in hooks.values():
            state = state if (result := hook(self, state)) is None else result
        return state

    def _link_groups(self) -> None:
        if (inner := self._inner) is not None:
            self.param_groups[len(self._own_groups) :] = inner.groups()  # type: ignore[assignment]
            self.state = inner.optimizer.state

    def _before_step(self, is_skipped: bool) -> None:
        self._updater.settle()
        self._link_groups()
        if self._inner is not None:
            self._inner.apply_settings(self._own_groups)
        if (decays := [group.get("weight_decay") for group in self._own_groups]) != self._decays:
            pairs = zip(self._own_groups, decays, self._decays, strict=True)
            changed_group = next(group for group, decay, old_decay in pairs if decay != old_decay)
            raise setting_refused("weight_decay", changed_group.get("table", "dense"))
        for weight in self._weights:
            if weight.foreign_generation is not None or weight.matrix is not None:
                weight.before_step()
        # A GradScaler leaves the unscaling to the step if `_step_supports_amp_scaling` is set.
        if (scale := getattr(self, "grad_scale", None)) is not None and not is_skipped:
            with Unguarded():
                for parameter in parameters_in(self.param_groups):
                    if parameter.grad is not None:
                        parameter.grad.mul_(1 / float(scale))

    def _prepare_updates(self, is_skipped: bool) -> list[Update]:
        if is_skipped:
            return self._updater.prepare_skip()
        return self._updater.prepare([float(group["lr"]) for group in self._own_groups])


def _refuse_copy(*_: object, **__: object) -> NoReturn:
    raise InvalidInputError(
        "a copy of a TableOptimizer has no tables. A copy of an offloaded model is plain PyTorch, "
        "so give it an optimizer of PyTorch's"
    )


def _tie_modules_of_one_table(modules: list[TableModule]) -> None:
    """Give them one parameter, so that a tool such as clipping sees each key's whole gradient."""
    firsts: dict[object, TableModule] = {}
    for module in modules:
        weight, parameter = module.table_weight, module.table_weight.parameter
        if parameter.requires_grad:
            key = weight.queue, weight.name, parameter.device, parameter.dtype
            first = firsts.setdefault(key, module)
            if first.table_weight is not weight and not weight.slots.count:
                module.tie_to(first)


def _without_other_rows(group: dict[str, Any]) -> Mapping[str, Any]:
    """Leave out a table's `other_rows`, which comes and goes."""
    if "table" not in group:
        return group
    return group | {"params": [p for p in group["params"] if isinstance(p, TableParameter)]}


def _groups_in(state_dict: Mapping[str, Any]) -> Any:
    return state_dict["groups" if "groups" in state_dict else "param_groups"]


def _settings(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{name: value for name, value in group.items() if name != "params"} for group in groups]


def _table_names(groups: list[dict[str, Any]]) -> list[str | None]:
    return [group.get("table") for group in groups]


def _group_shapes(groups: list[dict[str, Any]]) -> list[tuple[str | None, int]]:
    return [
        (group.get("table"), 0 if "table" in group else len(group["params"])) for group in groups
    ]
