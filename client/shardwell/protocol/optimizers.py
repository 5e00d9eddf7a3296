"""The optimizers' settings. Their arithmetic is in `shardwell.rows`."""

import math
from contextlib import suppress
from typing import Annotated, ClassVar, Literal, Self, SupportsFloat

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.model import Float32, Model

NonNegative = Annotated[float, Field(ge=0, le=1e30)]
Positive = Annotated[float, Field(ge=1e-30, le=1e30)]
Decay = Annotated[float, Field(ge=0, lt=1)]


class _Optimizer(Model):
    """The class variables give the size of a row's state, in floats per weight and per row."""

    state_per_weight: ClassVar[int] = 0
    state_per_row: ClassVar[int] = 0
    divides_by_shows: ClassVar[bool] = False

    def initial_state(self, weights: int) -> NDArray[np.float32]:
        """Return a new row's state: `weights` floats per state variable, then per-row floats."""
        return np.zeros(self.state_per_weight * weights + self.state_per_row, np.float32)


class GradientOptimizer(_Optimizer):
    """Each gradient value is clipped to +-`clip_value`, then `weight_decay` * weight is added."""

    lr: NonNegative = 0.01
    weight_decay: NonNegative = Field(default=0.0, kw_only=True)
    clip_value: Positive | None = Field(default=None, kw_only=True)


class SGD(GradientOptimizer):
    """Matches `torch.optim.SGD` without momentum."""

    kind: Literal["sgd"] = Field(default="sgd", kw_only=True, repr=False)


class AdaGrad(GradientOptimizer):
    """Matches `torch.optim.Adagrad`."""

    state_per_weight = 1
    kind: Literal["adagrad"] = Field(default="adagrad", kw_only=True, repr=False)
    eps: Positive = 1e-10
    initial_accumulator: NonNegative = 0.0


class RowWiseAdaGrad(GradientOptimizer):
    """AdaGrad with one accumulator per row, which sums the mean of the squared gradient."""

    state_per_row = 1
    kind: Literal["rowwise_adagrad"] = Field(default="rowwise_adagrad", kw_only=True, repr=False)
    eps: Positive = 1e-10
    initial_accumulator: NonNegative = 0.0


class Adam(GradientOptimizer):
    """Matches `torch.optim.Adam`, with the step counted per row."""

    state_per_weight, state_per_row = 2, 1
    kind: Literal["adam"] = Field(default="adam", kw_only=True, repr=False)
    lr: NonNegative = 0.001
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    eps: Positive = 1e-8


class AdamW(GradientOptimizer):
    """Matches `torch.optim.AdamW`, with the step counted per row. Only pushed rows decay."""

    state_per_weight, state_per_row = 2, 1
    kind: Literal["adamw"] = Field(default="adamw", kw_only=True, repr=False)
    lr: NonNegative = 0.001
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    eps: Positive = 1e-8
    weight_decay: NonNegative = Field(default=0.01, kw_only=True)


class Ftrl(GradientOptimizer):
    """FTRL-Proximal (McMahan and others, 2013). `lr` is its alpha; if that is 0, no row changes."""

    state_per_weight = 2
    kind: Literal["ftrl"] = Field(default="ftrl", kw_only=True, repr=False)
    lr: NonNegative = 0.05
    beta: NonNegative = 1.0
    l1: NonNegative = 0.0
    l2: NonNegative = 0.0


class Sum(_Optimizer):
    """Adds the pushed values to the weights."""

    kind: Literal["sum"] = Field(default="sum", kw_only=True, repr=False)


class PaddleRule(GradientOptimizer):
    """One of Paddle's sparse update rules, which all end by clipping each weight to `bounds`."""

    lr: NonNegative = 0.05
    bounds: tuple[Float32, Float32] = Field(default=(-10.0, 10.0), kw_only=True)

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.bounds[0] > self.bounds[1]:
            raise ValueError(f"the bounds {self.bounds} are in the wrong order")
        return self


class PaddleSGD(PaddleRule):
    """Paddle's SparseNaiveSGDRule."""

    kind: Literal["paddle_sgd"] = Field(default="paddle_sgd", kw_only=True, repr=False)


class PaddleAdaGrad(PaddleRule):
    """SparseAdaGradSGDRule: one accumulator, read before this gradient is added to it."""

    state_per_row, divides_by_shows = 1, True
    kind: Literal["paddle_adagrad"] = Field(default="paddle_adagrad", kw_only=True, repr=False)
    initial_g2sum: Positive = 3.0


class PaddleAdaGradV2(PaddleRule):
    """SparseAdaGradV2SGDRule: one accumulator, read after this gradient is added to it."""

    state_per_row, divides_by_shows = 1, True
    kind: Literal["paddle_adagrad_v2"] = Field(
        default="paddle_adagrad_v2", kw_only=True, repr=False
    )


class PaddleStdAdaGrad(PaddleRule):
    """StdAdaGradSGDRule: as PaddleAdaGrad, with an accumulator per weight."""

    state_per_weight, divides_by_shows = 1, True
    kind: Literal["paddle_std_adagrad"] = Field(
        default="paddle_std_adagrad", kw_only=True, repr=False
    )
    initial_g2sum: Positive = 3.0


class PaddleAdamRule(PaddleRule):
    """The base of Paddle's sparse Adam rules. A row's state ends with the powers of the betas."""

    lr: NonNegative = 0.001
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    eps: Positive = 1e-8

    def initial_state(self, weights: int) -> NDArray[np.float32]:
        state = super().initial_state(weights)
        state[-2:] = self.betas
        return state


class PaddleAdam(PaddleAdamRule):
    """Paddle's SparseAdamSGDRule."""

    state_per_weight, state_per_row = 2, 2
    kind: Literal["paddle_adam"] = Field(default="paddle_adam", kw_only=True, repr=False)


class PaddleSharedAdam(PaddleAdamRule):
    """SparseSharedAdamSGDRule: a row keeps only the mean of each moment."""

    state_per_row = 4
    kind: Literal["paddle_shared_adam"] = Field(
        default="paddle_shared_adam", kw_only=True, repr=False
    )


class PaddleDenseAdam(Adam):
    """The dense table's `adam`, whose bias correction runs one step ahead."""

    kind: Literal["paddle_dense_adam"] = Field(
        default="paddle_dense_adam", kw_only=True, repr=False
    )  # type: ignore[assignment]

    def initial_state(self, weights: int) -> NDArray[np.float32]:
        state = super().initial_state(weights)
        state[-1] = 1
        return state


class PaddleD2SumAdam(GradientOptimizer):
    """The dense table's `adam_d2sum`."""

    state_per_weight = 3
    kind: Literal["paddle_d2sum_adam"] = Field(
        default="paddle_d2sum_adam", kw_only=True, repr=False
    )
    lr: NonNegative = 5e-6
    momentum: Decay = 0.99
    decay: Decay = 0.9999
    eps: Positive = 1e-8


class PaddleSummary(_Optimizer):
    """The dense table's `summary`: `w = decay * w + g`."""

    kind: Literal["paddle_summary"] = Field(default="paddle_summary", kw_only=True, repr=False)
    decay: Decay = 0.9999999


Optimizer = Annotated[
    SGD
    | AdaGrad
    | RowWiseAdaGrad
    | Adam
    | AdamW
    | Ftrl
    | Sum
    | PaddleSGD
    | PaddleAdaGrad
    | PaddleAdaGradV2
    | PaddleStdAdaGrad
    | PaddleAdam
    | PaddleSharedAdam
    | PaddleDenseAdam
    | PaddleD2SumAdam
    | PaddleSummary,
    Field(discriminator="kind"),
]
RATE_MAX = 1e30


def least_rate(optimizer: Optimizer) -> float:
    """Return the lowest `lr` that a push may give, or infinity if the optimizer has no `lr`."""
    return 0.0 if isinstance(optimizer, GradientOptimizer) else math.inf


def checked_rate(optimizer: Optimizer, lr: SupportsFloat, table: str) -> float:
    if (least := least_rate(optimizer)) == math.inf:
        raise InvalidInputError(
            f"{type(optimizer).__name__}: lr is not a setting of it, in table {table!r}"
        )
    with suppress(TypeError, ValueError):
        if least <= (rate := float(lr)) <= RATE_MAX:
            return rate
    raise InvalidInputError(f"lr for table {table!r} must be a number from {least:g} to 1e30")
