"""How the columns of some files are read: all that it takes to read others the same way."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from pydantic import Field

from shardwell.data.batch import Slot
from shardwell.protocol.model import Model

FormatName = Literal[
    "table", "parquet", "multislot", "slot:value", "feasign:slot", "libsvm", "libffm"
]
# `ids` are 64-bit integers, taken as they are. `text` is hashed with the column's name.
Reading = Literal["ids", "text", "amounts", "label", "rating"]
LABELS = ("label", "click")
RATING_COLUMNS = ["user", "item", "rating", "timestamp"]
CRITEO_COLUMNS = ["label", *(f"i{n}" for n in range(1, 14)), *(f"c{n}" for n in range(1, 27))]
RATINGS = "MovieLens ratings"  # models store it, as their schema's description
_UNNAMED_INDEX = re.compile(r"unnamed: 0(\.\d+)?|__index.*|__null_dask_index__")
ASKED = "it is ignored, as asked"  # why a column is left out


class Roles(NamedTuple):
    """What the user says of the columns."""

    label: str | None = None
    numeric: Sequence[str] = ()
    categorical: Sequence[str] = ()
    ignore: Sequence[str] = ()
    lists: Mapping[str, str] = {}
    line_id: str | None = None  # a table that has one needs no label: it may be a patch

    def lowered(self) -> "Roles":
        numeric, categorical, ignore = ([folded(name) for name in names] for names in self[1:4])
        lists = {folded(name): separator for name, separator in self.lists.items()}
        label, line_id = (name and folded(name) for name in (self.label, self.line_id))
        return Roles(label, numeric, categorical, ignore, lists, line_id)

    @property
    def typed(self) -> set[str]:
        """The columns whose type the user gave."""
        return {*self.numeric, *self.categorical, *self.lists}


class Column(Model):
    """How a slot's values are made. A file may lack it if it `is_optional`."""

    slot: Slot
    reading: Reading
    example: str = ""
    separator: str | None = None  # between the values in one cell
    is_optional: bool = False
    has_only_numbers: bool = False  # in a table


class Schema(Model):
    """`order` names all fields of a line, for files that do not name them."""

    format: FormatName
    description: str
    label: str | None
    columns: list[Column]
    order: list[str] = Field(default_factory=list)
    left_out: dict[str, str] = Field(default_factory=dict)  # each with the reason
    doubts: list[str] = Field(default_factory=list)

    def match_key(self, name: str) -> str:
        """Return the form of a name under which a file's column matches one of these."""
        return rating_name(folded(name)) if self.has_ratings else folded(name)

    @property
    def has_ratings(self) -> bool:
        return self.description == RATINGS or any(c.reading == "rating" for c in self.columns)


def folded(name: str) -> str:
    return name.strip().lower()


def rating_name(name: str) -> str:
    """Return `user` for a folded name such as `user_id`, and `item` for one such as `movieid`."""
    match = re.fullmatch(r"(user|movie|item)[ _]?(?:id)?", name)
    return name if match is None else "user" if match[1] == "user" else "item"


def is_ratings(names: Iterable[str], label: str | None) -> bool:
    """Return whether these folded names are a user, an item, and a rating that is the label."""
    known = set(map(rating_name, names))
    is_label = label == "rating" if label else known.isdisjoint(LABELS)
    return is_label and known.issuperset(RATING_COLUMNS[:3])


def why_left_out(name: str, *, has_ratings: bool) -> str | None:
    """Return why a column with this folded name is no feature, unless the user gives its type."""
    if not name or _UNNAMED_INDEX.fullmatch(name):
        return "it numbers the rows" if name else "it has no name: as a rule, it numbers the rows"
    if name == "timestamp" and has_ratings:
        return "the time of a rating is no feature (--numeric keeps it)"
    reason = "a row's own id tells nothing about other rows (--categorical keeps it)"
    return reason if name == "id" else None


def criteo_counts(names: Iterable[str]) -> list[str]:
    """Return the numeric columns, if the folded names include all of Criteo's 39 features."""
    return CRITEO_COLUMNS[1:14] if set(names).issuperset(CRITEO_COLUMNS[1:]) else []
