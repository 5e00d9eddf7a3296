"""Trains and scores the factorization machine against a cluster."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice, pairwise

import numpy as np

import shardwell as sw
from shardwell.communicators.communicator import CommunicatorOptions
from shardwell.communicators.delivery import Mode
from shardwell.data import Batch, streams
from shardwell.data.batch import empty_batch
from shardwell.groups.scores import Scores, log_losses
from shardwell.protocol.halves import Precision
from shardwell.runtime.threads import in_thread
from shardwell_server.training.features import INPUTS
from shardwell_server.training.model import Machine
from shardwell_server.training.recipe import Inputs, Recipe
from shardwell_server.training.split import Split

SCORING_BATCH = 4096
_SHUFFLED_ROWS = 65_536
_ROWS_PER_READ = 16_384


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
    dtype: Precision = "float32"
    transfer: Precision = "float32"


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[name] += time.perf_counter() - start


class Trainer:
    """One rank. All take equally many steps, so that they can save at the same ones.

    Where each has its own files, it cuts their rows into that many parts. Otherwise all read the
    same batches, and each takes every `size`-th example.
    """

    def __init__(
        self,
        communicator: sw.Communicator,
        split: Split,
        recipe: Recipe,
        settings: Settings,
        rank: int,
    ) -> None:
        self._communicator = communicator
        self._split = split
        self._recipe = recipe
        self._settings = settings
        self._rank = rank if split.is_shared else 0
        self._mine = slice(None) if split.is_shared else slice(rank, None, settings.trainers)
        self._lr = recipe.latest_lr
        self.stopwatch = Stopwatch()
        self.epoch = 0  # passes that have ended
        self.done = 0  # all ranks' examples, in this pass
        self.trained = 0  # all ranks' examples, in this process

    async def create_tables(self) -> None:
        sparse, dense = self._recipe.specs(self._settings.name)
        self._embeddings = await self._communicator.create_table(sparse)
        self._dense = await self._communicator.create_table(dense)

    async def train_epoch(self, on_step: Callable[[int, float], Awaitable[None]]) -> float:
        """One pass, or its rest; returns this rank's part of the mean loss.

        `on_step` gets how many examples of the pass are done, and the loss so far.
        """
        size, first, own, loss = self._settings.batch, self.done, 0, 0.0
        batches = _read_aside(self._batches(), size)
        while True:
            with self.stopwatch.phase("read"):
                batch = await anext(batches, None)
            if batch is None:
                break
            loss += await self._step(batch := batch.take(self._mine))
            own, self.done = own + len(batch), min(self.done + size, self._split.training)
            await on_step(self.done, loss / max(1, own))
        with self.stopwatch.phase("push"):
            await self._communicator.barrier()
        seen, self.epoch, self.done = self.done - first, self.epoch + 1, 0
        self.trained += seen
        return loss / max(1, seen)

    async def score(self) -> Scores:
        """Of this rank's share of the held-out rows."""
        rows = (block.take(self._mine) for block in self._split.held_out())
        return await score(self._embeddings.table, self._dense.table, self._split.inputs, rows)

    def _batches(self) -> Iterator[Batch]:
        total, own = self._split.training, self._split.own_training
        rng = np.random.default_rng([self._settings.seed, self.epoch + 1, self._rank])
        stream = streams.shuffled(self._split.training_rows(), _SHUFFLED_ROWS, rng)
        stream, rest = streams.between(stream, own * self.done // total), empty_batch(INPUTS)
        size = self._settings.batch
        for before, after in pairwise(range(self.done, total + size, size)):
            count = own * min(after, total) // total - own * before // total
            while len(rest) < count:
                rest = Batch.join([rest, next(stream)])
            yield rest.take(slice(count))
            rest = rest.take(slice(count, None))

    async def _step(self, batch: Batch) -> float:
        with self.stopwatch.phase("read"):
            machine = Machine(
                batch, self._split.inputs.keys_per_example, self._split.inputs.numbers
            )
        with self.stopwatch.phase("pull"):
            rows, dense = await asyncio.gather(
                self._embeddings.pull(machine.keys), self._dense.pull()
            )
        with self.stopwatch.phase("compute"):
            logits = machine.predict(rows, dense)
            for_rows, for_dense = machine.gradients(logits)
            loss = float(log_losses(logits, machine.labels).sum())
        with self.stopwatch.phase("push"):
            await self._embeddings.push(machine.keys, for_rows, lr=self._lr)
            await self._dense.push(for_dense, lr=self._lr)
            await self._communicator.step()
        return loss


async def score(
    embeddings: sw.SparseTable, dense: sw.DenseTable, inputs: Inputs, rows: Iterator[Batch]
) -> Scores:
    scores, weights = Scores(), await dense.pull()
    async for batch in _read_aside(streams.batched(rows, SCORING_BATCH), SCORING_BATCH):
        machine = Machine(batch, inputs.keys_per_example, inputs.numbers)
        pulled = await embeddings.pull(machine.keys, missing="zeros")
        scores.add(machine.predict(pulled, weights), machine.labels)
    return scores


async def _read_aside(batches: Iterator[Batch], size: int) -> AsyncIterator[Batch]:
    """In a thread: to reach its first row may take minutes, and heartbeats must go on."""
    while some := await in_thread(list, islice(batches, _ROWS_PER_READ // size + 1)):
        for batch in some:
            yield batch
