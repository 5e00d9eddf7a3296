"""Real replicas and a trainer, each in its own network namespace, while packets are dropped."""

import asyncio
import itertools
import socket
import time
from contextlib import ExitStack, closing
from urllib.parse import urlsplit

import httpx
import numpy as np
import pytest

import shardwell as sw
from support.faults import Wire
from support.groups import new_name
from support.hosts import hosts
from support.shards import Forked, http, wait_for

pytestmark = pytest.mark.slow
PORT = 8470
COUNTED = {"counts": sw.Counts(0.9, max_idle=2), "admission": sw.AdmitByCount(2)}
SPECS = [
    sw.SparseSpec("half", 8, sw.AdaGrad(0.1), dtype="float16"),
    sw.SparseSpec("counted", 8, sw.Adam(0.05), **COUNTED),
    sw.SparseSpec("both", 5, sw.SGD(0.05), dtype="bfloat16", **COUNTED),
]


async def train(target, keeps_on, pause_s=0):
    """Each gradient depends on what was pulled, so any lost or doubled write shows in the bits."""
    async with sw.connect(target, deadline_s=120) as ps:
        tables = [await ps.create_table(spec) for spec in SPECS]
        dense = await ps.create_table(sw.DenseSpec("dense", (300,), sw.AdaGrad(0.1)))
        for step in itertools.takewhile(keeps_on, itertools.count()):
            keys = np.random.default_rng(step).zipf(1.1, 400) % 3000
            pulled = await ps.pull({table.name: keys for table in tables})
            await ps.push({n: (keys, rows - keys[:, None] % 3) for n, rows in pulled.items()})
            await dense.push(await dense.pull() - step % 5)
            if step % 25 == 24:
                await tables[1 + step % 2].shrink()
            await asyncio.sleep(pause_s)
        return [await table.digest() for table in (*tables, dense)]


class Cluster:
    """Two shards of two replicas. Each reaches the API server through a relay on its loopback."""

    def __init__(self, stack, plane, folder):
        self.trainer, self.observer, *replicas = stack.enter_context(hosts(6))
        self.pairs, self.api_port = [replicas[:2], replicas[2:]], urlsplit(plane.url).port
        self.urls = ["|".join(f"http://{h.address}:{PORT}" for h in pair) for pair in self.pairs]
        flags = [f"--peers={','.join(self.urls)}", f"--lease={new_name()}", "--lease-seconds=2"]
        flags += [f"--port={PORT}", "--snapshot-after=1MB", "--log-level=error", "--deadline=120"]
        flags.append("--no-auth")
        for number, host in enumerate(replicas):
            listener = host.submit(socket.create_server, ("127.0.0.1", self.api_port)).result()
            stack.enter_context(closing(Wire(None, self.api_port, listener)))
            identity = [
                f"--shard={number // 2}",
                f"--replica={number % 2}",
                f"--host={host.address}",
            ]
            command = ["serve", *flags, *identity, f"--data-dir={folder}/{number}"]
            process = Forked(command, plane.environment, code=host.shardwell)
            stack.callback(process.wait)
            stack.callback(process.kill)

    def standing(self, host):
        try:
            url = f"http://{host.address}:{PORT}/v1/standing"
            return self.observer.submit(http.get, url).result().json()
        except httpx.TransportError:
            return {}

    def once_whole(self, shard):
        """Return a shard's primary, its backup, and its term."""

        def roles():
            standings = {host: self.standing(host) for host in self.pairs[shard]}
            by_role = {
                status["role"]: host for host, status in standings.items() if status.get("in_step")
            }
            if len(by_role) == 2:
                return by_role["primary"], by_role["backup"], standings[by_role["primary"]]["term"]
            return None

        return wait_for(roles, pause_s=0.2)

    def faults(self, primary, backup):
        """Return each fault's packet filters by host, and whether the backup must take over."""
        trainer, no_api = self.trainer, f"-i lo -p tcp --dport {self.api_port}"
        one_in_ten = "-i eth0 -m statistic --mode random --probability 0.1"

        def one_way(source, target):
            return [(target, f"-s {source.address}")]

        def two_way(first, second):
            return one_way(first, second) + one_way(second, first)

        return {
            "the primary is cut off": ([(primary, f"! -s {self.observer.address}")], True),
            "it serves on, but for its Lease and backup": (
                [(primary, no_api), *one_way(backup, primary)],
                True,
            ),
            "the replicas are apart": (two_way(primary, backup), False),
            "the backup hears nothing": (one_way(primary, backup), False),
            "the trainer hears nothing": (one_way(primary, trainer), False),
            "the trainer is apart": (two_way(primary, trainer), False),
            "packets are lost": (
                [(host, one_in_ten) for host in (primary, backup, trainer)],
                False,
            ),
        }


def test_training_through_partitions_ends_on_the_bits_of_an_undisturbed_run(shared_plane, tmp_path):
    steps, is_over = [], False
    with ExitStack() as stack:
        cluster = Cluster(stack, shared_plane, tmp_path)
        names = list(cluster.faults(*cluster.once_whole(0)[:2]))
        cluster.once_whole(1)
        work = train(cluster.urls, lambda step: not is_over and not steps.append(step), 0.02)
        training = cluster.trainer.submit(asyncio.run, work)
        try:
            # Shard 0 is also the coordinator, so both shards get the faults that replace a primary.
            for name, shard in [*zip(names, itertools.cycle([0, 1])), (names[0], 1), (names[1], 0)]:
                primary, backup, term = cluster.once_whole(shard)
                wait_for(lambda seen=len(steps): len(steps) > seen + 2 or training.done())  # noqa: B008
                drops, fails_over = cluster.faults(primary, backup)[name]
                with ExitStack() as fault:
                    counts = [fault.enter_context(host.dropping(match)) for host, match in drops]
                    if fails_over:
                        wait_for(lambda b=backup, t=term: cluster.standing(b)["term"] > t)
                    time.sleep(3)
                assert training.done() or sum(itertools.chain(*counts)) > 0, name
        finally:
            is_over = True
            digests = training.result()
    assert digests == asyncio.run(train("local", lambda step: step < len(steps)))
