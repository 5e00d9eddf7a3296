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
_WARN_AFTER_S = 30
_gloo_groups = weakref.WeakKeyDictionary[Any, Any]()


class Ranks:
    """A process group, with the device and the backend on which its small collectives run."""

    def __init__(self, group: Any, device: torch.device | None) -> None:
        """Use `device`, the model's accelerator, unless the group takes CPU tensors."""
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
        """Return every rank's values, as a row for each rank. This is also a barrier."""
        local_values = torch.as_tensor(np.asarray(values, np.float64), device=self.device)
        # One exchange takes a single round, where a gather goes around a ring.
        copies = local_values.reshape(-1).repeat(self.size)
        dist.all_to_all_single(output := torch.empty_like(copies), copies, group=self._channel)
        return output.cpu().numpy().reshape(self.size, *local_values.shape)

    def all_to_all(
        self, parts: Sequence[Bundle], sizes: NDArray[np.int64], has_counts: bool
    ) -> list[Bundle]:
        """Send part `n` to rank `n`, and receive `sizes[n, table]` keys from it."""
        plan, packed_parts = parts[0].plan, [_packed(part, has_counts) for part in parts]
        send_words = [sum(array.size for array in arrays) for arrays in packed_parts]
        receive_words = sizes @ (_KEY_WORDS + COUNT_COLUMNS * has_counts + plan.widths)
        # Fresh memory of this size would cost more in page faults than the copy does.
        send_buffer = buffers.flat(sum(send_words), np.float32)
        receive_buffer = buffers.flat(int(receive_words.sum()), np.float32)
        np.concatenate([array for arrays in packed_parts for array in arrays], out=send_buffer)
        source = torch.from_numpy(send_buffer).to(self.device)
        output = torch.from_numpy(receive_buffer).to(self.device)
        dist.all_to_all_single(output, source, receive_words.tolist(), send_words, self._channel)
        pieces = zip(sizes, np.split(output.cpu().numpy(), receive_words.cumsum()), strict=False)
        return [
            _unpacked(plan, piece_sizes, piece, has_counts)
            for piece_sizes, piece in pieces
            if piece.size
        ]


@contextmanager
def warn_on_long_wait(action: str) -> Iterator[None]:
    """Log a warning if the block waits long, since a rank that came alone would hang in silence."""
    message = "it has waited %d s for the other ranks. Every rank must %s", _WARN_AFTER_S, action
    timer = threading.Timer(_WARN_AFTER_S, logging.getLogger("shardwell").warning, message)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def ranks_of(model: torch.nn.Module | None, group: Any = None) -> Ranks | None:
    """Return `group`, the group that wraps `model`, or the default one, if it has several ranks."""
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
