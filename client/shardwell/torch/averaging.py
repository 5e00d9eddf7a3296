"""Averages tables' gradients over the ranks of `torch.distributed`.

Each key's gradients go to one rank, which pushes their mean. So the optimizer sees what it would
see on the joined batch, and a rank's traffic does not grow with the number of ranks.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from shardwell.runtime.jit import mix_each
from shardwell.torch.pending import Pending

_KEY_WORDS, _COUNT_WORDS = 2, 3


class Ranks:
    def __init__(self, group: Any) -> None:
        self._group = group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self._is_on_cpu = "gloo" in dist.get_backend_config(group)

    def sum(self, value: float, operation: Any = dist.ReduceOp.SUM) -> float:
        """It is also a barrier."""
        total = torch.tensor([value], dtype=torch.float64, device=self._device)
        dist.all_reduce(total, operation, self._group)
        return float(total)

    def average(self, tables: Sequence[tuple[Pending, Any]]) -> None:
        """Each is a table's gradient and its spec."""
        widths = np.array([_KEY_WORDS + s.dim + _COUNT_WORDS * bool(s.counts) for _, s in tables])
        sent = np.zeros((self.size, len(tables)), np.int64)
        parts: list[list[Any]] = [[np.empty(0, np.float32)] for _ in range(self.size)]
        for number, (pending, _) in enumerate(tables):
            if (grads := pending.carrier.grad) is not None:
                columns = [
                    pending.keys.view(np.float32).reshape(-1, _KEY_WORDS),
                    grads.numpy(),
                    pending.counts,
                ]
                rows = np.concatenate([each for each in columns if each is not None], axis=1)
                owners = mix_each(pending.keys) % np.uint64(self.size)
                for rank in range(self.size):
                    parts[rank].append(rows.compress(owners == rank, axis=0).reshape(-1))
                    sent[rank, number] = parts[rank][-1].size
        received = self._trade(sent.reshape(-1), [len(tables)] * self.size).reshape(sent.shape)
        payload = np.concatenate([part for own in parts for part in own])
        words = self._trade(payload, sent.sum(1).tolist(), received.sum(1).tolist())
        pieces = np.split(words, np.cumsum(received.reshape(-1))[:-1])
        for number, (pending, spec) in enumerate(tables):
            rows = np.concatenate(pieces[number :: len(tables)]).reshape(-1, widths[number])
            keys, values, counts = np.split(rows, [_KEY_WORDS, _KEY_WORDS + spec.dim], axis=1)
            pending.clear()
            pending.add(
                np.ascontiguousarray(keys).reshape(-1).view(np.uint64),
                torch.from_numpy(values / np.float32(self.size)),
                np.ascontiguousarray(counts) if spec.counts else None,
                repeats=True,
            )

    @property
    def _device(self) -> torch.device:
        return (
            torch.device("cpu")
            if self._is_on_cpu
            else torch.device("cuda", torch.cuda.current_device())
        )

    def _trade(self, values: Any, sent: list[int], received: list[int] | None = None) -> Any:
        given = torch.from_numpy(values).to(self._device)
        taken = given.new_empty(sum(received or sent))
        dist.all_to_all_single(taken, given, received or sent, sent, self._group)
        return taken.cpu().numpy()


def ranks_of(model: Any = None) -> Ranks | None:
    """Of the group that wraps `model`, or else the default one, if there is more than one rank."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    ranks = Ranks(getattr(model, "process_group", None))
    return ranks if ranks.size > 1 else None
