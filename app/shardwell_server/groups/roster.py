"""Who holds each rank of one group, and whether they are still there."""

import time
from dataclasses import dataclass
from typing import Any

from shardwell.protocol.errors import GroupError, InvalidInputError
from shardwell.protocol.group_requests import FromMember, Join


@dataclass
class Seat:
    member: str
    lease_s: float
    alive_until: float = 0.0
    has_left: bool = False
    is_stepping: bool = True

    @property
    def silent_s(self) -> float:
        return time.monotonic() - (self.alive_until - self.lease_s)

    @property
    def is_dead(self) -> bool:
        return not self.has_left and time.monotonic() > self.alive_until


class Roster:
    def __init__(self, name: str, size: int) -> None:
        self.name = name
        self.size = size
        self.seats: dict[int, Seat] = {}

    @property
    def is_deserted(self) -> bool:
        return all(seat.has_left or seat.is_dead for seat in self.seats.values())

    @property
    def is_abandoned(self) -> bool:
        """Whether it is deserted, and not only by ranks that have left others their work."""
        is_awaited = len(self.seats) < self.size and not any(s.is_dead for s in self.seats.values())
        return self.is_deserted and not is_awaited

    def recall(self, rank: int, seat: Seat, *, is_alive: bool) -> None:
        """After a restart, a member has a whole lease in which to be heard from."""
        seat.alive_until = time.monotonic() + seat.lease_s if is_alive else 0
        self.seats[rank] = seat

    def is_new_run(self, request: Join) -> bool:
        """Whether a name is being used again. If only this rank died, it is rejoining."""
        if (own := self.seats.get(request.rank)) is not None and own.member == request.member:
            return False
        dead = [rank for rank, seat in self.seats.items() if seat.is_dead]
        is_again = request.rank in self.seats and dead != [request.rank]
        return self.is_deserted and (is_again or request.size != self.size)

    def require_rank(self, rank: int) -> None:
        if rank >= self.size:
            raise InvalidInputError(f"a group of {self.size} has no rank {rank}")

    def require_company(self, own: int) -> None:
        others = (self.seats.get(rank) for rank in self.expected() if rank != own)
        if all(seat is not None and seat.is_dead for seat in others):
            raise GroupError(f"no other rank remains in group {self.name!r}", "member_left")

    def admit(self, request: Join) -> bool:
        """False for a repeat of the same member's join."""
        if request.size != self.size:
            raise InvalidInputError(f"group {self.name!r} has size {self.size}, not {request.size}")
        old = self.seats.get(request.rank)
        if is_new := old is None or old.member != request.member:
            self.seats[request.rank] = Seat(request.member, request.lease_s)
        self.seat_of(request)
        return is_new

    def seat_of(self, request: FromMember[Any]) -> Seat:
        """Any request renews its member's lease."""
        seat = self.seats.get(request.rank)
        if seat is None or seat.member != request.member:
            detail = f"another process has taken rank {request.rank} of group {self.name!r}"
            raise GroupError(detail, "member_replaced")
        seat.alive_until = time.monotonic() + seat.lease_s
        return seat

    def expected(self, *, stepping: bool = False) -> list[int]:
        """The ranks to wait for, those that have not joined yet included."""
        return [
            rank
            for rank in range(self.size)
            if (seat := self.seats.get(rank)) is None
            or (not seat.has_left and (seat.is_stepping or not stepping))
        ]

    def require_alive(self, ranks: list[int], *, present: bool = False) -> None:
        seats = {rank: self.seats[rank] for rank in ranks if rank in self.seats}
        if dead := [rank for rank, seat in seats.items() if seat.is_dead]:
            raise GroupError(
                f"ranks {dead} of group {self.name!r} have failed or stopped answering",
                "member_lost",
            )
        if present and (left := [rank for rank, seat in seats.items() if seat.has_left]):
            raise GroupError(f"ranks {left} have left group {self.name!r}", "member_left")
