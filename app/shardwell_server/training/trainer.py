"""Trains and scores the factorization machine against a cluster."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import shardwell as sw
from shardwell.communicators.communicator import (
    CommunicatorOptions,
)
from shardwell.communicators.delivery import Mode
from shardwell.data import Batch, Dataset, streams
from shardwell.groups.scores import Scores, log_losses
from shardwell.protocol.halves import Precision
from shardwell_server.training.features import Split
from shardwell_server.training.model import Machine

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
    """One rank. All read the same batches, and each takes every `size`-th example."""

    def __init__(self, communicator: sw.Communicator, split: Split, settings: Settings, rank: int):
        self._communicator = communicator
        self._split = split
        self._settings = settings
        self._mine = slice(rank, None, settings.trainers)
        self.stopwatch = Stopwatch()
        self.dataset = Dataset(split, seed=settings.seed)
        self.trained = 0  # all ranks' examples, in this process

    async def create_tables(self) -> None:
        split, settings = self._split, self._settings
        # Every slot moves the logit, so each takes a smaller step when there are many.
        lr = settings.lr or 0.28 / math.sqrt(max(1, split.keys_per_example))
        optimizer = sw.AdaGrad(lr=lr, initial_accumulator=1.0)
        sparse, dense = table_names(settings)
        dim, first = 1 + settings.factors, sw.Normal(0, 0.01)
        create = self._communicator.create_table
        spec = sw.SparseSpec(sparse, dim, optimizer, first, settings.seed, dtype=settings.dtype)
        self._embeddings = await create(spec)
        self._dense = await create(sw.DenseSpec(dense, (1 + split.numbers,), optimizer))

    async def train_epoch(self, on_step: Callable[[int, float], Awaitable[None]]) -> float:
        """One pass, or its rest; returns this rank's part of the mean loss.

        `on_step` gets how many examples of the pass are done, and the loss so far.
        """
        batches = self.dataset.batches(self._settings.batch, shuffle=True)
        seen, loss = 0, 0.0
        while True:
            with self.stopwatch.phase("read"):
                batch = next(batches, None)
            if batch is None:
                break
            loss += await self._step(batch.take(self._mine))
            seen += len(batch)
            await on_step(self.dataset.position[-1], loss * self._settings.trainers / seen)
        with self.stopwatch.phase("push"):
            await self._communicator.barrier()
        self.trained += seen
        return loss / max(1, seen)

    async def score(self) -> Scores:
        """Of this rank's share of the held-out rows."""
        return await score(self._embeddings.table, self._dense.table, self._split, self._mine)

    async def _step(self, batch: Batch) -> float:
        with self.stopwatch.phase("read"):
            machine = Machine(batch, self._split.keys_per_example, self._split.numbers)
        with self.stopwatch.phase("pull"):
            rows, dense = await asyncio.gather(
                self._embeddings.pull(machine.keys), self._dense.pull()
            )
        with self.stopwatch.phase("compute"):
            logits = machine.predict(rows, dense)
            for_rows, for_dense = machine.gradients(logits)
            loss = float(log_losses(logits, machine.labels).sum())
        with self.stopwatch.phase("push"):
            await self._embeddings.push(machine.keys, for_rows)
            await self._dense.push(for_dense)
            await self._communicator.step()
        return loss


async def score(
    embeddings: sw.SparseTable, dense: sw.DenseTable, split: Split, share: slice
) -> Scores:
    scores, weights = Scores(), await dense.pull()
    for whole in streams.batched(split.held_out(), _SCORING_BATCH):
        machine = Machine(whole.take(share), split.keys_per_example, split.numbers)
        rows = await embeddings.pull(machine.keys, missing="zeros")
        scores.add(machine.predict(rows, weights), machine.labels)
    return scores


def table_names(settings: Settings) -> tuple[str, str]:
    return f"{settings.name}.embeddings", f"{settings.name}.dense"
