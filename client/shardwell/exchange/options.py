"""What `import_table` and `export_table` take and give back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, Literal, TypedDict, get_args, get_origin, get_type_hints

from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.specs import Spec

Progress = Callable[[int, float], None]  # rows so far, and the share of the work that is done
Format = Literal["paddle", "safetensors", "parquet"]
Config = Mapping[str, Any] | str | PathLike[str]


class ImportOptions(TypedDict, total=False):
    config: Config | None
    variable: str | None
    keys: str | None
    names: Sequence[str] | None
    kind: Literal["sparse", "dense"] | None
    merge: bool
    resize: bool
    weights_only: bool
    skip_nonfinite: bool
    progress: Progress | None


class ExportOptions(TypedDict, total=False):
    format: Format | None
    config: Config | None
    rows: Literal["all", "base", "delta"]
    progress: Progress | None


@dataclass
class Transfer:
    """`rows` counts a dense table's values. `notes` say what was changed or left out."""

    spec: Spec
    rows: int
    notes: list[str]


def require_known(options: Mapping[str, object], kind: type) -> None:
    hints = get_type_hints(kind)
    for name, value in options.items():
        if name not in hints:
            raise InvalidInputError(f"there is no option {name!r}")
        literals = [
            each for each in (hints[name], *get_args(hints[name])) if get_origin(each) is Literal
        ]
        if literals and value not in (None, *get_args(literals[0])):
            raise InvalidInputError(f"{name} must be one of {', '.join(get_args(literals[0]))}")
