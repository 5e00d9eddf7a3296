"""A factorization machine's arithmetic.

A key's row is its linear weight, then its factors. The dense weights are a bias, then one weight
per number.
"""

import numpy as np
from numpy.typing import NDArray

from shardwell.data import Batch, Network
from shardwell_server.training.features import KEYS, LABEL, NUMBERS

Array = NDArray[np.float32]
# Logarithms of counts reach 10 or more, and would otherwise swamp the ids, which count as 1.
_NUMBER_SCALE = np.float32(0.1)
_NETWORK = Network([KEYS.name], LABEL.name)


class Machine:
    """For one batch: pull `keys`, `predict`, then take the `gradients`."""

    def __init__(self, batch: Batch, keys_per_example: float, numbers: int) -> None:
        self._feed = _NETWORK.feed(batch)
        self.keys, self.labels = self._feed.keys, np.asarray(self._feed.labels)
        self._numbers = batch.dense(NUMBERS.name, numbers) * _NUMBER_SCALE
        self._amounts = np.float32(1) if self._feed.weights is None else self._feed.weights[:, None]
        # Pairs grow with the square of the keys; this keeps their sum the size of the linear one.
        self._pair_scale = np.float32(1 / max(1, keys_per_example - 1))

    def predict(self, rows: Array, dense: Array) -> Array:
        """Logits."""
        self._terms, self._totals = rows * self._amounts, self._feed.pool(rows)[:, 0]
        squares = self._feed.pool(rows * self._terms)[:, 0, 1:]
        pairs = (self._totals[:, 1:] ** 2 - squares).sum(1)
        linear = self._totals[:, 0] + (self._numbers * dense[1:]).sum(1) + dense[0]
        logits: Array = linear + self._pair_scale / 2 * pairs
        return logits

    def gradients(self, logits: Array) -> tuple[Array, Array]:
        """Of the batch's summed log loss: for the rows, and for the dense weights."""
        errors = ((1 + np.tanh(logits / 2)) / 2 - self.labels)[:, None]
        per_key = self._feed.unpool(errors[:, None])
        others = np.repeat(self._totals, np.diff(self._feed.offsets), axis=0) - self._terms
        for_rows = others * (per_key * self._pair_scale)
        for_rows[:, :1] = per_key
        return for_rows, np.concatenate([[errors.sum()], (errors * self._numbers).sum(0)])
