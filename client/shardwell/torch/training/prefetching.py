"""Pulls for many modules at once, now or a batch ahead."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

import torch

from shardwell.protocol.errors import InvalidInputError
from shardwell.torch.distributed.ranks import is_distributed
from shardwell.torch.lookups import joint
from shardwell.torch.lookups.guessing import Call, Guesser, tensors_in
from shardwell.torch.modules.base import TableModule
from shardwell.torch.modules.collection import EmbeddingCollection, features_of, names_in
from shardwell.torch.rows.preloading import Preloaded
from shardwell.torch.rows.request_queue import RequestQueue
from shardwell.torch.training.loaders import ReadAhead, refuse_if_hidden

B = TypeVar("B")
# For a module a tensor, or a tuple if it is called more than once. For a collection, its call's.
Ids = Mapping[TableModule | EmbeddingCollection, Any]

_PRELOADED_FOR_S = 10
# Frameworks use these of a loader, for one to shuffle anew in each epoch.
_LOADER_ATTRIBUTES = {"sampler", "batch_sampler", "set_epoch", "dataset", "batch_size"}


def preload(ids: Ids) -> None:
    """Pull these modules' ids in one request per shard, for their next calls.

    The rows serve as many ids as were given, until the next step and for 10 seconds at most.
    """
    joint.pull_now(_calls_in(ids), _PRELOADED_FOR_S)


class Prefetcher(Generic[B]):
    """An iterable of `batches` that pulls their rows ahead, while earlier ones are trained.

    It learns from the first batches which tensors are ids, unless `ids` maps a batch to what
    `preload` takes. With `exact=False`, a batch's rows lack the previous step's push, and under
    `torch.distributed` perhaps other ranks' pushes of the step before that.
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
        if name not in _LOADER_ATTRIBUTES:
            raise AttributeError(f"a Prefetcher has no attribute {name!r}")
        return getattr(self._batches, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _LOADER_ATTRIBUTES:
            setattr(self._batches, name, value)
        else:
            super().__setattr__(name, value)

    def __iter__(self) -> Iterator[B]:
        refuse_if_hidden(self._batches)
        batches, window = ReadAhead(iter(self._batches)), deque[_Batch[B]]()
        queues: dict[RequestQueue, bool] = {}  # and whether their pushes overlap the next batch
        self._read(batches, window, 1)
        try:
            while window:
                batch = window[0]
                batch.catch_up()  # the last push carries any patches, and so must go first
                for queue in batch.queues.keys() - queues.keys():
                    queues[queue] = not (self._is_exact and queue.has_other_ranks)
                    queue.overlaps += queues[queue]
                ahead = max([queue.store.batches_ahead for queue in queues], default=1)
                self._read(batches, window, 1 + ahead)
                for queue in queues:
                    queue.send()
                batch.deliver(listens=self._ids is None)
                yield batch.value
                batch.release()
                window.popleft()
                if self._ids is None:
                    self._guesser.review(batch.inputs, batch.calls, batch.has_missed)
            batches.finish()
            for queue in queues:
                queue.settle()
        finally:  # after a `break` nothing can be raised here, so the next step does that
            for queue, overlaps in queues.items():
                queue.overlaps -= overlaps
                queue.wait()
            for batch in window:
                batch.release()

    def _read(self, batches: ReadAhead[B], window: "deque[_Batch[B]]", count: int) -> None:
        while len(window) < count and (next_batch := batches.following(len(window))):
            inputs = tensors_in(next_batch[0]) if self._ids is None else []
            calls = (
                _calls_in(self._ids(next_batch[0])) if self._ids else self._guesser.guess(inputs)
            )
            window.append(_Batch(next_batch[0], inputs, calls, self._is_exact))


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

    def release(self) -> None:
        self._listeners[:] = [calls for calls in self._listeners if calls is not self.calls]
        self.has_missed = self._guessed != len(self.calls)
        for queue, preloaded, misses in self._delivered:
            queue.remove_preloaded(preloaded)
            self.has_missed |= queue.misses != misses
        for pending in self._pending.values():
            pending.cancel()


def _calls_in(ids: Ids) -> list[Call]:
    if not isinstance(ids, Mapping) or not all(isinstance(key, torch.nn.Module) for key in ids):
        raise InvalidInputError("ids must map Shardwell's modules and collections to their ids")
    pairs: list[tuple[Any, Any]] = []
    for module, module_ids in ids.items():  # a copied or materialized module has its rows
        if isinstance(module, TableModule):
            pairs += [
                (module, part)
                for part in (module_ids if isinstance(module_ids, tuple) else [module_ids])
            ]
        elif isinstance(module, EmbeddingCollection):
            members = vars(module)["_modules"]
            names = [
                n for n in names_in(members, module_ids) if isinstance(members[n], TableModule)
            ]
            features = features_of(members, names, module_ids)
            pairs += [(members[n], feature.ids) for n, feature in zip(names, features, strict=True)]
    is_recorded = torch.is_grad_enabled()
    return [
        Call(module, (_values_of(part),), is_recorded and module.settings.is_training)
        for module, part in pairs
    ]


def _values_of(ids: Any) -> Any:
    return ids.values() if isinstance(ids, torch.Tensor) and ids.is_nested else ids
