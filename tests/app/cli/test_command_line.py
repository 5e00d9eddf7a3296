"""Help, completion, logs, `up` and `down`, and how commands find their cluster."""

import json
import os
import re
import subprocess
from importlib.metadata import version
from pathlib import Path

import psutil
import pytest
import typer

import shardwell as sw
from shardwell_server import launcher
from shardwell_server.cli.main import app
from support import needs
from support.shards import SHARDWELL, Forked, Shards, free_ports, http, run, status_of, wait_for
from support.terminal import on_terminal, run_on_terminal

SPEC = sw.SparseSpec("emb", 1, sw.Sum(), sw.Zeros())
MAIN = typer.main.get_command(app)


def test_every_command_and_every_flag_of_serve_and_up_is_in_a_group():
    options = [*MAIN.commands["serve"].params, *MAIN.commands["up"].params]
    shown = [each for each in [*MAIN.commands.values(), *options] if not each.hidden]
    assert [each.name for each in shown if not each.rich_help_panel] == []
    assert "Security" in run("serve", "-h").stdout


@pytest.mark.slow
def test_bash_completes_commands_and_flags():
    script = """eval "$(_SHARDWELL_COMPLETE=source_bash "$0")"
    try() { COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _shardwell_completion "$0"
            echo "${COMPREPLY[@]}"; }
    try shardwell doc; try shardwell checkpoints co; try shardwell up --save-e"""
    output = subprocess.check_output([needs.program("bash"), "-c", script, SHARDWELL], text=True)
    assert output.split() == ["doctor", "copy", "--save-every"]


@pytest.mark.slow
def test_bench_obeys_the_variable_unless_it_is_told_to_start_shards(cluster):
    def keys_pushed():
        return sum(shard.keys_pushed for shard in cluster[""].shards())

    flags = ["bench", "--keys=100", "--seconds=0.01", "--dim=1", "--batch=1", "--distribution=zipf"]
    env, before = os.environ | {"SHARDWELL_URL": cluster.url}, keys_pushed()
    run(*flags, "--shards=1", env=env)
    assert keys_pushed() == before
    run(*flags, env=env)
    assert keys_pushed() > before


@pytest.mark.slow
def test_up_takes_memory_token_and_schedule_flags_and_down_stops_it(tmp_path):
    (tmp_path / "admin").write_text(token := "admin-token-0123456789")
    url, log = f"http://127.0.0.1:{free_ports(2)[0]}", tmp_path / "log"
    flags = [f"--port={url.rpartition(':')[2]}", "--max-memory=1Gi", "--tokens=."]
    flags += ["--save-every=0.3", "--save-name=often", "--publish=prod"]
    up = Forked(["up", *flags], outputs=[tmp_path / "out", log], folder=tmp_path)
    try:
        wait_for(lambda: log.exists() and "shardwell status" in log.read_text())
        assert f"export SHARDWELL_URL={url}" in log.read_text() and token not in log.read_text()
        assert status_of(f"{url}/") == 401
        with sw.connect_sync(url, token=token) as ps:
            assert all(shard.limit_bytes < 1 << 30 for shard in ps.shards())
            ps.create_table(SPEC).push([1, 2], [[1], [1]])
            assert wait_for(ps.releases)[0].name.startswith("often-")
        stopped = run("down", "--url", url, env=os.environ | {"SHARDWELL_TOKEN": token})
        assert stopped.stdout == "stopped 2 shards\n" and status_of(f"{url}/healthz") is None
        assert up.wait(60) == 0
    finally:
        up.terminate()
        up.wait()


@pytest.mark.slow
def test_down_asks_before_it_loses_rows(tmp_path):
    with Shards(1, tmp_path) as shards, sw.connect_sync(shards.url, namespace="exp") as ps:
        ps.create_table(SPEC).push([1], [[1]])
        assert on_terminal(shards.url, "down") == (True, 1)
        ps.save("model")
        assert on_terminal(shards.url, "down") == (False, 0)
        assert shards.processes[0].wait(30) == 0


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("serve --max-memory=10Mi", "an empty shard takes"),
        ("serve --save-every=9 --save-name=a/b", "is not a name"),
        pytest.param("up --max-memory=10Mi", "an empty shard takes", marks=pytest.mark.slow),
        ("up --max-memory=lots", "must be a size"),
        ("up --publish=prod", "needs --save-every"),
        ("up --tokens=missing", "has no token"),
        ("up --checkpoints=~no-such-user/store", "no such home directory"),
        ("serve --checkpoints=~no-such-user/store", "no such home directory"),
    ],
)
def test_a_refused_start_leaves_no_data_folder(tmp_path, command, message):
    flags = [f"--port={free_ports(2)[0]}"]
    refused = run(*command.split(), *flags, cwd=tmp_path, check=False, timeout=120)
    assert refused.returncode and message in refused.stderr
    assert not (tmp_path / "shardwell-data").exists()


@pytest.mark.parametrize(
    "command",
    [
        "slots {}",
        "import {} --table=t --url={url}",
        "export {} --table=t --url={url}",
        "checkpoints list --checkpoints={}",
        "checkpoints copy name {} --url={url}",
        "train --checkpoints={}",
    ],
)
def test_a_home_directory_that_does_not_exist_is_named(clusters, tmp_path, command):
    arguments = command.format("~no-such-user/x", url=clusters[1].url).split()
    refused = run(*arguments, cwd=tmp_path, check=False, timeout=120)
    assert refused.returncode and "~no-such-user/x" in refused.stderr
    assert "Traceback" not in refused.stderr and not list(tmp_path.iterdir())


def test_output_to_a_full_disk_is_an_error_without_a_traceback(clusters):
    command = [SHARDWELL, "status", "--json", f"--url={clusters[1].url}"]
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode and "No space left" in done.stderr and "Traceback" not in done.stderr


def test_a_refused_start_keeps_a_data_folder_that_was_there(tmp_path):
    with Shards(1, flags=[f"--data-dir={tmp_path / 'data'}"]) as shards:
        with sw.connect_sync(shards.url) as ps:
            ps.create_table(SPEC).push([1], [[3]])
        shards.kill(0)
        flags = [*shards.flags, f"--port={shards.ports[0]}", "--max-memory=10Mi"]
        assert "an empty shard takes" in run("serve", *flags, check=False, timeout=60).stderr
        shards.start(0)
        with sw.connect_sync(shards.url) as ps:
            assert ps.table("emb").pull([1]) == 3


def test_logs_are_text_on_a_terminal_and_json_elsewhere(tmp_path):
    (port,) = free_ports(1)
    arguments, url = ["serve", f"--port={port}", "--in-memory"], f"http://127.0.0.1:{port}"

    spec = {"kind": "sparse", "dim": 1}

    def has_logged_requests(log):
        if "ready" in log and "succeeded" not in log:
            http.put(f"{url}/v1/tables/emb", json=spec)
            http.put(
                f"{url}/v1/tables/emb",
                json={**spec, "\nforged\x1b[2J": 1},
            )
        return "succeeded" in log and "forged" in log

    screen, _ = run_on_terminal(*arguments, until=has_logged_requests, folder=tmp_path)
    assert all(re.match(r"20\d\d-\S+ \S+Z \w+ +shard 0: ", line) for line in screen.splitlines())
    assert version("shardwell") in screen.splitlines()[0] and "\x1b" not in screen
    assert "CreateTable succeeded" in screen and "table=emb" in screen

    process = Forked(arguments, outputs=[tmp_path / "out", log := tmp_path / "log"])
    try:
        wait_for(lambda: log.exists() and has_logged_requests(log.read_text()))
    finally:
        process.kill()
        process.wait()
    assert "CreateTable succeeded" in [
        json.loads(n)["message"] for n in log.read_text().splitlines()
    ]


@pytest.mark.slow
def test_shards_that_another_program_starts_log_text_to_its_pipe(capfd):
    with launcher.local_cluster(1, log_level="info") as cluster:
        wait_for(lambda: status_of(f"{cluster.urls[0]}/readyz") == 200)
    assert re.match(r"20\d\d-\S+ \S+Z INFO +shard 0: Shardwell", capfd.readouterr().err)


@pytest.mark.slow
def test_a_first_up_says_once_and_in_text_that_it_compiles(tmp_path):
    ports, log, cache = free_ports(2), tmp_path / "log", tmp_path / "kernels"
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache)}
    command = [SHARDWELL, "up", f"--port={ports[0]}"]
    with (
        log.open("w") as stderr,
        subprocess.Popen(command, env=environment, cwd=tmp_path, stderr=stderr) as up,
    ):
        try:
            wait_for(lambda: all(status_of(f"http://127.0.0.1:{n}/healthz") for n in ports))
            wait_for(lambda: len(list(cache.rglob("*.nbc"))) >= 5)
        finally:  # an orderly stop would wait for the other kernels
            shards = psutil.Process(up.pid).children()
            for process in (up, *shards):
                process.kill()
    (notice,) = log.read_text().splitlines()
    assert re.fullmatch(r"20\S+ \S+ WARNING shard \d: .* compiling .* about a minute.*", notice)
