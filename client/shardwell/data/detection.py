"""Tells a file's format from its first lines."""

import re
from collections.abc import Sequence
from pathlib import Path
from statistics import mode

from shardwell.data.cells import NUMBER
from shardwell.data.discovery import Files, partitions
from shardwell.data.files import bad_data, is_parquet
from shardwell.data.layout import HEADERLESS, find_layout, is_typed_header, most
from shardwell.data.schema import FormatName, Roles, Schema, folded
from shardwell.data.text import first_lines
from shardwell.protocol.errors import InvalidInputError

_SAMPLE_LINES = 50
_is_number = re.compile(NUMBER).fullmatch
_PAIR = r"[^\s:,;|]+:[^\s:,;|]+"
_LINE_PATTERNS: dict[FormatName, str] = {
    "libffm": rf"{NUMBER}( qid:\S+)?( [^\s:]+:[^\s:]+:[^\s:]+)+",
    "libsvm": rf"{NUMBER}(,\d+)*( [^\s:]+:[^\s:]+)+",  # several labels get their own error
    "slot:value": rf"{_PAIR}( {_PAIR})*",
}
_VOWPAL_WABBIT = re.compile(
    r"(?=([-+\d.:,]+( [^\s|,;]+)* ?)?\|)"  # a label and a bar, and what no table with bars has:
    r"([^\s|]+ [^\s|]"  # a weight or a tag before the first bar,
    r"|(.* )?\|[^\s|]+ [^\s|]"  # a namespace with features,
    rf"|.*\|.* [^\s|:]*[^\s|:\d]\d*:{NUMBER}( |$))"  # or a feature with a value
)
# Lines that a table could have too, such as `1 | a` and `1|u 7|i 9`.
_NAMESPACES = re.compile(r"[-+\d.:,]+ ?\|(?: [^|]+|([^\W\d]\w*) [^|]+(?:\|\w* [^|]+)*)")
Sample = list[list[str]]


def format_of(files: Files, roles: Roles, model: Schema | None) -> FormatName:
    """Return the format of the first file that is not empty. Text has that of a `model`."""
    for path, root in files.items():
        if is_parquet(path):
            return "parquet"
        if model is not None:
            return "table" if model.format == "parquet" else model.format
        if lines := sample(path):
            return _text_format(path, root, lines, roles)
    raise bad_data(next(iter(files)), None, "it is empty")


def sample(path: Path) -> Sample:
    """Return the first lines as words, without comments."""
    lines = (line.partition(" #")[0].split() for line in first_lines(path, _SAMPLE_LINES))
    return [line for line in lines if line and not line[0].startswith("#")]


def multislot_shape(lines: Sample) -> tuple[int, bool]:
    """Return how many slots MultiSlot lines have, or 0, and whether the first is a line id."""
    counts = [_count_slots(line) for line in lines]
    if not lines or not most([count == mode(counts) for count in counts]):
        return 0, False
    return mode(counts), not most([bool(not line[1:] or _is_number(line[1])) for line in lines])


def _count_slots(line: list[str]) -> int:
    at = slots = 0
    while at < len(line) and line[at].isdecimal() and len(line[at]) < 10:
        at, slots = at + 1 + int(line[at]), slots + 1
    return slots if at == len(line) else 0


def _text_format(path: Path, root: Path, lines: Sample, roles: Roles) -> FormatName:
    """Take a header for proof of a table. Otherwise the first line that fits a format decides."""
    try:
        columns = partitions(path.parent.relative_to(root))
        layout = find_layout(path, roles.renamed(folded), columns, None, as_ratings=False)
    except InvalidInputError:
        layout = None
    if (layout and layout.header) or any(line[1:] and is_typed_header(line) for line in lines[:5]):
        return "table"
    texts = [" ".join(line) for line in lines]
    # Between tabs, a bar inside a word separates a list's items, as in Action|Comedy.
    has_lists = layout and layout.separator == "\t" and not any(" |" in text for text in texts)
    if ".vw" in path.suffixes or (not has_lists and _is_vowpal_wabbit(texts)):
        cause = "it looks like Vowpal Wabbit's text, which cannot be read: convert it to slot:value"
        raise bad_data(path, None, f"{cause}. If it is a table with bars, give --format table")
    # Where no table fits, a bad first line must not hide the format: it is reported later.
    for text in [text for text in texts if " " in text][:1] if layout else texts:
        for name, pattern in _LINE_PATTERNS.items():
            if re.fullmatch(pattern, text):
                return _pair_order(path, lines) if name == "slot:value" else name
    slots, _ = multislot_shape(lines)
    if layout is None:
        return "multislot" if slots else "table"
    # Counts between tabs look like labels, but for there being no 0.
    is_counted = slots > 1 and all(line[0] != "0" for line in lines)
    return "multislot" if is_counted and layout.kind == HEADERLESS else "table"


def _is_vowpal_wabbit(texts: list[str]) -> bool:
    if most(["|" in text and bool(_VOWPAL_WABBIT.match(text)) for text in texts]):
        return True
    # A namespace is one letter, or the same in all lines. The first word in a table's cell is not.
    names = [match[1] or "" for text in set(texts) if (match := _NAMESPACES.fullmatch(text))]
    is_named = all(len(name) <= 1 for name in names) or len(set(names)) == 1 < len(names)
    return is_named and 2 * len(names) >= len(set(texts))


def _pair_order(path: Path, lines: Sample) -> FormatName:
    def evidence(names: Sequence[str], values: Sequence[str]) -> tuple[int, bool]:
        """Names are words or small integers, while values may be fractions or large."""
        numbers = list(filter(_is_number, names))
        is_small = all(name.isdecimal() and len(name) <= 6 for name in numbers)
        return -len(numbers), is_small and any(len(v) > 6 or "." in v for v in values)

    words = filter(re.compile(_PAIR).fullmatch, (word for line in lines for word in line))
    left, right = zip(*(word.split(":") for word in words), strict=True)
    if (forward := evidence(left, right)) == (backward := evidence(right, left)):
        raise bad_data(path, None, "it may be slot:value or feasign:slot: say which with --format")
    return "slot:value" if forward > backward else "feasign:slot"
