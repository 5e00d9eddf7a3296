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
    deadline_s: float
    lease_s: float
