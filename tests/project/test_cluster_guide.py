"""Follows docs/cluster.md, with network namespaces as the machines and this test as systemd."""

import configparser
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from support import needs
from support.hosts import hosts
from support.shards import ROOT, SHARDWELL


@pytest.mark.slow
def test_two_machines_train_and_survive_a_kill_and_a_lost_disk(tmp_path):
    needs.program("openssl")
    page = (ROOT / "docs/cluster.md").read_text().replace("/etc/shardwell/", f"{tmp_path}/")
    page = page.replace("/shared/", f"{tmp_path}/").replace(
        "/opt/shardwell/bin/shardwell", SHARDWELL
    )
    page = page.replace("ps-0", "10.77.0.1").replace("ps-1", "10.77.0.2")
    _, tokens, env_file, unit_file, status, program = re.findall(
        r"^```\w+\n(.*?)^```", page, re.MULTILINE | re.DOTALL
    )
    unit = configparser.ConfigParser()
    unit.read_string(unit_file)
    variables = dict(line.split("=", 1) for line in env_file.splitlines())
    (tmp_path / "train.py").write_text(program)
    path = f"{Path(SHARDWELL).parent}:{os.environ['PATH']}"

    with hosts(3) as (*machines, trainer), ExitStack() as stack:

        def start(shard, disk):
            own = {"SHARDWELL_SHARD": str(shard), "SHARDWELL_DATA_DIR": str(tmp_path / disk)}
            command, env = unit["Service"]["ExecStart"].split(), os.environ | variables | own
            process = machines[shard].submit(subprocess.Popen, command, env=env).result()
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        def shell(script):
            options = {"cwd": tmp_path, "env": os.environ | {"PATH": path}, "text": True}
            command = ["bash", "-ec", script]
            return trainer.submit(subprocess.check_output, command, **options).result()

        shell(tokens)
        start(0, "disk-0")
        second, (export, status) = start(1, "disk-1"), status.splitlines()
        (promised,) = re.findall(r"print\(.*\)  # (.*)", program)
        output = shell(f"{export}\n{sys.executable} train.py\n{status}")
        assert output.splitlines()[0] == promised

        digest = "import os, shardwell as sw; ps = sw.connect_sync(os.environ['SHARDWELL_URL'])"
        digest = f"{export}\n{sys.executable} -c \"{digest}; print(ps.table('users').digest())\""
        before = shell(digest)
        for disk, remedy in ("disk-1", ""), ("new", re.search(r"`(shardwell load .*?)`", page)[1]):
            second.kill()
            second.wait()
            second = start(1, disk)
            shell(f"{export.replace('/write', '/admin')}\n{remedy}")
            assert shell(digest) == before
