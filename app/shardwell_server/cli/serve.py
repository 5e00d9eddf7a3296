"""`serve` and `up`: run one shard, or a whole cluster on this machine."""

import os
import signal
import socket
import sys
import threading
import time
from typing import Annotated, Any

import typer

from shardwell_server.cli.common import notes, results, split_urls


def _flag(name: str, help: str, **limits: Any) -> Any:
    return typer.Option(envvar=f"SHARDWELL_{name}", help=help, **limits)


Port = Annotated[int, _flag("PORT", "The port to listen on.", min=0, max=65535)]
Checkpoints = Annotated[
    str | None, _flag("CHECKPOINTS", "The folder for checkpoints, shared by all shards.")
]


def serve(
    shard: Annotated[int, _flag("SHARD", "This shard's number, from 0.", min=0)] = 0,
    shards: Annotated[
        int | None, _flag("SHARDS", "How many shards there are.", min=1, show_default="of --peers")
    ] = None,
    peers: Annotated[str, _flag("PEERS", "Every shard's URL, in order, with commas.")] = "",
    host: Annotated[str, _flag("HOST", "The address to listen on.")] = "127.0.0.1",
    port: Port = 8470,
    checkpoints: Checkpoints = None,
    launcher_socket: Annotated[int | None, typer.Option(hidden=True)] = None,
) -> None:
    """Run one shard."""
    from shardwell_server import launcher
    from shardwell_server.api.server import run
    from shardwell_server.node import Node
    from shardwell_server.storage.store import open_store

    urls = _peer_urls(shard, shards, peers)
    store = open_store(checkpoints) if checkpoints else None
    if launcher_socket is None:
        listener = launcher.listen(host, port)
    else:
        listener = socket.socket(fileno=launcher_socket)
        threading.Thread(target=_stop_with_launcher, daemon=True).start()
    node = Node(shard, urls or [launcher.url_of(listener)], store)
    results.print(f"shard {shard} of {len(urls) or 1} listens on {launcher.url_of(listener)}")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    run(node, listener)


def up(
    shards: Annotated[int, typer.Option(min=1, max=256, help="How many shards to run.")] = 2,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The first shard's port.")] = 8470,
    checkpoints: Checkpoints = "checkpoints",
) -> None:
    """Run a cluster on this machine until Ctrl-C."""
    import shardwell as sw
    from shardwell_server.launcher import local_cluster

    with local_cluster(shards, [f"--checkpoints={checkpoints}"], port) as cluster:
        sw.connect_sync(cluster.urls).close()
        results.print(f"{shards} shards are ready at {cluster.urls[0]}")
        # The others stay up when one dies: they hold rows that may be in no checkpoint.
        running = dict(enumerate(cluster.processes))
        while running:
            time.sleep(0.2)
            for shard in [shard for shard, each in running.items() if each.poll() is not None]:
                notes.print(f"shard {shard} ended with status {running.pop(shard).returncode}")
        raise typer.Exit(1)


def _peer_urls(shard: int, shards: int | None, peers: str) -> list[str]:
    from shardwell.network.http import check_url
    from shardwell.protocol.errors import InvalidInputError
    from shardwell.protocol.limits import SHARDS_MAX

    urls = [check_url(url) for url in split_urls(peers)]
    shards = shards or len(urls) or 1
    if shards > SHARDS_MAX:
        raise InvalidInputError(f"a cluster is limited to {SHARDS_MAX} shards")
    if ((urls or shards > 1) and len(set(urls)) != shards) or len(urls) > shards:
        raise InvalidInputError(f"--peers must list {shards} different URLs, one for each shard")
    if shard >= shards:
        raise InvalidInputError(f"--shard is {shard}, but {shards} shards end at {shards - 1}")
    return urls


def _stop_with_launcher() -> None:
    os.read(0, 1)  # the launcher writes nothing, so this returns when it is gone
    os.kill(os.getpid(), signal.SIGTERM)
