"""The content of a shard's Lease, and the interface through which a replica reads and writes it."""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class LeaseState:
    """One version of the Lease. It names a replica by its data folder's copy id, or none by ""."""

    holder: str  # the primary
    in_sync_backup: str  # the backup, while that has every acknowledged write
    term: int  # the fencing token, which grows with every takeover
    version: str | None = None  # Kubernetes's resource version, or None to create the Lease
    handed_over_by: str = ""  # the last primary, if it gave up the Lease as it stopped
    # An LSN that all the named folders have synced. A folder with less is an old copy of one.
    records: int = 0


class Lease(Protocol):
    """A linearizable register. A call raises UnavailableError if its outcome is unknown."""

    duration_s: int

    async def read(self) -> LeaseState | None:
        """Return the current state, or None if the Lease does not exist."""

    async def compare_and_swap(self, state: LeaseState) -> LeaseState | None:
        """Store `state` and return it with its new version, or None if `state.version` is stale."""

    async def close(self) -> None: ...
