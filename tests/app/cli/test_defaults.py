"""With no flags, `up` and `serve` keep every acknowledged write, and admit only this machine."""

import os
import signal
import socket
import stat
import struct
from contextlib import contextmanager

import numpy as np
import psutil
import pytest

import shardwell as sw
from support.hosts import hosts
from support.shards import Forked, free_ports, run, status_of, wait_for

COUNTS = sw.SparseSpec("counts", 1, sw.Sum(), sw.Zeros())
KEYS = np.arange(100)


class Command:
    """A running `shardwell` command, with what it has printed."""

    def __init__(self, folder, *arguments, **options):
        self._outputs = [folder / "stdout", folder / "stderr"]
        for path in self._outputs:
            path.write_text("")
        self.process = Forked(list(arguments), outputs=self._outputs, folder=folder, **options)

    def printed(self):
        return "".join(path.read_text() for path in self._outputs)

    def wait_until(self, condition):
        wait_for(lambda: condition() or self.process.poll() is not None)
        assert self.process.poll() is None, self.printed()

    def shard(self, number):
        children = psutil.Process(self.process.pid).children()
        return next(child for child in children if f"--shard={number}" in child.cmdline())


@contextmanager
def up(folder, *flags, stop=signal.SIGINT):
    command = Command(folder, "up", *flags)
    try:
        command.wait_until(lambda: "ready at" in command.printed())
        url = command.printed().partition("ready at")[2].split()[0]
        with sw.connect_sync(url, deadline_s=120) as ps:
            yield ps, command
    finally:
        command.process.send_signal(stop)
        command.process.wait()


@contextmanager
def serve(folder, port, *flags, stop=signal.SIGKILL, **options):
    command, url = Command(folder, "serve", f"--port={port}", *flags, **options), url_at(port)
    try:
        command.wait_until(lambda: status_of(f"{url}/readyz") == 200)
        with sw.connect_sync(url) as ps:
            yield ps, command
    finally:
        command.process.send_signal(stop)
        command.process.wait()


def url_at(port):
    return f"http://127.0.0.1:{port}"


def add_one(ps):
    ps.create_table(COUNTS).push(KEYS, np.ones((KEYS.size, 1)))


def counts(ps):
    return set(ps.table("counts").pull(KEYS).ravel())


@pytest.mark.slow
def test_up_has_the_same_rows_after_ctrl_c_and_after_resizes(tmp_path):
    with up(tmp_path, "--port=0") as (ps, command):
        assert str(tmp_path / "shardwell-data/port-0") in command.printed()
        assert str(tmp_path / "checkpoints") in command.printed()
        add_one(ps)
        ps.resize(3)
        add_one(ps)
    with up(tmp_path, "--port=0") as (ps, _):
        assert (ps.num_shards, counts(ps)) == (3, {2})
        ps.resize(1)
        add_one(ps)
    with up(tmp_path, "--port=0") as (ps, _):
        assert (ps.num_shards, counts(ps)) == (1, {3})


@pytest.mark.slow
def test_up_takes_other_ports_if_its_last_ones_are_in_use(tmp_path):
    with up(tmp_path, "--port=0", "--shards=1") as (ps, _):
        add_one(ps)
        port = int(ps.shards()[0].peers[0].rpartition(":")[2])
    with (
        socket.create_server(("127.0.0.1", port)),
        up(tmp_path, "--port=0", "--shards=1") as (ps, _),
    ):
        assert counts(ps) == {1}


@pytest.mark.slow
def test_up_refuses_another_count_and_its_advice_works(tmp_path):
    flags = [f"--port={free_ports(2)[0]}"]
    with up(tmp_path, "--shards=1", *flags) as (ps, _):
        add_one(ps)
    refused = run("up", "--shards=2", *flags, cwd=tmp_path, check=False, timeout=60)
    assert refused.returncode == 1 and "shardwell resize 2" in refused.stderr
    with up(tmp_path, "--shards=1", *flags) as (ps, _):
        ps.resize(2)
        assert counts(ps) == {1}


@pytest.mark.slow
def test_up_restarts_a_shard_however_it_ends(tmp_path):
    with up(tmp_path, "--port=0", "--shards=1") as (ps, command):
        for total, number in enumerate([signal.SIGKILL, signal.SIGTERM], 1):
            add_one(ps)
            (shard := command.shard(0)).send_signal(number)
            wait_for(lambda shard=shard: not shard.is_running())
            assert counts(ps) == {total}


@pytest.mark.slow
def test_up_restarts_an_in_memory_shard_so_that_a_load_works(tmp_path):
    with up(tmp_path, "--port=0", "--in-memory") as (ps, command):
        assert "in memory only" in command.printed()
        add_one(ps)
        ps.save("model")
        command.shard(1).kill()
        command.wait_until(lambda: "load a checkpoint" in command.printed())
        ps.load("model")
        assert counts(ps) == {1}
    assert not (tmp_path / "shardwell-data").exists()


def test_serve_keeps_its_rows_by_port_and_a_lone_one_can_save(tmp_path):
    port, other_port = free_ports(2)
    with serve(tmp_path, port) as (ps, command):
        assert str(tmp_path / f"shardwell-data/port-{port}/shard-0") in command.printed()
        add_one(ps)
        ps.save("model")
        with serve(tmp_path, other_port) as (other, _):
            assert other.tables() == {}
            other.load("model")
            add_one(other)
    with serve(tmp_path, port) as (ps, _):
        assert counts(ps) == {1}
    assert (tmp_path / "checkpoints/model/manifest.json").exists()


def test_several_shards_get_no_default_store(tmp_path):
    ports = free_ports(2)
    peers = f"--peers={','.join(map(url_at, ports))}"
    second = Forked(["serve", peers, "--shard=1", f"--port={ports[1]}"], folder=tmp_path)
    try:
        with serve(tmp_path, ports[0], peers) as (ps, _):
            add_one(ps)
            with pytest.raises(sw.CheckpointError) as raised:
                ps.save("model")
    finally:
        second.kill()
        second.wait()
    assert raised.value.code == "no_checkpoint_store" and "--checkpoints" in str(raised.value)


def test_every_acknowledged_write_has_been_synced(tmp_path):
    (port,) = free_ports(1)
    mark = tmp_path / f"shardwell-data/port-{port}/shard-0/synced"
    with serve(tmp_path, port) as (ps, _):
        for _ in range(20):
            add_one(ps)
            (synced,) = struct.unpack_from("<Q", mark.read_bytes())
            assert synced == ps.shards()[0].standing.records


def test_other_users_cannot_read_a_data_folder(tmp_path):
    code = "import os; os.umask(0o022); from shardwell_server.cli.main import main; main()"
    (port,) = free_ports(1)

    def readable():
        paths = (tmp_path / "shardwell-data").rglob("*")
        return [path for path in paths if path.stat().st_mode & stat.S_IRWXO]

    with serve(tmp_path, port, "--snapshot-after=1kB", code=code) as (ps, _):
        wait_for(lambda: add_one(ps) or list(tmp_path.rglob("snapshot-*")))
    assert readable() == []
    # An earlier release made world-readable logs, and those are appended to.
    log = max(tmp_path.rglob("log-*"))
    log.chmod(0o644)
    with serve(tmp_path, port, code=code):
        assert readable() == []


@pytest.mark.parametrize(
    ("variables", "flags", "folders"),
    [
        ({"SHARDWELL_DATA_DIR": "image"}, [], {"image"}),
        ({"SHARDWELL_DATA_DIR": "image"}, ["--in-memory"], set()),
        ({"SHARDWELL_DATA_DIR": "image", "SHARDWELL_IN_MEMORY": "1"}, [], set()),
        ({"SHARDWELL_DATA_DIR": "image"}, ["--read-only", "--channel=a", "--checkpoints=."], set()),
        ({"SHARDWELL_IN_MEMORY": "1"}, ["--data-dir=given"], {"given"}),
    ],
)
def test_a_flag_overrides_the_environment(tmp_path, variables, flags, folders):
    with serve(tmp_path, free_ports(1)[0], *flags, environment=os.environ | variables):
        assert {path.name for path in tmp_path.iterdir() if path.is_dir()} == folders


def test_a_data_folder_and_in_memory_exclude_each_other(tmp_path):
    refused = run("serve", "--in-memory", "--data-dir=data", cwd=tmp_path, check=False, timeout=60)
    assert refused.returncode == 2 and "--in-memory" in refused.stderr


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "10.77.0.1", ""])
def test_listening_beyond_loopback_needs_tokens_or_no_auth(tmp_path, address):
    with hosts(1) as (host,):
        flags = ["serve", f"--host={address}"]
        refused = run(*flags, code=host.shardwell, cwd=tmp_path, check=False, timeout=60)
        assert refused.returncode == 1 and "--no-auth" in refused.stderr
        assert list(tmp_path.iterdir()) == []
        command = Command(tmp_path, *flags, "--no-auth", code=host.shardwell)
        try:
            url = f"http://{host.address}:8470/v1/tables"
            command.wait_until(lambda: host.submit(status_of, url).result() == 200)
        finally:
            command.process.kill()
            command.process.wait()
