"""What a shard's Lease says, and what a replica needs of one."""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class LeaseState:
    """`holder`, `in_step` and `handed_over_by` are data folders' ids, or empty for none.

    Each of those folders has synced `records`, so one with fewer is an old copy of it.
    """

    holder: str
    in_step: str
    term: int
    version: str | None = None  # Kubernetes's; None for a Lease that does not exist
    handed_over_by: str = ""
    records: int = 0


class Lease(Protocol):
    """Its calls raise UnavailableError if their outcome is not known."""

    duration_s: int

    async def read(self) -> LeaseState | None: ...

    async def swap(self, state: LeaseState) -> LeaseState | None:
        """None if the Lease is no longer at the version of `state`."""

    async def close(self) -> None: ...
