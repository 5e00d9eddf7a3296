"""A seeded synthetic click log, which `shardwell train` uses when it is given no data."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import shardwell as sw
from shardwell.data import Batch, Column, Schema, Slot
from shardwell_jobs.training.features import one_per_row

_EXAMPLES = 50_000
_VOCABULARY_SIZES = (2000, 500, 100, 20, 20, 5)  # one per slot
_FACTORS = 2
_ID_SKEW = 3  # uniform numbers to this power make the low ids frequent
_WEIGHT_STD = 0.5
_INTERACTION_SCALE = 0.5
_LOGIT_BIAS = -1  # clicks are the minority


class SyntheticLog:
    """Stands in for a `Reader`. Its schema is fixed, and its one file is generated in memory."""

    def __init__(self, seed: int, model: Schema | None = None) -> None:
        label = Column(Slot("label", dense=True), "label")
        features = [Column(Slot(str(n)), "text") for n in range(len(_VOCABULARY_SIZES))]
        self.schema = Schema("table", "a synthetic log", "label", [label, *features])
        if model not in (None, self.schema):
            raise sw.InvalidInputError("the model was trained on files: give them with --data")
        self.files, self.label = [Path()], "label"
        self.slots = tuple(column.slot for column in self.schema.columns)
        columns = map(one_per_row, _generate(seed))
        self._batch = Batch.of(
            dict(zip(self.slots, columns, strict=True)), np.arange(_EXAMPLES, dtype=np.uint64)
        )

    def read(self, path: Path, slots: tuple[Slot, ...]) -> Iterator[Batch]:
        yield self._batch.with_slots(slots)


def _generate(seed: int) -> list[NDArray[np.uint64]]:
    """Return the label column, followed by one column of long-tailed ids per slot.

    The labels are sampled from a random factorization machine, so the model can learn them.
    """
    rng = np.random.default_rng(seed)
    columns = [
        (size * rng.random(_EXAMPLES) ** _ID_SKEW).astype(np.int64) for size in _VOCABULARY_SIZES
    ]
    rows = np.stack(
        [
            rng.normal(0, _WEIGHT_STD, (size, 1 + _FACTORS))[ids]
            for size, ids in zip(_VOCABULARY_SIZES, columns, strict=True)
        ]
    )
    linear, factors = rows[..., 0], rows[..., 1:]
    pairs = (factors.sum(0) ** 2 - (factors**2).sum(0)).sum(1) / 2
    logits = linear.sum(0) + _INTERACTION_SCALE * pairs + _LOGIT_BIAS
    clicks = rng.logistic(size=_EXAMPLES) < logits
    return [clicks.astype(np.uint64), *(sw.hash_ids(slot, ids) for slot, ids in enumerate(columns))]
