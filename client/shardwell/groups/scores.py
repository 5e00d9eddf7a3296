"""Streaming AUC and log loss in fixed memory. The state is integers, so merging it is exact."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardwell.protocol.arrays import as_values, from_tensor
from shardwell.protocol.errors import InvalidInputError

_BUCKETS = 1 << 18
_LOGIT_MAX = 16.0
_LOSS_UNIT = 2.0**-24


def log_losses(logits: NDArray[np.float32], labels: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the binary cross-entropy of each example."""
    losses: NDArray[np.float32] = np.logaddexp(np.float32(0), logits) - labels * logits
    return losses


class Scores:
    """AUC and log loss, in a form that ranks can merge.

    Predictions go into a histogram of logits, so tiny probabilities are ranked as finely as others.
    """

    def __init__(self) -> None:
        # The histogram of negatives, that of positives, and the summed loss in `_LOSS_UNIT`s.
        self.totals = np.zeros(2 * _BUCKETS + 1, np.int64)

    def __repr__(self) -> str:
        auc = "no AUC" if self.auc is None else f"AUC {self.auc:.4f}"
        return f"<Scores of {self.examples:,} examples: {auc}, log loss {self.log_loss:.4f}>"

    @classmethod
    def from_totals(cls, totals: NDArray[np.int64]) -> Self:
        scores = cls()
        scores.totals[:] = totals
        return scores

    def add(self, logits: ArrayLike, labels: ArrayLike) -> None:
        """Add predictions, given as logits, with their labels of 0 or 1."""
        logits, labels = (
            as_values(logits).ravel(),
            as_values(np.multiply(from_tensor(labels), 1)).ravel(),
        )
        if logits.shape != labels.shape or not np.isin(labels, (0, 1)).all():
            raise InvalidInputError("there must be one label, 0 or 1, for each logit")
        if not (np.abs(logits) < 1e6).all():
            raise InvalidInputError("a logit is NaN or beyond a million: the model has diverged")
        positions = (logits.astype(np.float64) + _LOGIT_MAX) * (_BUCKETS / (2 * _LOGIT_MAX))
        buckets = np.clip(positions, 0, _BUCKETS - 1).astype(np.int64)
        np.add.at(self.totals, buckets + _BUCKETS * labels.astype(np.int64), 1)
        self.totals[-1] += np.rint(log_losses(logits, labels) / _LOSS_UNIT).astype(np.int64).sum()

    @property
    def examples(self) -> int:
        """The number of predictions added."""
        return int(self.totals[:-1].sum())

    @property
    def log_loss(self) -> float:
        """The mean binary cross-entropy."""
        return int(self.totals[-1]) * _LOSS_UNIT / max(1, self.examples)

    @property
    def auc(self) -> float | None:
        """The area under the ROC curve, or None unless both labels have occurred."""
        negatives, positives = self.totals[:-1].reshape(2, _BUCKETS).astype(np.float64)
        pairs = negatives.sum() * positives.sum()
        negatives_below = np.cumsum(negatives) - negatives / 2
        return float((positives * negatives_below).sum() / pairs) if pairs else None
