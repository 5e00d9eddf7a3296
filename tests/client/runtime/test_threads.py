import threading

import pytest

import shardwell as sw
from shardwell.runtime import threads
from support.shards import Shards


@pytest.mark.slow
def test_results_have_the_same_bits_on_any_number_of_threads(rng):
    specs = [
        sw.SparseSpec("adam", 33, sw.Adam(weight_decay=0.1)),
        sw.SparseSpec("half", 16, sw.SGD(), dtype="bfloat16"),
        sw.SparseSpec("counted", 16, admission=sw.AdmitByCount(2)),
    ]
    batches, grads = rng.integers(150_000, size=(3, 100_000)), rng.standard_normal((100_000, 33))
    outcomes = []
    for count in (1, 2, 5):
        with Shards(1, flags=[f"--threads={count}"]) as shards, sw.connect_sync(shards.url) as ps:
            tables = list(map(ps.create_table, specs))
            for keys in batches:
                for table in tables:
                    table.push(keys, table.pull(keys) + grads[:, : table.spec.dim])
            outcomes.append([table.digest() for table in tables])
    assert outcomes[0] == outcomes[1] == outcomes[2]


def test_parts_run_side_by_side_and_all_end_before_a_failure_is_raised():
    together, ended = threading.Barrier(3, timeout=30), []

    def work(start, stop):
        together.wait()
        if start == 0:
            raise ValueError
        ended.append((start, stop))

    threads.use_threads(3)
    try:
        with pytest.raises(ValueError):
            threads.run_in_parallel(10, 1 << 30, work)
    finally:
        threads.use_threads(1)
    assert sorted(ended) == [(3, 6), (6, 10)]
