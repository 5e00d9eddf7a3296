"""JSON files that carry their own checksum, and that any JSON reader can still open.

The field `checksum` is the XXH3-64, in hex, of the file with those 16 digits set to 0. Every later
version of a format must keep this rule, because it is checked before the version is.
"""

from collections.abc import Mapping
from typing import Any

import orjson
import xxhash

_BLANK = b"0" * 16


def encode(fields: Mapping[str, object]) -> bytes:
    """Return the file's content. The checksum comes first, or second after a `version`."""
    version = {"version": fields["version"]} if "version" in fields else {}
    blank = orjson.dumps({**version, "checksum": _BLANK.decode(), **fields})
    return blank.replace(_BLANK, xxhash.xxh3_64_hexdigest(blank).encode(), 1)


def decode(content: bytes, *, required_since: int | None = None) -> dict[str, Any]:
    """Return the fields other than the checksum. Raise ValueError if the file is damaged.

    A file may lack a checksum only if its `version` is below `required_since`, or that is None.
    """
    try:
        fields = dict(orjson.loads(content))
        is_required = required_since is not None and int(fields["version"]) >= required_since
    except (ValueError, TypeError, KeyError):
        raise ValueError("cannot be read") from None
    if is_required or "checksum" in fields:
        stated = str(fields.pop("checksum", "")).encode()
        if xxhash.xxh3_64_hexdigest(content.replace(stated, _BLANK, 1)).encode() != stated:
            raise ValueError("does not match its checksum")
    return fields
