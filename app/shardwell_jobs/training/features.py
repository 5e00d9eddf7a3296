"""Converts rows of any file format into the model's inputs: a label, sparse keys and numbers."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import shardwell as sw
from shardwell.data import Batch, Ragged, Slot, bad_data
from shardwell_jobs.hashing import splitmix64
from shardwell_jobs.training.model_config import FeatureConfig

LABEL, KEYS, NUMBERS = Slot("label", "float"), Slot("keys"), Slot("numbers", "float")
NUMBERS_PER_SLOT_MAX = 1024


def one_per_row(values: NDArray[Any]) -> Ragged:
    return Ragged(values, np.arange(values.size + 1))


def empty_inputs() -> Batch:
    """Return a batch of model inputs that has no rows."""
    nothing = np.empty(0, np.uint64)
    return Batch.of(dict.fromkeys((LABEL, KEYS, NUMBERS), one_per_row(nothing)), nothing)


def value_counts(block: Batch) -> NDArray[np.int64]:
    """Return how many values each row has in each slot, as a (rows, slots) matrix."""
    return np.diff(block.offsets).reshape(len(block), len(block.slots))


def read_labels(
    path: Path, block: Batch, label: str, *, required: bool = True
) -> NDArray[np.float32]:
    """Return each row's label as 0 or 1, or NaN for a missing one if labels are not `required`."""
    counts = np.diff(block[label].offsets)
    if (bad_rows := np.flatnonzero((counts < int(required)) | (counts > 1))).size:
        cause = f"the label {label!r} has {counts[bad_rows[0]]} values, but must have one"
        raise bad_data(path, int(block.origins[bad_rows[0]]), cause)
    labels = block.dense(label, 1)[:, 0]
    if (bad_rows := np.flatnonzero(~np.isin(labels, (-1, 0, 1)))).size:
        cause = f"{label} is '{labels[bad_rows[0]]:g}', not 0 or 1"
        raise bad_data(path, int(block.origins[bad_rows[0]]), cause)
    return np.where(counts > 0, np.maximum(labels, 0), np.nan).astype(np.float32)


def require_widths(path: Path, block: Batch, widths: dict[str, int]) -> None:
    """Raise if a row has more values in a numeric slot than the model has weights for.

    A slot of width 0 was empty in the training data, and is not an input of the model.
    """
    counts = value_counts(block)
    for (name, width), column in zip(widths.items(), block.columns(widths), strict=True):
        too_wide = counts[:, column] > width
        if width and too_wide.any():
            row = too_wide.argmax()
            cause = (
                f"it has {counts[row, column]} values of {name}, and the model takes {width}. "
                f"Shorten the row, or leave the column out with --ignore {name}"
            )
            raise bad_data(path, int(block.origins[row]), cause)


def featurize(features: FeatureConfig, block: Batch, labels: NDArray[np.float32]) -> Batch:
    """Return the model's inputs for a block of rows.

    An id becomes a key. A numeric value becomes both the key of its bucket and a log-scaled number.
    """
    keys, numbers, rows = list[Ragged](), [np.empty((len(block), 0))], np.arange(len(block))
    for column, slot in enumerate(block.slots):
        if slot.name == features.files.label:
            continue
        cells = block.gather(rows * len(block.slots) + column)
        if slot.type != "float":
            slot_keys = keys_of(features, slot.name, cells.words)
            keys.append(Ragged(slot_keys, cells.offsets, _compress_weights(cells.weights)))
            continue
        for index in range(width := features.widths[slot.name]):
            name = slot.name.lower() + (f"[{index}]" if width > 1 else "")
            values, present = np.full(len(block), np.nan), np.diff(cells.offsets) > index
            values[present] = cells.words.view(np.float64)[cells.offsets[:-1][present] + index]
            keys.append(one_per_row(_bucket_keys(name, values)))
            numbers.append(np.nan_to_num(np.sign(values) * np.log1p(np.abs(values)))[:, None])
    joined = Batch.of({Slot(str(n)): part for n, part in enumerate(keys)}, block.origins)
    number_offsets = np.arange(len(block) + 1) * features.number_count
    columns = {
        LABEL: one_per_row(labels),
        KEYS: Ragged(joined.words, joined.offsets[:: len(keys)], joined.weights),
        NUMBERS: Ragged(np.hstack(numbers).ravel(), number_offsets),
    }
    return Batch.of(columns, block.origins)


def keys_of(features: FeatureConfig, slot: str, ids: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Map a slot's ids to table keys, so that equal ids in different slots get different rows.

    The reader of delimited tables has already hashed each id with its column's name.
    """
    return ids if features.files.format == "table" else splitmix64(ids ^ sw.hash_ids(slot, ""))


def _compress_weights(weights: NDArray[np.float32] | None) -> NDArray[np.float32] | None:
    """Grow logarithmically beyond a magnitude of 1, so that large values do not dominate."""
    if weights is None:
        return None
    excess: NDArray[np.float32] = np.sign(weights) * np.log(np.maximum(np.abs(weights), 1))
    return excess + np.clip(weights, np.float32(-1), np.float32(1))


def _bucket_keys(name: str, values: NDArray[np.float64]) -> NDArray[np.uint64]:
    """Bucket values by tenths up to a magnitude of 2, and beyond that by the squared logarithm."""
    missing, magnitudes = np.isnan(values), np.abs(values)
    log_buckets = np.sign(values) * (np.floor(np.log(np.maximum(magnitudes, 2)) ** 2) + 21)
    buckets = np.where(magnitudes <= 2, np.rint(values * 10), log_buckets)
    keys = sw.hash_ids(name, np.where(missing, 0, buckets).astype(np.int64))
    keys[missing] = sw.hash_ids(name, "")
    return keys
