"""The flags of a shard process that its node does not act on, but reports to operators."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ProcessSettings:
    has_tokens: bool = False
    has_tls: bool = False
    is_exposed: bool = False  # it listens beyond loopback, or accepts a proxy's host name
    data_dir: Path | None = None
    store_location: str | None = None
    save_every_s: float | None = None
