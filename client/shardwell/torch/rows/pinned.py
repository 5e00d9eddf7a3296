"""`PinnedQueue`, which keeps a model on a read-only cluster at the version of its dense weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from shardwell.protocol.bundles import Floats
from shardwell.protocol.errors import ClusterError
from shardwell.protocol.model import checkpoint_in
from shardwell.protocol.plans import Plan
from shardwell.protocol.shard_requests import GetStanding
from shardwell.sync import SyncClient, SyncSparseTable
from shardwell.tables.inputs import Keys
from shardwell.tables.planner import pinned_version
from shardwell.tables.routing import Routing
from shardwell.torch.rows.request_queue import RequestQueue
from shardwell.torch.rows.store import Rows


class PinnedQueue(RequestQueue):
    """One model's own queue, so that no rows are shared with a model of another version.

    It calls `before_lookup`, which may refuse, on the thread of each lookup.
    """

    def __init__(
        self, ps: SyncClient, version_id: str, before_lookup: Callable[[], None] = lambda: None
    ) -> None:
        super().__init__(ps.thread, ps.wrapped.planner, None)
        self.version_id = version_id
        self._before_lookup = before_lookup

    def rows_for(self, plan: Plan, sizes: list[int], ids: Keys) -> Rows:
        self._before_lookup()
        return super().rows_for(plan, sizes, ids)

    def pull(self, plan: Plan, sizes: list[int], ids: Keys) -> Rows:
        with self.own_calls():
            return super().pull(plan, sizes, ids)

    def scan(self, table: SyncSparseTable) -> tuple[Keys, Floats]:
        """Return this version's keys and rows, if it is still the newest.

        A scan cannot name a version, so it only finds the keys, and a pull reads their rows.
        """
        keys, _ = super().scan(table)
        with self.own_calls():
            replies = self.run(self.planner.connection.cluster.call_all(GetStanding()))
            if any(status.holds[:1] != [self.version_id] for status in replies):
                raise ClusterError("only the newest version can be read in full", "version_gone")
            return keys, table.pull(keys, missing="zeros")

    @contextmanager
    def own_calls(self) -> Iterator[None]:
        token = pinned_version.set(self.version_id)
        try:
            with super().own_calls():
                yield
        except ClusterError as error:
            if error.code != "version_gone":
                raise
            raise ClusterError(
                f"the model has the dense weights of {checkpoint_in(self.version_id)!r}, and the "
                f"cluster has moved on ({error}). Load the model again, or make every call "
                "through shardwell.torch.Served, which follows the releases",
                "version_gone",
            ) from None
        finally:
            pinned_version.reset(token)

    async def _fetch(self, routing: Routing) -> Floats:
        return await self.planner.fetch(routing, version=self.version_id)
