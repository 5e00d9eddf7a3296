"""The collectives that the ranks of `torch.distributed` need: numbers, and gradients by key."""

import logging
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from shardwell.protocol.bundles import COUNT_COLUMNS, Bundle, Floats
from shardwell.protocol.plans import Plan
from shardwell.runtime import buffers
from shardwell.tables.routed_push import counts_in

_KEY_WORDS = 2
_PATIENCE_S = 30
_gloo_groups = weakref.WeakKeyDictionary[Any, Any]()


class Ranks:
    def __init__(self, group: Any, device: torch.device | None) -> None:
        """`device` is the model's accelerator, which is used unless the group takes CPU tensors."""
        self.group = group = group or dist.group.WORLD
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        if "gloo" in dist.get_backend_config(group):
            device = torch.device("cpu")
        self.device = device or getattr(group, "bound_device_id", None) or torch.device("cpu")
        self._channel = group
        if self.device.type == "cpu" and "gloo" not in dist.get_backend_config(group):
            # The current device may be GPU 0 on every rank, so they meet on the host.
            if group not in _gloo_groups:
                members = dist.get_process_group_ranks(group)
                options: dict[str, Any] = {"backend": "gloo", "use_local_synchronization": True}
                _gloo_groups[group] = dist.new_group(members, **options)
            self._channel = _gloo_groups[group]

    def gather(self, values: Sequence[float] | NDArray[np.float64]) -> NDArray[np.float64]:
        """Every rank's values, as a row for each rank. It is also a barrier."""
        own = torch.as_tensor(np.asarray(values, np.float64), device=self.device)
        # One exchange takes a single round, where a gather goes around a ring.
        given = own.reshape(-1).repeat(self.size)
        dist.all_to_all_single(every := torch.empty_like(given), given, group=self._channel)
        return every.cpu().numpy().reshape(self.size, *own.shape)

    def trade(
        self, parts: Sequence[Bundle], sizes: NDArray[np.int64], has_counts: bool
    ) -> list[Bundle]:
        """Send part `n` to rank `n`, and receive `sizes[n, table]` keys from it."""
        plan, packed = parts[0].plan, [_packed(part, has_counts) for part in parts]
        sent = [sum(array.size for array in arrays) for arrays in packed]
        received = sizes @ (_KEY_WORDS + COUNT_COLUMNS * has_counts + plan.widths)
        # Fresh memory of this size would cost more in page faults than the copy does.
        given, taken = (buffers.flat(int(sum(words)), np.float32) for words in (sent, received))
        np.concatenate([array for arrays in packed for array in arrays], out=given)
        into, source = (torch.from_numpy(flat).to(self.device) for flat in (taken, given))
        dist.all_to_all_single(into, source, received.tolist(), sent, self._channel)
        pieces = zip(sizes, np.split(into.cpu().numpy(), received.cumsum()), strict=False)
        return [_unpacked(plan, own, piece, has_counts) for own, piece in pieces if piece.size]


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
    devices = (parameter.device for parameter in (model.parameters() if model else ()))
    accelerator = next((device for device in devices if device.type not in ("cpu", "meta")), None)
    ranks = Ranks(group or getattr(model, "process_group", None), accelerator)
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
