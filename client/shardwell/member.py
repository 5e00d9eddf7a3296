"""`Member`: a group's public interface, with its communicator, dataset sharing and stages."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Unpack

from shardwell.client import Client
from shardwell.communicators.communicator import Communicator, CommunicatorOptions
from shardwell.communicators.delivery import Mode
from shardwell.groups.group import Group
from shardwell.groups.membership import Membership
from shardwell.groups.stages import RemoteWorker, Stage, StageServer
from shardwell.protocol.errors import InvalidInputError

if TYPE_CHECKING:
    from shardwell.data.dataset import Dataset
    from shardwell.data.patching import MergeOptions, MergeReport


class Member(Group):
    """One rank of a named group. Use it with `async with`.

    A rank that sends no heartbeat for `lease_s` is dead. `timeout_s` bounds each wait for others.
    """

    def __init__(
        self,
        client: Client,
        name: str,
        rank: int,
        size: int,
        *,
        lease_s: float = 30.0,
        timeout_s: float = 600.0,
    ) -> None:
        if not isinstance(client, Client):
            raise InvalidInputError(
                "Member takes a client from connect: with connect_sync, use SyncMember"
            )
        membership = Membership(client.planner.connection.cluster, name, rank, size, lease_s)
        super().__init__(membership, rank, size, timeout_s)
        self._client = client
        self._has_communicator = False
        self._remote_workers: dict[int, RemoteWorker] = {}

    def communicator(self, mode: Mode, **options: Unpack[CommunicatorOptions]) -> Communicator:
        """Create this rank's communicator. Use it with `async with`, which flushes on exit."""
        if self._has_communicator:
            raise InvalidInputError("a group has one communicator: join another for a second")
        communicator = Communicator(self._client, self, mode, **options)
        self._has_communicator = True
        return communicator

    async def shuffle(self, dataset: "Dataset") -> None:
        """Shuffle instances across all ranks, in memory. Every rank calls this, before a pass."""
        from shardwell.data import sharing  # not at the top, because it is slow to import

        await sharing.shuffle(self, dataset)

    async def merge_lines(
        self, dataset: "Dataset", **policy: Unpack["MergeOptions"]
    ) -> "MergeReport":
        """Run the dataset's `merge` across all ranks. Every rank calls this, and gets totals."""
        from shardwell.data import sharing

        return await sharing.merge_lines(self, dataset, policy)

    async def serve(self, stages: Mapping[str, Stage], *, stops: int = 1) -> None:
        """Run stages for other ranks, until `stops` of them have asked this worker to stop."""
        await StageServer(self, stages).serve(stops)

    def worker(self, rank: int) -> RemoteWorker:
        """Return a handle for calling the stages that another rank serves."""
        return self._remote_workers.setdefault(rank, RemoteWorker(self, rank))
