"""An agent's line to the other nodes' agents, through the rank that started it."""

import os
import signal
import sys
import threading
import time
from typing import Any

import orjson

from shardwell.protocol.job import AgentMessage, AgentStart

_POLL_EVERY_S = 0.2


def read_start() -> AgentStart:
    """Read the first line, and from then on send this process SIGHUP when its parent dies."""
    start = AgentStart(**_read())

    def watch() -> None:
        # The end of stdin would not do, since a forked worker of the trainer may hold the pipe.
        while os.getppid() == start.parent:
            time.sleep(_POLL_EVERY_S)
        os.kill(os.getpid(), signal.SIGHUP)

    threading.Thread(target=watch, daemon=True).start()
    return start


def all_gather(value: Any = None, **fields: Any) -> list[Any]:
    """Return every agent's `value`, by node. All agents make the same sequence of calls."""
    send(AgentMessage(value, **fields))
    return list(_read())


def send(message: AgentMessage) -> None:
    print(message.model_dump_json(), flush=True)


def _read() -> Any:
    return orjson.loads(sys.stdin.buffer.readline() or sys.exit(1))
