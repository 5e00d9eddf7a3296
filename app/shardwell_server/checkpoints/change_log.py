"""The store's log of the checkpoints that were last saved or deleted. Every function blocks.

It lets a reader look at those alone. It is only a hint: a writer may crash before it appends, and
of two clusters that append at once, one may overwrite the other's entry.
"""

import secrets
import threading

from shardwell.runtime import checksummed_json
from shardwell_server.stores.store import CheckpointStore

KEY = ".changed"
_ENTRIES_MAX = 64
_append_lock = threading.Lock()


def read(store: CheckpointStore) -> bytes | None:
    """Return the log's content, which differs after every change."""
    content = store.get(KEY)
    return None if content is None else bytes(content)


def append(store: CheckpointStore, name: str) -> None:
    with _append_lock:
        entries = [*_entries(read(store)).items(), (secrets.token_hex(6), name)]
        content = checksummed_json.encode({"changes": dict(entries[-_ENTRIES_MAX:])})
        store.put(KEY, [memoryview(content)])


def names_between(earlier: bytes | None, later: bytes | None) -> set[str] | None:
    """Return the checkpoints that changed between two reads, or None if that is unknown."""
    if later is not None and later == earlier:
        return set()
    seen, entries = _entries(earlier), _entries(later)
    if next(reversed(seen), None) not in entries:
        return None
    return {name for token, name in entries.items() if token not in seen}


def _entries(content: bytes | None) -> dict[str, str]:
    """Map each change's random token to its checkpoint, oldest first. A damaged log is empty."""
    try:
        return dict(checksummed_json.decode(content or b"")["changes"])
    except (ValueError, KeyError):
        return {}
