"""Times top-K search beside FAISS's flat index on the same cores, in turns.

    pip install faiss-cpu
    python bench/search.py

It also reports the recall and the memory of int8 rows, a lookup's latency during searches, and the
time of a sample and of a scan for changes.
"""

import argparse
import os
import statistics
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager

import numpy as np

import shardwell as sw
from shardwell_server import launcher

os.environ.setdefault(
    "OMP_WAIT_POLICY", "passive"
)  # or FAISS's idle threads take the shards' cores


@contextmanager
def cluster(count, store, *flags):
    """Start shards that share this machine's cores, and yield a client."""
    with (
        launcher.local_cluster(count, store, more_flags=flags) as shards,
        sw.connect_sync(shards.urls) as ps,
    ):
        yield ps


def milliseconds(call, *arguments, **options):
    start = time.perf_counter()
    call(*arguments, **options)
    return 1000 * (time.perf_counter() - start)


def compare(searches, query_count, options, rng):
    """Print each system's median time over several turns, with fresh queries for every call."""
    times = {name: [] for name in searches}
    for _ in range(options.turns):
        for name, search in searches.items():
            time.sleep(0.15)  # lets the last system's threads go idle
            for _ in range(max(1, 20 // query_count)):
                queries = rng.standard_normal((query_count, options.dim), np.float32)
                times[name].append(milliseconds(search, queries, options.k))
    medians = {name: statistics.median(values) for name, values in times.items()}
    for name, median in medians.items():
        ratio = median / medians["FAISS"]
        print(f"{query_count:5} queries  {name:18} {median:8.2f} ms  {ratio:5.2f} of FAISS's time")


def lookup_latency(ps, options, rng):
    table, is_done = ps.table("items"), threading.Event()

    def keep_searching():
        queries = rng.standard_normal((256, options.dim), np.float32)
        while not is_done.is_set():
            table.search(queries, options.k)

    def p99():
        batches = np.random.default_rng(1).integers(options.rows, size=(2000, 50))
        return np.percentile([milliseconds(table.pull, keys) for keys in batches], 99)

    idle = p99()
    (searching := threading.Thread(target=keep_searching)).start()
    busy = p99()
    is_done.set()
    searching.join()
    print(f"a pull of 50 keys, p99: {idle:.2f} ms, and {busy:.2f} ms during searches")


def sample_and_scan(table, options, rng):
    def train():
        table.push(rng.integers(options.rows, size=4096), np.ones((4096, options.dim)))

    train()
    scan_ms = milliseconds(lambda: list(table.scan(since="model")))
    print(f"a scan for 4,096 changed rows: {scan_ms:.1f} ms")
    print(f"the first sample: {milliseconds(table.sample, 1024):.0f} ms")
    times = [train() or milliseconds(table.sample, 1024) for _ in range(50)]
    print(f"a sample of 1,024 after each push of 4,096: {statistics.median(times):.2f} ms")


def main(options, stack):
    import faiss

    rng, store = np.random.default_rng(0), stack.enter_context(tempfile.TemporaryDirectory())
    rows = rng.standard_normal((options.rows, options.dim), np.float32)
    index = faiss.IndexFlatIP(options.dim)
    index.add(rows)
    trainer = stack.enter_context(cluster(options.shards, store))
    trained = trainer.create_table(sw.SparseSpec("items", options.dim, sw.AdaGrad(0.1)))
    trained.set(np.arange(options.rows), rows)
    trainer.save("model")
    trainer.publish("model")
    serving = ("--read-only", "--channel=prod")
    exact = stack.enter_context(cluster(options.shards, store, *serving))
    int8 = stack.enter_context(cluster(options.shards, store, *serving, "--quantize=int8"))
    tables = {"training": trained, "serving": exact.table("items"), "int8": int8.table("items")}
    searches = {"FAISS": index.search} | {name: table.search for name, table in tables.items()}
    for query_count in options.queries:
        compare(searches, query_count, options, rng)

    queries = rng.standard_normal((256, options.dim), np.float32)
    expected = index.search(queries, options.k)[1]
    for name in ("serving", "int8"):
        found = tables[name].search(queries, options.k).keys.view(np.int64)
        recall = np.mean([np.isin(*pair).mean() for pair in zip(found, expected, strict=True)])
        row_bytes = tables[name].stats().bytes / options.rows
        print(f"{name}: recall {recall:.4f}, {row_bytes:.1f} bytes a row")
    lookup_latency(exact, options, rng)
    sample_and_scan(trained, options, rng)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--dim", type=int, default=64)
    parser.add_argument("--k", type=int, default=100)
    parser.add_argument("--queries", type=int, nargs="+", default=[1, 256])
    parser.add_argument("--shards", type=int, default=2)
    parser.add_argument("--turns", type=int, default=7)
    with ExitStack() as stack:
        main(parser.parse_args(), stack)
