"""A group's membership: which process holds each rank, and whether it is alive."""

import time
from dataclasses import dataclass
from typing import Any

from shardwell.protocol.errors import GroupError, InvalidInputError
from shardwell.protocol.group_requests import Join, MemberRequest


@dataclass
class RankLease:
    """A member's hold on a rank. The member is dead if it sends no request for `lease_s`."""

    member: str
    lease_s: float
    alive_until: float = 0.0
    has_left: bool = False
    is_stepping: bool = True

    @property
    def silent_s(self) -> float:
        """The seconds since the member's last request."""
        return time.monotonic() - (self.alive_until - self.lease_s)

    @property
    def is_dead(self) -> bool:
        return not self.has_left and time.monotonic() > self.alive_until


class Roster:
    """The leases of one group, by rank. A rank that nobody has joined yet has none."""

    def __init__(self, name: str, size: int) -> None:
        self.name = name
        self.size = size
        self.leases: dict[int, RankLease] = {}

    @property
    def has_no_live_members(self) -> bool:
        return all(lease.has_left or lease.is_dead for lease in self.leases.values())

    @property
    def is_abandoned(self) -> bool:
        """Whether no member is live, and no further rank is expected.

        If the members left cleanly and some ranks have yet to join, those still need their
        contributions.
        """
        expects_ranks = len(self.leases) < self.size and not any(
            lease.is_dead for lease in self.leases.values()
        )
        return self.has_no_live_members and not expects_ranks

    def restore(self, rank: int, lease: RankLease, *, is_alive: bool) -> None:
        """Restore a lease after a restart. A live member gets a full lease period to reconnect."""
        lease.alive_until = time.monotonic() + lease.lease_s if is_alive else 0
        self.leases[rank] = lease

    def is_new_run(self, request: Join) -> bool:
        """Return whether a join starts a new job under the name of a group that has ended.

        If the joining rank is the only one that died, it is rejoining the same job instead.
        """
        if (
            current := self.leases.get(request.rank)
        ) is not None and current.member == request.member:
            return False
        dead = [rank for rank, lease in self.leases.items() if lease.is_dead]
        reuses_rank = request.rank in self.leases and dead != [request.rank]
        return self.has_no_live_members and (reuses_rank or request.size != self.size)

    def require_rank(self, rank: int) -> None:
        if rank >= self.size:
            raise InvalidInputError(f"a group of {self.size} has no rank {rank}")

    def require_other_ranks(self, caller_rank: int) -> None:
        """Raise if every rank but the caller's has died or left."""
        others = (self.leases.get(rank) for rank in self.expected_ranks() if rank != caller_rank)
        if all(lease is not None and lease.is_dead for lease in others):
            raise GroupError(f"no other rank remains in group {self.name!r}", "member_left")

    def admit(self, request: Join) -> bool:
        """Give the rank to the joining member. Return False if that member already held it."""
        if request.size != self.size:
            raise InvalidInputError(f"group {self.name!r} has size {self.size}, not {request.size}")
        old = self.leases.get(request.rank)
        if is_new := old is None or old.member != request.member:
            self.leases[request.rank] = RankLease(request.member, request.lease_s)
        self.renew_lease(request)
        return is_new

    def renew_lease(self, request: MemberRequest[Any]) -> RankLease:
        """Renew the sender's lease, as every request does, or raise if it has been replaced."""
        lease = self.leases.get(request.rank)
        if lease is None or lease.member != request.member:
            detail = f"another process has taken rank {request.rank} of group {self.name!r}"
            raise GroupError(detail, "member_replaced")
        lease.alive_until = time.monotonic() + lease.lease_s
        return lease

    def expected_ranks(self, *, stepping: bool = False) -> list[int]:
        """Return the ranks to wait for, including those that have not joined yet."""
        return [
            rank
            for rank in range(self.size)
            if (lease := self.leases.get(rank)) is None
            or (not lease.has_left and (lease.is_stepping or not stepping))
        ]

    def require_alive(self, ranks: list[int], *, present: bool = False) -> None:
        """Raise if any of these ranks has died or, with `present`, has left."""
        leases = {rank: self.leases[rank] for rank in ranks if rank in self.leases}
        if dead := [rank for rank, lease in leases.items() if lease.is_dead]:
            raise GroupError(
                f"ranks {dead} of group {self.name!r} have failed or stopped answering",
                "member_lost",
            )
        if present and (left := [rank for rank, lease in leases.items() if lease.has_left]):
            raise GroupError(f"ranks {left} have left group {self.name!r}", "member_left")
