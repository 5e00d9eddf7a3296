"""Trains on spilling shards through resizes, releases, huge requests, slow callers and kills.

The seed decides every request and the order of the disturbances, but not their timing.
"""

import itertools
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

import httpx
import numpy as np

import shardwell as sw
from shardwell.protocol.limits import (
    FRAME_BYTES_MAX,
    FRAME_HEADER_BYTES_MAX,
    JSON_BYTES_MAX,
    KEYS_PER_REQUEST_MAX,
)
from support.crowds import Crowd, head, metric, post
from support.faults import Durable
from support.shards import Shards, http, peak_bytes, wait_for
from support.wire import FRAME, frame

DEADLINE_S = 120
TRAINED = sw.SparseSpec("trained", 16, sw.Adam(0.05))
WIDE = sw.SparseSpec("wide", 254, sw.SGD(0.1))  # a key and its row take 1 KiB
NARROW = sw.SparseSpec("narrow", 1, sw.AdaGrad(0.1))
REQUEST_BYTES_MAX = FRAME_BYTES_MAX - FRAME_HEADER_BYTES_MAX
WIDE_KEYS_MAX = REQUEST_BYTES_MAX >> 10  # in one push
ON_ONE_SHARD = 6  # keys this far apart are on one shard, of two or of three
SERVER = "serving"


@dataclass(frozen=True)
class SoakSettings:
    seconds: float = 600
    seed: int = 0
    memory_bytes: int = 1 << 30  # of each shard
    wide_rows: int = 1_500_000  # more than three shards hold in memory
    pause_s: float = 10  # about the time between two disturbances of one kind
    flags: tuple = ()


@dataclass
class SoakReport:
    done: Counter = field(default_factory=Counter)
    peak_bytes: Counter = field(default_factory=Counter)  # by process, over all its restarts
    longest_step_s: float = 0
    broken: list = field(default_factory=list)  # the promises that did not hold


def train_step(table, seed, step):
    """Each gradient depends on what was pulled, so any lost or doubled write shows in the bits."""
    keys = np.random.default_rng([seed, step]).zipf(1.05, 2000) % 500_000
    table.push(keys, table.pull(keys) - keys[:, None] % 3)


def huge_step(ps, settings, step):
    """A pull and a push at the limit of bytes, or in every fourth step at the limit of keys."""
    rng = np.random.default_rng([settings.seed, step, 1])
    name, count = (
        (NARROW.name, KEYS_PER_REQUEST_MAX) if step % 4 == 1 else (WIDE.name, WIDE_KEYS_MAX)
    )
    first = rng.integers(max(1, settings.wide_rows - ON_ONE_SHARD * count))
    keys = first + ON_ONE_SHARD * np.arange(count)
    table = ps.table(name)
    written = slice(settings.wide_rows)  # all, except in a soak that is too short to move them
    table.push(keys[written], table.pull(keys)[written] - step % 5)


def create_tables(ps, settings):
    *_, wide = map(ps.create_table, (TRAINED, NARROW, WIDE))
    for keys in np.array_split(np.arange(settings.wide_rows), 1 + settings.wide_rows // 20_000):
        wide.set(keys, np.broadcast_to(np.float32(keys[:, None] % 7), (keys.size, WIDE.dim)))


def common_rows(ps):
    return ps.table(TRAINED.name).pull(np.arange(20_000))


def digests(ps):
    return {name: ps.table(name).digest() for name in ps.tables()}


class Soak:
    """Each of the methods in `run` is one party, on a thread of its own."""

    def __init__(self, cluster, server, settings):
        self.cluster, self.server, self.settings = cluster, server, settings
        self.report, self.is_over = SoakReport(), threading.Event()
        self.last_release, self.kills_begun = None, 0
        self.restarting, self.time_is_up = threading.Lock(), threading.Event()

    def run(self):
        with self.connect() as ps:
            create_tables(ps, self.settings)
            self.last_release = ps.publish(ps.save("first", tables=[TRAINED.name]).name).name
        wait_for(self.served, DEADLINE_S, 0.2)
        parties = [self.train, self.send_huge, self.scan, self.look_up]
        parties += self.release, self.resize, self.crowd, self.kill
        with ThreadPoolExecutor(len(parties)) as pool:
            jobs = {
                party.__name__: pool.submit(party, random.Random(f"{self.settings.seed} {number}"))
                for number, party in enumerate(parties)
            }
            try:
                self.watch(jobs.values())
            finally:
                self.time_is_up.set()
                self.is_over.set()
        failed = {name: job.exception() for name, job in jobs.items() if job.exception()}
        self.report.broken += [f"{name} saw {error!r}" for name, error in failed.items()]
        if not self.report.broken:
            self.check_rows()
        self.check_peaks()
        return self.report

    def watch(self, jobs):
        """Return on a failure, or once the time is up and there has been a kill.

        The first kill follows the first resize. If that is late, only training goes on meanwhile.
        """
        ends_at = time.monotonic() + self.settings.seconds
        while not (self.time_is_up.is_set() and self.report.done["kills"]):
            time.sleep(0.5)
            self.record_peaks()
            if self.report.broken or any(job.done() and job.exception() for job in jobs):
                return
            if time.monotonic() > ends_at:
                self.time_is_up.set()

    def connect(self, **options):
        return sw.connect_sync(self.cluster.urls[0], deadline_s=DEADLINE_S, **options)

    def rounds(self, rng, pause_s, until=None):
        """Count until the time is up, with random pauses. There is always a first round."""
        for number in itertools.count():
            yield number
            if (until or self.time_is_up).wait(rng.uniform(0, 2 * pause_s)):
                return

    def train(self, rng):
        report = self.report
        with self.connect() as ps:
            table = ps.table(TRAINED.name)
            for step in self.rounds(rng, 0.01, until=self.is_over):
                began = time.monotonic()
                train_step(table, self.settings.seed, step)
                report.longest_step_s = max(report.longest_step_s, time.monotonic() - began)
                report.done["steps"] += 1

    def release(self, rng):
        with self.connect() as ps:
            for number in self.rounds(rng, self.settings.pause_s):
                base = self.last_release if number % 4 else None
                name = ps.save(f"release-{number}", tables=[TRAINED.name], base=base).name
                ps.publish(name)
                self.last_release = name
                self.report.done["releases"] += 1

    def send_huge(self, rng):
        with self.connect(request_bytes_max=REQUEST_BYTES_MAX) as ps:
            for step in self.rounds(rng, self.settings.pause_s / 4):
                huge_step(ps, self.settings, step)
                self.report.done["huge steps"] += 1

    def scan(self, rng):
        with self.connect() as ps:
            for _ in self.rounds(rng, self.settings.pause_s):
                pages = itertools.islice(ps.table(WIDE.name).scan(), 8)
                self.report.done["scanned pages"] += sum(1 for _ in pages)

    def look_up(self, rng):
        """Read the served release, and send the largest lookups to the training shards."""
        row_bytes = 4 * WIDE.dim + 1  # with its `found` flag
        as_json = {"json": {"keys": list(range(JSON_BYTES_MAX // row_bytes))}}
        keys = np.arange(FRAME_BYTES_MAX // row_bytes, dtype="u8")
        as_frame = {"content": frame(keys=keys), "headers": FRAME}
        with sw.connect_sync(self.server.url, deadline_s=DEADLINE_S) as served:
            for number in self.rounds(rng, self.settings.pause_s / 4):
                common_rows(served)
                url = f"{rng.choice(self.cluster.urls)}/v1/tables/{WIDE.name}/lookup"
                # Plain HTTP does not retry, so a kill may cut it off. It must never get a 500.
                with suppress(httpx.TransportError):
                    answer = http.post(url, **(as_frame if number % 2 else as_json))
                    assert answer.status_code in (200, 409, 502, 503), answer.text
                    self.report.done["huge lookups"] += answer.is_success

    def resize(self, rng):
        with self.connect() as ps:
            for _ in self.rounds(rng, 2 * self.settings.pause_s):
                count, kills, was_whole = 5 - len(ps.shards()), self.kills_begun, self.is_whole()
                try:
                    ps.resize(self.cluster.all_urls[:count])
                    self.report.done["resizes"] += 1
                except sw.ShardwellError as error:  # a kill aborts a resize, which changes nothing
                    if was_whole and kills == self.kills_begun:
                        raise
                    if error.code not in ("resize_failed", "resize_refused"):
                        raise
                    self.report.done["resizes that failed"] += 1

    def crowd(self, rng):
        pull, push = (f"/v1/tables/{WIDE.name}/{verb}" for verb in ("pull", "push"))
        for _ in self.rounds(rng, self.settings.pause_s / 4):
            shard = rng.randrange(2)
            kinds = {
                "unread answers": (post(pull, frame(keys=np.full(60_000, shard, "u8"))), 10),
                "stalled uploads": (head(push, 8 << 20) + bytes(1 << 20), 100),
                "refused uploads": (head("/v1/nothing", 1 << 20) + bytes(1000), 1000),
                "idle connections": (b"", 1000),
            }
            data, count = kinds[kind := rng.choice(list(kinds))]
            with Crowd(self.cluster.ports[shard, 0][1]) as crowd, suppress(ConnectionError):
                crowd.stall(data, count)
                self.report.done[kind] += count
                self.time_is_up.wait(rng.uniform(0, self.settings.pause_s))

    def kill(self, rng):
        """Kill a process now and then. Half of the kills let a resize end first."""
        for _ in self.rounds(rng, 2 * self.settings.pause_s):
            resizes = self.resizes_tried() if self.kills_begun else 0
            if rng.random() < 0.5 or not self.kills_begun:
                wait_for(lambda n=resizes: self.resizes_tried() > n or self.is_over.is_set(), 3600)
            self.record_peaks()
            with self.restarting:
                self.kills_begun += 1
                if (victim := rng.choice([*self.cluster.places, SERVER])) == SERVER:
                    self.server.restart(0)
                else:
                    self.cluster.restart(victim)
            self.cluster.wait_until_whole()
            self.report.done["kills"] += 1

    def is_whole(self):
        return self.kills_begun == self.report.done["kills"]

    def resizes_tried(self):
        return self.report.done["resizes"] + self.report.done["resizes that failed"]

    def served(self):
        with suppress(httpx.TransportError):
            return http.get(f"{self.server.url}/v1/standing").json().get("version")

    def record_peaks(self):
        with self.restarting:
            processes = {f"shard {n}": each for (n, _), each in self.cluster.processes.items()}
            for name, process in (processes | {SERVER: self.server.processes[0]}).items():
                if (status := process.poll()) is None:
                    self.report.peak_bytes |= Counter({name: peak_bytes(process)})
                else:
                    self.report.broken.append(f"{name} ended by itself, with status {status}")

    def check_peaks(self):
        self.record_peaks()
        for name, size_bytes in self.report.peak_bytes.items():
            if size_bytes > self.settings.memory_bytes:
                self.report.broken.append(f"{name} took {size_bytes >> 20} MiB")

    def check_rows(self):
        """Compare the cluster with an undisturbed run, and the served rows with their release."""
        report, settings, last = self.report, self.settings, self.last_release
        report.done["rows on disk"] = int(metric(self.cluster.urls[0], "spill_rows_on_disk"))
        with self.connect() as ps:
            found = digests(ps)
        with sw.connect_sync("local", checkpoints=self.server.store) as ps:
            create_tables(ps, settings)
            table = ps.table(TRAINED.name)
            for step in range(report.done["steps"]):
                train_step(table, settings.seed, step)
            for step in range(report.done["huge steps"]):
                huge_step(ps, settings, step)
            if found != (expected := digests(ps)):
                report.broken.append(f"the digests are {found}, and undisturbed {expected}")
            ps.load(last)
            released_rows = common_rows(ps)
        wait_for(lambda: self.served() == last, DEADLINE_S, 0.2)
        with sw.connect_sync(self.server.url) as served:
            if not np.array_equal(common_rows(served), released_rows):
                report.broken.append(f"the served rows are not those of {last}")


def soak(folder, settings):
    flags = ["--spill", f"--max-memory={settings.memory_bytes}", f"--deadline={DEADLINE_S}"]
    flags += settings.flags
    serving = [*flags, "--read-only", "--channel=prod", f"--data-dir={folder}/served"]
    with (
        Durable(folder, 2, flags=flags, spares=1, has_wires=False) as cluster,
        Shards(1, folder / "store", serving) as server,
    ):
        return Soak(cluster, server, settings).run()
