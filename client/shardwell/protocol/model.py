"""The base of every spec and message."""

import functools
import re
import secrets
import time
from collections.abc import Mapping
from typing import Annotated, Any, Self, dataclass_transform

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from shardwell.protocol.errors import InvalidInputError, explain

# Names become URL segments and file names, so nothing in one may need quoting.
# On a shard, one that is not of the default namespace is followed by @ and its own.
NAMESPACE = r"(?:[A-Za-z0-9_][A-Za-z0-9_.-]{0,63})?"
EVERY_NAMESPACE = "*"
_NAME = rf"[A-Za-z0-9_][A-Za-z0-9_.-]{{0,127}}(?:@{NAMESPACE})?"
Name = Annotated[str, StringConstraints(pattern=f"^{_NAME}$")]
SAVE_ID = re.compile(r"save-([0-9]{1,19})-[0-9a-f-]+")  # with the time at which it began
IMPORT_PREFIX = "_import."  # of a table that an import is filling
STATE_PREFIX = "_torch."  # of a table in which the first release's clients carry an attachment
Float32 = Annotated[float, Field(ge=-1e30, le=1e30)]


def is_name(text: str) -> bool:
    return re.fullmatch(_NAME, text) is not None


def qualified(name: str, namespace: str) -> str:
    return f"{name}@{namespace}" if namespace else name


def split_name(name: str) -> tuple[str, str]:
    """The bare name, and its namespace."""
    bare, _, namespace = name.partition("@")
    return bare, namespace


def checkpoint_in(version: str | None) -> str | None:
    """The bare name within a served version's id, which is that of its save's folder."""
    return split_name(version.partition("/")[0])[0] if version else None


def checked_namespace(namespace: object) -> str:
    if not isinstance(namespace, str) or not re.fullmatch(rf"\*|{NAMESPACE}", namespace):
        raise InvalidInputError(
            "a namespace is up to 64 letters, digits and _.-, with no . or - first"
        )
    return namespace


def new_save_id() -> str:
    return f"save-{int(time.time())}-{secrets.token_hex(6)}"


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
