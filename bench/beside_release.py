"""This code beside an earlier release from the git history, taking turns.

    PYTHONPATH=tests python bench/beside_release.py requests|shards|bench [RELEASE]

requests  Processor time of the client and of the shard, for a pull or a push of 50 keys.
shards    The client's processor time for a step of 4096 x 26 ids, on 2 and on 64 shards.
bench     `shardwell bench` at dim 16, with uniform ids.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from report import show, spread

from support import releases
from support.shards import free_ports

ROUNDS = 5
CLIENT = Path(__file__).with_name("timed_client.py")


@dataclass(frozen=True)
class Release:
    """A checkout, whose packages take the place of the installed ones."""

    folder: Path

    def start(self, *arguments, **options):
        paths = os.pathsep.join(str(self.folder / part) for part in ("client", "app"))
        environment = os.environ | {"PYTHONPATH": paths, "SHARDWELL_IN_MEMORY": "1"}
        command = [sys.executable, "-P", *map(str, arguments)]
        return subprocess.Popen(command, env=environment, text=True, **options)

    def run(self, *arguments):
        with self.start(*arguments, stdout=subprocess.PIPE) as process:
            output = process.communicate()[0]
        assert process.returncode == 0
        return output


def client(stack, release, *arguments):
    """A function that has the client take one more round, and gives its figures."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = stack.enter_context(release.start(CLIENT, *arguments, **pipes))
    process.stdout.readline()

    def take_round():
        print(file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    return take_round


def alternate(systems, rounds=ROUNDS):
    """By system and figure, its value in each round."""
    found = {name: defaultdict(list) for name in systems}
    for _ in range(rounds):
        for name, take_round in systems.items():
            for figure, value in take_round().items():
                found[name][figure].append(value)
    return found


def requests(stack, both):
    clients = {}
    for name, release in both.items():
        (port,) = free_ports(1)
        flags = [f"--port={port}", "--log-level=error"]
        shard = stack.enter_context(release.start("-m", "shardwell_server", "serve", *flags))
        stack.callback(shard.kill)
        clients[name] = client(stack, release, "requests", f"http://127.0.0.1:{port}", shard.pid)
    now, then = alternate(clients).values()
    for figure in now:
        show(figure, now[figure], then[figure], "µs")


def shards(stack, both):
    def cluster(release, count):
        flags = [f"--shards={count}", "--port=0", f"--checkpoints={store}"]
        up = release.start("-m", "shardwell_server", "up", *flags, stdout=subprocess.PIPE)
        stack.enter_context(up)
        stack.callback(up.terminate)
        return up.stdout.readline().split()[-1]

    store, counts = stack.enter_context(tempfile.TemporaryDirectory()), (2, 64)
    found = alternate(
        {
            (name, count): client(stack, release, "steps", cluster(release, count))
            for name, release in both.items()
            for count in counts
        }
    )
    further = []
    for name in both:
        few, many = (found[name, count]["step"] for count in counts)
        print(f"{name}: {spread(few)} ms on 2 shards, {spread(many)} ms on 64")
        further.append([(more - less) / 62 for less, more in zip(few, many, strict=True)])
    show("each further shard", *([1000 * ms for ms in own] for own in further), "µs")


def bench(_, both):
    def rates(release):
        flags = ["--json", "--dim=16", "--distribution=uniform", "--seconds=1"]
        results = json.loads(release.run("-m", "shardwell_server", "bench", *flags))["results"]
        return {
            f"batch {each['batch']}, {way}": each[f"{prefix}ids_per_second"] / 1e6
            for each in results
            for way, prefix in (("in sequence", ""), ("overlapped", "overlapped_"))
        }

    now, then = alternate({n: lambda own=own: rates(own) for n, own in both.items()}, 3).values()
    for figure in now:
        show(figure, now[figure], then[figure], "M ids/s")


if __name__ == "__main__":
    job = {each.__name__: each for each in (requests, shards, bench)}[sys.argv[1]]
    name = sys.argv[2] if sys.argv[2:] else max(releases.COMMITS)
    folder = Path(tempfile.gettempdir(), "shardwell-releases", name)  # it keeps compiled kernels
    if not folder.exists():
        releases.extract(name, folder)
    with ExitStack() as stack:
        job(stack, {"now": Release(releases.ROOT), "then": Release(folder)})
