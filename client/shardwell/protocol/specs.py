"""Table specs: a table's shape, optimizer and initial values."""

import math
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from shardwell.protocol.counts import Admission, AdmitByProbability, Counts
from shardwell.protocol.half_precision import Precision
from shardwell.protocol.layout import DENSE_BLOCK
from shardwell.protocol.limits import DENSE_AXES_MAX, DENSE_VALUES_MAX, DIM_MAX
from shardwell.protocol.model import Float32, Model, Name
from shardwell.protocol.optimizers import AdaGrad, Adam, NonNegative, Optimizer, PaddleAdaGrad, Sum


class Zeros(Model):
    """Initial values of zero."""

    kind: Literal["zeros"] = Field(default="zeros", kw_only=True, repr=False)


class Uniform(Model):
    """Uniformly distributed initial values."""

    kind: Literal["uniform"] = Field(default="uniform", kw_only=True, repr=False)
    low: Float32 = -0.01
    high: Float32 = 0.01

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.low > self.high:
            raise ValueError(f"low ({self.low}) is above high ({self.high})")
        return self


class Normal(Model):
    """Normally distributed initial values."""

    kind: Literal["normal"] = Field(default="normal", kw_only=True, repr=False)
    mean: Float32 = 0.0
    std: NonNegative = 0.01


Initializer = Annotated[Zeros | Uniform | Normal, Field(discriminator="kind")]
Seed = Annotated[int, Field(ge=0, lt=1 << 64)]
Shape = Annotated[tuple[Annotated[int, Field(ge=1)], ...], Field(max_length=DENSE_AXES_MAX)]


class WeightGroup(NamedTuple):
    """A range of a stored row's weights that has its own optimizer and initializer."""

    width: int
    optimizer: Optimizer
    initializer: Initializer
    seed: int
    dtype: Precision = "float32"


class SparseSpec(Model):
    """One row of `dim` weights per 64-bit key.

    Weights are stored as `dtype`. Optimizer state and all arithmetic are float32.
    """

    kind: Literal["sparse"] = Field(default="sparse", kw_only=True, repr=False)
    name: Name
    dim: Annotated[int, Field(ge=1, le=DIM_MAX)]
    optimizer: Optimizer = AdaGrad()
    initializer: Initializer = Uniform()
    seed: Seed = 0
    dtype: Precision = Field(default="float32", kw_only=True)
    admission: Admission | None = Field(default=None, kw_only=True)
    counts: Counts | None = Field(default=None, kw_only=True, validate_default=True)

    @field_validator("counts")
    @classmethod
    def _admission_needs_counts(cls, counts: Counts | None, info: ValidationInfo) -> Counts | None:
        return Counts() if counts is None and info.data.get("admission") else counts

    @property
    def applied_optimizer(self) -> Optimizer:
        """The optimizer that shards apply to pushes."""
        return self.optimizer

    @property
    def layout(self) -> str:
        return f"sparse with dim {self.dim}"

    @property
    def weight_groups(self) -> list[WeightGroup]:
        return [WeightGroup(self.dim, self.optimizer, self.initializer, self.seed, self.dtype)]

    @property
    def count_columns(self) -> int:
        return 0 if self.counts is None else 3 + isinstance(self.admission, AdmitByProbability)


class GeoSpec(SparseSpec):
    """A table for geo mode: trainers run the `optimizer`, and shards add their weight deltas."""

    kind: Literal["geo"] = Field(default="geo", kw_only=True, repr=False)  # type: ignore[assignment]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.counts is not None:
            raise ValueError("geo mode trades only weights, so it has no counts or admission")
        return self

    @property
    def applied_optimizer(self) -> Optimizer:
        return Sum()

    @property
    def weight_groups(self) -> list[WeightGroup]:
        return [WeightGroup(self.dim, Sum(), self.initializer, self.seed, self.dtype)]


class PaddleExports(Model):
    """Paddle's save settings: the number of files, and which rows an export includes."""

    shard_num: Annotated[int, Field(ge=1, le=100_000)] = 1000
    base_threshold: Float32 = 1.5
    delta_threshold: Float32 = 0.25
    delta_keep_days: Float32 = 16


class PaddleSpec(SparseSpec):
    """Paddle's click table, which `table_spec` builds from Paddle's settings.

    A row's first weight, embed, has its own optimizer. The others, embedx, are zeros until the
    row's score reaches `embedx_threshold`. An unseen key pulls zeros.
    """

    kind: Literal["paddle"] = Field(default="paddle", kw_only=True, repr=False)  # type: ignore[assignment]
    optimizer: Optimizer = PaddleAdaGrad()
    dtype: Literal["float32"] = Field(default="float32", kw_only=True, repr=False)
    counts: Counts = Field(default=Counts(), kw_only=True)
    embed_optimizer: Optimizer = Field(default=PaddleAdaGrad(), kw_only=True)
    embed_initializer: Initializer = Field(default=Zeros(), kw_only=True)
    embedx_threshold: Float32 = Field(default=10, kw_only=True)
    show_scale: bool = Field(default=True, kw_only=True)
    exports: PaddleExports = Field(default=PaddleExports(), kw_only=True)

    @property
    def weight_groups(self) -> list[WeightGroup]:
        # With the same seed, embed would start as a copy of embedx's first weight.
        embed = WeightGroup(
            1, self.embed_optimizer, self.embed_initializer, self.seed ^ (2**64 - 1)
        )
        embedx = WeightGroup(self.dim - 1, self.optimizer, self.initializer, self.seed)
        return [embed, embedx] if embedx.width else [embed]

    @property
    def count_columns(self) -> int:
        return 2 + super().count_columns


class DenseSpec(Model):
    """One array, split into a contiguous range per shard."""

    count_columns: ClassVar[int] = 0
    kind: Literal["dense"] = Field(default="dense", kw_only=True, repr=False)
    name: Name
    shape: Shape
    optimizer: Optimizer = AdaGrad()
    initializer: Initializer = Zeros()
    seed: Seed = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def blocks(self) -> int:
        return -(-self.size // DENSE_BLOCK)

    @property
    def applied_optimizer(self) -> Optimizer:
        return self.optimizer

    @property
    def layout(self) -> str:
        return f"dense with shape {self.shape}"

    @property
    def weight_groups(self) -> list[WeightGroup]:
        return [WeightGroup(DENSE_BLOCK, self.optimizer, self.initializer, self.seed)]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.size > DENSE_VALUES_MAX:
            raise ValueError(f"shape {self.shape} is over the limit of {DENSE_VALUES_MAX} values")
        if self.optimizer.state_per_row and not isinstance(self.optimizer, Adam):
            name = type(self.optimizer).__name__
            raise ValueError(f"a dense table has no rows for {name}: use AdaGrad or Adam")
        return self


Spec = Annotated[SparseSpec | GeoSpec | PaddleSpec | DenseSpec, Field(discriminator="kind")]
