"""Which keys a shard owns: its place in the cluster's layout, and its stage in a resize."""

from shardwell.protocol.errors import ClusterError
from shardwell.protocol.layout import ShardPlace
from shardwell.protocol.resize_requests import Placement
from shardwell_server.shard.throttle import WriteThrottle


class Ownership:
    """The current placement record, and what follows from it for clients' requests."""

    def __init__(self, place: ShardPlace) -> None:
        layout = place.layout
        self.place = place
        self.placement = Placement(layout.epoch, list(layout.peers), [layout.count])
        self.throttle = WriteThrottle()

    def adopt(self, placement: Placement) -> None:
        """Switch to a new placement. While its stage is "fenced", the throttle blocks requests."""
        self.placement, self.place = placement, ShardPlace(self.place.shard, placement.layout)
        if placement.stage == "fenced":
            self.throttle.block_all()
        else:
            self.throttle.unblock_all()

    def require_epoch(self, epoch: int | None) -> None:
        """Raise unless this shard is a member of the cluster, and `epoch` is current or None.

        The epoch counts resizes, so a client with an older one routes keys to the wrong shards.
        """
        if not self.place.is_member:
            raise ClusterError(
                "this shard is a spare, or was retired by a resize: connect again", "resized"
            )
        if epoch not in (None, self.place.layout.epoch):
            raise self.resized_error()

    def resized_error(self) -> ClusterError:
        """Build the error for a client that routed its request by an earlier layout."""
        count = self.place.layout.count
        return ClusterError(f"the cluster was resized to {count} shards: connect again", "resized")
