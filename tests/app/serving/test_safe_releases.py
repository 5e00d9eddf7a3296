"""`publish` keeps diverged and incomplete models out of production, and `prune` asks first."""

import json
import os
import pty
import subprocess
from unittest import mock

import numpy as np
import pytest

import shardwell as sw
from shardwell_server.checkpoints import manifest, non_finite
from shardwell_server.checkpoints.reader import CheckpointReader
from shardwell_server.stores.folder import FolderStore
from support import needs
from support.shards import SHARDWELL, Shards, http, run, wait_for

SPEC = sw.SparseSpec("t", 2, sw.SGD(lr=10), sw.Zeros())


@pytest.fixture
def ps(connect, name):
    ps = connect(2, namespace=name)
    ps.create_table(SPEC).set(np.arange(20), np.ones((20, 2)))
    return ps


def overflow(table, keys):
    table.push(keys, np.full((len(keys), 2), 1e38))
    assert not np.isfinite(table.pull(keys)).any()


def refusal(ps, checkpoint):
    before = ps.releases()
    with pytest.raises(sw.ConflictError) as raised:
        ps.publish(checkpoint)
    assert raised.value.code == "unsafe_release" and ps.releases() == before
    return raised.value.detail


@pytest.mark.parametrize("kind", ["sparse", "dense", "counted"])
def test_non_finite_weights_are_published_only_by_force(ps, kind):
    if kind == "dense":
        ps.create_table(sw.DenseSpec("bad", (100,), sw.SGD(lr=10))).push(np.eye(100)[99] * 1e38)
    else:
        changes = {"counts": sw.Counts()} if kind == "counted" else {}
        overflow(ps.create_table(SPEC.with_changes({"name": "bad", **changes})), [3])
    ps.save("diverged")
    assert "1 rows of table 'bad'" in refusal(ps, "diverged")
    assert ps.publish("diverged", force=True).name == "diverged"


@pytest.mark.parametrize("is_counted", [True, False])
def test_only_rows_that_an_incremental_checkpoint_would_load_count(ps, store, is_counted):
    def save(name, base):
        ps.save(name, base=base)
        if not is_counted:  # as releases before 0.3 wrote it
            folder = store / f"{name}@{ps.namespace}"
            saved = manifest.decode(name, (folder / "manifest.json").read_bytes())
            for table in saved.tables.values():
                table.pieces[:] = [
                    piece.with_changes({"non_finite": None}) for piece in table.pieces
                ]
            (folder / "manifest.json").write_bytes(manifest.encode(saved))
            (folder / saved.save_id / "index.json").write_bytes(saved.index())

    table = ps.table("t")
    overflow(table, [1, 2, 3])
    save("a", None)
    table.set([1, 9], np.zeros((2, 2)))
    save("b", "a")
    table.delete([2])
    save("c", "b")
    table.set([3], [[0, 0]])
    save("d", "c")
    overflow(table, [1])
    save("e", "d")
    whole, *increments = ps.checkpoints()
    assert all(checkpoint.bytes < whole.bytes for checkpoint in increments[1:])
    for name, rows in {"a": 3, "b": 2, "c": 1, "e": 1}.items():
        assert f"in {rows} rows" in refusal(ps, name)
    ps.publish("d")


def test_a_healthy_checkpoint_is_known_to_be_finite_without_reading_rows(ps, store):
    ps.save("a")
    contents = CheckpointReader.of(FolderStore(store), f"a@{ps.namespace}")
    with mock.patch.object(CheckpointReader, "read", side_effect=AssertionError):
        assert non_finite.rows_by_table(contents) == {}


def test_a_release_must_have_the_tables_and_dense_weights_of_the_current_one(ps, clusters):
    ps.create_table(SPEC.with_changes({"name": "u"}))
    ps.save("full", attachments={"torch": b"any bytes"})
    ps.save("one-table", tables=["t"], base="full", attachments={"torch": b""})
    ps.save("rows-only")
    ps.publish("full")
    assert "table 'u'" in refusal(ps, "one-table")
    assert "dense weights" in refusal(ps, "rows-only")
    ps.publish("one-table", channel="other")
    command = "publish", "rows-only", "--url", clusters[2].urls[1], "--namespace", ps.namespace
    assert run(*command, check=False).returncode == 1
    run(*command, "--force")
    assert ps.publish("full").name == "full"


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_pytorch_weights_must_be_finite_and_present(ps, dtype):
    torch, swt = needs.module("torch"), needs.module("shardwell.torch")
    model = torch.nn.Linear(2100, 2100).to(getattr(torch, dtype))  # several pieces
    model.register_buffer("mask", torch.tensor([0, -np.inf]))
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)  # whose best is infinite
    model.weight.data[0, 0] = -torch.finfo(model.weight.dtype).max
    swt.save(ps, "good", {"model": model, "optimizer": optimizer, "scheduler": scheduler})
    ps.publish("good")
    for key, value in [("weight", -np.inf), ("bias", np.nan), ("mask", np.nan)]:
        values = getattr(model, key).data.view(-1)
        values[-1] = value
        swt.save(ps, "next", {"model": model})
        assert f"'model.{key}'" in refusal(ps, "next")
        values[-1] = 0
    swt.save(ps, "no-model", {"optimizer": optimizer})
    assert "dense weights of 'model'" in refusal(ps, "no-model")
    swt.save(ps, "next", {"model": model})
    ps.publish("next")


@pytest.mark.slow
def test_a_schedule_counts_a_refusal_as_a_failure_and_resumes_after_a_repair(tmp_path):
    def has_failed():
        return "failed_saves_total 0.0" not in http.get(f"{shards.url}/metrics").text

    flags = ["--save-every=0.1", "--keep=1", "--publish=prod"]
    with Shards(1, tmp_path, flags) as shards, sw.connect_sync(shards.url) as ps:
        table = ps.create_table(SPEC)
        wait_for(ps.releases)
        overflow(table, [1])
        wait_for(has_failed)
        last_good = ps.releases()[-1].name
        assert np.isfinite(ps.load_table("t", last_good, into="copy").pull([1])).all()
        table.delete([1])
        wait_for(lambda: ps.releases()[-1].name != last_good)


def test_rollbacks_stay_in_the_history(ps):
    for name in "abcd":
        ps.save(name)
    for name in "abc":
        ps.publish(name)
    ps.rollback()
    ps.rollback()
    ps.publish("d")
    ps.publish("b")
    assert ps.rollback().name == "d"
    history = {each.name: [later.name for later in each.withdrawn] for each in ps.releases()}
    assert list(history.items()) == [("a", ["b", "c"]), ("d", ["b"])]


def test_a_channel_without_a_history_opens(ps, store):
    ps.save("a"), ps.save("b")
    ps.publish("a"), ps.publish("b")
    channel = json.loads((path := store / f".channels/prod@{ps.namespace}").read_text())
    for release in channel["releases"]:
        del release["withdrawn"]
    del channel["checksum"]
    path.write_text(json.dumps(channel | {"version": 1}))
    assert [release.name for release in ps.rollback().withdrawn] == ["b"]


@pytest.mark.slow
def test_prune_asks_on_a_terminal_before_it_deletes_a_last_copy(ps, clusters):
    def prune(keep, answer):
        command = [SHARDWELL, "prune", "day-*", f"--keep={keep}", f"--url={clusters[2].url}"]
        keyboard, terminal = pty.openpty()
        os.write(keyboard, answer)
        command.append(f"--namespace={ps.namespace}")
        subprocess.run(command, stdin=terminal, stderr=terminal, timeout=120, check=False)
        os.close(keyboard), os.close(terminal)
        return [checkpoint.name for checkpoint in ps.checkpoints()]

    ps.create_table(SPEC.with_changes({"name": "u"})).set([1], [[1, 1]])
    ps.save("day-1"), ps.save("day-2")
    ps.save("day-3", tables=["t"])
    assert prune(2, b"n\n") == ["day-2", "day-3"]  # day-2 continues day-1, so it does not ask
    assert prune(1, b"n\n") == ["day-2", "day-3"]
    assert prune(1, b"y\n") == ["day-3"]


def test_a_release_must_not_empty_a_table(ps):
    ps.create_table(SPEC.with_changes({"name": "always-empty"}))
    ps.save("a"), ps.save("b")
    ps.publish("a"), ps.publish("b")
    ps.table("t").delete(np.arange(20))
    ps.save("emptied", base="b")
    assert "table 't'" in refusal(ps, "emptied")
    assert ps.publish("emptied", force=True).name == "emptied"


@pytest.mark.slow
def test_a_release_must_have_every_dense_weight_of_the_current_one(ps):
    torch, swt = needs.module("torch"), needs.module("shardwell.torch")
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(3)))
    swt.save(ps, "whole", {"model": model})
    swt.save(ps, "part", {"model": model[:2]})
    ps.publish("part"), ps.publish("whole")
    assert "'model.2.weight'" in refusal(ps, "part")
