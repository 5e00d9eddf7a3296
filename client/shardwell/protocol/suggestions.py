"""Suggests existing names for one that was mistyped."""

import difflib
from collections.abc import Iterable, Sequence

_SUGGESTIONS_MAX = 3


def similar_names(name: str, names: Iterable[str]) -> list[str]:
    """Return the few other names that are most like `name`, best first. Case is ignored."""
    by_lowercase = {other.lower(): other for other in names if other != name}
    matches = difflib.get_close_matches(name.lower(), by_lowercase, _SUGGESTIONS_MAX)
    return [by_lowercase[match] for match in matches]


def did_you_mean(suggestions: Sequence[str]) -> str:
    """Return the sentence to append to an error's message, or "" if there are no suggestions."""
    return f". Did you mean {' or '.join(map(repr, suggestions))}?" if suggestions else ""
