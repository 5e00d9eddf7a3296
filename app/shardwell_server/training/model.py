"""A factorization machine's arithmetic.

A key's row is its linear weight, then its factors. The dense weights are a bias, then one weight
per numeric column.
"""

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float32]

# Logarithms of counts reach 10 or more, and would otherwise swamp the ids, which count as 1.
_NUMBER_SCALE = np.float32(0.1)


def predict(rows: Array, dense: Array, numbers: Array) -> Array:
    """Logits, from rows of shape (examples, slots, 1 + factors)."""
    scale = _pair_scale(rows)
    totals, factors = rows.sum(1), rows[..., 1:]
    pairs = (totals[:, 1:] ** 2).sum(1) - np.einsum("nsk,nsk->n", factors, factors)
    linear = totals[:, 0] + (numbers * dense[1:]).sum(1) * _NUMBER_SCALE + dense[0]
    logits: Array = linear + scale / 2 * pairs
    return logits


def gradients(rows: Array, numbers: Array, logits: Array, labels: Array) -> tuple[Array, Array]:
    """Of the batch's summed log loss: for the rows, and for the dense weights."""
    errors = (1 + np.tanh(logits / 2)) / 2 - labels
    for_rows = (rows.sum(1, keepdims=True) - rows) * (errors * _pair_scale(rows))[:, None, None]
    for_rows[..., 0] = errors[:, None]
    for_numbers = (errors[:, None] * numbers).sum(0) * _NUMBER_SCALE
    return for_rows, np.concatenate([[errors.sum()], for_numbers])


def _pair_scale(rows: Array) -> np.float32:
    """Pairs grow with the square of the slots; this keeps their sum the size of the linear one."""
    return np.float32(1 / max(1, rows.shape[1] - 1))
