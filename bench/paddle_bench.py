#!/usr/bin/env python3
"""Measure PaddlePaddle's parameter server on loopback and print one JSON line.

    python -m venv paddle-env
    paddle-env/bin/pip install paddlepaddle==2.6.2 "numpy<2" "protobuf<5" setuptools
    paddle-env/bin/python paddle_bench.py --batch 4096 --dim 16 --dist zipf

The network is one sparse_embedding lookup with a sum as its loss, so a step is
little more than a pull and a push. The table is a MemorySparseTable with
SparseAccessor and SparseAdaGradSGDRule. Every key is pushed once before timing,
so all rows exist at full width. The timed window ends after client_flush(),
which returns when the servers have answered every push. `ids_per_s` counts each
id of a batch once per step, duplicates included.

Keys are splitmix64(rank) >> 1 for rank in 1..keys. Zipf draws rank r with
weight r ** -1.05. Rates drift from one run to the next: alternate this script
with the system it is compared with, and give Paddle the better of
--merge-limit 12 and 1. Linux only: memory and CPU time come from /proc.
"""

import argparse
import gzip
import json
import math
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

HOST = "127.0.0.1"
ZIPF_EXPONENT = 1.05
POOL_IDS = 4_000_000  # ids drawn per trainer; longer runs cycle through them
TABLE_ID = 0


def parse_args():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--servers", type=int, default=2)
    add("--trainers", type=int, default=1)
    add("--batch", type=int, default=4096, help="instances per step")
    add("--slots", type=int, default=26, help="ids per instance")
    add("--dim", type=int, default=16)
    add("--keys", type=int, default=2_000_000)
    add("--dist", choices=["uniform", "zipf"], default="uniform")
    add("--seconds", type=float, default=10, help="rough length of the timed window")
    add(
        "--path",
        choices=["dataset", "run"],
        default="dataset",
        help="train_from_dataset on an InMemoryDataset, or a loop of Executor.run",
    )
    add("--threads", type=int, default=2, help="threads per trainer (dataset path)")
    add(
        "--shard-num",
        type=int,
        default=10,
        help="table shards; Paddle's default of 1000 is slower on small batches",
    )
    add(
        "--merge-limit",
        type=int,
        default=12,
        help="steps whose pushes a trainer merges before sending (Paddle's default)",
    )
    add("--checkpoint", action="store_true", help="also time a save, and a load into fresh servers")
    add(
        "--verify",
        action="store_true",
        help="with --checkpoint: compare the saved show counts with the ids pushed",
    )
    add("--timeout", type=float, default=300, help="give up after this many seconds")
    add("--role", choices=["server", "trainer", "loader"], help=argparse.SUPPRESS)
    add("--work", type=Path, help=argparse.SUPPRESS)
    return parser.parse_args()


# Workload


def all_keys(count):
    z = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return ((z ^ (z >> np.uint64(31))) >> np.uint64(1)).astype(np.int64)


def draw_batches(args, keys, seed):
    """Return ids shaped (batches, batch, slots), whole batches for every thread."""
    per_thread = math.ceil(POOL_IDS / (args.batch * args.slots * args.threads))
    shape = (per_thread * args.threads, args.batch, args.slots)
    rng = np.random.default_rng(seed)
    if args.dist == "uniform":
        return keys[rng.integers(len(keys), size=shape)]
    cdf = np.cumsum(np.arange(1, len(keys) + 1, dtype=np.float64) ** -ZIPF_EXPONENT)
    return keys[np.searchsorted(cdf, rng.random(shape) * cdf[-1])]


def write_slot_files(args, batches, prefix):
    """Write the batches as MultiSlot text, one file per thread."""
    line = f"{args.slots}" + " %d" * args.slots + "\n"
    paths = []
    for index, part in enumerate(np.split(batches, args.threads)):
        path = args.work / f"{prefix}-{index}.txt"
        with path.open("w") as out:
            for batch in part:
                out.write(line * args.batch % tuple(batch.ravel().tolist()))
        paths.append(str(path))
    return paths


# Probes


def server_pids():
    return os.environ["BENCH_SERVER_PIDS"].split(",")


def rss_bytes(pids):
    pages = sum(int(Path(f"/proc/{p}/statm").read_text().split()[1]) for p in pids)
    return pages * os.sysconf("SC_PAGE_SIZE")


def cpu_seconds(pids):
    stats = [Path(f"/proc/{p}/stat").read_text().rsplit(")", 1)[1].split() for p in pids]
    return sum(int(s[11]) + int(s[12]) for s in stats) / os.sysconf("SC_CLK_TCK")


def machine_cpu_seconds():
    """Return the busy time of the whole machine, to expose a disturbed run."""
    ticks = [int(t) for t in Path("/proc/stat").read_text().split()[1:9]]
    return (sum(ticks) - ticks[3] - ticks[4]) / os.sysconf("SC_CLK_TCK")


def saved_totals(directory):
    """Return the rows, the sum of show counts and the row widths of a checkpoint."""
    rows, shows, widths = 0, 0.0, set()
    for path in directory.glob(f"{TABLE_ID:03d}/part-*"):
        with gzip.open(path) as lines:
            for line in lines:
                rows += 1
                shows += float(line.split(None, 5)[4])
                widths.add(line.count(b" ") + 1)
    return rows, shows, sorted(widths)


# Paddle processes


def build(args):
    """Declare the network and the table. Servers and trainers both need it."""
    import paddle
    from paddle.distributed import fleet

    paddle.enable_static()
    fleet.init()
    ids = paddle.static.data("ids", [-1, 1], "int64", lod_level=1)
    rows = paddle.static.nn.sparse_embedding(
        ids, [args.keys, args.dim], param_attr=paddle.ParamAttr(name="emb")
    )
    strategy = fleet.DistributedStrategy()
    strategy.a_sync = True
    strategy.fleet_desc_configs = {
        "use_cvm": False,  # selects SparseAccessor
        "emb": {
            "sparse_optimizer": "adagrad",
            "sparse_embedx_dim": args.dim - 1,
            "sparse_embedx_threshold": 0,
            "sparse_shard_num": args.shard_num,
        },
    }
    optimizer = fleet.distributed_optimizer(paddle.optimizer.SGD(0.05), strategy)
    # Unscaled, every weight hits its bound and the checkpoint compresses to nothing.
    optimizer.minimize(paddle.sum(rows) * 1e-6)
    return paddle, fleet, ids


def barrier(args, name):
    (args.work / f"{name}.{os.environ['PADDLE_TRAINER_ID']}").touch()
    while len(list(args.work.glob(f"{name}.*"))) < args.trainers:
        time.sleep(0.002)


def serve(args):
    _, fleet, _ = build(args)
    fleet.init_server()
    fleet.run_server()


class Trainer:
    def __init__(self, args):
        self.args = args
        self.paddle, self.fleet, self.ids = build(args)
        self.rank = self.fleet.worker_index()
        self.program = self.paddle.static.default_main_program()
        self.exe = self.paddle.static.Executor(self.paddle.CPUPlace())
        self.exe.run(self.paddle.static.default_startup_program())
        self.fleet.init_worker()
        self.flush = self.fleet.fleet._runtime_handle._worker.client_flush
        self.pushed = 0

    def step(self, ids):
        self.exe.run(self.program, feed={"ids": ids.reshape(-1, 1)})
        self.pushed += ids.size

    def run_loop(self, batches):
        """Return the timed work of the Executor.run path."""

        def work():
            steps, end = 0, time.perf_counter() + self.args.seconds
            while time.perf_counter() < end:
                self.step(batches[steps % len(batches)])
                steps += 1

        return work

    def dataset_pass(self, files, ids):
        """Load the files into memory and return a function that trains on them."""
        dataset = self.paddle.distributed.InMemoryDataset()
        dataset.init(
            batch_size=self.args.batch,
            thread_num=self.args.threads,
            use_var=[self.ids],
            pipe_command="cat",
        )
        dataset.set_filelist(files)
        dataset.load_into_memory()

        def work():
            self.exe.train_from_dataset(self.program, dataset)
            self.pushed += ids

        return work

    def dataset_loop(self, batches):
        """Return the timed work of the dataset path: one pass, sized by a pilot."""
        files = write_slot_files(self.args, batches, f"data{self.rank}")
        pilot = self.dataset_pass(files, batches.size)
        barrier(self.args, "pilot")
        start = time.perf_counter()
        pilot()
        self.flush()
        repeats = max(1, round(self.args.seconds / (time.perf_counter() - start)))
        return self.dataset_pass(files * repeats, batches.size * repeats)


def train(args):
    trainer = Trainer(args)
    servers = server_pids()
    report = {"ready_at": time.time(), "rss_empty": rss_bytes(servers)}

    # Small flushed pushes keep request buffers out of the memory figure.
    keys = all_keys(args.keys)
    barrier(args, "empty")
    for part in np.array_split(keys[trainer.rank :: args.trainers], 20):
        trainer.step(part)
        trainer.flush()
    barrier(args, "warm")
    time.sleep(1.2)  # as for Shardwell
    report["rss_warm"] = rss_bytes(servers)

    batches = draw_batches(args, keys, seed=trainer.rank)
    report["unique_share"] = len(np.unique(batches[0])) / batches[0].size
    prepare = trainer.dataset_loop if args.path == "dataset" else trainer.run_loop
    work = prepare(batches)

    barrier(args, "start")
    before = trainer.pushed, cpu_seconds(servers), cpu_seconds(["self"])
    machine_before = machine_cpu_seconds()
    report["start"] = time.monotonic()
    work()
    trainer.flush()
    report["end"] = time.monotonic()
    report["ids"] = trainer.pushed - before[0]
    report["trainer_cpu"] = cpu_seconds(["self"]) - before[2]
    barrier(args, "done")
    report["server_cpu"] = cpu_seconds(servers) - before[1]
    report["machine_cpu"] = machine_cpu_seconds() - machine_before
    report["rss_end"] = rss_bytes(servers)
    report["pushed"] = trainer.pushed

    if args.checkpoint and trainer.rank == 0:
        start = time.perf_counter()
        trainer.fleet.save_one_table(TABLE_ID, str(args.work / "checkpoint"), 0)
        report["save_s"] = time.perf_counter() - start
    return report


def load(args):
    trainer = Trainer(args)
    empty = rss_bytes(server_pids())
    start = time.perf_counter()
    trainer.fleet.load_one_table(TABLE_ID, str(args.work / "checkpoint"), 0)
    seconds = time.perf_counter() - start
    return {"load_s": seconds, "rss_loaded": rss_bytes(server_pids()) - empty}


# Launcher


def free_ports(count):
    sockets = [socket.create_server((HOST, 0)) for _ in range(count)]
    ports = [s.getsockname()[1] for s in sockets]
    for s in sockets:
        s.close()
    return ports


def listening(port):
    with socket.socket() as s:
        return s.connect_ex((HOST, port)) == 0


def run_cluster(args, work, role, trainers):
    """Start fresh servers, run `role` in each trainer and return their reports."""
    ports = free_ports(args.servers + trainers)
    server_ports, trainer_ports = ports[: args.servers], ports[args.servers :]
    env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    env.update(
        POD_IP=HOST,
        PADDLE_PSERVERS_IP_PORT_LIST=",".join(f"{HOST}:{p}" for p in server_ports),
        PADDLE_TRAINERS_NUM=str(trainers),
        CPU_NUM=str(args.threads),
        OMP_NUM_THREADS="1",
        FLAGS_pserver_push_sparse_merge_limit=str(args.merge_limit),
    )
    logs = {}
    deadline = time.monotonic() + args.timeout

    def spawn(name, port, **extra):
        command = [sys.executable, str(Path(__file__).resolve()), *sys.argv[1:]]
        log = work / f"{name}-{port}.log"
        with log.open("w") as out:
            process = subprocess.Popen(
                [*command, "--role", name, "--work", str(work)],
                env={**env, "PADDLE_PORT": str(port), **extra},
                cwd=work,
                stdout=out,
                stderr=subprocess.STDOUT,
            )
        logs[process] = log
        return process

    def wait_until(done):
        while not done():
            for process, log in logs.items():
                if process.poll() or time.monotonic() > deadline:
                    tail = log.read_text(errors="replace")[-3000:]
                    sys.exit(f"{log.stem} failed or timed out:\n{tail}")
            time.sleep(0.05)

    try:
        servers = [spawn("server", p, TRAINING_ROLE="PSERVER") for p in server_ports]
        wait_until(lambda: all(map(listening, server_ports)))
        pids = ",".join(str(s.pid) for s in servers)
        workers = [
            spawn(
                role,
                port,
                TRAINING_ROLE="TRAINER",
                PADDLE_TRAINER_ID=str(rank),
                BENCH_SERVER_PIDS=pids,
            )
            for rank, port in enumerate(trainer_ports)
        ]
        wait_until(lambda: all(w.poll() == 0 for w in workers))
    finally:
        for process in logs:
            process.kill()
            process.wait()
    return [json.loads((work / f"{role}{r}.json").read_text()) for r in range(trainers)]


def measure(args, work):
    launched = time.time()
    reports = run_cluster(args, work, "trainer", args.trainers)
    first = reports[0]
    ids = sum(r["ids"] for r in reports)
    window = max(r["end"] for r in reports) - min(r["start"] for r in reports)
    shown = [
        "servers",
        "trainers",
        "batch",
        "slots",
        "dim",
        "keys",
        "dist",
        "path",
        "threads",
        "shard_num",
        "merge_limit",
    ]
    result = {"system": "paddle", **{name: getattr(args, name) for name in shown}}
    result.update(
        ids_per_s=round(ids / window),
        steps=ids // (args.batch * args.slots),
        window_s=round(window, 2),
        unique_share=round(first["unique_share"], 3),
        server_cpu_s=round(first["server_cpu"], 2),
        trainer_cpu_s=round(sum(r["trainer_cpu"] for r in reports), 2),
        machine_cpu_s=round(first["machine_cpu"], 2),
        rss_empty_per_server=first["rss_empty"] // args.servers,
        rss_bytes_per_row=round((first["rss_warm"] - first["rss_empty"]) / args.keys),
        rss_bytes_per_row_end=round((first["rss_end"] - first["rss_empty"]) / args.keys),
        startup_s=round(first["ready_at"] - launched, 2),
    )
    if args.checkpoint:
        (loaded,) = run_cluster(args, work, "loader", 1)
        files = (work / "checkpoint").glob("*/part-*")
        result.update(
            save_s=round(first["save_s"], 2),
            load_s=round(loaded["load_s"], 2),
            checkpoint_bytes=sum(f.stat().st_size for f in files),
            rss_bytes_per_row_loaded=round(loaded["rss_loaded"] / args.keys),
        )
        if args.verify:
            rows, shows, widths = saved_totals(work / "checkpoint")
            result.update(
                saved_rows=rows,
                saved_columns=widths,
                saved_shows=round(shows),
                pushed_ids=sum(r["pushed"] for r in reports),
            )
    return result


def main():
    args = parse_args()
    if args.role == "server":
        serve(args)
    elif args.role:
        report = train(args) if args.role == "trainer" else load(args)
        name = f"{args.role}{os.environ['PADDLE_TRAINER_ID']}.json"
        (args.work / name).write_text(json.dumps(report))
        os._exit(0)  # the launcher stops the servers
    elif not socket.gethostbyname(socket.gethostname()).startswith("127."):
        sys.exit(
            "A Paddle trainer listens on the host name's address, "
            "and here that is not a loopback address."
        )
    else:
        with tempfile.TemporaryDirectory(prefix="paddle-bench-") as work:
            print(json.dumps(measure(args, Path(work))))


if __name__ == "__main__":
    main()
