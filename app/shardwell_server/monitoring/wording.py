"""Formats sizes, durations and lists of names for people."""

from collections.abc import Collection

from pydantic import ByteSize

_NAMES_SHOWN = 5
_UNITS_S = {"days": 86_400, "h": 3600, "min": 60}


def format_size(size_bytes: int) -> str:
    return ByteSize(size_bytes).human_readable(separator=" ")


def format_duration(seconds: float) -> str:
    """Round down to the largest unit of which there are at least two."""
    for unit, unit_s in _UNITS_S.items():
        if seconds >= 2 * unit_s:
            return f"{seconds // unit_s:.0f} {unit}"
    return f"{max(0, seconds):.0f} s" if not 0 < seconds < 1 else "1 s"


def format_names(names: Collection[object]) -> str:
    """List the first few names, and count the rest."""
    shown = ", ".join(map(str, list(names)[:_NAMES_SHOWN]))
    return shown + (f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else "")


def format_subjects(noun: str, names: Collection[object]) -> str:
    """Return a phrase such as "shard 1" or "shards 0, 2"."""
    return f"{noun}{'s' * (len(names) != 1)} {format_names(names)}"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def printable(text: str) -> str:
    """Escape control characters, so that a user's text cannot forge a line or move the cursor."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
