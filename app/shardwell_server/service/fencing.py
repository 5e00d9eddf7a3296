"""Rejects the commands of a coordinator that has been deposed by a failover."""

from shardwell.protocol.errors import ConflictError


class CoordinatorFence:
    """Remembers the highest term that a command from shard 0 has carried, as a fencing token."""

    def __init__(self) -> None:
        self.term = 0

    def admit(self, term: int) -> None:
        if term < self.term:
            raise ConflictError(f"shard 0's term {term} is over", "stale_term")
        self.term = term
