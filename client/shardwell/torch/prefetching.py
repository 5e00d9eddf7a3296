"""Pulls for many modules at once, now or a batch ahead."""

import itertools
import logging
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch.utils import data

from shardwell.protocol.bundles import Floats
from shardwell.protocol.errors import InvalidInputError
from shardwell.torch import materializing, patching
from shardwell.torch.collection import EmbeddingCollection
from shardwell.torch.courier import Courier
from shardwell.torch.lookups import Lineup, Preloaded, RoutedIds, flat_ids
from shardwell.torch.ranks import is_distributed
from shardwell.torch.table_module import TableModule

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
    for pull in [_Pull(lookup) for lookup in _lookups(ids)]:
        preloaded = pull.deliver(is_exact=True)
        preloaded.ids_left = list(preloaded.lookup.sizes)
        preloaded.until = time.monotonic() + _PRELOADED_FOR_S


class Prefetcher(Generic[B]):
    """Yields `batches`. While one is trained, the last push and the next one's pull are under way.

    `ids` gives what `preload` takes for a batch. Its rows lack the push of the step just before it,
    and under `torch.distributed` perhaps other ranks' of the step before that. With `exact` they
    lack nothing of this trainer's, so that results have the bits that they have without it.
    """

    def __init__(
        self, batches: Iterable[B], ids: Callable[[B], Ids], *, exact: bool = False
    ) -> None:
        self._batches = batches
        self._ids = ids
        self._is_exact = exact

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
        _warn_if_hidden(self._batches)
        couriers: set[Courier] = set()
        batches, pulls = _ReadAhead(iter(self._batches)), list[_Pull]()
        following = self._read(batches)
        try:
            while following is not None:
                (batch, pulls), following = following, None
                if self._is_exact:  # the last push carries their patches, and so must go first
                    for pull in pulls:
                        pull.catch_up()
                following = self._read(batches)
                for pull in pulls:
                    pull.deliver(self._is_exact)
                    if pull.is_early and pull.courier not in couriers:
                        couriers.add(pull.courier)
                        pull.courier.overlaps += 1
                for courier in couriers:
                    courier.send()
                yield batch
                _withdraw(pulls)
            batches.finish()
            for courier in couriers:
                courier.settle()
        finally:  # after a `break` nothing can be raised here, so the next step does that
            _withdraw(pulls)
            for courier in couriers:
                courier.overlaps -= 1
                courier.wait()
            for pull in following[1] if following else ():
                pull.wait()

    def _read(self, batches: "_ReadAhead[B]") -> tuple[B, list["_Pull"]] | None:
        for batch in batches.following():
            return batch, [_Pull(each, self._is_exact) for each in _lookups(self._ids(batch))]
        return None


class _ReadAhead(Generic[B]):
    """Accelerate's loaders say when their last batch is read, and its steps go by that."""

    def __init__(self, batches: Iterator[B]) -> None:
        self._batches = batches
        self._at_its_end: Any = None  # a loader whose last batch is not being trained yet

    def following(self) -> list[B]:
        """The next batch, or none."""
        if self._at_its_end is not None:
            self._at_its_end.end_of_dataloader = True
            return []
        had_ended, found = _ended_loader(), list(itertools.islice(self._batches, 1))
        if (loader := _ended_loader()) is not had_ended and loader is not None and found:
            self._at_its_end, loader.end_of_dataloader = loader, False
        return found

    def finish(self) -> None:
        if self._at_its_end is not None:
            next(self._batches, None)


def _warn_if_hidden(batches: object) -> None:
    """Lightning and Accelerate split a loader among the ranks, but not one that they cannot see."""
    if type(batches) is not data.DataLoader:
        return
    if (gradients := _accumulation()) and gradients.num_steps > 1 and torch.is_grad_enabled():
        logging.getLogger("shardwell").warning(
            "Accelerate cannot prepare a DataLoader that is inside a Prefetcher, and so takes no "
            "step at its end. To train on it, wrap the prepared loader"
        )
    if (
        type(getattr(batches.batch_sampler, "sampler", None)) in _WHOLE_SAMPLERS
        and is_distributed()
        and not sys.modules.keys().isdisjoint(("lightning", "pytorch_lightning", "accelerate"))
    ):
        warnings.warn(
            "every rank reads all of its dataset, since a framework cannot split a DataLoader that "
            "is inside a Prefetcher. Give it a DistributedSampler, or wrap the prepared loader",
            stacklevel=3,
        )


def _accumulation() -> Any:
    """Accelerate's state of it, if that is imported."""
    state = sys.modules.get("accelerate.state")
    return state and state.GradientState()


def _ended_loader() -> Any:
    gradients = _accumulation()
    return gradients.active_dataloader if gradients and gradients.end_of_dataloader else None


class _Pull:
    def __init__(self, lookup: RoutedIds, is_exact: bool = False) -> None:
        self.lookup = lookup
        self.courier = courier = lookup.lineup.courier
        # Only a lone trainer knows every key that was written, so others pull after the step.
        self.is_early = not (is_exact and (courier.communicator or is_distributed()))
        self._other_calls = courier.other_calls
        self._rows: Future[Floats] | None = courier.pull(lookup.routing) if self.is_early else None
        self._patch: patching.Patch | None = None
        if is_exact and self.is_early:
            courier.watchers[self] = []

    def catch_up(self) -> None:
        """Ask again for the rows that may have changed since it was sent."""
        courier, lookup = self.courier, self.lookup
        written = courier.watchers.pop(self, None)
        if written is None or self._other_calls != courier.other_calls:
            self.lookup = lookup = RoutedIds(lookup.lineup, lookup.ids, lookup.sizes)
            self._other_calls, self._rows = courier.other_calls, courier.pull(lookup.routing)
        elif written:
            self._patch = patching.Patch(lookup.routing, written, courier)

    def wait(self) -> None:
        wait([self._rows] if self._rows else [])

    def deliver(self, is_exact: bool) -> Preloaded:
        assert self._rows is not None
        rows = self._rows.result()
        if self._patch is not None:
            self._patch.apply(rows)
        preloaded = Preloaded(self.lookup, rows, self._other_calls if is_exact else None)
        for slot in self.lookup.lineup.slots:
            slot.preloaded = preloaded
        return preloaded


def _withdraw(pulls: list[_Pull]) -> None:
    for pull in pulls:
        for slot in pull.lookup.lineup.slots:
            slot.preloaded = None


def _lookups(ids: Ids) -> list[RoutedIds]:
    """One for each client or communicator."""
    kinds = TableModule, EmbeddingCollection, materializing.Single, materializing.Collection
    if not isinstance(ids, Mapping) or not all(isinstance(each, kinds) for each in ids):
        raise InvalidInputError("ids must map Shardwell's modules and collections to their ids")
    by_courier: dict[Courier, list[tuple[TableModule, Any]]] = {}
    for module, own in ids.items():
        if isinstance(module, TableModule):
            flat = np.concatenate(list(map(flat_ids, own))) if isinstance(own, tuple) else own
            by_courier.setdefault(module.slot.courier, []).append((module, flat))
            continue
        if not isinstance(module, EmbeddingCollection):  # a materialized model has its rows
            continue
        names, features = module.features(own)
        if not names:
            continue
        lineup = module.lineup_for(names)
        ordered = [features[number].ids for number in lineup.order]
        if len(ids) == 1:
            return [RoutedIds.of(lineup, ordered)]
        by_courier.setdefault(lineup.courier, []).extend(zip(lineup.modules, ordered, strict=True))
    lookups = []
    for pairs in by_courier.values():
        lineup = Lineup([module for module, _ in pairs])
        lookups.append(RoutedIds.of(lineup, [pairs[number][1] for number in lineup.order]))
    return lookups
