"""The forward and backward pass of a factorization machine.

An embedding row holds a key's linear weight, followed by its factors. The dense table holds the
bias, followed by one weight per numeric input.
"""

import numpy as np
from numpy.typing import NDArray

from shardwell.data import Batch, Network
from shardwell_jobs.training.features import KEYS, LABEL, NUMBERS

Array = NDArray[np.float32]
# Logarithms of counts reach 10 or more, and would otherwise dominate the ids, whose value is 1.
_NUMBER_SCALE = np.float32(0.1)
_NETWORK = Network([KEYS.name], LABEL.name)


def keys_of(batch: Batch) -> NDArray[np.uint64]:
    """Return the keys whose rows the model needs for a batch."""
    return _NETWORK.feed(batch).keys


class FactorizationMachine:
    """The model applied to one batch. Pull the rows of `keys`, call `forward`, then `backward`."""

    def __init__(self, batch: Batch, keys_per_example: float, number_count: int) -> None:
        self._feed = _NETWORK.feed(batch)
        self.keys, self.labels = self._feed.keys, np.asarray(self._feed.labels)
        self._numbers = batch.dense(NUMBERS.name, number_count) * _NUMBER_SCALE
        key_weights = self._feed.weights
        self._key_weights = np.float32(1) if key_weights is None else key_weights[:, None]
        # There are quadratically many pairs. This keeps their sum on the linear term's scale.
        self._pair_scale = np.float32(1 / max(1, keys_per_example - 1))

    def forward(self, rows: Array, dense: Array) -> Array:
        """Return one logit per example."""
        self._terms, self._totals = rows * self._key_weights, self._feed.pool(rows)[:, 0]
        squares = self._feed.pool(rows * self._terms)[:, 0, 1:]
        pairs = (self._totals[:, 1:] ** 2 - squares).sum(1)
        linear = self._totals[:, 0] + (self._numbers * dense[1:]).sum(1) + dense[0]
        logits: Array = linear + self._pair_scale / 2 * pairs
        return logits

    def loss(self, logits: Array) -> float:
        """Return the log loss, summed over the batch."""
        return float((np.logaddexp(np.float32(0), logits) - self.labels * logits).sum())

    def backward(self, logits: Array) -> tuple[Array, Array]:
        """Return the gradients of `loss` for the embedding rows and for the dense weights."""
        errors = ((1 + np.tanh(logits / 2)) / 2 - self.labels)[:, None]
        key_errors = self._feed.unpool(errors[:, None])
        other_terms = np.repeat(self._totals, np.diff(self._feed.offsets), axis=0) - self._terms
        row_grads = other_terms * (key_errors * self._pair_scale)
        row_grads[:, :1] = key_errors
        return row_grads, np.concatenate([[errors.sum()], (errors * self._numbers).sum(0)])
