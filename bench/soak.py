"""Soaks real shards in spill, resizes, releases, the largest requests, slow callers and kills.

    python bench/soak.py [--seconds 600] [--seed 0] [--memory-mib 1024] [--rows 1500000]

It fails if a healthy client sees an error, a shard exceeds --max-memory, or the tables' digests
differ from an undisturbed run's. Filling the tables and that second run take further minutes. It
needs about 8 GiB of memory, and 20 GiB in the temporary folder.
"""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.soak import SoakSettings, soak


def main():
    usual = SoakSettings()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=usual.seconds)
    parser.add_argument("--seed", type=int, default=usual.seed)
    parser.add_argument("--memory-mib", type=int, default=usual.memory_bytes >> 20, help="a shard")
    parser.add_argument("--rows", type=int, default=usual.wide_rows, help="of 1 KiB each")
    parser.add_argument("--pause", type=float, default=usual.pause_s, help="between disturbances")
    parser.add_argument("--stock-http", action="store_true")
    options = parser.parse_args()
    settings = SoakSettings(
        options.seconds,
        options.seed,
        options.memory_mib << 20,
        options.rows,
        options.pause,
        ("--stock-http",) * options.stock_http,
    )
    with tempfile.TemporaryDirectory() as folder:
        report = soak(Path(folder), settings)
    for name, count in sorted(report.done.items()):
        print(f"{count:>11,}  {name}")
    for name, size_bytes in sorted(report.peak_bytes.items()):
        print(f"{size_bytes >> 20:>11,}  MiB of {options.memory_mib:,} at the peak of {name}")
    print(f"{report.longest_step_s:>11.1f}  seconds for the trainer's longest step")
    print(f"{len(report.broken):>11}  broken promises", *report.broken, sep="\n")
    sys.exit(bool(report.broken))


if __name__ == "__main__":
    main()
