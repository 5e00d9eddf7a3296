"""A save keeps, under another name, any checkpoint that it does not fully replace."""

import json
import os
import shutil
import time

import numpy as np
import pytest

import shardwell as sw
from shardwell_server.stores.folder import FolderStore
from support import needs
from support.shards import ROOT, Shards, run, wait_for

KEYS = np.arange(50)


def train(ps, table, value):
    spec = sw.SparseSpec(table, 1, sw.Sum(), sw.Zeros())
    ps.create_table(spec).set(KEYS, np.full((KEYS.size, 1), value))


def saved_value(ps, checkpoint, table):
    (value,) = np.unique(ps.load_table(table, checkpoint, into="copy").pull(KEYS))
    ps.drop_table("copy")
    return value


def names(ps):
    return [checkpoint.name for checkpoint in ps.checkpoints()]


def replace_model(ps, name="model"):
    """Save a model of ones, then an unrelated one of twos. Return the name of the first."""
    train(ps, "t", 1)
    ps.save(name)
    ps.drop_table("t")
    train(ps, "t", 2)
    return ps.save(name).kept_as


@pytest.fixture
def local(tmp_path):
    with sw.connect_sync("local", checkpoints=tmp_path) as ps:
        yield ps


@pytest.mark.parametrize("base", [None, "model"])
@pytest.mark.parametrize("loss", ["recreated", "cleared", "dropped", "subset", "attachment"])
def test_a_checkpoint_that_is_not_fully_replaced_is_kept(connect, store, name, caplog, loss, base):
    namespace = name
    ps = connect(2, namespace=namespace)
    train(ps, "large", 1)
    ps.create_table(sw.SparseSpec("small", 1)).set([7], [[7]])
    ps.save("model")
    ps.table("large").set(KEYS, np.full((KEYS.size, 1), 2))
    old = ps.save("model", base="model", metadata={"step": 9}, attachments={"words": b"a,b"})
    assert old.kept_as is None

    if loss in ("recreated", "dropped"):
        ps.drop_table("small")
    if loss == "recreated":
        ps.create_table(sw.SparseSpec("small", 1))
    if loss == "cleared":
        ps.table("small").clear()
    train(ps, "large", 3)
    options = {
        "tables": ["large"] if loss == "subset" else None,
        "attachments": None if loss == "attachment" else {"words": b"c"},
    }
    kept = ps.save("model", base=base, **options).kept_as
    assert kept in caplog.text and ("'words'" if loss == "attachment" else "'small'") in caplog.text
    assert ps.save("model", base=base, **options).kept_as is None
    assert names(ps) == [kept, "model"] and saved_value(ps, "model", "large") == 3
    assert not list(store.glob(f"kept-*@{namespace}/*/*.rows"))

    ps.delete_checkpoint("model")
    assert ps.verify_checkpoint(kept).bytes == old.bytes
    assert (ps.load(kept), ps.attachment(kept, "words")) == ({"step": 9}, b"a,b")
    assert ps.pull({"small": [7]})["small"] == 7 and saved_value(ps, kept, "large") == 2
    ps.delete_checkpoint(kept)
    assert not list(store.glob(f"*@{namespace}"))


def test_saving_one_run_again_and_again_leaves_no_copy(connect, name):
    ps = connect(2, namespace=name)
    train(ps, "t", 0)
    for step in range(3):
        train(ps, f"added-{step}", step)
        ps.save("model", attachments={"state": bytes(step)})
        ps.drop_table("t")
        if step == 1:
            ps.create_table(sw.SparseSpec("t", 1, sw.Sum(), sw.Zeros()))
        ps.load("model", merge=step == 1)
    assert ps.save("model", attachments={"state": b""}).warning is None
    assert names(ps) == ["model"]


def test_a_kept_checkpoint_is_a_base_and_survives_sweeps_and_patterns(local, tmp_path, monkeypatch):
    kept = replace_model(local)
    later = time.time() + 7200
    monkeypatch.setattr(time, "time", lambda: later)
    with sw.connect_sync("local", checkpoints=tmp_path) as ps:
        train(ps, "t", 3)
        ps.save("other")  # the first save of a process sweeps every name
        assert ps.prune("*", keep=0) == ["model", "other"]
        ps.load(kept)
        for base, name in [(kept, "child"), ("child", "grandchild")]:
            ps.save(name, base=base)
        assert ps.prune("kept-*", keep=0) == [kept]
        assert saved_value(ps, "grandchild", "t") == 1


def test_a_kept_checkpoint_can_be_the_base_of_the_run_that_it_came_from(local):
    train(local, "t", 1)
    local.save("model", attachments={"state": b"1"})
    kept = local.save("model").kept_as
    local.save("child", base=kept)
    local.delete_checkpoint(kept)
    local.delete_checkpoint("model")
    assert saved_value(local, "child", "t") == 1


def test_the_longest_names_get_distinct_kept_names(tmp_path):
    with sw.connect_sync("local", checkpoints=tmp_path, namespace="n" * 64) as ps:
        kept = []
        for last in "ab":
            kept.append(replace_model(ps, "m" * 127 + last))
            ps.drop_table("t")
        assert len(set(kept)) == 2 and [saved_value(ps, name, "t") for name in kept] == [1, 1]


@pytest.mark.parametrize("name", ["version-1", "version-1-increment"])
def test_a_format_1_checkpoint_is_kept_unless_it_was_loaded(local, tmp_path, name):
    shutil.copytree(ROOT / "tests/formats", tmp_path, dirs_exist_ok=True)
    local.load(name)
    digest = local.table("emb").digest()
    local.table("emb").clear()
    kept = local.save(name).kept_as
    local.delete_checkpoint(name)
    local.load(kept)
    assert local.table("emb").digest() == digest
    assert local.save(kept).kept_as is None


@pytest.mark.parametrize("attachment", ["covers", "folder", "save_id", "layers"])
def test_an_attachment_with_the_name_of_a_manifest_field_is_kept(local, attachment):
    train(local, "t", 1)
    local.save("model", attachments={attachment: b"jazz"})
    assert local.attachment(local.save("model").kept_as, attachment) == b"jazz"


def test_pytorch_state_in_a_table_counts_as_the_attachment(local):
    train(local, "t", 1)
    for name in ("resumed", "stripped"):
        local.create_table(sw.DenseSpec("_torch.0a1b", (3,)))
        local.save(name, tables=["t", "_torch.0a1b"])
    assert local.save("resumed", attachments={"torch": b""}).kept_as is None
    assert local.save("stripped").kept_as is not None


@pytest.mark.slow
def test_pytorch_state_is_kept_only_if_an_object_is_missing(connect, name):
    torch, swt = needs.module("torch"), needs.module("shardwell.torch")
    ps = connect(2, namespace=name)
    model = torch.nn.Sequential(torch.nn.EmbeddingBag(100, 4), torch.nn.Linear(4, 1))
    swt.offload(model, ps)
    objects = {"model": model, "head": torch.nn.Linear(1, 1)}
    for _ in range(2):
        swt.save(ps, "latest", objects)
        swt.load(ps, "latest", objects)
    assert names(ps) == ["latest"]
    swt.save(ps, "latest", {"model": model})
    said = run("save", "latest", "--namespace", name, "--url", ps.shards()[0].peers[0]).stderr
    with_head, with_model, _ = names(ps)
    assert with_model in said
    swt.load(ps, with_head, objects)
    swt.load(ps, with_model, {"model": model})


def test_the_pieces_of_a_damaged_manifest_stay_until_they_are_deleted(local, tmp_path, monkeypatch):
    train(local, "t", 1)
    local.save("base")
    train(local, "t", 2)
    local.save("model", base="base")
    local.delete_checkpoint("base")
    pieces, manifest = set(tmp_path.rglob("*.rows")), tmp_path / "model/manifest.json"
    manifest.write_bytes(damaged := manifest.read_bytes()[:-1])
    kept = local.save("model").kept_as
    later = time.time() + 7200
    monkeypatch.setattr(time, "time", lambda: later)
    with sw.connect_sync("local", checkpoints=tmp_path) as ps:
        train(ps, "t", 3)
        ps.save("other")
        assert len(pieces) == 2 and all(piece.exists() for piece in pieces)
        assert next(tmp_path.glob(f"{kept}/*/damaged-manifest.json")).read_bytes() == damaged
        ps.delete_checkpoint(kept)
        assert not any(piece.exists() for piece in pieces) and not (tmp_path / kept).exists()
        assert saved_value(ps, "model", "t") == 2


@pytest.mark.parametrize("failing", ["kept-", "model/"])
def test_a_failure_at_either_manifest_loses_nothing(local, monkeypatch, failing):
    put = FolderStore.put

    def put_or_fail(store, key, parts):
        if key.startswith(failing) and key.endswith("manifest.json"):
            raise sw.CheckpointError("the disk is full", "store_failed")
        put(store, key, parts)

    train(local, "t", 1)
    local.save("model")
    local.table("t").clear()
    with monkeypatch.context() as patch, pytest.raises(sw.CheckpointError):
        patch.setattr(FolderStore, "put", put_or_fail)
        local.save("model")
    assert saved_value(local, "model", "t") == 1
    kept = local.save("model").kept_as
    assert names(local) == [kept, "model"] and saved_value(local, kept, "t") == 1


@pytest.mark.slow
def test_a_checkpoint_is_kept_in_s3(s3):
    environment = {key: value for key, value in os.environ.items() if not key.startswith("AWS_")}
    with (
        Shards(2, "s3://models/kept", env=environment | s3.environment) as shards,
        sw.connect_sync(shards.url) as ps,
    ):
        kept = replace_model(ps)
        ps.delete_checkpoint("model")
        assert saved_value(ps, kept, "t") == 1
        ps.delete_checkpoint(kept)
        assert s3.keys("kept") == ["kept/.changed"]


@pytest.mark.slow
def test_a_follower_takes_only_missing_tables_from_a_kept_checkpoint(local, tmp_path):
    train(local, "u", 5)
    unrelated = replace_model(local)
    train(local, "u", 6)
    local.save("model")
    train(local, "t", 3)
    local.save("model", tables=["t"], base="model")
    local.save("experiment", base=unrelated)
    with (
        Shards(1, tmp_path, ["--read-only", "--follow=model"]) as serving,
        sw.connect_sync(serving.url) as reader,
    ):
        rows = reader.pull({"t": [0], "u": [0]})
        assert (reader.version, rows["t"], rows["u"]) == ("model", 3, 6)
        local.delete_checkpoint("model")
        wait_for(lambda: reader.shards()[0].standing.problem)
        assert reader.shards()[0].standing.version == "model"


@pytest.mark.slow
@pytest.mark.parametrize("change", ["rerun", "reshaped", "new layer", "fewer layers", "diverged"])
def test_dense_weights_that_a_save_does_not_continue_are_kept(local, change):
    torch, swt = needs.module("torch"), needs.module("shardwell.torch")

    def build(width=4):
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(width, 4), torch.nn.Linear(4, 1))

    model = build()
    model[1].bias.data.fill_(7)
    swt.save(local, "model", {"model": model})
    if change == "new layer":
        model[1] = torch.nn.Linear(4, 1)
    elif change == "diverged":
        model[1].bias.data.fill_(np.nan)
    else:
        model = {"rerun": build(), "reshaped": build(2), "fewer layers": model[:1]}[change]
    for _ in range(2):
        swt.save(local, "model", {"model": model})
    kept, _ = names(local)
    swt.load(local, kept, {"model": (restored := build())})
    assert restored[1].bias.item() == 7


@pytest.mark.slow
def test_a_resumed_model_leaves_no_copy_and_its_lineage_is_invisible(local):
    torch, swt = needs.module("torch"), needs.module("shardwell.torch")
    for restart in range(3):
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
        keys, torch_random = list(model.state_dict()), torch.get_rng_state()
        if restart:
            assert swt.load(local, "model", {"model": model}) == {}
        swt.save(local, "model", {"model": model})
        assert list(model.state_dict()) == keys and torch.equal(torch.get_rng_state(), torch_random)
    assert names(local) == ["model"]


@pytest.mark.slow
@pytest.mark.parametrize("is_loaded", [True, False])
@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_pytorch_state_without_a_lineage_is_kept_unless_it_was_loaded(local, release, is_loaded):
    torch, swt = needs.module("torch"), needs.module("shardwell.torch")
    weights = ["dict", ["tuple", "weight", ["tensor", "0"]]]
    tree = json.dumps({"version": 1, "state": ["dict", ["tuple", "model", weights]]})
    content = needs.module("safetensors.torch").save(
        {"0": torch.ones(1, 1), "tree": torch.tensor(list(tree.encode()), dtype=torch.uint8)}
    )
    if release == "0.2":
        local.save("model", tables=[], attachments={"torch": content})
    else:
        stream = len(content).to_bytes(8, "little") + content
        floats = [int.from_bytes(stream[i : i + 3], "little") for i in range(0, len(stream), 3)]
        local.create_table(sw.DenseSpec("_torch.0a1b", (len(floats),))).set(floats)
        local.save("model", tables=["_torch.0a1b"])
    objects = {"model": torch.nn.Linear(1, 1, bias=False)}
    if is_loaded:
        swt.load(local, "model", objects)
    for _ in range(2):
        swt.save(local, "model", objects)
    assert len(names(local)) == (1 if is_loaded else 2)
