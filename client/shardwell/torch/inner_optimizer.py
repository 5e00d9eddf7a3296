"""The PyTorch optimizer inside a `TableOptimizer`, seen without the anchors that it may hold.

Anchors are in their tables' groups. A tool that also met them here would clip them twice.
"""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch

from shardwell.torch.table_module import TableModule

Group = MutableMapping[str, Any]
_OF_A_RULE = "momentum", "nesterov", "betas", "amsgrad", "lr_decay", "weight_decay"
_BY_NORM = re.compile("lars|larc|lamb|adafactor", re.IGNORECASE)


class InnerOptimizer:
    def __init__(self, optimizer: torch.optim.Optimizer, anchors: Iterable[torch.Tensor]) -> None:
        self.optimizer = optimizer
        self._anchors = set(anchors)
        self._size = 0
        self._held: list[torch.Tensor] = []  # the anchors among its parameters
        self._views: dict[int, Group] = {}
        self._was_compared = False
        self._paired: tuple[int, int] | None = None  # a table's group, and that with its anchor
        self._rates = 0.0, 0.0  # of those two, at the last step
        self._frozen = [each for each in self._anchors if not each.requires_grad]

    @property
    def has_usual_state(self) -> bool:
        return type(self.optimizer).state_dict is torch.optim.Optimizer.state_dict

    def groups(self) -> list[Group]:
        groups = self.optimizer.param_groups
        if (size := sum([len(group["params"]) for group in groups])) != self._size:
            self._size = size
            self._held = [each for each in parameters_in(groups) if each in self._anchors]
            self._views = {
                number: _WithoutAnchors(self.optimizer, number, self._anchors)
                for number, group in enumerate(groups)
                if not self._anchors.isdisjoint(group["params"])
            }
        return [self._views.get(number, group) for number, group in enumerate(groups)]

    def replace_groups(self, groups: Iterable[Group]) -> None:
        plain = [each if isinstance(each, dict) else dict(each) for each in groups]
        self.optimizer.param_groups, self._size = plain, -1

    def add_group(self, group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(group)
        self._was_compared &= self._anchors.isdisjoint(self.optimizer.param_groups[-1]["params"])

    def compare(self, tables: Sequence[Group], modules: Sequence[TableModule]) -> None:
        """Log what a group that holds an anchor would have done to an `nn.Embedding`.

        That is done at the first step, and when a table is unfrozen or its anchor is added.
        """
        thawed = {each for each in self._frozen if each.requires_grad}
        if self._was_compared and not thawed:
            self._compare_changes(tables)
            return
        self._frozen = [each for each in self._frozen if each not in thawed]
        self._was_compared, own = True, {each.get("table"): each for each in tables}
        by_anchor: dict[torch.Tensor, TableModule] = {
            each.anchor: each for each in modules if each.anchor.requires_grad
        }
        lost: dict[str, set[str]] = {}
        for number, group in enumerate(self.optimizer.param_groups):
            held = [by_anchor[each] for each in group["params"] if each in by_anchor]
            for module in held:
                table, optimizer = own[module.slot.name], module.table.spec.optimizer
                if self._paired is None and "initial_lr" not in group and group.get("lr"):
                    self._paired = [each is table for each in tables].index(True), number
                    self._rates = float(table["lr"]), float(group["lr"])
                # With another rule, as Adam beside AdaGrad, another rate is to be expected.
                is_alike = type(optimizer).__name__.lower() == type(self.optimizer).__name__.lower()
                is_meant = is_alike or len(held) == len(group["params"])
                differs = {
                    "weight_decay": group.get("weight_decay")
                    and not getattr(optimizer, "weight_decay", 0),
                    "lr": is_meant and group.get("lr") != table["lr"],
                    "scaling by a weight's norm": _BY_NORM.search(type(self.optimizer).__name__),
                    "maximize": group.get("maximize"),
                    "step hook": getattr(self.optimizer, "_optimizer_step_pre_hooks", None),
                    "scheduler": "initial_lr" in group and "initial_lr" not in table,
                }
                for name in _OF_A_RULE if is_alike else ():
                    if group.get(name) and group[name] != getattr(optimizer, name, None):
                        differs[name] = True
                for setting in filter(differs.get, differs):
                    lost.setdefault(setting, set()).add(module.slot.name)
        named = {by_anchor[each].slot.name for each in self._held if each in by_anchor}
        late = {by_anchor[each].slot.name for each in thawed} - named
        for name in sorted(late):
            logging.getLogger("shardwell").warning(
                "table %r was unfrozen, and trains at the rate %g of its own group in the "
                "TableOptimizer. Lightning's fine-tuning does not reach that group: set its lr",
                name,
                own[name]["lr"],
            )
        if named and (left_out := {each.slot.name for each in by_anchor.values()} - named - late):
            logging.getLogger("shardwell").warning(
                "the dense optimizer leaves out the tables %s, but a TableOptimizer trains all of "
                "its model's. Freeze them, or give it only a part of the model",
                sorted(left_out),
            )
        for setting, names in lost.items():
            logging.getLogger("shardwell").warning(
                "the dense optimizer's %s does not reach the tables %s. They take their settings "
                "from their specs, and their rates from the TableOptimizer's groups",
                setting,
                sorted(names),
            )

    def _compare_changes(self, tables: Sequence[Group]) -> None:
        """An `nn.Embedding` would have had one rate with the group that holds its anchor."""
        if self._paired is None or self._paired[1] >= len(self.optimizer.param_groups):
            return
        table, group = tables[self._paired[0]], self.optimizer.param_groups[self._paired[1]]
        before, self._rates = self._rates, (float(table["lr"]), float(group["lr"] or 0))
        if before != self._rates:
            self._paired = None  # a scheduler that has changed both may later hold one at its floor
        if (before[0] == self._rates[0]) != (before[1] == self._rates[1]):
            logging.getLogger("shardwell").warning(
                "of the rates of table %r and of the dense optimizer, only one was changed. Each "
                "table is a group: to change all rates, go through the TableOptimizer's groups",
                table["table"],
            )

    def step(self) -> None:
        grads = [anchor.grad for anchor in self._held]
        for anchor in self._held:
            anchor.grad = None
        try:
            self.optimizer.step()
        finally:
            for anchor, grad in zip(self._held, grads, strict=True):
                anchor.grad = grad

    def state(self) -> dict[Any, Any]:
        """By parameter. PyTorch's checkpoints want an entry for each, if there is one for any."""
        for anchor in self._anchors.difference(self._held):
            self.optimizer.state.pop(anchor, None)  # which a tool has made by looking for it
        saved = self.optimizer.state_dict()
        state = by_parameter(saved, self.optimizer.param_groups)
        return {anchor: {} for anchor in self._anchors} | state if state else {}

    def load(self, state: Mapping[Any, Any], settings: Sequence[Mapping[str, Any]]) -> None:
        groups = self.optimizer.param_groups
        others = self._anchors.difference(self._held)
        own = {key: each for key, each in state.items() if key not in others and each != {}}
        saved = [
            {**new, "params": old["params"]} for new, old in zip(settings, groups, strict=True)
        ]
        self.optimizer.load_state_dict(numbered(own, saved))


def parameters_in(groups: Iterable[Mapping[str, Any]]) -> list[Any]:
    return [each for group in groups for each in group["params"]]


def numbered(state: Mapping[Any, Any], groups: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """PyTorch's form of an optimizer's `state_dict`, in which numbers stand for parameters."""
    numbers = {each: number for number, each in enumerate(parameters_in(groups))}
    return {
        "state": {numbers.get(key, key): each for key, each in state.items()},
        "param_groups": [
            {**group, "params": [numbers[each] for each in group["params"]]} for group in groups
        ],
    }


def by_parameter(saved: Mapping[str, Any], groups: Sequence[Mapping[str, Any]]) -> dict[Any, Any]:
    """The state in a `state_dict`, for the parameters of these groups."""
    parameters = dict(zip(parameters_in(saved["param_groups"]), parameters_in(groups), strict=True))
    return {parameters.get(key, key): each for key, each in saved["state"].items()}


class _WithoutAnchors(Group):
    """A scheduler's changes reach the group itself."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, number: int, anchors: set[torch.Tensor]
    ) -> None:
        self._optimizer = optimizer
        self._number = number
        self._parameters = [each for each in self._group["params"] if each not in anchors]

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
