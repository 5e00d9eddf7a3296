"""The name and the seed of the table that holds a module's rows."""

import re
import zlib


def table_name(prefix: str, module: str) -> str:
    return prefix + re.sub(r"[^A-Za-z0-9_.-]", "_", module or "embedding")


def seed_for(name: str) -> int:
    """Derive a seed from the name, so that a table keeps it when others are added or removed."""
    return zlib.crc32(name.encode())
