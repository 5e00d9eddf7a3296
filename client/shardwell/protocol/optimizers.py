"""What each optimizer takes. The arithmetic is in the shard's update rules."""

from typing import Annotated, Literal

from pydantic import Field

from shardwell.protocol.model import Model

NonNegative = Annotated[float, Field(ge=0, le=1e30)]
Positive = Annotated[float, Field(ge=1e-30, le=1e30)]
Decay = Annotated[float, Field(ge=0, lt=1)]


class GradientOptimizer(Model):
    """Each gradient value is cut to +-`clip_value`, then `weight_decay` * weight is added."""

    lr: NonNegative = 0.01
    weight_decay: NonNegative = Field(default=0.0, kw_only=True)
    clip_value: Positive | None = Field(default=None, kw_only=True)


class SGD(GradientOptimizer):
    """As `torch.optim.SGD` without momentum."""

    kind: Literal["sgd"] = Field(default="sgd", kw_only=True, repr=False)


class AdaGrad(GradientOptimizer):
    """As `torch.optim.Adagrad`."""

    kind: Literal["adagrad"] = Field(default="adagrad", kw_only=True, repr=False)
    eps: Positive = 1e-10
    initial_accumulator: NonNegative = 0.0


class RowWiseAdaGrad(GradientOptimizer):
    """AdaGrad with one accumulator per row, fed the mean of the squared gradient."""

    kind: Literal["rowwise_adagrad"] = Field(default="rowwise_adagrad", kw_only=True, repr=False)
    eps: Positive = 1e-10
    initial_accumulator: NonNegative = 0.0


class Adam(GradientOptimizer):
    """As `torch.optim.Adam`, with the step counted per row."""

    kind: Literal["adam"] = Field(default="adam", kw_only=True, repr=False)
    lr: NonNegative = 0.001
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    eps: Positive = 1e-8


class Ftrl(GradientOptimizer):
    """FTRL-Proximal (McMahan and others, 2013); `lr` is its alpha."""

    kind: Literal["ftrl"] = Field(default="ftrl", kw_only=True, repr=False)
    lr: Positive = 0.05
    beta: NonNegative = 1.0
    l1: NonNegative = 0.0
    l2: NonNegative = 0.0


class Sum(Model):
    """Adds what is pushed."""

    kind: Literal["sum"] = Field(default="sum", kw_only=True, repr=False)


Optimizer = Annotated[
    SGD | AdaGrad | RowWiseAdaGrad | Adam | Ftrl | Sum, Field(discriminator="kind")
]
