"""Pulls for many modules at once, now or a batch ahead."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import wait
from typing import Any, Generic, TypeVar

import numpy as np

from shardwell.protocol.errors import InvalidInputError
from shardwell.tables.bundles import Wanted
from shardwell.torch.courier import Courier, by_courier, plain
from shardwell.torch.modules import Lookup, TableModule, flat_ids

B = TypeVar("B")
Ids = Mapping[
    TableModule, Any
]  # a tensor for each module, or a tuple if it is called more than once


def preload(ids: Ids) -> None:
    """Pull these modules' ids in one request per shard, for their calls until the next step."""
    _Pull(ids).deliver()


class Prefetcher(Generic[B]):
    """Yields `batches`. While one is trained, the last push and the next one's pull are under way.

    `ids` gives what `preload` takes for a batch. Its rows lack the push of the step just before it,
    and under `torch.distributed` perhaps other ranks' of the step before that.
    """

    def __init__(self, batches: Iterable[B], ids: Callable[[B], Ids]) -> None:
        self._batches = batches
        self._ids = ids

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[B]:
        couriers: set[Courier] = set()
        pulls = ((batch, _Pull(self._ids(batch))) for batch in self._batches)
        following, pull = next(pulls, None), None
        try:
            while following is not None:
                batch, pull = following
                following = next(pulls, None)
                pull.deliver()
                for courier in pull.couriers.keys() - couriers:
                    couriers.add(courier)
                    courier.overlaps += 1
                yield batch
                pull.withdraw()
            for courier in couriers:
                courier.settle()
        finally:  # after a `break` nothing can be raised here, so the next step does that
            if pull is not None:
                pull.withdraw()
            for courier in couriers:
                courier.overlaps -= 1
                courier.wait()
            if following is not None:
                following[1].wait()


class _Pull:
    def __init__(self, ids: Ids) -> None:
        if not isinstance(ids, Mapping) or not all(isinstance(each, TableModule) for each in ids):
            raise InvalidInputError("ids must map Embedding and EmbeddingBag modules to tensors")
        self._generations = {module: plain(module.table)._address() for module in ids}
        self.couriers = by_courier(
            (module.table, (module, _lookup(module, own))) for module, own in ids.items()
        )
        self._futures = [
            courier.pull([Wanted(plain(module.table), lookup.keys) for module, lookup in lookups])
            for courier, lookups in self.couriers.items()
        ]

    def wait(self) -> None:
        wait(self._futures)

    def deliver(self) -> None:
        for lookups, future in zip(self.couriers.values(), self._futures, strict=True):
            for (module, lookup), rows in zip(lookups, future.result(), strict=True):
                is_current = plain(module.table)._address() == self._generations[module]
                module.preloaded = (lookup, rows) if is_current else None  # else it was loaded

    def withdraw(self) -> None:
        for module, _ in (pair for lookups in self.couriers.values() for pair in lookups):
            module.preloaded = None


def _lookup(module: TableModule, ids: Any) -> Lookup:
    flat = (
        np.concatenate([flat_ids(each) for each in ids])
        if isinstance(ids, tuple)
        else flat_ids(ids)
    )
    return Lookup.of(flat, module.padding_key)
