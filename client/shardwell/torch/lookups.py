"""From modules and their ids to the rows of their distinct keys, pulled now or earlier."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from shardwell.protocol.arrays import as_keys
from shardwell.protocol.bundles import Floats
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.plans import Plan
from shardwell.tables.inputs import Keys
from shardwell.tables.routing import LEFT_OUT, Routing, distinct
from shardwell.torch import pooling
from shardwell.torch.table_module import Slot, TableModule

_ID_TYPES = {torch.int64, torch.int32}


class Lineup:
    """Some features' modules, worked out once. Features that share a table come together.

    `order` has the caller's number of each feature, and all else here is in that order.
    """

    def __init__(self, modules: Sequence[TableModule]) -> None:
        tables = [(module.slot.name, module.missing) for module in modules]
        numbers = {table: number for number, table in enumerate(dict.fromkeys(tables))}
        self.order = sorted(range(len(modules)), key=lambda feature: numbers[tables[feature]])
        self.modules = [modules[feature] for feature in self.order]
        self.slots = [module.slot for module in self.modules]
        self.tables = [numbers[tables[feature]] for feature in self.order]
        self.is_shared = len(numbers) < len(modules)
        self.names = tuple(name for name, _ in numbers)
        self.widths = [module.embedding_dim for module in self.modules]
        self.joined_width = sum(self.widths)
        # The byte at which each feature starts in a joined row, which is in the caller's order.
        starts = [0, *accumulate(4 * module.embedding_dim for module in modules)]
        self.joined_at = np.array([starts[feature] for feature in self.order])
        self.blank_jobs = np.zeros((len(modules), pooling.COLUMNS), np.int64)
        self.blank_jobs[:, pooling.WIDTH] = self.widths
        self.padded = [n for n, module in enumerate(self.modules) if module.padding_key is not None]
        self.has_counts = any(module.table.spec.counts for module in modules)
        self.copies = [slot for slot in self.slots if slot.copy_of is not None]
        self.filled = [
            n for n in self.padded if getattr(self.modules[n], "padding_row", None) is not None
        ]
        self.settings_changed = Slot.settings_changed
        self.courier = self.slots[0].courier
        if any(slot.courier is not self.courier for slot in self.slots):
            raise InvalidInputError("a collection's tables must be of one client or communicator")
        missing = tuple(own for _, own in numbers)
        self._missing = missing[0] if len(set(missing)) == 1 else missing

    def anchors(self) -> list[Any]:
        """Without `Module.__getattr__`, which would cost more than a small table's lookup."""
        return [vars(module)["_parameters"]["anchor"] for module in self.modules]

    @property
    def plan(self) -> Plan:
        plan = self.courier.planner.connection.plan(self.names, "weights", self._missing)
        if plan is not getattr(self, "_checked", None):
            for module, number in zip(self.modules, self.tables, strict=True):
                if (table := plan.tables[number]).width != module.embedding_dim or table.blocks:
                    raise InvalidInputError(f"table {table.table!r} no longer fits its module")
            self._checked = plan
        return plan


class RoutedIds:
    """The ids of a lineup's features, one after another. `sizes` counts each feature's."""

    def __init__(self, lineup: Lineup, ids: Keys, sizes: list[int]) -> None:
        self.lineup = lineup
        self.ids = ids
        self.sizes = sizes
        self._routing: Routing | None = None

    @classmethod
    def of(cls, lineup: Lineup, ids: Sequence[Any]) -> "RoutedIds":
        """It copies them, since the caller may reuse its tensors."""
        if all([type(each) is torch.Tensor and each.dtype in _ID_TYPES for each in ids]):  # noqa: C419
            if len(ids) == 1:
                joined = ids[0].numpy(force=True).astype(np.uint64, "C").reshape(-1)
                return cls(lineup, joined, [joined.size])
            flat = [each if each.ndim == 1 else each.reshape(-1) for each in ids]
            try:
                joined = torch.cat(flat).long().numpy(force=True).view(np.uint64)
                return cls(lineup, joined, [each.numel() for each in flat])
            except RuntimeError:  # they are on several devices
                pass
        keys = list(map(flat_ids, ids))
        return cls(lineup, np.concatenate(keys), [each.size for each in keys])

    @property
    def routing(self) -> Routing:
        """Its `inverse` has an item for each id, and leaves out padding."""
        if self._routing is None:
            self._routing = self._route()
        return self._routing

    def spans(self) -> list[slice]:
        ends = accumulate(self.sizes)
        return [slice(end - size, end) for end, size in zip(ends, self.sizes, strict=True)]

    def of_some(self, features: list[int]) -> "RoutedIds":
        spans, modules = self.spans(), self.lineup.modules
        ids = np.concatenate([self.ids[spans[feature]] for feature in features])
        lineup = Lineup([modules[feature] for feature in features])
        return RoutedIds(lineup, ids, [self.sizes[feature] for feature in features])

    def _route(self) -> Routing:
        lineup, ids, sizes = self.lineup, self.ids, self.sizes
        if lineup.padded:
            spans, sizes, is_kept = self.spans(), list(sizes), np.ones(ids.size, np.bool_)
            for n in lineup.padded:
                is_kept[spans[n]] = own = ids[spans[n]] != lineup.modules[n].padding_key
                sizes[n] = int(np.count_nonzero(own))
            ids = ids[is_kept]
        if lineup.is_shared:
            sizes = np.bincount(lineup.tables, sizes).astype(np.int64).tolist()
        routing = lineup.courier.planner.route_anew(lineup.plan, sizes, ids)
        if ids.size == self.ids.size:
            return routing
        inverse = np.full(self.ids.size, LEFT_OUT)
        inverse[is_kept] = routing.inverse
        return replace(routing, inverse=inverse)


class Pulled(NamedTuple):
    """Id `i` has the row that starts at `rows[offsets[inverse[i]]]`."""

    rows: Floats
    inverse: NDArray[np.int64]
    offsets: NDArray[np.int64]


@dataclass
class Preloaded:
    """Rows that were pulled ahead of their calls. They last until the next step at most.

    With `other_calls`, any other call of the client ends them. With `ids_left`, so does their
    use, or the time `until`: a process that never steps must not serve them for ever.
    """

    lookup: RoutedIds
    rows: Floats
    other_calls: int | None = None
    ids_left: list[int] | None = None
    until: float = 0

    def serve(self, lookup: RoutedIds) -> tuple[RoutedIds, Pulled] | None:
        """A lookup like this one, which may be routed already, and its rows; if it has them all."""
        own, lineup = self.lookup, self.lookup.lineup
        if (
            own.routing.plan.text != lineup.plan.text  # a table was loaded
            or self.other_calls not in (None, lineup.courier.other_calls)
            or (self.ids_left is not None and time.monotonic() > self.until)
        ):
            return None
        is_same = lookup.sizes == own.sizes and lookup.lineup.slots == lineup.slots
        if is_same and np.array_equal(lookup.ids, own.ids):
            lookup, inverse, features = own, own.routing.inverse, range(len(own.sizes))
        elif (found := self._find(lookup)) is not None:
            inverse, features = found
        else:
            return None
        if (left := self.ids_left) is not None:
            if any(size and left[n] <= 0 for n, size in zip(features, lookup.sizes, strict=True)):
                return None
            for feature, size in zip(features, lookup.sizes, strict=True):
                left[feature] -= size
        return lookup, Pulled(self.rows, inverse, own.routing.offsets)

    @cached_property
    def _features_by_slot(self) -> dict[Slot, list[tuple[int, slice]]]:
        """Each module calls by itself, and must not have to look through all the others."""
        found: dict[Slot, list[tuple[int, slice]]] = {}
        for feature, span in enumerate(self.lookup.spans()):
            found.setdefault(self.lookup.lineup.slots[feature], []).append((feature, span))
        return found

    def _find(self, lookup: RoutedIds) -> tuple[NDArray[np.int64], Any] | None:
        own, parts, features = self.lookup, [], list[int]()
        for slot, span in zip(lookup.lineup.slots, lookup.spans(), strict=True):
            ids = lookup.ids[span]
            for feature, held_at in self._features_by_slot.get(slot, ()):
                held, inverse = own.ids[held_at], own.routing.inverse[held_at]
                if (places := _places_among(held, ids)) is not None:
                    parts.append(inverse[places])
                    features.append(feature)
                    break
            else:
                return None
        return np.concatenate(parts), features


def rows_for(lookup: RoutedIds) -> tuple[RoutedIds, Pulled]:
    preloaded = lookup.lineup.slots[0].preloaded
    if preloaded is not None and (served := preloaded.serve(lookup)) is not None:
        return served
    routing = lookup.routing
    rows = lookup.lineup.courier.pull_now(routing)
    return lookup, Pulled(rows, routing.inverse, routing.offsets)


def flat_ids(ids: Any) -> Keys:
    if isinstance(ids, torch.Tensor):
        ids = ids.values() if ids.is_nested else ids
        if ids.is_floating_point():
            raise InvalidInputError(f"ids must be integers, not {ids.dtype}")
        ids = ids.detach().cpu().numpy()
    return as_keys(ids).reshape(-1)


def _places_among(held: Keys, ids: Keys) -> NDArray[np.int64] | slice | None:
    if np.array_equal(held, ids):
        return slice(None)
    numbers = distinct(np.concatenate([held, ids])).inverse
    places = np.full(numbers.size, -1)
    places[numbers[: held.size]] = np.arange(held.size)
    found = places[numbers[held.size :]]
    return None if (found < 0).any() else found
