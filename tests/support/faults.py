"""Trains while faults strike at seeded random moments, and compares with a run that had none.

    PYTHONPATH=tests python -m support.faults FAULTS [SEED]

runs that many, half of them on lone shards with a log and half on replicas, and prints the totals.
"""

import asyncio
import itertools
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

import shardwell as sw
from support.groups import new_name
from support.shards import Forked, free_ports, http, status_of, wait_for

KEYS = 3000
SPECS = [
    sw.SparseSpec(
        "adam", 8, sw.Adam(0.05), counts=sw.Counts(0.9, max_idle=2), admission=sw.AdmitByCount(2)
    ),
    sw.DenseSpec("dense", (300,), sw.AdaGrad(0.1)),
]
TOTALS = sw.SparseSpec("totals", 1, sw.Sum(), sw.Zeros())


class Wire:
    """A TCP relay in front of a port, which can be cut or made to lose replies."""

    def __init__(self, port, target, listener=None):
        self.fault = None  # "cut" or "lose replies"
        self._loop = asyncio.new_event_loop()
        self._tasks = set()
        self._target = target
        self._server = self._loop.run_until_complete(
            asyncio.start_server(self._serve, sock=listener)
            if listener
            else asyncio.start_server(self._serve, "127.0.0.1", port)
        )
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    async def _serve(self, reader, writer):
        async def relay(source, sink, is_reply):
            while (data := await source.read(1 << 18)) and self.fault != "cut":
                if is_reply and self.fault:
                    return
                sink.write(data)
                await sink.drain()

        self._tasks.add(asyncio.current_task())
        far, relays = None, []
        with suppress(OSError, asyncio.CancelledError):
            back, far = await asyncio.open_connection("127.0.0.1", self._target)
            relays = [
                asyncio.create_task(relay(*each))
                for each in ((reader, far, False), (back, writer, True))
            ]
            await asyncio.wait(relays, return_when=asyncio.FIRST_COMPLETED)
        for each in filter(None, (writer, far)):
            each.transport.abort()
        for each in relays:
            each.cancel()
        await asyncio.gather(*relays, return_exceptions=True)
        self._tasks.discard(asyncio.current_task())

    def close(self):
        async def finish():
            self._server.close()
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            await asyncio.sleep(0)

        asyncio.run_coroutine_threadsafe(finish(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


class Durable:
    """Shards with data folders, each behind a Wire. With a control plane, two replicas each."""

    def __init__(
        self,
        folder,
        shards=2,
        environment=None,
        flags=(),
        *,
        spares=0,
        has_log=True,
        has_wires=True,
    ):
        self.folder, self.environment = folder, environment
        self.shards, replicas = shards, 2 if environment else 1
        self.places = list(itertools.product(range(shards + spares), range(replicas)))
        self.ports = {
            place: free_ports(2) if has_wires else free_ports(1) * 2 for place in self.places
        }
        self.wires = {place: Wire(*ports) for place, ports in self.ports.items() if has_wires}
        self._has_log = has_log
        urls = [
            [f"http://127.0.0.1:{p[0]}" for (s, _), p in self.ports.items() if s == n]
            for n in range(shards + spares)
        ]
        self.all_urls = list(map("|".join, urls))
        self.urls = self.all_urls[:shards]
        self.flags = ["--log-level=error", f"--checkpoints={folder}/store", *flags]
        self.flags += [f"--lease={new_name()}"] if environment else []
        self.processes = {}
        for place in self.places:
            self.start(place)
        self.wait_until_whole()

    def start(self, place):
        own = [f"--shard={place[0]}", f"--replica={place[1]}", f"--port={self.ports[place][1]}"]
        own += [f"--data-dir={self.data(place)}"] if self._has_log else ["--in-memory"]
        peers = ",".join(self.all_urls[: max(self.shards, place[0] + 1)])
        command = ["serve", f"--shards={self.shards}", f"--peers={peers}", *self.flags, *own]
        self.processes[place] = Forked(command, self.environment)

    def data(self, place):
        return self.folder / "data-{}-{}".format(*place)

    def direct(self, place):
        return f"http://127.0.0.1:{self.ports[place][1]}"

    def stop(self, place, number=signal.SIGKILL):
        self.processes[place].send_signal(number)
        self.processes[place].wait()

    def restart(self, *places):
        for place in places or self.places:
            self.stop(place)
        for place in places or self.places:
            self.start(place)

    def standing(self, place):
        return http.get(f"{self.direct(place)}/v1/standing").json()

    def with_role(self, shard, role):
        return next(
            each
            for each in self.places
            if each[0] == shard and self.standing(each).get("role") == role
        )

    def wait_until_whole(self):
        def is_whole():
            assert all(each.poll() is None for each in self.processes.values()), "a shard has ended"
            if any(status_of(f"{self.direct(place)}/readyz") != 200 for place in self.places):
                return False
            standings = list(map(self.standing, self.places))
            primaries = sum(each["role"] == "primary" for each in standings)
            return not self.environment or (
                primaries == len(self.all_urls) and all(each["in_step"] for each in standings)
            )

        wait_for(is_whole, pause_s=0.05)

    def inject(self, rng):
        place, kind = (
            rng.choice(self.places),
            rng.choice(["kill", "kill", "pause", "cut", "lose replies", "term"]),
        )
        # Now and then it outlasts a Lease.
        seconds = (
            rng.uniform(2, 4) if self.environment and rng.random() < 0.25 else rng.uniform(0, 0.3)
        )
        if kind in ("kill", "term"):
            self.stop(place, signal.SIGKILL if kind == "kill" else signal.SIGTERM)
            time.sleep(seconds)
            self.start(place)
        elif kind == "pause":
            self.processes[place].send_signal(signal.SIGSTOP)
            time.sleep(seconds)
            self.processes[place].send_signal(signal.SIGCONT)
        else:
            self.wires[place].fault = kind
            time.sleep(seconds)
            self.wires[place].fault = None
        return kind

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for place in self.places:
            self.stop(place)
        for wire in self.wires.values():
            wire.close()


def sequential(ps, keeps_on, saves):
    """Each gradient depends on what was pulled, so any lost or doubled write shows in the bits."""
    sparse, dense = map(ps.create_table, SPECS)
    for step in itertools.takewhile(keeps_on, itertools.count()):
        keys = np.random.default_rng(step).zipf(1.1, 400) % KEYS
        sparse.push(keys, sparse.pull(keys) - keys[:, None] % 3)
        dense.push(dense.pull() - step % 5)
        if step % 7 == 0:
            sparse.delete(keys[:9])
        if step % 25 == 0:
            sparse.shrink()
        if step % 10 == 0 and saves:
            ps.save("live", tables=["adam", "dense"], base="live" if step else None)
        if step % 100 == 0 and saves:
            ps.load("live")
    return sparse.digest(), dense.digest()


def in_lockstep(target, rank, group, keeps_on):
    with sw.connect_sync(target, deadline_s=60) as ps, sw.SyncMember(ps, group, rank, 2) as member:
        with member.communicator("sync") as communicator:
            table = communicator.create_table(sw.SparseSpec("shared", 4, sw.AdaGrad(0.1)))
            for step in itertools.count():
                if step % 5 == 0 and member.sum(keeps_on(step)) < 2:
                    break
                keys = np.random.default_rng([rank, step]).integers(KEYS, size=100)
                table.push(keys, table.pull(keys) - rank)
                communicator.step()
            communicator.barrier()
        return step, table.table.digest()


def add_ones(target, rank, keeps_on):
    with sw.connect_sync(target, deadline_s=60) as ps:
        table, added = ps.create_table(TOTALS), np.zeros(KEYS)
        for step in itertools.takewhile(keeps_on, itertools.count()):
            keys = np.random.default_rng([rank, step]).integers(KEYS, size=50)
            table.push(keys, np.ones((50, 1)))
            np.add.at(added, keys, 1)
            time.sleep(0.01)
        return added


class Outcome(NamedTuple):
    lost: int
    doubled: int
    has_equal_bits: bool
    longest_pause_s: float
    injected: Counter


def run_faults(cluster, faults, seed):
    rng, over, times, injected = random.Random(seed), threading.Event(), [], Counter()
    adders_times = []

    def timed(record):
        return lambda _: record.append(time.monotonic()) or not over.is_set()

    with sw.connect_sync(cluster.urls, deadline_s=60) as ps, ThreadPoolExecutor(5) as pool:
        group = new_name()
        jobs = [pool.submit(sequential, ps, timed(times), True)]
        jobs += [
            pool.submit(in_lockstep, cluster.urls, n, group, lambda _: not over.is_set())
            for n in range(2)
        ]
        jobs += [
            pool.submit(add_ones, cluster.urls, n, timed([] if n else adders_times))
            for n in range(2)
        ]
        try:
            while injected.total() < faults and not any(job.done() for job in jobs):
                if rng.random() < 0.6:  # else it may strike during a recovery or a catch-up
                    cluster.wait_until_whole()
                    seen = len(times)
                    wait_for(lambda seen=seen: len(times) > seen + 1 or jobs[0].done())
                time.sleep(rng.uniform(0, 0.3))
                injected[cluster.inject(rng)] += 1
        finally:
            over.set()
        digests, (steps, shared), _, *added = (job.result() for job in jobs)
        gaps = ps.table("totals").pull(range(KEYS))[:, 0] - sum(added)
    with sw.connect_sync("local") as ps:
        is_equal = digests == sequential(ps, lambda step: step < len(times) - 1, False)
        is_equal &= shared == lockstep_alone(ps, steps)
    lost, doubled = int(-gaps[gaps < 0].sum()), int(gaps[gaps > 0].sum())
    return Outcome(lost, doubled, is_equal, float(np.diff(adders_times).max()), injected)


def lockstep_alone(ps, steps):
    """The digest that `in_lockstep` must end with."""
    table = ps.create_table(sw.SparseSpec("shared", 4, sw.AdaGrad(0.1)))
    for step in range(steps):
        keys = [np.random.default_rng([rank, step]).integers(KEYS, size=100) for rank in range(2)]
        merged = [_summed(own, table.pull(own) - rank) for rank, own in enumerate(keys)]
        table.push(*map(np.concatenate, zip(*merged, strict=True)))
    return table.digest()


def _summed(keys, grads):
    distinct, places = np.unique(keys, return_inverse=True)
    np.add.at(totals := np.zeros((distinct.size, grads.shape[1]), "f4"), places, grads)
    return distinct, totals


if __name__ == "__main__":
    from support.kubernetes import control_plane

    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        plane = stack.enter_context(control_plane(root))
        for name, environment in (("log", None), ("replicas", plane.environment)):
            with Durable(
                root / name, 2, environment, ["--snapshot-after=1MB", "--lease-seconds=2"]
            ) as cluster:
                found = run_faults(
                    cluster, int(sys.argv[1]) // 2, int(sys.argv[2]) if sys.argv[2:] else 0
                )
            print(f"{name}: {found}", flush=True)
