"""A log of any format as the model's inputs, cut into its first 80% and its last 20%."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

import shardwell as sw
from shardwell.data import Batch, Ragged, Reader, Slot, streams
from shardwell.data.batch import one_each
from shardwell.data.files import bad_data
from shardwell.runtime.jit import mix_each
from shardwell.tables.hashing import hash_ids
from shardwell_server.training.synthetic import SyntheticLog

LABEL, KEYS, NUMBERS = INPUTS = Slot("label", "float"), Slot("keys"), Slot("numbers", "float")
_NUMBERS_PER_SLOT_MAX = 1024


class Split:
    """As a dataset's source, it gives the training rows."""

    slots: tuple[Slot, ...] = INPUTS

    def __init__(self, log: Reader | SyntheticLog) -> None:
        """Reads all of it, so a bad row is found before any training."""
        if log.label is None:
            names = ", ".join(slot.name for slot in log.slots[:30])
            raise bad_data(log.files[0], None, f"name the label with --label (slots: {names})")
        self._log, self._label = log, log.label
        self._features = [slot for slot in log.slots if slot.name != log.label]
        self._widths = {slot.name: 0 for slot in self._features if slot.type == "float"}
        self.files = [Path(os.devnull)]  # the rows are one stream, in the order of their files
        self.examples = self.positives = ids = 0
        content = xxhash.xxh3_64(repr((log.label, log.slots)).encode())
        for path, block in self._blocks():
            self.examples += len(block)
            self._check_labels(path, block)
            self.positives += int(self._labels(block).sum(dtype=int))
            lengths = np.diff(block.offsets).reshape(len(block), len(block.slots))
            for name, column in zip(self._widths, block.columns(self._widths), strict=True):
                longest = int(lengths[:, column].max(initial=self._widths[name]))
                self._widths[name] = min(longest, _NUMBERS_PER_SLOT_MAX)
            ids += int(
                lengths[:, block.columns(s.name for s in self._features if s.type != "float")].sum()
            )
            span = slice(block.offsets[0], block.offsets[-1])
            for array in (
                lengths,
                block.words[span],
                *([] if block.weights is None else [block.weights[span]]),
            ):
                content.update(array.tobytes())
        self.fingerprint = content.hexdigest()
        self.numbers = sum(self._widths.values())
        if self.examples < 2 or not ids + self.numbers:
            cause = f"{self.examples} rows" if self.examples < 2 else "no features"
            raise sw.InvalidInputError(f"{cause} are too few to train and score", "bad_data")
        self.keys_per_example = ids / self.examples + self.numbers
        self.training = range(self.examples * 4 // 5)

    def read(self, path: Path, slots: tuple[Slot, ...]) -> Iterator[Batch]:
        return self._inputs(0, self.training.stop)

    def held_out(self) -> Iterator[Batch]:
        return self._inputs(self.training.stop, None)

    def _blocks(self) -> Iterator[tuple[Path, Batch]]:
        log = self._log
        return ((path, block) for path in log.files for block in log.read(path, log.slots))

    def _inputs(self, start: int, stop: int | None) -> Iterator[Batch]:
        return map(
            self._featurize, streams.between((each for _, each in self._blocks()), start, stop)
        )

    def _check_labels(self, path: Path, block: Batch) -> None:
        counts = np.diff(block[self._label].offsets)
        if (odd := np.flatnonzero(counts != 1)).size:
            cause = f"it has {counts[odd[0]]} values of the label, {self._label!r}"
            raise bad_data(path, int(block.origins[odd[0]]), cause)
        labels = block.dense(self._label, 1)[:, 0]
        if (odd := np.flatnonzero(~np.isin(labels, (-1, 0, 1)))).size:
            cause = f"{self._label} is '{labels[odd[0]]:g}', not 0 or 1"
            raise bad_data(path, int(block.origins[odd[0]]), cause)

    def _labels(self, block: Batch) -> NDArray[np.float32]:
        return np.maximum(block.dense(self._label, 1)[:, 0], np.float32(0))

    def _featurize(self, block: Batch) -> Batch:
        """Each amount gives a key, that of its bucket, and a number on a log scale."""
        keys, numbers, rows = (
            dict[Slot, Ragged](),
            [np.empty((len(block), 0))],
            np.arange(len(block)),
        )
        for slot, column in zip(
            self._features, block.columns(s.name for s in self._features), strict=True
        ):
            own = block.gather(rows * len(block.slots) + column)
            if slot.type != "float":
                keys[Slot(str(len(keys)))] = Ragged(
                    self._keys(slot.name, own.words), own.offsets, _tamed(own.weights)
                )
                continue
            for place in range(width := self._widths[slot.name]):
                name, has = (
                    slot.name.lower() + (f"[{place}]" if width > 1 else ""),
                    np.diff(own.offsets) > place,
                )
                amounts = np.full(len(block), np.nan)
                amounts[has] = own.words.view(np.float64)[own.offsets[:-1][has] + place]
                keys[Slot(str(len(keys)))] = one_each(_bucket_keys(name, amounts))
                numbers.append(np.nan_to_num(np.sign(amounts) * np.log1p(np.abs(amounts)))[:, None])
        joined = Batch.of(keys, block.origins)
        inputs = {
            LABEL: one_each(self._labels(block)),
            KEYS: Ragged(joined.words, joined.offsets[:: len(keys)], joined.weights),
            NUMBERS: Ragged(np.hstack(numbers).ravel(), np.arange(len(block) + 1) * self.numbers),
        }
        return Batch.of(inputs, block.origins)

    def _keys(self, slot: str, ids: NDArray[np.uint64]) -> NDArray[np.uint64]:
        """Two slots may number their ids alike. A table's are hashed with their column already."""
        return ids if self._log.format == "table" else mix_each(ids ^ sw.hash_ids(slot, ""))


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
