"""AUC and log loss over a stream, in fixed memory."""

import numpy as np
from numpy.typing import NDArray

_BUCKETS = 1 << 18
_LOGIT_MAX = 16.0


def log_losses(logits: NDArray[np.float32], labels: NDArray[np.float32]) -> NDArray[np.float32]:
    losses: NDArray[np.float32] = np.logaddexp(np.float32(0), logits) - labels * logits
    return losses


class Scores:
    """Predictions are counted in even steps of their logit, so rare clicks are ranked as finely."""

    def __init__(self) -> None:
        self._counts = np.zeros((2, _BUCKETS), np.int64)
        self._loss = 0.0

    def add(self, logits: NDArray[np.float32], labels: NDArray[np.float32]) -> None:
        steps = (logits.astype(np.float64) + _LOGIT_MAX) * (_BUCKETS / (2 * _LOGIT_MAX))
        buckets = np.clip(steps, 0, _BUCKETS - 1).astype(np.int64)
        np.add.at(self._counts, (labels.astype(np.int64), buckets), 1)
        self._loss += float(log_losses(logits, labels).sum(dtype=np.float64))

    @property
    def log_loss(self) -> float:
        return self._loss / max(1, int(self._counts.sum()))

    @property
    def auc(self) -> float | None:
        """None unless both labels occur."""
        negatives, positives = self._counts.astype(np.float64)
        pairs = negatives.sum() * positives.sum()
        below = np.cumsum(negatives) - negatives / 2
        return float((positives * below).sum() / pairs) if pairs else None
