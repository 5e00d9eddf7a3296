"""One lookup of any features: its rows, and the delivery of their gradient to the parameters."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardwell.protocol.bundles import Floats
from shardwell.tables.routing import NO_KEY
from shardwell.tables.show_click_counts import counts_of
from shardwell.torch.lookups.features import Feature
from shardwell.torch.lookups.plan import LookupPlan, host_ids
from shardwell.torch.rows.preloading import spans_of
from shardwell.torch.weights.devices import to_device, to_host
from shardwell.torch.weights.weight import Reservation


class Lookup:
    """One lookup, which pulls its rows when it is built. `features` are in the plan's order.

    `inverse` has the key number of each id, or NO_KEY for padding. `inputs` are those of its
    autograd node: the parameter of each trained table, and then any marker of DDP's.
    """

    def __init__(self, plan: LookupPlan, features: Sequence[Feature], is_recorded: bool) -> None:
        self.reservation = reservation = Reservation()
        self.plan = plan
        self.features = features
        self.ids, self.sizes = host_ids([feature.ids for feature in features])
        matrix_features = [
            n for n, feature in enumerate(plan.settings) if feature.weight.matrix is not None
        ]
        for n in matrix_features:
            plan.settings[n].weight.before_lookup(is_recorded)
        for n in plan.renormed:
            self._renorm(n)
        table_plan, sizes, ids, is_kept = plan.table_ids(self.ids, self.sizes)
        self.rows = plan.queue.rows_for(table_plan, sizes, ids)
        self.inverse = self.rows.inverse
        if is_kept is not None:
            self.inverse = np.full(self.ids.size, NO_KEY)
            self.inverse[is_kept] = self.rows.inverse
        self.distinct: list[int] = self.rows.sizes.tolist()  # by table
        if matrix_features:
            self._apply_writes(matrix_features)
        self._counts = self._checked_counts() if is_recorded else {}
        distinct = self.distinct
        self._epochs = [weight.reserve(reservation, distinct[n]) for n, weight in plan.trained]
        self.inputs: list[torch.Tensor] = [weight.parameter for _, weight in plan.trained]
        self._marker = plan.trained[0][1].ddp_marker if plan.trained else None
        if self._marker is not None:
            self.inputs.append(self._marker)

    def __del__(self) -> None:
        self.reservation.is_open = False

    @cached_property
    def spans(self) -> list[slice]:
        """Each feature's part of the ids."""
        return spans_of(self.sizes)

    @cached_property
    def key_spans(self) -> list[slice]:
        """Each table's part of the key numbers."""
        return spans_of(self.distinct)

    def capacities(self) -> list[int]:
        """Return the number of rows that each table's gradient should have for `deliver`."""
        rows = list(self.distinct)
        for table, weight in self.plan.trained:
            if weight.capacity > rows[table]:
                rows[table] = weight.capacity
        return rows

    def deliver(
        self, grads: Sequence[torch.Tensor | None], is_used: Sequence[bool] | None
    ) -> list[torch.Tensor | None]:
        """Return the gradients of `inputs`, given each table's with its distinct keys first.

        `is_used` marks the features that have a gradient, unless all have.
        """
        results: list[torch.Tensor | None] = []
        plan, rows, reservation = self.plan, self.rows, self.reservation
        reservation.is_placed = True
        for (table, weight), epoch in zip(plan.trained, self._epochs, strict=True):
            grad, size, slots = grads[table], self.distinct[table], None
            features = plan.features_of[table]
            if is_used is not None:
                features = [feature for feature in features if is_used[feature]]
            if grad is None or not features:
                results.append(None)
                continue
            is_complete = is_used is None or len(features) == len(plan.features_of[table])
            if not (is_complete and weight.claim_slots(rows, table, size, epoch)):
                grad, slots = self._receive(
                    table, grad[:size], None if is_complete else features, epoch
                )
            elif (spare := weight.capacity - grad.shape[0]) != 0:
                grad = torch.nn.functional.pad(grad, (0, 0, 0, spare))
            results.append(grad)
            if self._counts:
                self._count(table, features, slots)
        if is_used is None and not torch._C._autograd._get_current_graph_task_keep_graph():  # noqa: SLF001
            reservation.is_open = False
        return results if self._marker is None else [*results, torch.zeros_like(self._marker)]

    def _receive(
        self, table: int, grad: torch.Tensor, only: list[int] | None, epoch: int
    ) -> tuple[torch.Tensor | None, NDArray[np.int64]]:
        """Return the parameter's gradient, and the slot of each of the table's distinct keys."""
        weight, keys = self.plan.weights[table], self.rows.keys[self.key_spans[table]]
        assert weight is not None
        if only is None:
            return weight.receive(keys, grad, epoch)
        numbers = np.concatenate([self.inverse[self.spans[feature]] for feature in only])
        numbers = np.unique(numbers[numbers != NO_KEY]) - self.key_spans[table].start
        slots, rows = np.zeros(keys.size, np.int64), grad[to_device(numbers, grad.device)]
        result, slots[numbers] = weight.receive(keys[numbers], rows, epoch)
        return result, slots

    def _count(self, table: int, features: list[int], slots: NDArray[np.int64] | None) -> None:
        weight = self.plan.weights[table]
        assert weight is not None
        for feature in self._counts.keys() & features:
            numbers = self.inverse[self.spans[feature]]
            is_key = numbers != NO_KEY
            numbers = numbers[is_key] - self.key_spans[table].start
            entry = numbers if slots is None else slots[numbers], self._counts[feature][is_key]
            weight.slots.counts[self.reservation, feature] = entry

    def _checked_counts(self) -> dict[int, Floats]:
        """Return a row of shows and clicks for each id, by feature, for tables that keep them."""
        arguments = {n: dict(f.counts) for n, f in enumerate(self.features) if f.counts is not None}
        if not arguments and not self.plan.counted:
            return {}
        places = [(c, name) for c in arguments.values() for name in c if torch.is_tensor(c[name])]
        host_tensors = to_host([counts[name].detach() for counts, name in places], torch.float32)
        for (counts, name), tensor in zip(places, host_tensors, strict=True):
            counts[name] = tensor.numpy()
        counts_by_feature: dict[int, Any] = {}
        for n in {*arguments, *self.plan.counted}:
            ids = self.ids[self.spans[n]].reshape(self.features[n].ids.shape)
            spec = self.plan.settings[n].weight.table.spec
            counts_by_feature[n] = counts_of(spec, ids, arguments.get(n, {}))  # type: ignore[arg-type]
        return counts_by_feature

    def _apply_writes(self, features: list[int]) -> None:
        """Take the rows that were written to a full matrix, and are not yet in its table."""
        plan, rows, writes = self.plan, self.rows, {}
        for n in features:
            table, matrix = plan.tables[n], plan.settings[n].weight.matrix
            if matrix is not None and table not in writes:
                writes[table] = matrix.written_rows(rows.keys[self.key_spans[table]])
        if any(places.size for places, _ in writes.values()):
            parts = zip(self.key_spans, plan.table_widths, strict=True)
            tables = [
                rows.values()[rows.offsets[span, None] + np.arange(dim)] for span, dim in parts
            ]
            for table, (places, values) in writes.items():
                tables[table][places] = values
            widths, flat = np.repeat(plan.table_widths, rows.sizes), np.concatenate(tables, None)
            self.rows = replace(rows, values=lambda: flat, offsets=widths.cumsum() - widths)

    def _renorm(self, feature: int) -> None:
        """Scale down the stored rows that are over `max_norm`, as PyTorch does before a lookup."""
        settings = self.plan.settings[feature]
        weight, keys = settings.weight, np.unique(self.ids[self.spans[feature]])
        assert settings.max_norm is not None
        if weight.matrix is not None:
            weight.matrix.write_back()
        with weight.queue.own_calls():
            old_rows = torch.from_numpy(weight.plain_table.pull(keys))
            rows = torch.embedding_renorm_(
                old_rows.clone(), torch.arange(keys.size), settings.max_norm, settings.norm_type
            )
            if (is_changed := (rows != old_rows).any(1).numpy()).any():
                weight.require_writable()
                weight.plain_table.set(keys[is_changed], rows.numpy()[is_changed])
                weight.queue.forget_rows()
