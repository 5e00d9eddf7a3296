"""What `import_table` and `export_table` take and give back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, Literal, TypedDict

from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.specs import Spec

Progress = Callable[[int, float], None]  # rows so far, and the share of the work that is done
Format = Literal["paddle", "safetensors", "parquet"]
Config = Mapping[str, Any] | str | PathLike[str]


class ImportOptions(TypedDict, total=False):
    config: Config | None
    variable: str | None
    names: Sequence[str] | None
    kind: Literal["sparse", "dense"] | None
    merge: bool
    resize: bool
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


def require_known(options: Any, kind: Any) -> None:
    if unknown := options.keys() - kind.__annotations__.keys():
        raise InvalidInputError(f"there is no option {min(unknown)!r}")
