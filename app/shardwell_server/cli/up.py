"""`up`: run a whole cluster on this machine."""

import time
from typing import TYPE_CHECKING, Annotated

import typer

from shardwell_server.cli.common import notes, results
from shardwell_server.cli.serve import Checkpoints, DataDir, MaxDisk, Spill, disk_limit

if TYPE_CHECKING:
    from shardwell_server.launcher import LocalCluster

_LOOK_EVERY_S = 0.2


def up(
    shards: Annotated[int, typer.Option(min=1, max=256, help="How many shards to run.")] = 2,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The first shard's port.")] = 8470,
    checkpoints: Checkpoints = "checkpoints",
    data_dir: DataDir = None,
    spill: Spill = False,
    max_disk: MaxDisk = None,
) -> None:
    """Run a cluster on this machine until Ctrl-C. With --data-dir, a killed shard is restarted."""
    from shardwell_server.launcher import local_cluster

    disk_bytes = disk_limit(data_dir, spill, max_disk)
    flags = ["--spill"] * spill + [f"--max-disk={disk_bytes}"] * bool(disk_bytes)
    with local_cluster(shards, checkpoints, port, "warning", data_dir, flags) as cluster:
        # Data folders may be those of a cluster that has grown, which needs all of its shards.
        while not all(map(_is_ready, cluster.urls)) or _follow_resize(cluster, must=bool(data_dir)):
            if any(each.poll() is not None for each in cluster.processes):
                raise typer.Exit(1)  # the shard has said why
            time.sleep(_LOOK_EVERY_S)
        results.print(f"{len(cluster.urls)} shards are ready at {cluster.urls[0]}")
        # The others stay up when one dies: they hold rows that may be in no checkpoint.
        ended = set[object]()
        while not ended.issuperset(cluster.processes):
            time.sleep(_LOOK_EVERY_S)
            _follow_resize(cluster, must=False)
            for shard, process in enumerate(cluster.processes):
                if process in ended or (status := process.poll()) is None:
                    continue
                notes.print(f"shard {shard} ended with status {status}")
                if data_dir and status < 0:
                    cluster.restart(shard)
                    notes.print(f"shard {shard} is starting again from its log")
                else:
                    ended.add(process)
        raise typer.Exit(1)


def _follow_resize(cluster: "LocalCluster", *, must: bool) -> bool:
    """Whether it had to start or stop any shard."""
    from shardwell.protocol.errors import InvalidInputError

    needed, running = cluster.needed, len(cluster.processes)
    for shard in range(running, needed):
        try:
            cluster.add()
        except InvalidInputError as error:
            cluster.refuse(cause := f"shard {shard} was not started: {error}")
            if must:
                raise
            notes.print(cause)
            break
        notes.print(f"shard {shard} is starting at {cluster.urls[shard]}")
    for shard in reversed(range(needed, running)):
        cluster.remove()
        notes.print(f"shard {shard} is stopped: the cluster no longer needs it")
    return needed != running


def _is_ready(url: str) -> bool:
    import httpx

    try:
        return httpx.get(f"{url}/readyz", timeout=1, trust_env=False).is_success
    except httpx.TransportError:
        return False
