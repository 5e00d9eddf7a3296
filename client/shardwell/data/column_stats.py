"""What a scan has seen in each column. The statistics of several scans can be merged."""

from collections.abc import Iterable
from typing import Any, NamedTuple

COLUMN = "column"  # the fact that a file has the column; its `line` is the column's position
EXAMPLE = "example"


class Occurrence(NamedTuple):
    """Where something was first seen, by the file's number, and how often in all."""

    file: int
    line: int
    value: str = ""
    times: int = 1


class ColumnStats:
    """Occurrences by a column's name and a fact about it. They may be added in any order."""

    def __init__(self) -> None:
        self._seen: dict[tuple[str, str], Occurrence] = {}

    def add(self, name: str, fact: str, new: Occurrence) -> None:
        if (old := self._seen.get((name, fact))) is not None:
            new = min(old, new)._replace(times=old.times + new.times)
        self._seen[name, fact] = new

    def get(self, name: str, fact: str) -> Occurrence | None:
        return self._seen.get((name, fact))

    def times(self, name: str, fact: str) -> int:
        return seen.times if (seen := self.get(name, fact)) else 0

    def example(self, name: str) -> str:
        return seen.value if (seen := self.get(name, EXAMPLE)) else ""

    def names(self) -> list[str]:
        """Return the columns, in the order in which the files first have them."""
        places = {name: seen for (name, fact), seen in self._seen.items() if fact == COLUMN}
        return sorted(places, key=places.__getitem__)

    def as_lists(self) -> list[list[Any]]:
        return [[*key, *seen] for key, seen in self._seen.items()]

    def add_lists(self, lists: Iterable[list[Any]]) -> None:
        for name, fact, *seen in lists:
            self.add(name, fact, Occurrence(*seen))
