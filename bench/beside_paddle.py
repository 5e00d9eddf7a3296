"""Runs `shardwell bench` and Paddle's parameter server in turn, and prints the ratios.

    python -m venv paddle-env
    paddle-env/bin/pip install paddlepaddle==2.6.2 "numpy<2" "protobuf<5" setuptools
    python bench/beside_paddle.py --paddle-python paddle-env/bin/python

Paddle overlaps its steps, on two threads, and in each round gets the better of its two merge
limits. Shardwell is timed both strictly in sequence and with two steps in flight.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

TARGET = 3.0


def last_json(command: list[str]) -> dict:
    return json.loads(subprocess.check_output(command, text=True).splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--paddle-python", required=True)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch", type=int, default=4096)
    parser.add_argument("--dim", type=int, default=16)
    parser.add_argument("--distribution", choices=["uniform", "zipf"], default="uniform")
    parser.add_argument("--seconds", type=float, default=8)
    args = parser.parse_args()

    shared = [f"--batch={args.batch}", f"--dim={args.dim}", f"--seconds={args.seconds}"]
    ours = [sys.executable, "-m", "shardwell_server", "bench", "--json", *shared]
    ours += [f"--distribution={args.distribution}"]
    theirs = [args.paddle_python, str(Path(__file__).with_name("paddle_bench.py")), *shared]
    theirs += [f"--dist={args.distribution}", "--shard-num=10"]

    ratios = {"ids_per_second": [], "overlapped_ids_per_second": []}
    for _ in range(args.rounds):
        shardwell = last_json(ours)["results"][0]
        runs = [last_json([*theirs, f"--merge-limit={limit}"]) for limit in (12, 1)]
        paddle = max(runs, key=lambda run: run["ids_per_s"])
        for figure, found in ratios.items():
            found.append(shardwell[figure] / paddle["ids_per_s"])
        print(
            f"Shardwell {shardwell['ids_per_second']:,} ids/s in sequence, "
            f"{shardwell['overlapped_ids_per_second']:,} overlapped, "
            f"{shardwell['resident_bytes_per_row']:.0f} bytes/row; "
            f"Paddle {paddle['ids_per_s']:,} ids/s, {paddle['rss_bytes_per_row']} bytes/row",
            flush=True,
        )
    for mode, found in zip(("in sequence", "overlapped"), ratios.values(), strict=True):
        print(
            f"{mode}: median ratio {statistics.median(found):.2f} "
            f"({min(found):.2f} to {max(found):.2f}); target {TARGET}"
        )


if __name__ == "__main__":
    main()
