"""A module's gradient between backward and the optimizer's step."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from shardwell.protocol.bundles import Bundle
from shardwell.protocol.plans import plan_of
from shardwell.tables.outgoing import Outgoing, merge, tables_in
from shardwell.tables.planner import Planner
from shardwell.tables.routing import put_runs, take_runs

if TYPE_CHECKING:
    from shardwell.torch.stand_in import StandIn

NORM_TYPES = (1, 2, math.inf)  # that are worked out over all ranks


class Share(NamedTuple):
    """One table's gradient, within that of a lookup of several."""

    push: Outgoing
    number: int


class RowGradient:
    """What backward passes have left for one anchor, with one summed row for each key of each.

    Those of one table are `tied`, and tools find their whole gradient with its `holder`.
    """

    def __init__(self, planner: Planner) -> None:
        self.tied = [self]
        self.stand_in: StandIn | None = None  # through which tools reach it
        self.drops = 0  # times that the anchor's grad was set to None
        self._planner = planner
        self.clear()

    def __deepcopy__(self, _: object) -> "RowGradient":
        return RowGradient(self._planner)  # a parameter's copy has no gradient either

    def clear(self, *, is_dropped: bool = False) -> None:
        self.drops += is_dropped
        self.local: list[Share] = []
        self.averaged: list[Share] = []  # this rank's keys of the mean over all ranks
        self.norms: torch.Tensor | None = None  # of that whole mean, if they are known
        self.is_spread = False  # whether other ranks have a part of it
        self.is_spent = False  # by a step; it can still be looked at
        self.is_zeroed = False
        self.lacks_spent = False  # which PyTorch would still have, since nothing zeroed it
        self.is_unscaled = False
        self.changes = 0  # that tools have made through this module's anchor
        self._lent: tuple[Share, torch.Tensor] | None = None

    @property
    def holder(self) -> "RowGradient":
        """The first of the tied ones that has any of it."""
        return next((each for each in self.tied if each.local or each.averaged), self.tied[0])

    def take(self, *, local_only: bool = False) -> list[Share]:
        """Its shares, with whatever tools have done to them."""
        if self._lent is not None:
            (share, rows), self._lent = self._lent, None
            runs = share.push.routing.word_runs()[share.number]
            put_runs(share.push.values, runs, rows.detach().float().cpu().numpy())
            share.push.is_checked = False
        return self.local if local_only or not self.averaged else self.averaged + self.local

    def lend(self, like: torch.Tensor) -> torch.Tensor:
        """The table's gradient with a row for each key, for a tool to read or change."""
        if self._lent is not None:
            return self._lent[1]
        dtype = torch.float64 if like.dtype == torch.float64 else torch.float32
        if self is not self.holder:
            return like.new_zeros(1, dtype=dtype)
        self.gather()
        if not (shares := self.take()):
            return like.new_zeros(1, dtype=dtype)
        (share,) = shares
        width = int(share.push.routing.plan.widths[share.number])
        runs = share.push.routing.word_runs()[share.number]
        if not runs:
            return like.new_zeros(1, dtype=dtype)
        rows = torch.from_numpy(take_runs(share.push.values, runs, width)).to(like.device, dtype)
        if self.is_spent:  # its push may be under way
            return rows
        self._lent = share, rows
        return rows

    def gather(self) -> None:
        """Leave the holder with all that the tied ones have, as one share."""
        first, shares = self.holder, [share for each in self.tied for share in each.take()]
        is_averaged = bool(first.averaged)
        if len(shares) > 1 and (push := as_one_push(shares, self._planner)) is not None:
            shares = [Share(push, 0)]
        for each in self.tied:
            each.local, each.averaged = [], []
        (first.averaged if is_averaged else first.local).extend(shares[:1])


def as_one_push(shares: Sequence[Share], planner: Planner) -> Outgoing | None:
    """To the tables that now have these names. None if there are no keys."""
    numbers: dict[Outgoing, set[int]] = {}
    for push, number in shares:
        numbers.setdefault(push, set()).add(number)
    connection = planner.connection
    if len(numbers) == 1:
        ((push, own),) = numbers.items()
        routing = push.routing
        if len(own) == len(routing.plan.tables) and planner.is_current(routing):
            return push if routing.keys.size else None
    bundles = [each for push, own in numbers.items() for each in _bundles_of(push, own)]
    if not bundles:
        return None
    plan = connection.plan(tables_in(bundles))
    return merge(bundles, plan, connection.cluster.layout, first_rate=True)


def _bundles_of(push: Outgoing, numbers: set[int]) -> list[Bundle]:
    whole = [bundle for _, bundle, _ in push.bundles()]
    if len(numbers) == len(push.routing.plan.tables):
        return whole
    return [
        Bundle(
            plan_of((table,)),
            np.array([keys.stop - keys.start]),
            bundle.keys[keys],
            words.stop - words.start,
            None if bundle.values is None else bundle.values[words],
            None if bundle.counts is None else bundle.counts[keys],
        )
        for bundle in whole
        for number, (table, keys, words) in enumerate(bundle.spans())
        if number in numbers and keys.start < keys.stop
    ]
