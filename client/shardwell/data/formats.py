"""What the reader of each format has in common, and which format a file has."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal

from shardwell.data.batch import Batch, Slot
from shardwell.data.files import bad_data, opener, reading
from shardwell.data.layout import LABELS, Roles, detect
from shardwell.data.text import first_lines
from shardwell.protocol.errors import InvalidInputError

FormatName = Literal[
    "table", "parquet", "multislot", "slot:value", "feasign:slot", "libsvm", "libffm"
]
Given = Mapping[str, Slot | None]  # the user's slots; None leaves the type to the files
ID_BYTES_MAX = 256
_SAMPLE_LINES = 50
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


class Format(ABC):
    """Files of one format, with the slots that they have between them."""

    description: str
    slots: tuple[Slot, ...]
    label: str | None = None

    @abstractmethod
    def read(self, path: Path, slots: tuple[Slot, ...]) -> Iterator[Batch]:
        """Only these slots. Each instance's origin is its line."""

    def _settle(self, path: Path, found: Sequence[Slot], roles: Roles) -> None:
        """Take the slots that were found, as the user says that they are."""
        by_name = {slot.name.lower(): slot.name for slot in found} | {s.name: s.name for s in found}

        def named(names: Sequence[str]) -> list[str]:
            for name in names:
                if name not in by_name and name.strip().lower() not in by_name:
                    held = ", ".join(slot.name for slot in found[:30])
                    raise bad_data(path, None, f"it has no slot {name!r}, only {held}")
            return [by_name.get(name) or by_name[name.strip().lower()] for name in names]

        labels = named([roles.label] if roles.label else [n for n in LABELS if n in by_name])
        self.label = labels[0] if len(labels) == 1 else None
        changes: dict[str, dict[str, object]] = {name: {"dense": True} for name in labels}
        changes |= {name: {"type": "float", "dense": True} for name in named(roles.numeric)}
        changes |= {name: {"type": "uint64", "dense": False} for name in named(roles.categorical)}
        unused = {
            *named(roles.ignore),
            *({s.name for s in found if s.type == "text"} - changes.keys()),
        }
        self.slots = tuple(
            s.changed(changes.get(s.name, {})) for s in found if s.name not in unused
        )


def as_given(found: Sequence[Slot], given: Given | None) -> list[Slot]:
    by_name = {slot.name: slot for slot in found}
    return list(found) if given is None else [slot or by_name[name] for name, slot in given.items()]


def format_of(paths: Sequence[Path], roles: Roles) -> FormatName:
    """By the first file that is not empty."""
    for path in paths:
        with reading(path), opener(path)(path, "rb") as file:
            if path.is_file() and file.read(4) == b"PAR1":
                return "parquet"
        if lines := sample(path):
            return _text_format(path, lines, roles)
    raise bad_data(paths[0], None, "it is empty")


def sample(path: Path) -> list[list[str]]:
    lines = (line.partition(" #")[0].split() for line in first_lines(path, _SAMPLE_LINES))
    return [line for line in lines if line and not line[0].startswith("#")]


def multislot_shape(lines: list[list[str]]) -> tuple[int, bool] | None:
    """The slots that most lines have, and whether the first is a line id."""
    shapes = Counter(_groups(line) for line in lines)
    groups, count = shapes.most_common(1)[0]
    if not groups or 2 * count < len(lines):
        return None
    return groups, 2 * sum(
        len(line) > 1 and not _NUMBER.fullmatch(line[1]) for line in lines
    ) > len(lines)


def _groups(line: list[str]) -> int:
    at = groups = 0
    while at < len(line) and line[at].isdecimal() and len(line[at]) < 10:
        at, groups = at + 1 + int(line[at]), groups + 1
    return groups if at == len(line) else 0


def _text_format(path: Path, lines: list[list[str]], roles: Roles) -> FormatName:
    """A bad line must not hide the format: it is reported by its number later."""
    tokens = [token.split(":") for line in lines for token in line[1:]]
    widths = Counter(map(len, tokens))
    is_labelled = 2 * sum(bool(_NUMBER.fullmatch(line[0])) for line in lines) > len(lines)
    if is_labelled and 2 * widths[3] > len(tokens):
        return "libffm"
    if is_labelled and 2 * widths[2] > len(tokens):
        return "libsvm"
    pairs = [
        token.split(":")
        for line in lines
        for token in line
        if re.fullmatch(r"[^:,;|]+:[^:,;|]+", token)
    ]
    if 2 * len(pairs) > sum(map(len, lines)):
        return _pair_format(path, pairs)
    try:
        detect(path, roles._replace(numeric=(), categorical=(), ignore=()))
    except InvalidInputError:
        if multislot_shape(lines):
            return "multislot"
    return "table"


def _pair_format(path: Path, pairs: list[list[str]]) -> FormatName:
    def votes(names: Sequence[str], values: Sequence[str]) -> tuple[int, bool]:
        """Names are words or small whole numbers, while values may be fractions or large."""
        words = sum(not _NUMBER.fullmatch(name) for name in names)
        is_small = all(
            name.isdecimal() and len(name) <= 6 for name in names if _NUMBER.fullmatch(name)
        )
        return words, is_small and any(len(value) > 6 or "." in value for value in values)

    left, right = zip(*pairs, strict=True)
    if (forward := votes(left, right)) == (backward := votes(right, left)):
        cause = "it may be slot:value or feasign:slot: say which with --format"
        raise bad_data(path, None, cause)
    return "slot:value" if forward > backward else "feasign:slot"
