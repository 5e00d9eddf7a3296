"""The options of `shardwell train`."""

from collections.abc import Set
from dataclasses import dataclass
from typing import Literal, TypedDict

from shardwell_jobs.training.model_config import Precision

TrainingMode = Literal["sync", "half-async", "async", "geo"]


class GeoOptions(TypedDict, total=False):
    steps_per_round: int
    deltas: Literal["auto", "mean", "sum"]


@dataclass(frozen=True)
class TrainSettings:
    """The options that determine the trained weights.

    They are stored in the checkpoint's metadata under these field names, and compared on resume.
    """

    name: str
    epochs: int
    batch: int
    factors: int
    lr: float | None
    seed: int
    trainers: int
    mode: TrainingMode
    geo: GeoOptions
    dtype: Precision = "float32"
    transfer: Precision = "float32"

    @property
    def can_use_cache(self) -> bool:
        """Whether a row cache gives the same weights as the shards do."""
        is_exact = self.dtype == self.transfer == "float32"
        return is_exact and self.trainers == 1 and self.mode == "sync"


@dataclass(frozen=True)
class RunOptions:
    """The options that say how this process takes part in the run. They are not stored."""

    group: str
    rank: int
    resume: bool
    replace: bool
    source: str | None  # the checkpoint given with --from
    explicit_flags: Set[str]  # the flags that the user gave, as opposed to defaults
    save_steps: int  # 0 saves only at the end; all ranks must use the same value
    cache: str | None  # the size of a lone trainer's row cache
    deadline_s: float
    lease_s: float
