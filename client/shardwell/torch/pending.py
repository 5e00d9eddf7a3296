"""A module's gradient between backward and the optimizer's step."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardwell.tables.routing import distinct

Keys = NDArray[np.uint64]


class Pending:
    """One summed row per key, in the `grad` of `carrier`, where PyTorch's tools can reach it."""

    def __init__(self) -> None:
        self.carrier = torch.zeros(0, dtype=torch.float32, device="cpu", requires_grad=True)
        self.clear()

    def clear(self) -> None:
        self.keys: Keys = np.empty(0, np.uint64)
        self.counts: NDArray[np.float32] | None = None  # shows and clicks, if the table has them
        self.carrier.grad = None
        self.carrier.data = torch.zeros(0, dtype=torch.float32, device="cpu")

    def add(self, keys: Keys, grads: torch.Tensor, counts: Any, *, repeats: bool = False) -> None:
        if (held := self.carrier.grad) is not None:
            keys, grads, repeats = np.concatenate([self.keys, keys]), torch.cat([held, grads]), True
            counts = None if self.counts is None else np.concatenate([self.counts, counts])
        if repeats:
            share = distinct(keys)
            total = grads.new_zeros((share.keys.size, grads.shape[1]))
            keys, grads = share.keys, total.index_add_(0, torch.from_numpy(share.inverse), grads)
            counts = None if counts is None else share.combine_counts(counts)
        self.clear()
        self.keys, self.counts = keys, counts
        self.carrier.data = grads
        self.carrier.grad = grads
