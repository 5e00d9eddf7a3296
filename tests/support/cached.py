"""Seeded training steps in NumPy, taken through a `RowCache` or as plain pulls and pushes."""

from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from shardwell.cache.row_cache import Reservation, RowCache
from shardwell.cache.stats import CacheStats
from shardwell.cache.updates import CachedPush
from shardwell.protocol.layout import ONE_SHARD
from shardwell.tables.routing import flat_runs, route, runs_of, scatter_rows


def draw_batches(specs, steps, size=40, keys=600, seed=0):
    """For each step, each table's skewed keys. They repeat, and some use all 64 bits."""
    rng = np.random.default_rng(seed)
    ranks = (keys * rng.random((steps, len(specs), size)) ** 3).astype(np.uint64)
    return list(ranks * np.uint64(0x9E3779B97F4A7C15))


def gradient_of(rows, step):
    """It depends on the rows that were read, so that a stale read changes the result."""
    return np.sin(50 * rows + np.arange(len(rows))[:, None] + step).astype(np.float32)


def clicks_of(keys):
    return (np.arange(keys.size) % 3 == 0).astype(np.float32)


def train_uncached(ps, specs, batches, first_step=0):
    for step, batch in enumerate(batches, first_step):
        keys = {spec.name: each for spec, each in zip(specs, batch, strict=True)}
        rows = ps.pull(keys)
        clicks = {spec.name: clicks_of(keys[spec.name]) for spec in specs if spec.counts}
        ps.push({n: (keys[n], gradient_of(rows[n], step)) for n in keys}, clicks=clicks)


def open_cache(ps, specs, size_bytes, cache_class=RowCache, *more):
    names = [spec.name for spec in specs]
    return cache_class(ps.thread, ps.wrapped.planner, names, size_bytes, CacheStats(), *more)


class CachedStep:
    def __init__(self, ps, cache, specs, batch, missing="initial"):
        plan = ps.wrapped.planner.connection.plan(tuple(s.name for s in specs), missing=missing)
        sizes = np.array([keys.size for keys in batch])
        self.cache, self.specs, self.batch = cache, specs, batch
        self.routing = route(plan, sizes, np.concatenate(batch), ONE_SHARD)
        self.reservation = Reservation(plan, self.routing.sizes[0], self.routing.keys)

    def read(self):
        values, offsets = self.cache.read(self.reservation)
        shapes = [(keys.size, spec.dim) for keys, spec in zip(self.batch, self.specs, strict=True)]
        rows = [np.empty(shape, np.float32) for shape in shapes]
        scatter_rows(values, self.routing.inverse, offsets, runs_of(rows))
        return rows

    def update(self, grads, rate=np.nan):
        summed, _ = self.routing.combine(runs_of(grads), add=True)
        clicks = np.concatenate([clicks_of(keys) for keys in self.batch])
        counts = np.stack([np.ones_like(clicks), clicks, np.full_like(clicks, -1)], axis=1)
        counts, rates = self.routing.combine_counts(counts), np.full(len(grads), float(rate))
        sizes, keys = self.reservation.sizes, self.reservation.keys
        addresses = flat_runs(summed, sizes, self.routing.plan.widths)[:, 2].copy()
        push = CachedPush(sizes, keys, addresses, counts, rates, summed)
        self.cache.prepare_update(self.reservation, push)()


def train_cached(ps, cache, specs, batches, ahead=0, first_step=0):
    with ThreadPoolExecutor(1) as thread:
        steps, waiting = (CachedStep(ps, cache, specs, batch) for batch in batches), deque()
        for number in range(first_step, first_step + len(batches)):
            while len(waiting) <= ahead and (step := next(steps, None)):
                waiting.append((step, ahead and thread.submit(cache.prefetch, step.reservation)))
            step, prefetched = waiting.popleft()
            if prefetched:
                prefetched.result()
            step.update([gradient_of(rows, number) for rows in step.read()])


def renamed(specs, prefix):
    return [spec.model_copy(update={"name": prefix + spec.name}) for spec in specs]


def create(ps, specs):
    for spec in specs:
        ps.create_table(spec)
    return specs


def digests(ps, specs):
    return [ps.table(spec.name).digest() for spec in specs]
