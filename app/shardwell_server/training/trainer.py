"""Trains and scores the factorization machine against a cluster."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self, cast

import shardwell as sw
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
    def __init__(self, embeddings: sw.SparseTable, dense: sw.DenseTable, split: Split) -> None:
        self._embeddings = embeddings
        self._dense = dense
        self._split = split
        self.tables = [embeddings.name, dense.name]
        self.stopwatch = Stopwatch()

    @classmethod
    async def create(cls, ps: sw.Client, split: Split, settings: Settings) -> Self:
        # Every slot moves the logit, so each takes a smaller step when there are many.
        lr = settings.lr or 0.28 / math.sqrt(split.slots)
        optimizer = sw.AdaGrad(lr=lr, initial_accumulator=1.0)
        sparse, dense = _table_names(settings)
        dim, first = 1 + settings.factors, sw.Normal(0, 0.01)
        await ps.create_table(sw.SparseSpec(sparse, dim, optimizer, first, settings.seed))
        await ps.create_table(sw.DenseSpec(dense, (1 + split.numbers,), optimizer))
        return await cls.open(ps, split, settings)

    @classmethod
    async def open(cls, ps: sw.Client, split: Split, settings: Settings) -> Self:
        sparse, dense = [await ps.table(name) for name in _table_names(settings)]
        return cls(cast(sw.SparseTable, sparse), cast(sw.DenseTable, dense), split)

    async def train_epoch(
        self, epoch: int, settings: Settings, on_step: Callable[[int, float], None]
    ) -> float:
        """One pass; returns the mean loss. `on_step` gets the examples and mean loss so far."""
        stream = examples.between(self._split.stream, self._split.training)
        stream = examples.shuffled(stream, _SHUFFLE_WINDOW, [settings.seed, epoch])
        batches = examples.batched(stream, settings.batch)
        seen, loss = 0, 0.0
        while True:
            with self.stopwatch.phase("read"):
                batch = next(batches, None)
            if batch is None:
                return loss / seen
            loss += await self._step(batch)
            seen += len(batch)
            on_step(seen, loss / seen)

    async def score(self) -> Scores:
        scores, dense = Scores(), await self._dense.pull()
        stream = examples.between(self._split.stream, self._split.held_out)
        for batch in examples.batched(stream, _SCORING_BATCH):
            rows = await self._embeddings.pull(batch.keys, missing="zeros")
            scores.add(model.predict(rows, dense, batch.numbers), batch.labels)
        return scores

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
            await asyncio.gather(
                self._embeddings.push(batch.keys, for_rows), self._dense.push(for_dense)
            )
        return loss


def _table_names(settings: Settings) -> tuple[str, str]:
    return f"{settings.name}.embeddings", f"{settings.name}.dense"
