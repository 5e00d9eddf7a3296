"""The model's configuration, which each checkpoint stores as a JSON attachment.

It has everything that is needed to score other files with the saved tables. The field names
below are the stored keys.
"""

from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

import shardwell as sw
from shardwell.data import Schema

Precision = Literal["float32", "float16", "bfloat16"]
_ATTACHMENT = "train"
_STRICT = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class FeatureConfig(BaseModel):
    """Says how rows become the model's inputs."""

    model_config = _STRICT

    files: Schema  # the columns of the data files, and their types
    widths: dict[str, int]  # the number of values in each numeric slot
    keys_per_example: float  # the mean over the first training data

    @property
    def number_count(self) -> int:
        return sum(self.widths.values())


class ModelConfig(BaseModel):
    """The model's features, and the hyperparameters that its tables were created with."""

    model_config = _STRICT

    inputs: FeatureConfig
    factors: int
    lr: float
    seed: int
    dtype: Precision
    is_geo: bool
    initial_accumulator: float = 1
    latest_lr: float | None = None  # overrides `lr` once a later run has given another --lr
    version: Literal[1] = 1

    def as_attachments(self) -> dict[str, bytes]:
        return {_ATTACHMENT: self.model_dump_json().encode()}

    def table_specs(self, model: str) -> tuple[sw.SparseSpec, sw.DenseSpec]:
        optimizer = sw.AdaGrad(lr=self.lr, initial_accumulator=self.initial_accumulator)
        (sparse, dense), initializer = table_names(model), sw.Normal(0, 0.01)
        dim = 1 + self.factors
        return (
            sw.SparseSpec(sparse, dim, optimizer, initializer, self.seed, dtype=self.dtype),
            sw.DenseSpec(dense, (1 + self.inputs.number_count,), optimizer),
        )


def table_names(model: str) -> tuple[str, str]:
    """Return the names of a model's embedding table and dense table."""
    return f"{model}.embeddings", f"{model}.dense"


def same_shape(first: sw.SparseSpec | sw.DenseSpec, second: sw.SparseSpec | sw.DenseSpec) -> bool:
    """Return whether two tables are of one kind, and have the same row width or array shape."""
    shape_fields = {"dim", "shape"}
    return first.model_dump(include=shape_fields) == second.model_dump(include=shape_fields)


async def read_config(ps: sw.Client, checkpoint: sw.Checkpoint) -> ModelConfig | None:
    """Return the checkpoint's configuration, or None if it has none, as in Shardwell 0.1."""
    if _ATTACHMENT not in checkpoint.attachments:
        return None
    try:
        return ModelConfig.model_validate_json(await ps.attachment(checkpoint.name, _ATTACHMENT))
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))[:200] or "its configuration"
        raise sw.CheckpointError(
            f"model {checkpoint.name!r} is damaged, or from a newer Shardwell "
            f"({field}: {problem['msg']})",
            "checkpoint_too_new",
        ) from None
