"""Averages an optimizer's tables' gradients over the ranks of `torch.distributed`.

Each key's gradients go to one rank, which pushes their mean. So the optimizer sees what it would
see on the joined batch, and a rank's traffic does not grow with the number of ranks.
"""

import logging
import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from shardwell.protocol.errors import InvalidInputError
from shardwell.tables.routing import take_runs
from shardwell.torch.courier import Courier
from shardwell.torch.gradients import Share, as_one_push
from shardwell.torch.ranks import Ranks, ranks_of, telling_of_a_long_wait
from shardwell.torch.table_module import TableModule


class Averaging:
    """`tables` has the modules of each table. With none, or with one rank, it does nothing."""

    def __init__(self, model: torch.nn.Module, tables: Sequence[list[TableModule]]) -> None:
        self.is_due = True  # whether a backward pass may have come since the last mean
        self.is_joinable = False  # whether a rank that has run out of data will answer for it
        self.is_round_open = False  # whether such a rank waits to hear that the step is over
        self.is_held_back = False  # whether the last backward pass was under DDP's no_sync
        self._has_told = self._has_met = False
        self._together: list[Averaging] = []
        self._model = weakref.ref(model)
        self._tables = tables
        self._ddp: Any = lambda: None
        self._ranks: Ranks | None = None

    @property
    def ranks(self) -> Ranks | None:
        if self._ranks is None and self._tables:
            self._ranks = ranks_of(self._model(), getattr(self._ddp(), "process_group", None))
        return self._ranks

    @property
    def is_synced(self) -> bool:
        """On a rank that has run out of data: whether the others' last backward took a mean."""
        return bool(getattr(self._ddp(), "require_forward_param_sync", True))

    @property
    def is_joined(self) -> bool:
        """Whether ranks may run out of data, as they may within DDP's `join()`."""
        ddp = self._ddp()
        return ddp is not None and bool(ddp._join_config.enable)

    def end_round(self) -> None:
        """Ranks without data meet the others once after each mean, whether these step or not."""
        if self.is_round_open and (ranks := self.ranks) is not None:
            self.is_round_open = False
            ranks.gather([0])

    def follow(self, ddp: torch.nn.Module, together: list["Averaging"]) -> bool:
        """Use the group of the model's wrapper. False if there is nothing to average.

        `together` are those of all the model's optimizers, in the order in which they run.
        """
        self._together = together
        if self._ddp() is not ddp:
            self._ddp, self._ranks = weakref.ref(ddp), None
        return self.ranks is not None

    def answer(self) -> None:
        """On a rank that has run out of data. The others take all their means before any step."""
        together = [each for each in self._together or [self] if each.ranks is not None]
        if together[:1] != [self] or not self.is_synced:
            return
        for each in together:
            each.is_due, each.is_held_back = True, False
            each.run(has_data=False)
        for each in together:
            each.end_round()

    def run(self, *, has_data: bool = True) -> None:
        """Every rank calls this at the same point."""
        if not self.is_due or (ranks := self.ranks) is None:
            return
        if self.is_held_back and not self._has_told:
            self._has_told = True
            logging.getLogger("shardwell").warning(
                "a step follows a backward pass under no_sync, as in local SGD. The ranks share "
                "their rows, so the tables' gradients are averaged all the same"
            )
        takers, divisor = self._takers(ranks, has_data)
        self.is_due, self.is_round_open = False, self.is_joined
        by_courier: dict[Courier, list[list[TableModule]]] = {}
        for modules in self._tables:
            for module in () if has_data else modules:
                module.slot.gradient.clear()
            by_courier.setdefault(modules[0].slot.courier, []).append(modules)
        duty = "step a TableOptimizer, unless it has average=False"
        with nullcontext() if self._has_met else telling_of_a_long_wait(duty):
            for courier, tables in by_courier.items():
                self._average(ranks, courier, tables, takers, divisor)
        self._has_met = True

    def _takers(self, ranks: Ranks, has_data: bool) -> tuple[list[int], int]:
        """The ranks that still step, and what a sum is divided by."""
        if not self.is_joined:
            return list(range(ranks.size)), ranks.size
        if not self.is_joinable:
            raise InvalidInputError(
                "ranks that run out of data must also answer for the tables: use the model's "
                "join(), or give Join the TableOptimizer after the model"
            )
        takers = np.flatnonzero(ranks.gather([has_data])).tolist()
        return takers, ranks.size if self._ddp()._divide_by_initial_world_size else len(takers)

    def _average(
        self,
        ranks: Ranks,
        courier: Courier,
        tables: list[list[TableModule]],
        takers: list[int],
        divisor: int,
    ) -> None:
        planner, gradients = courier.planner, [m.slot.gradient for each in tables for m in each]
        plan = planner.connection.plan(tuple(modules[0].slot.name for modules in tables))
        for gradient in gradients:
            if gradient.is_spent:
                gradient.clear()
        local = [share for each in gradients for share in each.take(local_only=True)]
        mean = ranks.average(
            as_one_push(local, planner),
            plan,
            planner.connection.cluster.layout,
            has_counts=any(modules[0].table.spec.counts for modules in tables),
            takers=takers,
            divisor=divisor,
        )
        rows = []
        for gradient in gradients:
            gradient.local, gradient.is_spread, gradient.norms = [], True, torch.zeros(3)
        for number, modules in enumerate(tables):
            first = modules[0].slot.gradient
            first.averaged += [] if mean is None else [Share(mean, number)]
            first.gather()
            shares = [(push.values, push.routing.word_runs()[n]) for push, n in first.take()]
            rows.append(take_runs(*shares[0], 1) if shares else np.empty(0, np.float32))
        for modules, norms in zip(tables, ranks.norms(rows), strict=True):
            modules[0].slot.gradient.norms = torch.from_numpy(norms).float()
            if norms[0] != 0 or modules[0].slot.gradient.take():
                modules[0].slot.show_gradient(modules[0].anchor)  # though only others used it
