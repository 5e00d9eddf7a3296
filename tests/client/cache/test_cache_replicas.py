"""Three ranks' caches, each with its own client and thread, beside one uncached trainer."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

import shardwell as sw
from shardwell.cache.replicas import FollowerCache, WriterCache
from support.cached import CachedStep, create, digests, draw_batches, open_cache, renamed

RANKS = 3
SPECS = [sw.SparseSpec("a", 4, admission=sw.AdmitByCount(2)), sw.SparseSpec("b", 16, sw.Adam())]


class ThreadGroup:
    job = "threads"

    def __init__(self):
        counts = {"written": 0, "wanted": 0}
        self.get, self.set = counts.__getitem__, counts.__setitem__
        self.meet = threading.Barrier(RANKS, timeout=60).wait


def constant_gradients(batch, step):
    shapes = [(keys.size, spec.dim) for keys, spec in zip(batch, SPECS, strict=True)]
    return [np.random.default_rng(step).normal(size=shape).astype("f4") for shape in shapes]


@pytest.mark.slow
@pytest.mark.parametrize("recalls", [False, True])
@pytest.mark.parametrize("sizes", [(10**6,) * 3, (60_000,) * 3, (10**6, 20_000, 50_000)])
def test_every_rank_reads_every_step(connect, sizes, recalls):
    """With `recalls`, another client empties the caches at arbitrary moments."""
    ps, batches, group = connect(2), draw_batches(SPECS, 40, size=45), ThreadGroup()
    plain, expected = create(ps, renamed(create(ps, SPECS), "twin_")), []
    for step, batch in enumerate(batches):
        keys = {spec.name: each for spec, each in zip(plain, batch, strict=True)}
        expected.append(list(ps.pull(keys).values()))
        grads = zip(batch, constant_gradients(batch, step), strict=True)
        clicks = np.arange(batch[0].size) % 3 == 0
        ps.push(dict(zip(keys, grads, strict=True)), clicks={"twin_a": clicks})

    def train(rank):
        client, cache_class = connect(2), FollowerCache if rank else WriterCache
        with closing(
            open_cache(client, create(client, SPECS), sizes[rank], cache_class, group)
        ) as cache:
            own = [CachedStep(client, cache, SPECS, batch[:, rank::RANKS]) for batch in batches]
            for step, batch in enumerate(batches):
                for rows, whole in zip(own[step].read(), expected[step], strict=True):
                    assert (rows == whole[rank::RANKS]).all(), (rank, step)
                if step + 2 < len(own):
                    cache.prefetch(own[step + 2].reservation)
                CachedStep(client, cache, SPECS, batch).update(constant_gradients(batch, step))
            cache.flush()
            assert digests(client, SPECS) == digests(client, plain)
            group.meet()

    with ThreadPoolExecutor(RANKS) as threads:
        ranks = [threads.submit(train, rank) for rank in range(RANKS)]
        while recalls and not any(rank.done() for rank in ranks):
            ps.table("b").delete([1])
            threading.Event().wait(0.02)
        for rank in ranks:
            rank.result()
