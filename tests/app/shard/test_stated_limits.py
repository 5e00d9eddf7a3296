"""Each stated limit is reached, in each mode and call, and one step past it is refused."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shardwell as sw
from shardwell.protocol import limits
from support.faults import Durable
from support.groups import in_group, new_name
from support.shards import Shards, http
from support.wire import FRAME, bundle, frame, frame_2

MODES = ["sync", "half-async", "async", "geo"]
NAMES = [f"{number:0128d}" for number in range(limits.TABLES_MAX)]  # the longest that are allowed


def summing(name, dim):
    return sw.SparseSpec(name, dim, sw.SGD(1), sw.Zeros())


@pytest.mark.slow
def test_the_most_tables_work_in_every_call_and_survive_a_restart(tmp_path):
    keys, ones = dict.fromkeys(NAMES, (0, 1)), np.ones((2, 1))
    with Durable(tmp_path, 1) as cluster, sw.connect_sync(cluster.urls) as ps:
        for name in NAMES:
            spec = summing(name, 1).model_dump(mode="json")
            http.put(f"{cluster.urls[0]}/v1/tables/{name}", json=spec).raise_for_status()
        with pytest.raises(sw.InvalidInputError, match="limited to 1024 tables"):
            ps.create_table(summing("one-more", 1))
        ps.push({name: (table_keys, ones) for name, table_keys in keys.items()})

        def work(ps, member, mode):
            with member.communicator(mode) as communicator:
                for name in NAMES[member.rank :: 2]:
                    communicator.create_table(summing(name, 1)).push([0, 1], ones)
                communicator.step()

        for mode in MODES[:3]:
            in_group(cluster.urls, 2, lambda *args, mode=mode: work(*args, mode), timeout_s=300)
        ps.export_table(NAMES[0], tmp_path / "first.parquet")
        ps.save("all")
        ps.load("all")
        ps.load("all", merge=True)
        ps.import_table(NAMES[0], tmp_path / "first.parquet")
        with pytest.raises(sw.InvalidInputError, match="limited to 1024 tables"):
            ps.import_table("one-more", tmp_path / "first.parquet")
        with pytest.raises(sw.InvalidInputError, match="limited to 1024 tables"):
            ps.load_table(NAMES[0], "all", into="one-more")
        cluster.restart()
        assert list(ps.tables()) == NAMES
        assert set(np.concatenate(list(ps.pull(keys).values()), None)) == {-4}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("dim", "rows"), [(limits.DIM_MAX, 300), (1, 2**20 + 1)])
def test_a_step_may_be_larger_than_a_request(connect, clusters, mode, dim, rows):
    ps, keys = connect(1), np.arange(rows)

    def work(ps, member):
        with member.communicator(mode, steps_per_round=1, deltas="sum") as communicator:
            table = communicator.create_table(summing("t", dim))
            table.push(keys, np.full_like(table.pull(keys), 1 + member.rank))
            communicator.step()
            communicator.barrier()

    in_group(clusters[1].url, 2, work)
    assert (ps.table("t").pull(keys) == -3).all()


@pytest.mark.slow
def test_the_widest_row_works_in_every_call(connect, rng, name, tmp_path):
    ps, keys = connect(2), np.arange(300)
    table = ps.create_table(sw.SparseSpec("t", limits.DIM_MAX, sw.Adam(), counts=sw.Counts()))
    table.set(keys, rows := rng.random((300, limits.DIM_MAX), "f4"))
    table.push(keys[:2], rows[:2])
    expected, digest = table.pull(keys, counts=True), table.digest()
    assert_array_equal(expected[2:, 2:], rows[2:])
    assert sum(len(page.keys) for page in table.scan()) == 300
    ps.save(name)
    assert ps.load_table("t", name, into="loaded").digest() == digest
    ps.export_table("t", tmp_path / "t.safetensors")
    ps.import_table("imported", tmp_path / "t.safetensors")
    assert_array_equal(ps.table("imported").pull(keys), expected[:, 2:])
    with pytest.raises(sw.InvalidInputError, match="65536"):
        sw.SparseSpec("t", limits.DIM_MAX + 1)


@pytest.mark.slow
def test_the_largest_dense_table():
    with pytest.raises(sw.InvalidInputError, match=str(limits.DENSE_VALUES_MAX)):
        sw.DenseSpec("d", (limits.DENSE_VALUES_MAX + 1,))
    with Shards(1) as shards, sw.connect_sync(shards.url, timeout_s=300, deadline_s=300) as ps:
        table = ps.create_table(sw.DenseSpec("d", (limits.DENSE_VALUES_MAX,), sw.SGD(1)))
        grads = np.zeros(limits.DENSE_VALUES_MAX, "f4")  # resident only where it is written
        grads[[0, -1]] = 1, 2
        table.push(grads)
        weights = table.pull()
        assert (weights[0], weights[-1], np.count_nonzero(weights)) == (-1, -2, 2)


@pytest.mark.parametrize("version", [1, 2])
def test_the_most_keys_and_bytes_in_one_request(connect, clusters, version):
    def pull(name, width, count):
        keys = np.zeros(count, "u8")
        path = f"/v1/tables/{name}/pull" if version == 1 else "/v2/pull"
        body = frame(keys=keys) if version == 1 else frame_2(bundle((name, width, keys)))
        return http.post(clusters[1].url + path, content=body, headers=FRAME).status_code

    ps = connect(1)
    ps.create_table(summing("narrow", 1)), ps.create_table(summing("wide", 1024))
    for name, width, most in [
        ("narrow", 1, limits.KEYS_PER_REQUEST_MAX),
        ("wide", 1024, limits.FRAME_BYTES_MAX // 4096),
    ]:
        assert (pull(name, width, most), pull(name, width, most + 1)) == (200, 413)


def test_the_longest_json_body(connect, clusters):
    connect(1).create_table(summing("t", 1))
    body, url = '{"keys": [1]}'.ljust(limits.JSON_BYTES_MAX), f"{clusters[1].url}/v1/tables/t/pull"
    assert [http.post(url, content=text).status_code for text in (body, body + " ")] == [200, 413]


def test_the_most_axes_ranks_and_metadata(connect, name):
    ps = connect(2)
    table = ps.create_table(sw.DenseSpec("d" * 128, (2,) * limits.DENSE_AXES_MAX))
    assert table.pull().ndim == 8
    with sw.SyncMember(ps, new_name(), limits.GROUP_SIZE_MAX - 1, limits.GROUP_SIZE_MAX) as member:
        assert member.rank == 4095
    note = "x" * (limits.METADATA_BYTES_MAX - len('{"":""}'))
    ps.save(name, metadata={"": note})
    assert ps.load(name) == {"": note}
    for past_it in [
        lambda: sw.DenseSpec("d", (2,) * 9),
        lambda: sw.DenseSpec("d" * 129, (2,)),
        lambda: sw.SyncMember(ps, new_name(), 0, limits.GROUP_SIZE_MAX + 1).__enter__(),
        lambda: ps.save(name, metadata={"": note + "x"}),
    ]:
        with pytest.raises(sw.InvalidInputError, match=r"\b(8|128|4096|1048576)\b"):
            past_it()
