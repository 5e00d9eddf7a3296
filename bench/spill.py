"""One shard with a table ten times its memory, beside RocksDB, fio and a shard that has no --spill.

    PYTHONPATH=tests python bench/spill.py [--dim 16] [--rows 10Gi] [--memory 1Gi] [--folder DIR]

It needs fio, the package rocksdict, and a disk with four times --rows free. All three read past the
page cache. The baseline has every advantage: it runs in this process with no log, starts fully
compacted, and its cache is a plain array of the very hottest rows, as many as the shard's holds.

Steady churn takes hours to reach at full size, so it has a smaller table and cache of its own.
"""

import argparse
import json
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import psutil
import rocksdict
from pydantic import ByteSize, TypeAdapter
from report import show

import shardwell as sw
from support.shards import Shards, peak_bytes

IDS, EXPONENT, RATE = 4096 * 26, 1.05, 0.05
SCATTER = 2_654_435_761  # a prime, which keeps the hot keys from being neighbours
MIB = 1 << 20
rng = np.random.default_rng(0)


class Workload:
    """A row is its key, its weights and one sum of squares. Rank 0 is the hottest."""

    def __init__(self, dim, size_bytes):
        self.dim, self.row_bytes = dim, 8 + 4 * (dim + 1)
        self.count = size_bytes // self.row_bytes
        self.grads = rng.standard_normal((IDS, dim), "f4")

    def keys_of(self, ranks):
        return ranks * SCATTER % self.count

    def zipf(self):
        """By the inverse of the continuous distribution, since a table of ranks is too large."""
        low, high = 0.5 ** (1 - EXPONENT), (self.count + 0.5) ** (1 - EXPONENT)
        drawn = rng.uniform(high, low, IDS) ** (1 / (1 - EXPONENT))
        return (drawn - 0.5).astype(np.int64).clip(0, self.count - 1)

    def uniform(self, count=None):
        return rng.integers(count or self.count, size=IDS)


class Ours:
    def __init__(self, shards, ps, workload):
        self.shards, self.ps, self.workload = shards, ps, workload
        self.table = ps.create_table(sw.SparseSpec("t", workload.dim, sw.RowWiseAdaGrad(RATE)))

    @property
    def disk(self):
        return self.ps.shards()[0].disk

    @property
    def peak_mib(self):
        return peak_bytes(self.shards.processes[0]) // MIB

    def fill(self, count):
        for start in range(0, count, IDS):
            self.push(np.arange(start, min(count, start + IDS)))

    def push(self, ranks):
        self.table.push(self.workload.keys_of(ranks), self.workload.grads[: ranks.size])

    def pull(self, ranks):
        return self.table.pull(self.workload.keys_of(ranks))

    def step(self, ranks):
        self.pull(ranks)
        self.push(ranks)

    def rest(self):
        """So that its merges are not charged to whoever is timed next."""
        while (disk := self.disk) and disk.backlog_bytes:
            time.sleep(0.1)


@contextmanager
def shard(folder, workload, *flags):
    with (
        Shards(1, flags=[f"--data-dir={folder}", *flags], prefix=["env"]) as shards,
        sw.connect_sync(shards.url, timeout_s=300, deadline_s=600) as ps,
    ):
        yield Ours(shards, ps, workload)


class Rocks:
    def __init__(self, folder, workload, cached_rows):
        options, blocks = rocksdict.Options(raw_mode=True), rocksdict.BlockBasedOptions()
        blocks.set_bloom_filter(10, False)
        blocks.set_block_size(4096)
        options.set_block_based_table_factory(blocks)
        options.set_compression_type(rocksdict.DBCompressionType.none())
        options.set_use_direct_reads(True)
        options.set_use_direct_io_for_flush_and_compaction(True)
        self._workload, self._db = workload, rocksdict.Rdict(str(folder), options)
        self._cache = np.zeros((cached_rows, workload.dim + 1), "f4")
        self._unlogged = rocksdict.WriteOptions()
        self._unlogged.disable_wal = True
        row, step = bytes(workload.row_bytes - 8), 256 * MIB // workload.row_bytes
        for start in range(0, workload.count, step):
            writer, path = rocksdict.SstFileWriter(options), folder / "next"
            writer.open(str(path))
            for key in _as_bytes(np.arange(start, min(workload.count, start + step)).astype(">u8")):
                writer[key] = row
            writer.finish()
            moving = rocksdict.IngestExternalFileOptions()
            moving.set_move_files(True)
            self._db.ingest_external_file([str(path)], moving)

    def step(self, ranks):
        """The gradients of repeated ids are not even summed."""
        ranks, places = np.unique(ranks, return_inverse=True)
        hot, cold = np.split(ranks, [np.searchsorted(ranks, len(self._cache))])
        keys = _as_bytes(np.sort(self._workload.keys_of(cold)).astype(">u8"))
        read = np.frombuffer(b"".join(self._db.get(keys)), "f4").reshape(-1, self._cache.shape[1])
        rows, grads = np.concatenate([self._cache[hot], read]), self._workload.grads[: ranks.size]
        pulled = rows[places, :-1]
        rows[:, -1] += np.square(grads).mean(axis=1)
        rows[:, :-1] -= RATE * grads / np.sqrt(rows[:, -1:] + 1e-8)
        self._cache[hot], batch = rows[: hot.size], rocksdict.WriteBatch(raw_mode=True)
        for key, row in zip(keys, _as_bytes(rows[hot.size :]), strict=True):
            batch.put(key, row)
        self._db.write(batch, self._unlogged)
        return pulled

    def close(self):
        self._db.close()


def _as_bytes(rows):
    return rows.view(f"V{rows.strides[0]}").reshape(-1).tolist() if rows.size else []


def step_seconds(step, draw, seconds):
    taken = []
    while sum(taken) < seconds:
        ranks, start = draw(), time.perf_counter()
        step(ranks)
        taken.append(time.perf_counter() - start)
    return taken


def million_ids(step, draw, seconds):
    return IDS / np.mean(step_seconds(step, draw, seconds)) / 1e6


def beside_rocksdb(ours, options, folder):
    workload, rates, turned_over = ours.workload, ([], []), ours.disk.rows_in_memory
    while ours.disk.keys_missed < turned_over:  # until the rows of the fill have left
        ours.step(workload.zipf())
    ours.rest()
    with closing(Rocks(folder / "rocksdb", workload, ours.disk.rows_in_memory)) as rocks:
        (before,) = ours.ps.shards()
        for _ in range(options.rounds):
            for system, own in zip((ours, rocks), rates, strict=True):
                own.append(million_ids(system.step, workload.zipf, options.seconds))
                ours.rest()
    (after,) = ours.ps.shards()
    missed = after.disk.keys_missed - before.disk.keys_missed
    hit_rate = 1 - missed / (after.keys_pulled - before.keys_pulled)
    print(f"{after.disk.rows_in_memory:,} rows in memory; {hit_rate:.0%} of distinct keys are hits")
    show("Zipf steps, beside RocksDB", *rates, "M ids/s")


def restart(ours):
    some = ours.workload.zipf()
    rows, (info,) = ours.pull(some), ours.ps.shards()
    ours.shards.kill(0)
    start = time.perf_counter()
    ours.shards.start(0)
    seconds = time.perf_counter() - start
    read_bytes = psutil.Process(ours.shards.processes[0].pid).io_counters().read_bytes
    assert np.array_equal(ours.pull(some), rows)
    print(
        f"a restart after kill -9: {seconds:.1f} s, with {info.standing.log_bytes // MIB} MiB of "
        f"log. It read {read_bytes // MIB} MiB, and its peak was {ours.peak_mib} MiB"
    )


def beside_fio(ours, options, folder):
    fio = ["fio", "--name=reads", f"--filename={folder / 'fio'}", "--output-format=json"]
    fio += ["--rw=randread", "--bs=4k", "--direct=1", "--ioengine=libaio", "--iodepth=256"]
    fio += [f"--size={min(options.rows, 2 << 30)}", f"--runtime={options.seconds}", "--time_based"]
    served, read = [], []
    for _ in range(options.rounds):
        missed = ours.disk.keys_missed
        seconds = sum(step_seconds(ours.pull, ours.workload.uniform, options.seconds))
        served.append((ours.disk.keys_missed - missed) / seconds / 1000)
        ours.rest()
        read.append(json.loads(subprocess.check_output(fio))["jobs"][0]["read"]["iops"] / 1000)
    show("misses, beside fio's random reads", served, read, "thousand a second")


def beside_memory(ours, options, folder):
    count, rates = ours.disk.rows_in_memory // 2, ([], [])

    def draw():
        return ours.workload.uniform(count)

    with shard(folder / "plain", ours.workload) as plain:
        for system in (ours, ours, plain, plain):
            system.fill(count)
        ours.rest()
        for _ in range(3 * options.rounds):  # they differ by less than a round's noise
            for system, own in zip((ours, plain), rates, strict=True):
                own.append(million_ids(system.step, draw, options.seconds / 2))
                time.sleep(1)  # for its last sync
    show(f"{count:,} rows in use, beside --data-dir alone", *rates, "M ids/s")


def churn(options, folder):
    """Every row is pushed twice, on average, in a random order."""
    workload, sizes = Workload(options.dim, options.churn_rows), []
    flags = [
        "--spill",
        f"--cache-bytes={options.churn_rows // 10}",
        f"--max-memory={options.memory}",
    ]
    with shard(folder / "churn", workload, *flags) as ours:
        ours.fill(workload.count)
        (before,), waits = ours.ps.shards(), {False: [], True: []}
        for _ in range(2 * workload.count // 4096):
            start = time.perf_counter()
            ours.push(workload.uniform()[:4096])
            seconds, disk = time.perf_counter() - start, ours.disk
            waits[disk.backlog_bytes > 0].append(1000 * seconds)
            sizes.append(disk.used_bytes / options.churn_rows)
        (after,) = ours.ps.shards()
    pushed_bytes = (after.keys_pushed - before.keys_pushed) * workload.row_bytes
    amplification = (after.disk.written_bytes - before.disk.written_bytes) / pushed_bytes
    print(
        f"churn: the files take {np.mean(sizes):.2f} times the rows' bytes, and {max(sizes):.2f} "
        f"at most. Write amplification is {amplification:.1f}, without the log and snapshots"
    )
    for is_merging, own in waits.items():
        median, worst = np.percentile(own or [np.nan], [50, 99])
        when = "during" if is_merging else "between"
        print(f"pushes of 4,096 keys {when} merges: p50 {median:.0f} ms, p99 {worst:.0f} ms")


def main(options, folder):
    workload = Workload(options.dim, options.rows)
    with shard(folder / "data", workload, "--spill", f"--max-memory={options.memory}") as ours:
        start = time.perf_counter()
        ours.fill(workload.count)
        ours.rest()
        disk, seconds = ours.disk, time.perf_counter() - start
        print(
            f"{workload.count:,} rows filled in {seconds:.0f} s, peaking at {ours.peak_mib} MiB. "
            f"The files take {disk.used_bytes / options.rows:.2f} times their bytes, and write "
            f"amplification is {disk.written_bytes / options.rows:.1f}"
        )
        beside_rocksdb(ours, options, folder)
        print(f"peak while filling and training: {ours.peak_mib} of {options.memory // MIB} MiB")
        restart(ours)
        beside_fio(ours, options, folder)
        beside_memory(ours, options, folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    size = TypeAdapter(ByteSize).validate_python
    parser.add_argument("--dim", type=int, default=16)
    for flag, default in (("--rows", "10Gi"), ("--memory", "1Gi"), ("--churn-rows", "256Mi")):
        parser.add_argument(flag, type=lambda text: int(size(f"{text}B")), default=default)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=5, help="of each round")
    parser.add_argument("--folder", help="on the disk to measure")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        if options.rows:
            main(options, Path(folder))
        if options.churn_rows:
            churn(options, Path(folder))
