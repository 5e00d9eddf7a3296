"""A seeded click log with a known structure, for trying things without data."""

from collections.abc import Iterator

import numpy as np

from shardwell.data.examples import Examples
from shardwell.hashing import hash_ids

_SLOT_SIZES = (2000, 500, 100, 20, 20, 5)
_FACTORS = 2


def synthetic_log(examples: int = 50_000, seed: int = 0) -> Iterator[Examples]:
    """Ids with a long tail, and clicks drawn from a factorization machine."""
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
    keys = np.stack([hash_ids(slot, each) for slot, each in enumerate(ids)], axis=1)
    yield Examples(clicks.astype(np.float32), keys, np.empty((examples, 0), np.float32))
