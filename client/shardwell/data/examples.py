"""Labelled examples as arrays, and streams of them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Examples:
    labels: NDArray[np.float32]  # (examples,), 0 or 1
    keys: NDArray[np.uint64]  # (examples, slots)
    numbers: NDArray[np.float32]  # (examples, numeric columns), on a log scale

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice | NDArray[np.int64]) -> "Examples":
        return Examples(self.labels[rows], self.keys[rows], self.numbers[rows])


def concatenate(parts: Sequence[Examples]) -> Examples:
    return Examples(
        np.concatenate([part.labels for part in parts]),
        np.concatenate([part.keys for part in parts]),
        np.concatenate([part.numbers for part in parts]),
    )


def between(stream: Iterable[Examples], rows: range) -> Iterator[Examples]:
    """The examples whose place in the stream is in `rows`."""
    seen = 0
    for block in stream:
        if part := block[max(0, rows.start - seen) : rows.stop - seen]:
            yield part
        seen += len(block)
        if seen >= rows.stop:
            return


def batched(stream: Iterable[Examples], size: int) -> Iterator[Examples]:
    """The same examples, `size` at a time; the last batch may be smaller."""
    waiting: list[Examples] = []
    for block in stream:
        waiting.append(block)
        if sum(map(len, waiting)) >= size:
            joined = concatenate(waiting)
            whole = len(joined) - len(joined) % size
            yield from (joined[start : start + size] for start in range(0, whole, size))
            waiting = [joined[whole:]]
    if any(waiting):
        yield concatenate(waiting)


def shuffled(stream: Iterable[Examples], window: int, seed: Sequence[int]) -> Iterator[Examples]:
    """Shuffled within each run of `window` examples."""
    rng = np.random.default_rng(seed)
    return (block[rng.permutation(len(block))] for block in batched(stream, window))
