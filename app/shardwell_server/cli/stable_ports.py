"""The ports of `up --port 0`, which stay the same across restarts.

A shard's write-ahead log names the shards that a resize added by their URLs. A cluster that has
grown can therefore only recover on the ports that it had.
"""

import random
from contextlib import suppress
from pathlib import Path

from shardwell.protocol.errors import InvalidInputError
from shardwell.runtime import checksummed_json
from shardwell.runtime.private_files import PRIVATE_FILE_MODE
from shardwell_server.launcher import LOOPBACK, listen, shard_dir

_PORT_FILE = "port"
_PORTS = range(10_000, 32_000)  # below those that Linux gives to outgoing connections
_ATTEMPTS_MAX = 100


def choose_first_port(data_dir: Path, shards: int) -> int:
    """Return the port that shard 0 last had, or else the first of `shards` free ones."""
    with suppress(OSError, ValueError, KeyError):
        last_port = int(checksummed_json.decode((data_dir / _PORT_FILE).read_bytes())["port"])
        has_grown = shard_dir(data_dir, shards).exists()
        if has_grown or _are_free(last_port, shards):
            return last_port
    candidates = random.SystemRandom().sample(_PORTS, _ATTEMPTS_MAX)
    return next((port for port in candidates if _are_free(port, shards)), candidates[0])


def remember_first_port(data_dir: Path, port: int) -> None:
    """Store shard 0's port for the next `choose_first_port`."""
    with suppress(OSError):  # a full disk must not stop a cluster that can still serve reads
        (data_dir / _PORT_FILE).touch(PRIVATE_FILE_MODE)
        (data_dir / _PORT_FILE).write_bytes(checksummed_json.encode({"port": port}))


def _are_free(first_port: int, count: int) -> bool:
    try:
        for port in range(first_port, first_port + count):
            listen(LOOPBACK, port).close()
    except InvalidInputError:
        return False
    return True
