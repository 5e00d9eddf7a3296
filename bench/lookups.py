"""Lookups of 200 keys at dim 16 from a read-only cluster, beside Redis's MGET, and during a switch.

One client sends at a steady rate. A lookup that could not start on time is timed from when it was
due, so a stall counts for every lookup that it delays. Each way ends with an array of rows.
Redis is asked through redis-py, if that is installed, and with commands built as whole arrays.
"""

import argparse
import asyncio
import http.client
import importlib.util
import itertools
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from urllib.parse import urlsplit

import numpy as np
import orjson
import redis_bench
import uvloop
from report import show, spread

import shardwell as sw
from shardwell_jobs.benchmark.workload import all_keys
from shardwell_server import launcher

KEYS, DIM = 200, 16
CHANGED_SHARE = 0.2  # of the rows, in an incremental release


def read_only_cluster(stack, shards, store):
    def command(shard):
        flags = ["--read-only", "--channel=prod", f"--checkpoints={store}", "--log-level=error"]
        return ["serve", *flags, f"--shard={shard}", "--threads=1"]

    listeners = [launcher.listen(launcher.LOOPBACK, 0) for _ in range(shards)]
    cluster = launcher.LocalCluster(listeners, command)
    stack.callback(launcher.stop, cluster.processes)
    cluster.processes += itertools.starmap(cluster.start, enumerate(listeners))
    return cluster.urls


def json_lookup(stack, url):
    connection = http.client.HTTPConnection(urlsplit(url).netloc)
    stack.callback(connection.close)

    def look_up(keys):
        body = orjson.dumps({"keys": list(map(str, keys.tolist()))})
        connection.request("POST", "/v1/tables/t/lookup", body)
        return np.array(orjson.loads(connection.getresponse().read())["values"], np.float32)

    return look_up


def redis_ways(stack, shards, keys, rows):
    ports = stack.enter_context(redis_bench.servers(shards))
    arrays = redis_bench.Trainer(stack, ports, DIM - 1)  # which adds a column for its optimizer
    for part in np.array_split(np.arange(keys.size), 1 + keys.size // 10_000):
        routes, runs = arrays.route(keys[part])
        order = np.argsort(routes.places[routes.inverse])
        arrays.set(routes.keys, runs, rows[part[order]])

    def with_arrays(keys):
        routes, runs = arrays.route(keys)
        return arrays.get(routes.keys, runs)[routes.places[routes.inverse]]

    ways = {"MGET as arrays": with_arrays}
    if shards == 1 and importlib.util.find_spec("redis"):
        import redis

        client = stack.enter_context(redis.Redis(launcher.LOOPBACK, ports[0], protocol=2))

        def with_library(keys):
            found = client.mget(keys.view("V8").tolist())
            return np.frombuffer(b"".join(found), np.float32).reshape(-1, DIM)

        ways["MGET by redis-py"] = with_library
    return ways


async def ask(way, keys):
    return await rows if asyncio.iscoroutine(rows := way(keys)) else rows


async def paced(way, batches, rate, is_over):
    """Each lookup's milliseconds."""
    taken, due = [], time.perf_counter()
    while not is_over():
        keys = next(batches)
        if (early_s := due - time.perf_counter()) > 0:
            time.sleep(early_s)
            due = time.perf_counter()  # a late wake-up is not the server's doing
        await ask(way, keys)
        taken.append(1000 * (time.perf_counter() - due))
        due += 1 / rate
    return taken


def after(seconds):
    end = time.monotonic() + seconds
    return lambda: time.monotonic() > end


async def main(options, stack):
    rng, keys = np.random.default_rng(0), all_keys(options.rows)
    rows = rng.standard_normal((keys.size, DIM), np.float32)
    batches = itertools.cycle(keys[rng.integers(keys.size, size=(10_000, KEYS))])
    store = stack.enter_context(tempfile.TemporaryDirectory())
    trainer = stack.enter_context(sw.connect_sync("local", checkpoints=store))
    trained = trainer.create_table(sw.SparseSpec("t", DIM, sw.SGD()))
    trained.set(keys, rows)
    trainer.publish(trainer.save("first").name)
    urls = read_only_cluster(stack, options.shards, store)

    async with sw.connect(urls) as ps:
        pull = (await ps.table("t")).pull
        ours = {
            "pull": pull,
            "blocking pull": stack.enter_context(sw.connect_sync(urls)).table("t").pull,
            "JSON lookup": json_lookup(stack, urls[0]),
        }
        theirs = redis_ways(stack, options.shards, keys, rows)
        for way in (ways := ours | theirs).values():
            assert np.array_equal(await ask(way, keys[:KEYS]), rows[:KEYS])

        p50, p99 = defaultdict(list), defaultdict(list)
        for _, (name, way) in itertools.product(range(options.rounds), ways.items()):
            taken = await paced(way, batches, options.rate, after(options.seconds))
            p50[name].append(np.median(taken))
            p99[name].append(np.percentile(taken, 99))
        print(f"{options.shards} shards, {keys.size:,} rows, {options.rate} lookups a second")
        for name in ways:
            print(f"{name}: p50 {spread(p50[name], 3)} ms, p99 {spread(p99[name], 3)} ms")
        for name, other in itertools.product(ours, theirs):
            show(f"p50 of {name}, beside {other}", p50[name], p50[other], "ms")
            show(f"p99 of {name}, beside {other}", p99[name], p99[other], "ms")

        for kind in ("incremental", "whole"):
            during, seconds = [], []
            for number in range(options.rounds):
                changed = rng.choice(keys, int(CHANGED_SHARE * keys.size), replace=False)
                trained.push(changed, np.ones((changed.size, DIM), np.float32))
                base = ps.version if kind == "incremental" else None
                name = trainer.publish(trainer.save(f"{kind}-{number}", base=base).name).name
                taken = await paced(
                    pull, batches, options.rate, lambda name=name: ps.version == name
                )
                during.append(np.percentile(taken, 99))
                seconds.append(len(taken) / options.rate)
            show(f"p99 of pull in a switch, {kind}, beside steady", during, p99["pull"], "ms")
            print(f"  the switch took {spread(seconds)} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=1, help="and as many Redis servers")
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--rate", type=int, default=500, help="lookups a second")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2, help="for each way in each round")
    with ExitStack() as stack:
        uvloop.run(main(parser.parse_args(), stack))
