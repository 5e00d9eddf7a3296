"""How the columns of some files are read: all that it takes to read others the same way."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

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
    """What the user says of the columns, in a `Reader`'s arguments."""

    label: str | None
    numeric: Sequence[str]
    categorical: Sequence[str]
    ignore: Sequence[str]
    lists: Mapping[str, str]
    ids: bool | str | None
    slots: Mapping[str, Slot | None] | None  # a slot of None leaves its type to the files

    def renamed(self, key: Callable[[str], str]) -> "Roles":
        numeric, categorical, ignore = (list(map(key, names)) for names in self[1:4])
        lists = {key(name): separator for name, separator in self.lists.items()}
        label, ids = self.label and key(self.label), key(self.line_id) if self.line_id else self.ids
        return Roles(label, numeric, categorical, ignore, lists, ids, self.slots)

    @property
    def line_id(self) -> str | None:
        return self.ids if isinstance(self.ids, str) and self.ids else None

    @property
    def typed(self) -> set[str]:
        """The columns whose type the user gave."""
        return {*self.numeric, *self.categorical, *self.lists}

    def slot(self, name: str) -> Slot | None:
        """Return a column's slot, if the user gave its type."""
        if name in self.numeric:
            return Slot(name, "float", True)
        if name in self.categorical or name in self.lists:
            return Slot(name)
        slot = (self.slots or {}).get(name)
        return slot.with_changes({"dense": True}) if slot and self.labels([name]) else slot

    def labels(self, names: Iterable[str]) -> list[str]:
        """Return the label, or what is named like one. Of two spellings, the lower case wins."""
        if self.label:
            return [name for name in names if name == self.label]
        return list({folded(n): n for n in sorted(names) if folded(n) in LABELS}.values())

    def is_ignored(self, name: str) -> bool:
        is_text = (slot := self.slot(name)) is not None and slot.type == "text"
        return name in self.ignore or is_text or name not in (self.slots or [name])

    def why_left_out(self, name: str, has_ratings: bool) -> str | None:
        """Return why a column of a table or Parquet is no slot, if it is none."""
        if self.is_ignored(name):
            return ASKED
        if self.slots or self.slot(name) or name == self.label:
            return None
        if not name or _UNNAMED_INDEX.fullmatch(name := name.lower()):
            return "it numbers the rows" if name else "it has no name, and may number the rows"
        if name == "timestamp" and has_ratings:
            return "the time of a rating is no feature (--numeric keeps it)"
        reason = "a row's own id tells nothing about other rows (--categorical keeps it)"
        return reason if name == "id" else None


class Column(Model):
    """How one slot's values are made. A file may lack its column if it `is_optional`."""

    slot: Slot
    reading: Reading
    example: str = ""
    separator: str | None = None  # between the values in one cell
    is_optional: bool = False
    has_only_numbers: bool = False  # in a table


class Schema(Model):
    """How files are read. Store it as JSON with a model, to read other files in the same way."""

    format: FormatName
    description: str
    label: str | None
    columns: list[Column]
    order: Sequence[str] = []  # a line's fields, if files do not name them
    left_out: Mapping[str, str] = {}  # each with the reason
    doubts: Sequence[str] = []

    @property
    def has_ratings(self) -> bool:
        return self.description == RATINGS or any(c.reading == "rating" for c in self.columns)


def folded(name: str) -> str:
    return name.strip().lower()


def rating_name(name: str) -> str:
    """Fold a name, and make `user` of one such as `user_id`, and `item` of `movieId`."""
    match = re.fullmatch(r"(user|movie|item)[ _]?(?:id)?", name := folded(name))
    return name if match is None else "user" if match[1] == "user" else "item"


def is_ratings(names: Iterable[str], label: str | None) -> bool:
    """Return whether these folded names are a user, an item, and a rating that is the label."""
    known = set(map(rating_name, names))
    is_label = label == "rating" if label else known.isdisjoint(LABELS)
    return is_label and known.issuperset(RATING_COLUMNS[:3])


def criteo_counts(names: Iterable[str]) -> list[str]:
    """Return the numeric columns, if the folded names include all of Criteo's 39 features."""
    return CRITEO_COLUMNS[1:14] if set(names).issuperset(CRITEO_COLUMNS[1:]) else []
