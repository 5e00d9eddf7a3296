"""What a lookup of some modules needs that is the same in every step."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from shardwell.protocol.arrays import as_keys
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.plans import Plan
from shardwell.protocol.requests import Missing
from shardwell.tables.inputs import Keys
from shardwell.torch.lookups.features import Settings
from shardwell.torch.rows import pooling
from shardwell.torch.rows.preloading import spans_of
from shardwell.torch.weights.devices import to_host
from shardwell.torch.weights.weight import TableWeight

_PLANS_MAX = 32  # for each weight, so that features which come and go do not fill memory
_ID_TYPES = {torch.int64, torch.int32}


class TableIds(NamedTuple):
    """Ids as a store takes them. If padding was left out, `is_kept` marks the others."""

    plan: Plan
    sizes: list[int]
    ids: Keys
    is_kept: NDArray[np.bool_] | None


class LookupPlan:
    """The layout of a lookup: its features' order, their tables, and which of them are trained.

    Features that share a table come together. `order` has the caller's number of each feature.

    All other lists here are in that order, but for `names`, `weights`, `features_of` and
    `table_widths`, which are by table.
    """

    def __init__(
        self, settings: Sequence[Settings], trains: Sequence[bool], is_recorded: bool
    ) -> None:
        tables = [
            (
                feature.weight.name,
                feature.missing or _default_missing(feature, is_trained, is_recorded),
            )
            for feature, is_trained in zip(settings, trains, strict=True)
        ]
        numbers = {table: number for number, table in enumerate(dict.fromkeys(tables))}
        self.order = sorted(range(len(settings)), key=lambda feature: numbers[tables[feature]])
        self.settings = [settings[feature] for feature in self.order]
        self.trains = [is_recorded and trains[feature] for feature in self.order]
        self.tables = [numbers[tables[feature]] for feature in self.order]
        self.is_shared = len(numbers) < len(settings)
        self.names = tuple(name for name, _ in numbers)
        self.queue = settings[0].weight.queue
        if any(feature.weight.queue is not self.queue for feature in settings):
            raise InvalidInputError("a collection's tables must be of one client or communicator")
        # The weight that takes each table's gradient, if any of its features is trained.
        self.weights: list[TableWeight | None] = [None] * len(numbers)
        self.features_of: list[list[int]] = [[] for _ in numbers]
        for number, (feature, table) in enumerate(zip(self.settings, self.tables, strict=True)):
            self.features_of[table].append(number)
            if self.trains[number] and self.weights[table] is None:
                self.weights[table] = feature.weight
        self.trained = [(table, weight) for table, weight in enumerate(self.weights) if weight]
        self.widths = [feature.weight.dim for feature in self.settings]
        self.table_widths = [self.widths[features[0]] for features in self.features_of]
        self.joined_width = sum(self.widths)
        # The byte at which each feature starts in a joined row, which is in the caller's order.
        starts = [0, *accumulate(4 * feature.weight.dim for feature in settings)]
        self.joined_at = np.array([starts[feature] for feature in self.order])
        self.blank_jobs = np.zeros((len(settings), pooling.COLUMNS), np.int64)
        self.blank_jobs[:, pooling.WIDTH] = self.widths
        by_number = list(enumerate(self.settings))
        self.padded = [n for n, feature in by_number if feature.padding_id is not None]
        self.filled = [n for n in self.padded if self.settings[n].keeps_padding_row]
        self.renormed = [n for n, feature in by_number if feature.max_norm is not None]
        self.counted = [n for n, feature in by_number if feature.weight.table.spec.counts]
        self.scales_by_frequency = any(feature.scale_grad_by_freq for feature in settings)
        policies = tuple(policy for _, policy in numbers)
        self._missing = policies[0] if len(set(policies)) == 1 else policies
        self._checked: Plan | None = None

    @staticmethod
    def of(settings: tuple[Settings, ...], is_recorded: bool) -> "LookupPlan":
        trains = tuple([feature.weight.parameter.requires_grad for feature in settings])
        plans, key = settings[0].weight.plans, (settings, trains, is_recorded)
        plan: LookupPlan | None = plans.get(key)
        if plan is None:
            if len(plans) >= _PLANS_MAX:
                plans.clear()
            plan = plans[key] = LookupPlan(settings, trains, is_recorded)
        return plan

    def table_ids(self, ids: Keys, sizes: list[int]) -> TableIds:
        """Take the features' ids, one after another, and the number that each has."""
        is_kept = None
        if self.padded:
            spans, sizes, is_kept = spans_of(sizes), list(sizes), np.ones(ids.size, np.bool_)
            for n in self.padded:
                is_kept[spans[n]] = ids[spans[n]].view(np.int64) != self.settings[n].padding_id
                sizes[n] = int(np.count_nonzero(is_kept[spans[n]]))
            ids, is_kept = (ids, None) if sum(sizes) == ids.size else (ids[is_kept], is_kept)
        if self.is_shared:
            sizes = np.bincount(self.tables, sizes).astype(np.int64).tolist()
        return TableIds(self._table_plan(), sizes, ids, is_kept)

    def _table_plan(self) -> Plan:
        plan = self.queue.planner.connection.plan(self.names, "weights", self._missing)
        if plan is not self._checked:
            for width, number in zip(self.widths, self.tables, strict=True):
                if (table := plan.tables[number]).width != width or table.blocks:
                    raise InvalidInputError(f"table {table.table!r} no longer fits its module")
            self._checked = plan
        return plan


def host_ids(tensors: Sequence[Any]) -> tuple[Keys, list[int]]:
    """Copy ids into one array, with one wait for a device. Also return the size of each part."""
    if all([type(ids) is torch.Tensor and ids.dtype in _ID_TYPES for ids in tensors]):  # noqa: C419
        if len(tensors) == 1:
            flat_ids = tensors[0].numpy(force=True).astype(np.uint64, "C").reshape(-1)
            return flat_ids, [flat_ids.size]
        if not all([ids.is_cpu for ids in tensors]):  # noqa: C419
            tensors = to_host(tensors, torch.int64)
        flat = [ids if ids.ndim == 1 else ids.reshape(-1) for ids in tensors]
        return torch.cat(flat).long().numpy().view(np.uint64), [ids.numel() for ids in flat]
    keys = list(map(_flat_keys, tensors))
    return np.concatenate(keys), [part.size for part in keys]


def _flat_keys(ids: Any) -> Keys:
    if isinstance(ids, torch.Tensor):
        if ids.is_floating_point():
            raise InvalidInputError(f"ids must be integers, not {ids.dtype}")
        ids = ids.detach().cpu().numpy()
    return as_keys(ids).reshape(-1)


def _default_missing(settings: Settings, can_train: bool, is_recorded: bool) -> Missing:
    """Choose zeros for the unseen ids of a model that is evaluated, as `materialize` does."""
    return "zeros" if can_train and not (settings.is_training or is_recorded) else "initial"
