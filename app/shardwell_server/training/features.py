"""Rows of any format as the model's inputs."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import shardwell as sw
from shardwell.data import Batch, Ragged, Slot
from shardwell.data.batch import one_each
from shardwell.data.files import bad_data
from shardwell.runtime.jit import mix_each
from shardwell.tables.hashing import hash_ids
from shardwell_server.training.recipe import Inputs

LABEL, KEYS, NUMBERS = INPUTS = Slot("label", "float"), Slot("keys"), Slot("numbers", "float")
NUMBERS_PER_SLOT_MAX = 1024


def labels_in(path: Path, block: Batch, label: str, *, fewest: int = 1) -> NDArray[np.float32]:
    """0 or 1. Where a row may have none, that is NaN."""
    counts = np.diff(block[label].offsets)
    if (odd := np.flatnonzero((counts < fewest) | (counts > 1))).size:
        cause = f"it has {counts[odd[0]]} values of the label, {label!r}"
        raise bad_data(path, int(block.origins[odd[0]]), cause)
    labels = block.dense(label, 1)[:, 0]
    if (odd := np.flatnonzero(~np.isin(labels, (-1, 0, 1)))).size:
        cause = f"{label} is '{labels[odd[0]]:g}', not 0 or 1"
        raise bad_data(path, int(block.origins[odd[0]]), cause)
    return np.where(counts > 0, np.maximum(labels, 0), np.nan).astype(np.float32)


def require_widths(path: Path, block: Batch, widths: dict[str, int]) -> None:
    """A model has a weight for each place in a slot of amounts that its first files filled."""
    lengths = np.diff(block.offsets).reshape(len(block), len(block.slots))
    for (name, width), column in zip(widths.items(), block.columns(widths), strict=True):
        is_wider = lengths[:, column] > width
        if 0 < width < NUMBERS_PER_SLOT_MAX and is_wider.any():
            count = lengths[is_wider.argmax(), column]
            cause = f"it has {count} values of {name}, and the model takes {width}"
            raise bad_data(path, int(block.origins[is_wider.argmax()]), cause)


def featurize(inputs: Inputs, block: Batch, labels: NDArray[np.float32]) -> Batch:
    """Each amount gives a key, that of its bucket, and a number on a log scale."""
    keys, numbers, rows = list[Ragged](), [np.empty((len(block), 0))], np.arange(len(block))
    for column, slot in enumerate(block.slots):
        if slot.name == inputs.files.label:
            continue
        own = block.gather(rows * len(block.slots) + column)
        if slot.type != "float":
            ids = keys_of(inputs, slot.name, own.words)
            keys.append(Ragged(ids, own.offsets, _tamed(own.weights)))
            continue
        for place in range(width := inputs.widths[slot.name]):
            name = slot.name.lower() + (f"[{place}]" if width > 1 else "")
            amounts, has = np.full(len(block), np.nan), np.diff(own.offsets) > place
            amounts[has] = own.words.view(np.float64)[own.offsets[:-1][has] + place]
            keys.append(one_each(_bucket_keys(name, amounts)))
            numbers.append(np.nan_to_num(np.sign(amounts) * np.log1p(np.abs(amounts)))[:, None])
    joined = Batch.of({Slot(str(n)): each for n, each in enumerate(keys)}, block.origins)
    columns = {
        LABEL: one_each(labels),
        KEYS: Ragged(joined.words, joined.offsets[:: len(keys)], joined.weights),
        NUMBERS: Ragged(np.hstack(numbers).ravel(), np.arange(len(block) + 1) * inputs.numbers),
    }
    return Batch.of(columns, block.origins)


def keys_of(inputs: Inputs, slot: str, ids: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Two slots may number their ids alike. A table's are hashed with their column already."""
    return ids if inputs.files.format == "table" else mix_each(ids ^ sw.hash_ids(slot, ""))


def _tamed(weights: NDArray[np.float32] | None) -> NDArray[np.float32] | None:
    """Beyond a size of 1 they grow as the logarithm, or raw amounts would swamp the rest."""
    if weights is None:
        return None
    tamed: NDArray[np.float32] = np.sign(weights) * np.log(np.maximum(np.abs(weights), 1))
    return tamed + np.clip(weights, np.float32(-1), np.float32(1))


def _bucket_keys(name: str, amounts: NDArray[np.float64]) -> NDArray[np.uint64]:
    """Tenths up to a size of 2, and beyond that the floor of the squared logarithm."""
    is_missing, sizes = np.isnan(amounts), np.abs(amounts)
    large = np.sign(amounts) * (np.floor(np.log(np.maximum(sizes, 2)) ** 2) + 21)
    buckets = np.where(sizes <= 2, np.rint(amounts * 10), large)
    keys = hash_ids(name, np.where(is_missing, 0, buckets).astype(np.int64))
    keys[is_missing] = hash_ids(name, "")
    return keys
