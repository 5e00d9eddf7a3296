"""Pulls for many modules at once, now or a batch ahead."""

import itertools
import logging
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

import torch
from torch.utils import data

from shardwell.protocol.errors import InvalidInputError
from shardwell.torch.distributed.ranks import is_distributed
from shardwell.torch.lookups import joint
from shardwell.torch.lookups.guessing import Call, Guesser, tensors_in
from shardwell.torch.modules.base import TableModule
from shardwell.torch.modules.collection import EmbeddingCollection, features_of, names_in
from shardwell.torch.rows.preloading import Preloaded
from shardwell.torch.rows.request_queue import RequestQueue

B = TypeVar("B")
# For a module a tensor, or a tuple if it is called more than once. For a collection, its call's.
Ids = Mapping[TableModule | EmbeddingCollection, Any]

_PRELOADED_FOR_S = 10
# Frameworks use these of a loader, for one to shuffle anew in each epoch.
_OF_THE_LOADER = {"sampler", "batch_sampler", "set_epoch", "dataset", "batch_size"}
_WHOLE_SAMPLERS = data.SequentialSampler, data.RandomSampler


def preload(ids: Ids) -> None:
    """Pull these modules' ids in one request per shard, for their next calls.

    The rows serve as many ids as were given, until the next step and for 10 seconds at most.
    """
    joint.pull_now(_calls_in(ids), _PRELOADED_FOR_S)


class Prefetcher(Generic[B]):
    """Yields `batches`. While one is trained, the last push and the next one's pull are under way.

    It learns from the first batches which of their tensors are ids, unless `ids` gives what
    `preload` takes for a batch. Results have the bits that they have without it. With
    `exact=False`, a batch's rows lack the push of the step just before it, and under
    `torch.distributed` perhaps other ranks' of the step before that.
    """

    def __init__(
        self, batches: Iterable[B], ids: Callable[[B], Ids] | None = None, *, exact: bool = True
    ) -> None:
        self._batches = batches
        self._ids = ids
        self._is_exact = exact
        self._guesser = Guesser()

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        if name == "prefetch_factor":  # which only a tool that builds a loader anew asks for
            raise InvalidInputError(
                "a Prefetcher cannot be rebuilt as a DataLoader. Give skip_first_batches or the "
                "like the loader itself, and wrap what it returns"
            )
        if name not in _OF_THE_LOADER:
            raise AttributeError(f"a Prefetcher has no attribute {name!r}")
        return getattr(self._batches, name)

    def __iter__(self) -> Iterator[B]:
        _refuse_if_hidden(self._batches)
        batches, waiting = _ReadAhead(iter(self._batches)), deque[_Batch[B]]()
        queues: dict[RequestQueue, bool] = {}  # and whether their pushes overlap the next batch
        self._read(batches, waiting, 1)
        try:
            while waiting:
                batch = waiting[0]
                batch.catch_up()  # the last push carries any patches, and so must go first
                for queue in batch.queues.keys() - queues.keys():
                    queues[queue] = not (self._is_exact and queue.has_other_ranks)
                    queue.overlaps += queues[queue]
                ahead = max([queue.store.batches_ahead for queue in queues], default=1)
                self._read(batches, waiting, 1 + ahead)
                for queue in queues:
                    queue.send()
                batch.deliver(listens=self._ids is None)
                yield batch.value
                batch.withdraw()
                waiting.popleft()
                if self._ids is None:
                    self._guesser.review(batch.inputs, batch.calls, batch.has_missed)
            batches.finish()
            for queue in queues:
                queue.settle()
        finally:  # after a `break` nothing can be raised here, so the next step does that
            for queue, overlaps in queues.items():
                queue.overlaps -= overlaps
                queue.wait()
            for batch in waiting:
                batch.withdraw()

    def _read(self, batches: "_ReadAhead[B]", waiting: "deque[_Batch[B]]", count: int) -> None:
        while len(waiting) < count and (found := batches.following(len(waiting))):
            inputs = tensors_in(found[0]) if self._ids is None else []
            calls = _calls_in(self._ids(found[0])) if self._ids else self._guesser.guess(inputs)
            waiting.append(_Batch(found[0], inputs, calls, self._is_exact))


class _Batch(Generic[B]):
    """A batch whose rows have been requested."""

    def __init__(
        self, value: B, inputs: list[torch.Tensor], calls: list[Call], exact: bool
    ) -> None:
        self.value = value
        self.inputs = inputs
        self.calls: list[Call] = []  # that were really made
        self.has_missed = False
        self.queues = dict(joint.requests_for(calls))
        self._guessed = len(calls)
        self._pending = {}
        self._delivered: list[tuple[RequestQueue, Preloaded, int]] = []
        self._listeners: list[list[Call]] = []
        for queue, (plan, sizes, ids, _) in self.queues.items():
            queue.has_other_ranks |= is_distributed()
            self._pending[queue] = queue.store.prefetch(plan, sizes, ids, exact=exact)

    def catch_up(self) -> None:
        for pending in self._pending.values():
            pending.catch_up()

    def deliver(self, *, listens: bool) -> None:
        for queue, (plan, sizes, ids, _) in self.queues.items():
            preloaded = Preloaded(plan, sizes, ids, self._pending.pop(queue).result())
            queue.add_preloaded(preloaded)
            self._delivered.append((queue, preloaded, queue.misses))
        if listens:
            self._listeners = joint.active.listeners
            self._listeners.append(self.calls)

    def withdraw(self) -> None:
        self._listeners[:] = [calls for calls in self._listeners if calls is not self.calls]
        self.has_missed = self._guessed != len(self.calls)
        for queue, preloaded, misses in self._delivered:
            queue.remove_preloaded(preloaded)
            self.has_missed |= queue.misses != misses
        for pending in self._pending.values():
            pending.cancel()


class _ReadAhead(Generic[B]):
    """Accelerate's loaders say when their last batch is read, and its steps go by that."""

    def __init__(self, batches: Iterator[B]) -> None:
        self._batches = batches
        self._at_its_end: Any = None  # a loader whose last batch is not being trained yet

    def following(self, waiting: int) -> list[B]:
        """Return the next batch, or none. `waiting` batches have yet to be trained to the end."""
        if self._at_its_end is not None:
            self._at_its_end.end_of_dataloader = waiting == 1
            return []
        had_ended, found = _ended_loader(), list(itertools.islice(self._batches, 1))
        if (loader := _ended_loader()) is not had_ended and loader is not None and found:
            self._at_its_end, loader.end_of_dataloader = loader, False
        return found

    def finish(self) -> None:
        if self._at_its_end is not None:
            next(self._batches, None)


def _refuse_if_hidden(batches: object) -> None:
    """Lightning and Accelerate split a loader among the ranks, but not one that they cannot see."""
    if type(batches) is not data.DataLoader:
        return
    if (gradients := _accumulation()) and gradients.num_steps > 1 and torch.is_grad_enabled():
        logging.getLogger("shardwell").warning(
            "Accelerate cannot prepare a DataLoader that is inside a Prefetcher, and so takes no "
            "step at its end. To train on it, wrap the prepared loader"
        )
    is_whole = type(getattr(batches.batch_sampler, "sampler", None)) in _WHOLE_SAMPLERS
    if is_whole and is_distributed() and _is_called_by_lightning():
        raise InvalidInputError(
            "every rank would read all of the dataset, since Lightning cannot split a DataLoader "
            "that is inside a Prefetcher. Give the loader a DistributedSampler"
        )


def _is_called_by_lightning() -> bool:
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(None))
    return any(name.startswith(("lightning.", "pytorch_lightning.")) for name in modules)


def _accumulation() -> Any:
    """Accelerate's state of it, if that is imported."""
    state = sys.modules.get("accelerate.state")
    return state and state.GradientState()


def _ended_loader() -> Any:
    gradients = _accumulation()
    return gradients.active_dataloader if gradients and gradients.end_of_dataloader else None


def _calls_in(ids: Ids) -> list[Call]:
    if not isinstance(ids, Mapping) or not all(isinstance(key, torch.nn.Module) for key in ids):
        raise InvalidInputError("ids must map Shardwell's modules and collections to their ids")
    pairs: list[tuple[Any, Any]] = []
    for module, given in ids.items():  # a copied or materialized module has its rows
        if isinstance(module, TableModule):
            pairs += [(module, part) for part in (given if isinstance(given, tuple) else [given])]
        elif isinstance(module, EmbeddingCollection):
            members = vars(module)["_modules"]
            names = [n for n in names_in(members, given) if isinstance(members[n], TableModule)]
            features = features_of(members, names, given)
            pairs += [(members[n], feature.ids) for n, feature in zip(names, features, strict=True)]
    is_recorded = torch.is_grad_enabled()
    return [
        Call(module, (_values_of(part),), is_recorded and module.settings.is_training)
        for module, part in pairs
    ]


def _values_of(ids: Any) -> Any:
    return ids.values() if isinstance(ids, torch.Tensor) and ids.is_nested else ids
