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
from numpy.typing import NDArray

from shardwell.protocol.arrays import is_finite, not_finite
from shardwell.protocol.bundles import Bundle
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.layout import ShardLayout
from shardwell.protocol.plans import Plan
from shardwell.tables.routed_push import RoutedPush, merge
from shardwell.torch.distributed.ranks import Ranks, ranks_of, telling_of_a_long_wait
from shardwell.torch.rows.request_queue import RequestQueue
from shardwell.torch.rows.routed import routed_by
from shardwell.torch.weights.gradients import collect, distribute
from shardwell.torch.weights.weight import TableWeight, Unguarded

Shares = dict[RequestQueue, RoutedPush | None]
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
        shares = {}
        for queue in self._weights:
            if (push := self._split(queue, len(self._takers))) is not None:
                push.require_finite()
            part = self._parts(push, self._takers)[self.ranks.rank]
            shares[queue] = None if part is None else self._merged([part], queue)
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
        with Unguarded(), nullcontext() if self._has_met else telling_of_a_long_wait(_DUTY):
            self._before_exchange(has_data)
            everyone = list(range(ranks.size))
            count = 1 if wants_all else ranks.size
            local = {queue: self._split(queue, count) for queue in self._weights}
            sizes = [self._sizes(local[queue], queue) for queue in self._weights]
            bad = max(map(self._bad_table, local.values()), default=-1)
            told = ranks.gather(np.concatenate([[wants_all, has_data, bad], *sizes], axis=None))
            self._has_met, self._takers = True, np.flatnonzero(told[:, 1]).tolist()
            wants_all = bool(told[:, 0].any())
            if not wants_all and (bad := int(told[:, 2].max())) >= 0:
                raise not_finite(self._names()[bad])
            starts = np.cumsum([3, *(table_sizes.size for table_sizes in sizes)])
            for queue, start, stop in zip(self._weights, starts, starts[1:], strict=False):
                every = told[:, start:stop].astype(np.int64).reshape(ranks.size, ranks.size, -1)
                parts = self._parts(local[queue], everyone)
                if wants_all:
                    whole = local[queue] if count == 1 else self._split(queue, 1)
                    parts = self._parts(whole, everyone)[:1] * ranks.size
                received = every.sum(1) if wants_all else every[:, ranks.rank]
                shares[queue] = self._mean(queue, parts, received)
                if wants_all:
                    distribute(shares[queue], self._weights[queue])
        if wants_all:
            self.is_due, self.is_round_open, self._is_read = False, self.is_joined, True
        return None if wants_all else shares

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

    def _mean(
        self, queue: RequestQueue, parts: Sequence[Bundle | None], sizes: Any
    ) -> RoutedPush | None:
        assert self.ranks is not None
        has_counts = any(weight.table.spec.counts for weight in self._weights[queue])
        if not (bundles := self.ranks.trade(parts, sizes, self._plan(queue), has_counts)):
            return None
        is_whole = not self.is_joined or self._ddp()._divide_by_initial_world_size
        mean = self._merged(bundles, queue)
        mean.values /= np.float32(self.ranks.size if is_whole else len(self._takers))
        return mean

    def _split(self, queue: RequestQueue, count: int) -> RoutedPush | None:
        """Route this rank's gradient to `count` ranks, which take the place of shards."""
        if (gradients := collect(self._weights[queue], {})) is None:
            return None
        return routed_by(gradients, self._plan(queue), ShardLayout.of_size(count))

    def _parts(self, push: RoutedPush | None, takers: list[int]) -> list[Bundle | None]:
        assert self.ranks is not None
        parts: list[Bundle | None] = [None] * self.ranks.size
        for taker, bundle, _ in push.bundles() if push else ():
            parts[takers[taker]] = bundle
        return parts

    def _sizes(self, push: RoutedPush | None, queue: RequestQueue) -> NDArray[np.int64]:
        """Count the keys for each rank and table."""
        assert self.ranks is not None
        sizes = np.zeros((self.ranks.size, len(self._plan(queue).tables)), np.int64)
        if push is not None:
            sizes[: len(push.routing.sizes)] = push.routing.sizes
        return sizes

    def _bad_table(self, push: RoutedPush | None) -> int:
        """Return the number of a table whose gradient is not finite, or -1."""
        if push is not None and not push.is_checked:
            for name, runs in zip(push.routing.plan.order, push.routing.word_runs(), strict=True):
                if not all(is_finite(push.values[run]) for run in runs):
                    return self._names().index(name)
        return -1

    def _merged(self, bundles: Sequence[Bundle], queue: RequestQueue) -> RoutedPush:
        layout = queue.planner.connection.cluster.layout
        return merge(bundles, self._plan(queue), layout, first_rate=True)

    def _names(self) -> list[str]:
        return [name for queue in self._weights for name in self._plan(queue).order]

    def _plan(self, queue: RequestQueue) -> Plan:
        names = dict.fromkeys([weight.name for weight in self._weights[queue]])
        return queue.planner.connection.plan(tuple(names))
