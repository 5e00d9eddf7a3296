"""A lookup by PyTorch's own operations, for an accelerator or whatever the kernels lack.

Only the distinct rows cross to the device, in one copy. Their gradient stays there until the step.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from shardwell.tables.routing import NO_KEY, flat_runs, scatter_rows
from shardwell.torch.lookups.lookup import Lookup
from shardwell.torch.weights import devices
from shardwell.torch.weights.weight import Unguarded


def look_up(lookup: Lookup) -> list[torch.Tensor]:
    return pool(lookup, _DistinctRows.apply(lookup, *lookup.inputs))  # type: ignore[no-untyped-call]


def distinct_rows(lookup: Lookup) -> list[torch.Tensor]:
    """Return for each feature its table's distinct rows, and then one of zeros for padding."""
    plan, rows = lookup.plan, lookup.rows
    widths = np.array(plan.table_widths)
    sizes, device = rows.sizes + 1, _device_of(lookup)
    numbers = np.insert(np.arange(rows.sizes.sum()), rows.sizes.cumsum(), NO_KEY)
    host = devices.staging_buffer(int(sizes @ widths), torch.float32, device)
    scatter_rows(rows.values(), numbers, rows.offsets, flat_runs(host.numpy(), sizes, widths))
    parts = devices.send(host, device).split_with_sizes((sizes * widths).tolist())
    return [
        parts[table].view(-1, width).to(settings.weight.parameter).detach()
        for table, width, settings in zip(plan.tables, plan.widths, plan.settings, strict=True)
    ]


def pool(lookup: Lookup, matrices: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Gather and pool each feature's rows from its matrix of `distinct_rows`."""
    plan, outputs = lookup.plan, []
    firsts = np.repeat([lookup.key_spans[table].start for table in plan.tables], lookup.sizes)
    zero_rows = np.repeat([lookup.distinct[table] for table in plan.tables], lookup.sizes)
    all_numbers = np.where(lookup.inverse == NO_KEY, zero_rows, lookup.inverse - firsts)
    parts = devices.to_device(all_numbers, _device_of(lookup)).split_with_sizes(lookup.sizes)
    for feature, settings, rows, numbers in zip(
        lookup.features, plan.settings, matrices, parts, strict=True
    ):
        numbers = numbers.to(rows.device)
        options: dict[str, Any] = {"scale_grad_by_freq": settings.scale_grad_by_freq}
        if settings.padding_id is not None:
            options["padding_idx"] = len(rows) - 1
        if (bags := feature.bags) is None:
            outputs.append(functional.embedding(numbers.view(feature.ids.shape), rows, **options))
            continue
        if (weights := bags.weights) is not None:
            options["per_sample_weights"] = weights.reshape(-1).to(rows)
        edges = devices.to_device(bags.edges, rows.device)
        options |= {"mode": bags.mode, "include_last_offset": True}
        outputs.append(functional.embedding_bag(numbers, rows, edges, **options))
    return outputs


def by_table(lookup: Lookup, grads: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
    """Hand the gradients of the features' matrices to the parameters."""
    plan = lookup.plan
    sums: list[torch.Tensor | None] = [None] * len(plan.weights)
    is_used = [
        grad is not None and is_trained for grad, is_trained in zip(grads, plan.trains, strict=True)
    ]
    for grad, table, has_gradient in zip(grads, plan.tables, is_used, strict=True):
        if has_gradient and grad is not None and (weight := plan.weights[table]) is not None:
            rows, total = grad[:-1].to(weight.parameter), sums[table]
            sums[table] = rows if total is None else total + rows
    return lookup.deliver(sums, None if all(is_used) else is_used)


def _device_of(lookup: Lookup) -> torch.device:
    return lookup.plan.settings[0].weight.parameter.device


class _DistinctRows(torch.autograd.Function):
    """The autograd node from the tables' parameters to the distinct rows of a lookup."""

    @staticmethod
    def forward(context: Any, lookup: Lookup, *_: torch.Tensor) -> tuple[torch.Tensor, ...]:
        context.lookup, matrices = lookup, distinct_rows(lookup)
        context.set_materialize_grads(False)
        pairs = zip(matrices, lookup.plan.trains, strict=True)
        context.mark_non_differentiable(*(matrix for matrix, trains in pairs if not trains))
        return tuple(matrices)

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(context: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        with Unguarded():
            return None, *by_table(context.lookup, grads)
