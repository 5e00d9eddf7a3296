"""The PyTorch optimizer inside a `TableOptimizer`, seen without the tables that it may hold.

Tables' parameters are in groups of their own. A tool that also met them here would clip them twice.
"""

from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch

from shardwell.protocol.errors import InvalidInputError
from shardwell.torch.weights.foreign_optimizers import LEAVE_OUT_TABLES
from shardwell.torch.weights.parameter import TableParameter

Group = MutableMapping[str, Any]
# The settings that change an update, and the values with which they do nothing.
_NEUTRAL = {"weight_decay": 0, "momentum": 0, "lr_decay": 0, "maximize": False, "amsgrad": False}


class InnerOptimizer:
    """The optimizer that was given as `dense`, with the tables hidden from its groups."""

    def __init__(self, optimizer: torch.optim.Optimizer, tables: Iterable[torch.Tensor]) -> None:
        self.optimizer = optimizer
        self._tables = set(tables)
        self._size = 0
        self._held: list[torch.Tensor] = []  # the tables among its parameters
        self._views: dict[int, Group] = {}
        self._rates: dict[int, Any] = {}  # at the last step, of the groups that have only tables

    @property
    def may_change_gradients(self) -> bool:
        """Whether its step is user code, which may clip the tables' gradients."""
        has_hooks = bool(getattr(self.optimizer, "_optimizer_step_pre_hooks", None))
        return has_hooks or not type(self.optimizer).__module__.startswith("torch.optim.")

    @property
    def has_usual_state(self) -> bool:
        return type(self.optimizer).state_dict is torch.optim.Optimizer.state_dict

    def groups(self) -> list[Group]:
        groups = self.optimizer.param_groups
        if (size := sum([len(group["params"]) for group in groups])) != self._size:
            self._size = size
            self._held = [
                parameter for parameter in parameters_in(groups) if parameter in self._tables
            ]
            self._views = {
                number: _WithoutTables(self.optimizer, number, self._tables)
                for number, group in enumerate(groups)
                if not self._tables.isdisjoint(group["params"])
            }
        return [self._views.get(number, group) for number, group in enumerate(groups)]

    def extra_settings(self, parameters: Sequence[torch.Tensor]) -> dict[str, Any]:
        """Return what a wrapper, such as SAM, has put in the group that holds these parameters."""
        return {
            name: value
            for group in self.optimizer.param_groups
            if not set(parameters).isdisjoint(group["params"])
            for name, value in group.items()
            if name not in self.optimizer.defaults and not name.startswith("param")
            if not name.endswith("lr")  # which a scheduler has added for the dense rate
        }

    def replace_groups(self, groups: Iterable[Group]) -> None:
        plain_groups = [group if isinstance(group, dict) else dict(group) for group in groups]
        self.optimizer.param_groups, self._size = plain_groups, -1

    def apply_settings(self, table_groups: Sequence[Group]) -> None:
        """Apply or refuse the settings of each group that has tables and nothing else."""
        groups = self.optimizer.param_groups
        for number, view in self._views.items():
            if view["params"]:
                continue
            group = groups[number]
            weights = [p.table_weight for p in group["params"] if isinstance(p, TableParameter)]
            names = {weight.name for weight in weights}
            # The only group's rate is that of the optimizer, which the tables' own replaces.
            if len(groups) > 1 and self._rates.get(number) != (rate := group.get("lr")):
                self._rates[number] = rate
                for table_group in table_groups:
                    if table_group.get("table") in names and rate is not None:
                        table_group["lr"] = rate
            for weight in weights:
                table_optimizer = weight.table.spec.optimizer
                for name, value in group.items():
                    is_given = (
                        name in self.optimizer.defaults
                        and name != "lr"
                        and (value != _NEUTRAL.get(name, self.optimizer.defaults[name]))
                    )
                    if is_given and value != getattr(table_optimizer, name, None):
                        raise setting_refused(name, weight.name)

    def step(self) -> None:
        if self.may_change_gradients:
            try:
                self.optimizer.step()
            except (RuntimeError, LookupError) as error:
                if self._held:  # state that it made when it was built does not fit a later step
                    error.add_note(f"It may have failed on a table's parameter. {LEAVE_OUT_TABLES}")
                raise
            return
        # PyTorch's optimizers would pass over the tables anyway, but more slowly.
        groups = self.optimizer.param_groups
        all_parameters = {number: groups[number]["params"] for number in self._views}
        for number, view in self._views.items():
            groups[number]["params"] = view["params"]
        try:
            self.optimizer.step()
        finally:
            for number, parameters in all_parameters.items():
                groups[number]["params"] = parameters

    def state(self, groups: Sequence[Mapping[str, Any]]) -> dict[Any, Any]:
        """Return the state by parameter. PyTorch's checkpoints want an entry for each, or none."""
        for table in self._tables.difference(self._held):
            self.optimizer.state.pop(table, None)  # which a tool has made by looking for it
        state = _by_parameter(self.optimizer.state_dict(), self.optimizer.param_groups)
        state = {key: entry for key, entry in state.items() if key not in self._tables}
        return state and state | {p: {} for p in parameters_in(groups) if p in self._tables}

    def load(self, saved: Mapping[str, Any], of_tables: set[Any]) -> None:
        """Load the state of the dense groups. `of_tables` are the keys that tables have in it."""
        state = {
            k: entry for k, entry in saved["state"].items() if k not in of_tables and entry != {}
        }
        state = _by_parameter({**saved, "state": state}, self.groups())
        pairs = zip(saved["param_groups"], self.optimizer.param_groups, strict=True)
        groups = [
            {**saved_group, "params": live_group["params"]} for saved_group, live_group in pairs
        ]
        self.optimizer.load_state_dict(numbered(state, groups))


def setting_refused(name: str, table: str) -> InvalidInputError:
    return InvalidInputError(
        f"a parameter group gives table {table!r} a {name} that its optimizer does not have. Set "
        "it in the table's optimizer, as with offload's tables=, or with the table's configure"
    )


def parameters_in(groups: Iterable[Mapping[str, Any]]) -> list[Any]:
    return [parameter for group in groups for parameter in group["params"]]


def numbered(state: Mapping[Any, Any], groups: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return PyTorch's form of an optimizer's `state_dict`, in which parameters are numbers."""
    numbers = {parameter: number for number, parameter in enumerate(parameters_in(groups))}
    return {
        "state": {numbers.get(key, key): entry for key, entry in state.items()},
        "param_groups": [
            {**group, "params": [numbers[parameter] for parameter in group["params"]]}
            for group in groups
        ],
    }


def _by_parameter(
    state_dict: Mapping[str, Any], groups: Sequence[Mapping[str, Any]]
) -> dict[Any, Any]:
    """Return the state in a `state_dict`, keyed by the parameters of these groups."""
    parameters = dict(
        zip(parameters_in(state_dict["param_groups"]), parameters_in(groups), strict=True)
    )
    return {parameters.get(key, key): entry for key, entry in state_dict["state"].items()}


class _WithoutTables(Group):
    """A view of a parameter group that lacks its tables. A scheduler's changes reach the group."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, number: int, tables: set[torch.Tensor]
    ) -> None:
        self._optimizer = optimizer
        self._number = number
        self._parameters = [
            parameter for parameter in self._group["params"] if parameter not in tables
        ]

    @property
    def _group(self) -> dict[str, Any]:
        return self._optimizer.param_groups[self._number]  # a load replaces it

    def __getitem__(self, key: str) -> Any:
        return self._parameters if key == "params" else self._group[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._group[key] = value

    def __delitem__(self, key: str) -> None:
        del self._group[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._group)

    def __len__(self) -> int:
        return len(self._group)
