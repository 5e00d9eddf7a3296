"""`serve`: run one shard. See `serve_flags`, `serve_checks` and `serve_wiring` for its steps."""

import functools
import gc
from typing import Any

from shardwell_server.cli.serve_checks import check_flags
from shardwell_server.cli.serve_flags import ServeFlags


# Typer reads the options from the signature, which this takes from the dataclass.
@functools.wraps(ServeFlags, assigned=["__annotations__"], updated=[])
def serve(**options: Any) -> None:
    """Run one shard."""
    gc.disable()  # until the shard is ready: starting makes many objects and little garbage
    # This imports the whole server, which the other commands must not wait for.
    from shardwell_server.cli.serve_wiring import run_shard

    flags = ServeFlags(**options)
    run_shard(flags, check_flags(flags))
