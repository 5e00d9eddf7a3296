"""The options and the result of `import_table` and `export_table`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, Literal, TypedDict, get_type_hints

from pydantic import BaseModel, ConfigDict, ValidationError, create_model

from shardwell.protocol.errors import InvalidInputError, describe_errors
from shardwell.protocol.specs import Spec

if TYPE_CHECKING:  # slow to import
    from shardwell.paddle.settings import Config

Progress = Callable[[int, float], None]  # rows so far, and the share of the work that is done
Format = Literal["paddle", "safetensors", "parquet"]


class ImportOptions(TypedDict, total=False):
    config: "Config | None"
    variable: str | None
    keys: str | None
    slot: str | None
    names: Sequence[str] | None
    kind: Literal["sparse", "dense"] | None
    merge: bool
    resize: bool
    weights_only: bool
    skip_nonfinite: bool
    progress: Progress | None


class ExportOptions(TypedDict, total=False):
    format: Format | None
    config: "Config | None"
    rows: Literal["all", "base", "delta"]
    progress: Progress | None


@dataclass
class Transfer:
    """`rows` counts a dense table's values. `notes` say what was changed or left out."""

    spec: Spec
    rows: int
    notes: list[str]


def require_known(options: Mapping[str, object], kind: type) -> None:
    """Refuse a name that the TypedDict `kind` lacks, or a value of another type."""
    model = _model_of(kind)
    if unknown := options.keys() - model.model_fields.keys():
        raise InvalidInputError(f"there is no option {min(unknown)!r}")
    try:
        model.model_validate(dict(options))
    except ValidationError as error:
        raise InvalidInputError(describe_errors(error)) from None


@cache
def _model_of(kind: type) -> type[BaseModel]:
    hints = get_type_hints(kind, localns={"Config": Any})  # settings are checked as they are read
    fields: dict[str, Any] = {name: (hint, None) for name, hint in hints.items()}
    config = ConfigDict(strict=True, arbitrary_types_allowed=True)
    return create_model(kind.__name__, __config__=config, **fields)
