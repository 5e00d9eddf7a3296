"""`down`: stop every shard of a cluster, and wait until they have stopped."""

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING

from shardwell_server.cli.common import DEFAULT_URL, Url, Yes, connect, stdout_console
from shardwell_server.monitoring.wording import format_count

if TYPE_CHECKING:
    from shardwell.transport.peer import Peer

_POLL_EVERY_S = 0.1
_SILENCE_S = 2  # after which a shard counts as stopped


def down(url: Url = DEFAULT_URL, yes: Yes = False) -> None:
    """Stop a cluster, and the `up` that runs it. Data folders and checkpoints stay."""
    from shardwell.protocol.admin_requests import GetHealth
    from shardwell.protocol.model import EVERY_NAMESPACE
    from shardwell.transport.fan_out import gather_replies
    from shardwell_server.cli.data_loss import confirm_unsaved

    with connect(url, namespace=EVERY_NAMESPACE) as ps:
        cluster = ps.wrapped.planner.connection.cluster
        shards = ps.thread.run(cluster.call_all(GetHealth()))
        # A shard with a schedule saves once more before it stops.
        if any(health.fsync is None and not health.save_every_s for health in shards):
            question = "The rows are in memory only. Stop anyway?"
            confirm_unsaved(url, EVERY_NAMESPACE, ps.tables(), question, yes=yes)
        boot_ids = [info.boot for info in ps.shards()]
        ps.stop_shards()
        waits = map(_wait_until_stopped, cluster.peers, boot_ids)
        ps.thread.run(gather_replies(dict(enumerate(waits))))
    stdout_console.print(f"stopped {format_count(len(shards), 'shard')}")


async def _wait_until_stopped(peer: "Peer", boot_id: str) -> None:
    """Wait until the shard no longer answers, or a supervisor has started it again."""
    from shardwell.protocol.errors import UnavailableError
    from shardwell.protocol.shard_requests import DescribeShard
    from shardwell_server.monitoring.survey import ask

    with suppress(UnavailableError):
        while (await ask(peer, DescribeShard(), _SILENCE_S)).boot == boot_id:
            await asyncio.sleep(_POLL_EVERY_S)
