"""`checkpoints copy` and `show`, against real shards, folders and an S3 server."""

import json
import os
import shutil

import numpy as np
import pytest

import shardwell as sw
from support.shards import Shards, run


@pytest.fixture
def week(cluster):
    """A cluster save `monday`, and an incremental `tuesday`, in two namespaces."""
    for value, name, flags in (1, "monday", []), (2, "tuesday", ["--base=monday"]):
        cluster.write(value)
        cluster.write(10 * value, namespace="exp")
        cluster.run("save", name, *flags)
    return cluster


def names_in(store):
    with sw.connect_sync("local", checkpoints=store, namespace="*") as ps:
        return sorted(checkpoint.name for checkpoint in ps.checkpoints())


def test_a_copy_restores_every_namespace_after_the_store_is_lost(week, tmp_path):
    copied = week.run("checkpoints", "copy", "tuesday", tmp_path).stdout
    assert f"copied tuesday@exp to {tmp_path}, and verified it" in copied
    week.drop_tables()
    for folder in week.shards.store.glob("*day*"):
        shutil.rmtree(folder)
    run("checkpoints", "copy", "tuesday", week.shards.store, "--checkpoints", tmp_path)
    week.run("load", "tuesday")
    assert week.values() == {"emb": 2, "emb@exp": 20}


def test_load_says_when_it_leaves_out_dense_weights(week):
    with sw.connect_sync(week.shards.url) as ps:
        ps.save("model", attachments={"torch": b"dense weights"})
    assert "shardwell.torch.load" in week.run("load", "model").stderr
    assert "dense weights" not in week.run("load", "monday", "--namespace=").stderr


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["tuesday", "--namespace="], ["tuesday"]),
        (["tuesday", "--namespace=exp", "--name=best"], ["best@exp"]),
        (["tuesday@exp"], ["tuesday@exp"]),
    ],
)
def test_one_namespace_is_copied_if_it_is_chosen(week, tmp_path, arguments, expected):
    week.run("checkpoints", "copy", *arguments, tmp_path)
    assert names_in(tmp_path) == expected


@pytest.mark.slow
def test_a_name_in_the_destination_is_replaced_only_on_request(week, tmp_path):
    def copy(name, *flags):
        return week.run("checkpoints", "copy", name, tmp_path, "--name=last", *flags, check=False)

    assert copy("monday").returncode == 0
    assert [
        each["was_there"] for each in json.loads(copy("monday", "--json").stdout)["copies"]
    ] == [
        True,
        True,
    ]
    assert "give --name or --replace" in copy("tuesday").stderr
    next(tmp_path.glob("last/*/*.rows")).unlink()
    assert "not as an intact copy" in copy("monday").stderr
    assert copy("tuesday", "--replace").returncode == 0
    with sw.connect_sync("local", checkpoints=tmp_path, namespace="exp") as ps:
        assert ps.load_table("emb", "last").pull([1]) == 20
        ps.publish("last")
    assert "last two releases" in copy("monday", "--replace").stderr
    with sw.connect_sync("local", checkpoints=tmp_path) as ps:  # nor was the other one replaced
        assert ps.load_table("emb", "last").pull([1]) == 2


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["tusday", "backup"], 1, "Did you mean 'tuesday'"),
        (["tuesday", "s3:/bucket"], 2, "DEST must be"),
        (["tuesday", "host:backups"], 2, "DEST must be"),
        (["tuesday", ""], 2, "DEST must be"),
        (["tuesday", "gs://bucket"], 1, "a folder or s3://"),
        (["tuesday", "backup", "--name=../up"], 2, "--name must be"),
        (["../tuesday", "backup"], 1, "there is no checkpoint"),
    ],
)
def test_a_bad_copy_changes_nothing(week, tmp_path, arguments, status, message):
    refused = week.run("checkpoints", "copy", *arguments, cwd=tmp_path, check=False)
    assert refused.returncode == status and message in refused.stderr
    assert list(tmp_path.iterdir()) == []


def test_show_describes_an_incremental_checkpoint_and_its_copy(cluster, tmp_path):
    ps = cluster[""]
    (table := ps.create_table(sw.SparseSpec("emb", 4))).push(np.arange(1000), np.ones((1000, 4)))
    ps.save("monday")
    table.push([1], np.ones((1, 4)))
    ps.save("tuesday", base="monday", metadata={"note": "\x1b[2J"}, attachments={"words": b"abc"})
    ps.publish("tuesday")
    shown = json.loads(cluster.run("checkpoints", "show", "tuesday", "--json").stdout)
    stored_bytes = sum(path.stat().st_size for path in cluster.shards.store.rglob("*.rows"))
    assert (shown["total_bytes"], shown["tables"]["emb"]["rows"]) == (stored_bytes + 3, 1000)
    assert (shown["base"], shown["published"], shown["shards"]) == ("monday", ["prod"], 2)
    assert not shown["stands_alone"] and shown["attachments"] == {"words": 3}
    cluster.run("checkpoints", "copy", "tuesday", tmp_path)
    text = run("checkpoints", "show", "tuesday", "--checkpoints", tmp_path).stdout
    assert "all in its own folder" in text and "\x1b" not in text

    shutil.copytree(cluster.shards.store / "tuesday", tmp_path / "by-hand/tuesday")
    broken = run(
        "checkpoints", "show", "tuesday", "--checkpoints", tmp_path / "by-hand", check=False
    )
    assert broken.returncode == 1 and "index.json is missing" in broken.stderr


@pytest.mark.slow
def test_copies_go_to_within_and_from_s3_and_can_be_served(week, s3, tmp_path):
    own = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    env = own | s3.environment
    first, second = "s3://models/copies/first", "s3://models/copies/second"
    week.run("checkpoints", "copy", "tuesday", first, env=env)
    run("checkpoints", "copy", "tuesday", second, "--checkpoints", first, env=env)
    run("checkpoints", "copy", "tuesday", tmp_path, "--checkpoints", second, env=env)
    assert names_in(tmp_path) == ["tuesday", "tuesday@exp"]
    run("publish", "tuesday", "--checkpoints", tmp_path)
    for flag in "--channel=prod", "--follow=tuesday":
        with (
            Shards(1, tmp_path, ["--read-only", flag]) as served,
            sw.connect_sync(served.url) as ps,
        ):
            assert ps.table("emb").pull([1]) == 2


@pytest.mark.slow
def test_only_the_admin_token_copies_rows_through_a_shard(tmp_path):
    for scope in "read", "admin":
        (tmp_path / scope).write_text(f"{scope}-token-0123456789")
    with Shards(1, tmp_path / "store", [f"--tokens={tmp_path}"]) as shards:
        with sw.connect_sync(shards.url, token="admin-token-0123456789") as ps:
            ps.create_table(sw.SparseSpec("t", 1)).set([1], [[1]])
            ps.save("a")
            ps.save("b", base="a")

        def call(scope, *arguments):
            env = os.environ | {"SHARDWELL_TOKEN_FILE": str(tmp_path / scope)}
            return run(*arguments, "--url", shards.url, env=env, check=False)

        assert call("read", "checkpoints", "show", "b").returncode == 0
        assert call("read", "doctor", "--ignore=durability").returncode == 0
        assert "admin scope" in call("read", "checkpoints", "copy", "b", tmp_path / "out").stderr
        assert not (tmp_path / "out/b").exists()
        assert call("admin", "checkpoints", "copy", "b", tmp_path / "out").returncode == 0
