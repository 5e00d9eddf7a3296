"""Every command that takes --url obeys SHARDWELL_URL."""

import os

import pytest
import typer

from shardwell_server.cli.main import app
from support.shards import run

MAIN = typer.main.get_command(app)


def every_command(group):
    for command in group.commands.values():
        yield from every_command(command) if hasattr(command, "commands") else [command]


def test_every_url_flag_is_also_the_variable():
    options = [
        each for command in every_command(MAIN) for each in command.params if each.name == "url"
    ]
    assert len(options) > 20 and {option.envvar for option in options} == {"SHARDWELL_URL"}


@pytest.mark.parametrize(
    ("flags", "url"),
    [
        ([], "variable"),
        (["--shards=3"], None),
        (["--checkpoints=own"], None),
        (["--checkpoints=own", "--url=flag"], "flag"),
    ],
)
def test_a_flag_of_train_overrides_the_variable(monkeypatch, flags, url):
    monkeypatch.setenv("SHARDWELL_URL", "variable")
    monkeypatch.setenv("SHARDWELL_NAMESPACE", "")  # parsing sets it
    assert MAIN.commands["train"].make_context("train", flags).params["url"] == url


@pytest.mark.slow
def test_train_uses_that_cluster(cluster, tmp_path):
    (log := tmp_path / "log.csv").write_text("label,user\n" + "0,ada\n1,grace\n" * 50)
    env = os.environ | {"SHARDWELL_URL": cluster.url}
    run("train", "--data", log, "--epochs=1", "--name=shared", env=env)
    assert cluster.checkpoints() == ["shared"]
