import json
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shardwell as sw
from shardwell.runtime import checksummed_json
from support.errors import raises_code
from support.shards import ROOT, http, wait_for
from support.wire import unframe

KEYS = np.concatenate([np.arange(300, dtype=np.uint64), np.uint64([2**63, 2**64 - 1])])
SPARSE = sw.SparseSpec("emb", 3, sw.Adam(0.1), sw.Normal(0, 1), seed=5)
DENSE = sw.DenseSpec("mlp", (10, 30), sw.Adam(0.1), sw.Normal(0, 1))


def step(ps, seed):
    rng = np.random.default_rng(seed)
    ps.create_table(SPARSE).push(rng.choice(KEYS, 400), rng.normal(size=(400, 3)))
    ps.create_table(DENSE).push(rng.normal(size=(10, 30)))


def bits(ps):
    return ps.table("emb").pull(KEYS).tobytes(), ps.table("mlp").pull().tobytes()


@pytest.mark.parametrize(("source", "target"), [(3, 1), (3, 2), (2, 3), (2, "local"), ("local", 3)])
def test_training_goes_on_bit_for_bit_on_another_shard_count(connect, name, source, target):
    old, new = connect(source), connect(target)
    step(old, 0)
    old.table("emb").configure(lr=0.03)
    step(old, 1)
    metadata = {"day": 1, "loss": [0.5, None], "note": "é" + "0" * 16}
    saved = old.save(name, metadata=metadata)
    assert new.load(name) == metadata
    assert saved.tables["emb"] == old.table("emb").stats().rows == new.table("emb").stats().rows
    assert bits(new) == bits(old)
    step(old, 2)
    step(new, 2)
    assert bits(new) == bits(old)


def test_a_format_1_checkpoint_opens():
    with sw.connect_sync("local", checkpoints=ROOT / "tests/formats") as ps:
        assert ps.load("version-1") == {"day": 1}
        emb, mlp = ps.table("emb"), ps.table("mlp")
        assert emb.pull([0, 1, 2**64 - 1]).tolist() == [[0, 1], [2, 3], [4, 5]]
        assert mlp.pull().tolist() == [*range(100)]
        emb.push([1], [[4, 4]])  # saved after a gradient of 3
        assert emb.pull(1) == pytest.approx([2 - 4 / 5, 3 - 4 / 5])


def test_a_format_1_increment_with_halves_and_counts_opens():
    with sw.connect_sync("local", checkpoints=ROOT / "tests/formats") as ps:
        ps.load("version-1-increment")  # 1 and 2 were admitted; then 1 was pushed and 2 deleted
        table = ps.table("emb")
        assert (table.spec.dtype, table.stats().rows, table.stats().waiting) == ("bfloat16", 2, 1)
        assert table.pull([1, 2, 3, 4], counts=True).tolist() == [
            [3, 0, 2, 4, 6],
            [0, 0, 0, 0, 0],
            [1, 0, 0, 0, 0],
            [2, 0, 1, 2, 3],
        ]


def test_a_load_replaces_rows_unless_it_merges(ps, name):
    table = ps.create_table(sw.SparseSpec("t", 1, sw.Sum(), sw.Zeros()))
    table.push([1, 2], [[1], [2]])
    ps.save(name)
    table.push([2, 3], [[10], [30]])
    ps.load(name, merge=True)
    assert table.pull([1, 2, 3])[:, 0].tolist() == [1, 2, 30]
    ps.load(name)
    assert table.contains([1, 2, 3]).tolist() == [True, True, False]


def test_load_table_leaves_the_rest(ps, name):
    step(ps, 0)
    ps.save(name)
    saved = bits(ps)
    step(ps, 1)
    later = bits(ps)
    ps.load_table("emb", name)
    assert bits(ps) == (saved[0], later[1])


def test_weights_alone_under_another_name_or_optimizer(ps, name):
    table = ps.create_table(sw.SparseSpec("t", 1, sw.AdaGrad(lr=1), sw.Zeros()))
    table.push([1], [[3]])
    ps.save(name)
    ps.create_table(sw.SparseSpec("mine", 1, sw.SGD(lr=2)))
    loaded = {
        -1 - 4 / 5: ps.load_table("t", name, into="whole"),
        -1 - 1: ps.load_table("t", name, into="fresh", weights_only=True),
        -1 - 4: ps.load_table("t", name, into="other", optimizer=sw.SGD(lr=1)),
        -1 - 8: ps.load_table("t", name, into="mine", weights_only=True),
    }
    for expected, each in loaded.items():
        each.push([1], [[4]])
        assert each.pull(1) == pytest.approx(expected)
    assert table.pull(1) == -1


def test_loads_that_do_not_fit_are_refused(ps, name):
    step(ps, 0)
    ps.save(name, tables=["emb"])
    ps.create_table(sw.SparseSpec("wide", 4))
    ps.create_table(sw.SparseSpec("sgd", 3, sw.SGD()))
    with pytest.raises(sw.ConflictError, match=r"dim 4.*dim 3"):
        ps.load_table("emb", name, into="wide")
    with pytest.raises(sw.ConflictError, match="weights only"):
        ps.load_table("emb", name, into="sgd", merge=True)
    with pytest.raises(sw.NotFoundError, match="has no table 'mlp'"):
        ps.load_table("mlp", name)
    with raises_code("checkpoint_not_found", sw.NotFoundError, match="'never'"):
        ps.load("never")
    with pytest.raises(sw.InvalidInputError, match="name"):
        ps.save("../x")
    deep = json.loads("[" * 40 + "]" * 40)
    for metadata in (
        {"a": deep},
        {"a": float("nan")},
        {"a": b""},
        {"a": 2**70},
        {"a": "x" * 2**20},
    ):
        with pytest.raises(sw.InvalidInputError, match="metadata"):
            ps.save(name, metadata=metadata)


def test_list_replace_and_delete(ps, store, name):
    step(ps, 0)
    ps.save(name, metadata={"n": 1})
    saved = ps.save(name, metadata={"n": 2})
    assert ps.checkpoints()[-1] == saved
    assert len(list(store.glob(f"{name}/save-*"))) == 1
    assert sum(path.stat().st_size for path in store.glob(f"{name}/*/*.rows")) == saved.bytes
    ps.delete_checkpoint(name)
    assert name not in [each.name for each in ps.checkpoints()]
    assert not (store / name).exists()


def test_delete_touches_only_what_a_save_wrote(ps, store, name):
    (store / name / "photos").mkdir(parents=True)
    with pytest.raises(sw.NotFoundError):
        ps.delete_checkpoint(name)
    step(ps, 0)
    ps.save(name)
    ps.delete_checkpoint(name)
    assert [path.name for path in (store / name).iterdir()] == ["photos"]


def test_any_shard_saves_and_loads_the_whole_cluster(clusters, connect, name):
    ps = connect(3)
    step(ps, 0)
    before = bits(ps)
    http.post(f"{clusters[3].urls[2]}/v1/save", json={"name": name}).raise_for_status()
    step(ps, 1)
    http.post(f"{clusters[3].urls[1]}/v1/load", json={"name": name}).raise_for_status()
    assert bits(ps) == before


def test_shards_that_own_nothing_save_and_load(connect, name):
    ps, other = connect(3), connect(2)
    ps.create_table(SPARSE)
    ps.create_table(sw.DenseSpec("one", (1,))).set([7])
    ps.save(name)
    other.load(name)
    assert (other.table("emb").stats().rows, other.table("one").pull()) == (0, 7)


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


def as_version_4(manifest):
    return checksummed_json.encode(checksummed_json.decode(manifest) | {"version": 4})


def last_piece(folder):
    return max(folder.glob("*/table1-*.rows"))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda f: edit(last_piece(f), lambda b: b[:-1] + bytes([b[-1] ^ 1])), "checksum"),
        (lambda f: edit(last_piece(f), lambda b: b[:-4]), "wrong size"),
        (lambda f: last_piece(f).unlink(), "missing"),
        (lambda f: shutil.rmtree(last_piece(f).parent), "missing"),
        (lambda f: (f / "manifest.json").unlink(), "never finished"),
        (lambda f: edit(f / "manifest.json", lambda b: b[:200]), "cannot be read"),
        (lambda f: edit(f / "manifest.json", lambda b: b""), "cannot be read"),
        (lambda f: edit(f / "manifest.json", lambda b: b.replace(b"0.1", b"0.2")), "checksum"),
        (lambda f: edit(f / "manifest.json", lambda b: b.replace(b":2", b":3", 1)), "checksum"),
        (lambda f: edit(f / "manifest.json", as_version_4), "newer"),
    ],
)
def test_a_bad_checkpoint_is_refused_by_name_and_changes_nothing(
    connect, store, name, damage, cause
):
    ps = connect(2)
    step(ps, 0)
    ps.save(name)
    step(ps, 1)
    before = bits(ps), ps.tables()
    damage(store / name)
    with pytest.raises(sw.ShardwellError, match=f"checkpoint '{name}'.*{cause}"):
        ps.load(name)
    assert (bits(ps), ps.tables()) == before
    ps.checkpoints()
    ps.delete_checkpoint(name)


def test_a_save_during_training_keeps_each_row_whole(connect, store, name):
    ps, stop = connect(2), threading.Event()
    table = ps.create_table(sw.SparseSpec("t", 16, sw.Adam(lr=1, betas=(0, 0)), sw.Zeros()))
    ones = np.ones((50_000, 16), "f4")
    table.push(np.arange(300_000), np.tile(ones, (6, 1)))

    def train():
        rng = np.random.default_rng(0)
        while not stop.is_set():
            table.push(rng.choice(600_000, 50_000, replace=False), ones)

    with ThreadPoolExecutor() as pool:
        training = pool.submit(train)
        wait_for(lambda: table.stats().rows > 350_000)
        ps.save(name)
        stop.set()
        training.result()
    manifest = json.loads((store / name / "manifest.json").read_text())
    pieces = [
        unframe((store / name / manifest["save_id"] / piece["file"]).read_bytes())
        for piece in manifest["tables"]["t"]["pieces"]
    ]
    assert len(pieces) > 4
    steps = np.concatenate([piece["state"][:, -1] for piece in pieces])
    assert steps.max() > 1
    assert_array_equal(np.concatenate([piece["weights"][:, 0] for piece in pieces]), -steps)


@pytest.mark.slow
def test_loading_twenty_times_does_not_grow_memory(connect, name):
    ps = connect(2)
    ps.create_table(sw.SparseSpec("t", 16)).push(np.arange(400_000), np.ones((400_000, 16), "f4"))
    ps.save(name)
    resident = []
    for _ in range(20):
        ps.load(name)
        resident.append(sum(shard.resident_bytes for shard in ps.shards()))
    assert min(resident[-3:]) - min(resident[2:5]) < ps.table("t").stats().bytes / 4


def test_a_save_leaves_another_writer_s_pieces_until_they_are_abandoned(connect, store, name):
    ps = connect("local")
    step(ps, 0)
    piece = store / name / "save-1000-abc/table0-shard0-0.rows"
    piece.parent.mkdir(parents=True)
    piece.touch()
    ps.save(name)
    assert piece.exists()
    os.utime(piece, (0, time.time() - 3700))
    ps.save(name)
    assert not piece.parent.exists()


def test_two_clusters_may_save_one_name_at_once(connect, name):
    clients = [connect("local"), connect("local")]

    def keep_saving(ps):
        step(ps, 0)
        for _ in range(30):
            ps.save(name)

    with ThreadPoolExecutor() as pool:
        list(pool.map(keep_saving, clients))
    clients[0].load(name)
    assert bits(clients[0]) == bits(clients[1])


def test_a_newer_checkpoint_is_not_overwritten(connect, store, name, caplog):
    ps = connect("local")
    step(ps, 0)
    ps.save(name)
    edit(store / name / "manifest.json", as_version_4)
    with raises_code("checkpoint_too_new", sw.CheckpointError):
        ps.save(name)
    assert name not in [each.name for each in ps.checkpoints()]
    assert f"'{name}' has format version 4" in caplog.text
    with raises_code("checkpoint_too_new", sw.CheckpointError):
        ps.checkpoint(name)
    ps.delete_checkpoint(name)


def test_one_checkpoint_is_described_from_its_manifest_alone(ps, connect, store, name):
    ps.create_table(sw.SparseSpec("t", 2)).set([1, 2, 3], np.ones((3, 2)))
    ps.save(name, metadata={"step": 7}, attachments={"notes": b"text"})
    for piece in (store / name).glob("*/*.rows"):
        piece.unlink()
    for described in ps.checkpoint(name), connect(2, namespace="other").checkpoint(f"{name}@"):
        assert (described.name, described.tables) == (name, {"t": 3})
        assert (described.metadata, described.attachments) == ({"step": 7}, ["notes"])
    with pytest.raises(sw.NotFoundError, match=f"^there is no checkpoint '{name}x'.*{name}"):
        ps.checkpoint(f"{name}x")
    ps.delete_checkpoint(name)
