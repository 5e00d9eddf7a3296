"""Commands ask on a terminal before they lose data, and check all names before they act."""

import pytest

import shardwell as sw
from support.shards import Shards
from support.terminal import on_terminal

ASKED_AND_CANCELLED, ASKED_AND_DONE, DONE = (True, 1), (True, 0), (False, 0)


@pytest.mark.slow
@pytest.mark.parametrize("merge", [[], ["--merge"]])
@pytest.mark.parametrize("command", ["load", "import"])
def test_replacing_a_table_asks_only_if_it_has_unsaved_changes(cluster, tmp_path, command, merge):
    cluster.write(1)
    cluster[""].save("old")
    cluster[""].export_table("emb", file := tmp_path / "old.safetensors")
    arguments = [command, *(["old"] if command == "load" else [file, "--table=emb"]), *merge]
    cluster.write(2)
    assert on_terminal(cluster.url, *arguments) == ASKED_AND_CANCELLED
    assert cluster.values() == {"emb": 2}
    assert on_terminal(cluster.url, *arguments, answer="y\n") == ASKED_AND_DONE
    assert cluster.values() == {"emb": 1}

    cluster.write(3)
    cluster[""].save("new")
    cluster.write(9, "unrelated")
    assert on_terminal(cluster.url, *arguments) == DONE
    cluster.write(4)
    assert on_terminal(cluster.url, *arguments, "--yes") == DONE
    cluster.write(5)
    cluster.run(*arguments)
    assert cluster.values() == {"emb": 1, "unrelated": 9}


@pytest.mark.parametrize("answer", ["n\n", "\n", "\x04", "yesterday\n"])
def test_anything_but_yes_drops_nothing(cluster, answer):
    cluster.write(1, "saved")
    cluster[""].save("model")
    cluster.write(2)
    assert on_terminal(cluster.url, "drop", "saved", "emb", answer=answer) == ASKED_AND_CANCELLED
    assert cluster.values() == {"emb": 2, "saved": 1}


def test_drop_does_not_ask_about_saved_loaded_or_empty_tables(cluster):
    cluster.write(1, namespace="a")
    cluster["a"].save("model")
    cluster["b"].load("model@a")
    cluster["b"].create_table(sw.SparseSpec("empty", 1))
    assert on_terminal(cluster.url, "drop", "emb", "--namespace=a") == DONE
    assert on_terminal(cluster.url, "drop", "emb", "empty", "--namespace=b") == DONE
    assert cluster.values() == {}


def test_loading_from_another_namespace_asks_about_ones_own_tables(cluster):
    cluster.write(1, namespace="a")
    cluster["a"].save("model")
    cluster.write(2, namespace="b")
    assert on_terminal(cluster.url, "load", "model@a", "--namespace=b") == ASKED_AND_CANCELLED
    assert on_terminal(cluster.url, "load", "typo", "--namespace=b") == (False, 1)
    assert cluster.values() == {"emb@a": 1, "emb@b": 2}


@pytest.mark.slow
def test_drop_asks_about_a_table_that_one_shard_has_lost(tmp_path):
    with Shards(2, tmp_path) as shards:
        with sw.connect_sync(shards.url) as ps:
            ps.create_table(sw.SparseSpec("emb", 1)).set([1, 2], [[1], [1]])
        shards.restart(1)
        assert on_terminal(shards.url, "drop", "emb") == ASKED_AND_CANCELLED


@pytest.mark.slow
def test_deleting_asks_only_about_the_last_copy(cluster):
    def delete(*names, answer="n\n"):
        return on_terminal(cluster.url, "checkpoints", "delete", *names, answer=answer)

    ps = cluster[""]
    cluster.write(1)
    ps.save("with-dense", attachments={"dense": b"weights"})
    ps.save("day-1")
    cluster.write(2)
    ps.save("day-2")
    ps.save("same-as-day-2")
    cluster["fork"].load("day-2@")
    cluster.write(3, namespace="fork")
    cluster["fork"].save("day-3")
    before = cluster.checkpoints()
    assert delete("with-dense") == ASKED_AND_CANCELLED
    assert delete("day-2", "same-as-day-2") == ASKED_AND_CANCELLED
    assert cluster.checkpoints() == before
    assert delete("day-1", "same-as-day-2") == DONE
    assert delete("day-2", answer="yes\n") == ASKED_AND_DONE
    assert delete("with-dense", "-y") == DONE
    assert cluster.checkpoints() == ["day-3@fork"]


def test_export_asks_before_it_replaces_a_file(cluster, tmp_path):
    arguments = ["export", file := tmp_path / "emb.safetensors", "--table=emb"]
    cluster.write(1)
    assert on_terminal(cluster.url, *arguments) == DONE
    first_export = file.read_bytes()
    cluster.write(2)
    assert on_terminal(cluster.url, *arguments) == ASKED_AND_CANCELLED
    assert file.read_bytes() == first_export


@pytest.mark.parametrize(
    "command",
    [
        "drop emb typo ads",
        "drop emb emb",
        "checkpoints delete old typo",
        "checkpoints delete old old",
        "checkpoints delete old released",
        "checkpoints delete old released@",
        "checkpoints verify old typo",
        "load old --table emb --table typo",
        "load old --table emb --table emb",
        "save new --table emb --table typo",
        "save new --table emb --table typo --namespace=",
        "save new --table emb --table emb",
    ],
)
def test_one_bad_name_among_several_changes_nothing(cluster, command):
    cluster.write(1)
    cluster.write(1, "ads")
    cluster[""].save("old")
    cluster[""].publish(cluster[""].save("released").name)
    cluster.write(2)
    done = cluster.run(*command.split(), check=False)
    assert (done.returncode, done.stdout) == (1, "") and done.stderr.startswith("error: ")
    assert (cluster.values(), cluster.checkpoints()) == ({"ads": 1, "emb": 2}, ["old", "released"])


def test_a_damaged_checkpoint_can_be_deleted_with_others(cluster):
    cluster.write(1)
    cluster[""].save("good")
    cluster[""].save("damaged")
    (cluster.shards.store / "damaged/manifest.json").write_text("{")
    assert on_terminal(cluster.url, "checkpoints", "delete", "damaged") == ASKED_AND_CANCELLED
    cluster.run("checkpoints", "delete", "good", "damaged")
    assert not list(cluster.shards.store.glob("*/manifest.json"))


@pytest.mark.slow
def test_deleting_a_kept_checkpoint_always_asks(cluster):
    cluster.write(1)
    cluster[""].save("model", attachments={"torch": b"trained"})
    kept = cluster[""].save("model").kept_as
    cluster[""].save("model", attachments={"torch": b"untrained"})
    assert on_terminal(cluster.url, "checkpoints", "delete", kept) == ASKED_AND_CANCELLED
    assert kept in cluster.checkpoints()
