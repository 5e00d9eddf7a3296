"""What a table is: its shape, optimizer and first values."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from shardwell.protocol.limits import DENSE_AXES_MAX, DENSE_VALUES_MAX, DIM_MAX
from shardwell.protocol.model import Float32, Model, Name
from shardwell.protocol.optimizers import AdaGrad, NonNegative, Optimizer, RowWiseAdaGrad


class Zeros(Model):
    kind: Literal["zeros"] = Field(default="zeros", kw_only=True, repr=False)


class Uniform(Model):
    kind: Literal["uniform"] = Field(default="uniform", kw_only=True, repr=False)
    low: Float32 = -0.01
    high: Float32 = 0.01

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.low > self.high:
            raise ValueError(f"low ({self.low}) is above high ({self.high})")
        return self


class Normal(Model):
    kind: Literal["normal"] = Field(default="normal", kw_only=True, repr=False)
    mean: Float32 = 0.0
    std: NonNegative = 0.01


Initializer = Annotated[Zeros | Uniform | Normal, Field(discriminator="kind")]
Seed = Annotated[int, Field(ge=0, lt=1 << 64)]


class SparseSpec(Model):
    """One row of `dim` weights per 64-bit key. A row's first value depends on (seed, key) alone."""

    kind: Literal["sparse"] = Field(default="sparse", kw_only=True, repr=False)
    name: Name
    dim: Annotated[int, Field(ge=1, le=DIM_MAX)]
    optimizer: Optimizer = AdaGrad()
    initializer: Initializer = Uniform()
    seed: Seed = 0

    @property
    def layout(self) -> str:
        return f"sparse with dim {self.dim}"


class GeoSpec(SparseSpec):
    """Shards add up what is pushed, and say which rows changed. Trainers run the `optimizer`."""

    kind: Literal["geo"] = Field(default="geo", kw_only=True, repr=False)  # type: ignore[assignment]


class DenseSpec(Model):
    """One array, cut into a contiguous range per shard."""

    kind: Literal["dense"] = Field(default="dense", kw_only=True, repr=False)
    name: Name
    shape: Annotated[tuple[Annotated[int, Field(ge=1)], ...], Field(max_length=DENSE_AXES_MAX)]
    optimizer: Optimizer = AdaGrad()
    initializer: Initializer = Zeros()
    seed: Seed = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def layout(self) -> str:
        return f"dense with shape {self.shape}"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.size > DENSE_VALUES_MAX:
            raise ValueError(f"shape {self.shape} is over the limit of {DENSE_VALUES_MAX} values")
        if isinstance(self.optimizer, RowWiseAdaGrad):
            raise ValueError("a dense table has no rows for RowWiseAdaGrad: use AdaGrad")
        return self


Spec = Annotated[SparseSpec | GeoSpec | DenseSpec, Field(discriminator="kind")]


def differences(existing: Model, wanted: Model, prefix: str = "") -> list[str]:
    """One phrase for each setting in which two specs differ."""
    old: dict[str, Any] = dict(existing)
    new: dict[str, Any] = dict(wanted)
    found = []
    for field in ["kind"] if old["kind"] != new["kind"] else old:
        if isinstance(old[field], Model):
            found += differences(old[field], new[field], f"{prefix}{field}.")
        elif old[field] != new[field]:
            found.append(f"{prefix}{field} is {old[field]!r}, not {new[field]!r}")
    return found
