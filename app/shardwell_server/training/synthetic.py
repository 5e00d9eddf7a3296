"""A seeded click log with a known structure, for trying things without data."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shardwell.data.batch import Batch, Slot, one_each
from shardwell.data.findings import Findings
from shardwell.data.formats import Format
from shardwell.data.schema import Column, Roles, Schema
from shardwell.protocol.errors import InvalidInputError
from shardwell.tables.hashing import hash_ids

_SLOT_SIZES = (2000, 500, 100, 20, 20, 5)
_FACTORS = 2


class SyntheticLog(Format):
    def __init__(self, seed: int) -> None:
        super().__init__("table", {Path(): Path()}, None, None, Roles())
        label = Column(Slot("label", dense=True), "label")
        features = [Column(Slot(str(n)), "text") for n in range(len(_SLOT_SIZES))]
        self.schema = Schema("table", "a synthetic log", "label", [label, *features])
        columns = map(one_each, _draw(50_000, seed))
        self._batch = Batch.of(
            dict(zip(self.slots, columns, strict=True)), np.arange(50_000, dtype=np.uint64)
        )

    def survey(self, numbers: Sequence[int], findings: Findings) -> Iterator[None]:
        return iter(())

    def settle(self, findings: Findings) -> None:
        """Its schema is fixed."""

    def adopt(self, model: Schema, *, is_scoring: bool = False) -> None:
        if model != self.schema:
            raise InvalidInputError("the model was trained on files: give them with --data")

    def read(self, path: Path, slots: tuple[Slot, ...]) -> Iterator[Batch]:
        yield self._batch.with_slots(slots)


def _draw(examples: int, seed: int) -> list[NDArray[np.uint64]]:
    """Clicks drawn from a factorization machine, then each slot's ids, which have a long tail."""
    rng = np.random.default_rng(seed)
    ids = [(size * rng.random(examples) ** 3).astype(np.int64) for size in _SLOT_SIZES]
    rows = np.stack(
        [
            rng.normal(0, 0.5, (size, 1 + _FACTORS))[each]
            for size, each in zip(_SLOT_SIZES, ids, strict=True)
        ]
    )
    linear, factors = rows[..., 0], rows[..., 1:]
    pairs = (factors.sum(0) ** 2 - (factors**2).sum(0)).sum(1) / 2
    clicks = rng.logistic(size=examples) < linear.sum(0) + pairs / 2 - 1
    return [clicks.astype(np.uint64), *(hash_ids(slot, each) for slot, each in enumerate(ids))]
