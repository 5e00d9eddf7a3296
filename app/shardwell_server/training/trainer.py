"""Trains and scores the factorization machine against a cluster."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import shardwell as sw
from shardwell.communicators.communicator import (
    CommunicatorOptions,
)
from shardwell.communicators.delivery import Mode
from shardwell.data import examples
from shardwell.data.examples import Examples
from shardwell.data.metrics import Scores, log_losses
from shardwell_server.training import model

_SHUFFLE_WINDOW = 65_536
_SCORING_BATCH = 4096


@dataclass(frozen=True)
class Settings:
    name: str
    epochs: int
    batch: int
    factors: int
    lr: float | None
    seed: int
    trainers: int
    mode: Mode
    geo: CommunicatorOptions


@dataclass(frozen=True)
class Split:
    """A stream that can be read many times, cut into its first 80% and its last 20%."""

    stream: Iterable[Examples]
    examples: int
    positives: int
    slots: int
    numbers: int

    @classmethod
    def of(cls, stream: Iterable[Examples]) -> Self:
        """Reads all of it, so a bad row is found before any training."""
        count = positives = slots = numbers = 0
        for block in stream:
            count += len(block)
            positives += int(block.labels.sum(dtype=int))
            slots, numbers = block.keys.shape[1], block.numbers.shape[1]
        if count < 2:
            raise sw.InvalidInputError(f"{count} rows are too few to train and score", "bad_data")
        return cls(stream, count, positives, slots, numbers)

    @property
    def training(self) -> range:
        return range(self.examples * 4 // 5)

    @property
    def held_out(self) -> range:
        return range(self.training.stop, self.examples)


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[name] += time.perf_counter() - start


class Trainer:
    """One rank. All read the same batches, and each takes every `size`-th example."""

    def __init__(self, communicator: sw.Communicator, split: Split, settings: Settings, rank: int):
        self._communicator = communicator
        self._split = split
        self._settings = settings
        self._mine = slice(rank, None, settings.trainers)
        self.stopwatch = Stopwatch()

    async def create_tables(self) -> None:
        split, settings = self._split, self._settings
        # Every slot moves the logit, so each takes a smaller step when there are many.
        lr = settings.lr or 0.28 / math.sqrt(split.slots)
        optimizer = sw.AdaGrad(lr=lr, initial_accumulator=1.0)
        sparse, dense = table_names(settings)
        dim, first = 1 + settings.factors, sw.Normal(0, 0.01)
        create = self._communicator.create_table
        self._embeddings = await create(sw.SparseSpec(sparse, dim, optimizer, first, settings.seed))
        self._dense = await create(sw.DenseSpec(dense, (1 + split.numbers,), optimizer))

    async def train_epoch(self, epoch: int, on_step: Callable[[int, float], None]) -> float:
        """One pass; returns the summed loss. `on_step` gets all ranks' examples, and its loss."""
        stream = examples.between(self._split.stream, self._split.training)
        stream = examples.shuffled(stream, _SHUFFLE_WINDOW, [self._settings.seed, epoch])
        batches = examples.batched(stream, self._settings.batch)
        seen, loss = 0, 0.0
        while True:
            with self.stopwatch.phase("read"):
                batch = next(batches, None)
            if batch is None:
                break
            loss += await self._step(batch[self._mine])
            seen += len(batch)
            on_step(seen, loss * self._settings.trainers / seen)
        with self.stopwatch.phase("push"):
            await self._communicator.barrier()
        return loss

    async def score(self) -> Scores:
        """Of this rank's share of the held-out rows."""
        return await score(self._embeddings.table, self._dense.table, self._split, self._mine)

    async def _step(self, batch: Examples) -> float:
        with self.stopwatch.phase("pull"):
            rows, dense = await asyncio.gather(
                self._embeddings.pull(batch.keys), self._dense.pull()
            )
        with self.stopwatch.phase("compute"):
            logits = model.predict(rows, dense, batch.numbers)
            for_rows, for_dense = model.gradients(rows, batch.numbers, logits, batch.labels)
            loss = float(log_losses(logits, batch.labels).sum())
        with self.stopwatch.phase("push"):
            await self._embeddings.push(batch.keys, for_rows)
            await self._dense.push(for_dense)
            await self._communicator.step()
        return loss


async def score(
    embeddings: sw.SparseTable, dense: sw.DenseTable, split: Split, share: slice
) -> Scores:
    scores, weights = Scores(), await dense.pull()
    for whole in examples.batched(examples.between(split.stream, split.held_out), _SCORING_BATCH):
        batch = whole[share]
        rows = await embeddings.pull(batch.keys, missing="zeros")
        scores.add(model.predict(rows, weights, batch.numbers), batch.labels)
    return scores


def table_names(settings: Settings) -> tuple[str, str]:
    return f"{settings.name}.embeddings", f"{settings.name}.dense"
