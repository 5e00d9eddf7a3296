"""Trainers with a row cache, as processes of their own: cached.py WHAT URL..."""

import itertools
import multiprocessing
import sys
import time

import psutil
import torch
import torch.distributed as dist

import shardwell as sw
import shardwell.torch as swt
from support.cached_models import Run, draw_ids
from support.errors import raises_code


def exit_without_closing(ps):
    """A forked child cannot use the cache, and its own exit must leave the cache alone."""
    run, batches = Run(ps, "collection", "4Mi"), draw_ids(8)

    def look_up():
        with raises_code("invalid_input", match="forked"):
            run.model(batches[0])

    run.train(batches, prefetches=True)
    (child := multiprocessing.get_context("fork").Process(target=look_up)).start()
    child.join()
    assert child.exitcode == 0
    run.train(batches)


def count_until_killed(ps):
    """Each step adds 1 to rows that take several writes, and prints its number and the time."""
    table = swt.Embedding(ps.create_table(sw.SparseSpec("count", 8, sw.SGD(1), sw.Zeros())))
    optimizer = swt.TableOptimizer(table, cache="8Mi")
    for step in itertools.count(1):
        (-table(torch.arange(50_000))).sum().backward()
        optimizer.step()
        print(step, time.monotonic(), flush=True)
        time.sleep(0.005)


def measure_memory(ps):
    """Print how much the process grew while it trained several times the rows that fit."""
    table, size = swt.Embedding(ps.create_table(sw.SparseSpec("big", 32))), 96 << 20
    process, resident = psutil.Process(), []
    for cache, steps in (("2Mi", 20), (size, 300)):  # the first loads the kernels
        optimizer = swt.TableOptimizer(table, cache=cache)
        resident = [process.memory_info().rss]
        for ids in swt.Prefetcher(torch.randint(2**62, (2000,)) for _ in range(steps)):
            table(ids).sum().backward()
            optimizer.step()
            resident.append(process.memory_info().rss)
    print(max(resident) - resident[0], optimizer.cache_stats.bytes, size)


def compare_ranks(uncached, cached):
    dist.init_process_group("gloo")
    rank, batches = dist.get_rank(), draw_ids(24, seed=dist.get_rank())
    for kind, size in (("mixed", 60_000), ("offloaded", "4Mi")):
        seen = []
        for ps, cache in ((uncached, None), (cached, size)):
            run = Run(ps, kind, cache, is_parallel=True)
            losses = run.train(batches[:8], prefetches=bool(cache))
            swt.save(ps, name := f"ranks-{kind}-{bool(cache)}", run.state)
            losses += run.train(batches[8:12])
            swt.load(ps, name, run.state)
            losses += run.train(batches[12:], prefetches=bool(cache))
            seen.append((losses, run.digests()))
            dist.barrier()
            swt.TableOptimizer(run.model)  # which ends the cache
            dist.barrier()
            for table in ps.tables() if rank == 0 else ():
                ps.drop_table(table)
            dist.barrier()
        assert seen[0] == seen[1], (kind, seen)
    print("checked")
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.set_num_threads(1)
    programs = {
        "exit": exit_without_closing,
        "count": count_until_killed,
        "memory": measure_memory,
        "ranks": compare_ranks,
    }
    programs[sys.argv[1]](*map(sw.connect_sync, sys.argv[2:]))
