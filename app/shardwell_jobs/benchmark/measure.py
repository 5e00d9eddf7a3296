"""Times pull plus push on a cluster, sequentially and pipelined, against a raw-socket bound."""

import asyncio
import itertools
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from dataclasses import asdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

import shardwell as sw
from shardwell_jobs.benchmark.raw_socket import Exchange, raw_peers
from shardwell_jobs.benchmark.workload import SLOTS, Workload, all_keys, draw_batches

_FILL_KEYS = 100_000
_BUFFER_RELEASE_S = 1.2  # an idle shard has freed its request buffers after this long
IN_FLIGHT = 8  # concurrent steps in the overlapped measurement
_WARM_UP_SHARE = 0.1


async def measure(
    target: str | Sequence[str], workloads: Sequence[Workload], key_count: int, seconds: float
) -> list[dict[str, Any]]:
    """Return throughput, latency and memory figures for each workload."""
    keys, results = all_keys(key_count), []
    async with sw.connect(target) as ps:
        for dim, group in itertools.groupby(workloads, lambda workload: workload.dim):
            async with filled_table(ps, dim, keys) as (table, memory):
                for workload in group:
                    batches = draw_batches(workload, keys)
                    sequential = await time_steps(table, batches, seconds, in_flight=1)
                    overlapped = await time_steps(table, batches, seconds, in_flight=IN_FLIGHT)
                    sequential["overlapped_ids_per_second"] = overlapped["ids_per_second"]
                    limit = _time_raw_socket(batches, dim, ps.num_shards, seconds / 2)
                    ratio = round(overlapped["ids_per_second"] / limit, 3)
                    baseline = {"raw_socket_ids_per_second": limit, "share_of_raw_socket": ratio}
                    results.append(asdict(workload) | sequential | baseline | memory)
    return results


@asynccontextmanager
async def filled_table(
    ps: sw.Client, dim: int, keys: NDArray[np.uint64], **settings: Any
) -> AsyncIterator[tuple[sw.SparseTable, dict[str, float]]]:
    """Yield a temporary table with a row for every key, and figures on the memory that it takes.

    Its name is random, so that no existing table is touched. `settings` go to its `SparseSpec`.
    """
    settings.setdefault("optimizer", sw.RowWiseAdaGrad(lr=0.05))
    spec = sw.SparseSpec(f"bench-{secrets.token_hex(8)}", dim, **settings)
    table = await ps.create_table(spec)
    try:
        before, longest_s = await _resident_bytes(ps), 0.0
        grads = np.full((min(len(keys), _FILL_KEYS), dim), 1e-3, np.float32)
        for start in range(0, len(keys), _FILL_KEYS):
            part, started = keys[start : start + _FILL_KEYS], time.perf_counter()
            await table.push(part, grads[: len(part)])
            longest_s = max(longest_s, time.perf_counter() - started)
        growth = await _resident_bytes(ps) - before
        memory = {
            "bytes_per_row": round((await table.stats()).bytes / len(keys), 1),
            "resident_bytes_per_row": round(growth / len(keys), 1),
            "longest_fill_ms": round(1000 * longest_s, 1),
        }
        yield table, memory
    finally:
        await ps.drop_table(spec.name)


async def _resident_bytes(ps: sw.Client) -> int:
    await asyncio.sleep(_BUFFER_RELEASE_S)
    return sum(shard.resident_bytes for shard in await ps.shards())


async def time_steps(
    table: sw.SparseTable, batches: NDArray[np.uint64], seconds: float, in_flight: int
) -> dict[str, float]:
    """Run `in_flight` concurrent loops of steps, and return their throughput and latencies.

    A step awaits its pull and then its push, so every counted push is applied within the timing.
    """
    shape = (*batches.shape[1:], table.spec.dim)
    grads = np.random.default_rng(0).standard_normal(shape, np.float32) * np.float32(1e-3)
    upcoming = itertools.cycle(batches)
    timestamps: list[tuple[float, float, float]] = []

    async def take_steps(until: float) -> None:
        while True:
            batch, start = next(upcoming), time.perf_counter()
            await table.pull(batch)
            pulled = time.perf_counter()
            await table.push(batch, grads)
            timestamps.append((start, pulled, time.perf_counter()))
            if timestamps[-1][2] >= until:
                return

    for duration_s in (_WARM_UP_SHARE * seconds, seconds):
        timestamps.clear()
        until = time.perf_counter() + duration_s
        await asyncio.gather(*(take_steps(until) for _ in range(in_flight)))
    timed = np.array(timestamps)
    result = {"ids_per_second": round(len(timed) * batches[0].size / np.ptp(timed))}
    for name, (first, last) in {"pull": (0, 1), "push": (1, 2), "step": (0, 2)}.items():
        for percent in (50, 99):
            latency_s = np.percentile(timed[:, last] - timed[:, first], percent)
            result[f"{name}_p{percent}_ms"] = round(1000 * float(latency_s), 2)
    return result


def _time_raw_socket(batches: NDArray[np.uint64], dim: int, shards: int, seconds: float) -> int:
    """Return the ids per second if sending a batch's distinct keys and rows were the only work."""
    # The keys are hashed, so every shard gets about the same number of them.
    counts = [[part.size for part in np.array_split(np.unique(batch), shards)] for batch in batches]

    def run(exchange: Exchange) -> float:
        start, steps = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < seconds / 3:
            step = counts[steps % len(counts)]
            exchange([(8 * count, 4 * dim * count) for count in step])
            exchange([((8 + 4 * dim) * count, 0) for count in step])
            steps += 1
        return steps * int(batches[0].size) / elapsed

    size_bytes = 64 + batches.shape[1] * SLOTS * (8 + 4 * dim)
    with ExitStack() as stack, ThreadPoolExecutor(IN_FLIGHT) as pool:
        exchanges = [stack.enter_context(raw_peers(shards, size_bytes)) for _ in range(IN_FLIGHT)]
        for exchange in exchanges:
            exchange([(0, 0)] * shards)  # waits until the peers have started
        return round(max(sum(pool.map(run, exchanges[:depth])) for depth in (1, 2, IN_FLIGHT)))
