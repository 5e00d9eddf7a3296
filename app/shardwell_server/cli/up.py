"""`up`: run a whole cluster on this machine."""

import time
from typing import Annotated

import typer

from shardwell_server.cli.common import notes, results
from shardwell_server.cli.serve import Checkpoints, DataDir

_LOOK_EVERY_S = 0.2


def up(
    shards: Annotated[int, typer.Option(min=1, max=256, help="How many shards to run.")] = 2,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The first shard's port.")] = 8470,
    checkpoints: Checkpoints = "checkpoints",
    data_dir: DataDir = None,
) -> None:
    """Run a cluster on this machine until Ctrl-C. With --data-dir, a killed shard is restarted."""
    from shardwell_server.launcher import local_cluster

    with local_cluster(shards, checkpoints, port, "warning", data_dir) as cluster:
        for url in cluster.urls:
            while not _is_ready(url):
                if any(each.poll() is not None for each in cluster.processes):
                    raise typer.Exit(1)  # the shard has said why
                time.sleep(_LOOK_EVERY_S)
        results.print(f"{shards} shards are ready at {cluster.urls[0]}")
        # The others stay up when one dies: they hold rows that may be in no checkpoint.
        running = set(range(shards))
        while running:
            time.sleep(_LOOK_EVERY_S)
            for shard in sorted(running):
                if (status := cluster.processes[shard].poll()) is None:
                    continue
                notes.print(f"shard {shard} ended with status {status}")
                if data_dir and status < 0:
                    cluster.restart(shard)
                    notes.print(f"shard {shard} is starting again from its log")
                else:
                    running.remove(shard)
        raise typer.Exit(1)


def _is_ready(url: str) -> bool:
    import httpx

    try:
        return httpx.get(f"{url}/readyz", timeout=1, trust_env=False).is_success
    except httpx.TransportError:
        return False
