"""The client that beside_release.py runs under each release. It takes a round for each line."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import uvloop

import shardwell as sw

rng = np.random.default_rng(0)


def cpu_seconds(pid):
    """Of all its threads. The counters of `stat` would be in steps of 10 ms."""
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(each.read_text().split()[0]) for each in threads) / 1e9


async def requests(table, pid):
    figures, grads = {}, np.ones((50, 16), np.float32)
    for name, call in {"pull": table.pull, "push": lambda keys: table.push(keys, grads)}.items():
        batches = rng.integers(100_000, size=(3000, 50))
        own, theirs = time.process_time(), cpu_seconds(pid)
        for keys in batches:
            await call(keys)
        figures[f"{name}, client"] = 1e6 * (time.process_time() - own) / len(batches)
        figures[f"{name}, shard"] = 1e6 * (cpu_seconds(pid) - theirs) / len(batches)
    return figures


async def steps(table):
    batches = rng.integers(2_000_000, size=(16, 4096, 26))
    grads, start = np.ones((4096, 26, 16), np.float32), time.process_time()
    for keys in batches:
        await table.pull(keys)
        await table.push(keys, grads)
    return {"step": 1000 * (time.process_time() - start) / len(batches)}


async def main(job, url, *arguments):
    take_round = {"requests": requests, "steps": steps}[job]
    async with sw.connect(url, timeout_s=300, deadline_s=300) as ps:
        table = await ps.create_table(sw.SparseSpec("t", 16, sw.RowWiseAdaGrad()))
        while True:  # the first round is a warm-up
            print(json.dumps(await take_round(table, *arguments)), flush=True)
            if not sys.stdin.readline():
                return


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
