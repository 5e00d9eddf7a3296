"""Turns Paddle's table settings, as its servers receive them, into specs."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import orjson
from pydantic import Field, model_validator

from shardwell.data.files import file_errors
from shardwell.protocol import optimizers
from shardwell.protocol.counts import Admission, AdmitByCount, AdmitByProbability, Counts
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.model import Model
from shardwell.protocol.optimizers import Optimizer
from shardwell.protocol.specs import PaddleExports, PaddleSpec, Shape, Uniform, Zeros

Config = Mapping[str, Any] | str | os.PathLike[str]
# By Paddle's name: the group of settings that the rule reads, and the optimizer.
RULES: dict[str, tuple[str, Any]] = {
    "SparseNaiveSGDRule": ("naive", optimizers.PaddleSGD),
    "SparseAdaGradSGDRule": ("adagrad", optimizers.PaddleAdaGrad),
    "SparseAdaGradV2SGDRule": ("adagrad", optimizers.PaddleAdaGradV2),
    "StdAdaGradSGDRule": ("adagrad", optimizers.PaddleStdAdaGrad),
    "SparseAdamSGDRule": ("adam", optimizers.PaddleAdam),
    "SparseSharedAdamSGDRule": ("adam", optimizers.PaddleSharedAdam),
}
DENSE_RULES: dict[str, Any] = {
    "sum": optimizers.Sum,
    "sgd": optimizers.SGD,
    "adam": optimizers.PaddleDenseAdam,
    "adam_d2sum": optimizers.PaddleD2SumAdam,
    "summary": optimizers.PaddleSummary,
}
_UNBOUNDED = (-1e30, 1e30)
_CONFIG_BYTES_MAX = 1 << 20


class _NaiveSettings(Model):
    learning_rate: float = 0.05
    initial_range: Annotated[float, Field(ge=0)] = 1e-4
    weight_bounds: tuple[float, float] | tuple[()] = ()


class _AdaGradSettings(_NaiveSettings):
    initial_g2sum: float = 3.0


class _AdamSettings(_NaiveSettings):
    learning_rate: float = 0.001
    beta1_decay_rate: float = 0.9
    beta2_decay_rate: float = 0.999
    ada_epsilon: float = 1e-8


class _RuleSettings(Model):
    name: str
    naive: _NaiveSettings = _NaiveSettings()
    adagrad: _AdaGradSettings = _AdaGradSettings()
    adam: _AdamSettings = _AdamSettings()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.name not in RULES:
            raise ValueError(f"the rule {self.name!r} is none of {', '.join(RULES)}")
        if unread := self.model_fields_set - {"name", RULES[self.name][0]}:
            raise ValueError(f"{self.name} would not read the settings under {min(unread)!r}")
        low, high = self._settings.weight_bounds or _UNBOUNDED
        if self._settings.initial_range and self._settings.initial_range > min(-low, high):
            raise ValueError("initial_range reaches beyond weight_bounds")
        return self

    @property
    def _settings(self) -> Any:
        return getattr(self, RULES[self.name][0])

    def optimizer(self) -> Any:
        settings, kind = self._settings, RULES[self.name][1]
        fields = {"lr": settings.learning_rate, "bounds": settings.weight_bounds or _UNBOUNDED}
        if "initial_g2sum" in kind.model_fields:
            fields["initial_g2sum"] = settings.initial_g2sum
        if isinstance(settings, _AdamSettings):
            fields |= {
                "betas": (settings.beta1_decay_rate, settings.beta2_decay_rate),
                "eps": settings.ada_epsilon,
            }
        return kind(**fields)

    def initializer(self) -> Uniform | Zeros:
        reach = self._settings.initial_range
        return Uniform(-reach, reach) if reach else Zeros()


class _Accessor(Model):
    nonclk_coeff: float = 0.1
    click_coeff: float = 1.0
    base_threshold: float = 1.5
    delta_threshold: float = 0.25
    delta_keep_days: float = 16
    show_click_decay_rate: float = 0.98
    delete_threshold: float = 0.8
    delete_after_unseen_days: float = 30
    ssd_unseenday_threshold: float = 1  # unused, as in Paddle's in-memory table
    show_scale: bool = True
    zero_init: bool = True


class _SaveParam(Model):
    """A converter is a shell command that Paddle pipes its lines through. None is run here."""

    param: int
    converter: Literal[""] = ""
    deconverter: Literal[""] = ""


class SparseSettings(Model):
    """A sparse table's settings. Those that decide a saved row's layout are required, and the
    rest have Paddle's defaults."""

    accessor_class: Literal["SparseAccessor", "CtrCommonAccessor", "DownpourCtrAccessor"]
    embedx_dim: Annotated[int, Field(ge=0)]
    embed_sgd_param: _RuleSettings
    embedx_sgd_param: _RuleSettings
    table_class: Literal["MemorySparseTable", "DownpourSparseTable"] = "MemorySparseTable"
    shard_num: Annotated[int, Field(ge=1)] | None = None
    fea_dim: int | None = None
    embedx_threshold: float = 10
    ctr_accessor_param: _Accessor = _Accessor()
    table_accessor_save_param: list[_SaveParam] = Field(default_factory=list)
    entry: str = "none"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.fea_dim not in (None, self.embedx_dim + 3):
            raise ValueError(f"fea_dim is {self.fea_dim}, not embedx_dim + 3")
        rules = {self.embed_sgd_param.name, self.embedx_sgd_param.name}
        if self.is_pslib and rules != {"SparseAdaGradSGDRule"}:
            raise ValueError("DownpourCtrAccessor has only the rule SparseAdaGradSGDRule")
        self._admission()
        return self

    @property
    def is_pslib(self) -> bool:
        return self.accessor_class == "DownpourCtrAccessor"

    def spec(self, name: str, seed: int = 0) -> PaddleSpec:
        accessor, embed, embedx = (
            self.ctr_accessor_param,
            self.embed_sgd_param,
            self.embedx_sgd_param,
        )
        return PaddleSpec(
            name=name,
            dim=1 + self.embedx_dim,
            optimizer=embedx.optimizer(),
            initializer=embedx.initializer(),
            seed=seed,
            admission=self._admission(),
            counts=Counts(
                decay=accessor.show_click_decay_rate,
                min_score=accessor.delete_threshold,
                max_idle=min(math.floor(accessor.delete_after_unseen_days), (1 << 22) - 1),
                nonclick_weight=accessor.nonclk_coeff,
                click_weight=accessor.click_coeff,
            ),
            embed_optimizer=embed.optimizer(),
            embed_initializer=Zeros() if accessor.zero_init else embed.initializer(),
            embedx_threshold=self.embedx_threshold,
            show_scale=accessor.show_scale or self.accessor_class == "SparseAccessor",
            exports=PaddleExports(
                self.shard_num or PaddleExports().shard_num,
                accessor.base_threshold,
                accessor.delta_threshold,
                accessor.delta_keep_days,
            ),
        )

    def _admission(self) -> Admission | None:
        match self.entry.split(":"):
            case ["count_filter_entry", count] if count.isdecimal():
                return AdmitByCount(int(count))
            case ["probability_entry", probability]:
                return AdmitByProbability(float(probability))
            case ["none"] | ["show_click_entry", _, _]:  # the latter only names a push's inputs
                return None
        raise ValueError(f"the entry {self.entry!r} is not one of Paddle's")


class DenseSettings(Model):
    """A dense table's settings. Paddle saves the variables in `order` as one flat vector."""

    optimizer: Literal["sum", "sgd", "adam", "adam_d2sum", "summary"]
    learning_rate: float | None = None
    order: list[str] = Field(default_factory=list)
    shapes: dict[str, Shape] = Field(default_factory=dict)
    directory: str | None = None
    columns: list[str] = Field(default_factory=list)  # not read, but Paddle's settings have it
    dims: list[int] = Field(default_factory=list)  # of `columns`, on the first server

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.shapes and sorted(self.order) != sorted(self.shapes):
            raise ValueError("order must name each variable in shapes once")
        return self

    def rule(self) -> Optimizer:
        given = {} if self.learning_rate is None else {"lr": self.learning_rate}
        return DENSE_RULES[self.optimizer](**given)  # type: ignore[no-any-return]


def read_settings(config: Config) -> SparseSettings | DenseSettings:
    """Read sparse or dense settings from a mapping or a JSON file."""
    if isinstance(config, str | os.PathLike):
        path = Path(config)
        with file_errors(path, ValueError), path.open(encoding="utf-8-sig") as file:
            config = orjson.loads(file.read(_CONFIG_BYTES_MAX))
    if not isinstance(config, Mapping):
        raise InvalidInputError("Paddle's settings must be a mapping, or a JSON file with one")
    kind = DenseSettings if "optimizer" in config else SparseSettings
    return kind(**{str(name): value for name, value in config.items()})


def table_spec(name: str, config: Config, *, seed: int = 0) -> PaddleSpec:
    """The spec of a table that trains as Paddle's would, given these settings or a JSON file.

    A setting that it would not honour is refused.
    """
    settings = read_settings(config)
    if not isinstance(settings, SparseSettings):
        raise InvalidInputError("these are a dense table's settings: use DenseSpec")
    return settings.spec(name, seed)
