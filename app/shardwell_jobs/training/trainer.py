"""The training loop and the evaluation of the factorization machine, against a cluster."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from itertools import islice, pairwise

import numpy as np

import shardwell as sw
from shardwell.data import Batch, batched, between, shuffled
from shardwell_jobs.training.features import empty_inputs
from shardwell_jobs.training.model import FactorizationMachine, keys_of
from shardwell_jobs.training.model_config import FeatureConfig, ModelConfig
from shardwell_jobs.training.run_state import RunPosition
from shardwell_jobs.training.settings import TrainSettings
from shardwell_jobs.training.split import DataSplit

SCORING_BATCH = 4096
_SHUFFLE_WINDOW = 65_536
_ROWS_PER_READ = 16_384


class PhaseTimer:
    """Adds up the wall time of named phases."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[name] += time.perf_counter() - start


class Trainer:
    """Trains one rank's part of every batch.

    All ranks take the same number of steps, so that they can save at the same step. If the files
    are partitioned, each rank spreads its rows evenly over those steps. Otherwise all ranks read
    the same batches, and rank `r` of `n` takes every `n`-th example, starting at `r`.
    """

    def __init__(
        self,
        communicator: sw.Communicator,
        split: DataSplit,
        config: ModelConfig,
        settings: TrainSettings,
        rank: int,
        position: RunPosition,
    ) -> None:
        self._communicator = communicator
        self._split = split
        self._config = config
        self._settings = settings
        self._shuffle_stream = rank if split.is_partitioned else 0
        self._local_rows = (
            slice(None) if split.is_partitioned else slice(rank, None, settings.trainers)
        )
        self.timer = PhaseTimer()
        self.position = position
        self.examples_trained = 0  # by all ranks, since this process started

    async def open_tables(self, model: str) -> None:
        """Create the model's tables, or open them if they were loaded from a checkpoint."""
        sparse, dense = self._config.table_specs(model)
        self._embeddings = await self._communicator.create_table(sparse)
        self._dense = await self._communicator.create_table(dense)

    async def train_epoch(self, on_step: Callable[[float], Awaitable[None]]) -> float:
        """Train to the end of the current epoch, and return this rank's part of the mean loss.

        `on_step` is called after each step with this rank's running mean loss.
        """
        (epochs, first), total = self.position, self._split.train_examples
        batch_size, local_examples, loss = self._settings.batch, 0, 0.0
        async for batch in self._local_batches():
            loss += await self._step(batch)
            local_examples += len(batch)
            self.position = RunPosition(epochs, min(self.position.examples + batch_size, total))
            await on_step(loss / max(1, local_examples))
        with self.timer.phase("push"):
            await self._communicator.barrier()
        examples = self.position.examples - first
        self.examples_trained += examples
        self.position = RunPosition(epochs + 1, 0)
        return loss / max(1, examples)

    async def evaluate(self) -> sw.Scores:
        """Score this rank's share of the held-out rows."""
        rows = (block.take(self._local_rows) for block in self._split.held_out_rows())
        return await evaluate(self._embeddings.table, self._dense.table, self._split.features, rows)

    async def _local_batches(self) -> AsyncIterator[Batch]:
        """Yield this rank's part of each batch. A cache fetches many batches' rows at once."""
        chunks = _read_in_thread(self._batches(), self._settings.batch)
        while True:
            with self.timer.phase("read"):
                batches = [batch.take(self._local_rows) for batch in await anext(chunks, [])]
            if not batches:
                return
            if self._communicator.settings.cache is not None:
                with self.timer.phase("pull"):
                    await self._embeddings.warm(np.concatenate(list(map(keys_of, batches))))
            for batch in batches:
                yield batch

    def _batches(self) -> Iterator[Batch]:
        """Yield the current epoch's remaining batches, in an order that the seed determines."""
        (epochs, done), batch_size = self.position, self._settings.batch
        total, local_total = self._split.train_examples, self._split.local_train_examples
        rng = np.random.default_rng([self._settings.seed, epochs + 1, self._shuffle_stream])
        blocks = shuffled(self._split.training_rows(), _SHUFFLE_WINDOW, rng)
        blocks, pending = between(blocks, local_total * done // total), empty_inputs()
        for start, stop in pairwise(range(done, total + batch_size, batch_size)):
            count = local_total * min(stop, total) // total - local_total * start // total
            while len(pending) < count:
                pending = Batch.join([pending, next(blocks)])
            yield pending.take(slice(count))
            pending = pending.take(slice(count, None))

    async def _step(self, batch: Batch) -> float:
        features, lr = self._split.features, self._config.latest_lr
        with self.timer.phase("read"):
            model = FactorizationMachine(batch, features.keys_per_example, features.number_count)
        with self.timer.phase("pull"):
            rows, dense = await asyncio.gather(
                self._embeddings.pull(model.keys), self._dense.pull()
            )
        with self.timer.phase("compute"):
            logits = model.forward(rows, dense)
            row_grads, dense_grads = model.backward(logits)
            loss = model.loss(logits)
        with self.timer.phase("push"):
            await self._embeddings.push(model.keys, row_grads, lr=lr)
            await self._dense.push(dense_grads, lr=lr)
            await self._communicator.step()
        return loss


async def evaluate(
    embeddings: sw.SparseTable, dense: sw.DenseTable, features: FeatureConfig, rows: Iterator[Batch]
) -> sw.Scores:
    """Return the AUC and log loss on `rows`. A key that was never trained counts as zeros."""
    scores, dense_weights = sw.Scores(), await dense.pull()
    async for chunk in _read_in_thread(batched(rows, SCORING_BATCH), SCORING_BATCH):
        for batch in chunk:
            model = FactorizationMachine(batch, features.keys_per_example, features.number_count)
            embedding_rows = await embeddings.pull(model.keys, missing="zeros")
            scores.add(model.forward(embedding_rows, dense_weights), model.labels)
    return scores


async def _read_in_thread(batches: Iterator[Batch], batch_size: int) -> AsyncIterator[list[Batch]]:
    """Read off the event loop: skipping to a position can take minutes, and heartbeats must run."""
    count = _ROWS_PER_READ // batch_size + 1
    while chunk := await asyncio.to_thread(lambda: list(islice(batches, count))):
        yield chunk
