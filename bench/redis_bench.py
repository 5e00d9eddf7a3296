"""Redis as a parameter server: MGET, RowWiseAdaGrad in the trainer, then MSET.

It gets every help: no persistence, Shardwell's routing, the better of two and eight steps in
flight, and commands built and read as whole arrays, so that no client library loops over keys.
Overlapped steps may lose updates to each other, which a real server's would not.
"""

import itertools
import socket
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
import psutil

from shardwell.protocol.layout import ShardLayout
from shardwell.protocol.plans import PlannedTable, plan_of
from shardwell.runtime import buffers
from shardwell.tables import routing


@contextmanager
def servers(count):
    with ExitStack() as stack:
        folder, ports = stack.enter_context(tempfile.TemporaryDirectory()), []
        for _ in range(count):
            with socket.create_server(("127.0.0.1", 0)) as probe:
                ports.append(probe.getsockname()[1])
            flags = ["--bind", "127.0.0.1", "--port", str(ports[-1]), "--save", "", "--dir", folder]
            process = subprocess.Popen(["redis-server", *flags], stdout=subprocess.PIPE, text=True)
            stack.enter_context(process)
            stack.callback(process.kill)
            next(line for line in process.stdout if "Ready to accept" in line)
        yield ports


def bulk_strings(rows):
    """Each row of an array as a RESP bulk string."""
    body = rows.view(np.uint8).reshape(len(rows), -1)
    head, end = (np.frombuffer(each, np.uint8) for each in (b"$%d\r\n" % body.shape[1], b"\r\n"))
    return np.hstack([np.tile(head, (len(rows), 1)), body, np.tile(end, (len(rows), 1))])


class Trainer:
    def __init__(self, stack, ports, dim):
        self.links = [
            stack.enter_context(socket.create_connection(("127.0.0.1", p))) for p in ports
        ]
        for link in self.links:
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.dim = dim
        self.plan, self.layout = (
            plan_of((PlannedTable("t", None, dim),)),
            ShardLayout.of_size(len(ports)),
        )

    def route(self, keys):
        """The routing, and each shard's run of its keys."""
        routes = routing.route(self.plan, np.array([keys.size]), keys.reshape(-1), self.layout)
        edges = itertools.pairwise(key for key, _ in routes.edges)
        return routes, [slice(*each) for each in edges]

    def get(self, keys, runs):
        for link, run in zip(self.links, runs, strict=True):
            names = bulk_strings(keys[run])
            link.sendall(b"*%d\r\n$4\r\nMGET\r\n" % (len(names) + 1) + names.tobytes())
        size, rows = 4 * (self.dim + 1), np.empty((keys.size, self.dim + 1), np.float32)
        for shard, run in enumerate(runs):
            count, start = run.stop - run.start, len(b"$%d\r\n" % size)
            assert self.receive(shard, len(head := b"*%d\r\n" % count)).tobytes() == head
            answer = self.receive(shard, count * (start + size + 2)).reshape(count, -1)
            rows[run].view(np.uint8)[:] = answer[:, start:-2]
        return rows

    def set(self, keys, runs, rows):
        for link, run in zip(self.links, runs, strict=True):
            pairs = np.hstack([bulk_strings(keys[run]), bulk_strings(rows[run])])
            link.sendall(b"*%d\r\n$4\r\nMSET\r\n" % (2 * len(pairs) + 1))
            link.sendall(pairs.data)
        for shard in range(len(runs)):
            assert self.receive(shard, 5).tobytes() == b"+OK\r\n"

    def receive(self, shard, size):
        answer = np.empty(size, np.uint8)
        assert self.links[shard].recv_into(answer.data, size, socket.MSG_WAITALL) == size
        return answer

    def step(self, keys, grads):
        routes, runs = self.route(keys)
        rows, pulled = self.get(routes.keys, runs), buffers.flat(grads.size, np.float32)
        routes.scatter_rows(rows[:, :-1].flatten(), routing.runs_of([pulled.reshape(grads.shape)]))
        summed = routes.combine(routing.runs_of([grads]), add=True)[0].reshape(-1, self.dim)
        rows[:, -1] += np.einsum("ij,ij->i", summed, summed) / self.dim
        rows[:, :-1] -= summed * (0.05 / (np.sqrt(rows[:, -1:]) + 1e-10))
        self.set(routes.keys, runs, rows)


def measure(keys, batches, dim, seconds):
    """Ids a second, and resident bytes per row."""
    grads = np.random.default_rng(0).standard_normal((batches[0].size, dim), np.float32) / 1000

    def run(trainer, own):
        start, steps = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < seconds / 2:
            trainer.step(own[steps % len(own)], grads)
            steps += 1
        return steps * own[0].size / elapsed

    def resident_bytes():
        children = psutil.Process().children()
        return sum(each.memory_info().rss for each in children if each.name() == "redis-server")

    with servers(2) as ports, ExitStack() as stack, ThreadPoolExecutor(8) as pool:
        trainers, before = [Trainer(stack, ports, dim) for _ in range(8)], resident_bytes()
        for part in np.array_split(keys, 200):
            routes, runs = trainers[0].route(part)
            trainers[0].set(routes.keys, runs, np.ones((part.size, dim + 1), np.float32))
        time.sleep(1.2)  # as for Shardwell
        grown, shares = resident_bytes() - before, np.array_split(batches, 8)
        return max(sum(pool.map(run, trainers[:n], shares)) for n in (2, 8)), grown / keys.size
