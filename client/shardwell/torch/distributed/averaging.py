"""Averages tables' gradients over the ranks of `torch.distributed`.

If nothing reads the gradients before the step, each key's go to one rank, which pushes their mean,
so a rank's traffic does not grow with the number of ranks. Once any rank has read one, as clipping
does, every rank gets the whole mean at the end of each backward pass, as it does for dense weights.
"""

import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch

from shardwell.cache.updates import first_not_finite
from shardwell.protocol.arrays import not_finite
from shardwell.protocol.bundles import Bundle
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.layout import ONE_SHARD, ShardLayout
from shardwell.protocol.plans import Plan
from shardwell.tables.routed_push import RoutedPush, merge
from shardwell.torch.distributed.ranks import Ranks, ranks_of, telling_of_a_long_wait
from shardwell.torch.rows.pooling import ADDRESS, ITEMS, WIDTH
from shardwell.torch.rows.request_queue import RequestQueue
from shardwell.torch.rows.routed import routed_by, share_of
from shardwell.torch.rows.store import Gradients
from shardwell.torch.weights.gradients import collect, distribute
from shardwell.torch.weights.weight import TableWeight, Unguarded

Shares = dict[RequestQueue, RoutedPush | None]
_NO_KEYS, _NO_VALUES = np.empty(0, np.uint64), np.empty(0, np.float32)
_DUTY = "step its TableOptimizer, and be the first to read a table's gradient in the same step"


class Averaging:
    """It belongs to one optimizer. With no weights to average, or one rank, it does nothing."""

    def __init__(self, model: torch.nn.Module, weights: Sequence[TableWeight]) -> None:
        self.is_due = True  # whether a backward pass may have come since the last mean
        self.is_joinable = False  # whether a rank that has run out of data will answer for it
        self.is_round_open = False  # whether such a rank waits to hear that the step is over
        self._is_read = False  # whether any rank has read a gradient before a step
        self._is_awaiting_step = False  # whether DDP has averaged the dense gradients
        self._has_met = False
        self._takers: list[int] = []  # the ranks that have data
        self._together: list[Averaging] = []
        self._model = weakref.ref(model)
        self._weights: dict[RequestQueue, list[TableWeight]] = {}
        for weight in weights:
            self._weights.setdefault(weight.queue, []).append(weight)
        self._ddp: Any = lambda: None
        self._ranks: Ranks | None = None

    @property
    def ranks(self) -> Ranks | None:
        if self._ranks is None and self._weights:
            self._ranks = ranks_of(self._model(), getattr(self._ddp(), "process_group", None))
        return self._ranks

    @property
    def is_joined(self) -> bool:
        """Whether ranks may run out of data, as they may within DDP's `join()`."""
        ddp = self._ddp()
        return ddp is not None and bool(ddp._join_config.enable)

    @cached_property
    def _mesh(self) -> Any:
        """The device mesh of the dense parameters, if FSDP shards them."""
        parameters = model.parameters() if (model := self._model()) is not None else ()
        return next(filter(None, (getattr(p, "device_mesh", None) for p in parameters)), None)

    def follow(self, ddp: torch.nn.Module, together: list["Averaging"]) -> bool:
        """Use the group of the model's wrapper. Return False if there is nothing to average.

        `together` are those of all the model's optimizers, in the order in which they run.
        """
        self._together = together
        if self._ddp() is not ddp:
            self._ddp, self._ranks = weakref.ref(ddp), None
        return self.ranks is not None

    def after_backward(self, is_synced: bool) -> None:
        self.is_due, self._is_awaiting_step = True, is_synced
        if is_synced and self.ranks is not None and (self._is_read or self.is_joined):
            self.average()

    def before_gradient_read(self) -> None:
        """Take the mean now. Ranks that read nothing take part when they come to their step."""
        if self.is_due and self._is_awaiting_step:
            self.average()

    def gradient_to_clip(self, weight: TableWeight) -> torch.Tensor | None:
        """Beside FSDP's sharded gradients, PyTorch clips only a `DTensor`, and on all ranks."""
        if self._mesh is None:
            return weight.parameter.grad
        from torch.distributed.tensor import DTensor, Replicate

        self.average()
        grad, placements = weight.parameter.grad, [Replicate()] * self._mesh.ndim
        return None if grad is None else DTensor.from_local(grad, self._mesh, placements)

    def reset(self) -> None:
        self.is_due, self._is_awaiting_step = True, False

    def average(self, *, has_data: bool = True) -> None:
        """Give every rank the whole mean as its gradient."""
        if self.is_due and self.ranks is not None:
            self._exchange(wants_all=True, has_data=has_data)

    def shares(self) -> Shares:
        """Return this rank's keys of the mean, having checked that all ranks' are finite."""
        if self.is_due and (shares := self._exchange(wants_all=self.is_joined)) is not None:
            return shares
        assert self.ranks is not None
        shares = dict.fromkeys(self._weights, None)
        for queue, weights in self._weights.items():
            if (mean := collect(weights, {})) is not None:
                if (bad := _bad_table(mean)) is not None:
                    raise not_finite(bad)
                own = share_of(mean, self._takers.index(self.ranks.rank), len(self._takers))
                shares[queue] = routed_by(own, self._plan(queue), _shards_of(queue))
        return shares

    def end_round(self) -> None:
        """Ranks without data meet the others once after each mean, whether these step or not."""
        if self.is_round_open and (ranks := self.ranks) is not None:
            self.is_round_open = False
            ranks.gather([0])

    def answer(self) -> None:
        """Take part in the others' means with no gradient, on a rank that has run out of data."""
        together = [other for other in self._together or [self] if other.ranks is not None]
        if together[:1] == [self] and self._ddp().require_forward_param_sync:
            for other in together:
                other.is_due = True
                other.average(has_data=False)
            for other in together:
                other.end_round()

    def _exchange(self, *, wants_all: bool, has_data: bool = True) -> Shares | None:
        """Return this rank's share, or None if some rank wanted all and so every rank got it."""
        ranks = self.ranks
        assert ranks is not None
        if self.is_joined and not self.is_joinable:
            raise InvalidInputError(
                "ranks that run out of data must also answer for the tables: use the model's "
                "join(), or give Join the TableOptimizer after the model"
            )
        shares: Shares = {}
        names = [name for queue in self._weights for name in self._plan(queue).order]
        with Unguarded(), nullcontext() if self._has_met else telling_of_a_long_wait(_DUTY):
            self._before_exchange(has_data)
            local = {queue: collect(weights, {}) for queue, weights in self._weights.items()}
            parts = {queue: self._parts(local[queue], queue, wants_all) for queue in local}
            bad = [names.index(name) for name in map(_bad_table, local.values()) if name]
            sizes = [part.sizes for own in parts.values() for part in own]
            told = ranks.gather(np.concatenate([[wants_all, has_data, max([-1, *bad])], *sizes]))
            self._has_met, self._takers = True, np.flatnonzero(told[:, 1]).tolist()
            gets_all, has_all = bool(told[:, 0].any()), told[:, :1] > 0
            if not gets_all and (number := int(told[:, 2].max())) >= 0:
                raise not_finite(names[number])
            told = told[:, 3:].astype(np.int64)
            for queue, own in parts.items():
                every, told = np.hsplit(told, [ranks.size * own[0].sizes.size])
                every = every.reshape(ranks.size, ranks.size, -1)  # by sender, receiver and table
                received = every[:, ranks.rank]
                if gets_all:  # a rank that had not expected this has told of its keys in parts
                    received = np.where(has_all, received, every.sum(1))
                    own = own if wants_all else self._parts(local[queue], queue, True)
                layout = ONE_SHARD if gets_all else _shards_of(queue)
                shares[queue] = self._mean(queue, own, received, layout)
                if gets_all:
                    distribute(shares[queue], self._weights[queue])
        if gets_all:
            self.is_due, self.is_round_open, self._is_read = False, self.is_joined, True
        return None if gets_all else shares

    def _before_exchange(self, has_data: bool) -> None:
        assert self.ranks is not None
        for weights in self._weights.values():
            for weight in weights:
                if weight.matrix is not None:
                    weight.before_step()  # no rank pushes before all have come here
                if not has_data:
                    weight.zero_grad()
                elif self._takers[:1] != [self.ranks.rank] and None in weight.slots.counts:
                    # All ranks hold the counts of an earlier mean, and only one may send them.
                    slots, counts = weight.slots.counts[None]
                    weight.slots.counts[None] = slots, 0 * counts

    def _parts(self, gradients: Gradients | None, queue: RequestQueue, whole: bool) -> list[Bundle]:
        """Return what to send each rank: the whole gradient, or the keys that it is to push."""
        assert self.ranks is not None
        plan, count = self._plan(queue), 1 if whole else self.ranks.size
        parts = [Bundle(plan, np.zeros_like(plan.widths), _NO_KEYS, 0, _NO_VALUES)] * count
        if gradients is not None:  # the ranks take the place of shards
            for rank, bundle, _ in routed_by(gradients, plan, ShardLayout.of_size(count)).bundles():
                parts[rank] = bundle
        return parts * (self.ranks.size // count)

    def _mean(
        self, queue: RequestQueue, parts: list[Bundle], sizes: Any, layout: ShardLayout
    ) -> RoutedPush | None:
        assert self.ranks is not None
        has_counts = any(weight.table.spec.counts for weight in self._weights[queue])
        if not (bundles := self.ranks.trade(parts, sizes, has_counts)):
            return None
        is_whole = not self.is_joined or self._ddp()._divide_by_initial_world_size
        mean = merge(bundles, self._plan(queue), layout, first_rate=True)
        mean.values /= np.float32(self.ranks.size if is_whole else len(self._takers))
        return mean

    def _plan(self, queue: RequestQueue) -> Plan:
        names = dict.fromkeys([weight.name for weight in self._weights[queue]])
        return queue.planner.connection.plan(tuple(names))


def _shards_of(queue: RequestQueue) -> ShardLayout:
    return queue.planner.connection.cluster.layout


def _bad_table(gradients: Gradients | None) -> str | None:
    """Return the name of a table whose gradient is not finite."""
    if gradients is None:
        return None
    columns = (gradients.runs[:, column].copy() for column in (ITEMS, WIDTH, ADDRESS))
    return gradients.tables[number] if (number := first_not_finite(*columns)) >= 0 else None
