"""Moves a dataset's instances between trainers, by the messages of their group."""

import asyncio
import secrets
from collections.abc import Callable, Iterator
from dataclasses import astuple
from functools import partial
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from shardwell.data.batch import Batch, empty_batch
from shardwell.data.dataset import Dataset
from shardwell.data.patching import MergeOptions, MergeReport, Policy, require_ids
from shardwell.groups.all_or_fail import AllOrFail
from shardwell.groups.group import Group
from shardwell.protocol.errors import GroupError, InvalidInputError, ShardwellError
from shardwell.runtime.jit import mix_array
from shardwell.runtime.threads import in_thread
from shardwell.tables.hashing import hash_bytes

_VERSION = 1  # of the messages, and of how instances are dealt; ranks agree on it first
_MESSAGE_WORDS = 1 << 18
RoutingHash = Callable[[Batch], NDArray[np.uint64]]


async def shuffle(group: Group, dataset: Dataset) -> None:
    """An instance's trainer and place depend only on its origin, the seed and the pass."""
    salt = np.uint64(xxhash.xxh3_64_intdigest(f"{dataset.seed}/{dataset.epoch}".encode()))
    await _exchange(group, dataset, lambda batch: mix_array(batch.origins ^ salt))


async def merge_lines(group: Group, dataset: Dataset, options: MergeOptions) -> MergeReport:
    Policy(**options)
    await _exchange(group, dataset, lambda batch: hash_bytes(require_ids(batch)))
    before = dataset.instances
    try:
        own = await _run_on_all_ranks(group, partial(dataset.merge_without_logging, options))
    except ShardwellError:
        dataset.in_memory = before
        raise
    report = MergeReport(*(await group.sum(astuple(own)[:-1], "merged")).tolist())
    report.examples = own.examples
    report.log()
    return report


async def _run_on_all_ranks(group: Group, work: Callable[[], Any]) -> Any:
    async with AllOrFail(
        group.gather_failures, lambda ranks: GroupError(f"ranks {ranks} have bad data")
    ):
        return await in_thread(work)


async def _exchange(group: Group, dataset: Dataset, routing_hash: RoutingHash) -> None:
    """The dataset changes only once every rank has all that was sent to it."""

    def destinations() -> NDArray[np.uint64]:
        if (dataset.rank, dataset.size) != (group.rank, group.size):
            raise InvalidInputError("the dataset must have the group's rank and size")
        return routing_hash(dataset.instances) % np.uint64(group.size)

    targets, own = await _run_on_all_ranks(group, destinations), dataset.instances
    facts = repr((_VERSION, dataset.data_identity, dataset.epoch, dataset.slots)).encode()
    mine = [xxhash.xxh32_intdigest(facts), 1, len(own), secrets.randbits(32)]
    agreed, ranks, before, nonce = (await group.sum(mine, "exchange")).tolist()
    if ranks != group.size or agreed != group.size * mine[0]:
        raise InvalidInputError(
            "every rank must take part, with the same files, slots, seed, pass and release"
        )
    counts = await group.sum(np.bincount(targets.astype(np.int64), minlength=group.size), "counts")
    kind = f"instances-{nonce}"  # so that what a failed exchange left is never read

    async def send() -> None:
        for step in range(1, group.size):
            to = (group.rank + step) % group.size
            messages = _messages(own, np.flatnonzero(targets == to))
            while (arrays := await in_thread(partial(next, messages, None))) is not None:
                await group.send(to, kind, arrays=arrays)

    async def receive() -> Batch:
        kept = np.flatnonzero(targets == group.rank)
        parts = [empty_batch(own.slots), await in_thread(own.take, kept)]
        held = len(parts[-1])
        while held < counts[group.rank]:
            arrays = (await group.receive(kind)).arrays
            if (ids := arrays.pop("ids", None)) is not None:
                arrays["ids"] = ids.view(f"S{ids.shape[1]}").reshape(-1)
            parts.append(Batch(own.slots, **arrays))  # type: ignore[arg-type]
            held += len(parts[-1])
        joined = await in_thread(Batch.join, parts)
        parts.clear()
        order = await in_thread(lambda: np.lexsort((joined.origins, routing_hash(joined))))
        return await in_thread(joined.take, order)

    tasks = asyncio.create_task(send()), asyncio.create_task(receive())
    try:
        _, received = await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    if (after := await group.sum(len(received), "exchanged")) != before:
        raise GroupError(f"the ranks had {before} instances, and would now have {after}")
    dataset.in_memory = received


def _messages(batch: Batch, rows: NDArray[np.int64]) -> Iterator[dict[str, NDArray[Any]]]:
    count = len(batch.slots)
    words = np.cumsum(batch.offsets[(rows + 1) * count] - batch.offsets[rows * count] + count + 32)
    for some in np.split(rows, 1 + np.flatnonzero(np.diff(words // _MESSAGE_WORDS))):
        if part := batch.take(some):
            ids = None if part.ids is None else part.ids.view(np.uint8).reshape(len(part), -1)
            arrays: Any = {"offsets": part.offsets, "words": part.words, "origins": part.origins}
            arrays |= {"weights": part.weights, "ids": ids}
            yield {name: array for name, array in arrays.items() if array is not None}
