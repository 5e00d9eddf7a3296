"""The child process that runs one node's shards, and the pipes to it."""

import signal
import subprocess
import sys
from contextlib import suppress

import orjson

from shardwell.protocol.errors import UnavailableError
from shardwell.protocol.job import AgentMessage

# The command is found by its entry point, because the client must not import the server, and the
# environment's `bin` folder may not be on the PATH.
_SHARDWELL = (
    "from importlib.metadata import entry_points;"
    "entry_points(group='console_scripts')['shardwell'].load()()"
)


class Agent:
    """Starts `shardwell job-agent`, which exits with its shards when this process does."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _SHARDWELL, "job-agent"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # so that the program can still save after Ctrl-C or SIGTERM
        )

    def send(self, value: object) -> None:
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):  # `receive` reports it
            self._process.stdin.write(orjson.dumps(value) + b"\n")
            self._process.stdin.flush()

    def receive(self) -> AgentMessage:
        assert self._process.stdout is not None
        if line := self._process.stdout.readline():
            return AgentMessage.model_validate_json(line)
        cause = f"the process that runs a node's shards ended with status {self._process.wait()}"
        return AgentMessage(error=UnavailableError(cause).to_problem())

    def stop(self) -> None:
        """Stop the node's shards, and wait until they have exited."""
        assert self._process.stdin is not None and self._process.stdout is not None
        with suppress(BrokenPipeError):
            self._process.stdin.close()  # enough for one that has no signal handler yet
        self._process.send_signal(signal.SIGHUP)
        self._process.wait()
        self._process.stdout.close()
