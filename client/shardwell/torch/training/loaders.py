"""What a `Prefetcher` must do for the frameworks that manage the loader inside it."""

import itertools
import logging
import sys
import traceback
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import torch
from torch.utils import data

from shardwell.protocol.errors import InvalidInputError
from shardwell.torch.distributed.ranks import is_distributed

B = TypeVar("B")
_UNDISTRIBUTED_SAMPLERS = data.SequentialSampler, data.RandomSampler


class ReadAhead(Generic[B]):
    """A reader of batches that delays Accelerate's `end_of_dataloader` until the last is trained.

    Accelerate sets that flag when the last batch is read, and takes a step because of it.
    """

    def __init__(self, batches: Iterator[B]) -> None:
        self._batches = batches
        self._exhausted_loader: Any = None  # a loader whose last batch is not being trained yet

    def following(self, pending_count: int) -> list[B]:
        """Return the next batch, or none. `pending_count` batches are not trained yet."""
        if self._exhausted_loader is not None:
            self._exhausted_loader.end_of_dataloader = pending_count == 1
            return []
        had_ended, next_batch = _ended_loader(), list(itertools.islice(self._batches, 1))
        if (loader := _ended_loader()) is not had_ended and loader is not None and next_batch:
            self._exhausted_loader, loader.end_of_dataloader = loader, False
        return next_batch

    def finish(self) -> None:
        if self._exhausted_loader is not None:
            next(self._batches, None)


def refuse_if_hidden(batches: object) -> None:
    """Refuse a loader that Lightning would split among the ranks if it could see it."""
    if type(batches) is not data.DataLoader:
        return
    if (gradients := _accumulation()) and gradients.num_steps > 1 and torch.is_grad_enabled():
        logging.getLogger("shardwell").warning(
            "Accelerate cannot prepare a DataLoader that is inside a Prefetcher, and so takes no "
            "step at its end. To train on it, wrap the prepared loader"
        )
    is_undistributed = (
        type(getattr(batches.batch_sampler, "sampler", None)) in _UNDISTRIBUTED_SAMPLERS
    )
    if is_undistributed and is_distributed() and _is_called_by_lightning():
        raise InvalidInputError(
            "every rank would read all of the dataset, since Lightning cannot split a DataLoader "
            "that is inside a Prefetcher. Give the loader a DistributedSampler"
        )


def _is_called_by_lightning() -> bool:
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(None))
    return any(name.startswith(("lightning.", "pytorch_lightning.")) for name in modules)


def _accumulation() -> Any:
    """Return Accelerate's state of gradient accumulation, if that package is imported."""
    state = sys.modules.get("accelerate.state")
    return state and state.GradientState()


def _ended_loader() -> Any:
    gradients = _accumulation()
    return gradients.active_dataloader if gradients and gradients.end_of_dataloader else None
