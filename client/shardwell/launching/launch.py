"""`launch`: starts an agent on each node of the job, and relays the agents' messages."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from shardwell.launching.agent import Agent
from shardwell.launching.environment import default_identity, ray_run_name
from shardwell.launching.nodes import find_nodes
from shardwell.launching.rendezvous import Rendezvous, join_job
from shardwell.protocol.errors import InvalidInputError, from_problem
from shardwell.protocol.job import AgentMessage, AgentStart, JobSettings
from shardwell.protocol.paths import expand_home
from shardwell.runtime.sizes import parse_size
from shardwell.sync import SyncClient, connect_sync

_log = logging.getLogger("shardwell")


@contextmanager
def launch(
    *,
    shards_per_node: int = 1,
    checkpoints: str | os.PathLike[str] = "checkpoints",
    name: str | None = None,
    data_dir: str | os.PathLike[str] = "shardwell-data/jobs",
    in_memory: bool = False,
    save_every_s: float = 600,
    max_memory: int | str | None = None,
    spill: bool = False,
    host: str | None = None,
    timeout_s: float = 1800,
) -> Iterator[SyncClient]:
    """Run shards on each node of this torchrun, Slurm or Ray Train job, and yield a client.

    Every rank enters and leaves the block. With no job around it, the shards run on this machine. A
    job with the same `name` (by default the script's or the Ray run's) and `checkpoints` resumes
    its rows, unless it is `in_memory`. `max_memory` is each shard's limit, by default its share of
    half the node. `timeout_s` limits each wait for other ranks.
    """
    name, command = default_identity() if name is None else (name, None)
    store = os.fspath(checkpoints)
    settings = JobSettings(
        name=name,
        command=command,
        shards_per_node=shards_per_node,
        checkpoints=store if "://" in store or not store else _absolute(store),
        data_dir=_absolute(data_dir),
        in_memory=in_memory,
        save_every_s=save_every_s,
        max_memory=_size_bytes(max_memory),
        spill=spill,
    )
    if in_memory and spill:
        raise InvalidInputError("spill needs a data folder, so it excludes in_memory")
    if ray_run_name() and not (in_memory or "://" in store or expand_home(store).is_absolute()):
        raise InvalidInputError(
            "Ray Train gives each run a temporary working directory: give checkpoints= an "
            "absolute path or s3://"
        )
    if not timeout_s > 0:
        raise InvalidInputError("timeout_s must be positive")

    job, clean_exit = join_job(timeout_s), None
    with ExitStack() as stack:
        try:
            relay = _start_agent(stack, job, settings, host)
            access = relay.run_to_next_stage().access
            assert access is not None
            with connect_sync(access.url, token=access.token) as ps:
                try:
                    yield ps
                except SystemExit as error:
                    if error.code not in (0, None):
                        raise
                    clean_exit = error  # it ends the block as a return would
            job.all_gather(None)  # no shard may stop while any rank still trains
            relay.run_to_next_stage()
        except BaseException as error:
            job.abort(f"{type(error).__name__}: {error}"[:1000])
            raise
    if clean_exit is not None:
        raise clean_exit


class _Relay:
    """Passes each agent's values to all agents. Every rank takes part, so all see any error."""

    def __init__(
        self, job: Rendezvous, leaders: list[int], agent: Agent | None, first_line: object
    ) -> None:
        self._job, self._leaders, self._agent = job, leaders, agent
        self._reply = first_line

    def run_to_next_stage(self) -> AgentMessage:
        """Relay until the cluster is ready or has stopped, and return node 0's last message."""
        while True:
            local = None
            if self._agent is not None:
                self._agent.send(self._reply)
                local = self._agent.receive().model_dump()
            by_rank = self._job.all_gather(local)
            messages = [AgentMessage(**by_rank[rank]) for rank in self._leaders]
            for message in messages:
                if message.error is not None:
                    raise from_problem(message.error)
                if message.notice is not None and self._job.rank == 0:
                    _log.warning("%s", message.notice)  # the level that shows by default
            self._reply = [message.value for message in messages]
            if messages[0].access is not None or messages[0].is_last:
                return messages[0]


def _start_agent(
    stack: ExitStack, job: Rendezvous, settings: JobSettings, host: str | None
) -> _Relay:
    """Start this node's agent if this is its lowest rank.

    Rank 0's settings hold for all nodes, except for `data_dir`, which may be a local scratch disk.
    """
    shared = job.all_gather(None if job.rank else settings.model_dump(exclude={"data_dir"}))[0]
    settings = settings.with_changes(shared)
    leaders, host = find_nodes(job, host)
    if job.rank not in leaders:
        return _Relay(job, leaders, None, None)
    agent = Agent()
    stack.callback(agent.stop)
    start = AgentStart(settings, leaders.index(job.rank), len(leaders), host, os.getpid())
    return _Relay(job, leaders, agent, start.model_dump())


def _absolute(path: str | os.PathLike[str]) -> str:
    return str(expand_home(path).absolute())


def _size_bytes(size: int | str | None) -> int | None:
    try:
        return parse_size(size) if isinstance(size, str) else size
    except ValueError:
        raise InvalidInputError("max_memory must be a size such as 8Gi or 500MB") from None
