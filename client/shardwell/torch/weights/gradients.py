"""Reads the gradients of tables' parameters for a store, and sets them from a push."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from shardwell.protocol.bundles import COUNT_COLUMNS, Floats
from shardwell.protocol.counts import ONE_SHOW
from shardwell.tables.inputs import Keys
from shardwell.tables.routed_push import RoutedPush
from shardwell.torch.rows.store import Gradients, Rows
from shardwell.torch.weights.devices import to_device, to_host
from shardwell.torch.weights.weight import TableWeight


def collect(weights: Sequence[TableWeight], rates: Mapping[str, float]) -> Gradients | None:
    """Describe the weights' gradients, if any. The weights of one table must come together."""
    sources, grads = [], []
    for weight in weights:
        if weight.is_gradient_stale:
            weight.zero_grad()
        elif (grad := weight.parameter.grad) is not None:
            sources.append(weight)
            grads.append(grad)
    if not sources:
        return None
    keys: Sequence[Keys]
    counts: Sequence[Floats | None]
    if (rows := _common_rows(sources)) is not None:
        keys, sizes = (), rows.sizes
        counts = [w.slots.total_counts(w.slots.count) if w.slots.counts else None for w in sources]
    else:
        keys, grads, counts = zip(*(weight.gradient() for weight in sources), strict=True)  # type: ignore[assignment]
        sizes = np.array([table_keys.size for table_keys in keys])
    if not sizes.any():
        return None
    grads, tables = to_host(grads, torch.float32), tuple([weight.name for weight in sources])
    runs = np.empty((len(sources), 4), np.int64)
    runs[:, 0], runs[:, 1] = sizes, [weight.dim for weight in sources]
    runs[:, 2], runs[:, 3] = [grad.data_ptr() for grad in grads], 4 * runs[:, 1]
    has_counts = any([table_counts is not None for table_counts in counts])  # noqa: C419
    return Gradients(
        tables,
        sizes,
        runs,
        rows,
        lambda: np.concatenate(keys) if rows is None else rows.keys,
        np.concatenate(list(map(_filled, counts, sizes))) if has_counts else None,
        np.array([rates.get(table, math.nan) for table in tables]),
        grads,
    )


def distribute(push: RoutedPush | None, weights: Sequence[TableWeight]) -> None:
    """Make a push for one shard the gradient of each table's first trainable weight."""
    targets = {}
    for weight in reversed(weights):
        weight.zero_grad()
        if weight.parameter.requires_grad:
            targets[weight.name] = weight
    for _, bundle, _ in push.bundles() if push else ():
        for table, keys, words in bundle.spans():
            if keys.start < keys.stop and (target := targets.get(table.table)) is not None:
                assert bundle.values is not None
                rows = bundle.values[words].reshape(-1, table.width)
                has_counts = bundle.counts is not None and target.table.spec.counts
                counts = bundle.counts[keys] if has_counts else None  # type: ignore[index]
                target.set_gradient(
                    bundle.keys[keys], to_device(rows, target.parameter.device), counts
                )


def _common_rows(weights: Sequence[TableWeight]) -> Rows | None:
    """Return the rows of the one lookup that has given all these weights their slots."""
    rows = weights[0].slots.rows
    if rows is None or len(weights) != len(rows.sizes):
        return None
    for number, weight in enumerate(weights):
        slots = weight.slots
        if slots.rows is not rows or slots.table != number or slots.unused is not None:
            return None
    return rows


def _filled(counts: Floats | None, size: int) -> Floats:
    return np.broadcast_to(ONE_SHOW, (size, COUNT_COLUMNS)) if counts is None else counts
