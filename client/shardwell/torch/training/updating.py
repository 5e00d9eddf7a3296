"""The tables' part of an optimizer's step: averaging their gradients, and applying them."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch

from shardwell.protocol.optimizers import GradientOptimizer, checked_rate
from shardwell.sync import SyncCommunicator, SyncSparseTable
from shardwell.tables.routed_push import RoutedPush
from shardwell.torch.distributed.averaging import Averaging
from shardwell.torch.rows.request_queue import RequestQueue
from shardwell.torch.training.dense_tables import DenseParameters
from shardwell.torch.weights.gradients import collect
from shardwell.torch.weights.weight import TableWeight, Unguarded

WeightsByTable = Mapping[tuple[RequestQueue, str], list[TableWeight]]
Update = Callable[[], None]


class TableUpdater:
    """The updates of one optimizer's tables. All are checked before any is applied."""

    def __init__(
        self,
        model: torch.nn.Module,
        tables: WeightsByTable,
        dense_tables: DenseParameters | None,
        communicator: SyncCommunicator | None,
        *,
        average: bool,
    ) -> None:
        self._tables = tables
        self._dense_tables = dense_tables
        self._averages = average
        self._weights = [weight for weights in tables.values() for weight in weights]
        self._queues: dict[RequestQueue, list[TableWeight]] = {}
        for weight in self._weights:
            self._queues.setdefault(weight.queue, []).append(weight)
        if communicator is not None:
            self._queues.setdefault(RequestQueue.of(communicator), [])
        self.has_communicator = any(queue.communicator for queue in self._queues)
        is_averaged = average and not self.has_communicator
        self.averaging = Averaging(model, self._weights if is_averaged else [])
        self._is_any_rank_full = False  # whether any rank had a full matrix after the last step
        self._group_rates: list[float] = []
        self._table_rates: dict[RequestQueue, dict[str, float]] = {}

    def settle(self) -> None:
        """Wait for the last step's pushes, and raise the error of any."""
        for queue in self._queues:
            queue.settle()

    def prepare_skip(self) -> list[Update]:
        """Return the calls that take a step with no gradient, as a communicator's ranks must."""
        return [queue.store.prepare(None) for queue in self._queues]

    def prepare(self, group_rates: list[float]) -> list[Update]:
        """Check the gradients and the rates, and return the calls that apply them.

        There is a rate for each table, and then one for any dense tables.
        """
        rates, shares = self._checked_rates(group_rates), None
        updates: list[Update] = []
        with Unguarded():
            if self.averaging.ranks is not None:
                if any(queue.store.needs_all_keys for queue in self._queues):
                    self.averaging.average()
                if not all(queue.store.needs_all_keys for queue in self._queues):
                    shares = self.averaging.shares()
                if self._is_any_rank_full and not self.averaging.is_due:
                    self.averaging.ranks.gather([0])  # all write back before any pushes
            for queue, weights in self._queues.items():
                if shares is not None and not queue.store.needs_all_keys:
                    if (share := shares[queue]) is not None:
                        share.rates = np.array([rates[queue][n] for n in share.routing.plan.order])
                    updates.append(partial(queue.push, [share] if share else []))
                    continue
                gradients = collect(weights, rates.get(queue, {}))
                if queue.communicator is None:
                    updates.append(queue.store.prepare(gradients))
                else:
                    pushes = queue.checked_pushes(gradients)
                    updates.append(self._prepare_shared(queue, pushes, group_rates[-1]))
        return updates

    def finish_step(self) -> None:
        """Wait until the next step may read rows, on this rank and on the others."""
        for queue in self._queues:
            queue.steps, queue.preloaded = queue.steps + 1, []
        if self._dense_tables is not None:
            self._dense_tables.pull()
        ranks = self.averaging.ranks
        full_weights = [weight for weight in self._weights if weight.matrix is not None]
        self._is_any_rank_full = False
        try:
            for queue in self._queues:
                queue.store.finish_step()
        finally:
            if self.averaging.is_joined:
                self.averaging.end_round()
            elif ranks is not None and not all(queue.overlaps for queue in self._queues):
                self._is_any_rank_full = bool(ranks.gather([bool(full_weights)]).any())
        for weight in full_weights:
            if ranks is not None or weight.is_aliased:
                weight.expand()
        if self._is_any_rank_full and ranks is not None:  # no rank may write before all have read
            ranks.gather([0])

    def _prepare_shared(
        self, queue: RequestQueue, pushes: list[RoutedPush], dense_rate: float
    ) -> Update:
        """Add the dense tables' gradients to a communicator's push, and average in sync mode."""
        if (dense := self._dense_tables) is not None and dense.queue is queue:
            has_rate = isinstance(dense.optimizer, GradientOptimizer)
            pushes += dense.gradients(dense_rate if has_rate else None)
        communicator = queue.communicator
        if communicator is not None and communicator.settings.mode == "sync" and self._averages:
            for push in pushes:
                push.values /= np.float32(communicator.group.size)
        return partial(queue.push, pushes)

    def _checked_rates(self, group_rates: list[float]) -> dict[RequestQueue, dict[str, float]]:
        if group_rates != self._group_rates:
            rates: dict[RequestQueue, dict[str, float]] = {}
            pairs = zip(self._tables.items(), group_rates, strict=False)
            for ((queue, name), weights), rate in pairs:
                table = weights[0].table
                is_direct = isinstance(table, SyncSparseTable)
                optimizer = table.spec.applied_optimizer if is_direct else table.spec.optimizer
                has_rate = isinstance(optimizer, GradientOptimizer)
                table_rate = checked_rate(optimizer, rate, name) if has_rate else math.nan
                rates.setdefault(queue, {})[name] = table_rate
            self._group_rates, self._table_rates = group_rates, rates
        return self._table_rates
