"""The embedding part of a training step with a row cache, beside in-process FBGEMM.

    python bench/cached_step.py [--seconds 3] [--rounds 3] [--in-memory] [CASE ...]

A step looks up ids in 26 tables, runs backward and updates with row-wise AdaGrad. The tables hold
2,080,000 rows in all, on two shards that log and sync every write. Systems take turns, and each run
of a cache ends with a flush. FBGEMM needs the package fbgemm-gpu-cpu. The cases:

"""

import argparse
import asyncio
import itertools
import multiprocessing
import socket
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import uvloop
from report import in_turns, show
from torch import nn

import shardwell as sw
import shardwell.torch as swt
from shardwell_server.launcher import local_cluster

TABLES, ROWS = 26, 80_000
NAMES = [f"t{number}" for number in range(TABLES)]
IDS_PER_TABLE = 500_000  # in the batches that a run cycles through, so that it meets every row
DELAY_S = 0.002


class Case(NamedTuple):
    batch: int
    is_zipf: bool = True
    share: float = 1  # of the rows, that the cache has room for
    dim: int = 16
    bag: int = 1
    kind: str = "collection"


CASES = {
    "uniform-512": Case(512, is_zipf=False),
    "uniform-4096": Case(4096, is_zipf=False),
    "zipf-512": Case(512),
    "zipf-4096": Case(4096),
    "tenth-512": Case(512, share=0.1),
    "tenth-4096": Case(4096, share=0.1),
    "bags-20": Case(512, dim=64, bag=20),
    "bags-100": Case(512, dim=32, bag=100),
    "dim-128": Case(512, dim=128),
    "batch-64": Case(64),
    "delayed": Case(512, share=0.1, kind="delayed"),
    "offload-512": Case(512, is_zipf=False, kind="offload"),
    "offload-4096": Case(4096, is_zipf=False, kind="offload"),
}
COMPARED = [
    *itertools.product(["cached", "cached, prefetched", "uncached"], ["FBGEMM", "nn.Embedding"]),
    ("2 ms away", "through a proxy"),
]


def draw_batches(case):
    """Ids of shape (batches, tables, batch), with a further axis for bags."""
    shape = IDS_PER_TABLE // (case.batch * case.bag), TABLES, case.batch, case.bag
    if not case.is_zipf:
        return torch.randint(ROWS, shape).squeeze(3)
    shares = np.cumsum(np.arange(1, ROWS + 1) ** -1.05)
    ranks = np.searchsorted(shares, np.random.default_rng(0).random(shape) * shares[-1])
    return torch.randperm(ROWS)[ranks].squeeze(3)


def cache_bytes(case):
    """Room for the case's share of the rows, by the manual's rule."""
    rows_bytes = 1.01 * case.share * TABLES * ROWS * (16 * -(-(case.dim + 1 + 9) // 4))
    return int(min(1.25 * rows_bytes, rows_bytes + (48 << 20)))


def loop(forward, optimizer, grads):
    def steps(batches):
        for ids in batches:
            optimizer.zero_grad()
            forward(ids).backward(grads)
            optimizer.step()
        if isinstance(optimizer, swt.TableOptimizer):
            optimizer.flush()

    return steps


def collection(ps, prefix, case, grads, cache):
    """Return its optimizer, and its steps without a Prefetcher and with one."""
    modules, keys = {}, np.arange(ROWS)
    for name in NAMES:
        table = ps.create_table(sw.SparseSpec(prefix + name, case.dim, sw.RowWiseAdaGrad()))
        table.set(keys, table.pull(keys))
        modules[name] = swt.EmbeddingBag(table, "sum") if case.bag > 1 else swt.Embedding(table)
    features = swt.EmbeddingCollection(modules)
    optimizer = swt.TableOptimizer(features, cache=cache)
    with torch.no_grad():
        for ids in torch.arange(ROWS).split(8000) if cache and case.share == 1 else ():
            features(dict.fromkeys(NAMES, ids[:, None] if case.bag > 1 else ids))
    steps = loop(lambda ids: features(ids, joined=True), optimizer, grads)

    def by_name(batches):
        return (dict(zip(NAMES, ids, strict=True)) for ids in batches)

    return (
        optimizer,
        lambda batches: steps(by_name(batches)),
        lambda batches: steps(swt.Prefetcher(by_name(batches), lambda ids: {features: ids})),
    )


def fbgemm(case, grads):
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

    fused = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(ROWS, case.dim, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)] * TABLES,
        optimizer=ops.OptimType.EXACT_ROWWISE_ADAGRAD,
        device="cpu",
    )
    offsets = case.bag * torch.arange(case.batch * TABLES + 1)

    def steps(batches):
        for ids in batches:
            fused(ids.flatten(), offsets).backward(grads)

    return steps


class Plain(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(ROWS, dim, sparse=True) for _ in NAMES)

    def forward(self, ids):
        return torch.cat([table(own) for table, own in zip(self.tables, ids, strict=True)], 1)


def offloaded_systems(ps, case, grads):
    twin, model = Plain(case.dim), swt.offload(Plain(case.dim), ps, optimizer=sw.RowWiseAdaGrad())
    optimizer = swt.TableOptimizer(model, cache=cache_bytes(case))
    steps = loop(model, optimizer, grads)
    steps(
        torch.arange(ROWS // case.batch * case.batch + case.batch)
        .remainder(ROWS)
        .view(-1, 1, case.batch)
        .expand(-1, TABLES, -1)
    )
    return optimizer, {
        "cached": steps,
        "cached, prefetched": lambda batches: steps(swt.Prefetcher(batches)),
        "nn.Embedding": loop(twin, torch.optim.Adagrad(twin.parameters()), grads),
    }


def relay(listeners, ports, delay_s):
    """Pass connections on to these ports, and hold every reply back for `delay_s`."""

    async def copy(reader, writer, delay_s):
        call_later = asyncio.get_running_loop().call_later
        while data := await reader.read(1 << 22):
            call_later(delay_s, writer.write, data)
        call_later(delay_s, writer.close)

    async def serve(listener, port):
        async def connect(reader, writer):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port, limit=1 << 22)
            await asyncio.gather(copy(reader, far_writer, 0), copy(far_reader, writer, delay_s))

        await (await asyncio.start_server(connect, sock=listener, limit=1 << 22)).serve_forever()

    async def serve_all():
        await asyncio.gather(*map(serve, listeners, ports))

    uvloop.run(serve_all())


@contextmanager
def proxied(urls, delay_s):
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in urls]
    ports = [int(url.rsplit(":", 1)[1]) for url in urls]
    proxy = multiprocessing.get_context("fork").Process(
        target=relay, args=(listeners, ports, delay_s), daemon=True
    )
    proxy.start()
    try:
        with sw.connect_sync(
            [f"http://127.0.0.1:{each.getsockname()[1]}" for each in listeners]
        ) as ps:
            yield ps
    finally:
        proxy.kill()


def systems_for(case, urls, only, stack):
    """Return the optimizer that has the cache, and by name the functions that take steps."""
    grads, size = torch.randn(case.batch, TABLES * case.dim) / 100, cache_bytes(case)
    if case.kind == "delayed":
        systems = {}
        for name, delay_s in (("through a proxy", 0), ("2 ms away", DELAY_S)):
            ps = stack.enter_context(proxied(urls, delay_s))
            optimizer, _, systems[name] = collection(ps, f"{delay_s}.", case, grads, size)
        return optimizer, systems
    ps = stack.enter_context(sw.connect_sync(urls))
    if case.kind == "offload":
        return offloaded_systems(ps, case, grads)
    optimizer, cached, prefetched = collection(ps, "cached.", case, grads, size)
    systems = {"cached": cached, "cached, prefetched": prefetched, "FBGEMM": fbgemm(case, grads)}
    if not only or "uncached" in only:
        _, systems["uncached"], _ = collection(
            stack.enter_context(sw.connect_sync(urls)), "", case, grads, None
        )
    return optimizer, systems


def run(name, args):
    case, only = CASES[name], args.only and args.only.split(";")
    with ExitStack() as stack:
        folder = (
            None if args.in_memory else Path(stack.enter_context(tempfile.TemporaryDirectory()))
        )
        cluster = stack.enter_context(local_cluster(2, data_dir=folder))
        optimizer, systems = systems_for(case, cluster.urls, only, stack)
        systems = {name: steps for name, steps in systems.items() if not only or name in only}
        batches = itertools.cycle(draw_batches(case))
        in_turns(systems, batches, 1, 0.5)
        before = optimizer.cache_stats
        taken = in_turns(systems, batches, args.rounds, args.seconds)
        after = optimizer.cache_stats
    hits, misses = after.hits - before.hits, after.misses - before.misses
    rate, size = hits / max(1, hits + misses), cache_bytes(case) >> 20
    print(f"{name}: {after.rows:,} rows in {size} MiB, hit rate {rate:.3f}")
    for ours, theirs in COMPARED:
        if ours in taken and theirs in taken:
            show(f"  {ours}, beside {theirs}", taken[ours], taken[theirs], "ms")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__ + ", ".join(CASES), formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--in-memory", action="store_true")
    parser.add_argument("--only", help="the systems to run, separated by semicolons")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.sparse.check_sparse_tensor_invariants.disable()
    for name in args.cases:
        run(name, args)


if __name__ == "__main__":
    main()
