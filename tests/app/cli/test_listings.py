"""Lists of checkpoints, channels and namespaces, and what a mistyped name gets."""

import json

import pytest

import shardwell as sw
from support.terminal import on_terminal


@pytest.fixture
def teams(cluster):
    """The default namespace has published twice, and `exp` once."""
    for namespace, names in ("", ["monday", "tuesday"]), ("exp", ["trial"]):
        cluster.write(1, namespace=namespace)
        for name in names:
            cluster[namespace].save(name)
            cluster[namespace].publish(name)
    return cluster


def test_lists_say_what_is_published(teams):
    channels = json.loads(teams.run("channels", "list", "--json").stdout)["channels"]
    assert {name: each["releases"][-1]["name"] for name, each in channels.items()} == {
        "prod": "tuesday"
    }
    assert teams.run("channels", "list", "--namespace=exp").stdout.split()[-4:-2] == [
        "prod",
        "trial",
    ]
    _, monday, tuesday = teams.run("checkpoints", "list").stdout.splitlines()
    assert monday.endswith("prod (previous)") and tuesday.endswith("prod")
    teams[""].rollback()
    assert "on hold" in teams.run("channels", "list").stdout
    namespaces = json.loads(teams.run("namespaces", "list", "--json").stdout)["namespaces"]
    assert {name: (each["rows"], each["checkpoints"]) for name, each in namespaces.items()} == {
        "": (2, ["monday", "tuesday"]),
        "exp": (2, ["trial"]),
    }


def test_only_the_list_speaks_of_an_unreadable_checkpoint(cluster, tmp_path):
    (cluster.shards.store / "broken").mkdir()
    (cluster.shards.store / "broken/manifest.json").write_text("{")
    (cluster.shards.store / "loop").symlink_to("loop")
    listed = cluster.run("checkpoints", "list")
    assert "no readable checkpoints" in listed.stdout and "'broken' is damaged" in listed.stderr
    assert [*json.loads(cluster.run("checkpoints", "list", "--json").stdout)["unreadable"]] == [
        "broken"
    ]
    cluster.write(1)
    for command in "save a", "checkpoints show a", f"checkpoints copy a {tmp_path}", "publish a":
        assert cluster.run(*command.split()).stderr == ""
    (cluster.shards.store / "loop").unlink()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("load mondya", "Did you mean 'monday'"),
        ("publish Monday", "Did you mean 'monday'"),
        ("save new --base mondya", "Did you mean 'monday'"),
        ("checkpoints show mondya", "Did you mean 'monday'"),
        ("checkpoints verify trail --namespace exp", "Did you mean 'trial'"),
        ("checkpoints delete mondya", "Did you mean 'monday'"),
        ("checkpoints delete mondya tuesday", "Did you mean 'monday'"),
        ("checkpoints list --namespace epx", "Did you mean 'exp'"),
        ("checkpoints list --checkpoints chekpoints", "no checkpoint store at chekpoints"),
        ("channels list --namespace zzz", "(namespaces: exp)"),
        ("channels delete prod prdo", "Did you mean 'prod'"),
        ("rollback --channel prdo", "Did you mean 'prod'"),
        ("namespaces drop epx", "Did you mean 'exp'"),
        ("drop emb embb", "Did you mean 'emb'"),
    ],
)
def test_a_mistyped_name_gets_candidates_and_changes_nothing(teams, arguments, message):
    refused = teams.run(*arguments.split(), check=False)
    assert refused.returncode == 1 and message in refused.stderr
    assert teams.checkpoints() == ["monday", "trial@exp", "tuesday"]
    assert len(teams.values()) == 2 and len(teams[""].releases()) == 2


def test_an_empty_store_flag_does_not_mean_the_cluster(teams):
    done = teams.run("namespaces", "drop", "exp", "--force", "--checkpoints", "", check=False)
    assert done.returncode == 2 and "emb@exp" in teams.values()


def test_publishing_to_a_mistyped_channel_is_pointed_out(teams):
    assert "Did you mean 'prod'" in teams.run("releases", "--channel=prdo").stdout
    assert on_terminal(teams.url, "publish", "monday", "--channel=prdo") == (True, 1)
    assert teams[""].releases("prdo") == []
    assert on_terminal(teams.url, "publish", "monday", "--channel=canary") == (False, 0)
    assert "Did you mean 'prod'" in teams.run("publish", "monday", "--channel=prod2").stderr
    assert teams.run("publish", "monday", "--channel=prod2").stderr == ""


def test_candidates_are_never_another_namespaces(teams):
    with pytest.raises(sw.NotFoundError, match=r"'trail'$"):
        teams[""].load("trail")


def test_a_deleted_channel_no_longer_protects_its_checkpoints(teams):
    (teams.shards.store / ".channels/broken").write_text("{")
    assert "'broken' is damaged" in teams.run("channels", "list").stderr
    assert on_terminal(teams.url, "channels", "delete", "prod") == (True, 1)
    teams.run("channels", "delete", "prod", "broken")
    teams[""].delete_checkpoint("tuesday")
    assert teams[""].releases() == [] and len(teams["exp"].releases()) == 1


@pytest.mark.slow
def test_dropping_a_namespace_takes_all_that_it_has_and_nothing_else(teams):
    exp, store = teams["exp"], teams.shards.store
    exp.save("damaged")
    (store / "damaged@exp/manifest.json").write_text("{")
    exp.save("replaced", attachments={"a": b"a"})
    assert exp.save("replaced").kept_as
    teams.write(5, namespace="exp2")
    before = teams.checkpoints(), teams.values()

    assert teams.run("namespaces", "drop", "", check=False).returncode == 2
    assert "--force" in teams.run("namespaces", "drop", "exp", check=False).stderr
    assert len(teams.run("namespaces", "drop", "exp", "--dry-run").stdout.splitlines()) == 6
    assert on_terminal(teams.url, "namespaces", "drop", "exp", "--force") == (True, 1)
    assert (teams.checkpoints(), teams.values()) == before

    dropped = teams.run("namespaces", "drop", "exp", "--force").stdout
    assert "1 table, 4 checkpoints, 1 channel" in dropped
    assert (teams.checkpoints(), teams.values()) == (
        ["monday", "tuesday"],
        {"emb": 1, "emb@exp2": 5},
    )
    assert list(store.rglob("*@exp")) == [] and len(teams[""].releases()) == 2


def test_purge_works_on_a_cluster_and_on_a_store_alone(teams):
    assert teams.run("purge").stdout == "purged\n"
    assert teams.run("purge", "--checkpoints", teams.shards.store).stdout == "purged the store\n"
