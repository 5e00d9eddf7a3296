"""Shardwell beside Paddle's parameter server, Redis and a raw socket, in alternating rounds.

    python -m venv paddle-env
    paddle-env/bin/pip install paddlepaddle==2.6.2 "numpy<2" "protobuf<5" setuptools
    python bench/peers.py --paddle-python paddle-env/bin/python --chart docs/peers.svg

It needs redis-server, and matplotlib for the chart. In a workload's first round Paddle tries
several numbers of threads and merge limits, and keeps the best.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import redis_bench
import uvloop
from report import ratios, show, spread

import shardwell as sw
from shardwell_jobs.benchmark.measure import filled_table, measure, time_steps
from shardwell_jobs.benchmark.workload import Workload, all_keys, draw_batches
from shardwell_server.launcher import local_cluster

KEYS = 2_000_000
WORKLOADS = [
    Workload(batch, dim, ids)
    for batch, dim, ids in itertools.product((4096, 512), (16, 64), ("uniform", "zipf"))
]


def paddle(args, *flags):
    script = Path(__file__).with_name("paddle_bench.py")
    command = [args.paddle_python, script, f"--seconds={args.seconds}", *flags]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def throughput(args, workload):
    """M ids a second of each system, by round."""
    keys, settings, found = all_keys(KEYS), [(2, 12), (2, 1), (4, 12)], defaultdict(list)
    flags = [
        f"--batch={workload.batch}",
        f"--dim={workload.dim}",
        f"--dist={workload.distribution}",
    ]
    for _ in range(args.rounds):
        with local_cluster(2) as cluster:
            (ours,) = uvloop.run(measure(cluster.urls, [workload], KEYS, args.seconds))
        runs = [
            paddle(args, *flags, f"--threads={n}", f"--merge-limit={limit}")
            for n, limit in settings
        ]
        theirs = max(runs, key=lambda run: run["ids_per_s"])
        settings = [(theirs["threads"], theirs["merge_limit"])]
        redis = redis_bench.measure(keys, draw_batches(workload, keys), workload.dim, args.seconds)
        rates = {
            "Shardwell": ours["overlapped_ids_per_second"],
            "Shardwell in sequence": ours["ids_per_second"],
            "Paddle": theirs["ids_per_s"],
            "Redis": redis[0],
            "raw socket": ours["raw_socket_ids_per_second"],
        }
        for system, rate in rates.items():
            found[system].append(rate / 1e6)
    print(f"{label(workload)}, with Paddle's threads and merge limit at {settings[0]}")
    for system, rates in found.items():
        print(f"  {system}: {spread(rates)} M ids/s")
    for own, peer in itertools.product(list(found)[:2], list(found)[2:]):
        print(f"  {own} over {peer}: {spread(ratios(found[own], found[peer]))}")
    sizes = ours["resident_bytes_per_row"], theirs["rss_bytes_per_row"], redis[1]
    print(
        "  bytes per row: Shardwell {:.1f}, Paddle {:.0f}, Redis {:.0f}".format(*sizes), flush=True
    )
    return found


def checkpoints(args):
    """As for Paddle, a trained table is saved and then loaded into new shards."""

    async def save(urls):
        async with sw.connect(urls) as ps, filled_table(ps, 16, keys) as (table, _):
            await time_steps(table, draw_batches(WORKLOADS[0], keys), 1, 1)
            return await timed(ps.save("model"))

    async def load(urls):
        async with sw.connect(urls) as ps:
            return await timed(ps.load("model"))

    async def timed(call):
        start = time.perf_counter()
        await call
        return time.perf_counter() - start

    keys, found = all_keys(KEYS), defaultdict(list)
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory() as store:
            for job in (save, load):
                with local_cluster(2, store) as cluster:
                    found[job.__name__].append(KEYS / uvloop.run(job(cluster.urls)) / 1e6)
        theirs = paddle(args, "--checkpoint", "--seconds=1")
        for job in ("save", "load"):
            found["Paddle", job].append(KEYS / theirs[f"{job}_s"] / 1e6)
    for job in ("save", "load"):
        show(job, found[job], found["Paddle", job], "M rows/s")


def label(workload):
    return f"{workload.batch} x 26, dim {workload.dim}, {workload.distribution}"


def draw(found, path):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    colours = {"Shardwell": "#0b5cad", "Shardwell in sequence": "#7db3e8"}
    colours |= {"Paddle": "#d9822b", "Redis": "#888888"}
    figure, axes = plt.subplots(figsize=(7.5, 1 + 0.7 * len(found)), layout="constrained")
    for place, (system, colour) in enumerate(colours.items()):
        rates = [statistics.median(each[system]) for each in found.values()]
        heights = [row + 0.21 * (place - 1.5) for row in range(len(found))]
        axes.bar_label(axes.barh(heights, rates, 0.2, color=colour, label=system), fmt=" %.2f")
    axes.set_yticks(range(len(found)), map(label, found))
    axes.set_xlabel("M ids a second through pull plus push (median)")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--paddle-python", required=True)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--only", default="", help="as 'dim 16, zipf', or 'checkpoints'")
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args()
    found = {each: throughput(args, each) for each in WORKLOADS if args.only in label(each)}
    if args.chart:
        draw(found, args.chart)
    if args.only in "checkpoints":
        checkpoints(args)


if __name__ == "__main__":
    main()
