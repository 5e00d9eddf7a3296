"""What a shard's Lease says."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LeaseState:
    """`holder` and `in_step` are data folders' ids, or empty for none."""

    holder: str
    in_step: str
    term: int
    version: str | None = None  # Kubernetes's; None for a Lease that does not exist
