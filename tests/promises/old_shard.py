"""Runs the `shardwell` command of an earlier release in forks of one warmed-up process."""

import multiprocessing
import os
import signal
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import shardwell_server.cli.main
from shardwell.runtime.jit import warm_kernels

CRASH_FILE = "crash-at"
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload([__name__])

# The server imports every kernel. Its folder was `api` before release 0.3.
import_module(f"shardwell_server.{'http' if find_spec('shardwell_server.http') else 'api'}.server")
warm_kernels()


class OldProcess:
    def __init__(self, arguments):
        self._process = _FORKS.Process(target=_run, args=(arguments,), daemon=True)
        self._process.start()
        self.kill, self.wait = self._process.kill, self._process.join

    def poll(self):
        return self._process.exitcode


def _run(arguments):
    if "--crash" in arguments:
        arguments.remove("--crash")
        _crash_on_request()
    sys.argv = ["shardwell", *arguments]
    shardwell_server.cli.main.main()


def _crash_on_request():
    """Make shard 0 of release 0.2 die halfway through the order that `CRASH_FILE` names.

    It has then logged its intent and applied the order itself, and no other shard has the order.
    """
    from shardwell_server.cluster.orders import Orders

    settle = Orders.settle

    async def settle_or_crash(self, order, urls=None):
        if Path(CRASH_FILE).exists() and Path(CRASH_FILE).read_text() == type(order).__name__:
            Path(CRASH_FILE).unlink()
            await settle(self, order, self.cluster.layout.peers[:1])
            os.kill(os.getpid(), signal.SIGKILL)
        return await settle(self, order, urls)

    Orders.settle = settle_or_crash
