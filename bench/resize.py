"""Resizes a cluster from 2 to 3, 3 to 6 and 6 to 2 shards, beside Redis Cluster's rebalance.

    PYTHONPATH=tests python bench/resize.py [--rows 20000000] [--data-dir] [--rows-per-second N]

Shardwell is resized idle and then under a trainer. Redis is idle, has no persistence, and holds the
same bytes a row. It moves fewer rows for the same resize, so the seconds are shown too. Much of
its time is per slot and not per row, so a run with few rows flatters Shardwell.
"""

import argparse
import itertools
import math
import socket
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

import shardwell as sw
from support.faults import Durable
from support.shards import free_ports, peak_bytes, running, wait_for

DIM, BATCH, SLOTS = 16, 4096, 16384
RESIZES = list(itertools.pairwise((2, 3, 6, 2)))
SPEC = sw.SparseSpec("rows", DIM, sw.RowWiseAdaGrad(0.05))


def timed(work, *arguments, **options):
    start = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - start


def train(url, rows, ends, is_over):
    """It notes when each step, a pull and a push, ends."""
    rng, grads = np.random.default_rng(0), np.full((BATCH, DIM), 1e-3, np.float32)
    with sw.connect_sync(url) as ps:
        table = ps.table(SPEC.name)
        while not is_over.is_set():
            table.pull(keys := rng.integers(rows, size=BATCH))
            table.push(keys, grads)
            ends.append(time.perf_counter())


def under_a_trainer(ps, urls, options):
    """The resize's seconds, the longest step, and steps a second during it over those before."""
    ends, is_over = [], threading.Event()
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(train, urls[0], options.rows, ends, is_over)
        try:
            wait_for(lambda: len(ends) > 20 or training.done())
            time.sleep(2)
            began = time.perf_counter()
            seconds = timed(ps.resize, urls, rows_per_second=options.rows_per_second)
            time.sleep(0.5)
        finally:
            is_over.set()
        training.result()
    times = np.array(ends)
    before = np.count_nonzero((times > began - 2) & (times <= began)) / 2
    during = np.count_nonzero((times > began) & (times <= began + seconds)) / seconds
    return seconds, np.diff(times[times > began - 0.5]).max(), during / before


def measure_shardwell(folder, options):
    flags = [f"--max-memory={options.max_memory_mib}Mi"]
    with (
        Durable(folder, 2, None, flags, spares=4, has_log=options.data_dir, has_wires=False) as own,
        sw.connect_sync(own.urls) as ps,
    ):
        table = ps.create_table(SPEC)
        for keys in np.array_split(np.arange(options.rows), -(-options.rows // 200_000)):
            table.push(keys, np.ones((keys.size, DIM), np.float32))
        digest = table.digest()
        idle = [timed(ps.resize, own.all_urls[:count]) for _, count in RESIZES]
        assert table.digest() == digest, "a resize has changed the rows"
        busy = [under_a_trainer(ps, own.all_urls[:count], options) for _, count in RESIZES]
        assert table.stats().rows == options.rows
        return idle, busy, max(map(peak_bytes, own.processes.values())) >> 20


def redis(port, *command):
    line = ["redis-cli", "-h", "127.0.0.1", "-p", str(port), *map(str, command)]
    return subprocess.check_output(line, text=True).strip()


def slots_of(names):
    """Redis's CRC-16 of each row of bytes."""
    crc = np.zeros(len(names), np.uint16)
    for column in names.T:
        crc ^= column.astype(np.uint16) << 8
        for _ in range(8):
            crc = (crc << 1) ^ (crc >> 15) * np.uint16(0x1021)
    return crc % SLOTS


def fill_redis(ports, rows):
    """Keys are eight hexadecimal digits, and the first two nodes have half of the slots each."""
    value = bytes(4 * (DIM + 1))
    head, tail = b"*3\r\n$3\r\nSET\r\n$8\r\n", b"\r\n$%d\r\n%s\r\n" % (len(value), value)
    for half, port in enumerate(ports[:2]):
        with closing(socket.create_connection(("127.0.0.1", port))) as link:
            link.sendall(b"CLIENT REPLY OFF\r\n")
            for keys in np.array_split(np.arange(rows, dtype=">u4"), -(-rows // 200_000)):
                names = np.frombuffer(keys.tobytes().hex().encode(), np.uint8).reshape(-1, 8)
                names = names[slots_of(names) // (SLOTS // 2) == half]
                commands = np.tile(np.frombuffer(head + bytes(8) + tail, np.uint8), (len(names), 1))
                commands[:, len(head) : len(head) + 8] = names
                link.sendall(commands.data)
            link.sendall(b"CLIENT REPLY ON\r\n")
            link.recv(5)


def measure_redis(folder, rows):
    """For each resize, its seconds and the rows that it moved."""
    ports, buses, found = free_ports(6), free_ports(6), []

    def sizes():
        return np.array([int(redis(port, "dbsize")) for port in ports])

    def agree():
        answers = [redis(port, "cluster", "info") for port in ports]
        maps = {redis(port, "cluster", "slots") for port in ports}
        return len(maps) == 1 and all("state:ok" in a and "known_nodes:6" in a for a in answers)

    with ExitStack() as stack:
        for port, bus in zip(ports, buses, strict=True):
            flags = {"bind": "127.0.0.1", "port": port, "save": "", "dir": folder}
            flags |= {"cluster-enabled": "yes", "cluster-port": bus}
            flags |= {
                "cluster-config-file": f"{port}.conf",
                "cluster-allow-replica-migration": "no",
            }
            words = [word for name, each in flags.items() for word in (f"--{name}", str(each))]
            stack.enter_context(running(["redis-server", *words], log := folder / f"{port}.log"))
            wait_for(lambda log=log: "Ready to accept" in log.read_text())
        for number, port in enumerate(ports):
            redis(port, "cluster", "set-config-epoch", number + 1)
        for half, port in enumerate(ports[:2]):
            redis(port, "cluster", "addslotsrange", half * SLOTS // 2, (half + 1) * SLOTS // 2 - 1)
        for (port, _), (other, bus) in itertools.combinations(zip(ports, buses, strict=True), 2):
            redis(port, "cluster", "meet", "127.0.0.1", other, bus)
        wait_for(agree, pause_s=0.2)
        fill_redis(ports, rows)
        for _, count in RESIZES:
            before = sizes()
            weights = [
                f"{redis(p, 'cluster', 'myid')}={int(n < count)}" for n, p in enumerate(ports)
            ]
            command = ["--cluster", "rebalance", f"127.0.0.1:{ports[0]}", "--cluster-yes"]
            command += ["--cluster-use-empty-masters", "--cluster-pipeline", 10_000]
            seconds = timed(redis, ports[0], *command, "--cluster-weight", *weights)
            wait_for(agree, pause_s=0.2)
            after = sizes()
            assert after.sum() == rows and after[:count].min() > 0.9 * rows / count, after
            found.append((seconds, np.maximum(after - before, 0).sum()))
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000_000)
    parser.add_argument("--max-memory-mib", type=int, default=3072, help="of each shard")
    parser.add_argument("--data-dir", action="store_true", help="give the shards logs")
    parser.add_argument("--rows-per-second", type=float, help="a limit, under the trainer")
    parser.add_argument("--no-redis", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        idle, busy, peak = measure_shardwell(Path(folder), options)
    # In memory, since every Redis node syncs a file for each slot that moves.
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        theirs = [] if options.no_redis else measure_redis(Path(folder), options.rows)
    for number, (old, new) in enumerate(RESIZES):
        moved = options.rows * (1 - min(old, new) / math.lcm(old, new))
        rate, (seconds, longest_s, share) = moved / idle[number], busy[number]
        print(f"{old} to {new} shards, {moved:,.0f} rows moved")
        print(f"  idle: {idle[number]:.1f} s, {rate:,.0f} rows a second")
        print(
            f"  training: {seconds:.1f} s, longest step {longest_s:.2f} s, throughput {share:.2f}"
        )
        if theirs:
            seconds, moved = theirs[number]
            their_rate = f"{moved:,} rows in {seconds:.1f} s, {moved / seconds:,.0f} a second"
            print(f"  Redis Cluster: {their_rate}; ratio {rate * seconds / moved:.1f}")
    print(f"largest peak of a shard: {peak:,} MiB of {options.max_memory_mib:,}")


if __name__ == "__main__":
    main()
