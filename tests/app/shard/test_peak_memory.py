"""Every operation on a shard that is full stays under `--max-memory`, by the kernel's own count."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

import shardwell as sw
from support.shards import Shards, http, peak_bytes, wait_for

pytestmark = pytest.mark.slow
LIMIT = 700 << 20
KEYS = np.arange(12_000)
ONES = np.ones((KEYS.size, 64), "f4")
KINDS = [{}, {"dtype": "float16"}, {"counts": sw.Counts(0.9)}]


class Full:
    """A shard with a log, and as many tables of 9 MiB as it will take."""

    def __init__(self, shards, ps, folder):
        self.shards, self.ps, self.folder, self.tables = shards, ps, folder, []
        ps.create_table(sw.DenseSpec("dense", (2_000_000,), sw.Adam()))
        with pytest.raises(sw.MemoryLimitError):
            for number in range(100):
                spec = sw.SparseSpec(f"t{number}", 64, sw.Adam(), **KINDS[number % 3])
                (table := ps.create_table(spec)).push(KEYS, ONES)
                self.tables.append(table)
        ps.save("full")


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    folder = tmp_path_factory.mktemp("full")
    flags = ["--max-memory=700Mi", f"--data-dir={folder}/data", "--snapshot-after=1Mi"]
    with Shards(1, folder / "store", flags) as shards, sw.connect_sync(shards.url) as ps:
        yield Full(shards, ps, folder)


def pull_and_push_all_tables_at_once(full):
    keys = {table.spec.name: KEYS for table in full.tables}
    full.ps.push(dict.fromkeys(keys, (KEYS, ONES)), then_pull=keys | {"dense": None})


def the_largest_requests_from_many_clients(full):
    def work(table):
        with sw.connect_sync(full.shards.url, request_bytes_max=63 << 20) as ps:
            ps.table(table.spec.name).pull(np.arange(250_000))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, full.tables[:4]))


def the_largest_json_lookups(full):
    def work(_):
        body = {"keys": list(range(16_000))}
        return http.post(f"{full.shards.url}/v1/tables/t0/lookup", json=body).status_code

    with ThreadPoolExecutor(4) as pool:
        assert 200 in list(pool.map(work, range(4)))


def set_and_the_dense_table(full):
    full.tables[0].set(KEYS, ONES)
    full.ps.table("dense").push(full.ps.table("dense").pull())


def scan_digest_and_describe(full):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda t: (list(t.scan()), t.digest(), t.describe()), full.tables))


def saves_and_snapshots_while_training(full):
    saved = threading.Event()

    def train(tables):
        while not saved.is_set():
            for table in tables:
                table.push(KEYS, ONES)

    before = set(full.folder.glob("data/snapshot-*"))
    with ThreadPoolExecutor(4) as pool:
        trainers = [pool.submit(train, full.tables[::-1][first::4]) for first in range(4)]
        try:
            full.ps.save("busy")
            full.ps.save("busy", base="busy")
            wait_for(lambda: not before & set(full.folder.glob("data/snapshot-*")))
        finally:
            saved.set()
        for trainer in trainers:
            trainer.result()


def attachments_and_verifying(full):
    content = bytes(100 << 20)
    full.ps.save("attached", tables=["t0"], attachments={"dense": content})
    assert full.ps.attachment("attached", "dense") == content
    full.ps.verify_checkpoint("full")


def loads_and_merges(full):
    full.ps.load("full", tables=["t0"])
    full.ps.load("full", tables=["t1"], merge=True)
    with pytest.raises(sw.MemoryLimitError):
        full.ps.load("full")
    full.tables = [full.ps.table(table.spec.name) for table in full.tables]


def export_and_import(full):
    full.ps.export_table("t0", full.folder / "t0.safetensors")
    with suppress(sw.MemoryLimitError):  # a second copy of the table may not fit
        full.ps.import_table("t0", full.folder / "t0.safetensors")
    for name in ("t0", full.tables.pop().spec.name):  # a shard at its limit may have drifted over
        full.ps.drop_table(name)
    wait_for(lambda: not (full.folder / "data/snapshot.draft").exists())  # it would hold them
    full.ps.import_table("t0", full.folder / "t0.safetensors")
    full.tables[0] = full.ps.table("t0")


def a_sync_step(full):
    with sw.SyncMember(full.ps, "job", 0, size=1) as group, group.communicator("sync") as comm:
        for table in full.tables[:6]:
            comm.create_table(table.spec).push(KEYS, ONES)
        comm.step()


def a_restart(full):
    before = full.tables[-1].digest()
    full.shards.restart(0)
    assert full.tables[-1].digest() == before


def shrink_delete_and_clear(full):
    full.tables[2].shrink()
    full.tables[1].delete(KEYS[::2])
    full.tables[0].clear()


@pytest.mark.parametrize(
    "operation",
    [
        pull_and_push_all_tables_at_once,
        the_largest_requests_from_many_clients,
        the_largest_json_lookups,
        set_and_the_dense_table,
        scan_digest_and_describe,
        saves_and_snapshots_while_training,
        attachments_and_verifying,
        loads_and_merges,
        export_and_import,
        a_sync_step,
        a_restart,
        shrink_delete_and_clear,
    ],
)
def test_it_stays_under_the_limit(full, operation):
    # The peak starts again from the present size.
    Path(f"/proc/{full.shards.processes[0].pid}/clear_refs").write_text("5")
    operation(full)
    assert LIMIT / 2 < peak_bytes(full.shards.processes[0]) < LIMIT


def test_runs_that_failed_keep_no_gradients():
    keys, grads = np.arange(120_000), np.ones((120_000, 64), "f4")  # 30 MiB
    with Shards(1) as shards, sw.connect_sync(shards.url) as ps:
        shard = psutil.Process(shards.processes[0].pid)
        before = shard.memory_info().rss
        for run in map(str, range(5)):
            with (
                pytest.raises(sw.GroupError, match="have failed"),
                sw.SyncMember(ps, run, 0, size=2) as group,
                group.communicator("sync") as comm,
            ):
                with suppress(RuntimeError), sw.SyncMember(ps, run, 1, size=2):
                    raise RuntimeError
                comm.create_table(sw.SparseSpec("emb", 64)).push(keys, grads)
                comm.step()
        wait_for(lambda: shard.memory_info().rss < before + 2 * grads.nbytes)
