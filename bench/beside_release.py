"""This code beside an earlier release from the git history, taking turns.

    PYTHONPATH=tests python bench/beside_release.py requests|shards|bench [COMMIT]

requests  Processor time of the client and of the shard, for a pull or a push of 50 keys.
shards    The client's processor time for a step of 4096 x 26 ids, on 2 and on 64 shards.
bench     `shardwell bench` at dim 16, with uniform ids.
"""

import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from report import show, spread

from shardwell_server.launcher import local_cluster
from support import releases
from support.shards import free_ports

ROUNDS = 5
CLIENT = Path(__file__).with_name("timed_client.py")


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
    """Both clients use today's shards, since only their own time counts."""
    urls = {count: stack.enter_context(local_cluster(count)).urls[0] for count in (2, 64)}
    found = alternate(
        {
            (name, count): client(stack, release, "steps", url)
            for name, release in both.items()
            for count, url in urls.items()
        }
    )
    further = []
    for name in both:
        few, many = (found[name, count]["step"] for count in urls)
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
    cache = Path(tempfile.gettempdir(), "shardwell-releases")
    cache.mkdir(exist_ok=True)
    earlier = releases.installed(sys.argv[2] if sys.argv[2:] else releases.FIRST, cache)
    with ExitStack() as stack:
        job(stack, {"now": releases.Release(), "then": earlier})
