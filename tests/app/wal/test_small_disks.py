"""Real shards whose data folder is a small file system of its own."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shardwell as sw
from support.disks import small_disk
from support.errors import raises_code
from support.shards import Shards

pytestmark = pytest.mark.slow

SPEC = sw.SparseSpec("t", 128, sw.Sum(), sw.Zeros())
ROWS = 4000  # about 2 MiB
ONES = np.ones((ROWS, 128), np.float32)


@pytest.mark.parametrize("flags", [[], ["--spill", "--cache-bytes=3000000"]], ids=["", "spill"])
def test_trainers_log_many_times_the_disk_and_lose_nothing(tmp_path, flags):
    trainers, steps, all_started = 4, 30, threading.Barrier(4)

    def train(number):
        with sw.connect_sync(shards.url) as ps:
            table = ps.table("t")
            all_started.wait()
            for _ in range(steps):
                table.push(np.arange(ROWS) + ROWS * (number % 2), ONES)

    with (
        small_disk(tmp_path, 96 if flags else 32) as data,
        Shards(1, flags=[f"--data-dir={data}", *flags]) as shards,
        sw.connect_sync(shards.url) as ps,
        ThreadPoolExecutor(trainers) as pool,
    ):
        table = ps.create_table(SPEC)
        list(pool.map(train, range(trainers)))
        shards.restart(0)
        assert set(table.pull(np.arange(2 * ROWS)).flat) == {trainers * steps / 2}


def test_rows_that_outgrow_the_disk_are_refused_and_a_delete_or_drop_is_the_way_out(tmp_path):
    def fill(table):
        with raises_code("disk_full", sw.DiskFullError):
            for held in range(0, 100 * ROWS, ROWS):
                table.set(np.arange(held, held + ROWS), ONES)
        return held

    with (
        small_disk(tmp_path, 32) as data,
        Shards(1, tmp_path / "store", [f"--data-dir={data}"]) as shards,
        sw.connect_sync(shards.url) as ps,
    ):
        held = fill(table := ps.create_table(SPEC))
        assert 0.35 < held * 520 / (32 << 20) < 0.55  # two snapshots must fit
        assert ps.save("full").tables == {"t": held}
        assert table.delete(np.arange(ROWS, held)) == held - ROWS
        for _ in range(40):
            table.push(np.arange(ROWS), ONES)
        assert_array_equal(table.pull(np.arange(ROWS)), 41 * ONES)
        fill(table)
        ps.drop_table("t")
        assert fill(ps.create_table(SPEC)) >= held - ROWS
