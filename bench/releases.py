"""How soon a release is served, what it costs, and what it does to lookups.

A trainer changes rows, saves over its last checkpoint, publishes and prunes. Another process looks
up 200 keys at a steady rate from a read-only cluster. One of them is a row in which the trainer
numbers its releases, so a release's latency runs from the start of its save to the first lookup
that returns its number. Lookups are also timed while the trainer does the same without releasing.

    python bench/releases.py --rows 1500000 --changed 2000 --every 0.25 --releases 200
    python bench/releases.py --rows 10000000 --changed 100000 --every 1 --releases 1000

It reads the shards' traffic and memory from /proc, so it needs Linux.
"""

import argparse
import itertools
import multiprocessing
import os
import re
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

import shardwell as sw
from shardwell_jobs.benchmark.workload import all_keys
from shardwell_server import launcher

KEYS, DIM = 200, 16
FILL_ROWS = 500_000
MIB = 1 << 20


class Release(NamedTuple):
    started: float
    saved: float
    published: float
    pruned: float
    written_bytes: int
    training_read_bytes: int
    serving_read_bytes: int
    serving_memory_bytes: int


def total(cluster, file, field):
    texts = (Path(f"/proc/{process.pid}/{file}").read_text() for process in cluster.processes)
    return sum(int(re.search(rf"{field}:\s*(\d+)", text)[1]) for text in texts)


def look_up(urls, options, is_ready, is_over, results):
    """Send each lookup's due time, its end, and the number of the release that answered it."""
    keys = all_keys(options.rows)
    batches = keys[np.random.default_rng(1).integers(keys.size, size=(10_000, KEYS))]
    batches[:, 0], samples = keys[0], []
    with sw.connect_sync(urls, deadline_s=120) as ps:
        table = ps.table("t")
        table.pull(batches[0])
        is_ready.set()
        due = time.monotonic()
        for batch in itertools.takewhile(lambda _: not is_over.is_set(), itertools.cycle(batches)):
            if (early_s := due - time.monotonic()) > 0:
                time.sleep(early_s)
                due = time.monotonic()  # a late wake-up is not the server's doing
            number = table.pull(batch)[0, 0]
            samples.append((due, time.monotonic(), number))
            due += 1 / options.rate
    results.send(np.array(samples))


class Trainer:
    def __init__(self, ps, options):
        self.ps, self.options, self.number = ps, options, 0
        self.rng, self.keys = np.random.default_rng(0), all_keys(options.rows)
        self.grads = np.ones((options.changed, DIM), np.float32)
        self.table = ps.create_table(sw.SparseSpec("t", DIM, sw.AdaGrad()))
        rows = self.rng.standard_normal((FILL_ROWS, DIM), np.float32)
        for start in range(0, options.rows, FILL_ROWS):
            keys = self.keys[start : start + FILL_ROWS]
            self.table.set(keys, rows[: keys.size])
        self.table.set(self.keys[:1], np.zeros((1, DIM)))
        self.base = ps.save("release-0")
        ps.publish(self.base.name)

    def steps(self, count):
        """Change rows once in each interval, and yield in between."""
        for _ in range(count):
            due = time.monotonic() + self.options.every
            changed = 1 + self.rng.choice(self.keys.size - 1, self.options.changed, replace=False)
            self.table.push(self.keys[changed], self.grads)
            yield
            time.sleep(max(0, due - time.monotonic()))

    def release(self, training, serving):
        self.number += 1
        self.table.set(self.keys[:1], np.full((1, DIM), self.number))
        times = [time.monotonic()]
        saved = self.ps.save(f"release-{self.number}", base=f"release-{self.number - 1}")
        times.append(time.monotonic())
        if not self.options.follow:
            self.ps.publish(saved.name)
        times.append(time.monotonic())
        self.ps.prune("release-*", keep=3)
        times.append(time.monotonic())
        reads = [total(cluster, "io", "rchar") for cluster in (training, serving)]
        return Release(*times, saved.bytes, *reads, 1024 * total(serving, "status", "VmRSS"))


def report(releases, base_bytes, samples, quiet, busy):
    due, ended, numbers = samples.T
    columns = Release(*np.array(releases).T)
    first_seen = np.searchsorted(np.maximum.accumulate(numbers), 1 + np.arange(len(releases)))
    latency = ended[first_seen] - columns.started
    is_base = columns.written_bytes > base_bytes / 2
    p50, p95, p99 = np.percentile(latency, [50, 95, 99])
    print(f"save to lookup: p50 {p50:.3f} s, p95 {p95:.3f}, p99 {p99:.3f}, max {latency.max():.3f}")
    print(f"new bases: {is_base.sum()} of {len(releases)}, taking {latency[is_base].round(2)} s")

    costs = {
        "save ms": 1000 * (columns.saved - columns.started),
        "publish ms": 1000 * (columns.published - columns.saved),
        "prune ms": 1000 * (columns.pruned - columns.published),
        "to lookup ms": 1000 * latency,
        "written MiB": columns.written_bytes / MIB,
        # These include the requests that the shards received meanwhile.
        "training read MiB": np.diff(columns.training_read_bytes, prepend=np.nan) / MIB,
        "serving read MiB": np.diff(columns.serving_read_bytes, prepend=np.nan) / MIB,
        "serving memory MiB": columns.serving_memory_bytes / MIB,
    }
    print("medians, by fifth of the run:")
    for name, values in costs.items():
        medians = (np.nanmedian(fifth) for fifth in np.array_split(values, 5))
        print(f"  {name:<20}" + "".join(f"{median:10.2f}" for median in medians))
    print(f"serving memory at most: {costs['serving memory MiB'].max():.0f} MiB")

    def p99_ms(start, end):
        return 1000 * np.percentile((ended - due)[(start <= due) & (due < end)], 99)

    during, without = p99_ms(*busy), p99_ms(*quiet)
    print(
        f"lookups' p99: {during:.2f} ms, to {without:.2f} without releases: {during / without:.2f}"
    )


def main(options, stack):
    store = stack.enter_context(tempfile.TemporaryDirectory(dir=options.folder))
    cores = sorted(os.sched_getaffinity(0))
    half = len(cores) // 2
    training_cores, serving_cores = (
        (cores[:half], cores[half:]) if options.apart else (cores, cores)
    )
    os.sched_setaffinity(0, training_cores)  # which child processes inherit
    training = stack.enter_context(launcher.local_cluster(options.shards, store))
    trainer = Trainer(stack.enter_context(sw.connect_sync(training.urls)), options)
    flags = ["--read-only", "--follow=release-0" if options.follow else "--channel=prod"]
    os.sched_setaffinity(0, serving_cores)
    serving = stack.enter_context(launcher.local_cluster(options.shards, store, more_flags=flags))

    context = multiprocessing.get_context("spawn")
    is_ready, is_over, (results, sender) = context.Event(), context.Event(), context.Pipe(False)
    arguments = serving.urls, options, is_ready, is_over, sender
    context.Process(target=look_up, args=arguments, daemon=True).start()
    sender.close()
    os.sched_setaffinity(0, training_cores)
    assert is_ready.wait(300), "the serving cluster did not start"

    started = time.monotonic()
    releases = [trainer.release(training, serving) for _ in trainer.steps(options.releases)]
    busy = started, time.monotonic()
    with sw.connect_sync(serving.urls) as ps:
        while ps.table("t").pull(trainer.keys[:1])[0, 0] < trainer.number:
            time.sleep(0.1)
    started = time.monotonic()
    for _ in trainer.steps(round(options.quiet / options.every)):
        pass
    quiet = started, time.monotonic()
    is_over.set()
    print(f"{options.changed:,} of {options.rows:,} rows every {options.every:g} s")
    report(releases, trainer.base.bytes, results.recv(), quiet, busy)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=1_500_000)
    parser.add_argument("--changed", type=int, default=2000, help="rows for each release")
    parser.add_argument("--every", type=float, default=0.25, help="seconds between releases")
    parser.add_argument("--releases", type=int, default=200)
    parser.add_argument("--quiet", type=float, default=10, help="seconds without releases")
    parser.add_argument("--rate", type=int, default=500, help="lookups a second")
    parser.add_argument("--shards", type=int, default=1, help="in each cluster")
    parser.add_argument("--follow", action="store_true", help="serve saves, with no channel")
    parser.add_argument(
        "--apart", action="store_true", help="give training and serving half of the cores each"
    )
    parser.add_argument("--folder", help="where to make the store")
    with ExitStack() as stack:
        main(parser.parse_args(), stack)
