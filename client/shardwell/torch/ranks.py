"""What the ranks of `torch.distributed` trade: numbers, and their tables' gradients."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from shardwell.protocol.bundles import COUNT_COLUMNS, Bundle, Floats
from shardwell.protocol.layout import Layout
from shardwell.protocol.plans import Plan
from shardwell.tables.outgoing import Outgoing, counts_in, merge

_KEY_WORDS = 2
_PATIENCE_S = 30


class Ranks:
    def __init__(self, group: Any, device: torch.device) -> None:
        """`device` is the model's, which is used unless the group can trade CPU tensors."""
        self.group = group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.device = torch.device("cpu") if "gloo" in dist.get_backend_config(group) else device

    def gather(self, values: Sequence[float] | NDArray[np.float64]) -> NDArray[np.float64]:
        """Every rank's values, as a row for each rank. It is also a barrier."""
        own = torch.as_tensor(np.asarray(values, np.float64), device=self.device)
        every = own.new_empty(self.size * own.numel())
        dist.all_gather(list(every.chunk(self.size)), own.reshape(-1), self.group)
        return every.cpu().numpy().reshape(self.size, *own.shape)

    def average(
        self,
        own: Outgoing | None,
        plan: Plan,
        layout: Layout,
        *,
        has_counts: bool,
        takers: Sequence[int],
        divisor: int,
    ) -> Outgoing | None:
        """This rank's keys of the mean gradient. All keys go to the ranks that are `takers`."""
        tables, parts = len(plan.tables), [np.empty(0, np.float32)]
        sizes = np.zeros((self.size, tables), np.int64)
        if own is not None:
            # The ranks take the place of shards.
            bundles = [bundle for _, bundle, _ in own.bundles()]
            by_rank = merge(bundles, plan, Layout.of_size(len(takers)), first_rate=True)
            for taker, bundle, _ in by_rank.bundles():
                sizes[takers[taker]] = bundle.sizes
                parts += _packed(bundle, has_counts)
        received = self._trade(sizes.reshape(-1), [tables] * self.size).reshape(sizes.shape)
        costs = _KEY_WORDS + COUNT_COLUMNS * has_counts + plan.widths
        words = self._trade(
            np.concatenate(parts), (sizes @ costs).tolist(), (received @ costs).tolist()
        )
        pieces = zip(received, np.split(words, (received @ costs).cumsum()), strict=False)
        bundles = [_unpacked(plan, own, piece, has_counts) for own, piece in pieces if piece.size]
        if not bundles:
            return None
        mean = merge(bundles, plan, layout, first_rate=True)
        mean.values /= np.float32(divisor)
        return mean

    def norms(self, rows: Sequence[Floats]) -> NDArray[np.float64]:
        """Of each table's gradient, of which this rank has these rows: by `NORM_TYPES`."""
        sizes = [torch.from_numpy(each).abs().double() for each in rows]
        own = [
            [each.sum(), each.square().sum(), each.max() if each.numel() else 0] for each in sizes
        ]
        every = self.gather(np.array(own, np.float64).reshape(-1, 3))
        return np.stack(
            [every[..., 0].sum(0), np.sqrt(every[..., 1].sum(0)), every[..., 2].max(0)], 1
        )

    def norm(self, own: float, norm_type: float) -> float:
        """From each rank's norm of its own keys."""
        return float(np.linalg.norm(self.gather([own])[:, 0], norm_type))

    def _trade(self, values: Any, sent: list[int], received: list[int] | None = None) -> Any:
        given = torch.from_numpy(values).to(self.device)
        taken = given.new_empty(sum(received or sent))
        dist.all_to_all_single(taken, given, received or sent, sent, self.group)
        return taken.cpu().numpy()


@contextmanager
def telling_of_a_long_wait(duty: str) -> Iterator[None]:
    """A rank that does alone what all must do would otherwise hang in silence."""
    told = "it has waited %d s for the other ranks. Every rank must %s", _PATIENCE_S, duty
    timer = threading.Timer(_PATIENCE_S, logging.getLogger("shardwell").warning, told)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def ranks_of(model: torch.nn.Module | None, group: Any = None) -> Ranks | None:
    """Of `group`, or the one that wraps `model`, or the default one; if it has several ranks."""
    if not is_distributed():
        return None
    on_cuda = (each.device for each in (model.parameters() if model else ()) if each.is_cuda)
    device = next(on_cuda, None) or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    ranks = Ranks(group or getattr(model, "process_group", None), device)
    return ranks if ranks.size > 1 else None


def _packed(bundle: Bundle, has_counts: bool) -> list[Floats]:
    assert bundle.values is not None
    counts = [counts_in(bundle).reshape(-1)] if has_counts else []
    return [bundle.keys.view(np.float32), bundle.values, *counts]


def _unpacked(plan: Plan, sizes: NDArray[np.int64], piece: Floats, has_counts: bool) -> Bundle:
    count, words = int(sizes.sum()), int(sizes @ plan.widths)
    keys, values, counts = np.split(piece, [_KEY_WORDS * count, _KEY_WORDS * count + words])
    bundle = Bundle(plan, sizes, keys.copy().view(np.uint64), words, values)
    bundle.counts = counts.reshape(-1, COUNT_COLUMNS) if has_counts else None
    return bundle
