"""Aligns rows of text in columns. No cell is wrapped or cut, so that it can be copied."""

from collections.abc import Mapping, Sequence

from shardwell_server.monitoring.views import Row, columns_of
from shardwell_server.monitoring.wording import printable


def format_rows(rows: Sequence[Row]) -> str:
    """Return the rows under a line of titles, without the columns that are empty."""
    titles = columns_of(rows)
    return _align([titles, *([row.get(title, "") for title in titles] for row in rows)])


def format_facts(facts: Mapping[str, str]) -> str:
    """Return a line for each subject that has a text."""
    return _align([[subject, text] for subject, text in facts.items() if text])


def _align(lines: list[list[str]]) -> str:
    lines = [list(map(printable, cells)) for cells in lines]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in lines)
