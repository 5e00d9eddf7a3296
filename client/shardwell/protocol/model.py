"""The base of every spec and message."""

import functools
import re
import secrets
import time
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, Self, dataclass_transform

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from shardwell.protocol.errors import InvalidInputError, describe_errors

# Names become URL segments and file names, so nothing in one may need quoting.
# On a shard, a name outside the default namespace has the form `name@namespace`.
NAMESPACE = r"(?:[A-Za-z0-9_][A-Za-z0-9_.-]{0,63})?"
EVERY_NAMESPACE = "*"
NAME_LENGTH_MAX = 128  # without the namespace
_NAME = rf"[A-Za-z0-9_][A-Za-z0-9_.-]{{0,{NAME_LENGTH_MAX - 1}}}(?:@{NAMESPACE})?"
Namespace = Annotated[str, StringConstraints(pattern=f"^{NAMESPACE}$")]
Name = Annotated[str, StringConstraints(pattern=f"^{_NAME}$")]
SAVE_ID = re.compile(r"save-([0-9]{1,19})-[0-9a-f-]+")  # group 1 is the save's start time
IMPORT_PREFIX = "_import."  # names a table that an import is filling
STATE_PREFIX = "_torch."  # names a table in which Shardwell 0.1 stored the PyTorch state
TORCH_ATTACHMENT = "torch"  # holds the state dictionaries that `swt.save` was given
Float32 = Annotated[float, Field(ge=-1e30, le=1e30)]


def is_name(text: str) -> bool:
    return re.fullmatch(_NAME, text) is not None


def qualified(name: str, namespace: str) -> str:
    return f"{name}@{namespace}" if namespace else name


class NameParts(NamedTuple):
    bare: str
    namespace: str


def split_name(name: str) -> NameParts:
    """Split `name@namespace`. A name with no `@` is in the default namespace, which is empty."""
    bare, _, namespace = name.partition("@")
    return NameParts(bare, namespace)


def checkpoint_in(version: str | None) -> str | None:
    """Return the checkpoint's bare name from a served version's id (`name/save id/...`)."""
    return split_name(version.partition("/")[0]).bare if version else None


def checked_namespace(namespace: object) -> str:
    if not isinstance(namespace, str) or not re.fullmatch(rf"\*|{NAMESPACE}", namespace):
        raise InvalidInputError(
            "a namespace is up to 64 letters, digits and _.-, with no . or - first"
        )
    return namespace


def new_save_id() -> str:
    return f"save-{int(time.time())}-{secrets.token_hex(6)}"


def new_read_id() -> str:
    """Return an id by which a shard recognizes the requests that continue one long read."""
    return secrets.token_hex(12)


def is_temporary(table: str) -> bool:
    """Return whether a table is internal, so that serving and full saves and loads skip it."""
    return table.startswith((IMPORT_PREFIX, STATE_PREFIX))


@dataclass_transform(field_specifiers=(Field,))
class Model(BaseModel):
    """An immutable pydantic model that takes positional arguments and raises Shardwell's errors."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    def __init__(self, /, *values: Any, **fields: Any) -> None:
        model_class = type(self)
        if values:
            names = _positional(model_class)
            if len(values) > len(names) or not fields.keys().isdisjoint(names[: len(values)]):
                raise InvalidInputError(
                    f"{model_class.__name__} takes {', '.join(names)}, once each"
                )
            fields.update(zip(names, values, strict=False))
        try:
            self.__pydantic_validator__.validate_python(fields, self_instance=self)
        except ValidationError as error:
            title = model_class.model_config.get("title") or model_class.__name__
            detail = f"{title}: {describe_errors(error)}"
            if fields.keys() - model_class.model_fields.keys():
                shown = (name for name, field in model_class.model_fields.items() if field.repr)
                detail += f" (there are {', '.join(shown)})"
            raise InvalidInputError(detail) from None

    # Keeps pydantic from calling it for nested models, which would hide where an error is.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    def with_changes(self, changes: Mapping[str, object]) -> Self:
        """Return a validated copy with some fields replaced."""
        return type(self)(**{**vars(self), **changes})


@functools.cache
def _positional(model_class: type[Model]) -> list[str]:
    return [name for name, field in model_class.model_fields.items() if not field.kw_only]
