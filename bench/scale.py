"""What happens with more rows, odd keys, threads and trainers.

    python bench/scale.py memory|rows|keys|threads|trainers

`rows` needs 16 GiB.
"""

import asyncio
import multiprocessing
import os
import sys
import time
from collections import defaultdict
from contextlib import AsyncExitStack

import numpy as np
import uvloop
from report import show, spread

import shardwell as sw
from shardwell_jobs.benchmark.measure import IN_FLIGHT, filled_table, time_steps
from shardwell_jobs.benchmark.workload import Workload, all_keys, draw_batches
from shardwell_server.launcher import local_cluster

ROUNDS = 5
KEYS = all_keys(2_000_000)
STEP = Workload(4096, 16, "uniform")


async def connected(stack, shards):
    urls = stack.enter_context(local_cluster(shards)).urls
    return await stack.enter_async_context(sw.connect(urls, timeout_s=300, deadline_s=300))


async def alternate(tables, in_flight):
    """M ids a second by round, of tables that are given with their keys."""
    batches = {name: draw_batches(STEP, keys) for name, (_, keys) in tables.items()}
    rates = defaultdict(list)
    for _ in range(ROUNDS):
        for name, (table, _) in tables.items():
            timed = await time_steps(table, batches[name], 2, in_flight)
            rates[name].append(timed["ids_per_second"] / 1e6)
    return rates


async def memory(_):
    """Each size on two new shards."""
    sizes = [(rows, 16, "float32") for rows in (1.0, 1.1, 1.3, 1.65, 2.0, 3.0, 10.0)]
    for millions, dim, dtype in [*sizes, (1.0, 64, "float32"), (1.0, 16, "bfloat16")]:
        async with AsyncExitStack() as stack:
            ps, keys = await connected(stack, 2), all_keys(int(millions * 1e6))
            _, sizes = await stack.enter_async_context(filled_table(ps, dim, keys, dtype=dtype))
        payload = dim * (4 if dtype == "float32" else 2) + 4
        beyond = sizes["resident_bytes_per_row"] - payload
        print(f"{millions} M rows, dim {dim}, {dtype}: {payload} + {beyond:.1f} bytes", flush=True)


async def rows(stack):
    ps, tables = await connected(stack, 2), {}
    for keys in (all_keys(100_000_000), KEYS):
        start = time.perf_counter()
        table, sizes = await stack.enter_async_context(filled_table(ps, 16, keys))
        print(f"{keys.size:,} rows in {time.perf_counter() - start:.0f} s: {sizes}", flush=True)
        tables[keys.size] = table, keys
    show("100 M rows beside 2 M", *(await alternate(tables, IN_FLIGHT)).values(), "M ids/s")


async def keys(stack):
    ps, numbers = (
        await stack.enter_async_context(sw.connect("local")),
        np.arange(KEYS.size, dtype="u8"),
    )
    patterns = {
        "random": KEYS,
        "sequential": numbers,
        "strided": numbers << 12,
        "high bits": numbers << 43,
    }
    tables = {}
    for name, keys in patterns.items():
        tables[name] = (await stack.enter_async_context(filled_table(ps, 16, keys)))[0], keys
    rates = await alternate(tables, 1)
    for name in list(patterns)[1:]:
        show(f"{name} beside random keys", rates[name], rates["random"], "M ids/s")


async def threads(stack):
    """One shard and a sequential trainer, who leaves it both cores while it works."""
    for dim, optimizer in ((16, sw.RowWiseAdaGrad()), (64, sw.Adam())):
        tables = {}
        for count in (2, 1):
            os.environ["SHARDWELL_THREADS"] = str(count)
            ps = await connected(stack, 1)
            filling = filled_table(ps, dim, KEYS, optimizer=optimizer)
            tables[count] = (await stack.enter_async_context(filling))[0], KEYS
        what = f"2 threads beside 1, dim {dim}, {type(optimizer).__name__}"
        show(what, *(await alternate(tables, 1)).values(), "M ids/s")


def train(urls, name, rank, orders, results):
    async def run():
        batches = KEYS[np.random.default_rng(rank).integers(KEYS.size, size=(16, 512 * 26))]
        grads = np.full((batches.shape[1], 16), 1e-3, np.float32)
        async with sw.connect(urls) as ps:
            table = await ps.table(name)
            results.put(0)
            while window := orders.get():
                start, stop, steps = *window, 0
                await asyncio.sleep(start - 1 - time.monotonic())  # then a second's warm-up
                for step in range(sys.maxsize):
                    await table.pull(batch := batches[step % len(batches)])
                    await table.push(batch, grads)
                    if (now := time.monotonic()) > stop:
                        break
                    steps += now > start
                results.put(steps * batches.shape[1])

    uvloop.run(run())


async def trainers(stack):
    """Each is a process that takes steps of 512 x 26 ids in sequence."""
    ps = await connected(stack, 2)
    table, _ = await stack.enter_async_context(filled_table(ps, 16, KEYS))
    urls, forks = (await ps.shards())[0].peers, multiprocessing.get_context("fork")
    orders, results = [forks.SimpleQueue() for _ in range(64)], forks.SimpleQueue()
    for rank, own in enumerate(orders):
        forks.Process(
            target=train, args=(urls, table.name, rank, own, results), daemon=True
        ).start()
        results.get()
    rates = defaultdict(list)
    for _ in range(ROUNDS):
        for count in (1, 2, 4, 16, 64):
            start = time.monotonic() + 1.1
            for own in orders[:count]:
                own.put((start, start + 4))
            rates[count].append(sum(results.get() for _ in range(count)) / 4e6)
    for count, found in rates.items():
        print(f"{count} trainers: {spread(found)} M ids/s")
    show(
        "64 trainers beside the best count",
        rates[64],
        max(rates.values(), key=np.median),
        "M ids/s",
    )


async def main(job):
    async with AsyncExitStack() as stack:
        await job(stack)


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (memory, rows, keys, threads, trainers)}
    uvloop.run(main(jobs[sys.argv[1]]))
