"""`save` covers every namespace, and `load` brings them back without rolling any back."""

import json
import os

import pytest

import shardwell as sw
from support.shards import Shards, run


@pytest.fixture
def teams(cluster):
    cluster.write(1)
    cluster.write(2, namespace="a")
    cluster.write(3, "ads", namespace="b")
    return cluster


def test_save_and_load_move_every_namespace_to_another_cluster(teams):
    saved = teams.run("save", "move").stdout
    assert "the default namespace" in saved and "'a'" in saved and "'b'" in saved
    with Shards(1, teams.shards.store) as other:
        loaded = json.loads(run("load", "move", "--json", "--url", other.url).stdout)
        assert (loaded["namespaces"], loaded["metadata"]) == (["", "a", "b"], {})
        for namespace, table, value in (("", "emb", 1), ("a", "emb", 2), ("b", "ads", 3)):
            with sw.connect_sync(other.url, namespace=namespace) as ps:
                assert ps.table(table).pull([1, 2]).tolist() == [[value]] * 2


@pytest.mark.slow
def test_a_chosen_namespace_is_the_only_one_saved_or_loaded(teams):
    teams.run("save", "flag", "--namespace=a")
    teams.run("save", "variable", env=os.environ | {"SHARDWELL_NAMESPACE": "b"})
    saved = json.loads(teams.run("save", "default", "--namespace", "", "--json").stdout)
    assert saved.keys() == sw.Checkpoint.model_fields.keys()
    assert teams.checkpoints() == ["default", "flag@a", "variable@b"]
    teams.run("save", "all")
    teams.drop_tables()
    teams.run("load", "all", "--namespace", "")
    assert teams.values() == {"emb": 1}


def test_load_leaves_the_live_tables_of_other_namespaces_and_says_so(teams):
    teams.run("save", "nightly")
    teams.write(10)
    teams.write(20, namespace="a")
    teams["b"].drop_table("ads")
    assert "--namespace a" in teams.run("load", "nightly").stderr
    assert teams.values() == {"emb": 1, "emb@a": 20, "ads@b": 3}
    teams.run("load", "nightly", "--namespace=a")
    assert teams.values()["emb@a"] == 2


@pytest.mark.slow
def test_load_ignores_a_checkpoint_that_only_shares_the_name(teams):
    teams.run("save", "best")
    teams["a"].save("best")
    teams.drop_tables()
    assert "--namespace a" in teams.run("load", "best").stderr
    assert teams.values() == {"emb": 1, "ads@b": 3}


@pytest.mark.parametrize("dropped", [["ads@b"], ["ads@b", "emb@a"]])
@pytest.mark.slow
def test_load_does_not_revive_a_namespace_that_the_latest_save_lacked(teams, dropped):
    teams.run("save", "nightly")
    for table in dropped:
        teams["*"].drop_table(table)
    expected = teams.values()
    teams.run("save", "nightly")
    teams.drop_tables()
    teams.run("load", "nightly")
    assert teams.values() == expected


@pytest.mark.slow
def test_an_empty_default_namespace_is_no_error(cluster):
    assert cluster.run("save", "move", check=False).returncode == 1
    cluster.write(2, namespace="a")
    saved = json.loads(cluster.run("save", "move", "--json").stdout)
    assert saved["namespaces"]["a"]["tables"] == {"emb": 2}
    assert cluster.run("load", "move", check=False).returncode == 1  # it could load nothing
    cluster.drop_tables()
    cluster.run("load", "move")
    assert cluster.values() == {"emb@a": 2}


@pytest.mark.slow
def test_a_namespace_that_lacks_the_base_is_saved_in_full(teams):
    teams["a"].save("monday")
    assert teams.run("save", "tuesday", "--base=typo", check=False).returncode == 1
    assert teams.checkpoints() == ["monday@a"]
    saved = json.loads(teams.run("save", "tuesday", "--base=monday", "--json").stdout)
    bases = {namespace: checkpoint["base"] for namespace, checkpoint in saved["namespaces"].items()}
    assert bases == {"": None, "a": "monday", "b": None}
    assert saved["tables"] == {"emb": 2}


@pytest.mark.slow
def test_the_table_flag_selects_in_every_namespace(teams):
    teams.write(4, "other", namespace="a")
    teams.run("save", "part", "--table=emb")
    assert teams.checkpoints() == ["part", "part@a"]
    teams.run("save", "all")
    teams.drop_tables()
    teams.run("load", "all", "--table=other", "--table=ads")
    assert teams.values() == {"ads@b": 3, "other@a": 4}


@pytest.mark.slow
def test_a_failure_in_one_namespace_does_not_stop_the_others(teams):
    teams["a"].save("release")
    teams["a"].publish("release")
    done = teams.run("save", "release", "--json", check=False)
    saved = json.loads(done.stdout)
    assert (done.returncode, list(saved["errors"])) == (1, ["a"])
    assert list(saved["namespaces"]) == ["", "b"]
    assert teams.checkpoints() == ["release", "release@a", "release@b"]


@pytest.mark.slow
def test_save_says_under_which_name_it_kept_another_model(cluster):
    cluster.write(1, namespace="a")
    cluster["a"].save("model")
    cluster.drop_tables()
    cluster.write(2, namespace="a")
    notice = cluster.run("save", "model").stderr
    (kept,) = {checkpoint.name for checkpoint in cluster["a"].checkpoints()} - {"model"}
    assert notice.count(kept) == 1
    cluster.run("checkpoints", "delete", kept, "model", "--namespace=a")
    assert cluster.checkpoints() == []


@pytest.mark.parametrize(
    ("namespace", "metadata", "flags"),
    [
        ("a", {"step": 9}, []),
        ("a", {}, []),
        ("a", {"step": 9}, ["--namespace=a"]),
        ("", {"step": 9}, []),
    ],
)
@pytest.mark.slow
def test_save_keeps_a_trainers_checkpoint_once(teams, namespace, metadata, flags):
    ps = teams[namespace]
    ps.table("emb").set([1], [[5]])
    ps.save("best", metadata=metadata)
    ps.table("emb").set([1], [[6]])
    notice = teams.run("save", "best", *flags).stderr
    teams.run("save", "best", *flags)
    (kept,) = [name.partition("@")[0] for name in teams.checkpoints() if name.startswith("kept-")]
    assert kept in notice
    assert (ps.load(kept), ps.table("emb").pull([1]).item()) == (metadata, 5)
