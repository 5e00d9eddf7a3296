"""Runs a PyTorch program to its end, alone or as ranks that meet on loopback."""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from support import needs
from support.shards import ROOT, free_ports, wait_for


def launch(*arguments, ranks=0):
    """What they print. They get torchrun's variables, without the cost of its own import."""
    needs.module("torch")
    paths = [str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    shared = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(paths)}
    if ranks:
        shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_ports(1)[0])}
        shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
    with ExitStack() as stack:
        folder, processes = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        out, errors = (stack.enter_context((folder / name).open("a")) for name in ("out", "errors"))
        for rank in range(ranks or 1):
            own = dict.fromkeys(("RANK", "LOCAL_RANK") if ranks else (), str(rank))
            options = {"env": shared | own, "stdout": out, "stderr": errors, "cwd": folder}
            process = subprocess.Popen([sys.executable, *map(str, arguments)], **options)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)

        def has_ended():
            statuses = [each.poll() for each in processes]
            return any(statuses) or None not in statuses

        try:
            wait_for(has_ended, 400)
        finally:
            printed = (folder / "out").read_text()
            report = printed[-1000:] + (folder / "errors").read_text()[-5000:]
            assert [each.poll() for each in processes] == [0] * len(processes), report
        return printed
