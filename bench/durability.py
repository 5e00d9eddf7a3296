"""What the log and a backup cost, how long a failover takes, and what a save does to requests.

    PYTHONPATH=tests python bench/durability.py [syncs]

`syncs` only compares the choices of `--fsync`. The rest needs etcd, kube-apiserver and
kube-controller-manager, as the tests do.
"""

import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
from report import show

import shardwell as sw
from support.faults import Durable
from support.kubernetes import control_plane

KEYS, DIM, ROUNDS, SECONDS = 2_000_000, 16, 3, 4
STEPS_UNTIL_REUSE = 500  # with those before, they fill a shard's first two log files
SPEC = sw.SparseSpec("t", DIM, sw.RowWiseAdaGrad())
rng = np.random.default_rng(0)
GRADS = rng.standard_normal((4096 * 26, DIM), "f4")


def filled(ps, keys=KEYS):
    table = ps.create_table(SPEC)
    for start in range(0, keys, 100_000):
        table.push(np.arange(start, start + 100_000), GRADS[:100_000])
    return table


def ids_per_second(table):
    batches, steps, start = rng.integers(KEYS, size=(16, len(GRADS))), 0, time.perf_counter()
    while time.perf_counter() - start < SECONDS:
        table.pull(keys := batches[steps % len(batches)])
        table.push(keys, GRADS)
        steps += 1
    return steps * len(GRADS) / (time.perf_counter() - start)


def compare(tables, phase):
    rates = {name: [] for name in tables}
    for _ in range(ROUNDS):
        for name, table in tables.items():
            rates[name].append(ids_per_second(table))
            time.sleep(2)  # for its last sync
    for name, own in rates.items():
        show(f"{phase}, {name} beside memory", *np.divide([own, rates["memory"]], 1e6), "M ids/s")


def steps_per_second(tables, keys):
    """Each table handle pulls and pushes this many keys a step, in a thread of its own."""
    batches, end = rng.integers(KEYS, size=(16, keys)), time.perf_counter() + 1

    def train(table):
        steps = 0
        while time.perf_counter() < end:
            table.pull(batch := batches[steps % len(batches)])
            table.push(batch, GRADS[:keys])
            steps += 1
        return steps

    with ThreadPoolExecutor(len(tables)) as pool:
        return sum(pool.map(train, tables)) / (time.perf_counter() - end + 1)


def sync_costs(root):
    with ExitStack() as stack:
        handles = {}
        for name in ("memory", "second", "always"):
            flags = ["--threads=1", *([] if name == "memory" else [f"--fsync={name}"])]
            options = {"flags": flags, "has_log": name != "memory", "has_wires": False}
            urls = stack.enter_context(Durable(root / name, **options)).urls
            clients = [stack.enter_context(sw.connect_sync(urls)) for _ in range(8)]
            handles[name] = [filled(clients[0]), *(ps.table("t") for ps in clients[1:])]
        for keys, trainers in ((50, 1), (50, 8), (512 * 26, 1), (4096 * 26, 1)):
            rates = {name: [] for name in handles}
            for _ in range(ROUNDS):
                for name, tables in handles.items():
                    rates[name].append(steps_per_second(tables[:trainers], keys))
                    time.sleep(1.2 if name == "second" else 0)  # for its last sync
            for name in ("second", "always"):
                what = f"{keys} keys, {trainers} trainers, --fsync {name} beside memory"
                show(what, rates[name], rates["memory"], "steps/s")


def costs(root, plane):
    with ExitStack() as stack:
        # One thread each, as `shardwell up` gives two shards on two cores.
        options = {"flags": ["--threads=1"], "has_wires": False}
        clusters = {
            "memory": Durable(root / "memory", has_log=False, **options),
            "log": Durable(root / "log", **options),
            "log and backup": Durable(root / "backup", 2, plane.environment, **options),
        }
        tables = {}
        for name, cluster in clusters.items():
            stack.enter_context(cluster)
            tables[name] = filled(stack.enter_context(sw.connect_sync(cluster.urls)))
        compare(tables, "in new log files")
        for table in list(tables.values())[1:]:
            for keys in rng.integers(KEYS, size=(STEPS_UNTIL_REUSE, len(GRADS)), dtype="u4"):
                table.push(keys, GRADS)
        compare(tables, "in reused log files")
        pauses("log", clusters["log"], tables["log"], [signal.SIGKILL])
        signals = [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM]
        pauses("failover", clusters["log and backup"], tables["log and backup"], signals)


def longest_wait(table, during, keys=100):
    """Of a trainer's pulls and pushes."""
    waits, thread = [], threading.Thread(target=during)
    thread.start()
    while thread.is_alive():
        some = rng.integers(KEYS, size=keys)
        for call in (lambda k: table.pull(k), lambda k: table.push(k, GRADS[:keys])):
            start = time.perf_counter()
            call(some)
            waits.append(time.perf_counter() - start)
    return max(waits)


def pauses(what, cluster, table, signals):
    for number in signals:
        longest = []
        for _ in range(ROUNDS):
            place = cluster.with_role(0, "primary" if cluster.environment else "single")

            def strike(place=place, number=number):
                time.sleep(0.5)
                cluster.processes[place].send_signal(number)
                time.sleep(1 if cluster.environment else 0)
                if not cluster.environment:
                    cluster.restart(place)
                time.sleep(0.5)

            longest.append(longest_wait(table, strike))
            if cluster.environment:
                cluster.restart(place)
            cluster.wait_until_whole()
        print(f"{what} after {number.name}: {min(longest):.2f} to {max(longest):.2f} s")


def save_under_load(root):
    with (
        Durable(root / "save", has_log=False, has_wires=False) as cluster,
        sw.connect_sync(cluster.urls) as ps,
    ):
        table, shard = filled(ps, 10 * KEYS), psutil.Process(cluster.processes[0, 0].pid)
        usual = longest_wait(table, lambda: time.sleep(3), 512 * 26)
        before, sizes = shard.memory_info().rss, []

        def save():
            saving = threading.Thread(target=ps.save, args=["big"])
            saving.start()
            while saving.is_alive():
                sizes.append(shard.memory_info().rss)
                time.sleep(0.02)

        longest = longest_wait(table, save, 512 * 26)
        growth = max(sizes) / before - 1
        print(
            f"a save: longest request {1000 * longest:.0f} ms ({1000 * usual:.0f} without), "
            f"memory +{growth:.0%}"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sync_costs(Path(folder, "syncs"))
        if sys.argv[1:] == ["syncs"]:
            sys.exit()
        save_under_load(Path(folder))
        with control_plane(Path(folder)) as plane:
            costs(Path(folder), plane)
