"""Averages tables' gradients over the ranks of `torch.distributed`.

If nothing reads the gradients before the step, each key's go to one rank, which pushes their mean,
so a rank's traffic does not grow with the number of ranks. Once any rank has read one, as clipping
does, every rank gets the whole mean at the end of each backward pass, as it does for dense weights.
"""

import weakref
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardwell.cache.updates import first_not_finite
from shardwell.protocol.arrays import not_finite
from shardwell.protocol.bundles import Bundle
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.layout import ONE_SHARD, ShardLayout
from shardwell.protocol.plans import Plan
from shardwell.tables.routed_push import RoutedPush, merge
from shardwell.torch.distributed.ranks import Ranks, ranks_of, warn_on_long_wait
from shardwell.torch.rows.pooling import ADDRESS, ITEMS, WIDTH
from shardwell.torch.rows.request_queue import RequestQueue
from shardwell.torch.rows.routed import routed_by, share_of
from shardwell.torch.rows.store import Gradients
from shardwell.torch.weights.gradients import collect, distribute
from shardwell.torch.weights.weight import TableWeight, Unguarded

Shares = dict[RequestQueue, RoutedPush | None]
_NO_KEYS, _NO_VALUES = np.empty(0, np.uint64), np.empty(0, np.float32)
_COLLECTIVE_ACTION = (
    "step its TableOptimizer, and be the first to read a table's gradient in the same step"
)


class Averaging:
    """The gradient averaging of one optimizer. With no weights or one rank, it does nothing."""

    def __init__(self, model: torch.nn.Module, weights: Sequence[TableWeight]) -> None:
        self.is_due = True  # whether a backward pass may have come since the last mean
        self.is_joinable = False  # whether a rank that has run out of data will answer for it
        self.is_round_open = False  # whether such a rank waits to hear that the step is over
        self._is_read = False  # whether any rank has read a gradient before a step
        self._is_awaiting_step = False  # whether DDP has averaged the dense gradients
        self._has_exchanged = False
        self._active_ranks: list[int] = []  # the ranks that have data
        self._siblings: list[Averaging] = []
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

    def follow(self, ddp: torch.nn.Module, siblings: list["Averaging"]) -> bool:
        """Use the group of the model's wrapper. Return False if there is nothing to average.

        `siblings` are those of all the model's optimizers, in the order in which they run.
        """
        self._siblings = siblings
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
        """Return the gradient, as a `DTensor` under FSDP, which PyTorch's clipping then needs."""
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
                if (bad_table := _bad_table(mean)) is not None:
                    raise not_finite(bad_table)
                place = self._active_ranks.index(self.ranks.rank)
                share = share_of(mean, place, len(self._active_ranks))
                shares[queue] = routed_by(share, self._plan(queue), _shards_of(queue))
        return shares

    def end_round(self) -> None:
        """Pass the barrier at which ranks without data wait after each mean, step or no step."""
        if self.is_round_open and (ranks := self.ranks) is not None:
            self.is_round_open = False
            ranks.gather([0])

    def shadow_step(self) -> None:
        """Take part in the others' means with no gradient, on a rank that has run out of data."""
        siblings = [other for other in self._siblings or [self] if other.ranks is not None]
        if siblings[:1] == [self] and self._ddp().require_forward_param_sync:
            for other in siblings:
                other.is_due = True
                other.average(has_data=False)
            for other in siblings:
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
        warning = nullcontext() if self._has_exchanged else warn_on_long_wait(_COLLECTIVE_ACTION)
        with Unguarded(), warning:
            self._before_exchange(has_data)
            gradients = {queue: collect(weights, {}) for queue, weights in self._weights.items()}
            parts = {queue: self._parts(gradients[queue], queue, wants_all) for queue in gradients}
            sends_all, sizes = self._announce(gradients, parts, wants_all, has_data)
            gets_all = bool(sends_all.any())
            for queue, bundles in parts.items():
                received_sizes = sizes[queue][:, ranks.rank]
                if gets_all:  # a rank that had not expected this has announced its keys in parts
                    received_sizes = np.where(sends_all, received_sizes, sizes[queue].sum(1))
                    bundles = bundles if wants_all else self._parts(gradients[queue], queue, True)
                layout = ONE_SHARD if gets_all else _shards_of(queue)
                shares[queue] = self._mean(queue, bundles, received_sizes, layout)
                if gets_all:
                    distribute(shares[queue], self._weights[queue])
        if gets_all:
            self.is_due, self.is_round_open, self._is_read = False, self.is_joined, True
        return None if gets_all else shares

    def _announce(
        self,
        gradients: Mapping[RequestQueue, Gradients | None],
        parts: Mapping[RequestQueue, list[Bundle]],
        wants_all: bool,
        has_data: bool,
    ) -> tuple[NDArray[np.bool_], dict[RequestQueue, NDArray[np.int64]]]:
        """Tell all ranks, in one collective, what each is about to send.

        Return a column that says which ranks want the whole mean, and each queue's key counts by
        sender, receiver and table. If none does, all raise for any rank's non-finite gradient.
        """
        ranks = self.ranks
        assert ranks is not None
        names = [name for queue in self._weights for name in self._plan(queue).order]
        bad_tables = [names.index(name) for name in map(_bad_table, gradients.values()) if name]
        flags = [wants_all, has_data, max(bad_tables, default=-1)]
        own_sizes = [part.sizes for bundles in parts.values() for part in bundles]
        headers = ranks.gather(np.concatenate([flags, *own_sizes])).astype(np.int64)
        sends_all, are_active, bad_numbers, rest = np.hsplit(headers, [1, 2, 3])
        self._has_exchanged, self._active_ranks = True, np.flatnonzero(are_active).tolist()
        if not sends_all.any() and (number := int(bad_numbers.max())) >= 0:
            raise not_finite(names[number])
        sizes = {}
        for queue, bundles in parts.items():
            columns, rest = np.hsplit(rest, [ranks.size * bundles[0].sizes.size])
            sizes[queue] = columns.reshape(ranks.size, ranks.size, -1)
        return sends_all > 0, sizes

    def _before_exchange(self, has_data: bool) -> None:
        assert self.ranks is not None
        for weights in self._weights.values():
            for weight in weights:
                if weight.matrix is not None:
                    weight.before_step()  # no rank pushes before all have come here
                if not has_data:
                    weight.zero_grad()
                elif self._active_ranks[:1] != [self.ranks.rank] and None in weight.slots.counts:
                    # All ranks hold the counts of an earlier mean, and only one may send them.
                    slots, counts = weight.slots.counts[None]
                    weight.slots.counts[None] = slots, 0 * counts

    def _parts(
        self, gradients: Gradients | None, queue: RequestQueue, sends_all: bool
    ) -> list[Bundle]:
        """Return what to send each rank: the whole gradient, or the keys that it is to push."""
        assert self.ranks is not None
        plan, count = self._plan(queue), 1 if sends_all else self.ranks.size
        parts = [Bundle(plan, np.zeros_like(plan.widths), _NO_KEYS, 0, _NO_VALUES)] * count
        if gradients is not None:  # the ranks take the place of shards
            for rank, bundle, _ in routed_by(gradients, plan, ShardLayout.of_size(count)).bundles():
                parts[rank] = bundle
        return parts * (self.ranks.size // count)

    def _mean(
        self,
        queue: RequestQueue,
        parts: list[Bundle],
        sizes: NDArray[np.int64],
        layout: ShardLayout,
    ) -> RoutedPush | None:
        assert self.ranks is not None
        has_counts = any(weight.table.spec.counts for weight in self._weights[queue])
        if not (bundles := self.ranks.all_to_all(parts, sizes, has_counts)):
            return None
        counts_all = not self.is_joined or self._ddp()._divide_by_initial_world_size
        mean = merge(bundles, self._plan(queue), layout, first_rate=True)
        mean.values /= np.float32(self.ranks.size if counts_all else len(self._active_ranks))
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
