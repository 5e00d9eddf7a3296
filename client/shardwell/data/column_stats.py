"""What a scan has seen in each column. The statistics of several scans can be merged."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

COLUMN = "column"  # the fact that a file has the column; its `line` is the column's position
EXAMPLE = "example"


class Occurrence(NamedTuple):
    """Where something was first seen, by the file's number, and how often in all."""

    file: int
    line: int
    value: str = ""
    times: int = 1


class ColumnStats(dict[str, dict[str, Occurrence]]):
    """Occurrences by a column's name and a fact about it. They may be added in any order."""

    def add(self, name: str, fact: str, new: Occurrence) -> None:
        if (old := self.first(name, fact)) is not None:
            new = min(old, new)._replace(times=old.times + new.times)
        self.setdefault(name, {})[fact] = new

    def merge(self, other: Mapping[str, Mapping[str, Sequence[Any]]]) -> None:
        for name, facts in other.items():
            for fact, seen in facts.items():
                self.add(name, fact, Occurrence(*seen))

    def first(self, name: str, fact: str) -> Occurrence | None:
        return self.get(name, {}).get(fact)

    def times(self, name: str, fact: str) -> int:
        return seen.times if (seen := self.first(name, fact)) else 0

    def example(self, name: str) -> str:
        return seen.value if (seen := self.first(name, EXAMPLE)) else ""

    def names(self) -> list[str]:
        """Return the columns, in the order in which the files first have them."""
        return sorted((n for n in self if COLUMN in self[n]), key=lambda name: self[name][COLUMN])
