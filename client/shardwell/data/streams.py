"""Streams of batches: cut, regrouped and shuffled."""

from collections.abc import Iterable, Iterator

import numpy as np

from shardwell.data.batch import Batch

_TAKEN = 8192  # rows of a shuffle at a time, so that a large window is not held twice


def between(stream: Iterable[Batch], start: int, stop: int | None = None) -> Iterator[Batch]:
    """Yield the instances whose position in the stream is in this range."""
    seen = 0
    for block in stream:
        if part := block.take(slice(max(0, start - seen), None if stop is None else stop - seen)):
            yield part
        seen += len(block)
        if stop is not None and seen >= stop:
            return


def strided(stream: Iterable[Batch], first: int, step: int) -> Iterator[Batch]:
    for block in stream:
        yield block.take(slice(first, None, step))
        first = (first - len(block)) % step


def batched(stream: Iterable[Batch], size: int) -> Iterator[Batch]:
    """Regroup the instances into batches of `size`. The last may be smaller."""
    waiting: list[Batch] = []
    held = 0
    for block in stream:
        start = 0
        while len(block) - start >= size - held:
            stop = start + size - held
            yield Batch.join([*waiting, block.take(slice(start, stop))])
            start, waiting, held = stop, [], 0
        if start < len(block):
            waiting.append(block.take(slice(start, None)))
            held += len(waiting[-1])
    if waiting:
        yield Batch.join(waiting)


def shuffled(stream: Iterable[Batch], window: int, rng: np.random.Generator) -> Iterator[Batch]:
    """Shuffle within each run of `window` instances."""
    for block in batched(stream, window):
        order = rng.permutation(len(block))
        for start in range(0, order.size, _TAKEN):
            yield block.take(order[start : start + _TAKEN])
