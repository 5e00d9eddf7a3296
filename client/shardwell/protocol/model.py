"""The base of every spec and message."""

import functools
from collections.abc import Mapping
from typing import Annotated, Any, Self, dataclass_transform

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from shardwell.protocol.errors import InvalidInputError, explain

# Names become URL segments and file names, so nothing in one may need quoting.
Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}$")]
IMPORT_PREFIX = "_import."  # of a table that an import is filling
STATE_PREFIX = "_torch."  # of a table that only carries PyTorch state into or out of a checkpoint
Float32 = Annotated[float, Field(ge=-1e30, le=1e30)]


def is_temporary(table: str) -> bool:
    """Such a table is only passing through. Whole saves and loads, and serving, leave it out."""
    return table.startswith((IMPORT_PREFIX, STATE_PREFIX))


@dataclass_transform(field_specifiers=(Field,))
class Model(BaseModel):
    """An immutable pydantic model that takes positional arguments and raises our errors."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    def __init__(self, /, *values: Any, **fields: Any) -> None:
        kind = type(self)
        if values:
            names = _positional(kind)
            if len(values) > len(names) or not fields.keys().isdisjoint(names[: len(values)]):
                raise InvalidInputError(f"{kind.__name__} takes {', '.join(names)}, once each")
            fields.update(zip(names, values, strict=False))
        try:
            self.__pydantic_validator__.validate_python(fields, self_instance=self)
        except ValidationError as error:
            detail = f"{kind.model_config.get('title') or kind.__name__}: {explain(error)}"
            if fields.keys() - kind.model_fields.keys():
                shown = (name for name, field in kind.model_fields.items() if field.repr)
                detail += f" (there are {', '.join(shown)})"
            raise InvalidInputError(detail) from None

    # Keeps pydantic from calling it for nested models, which would hide where an error is.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    def changed(self, changes: Mapping[str, object]) -> Self:
        """A validated copy with some fields replaced."""
        return type(self)(**{**vars(self), **changes})


@functools.cache
def _positional(kind: type[Model]) -> list[str]:
    return [name for name, field in kind.model_fields.items() if not field.kw_only]
