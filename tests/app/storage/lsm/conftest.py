from types import SimpleNamespace

import pytest
import xxhash

from shardwell_server.storage import row_table


@pytest.fixture(autouse=True)
def seeded_salts(monkeypatch):
    """A table's salt decides which rows share a file, and is otherwise new in every run."""
    salt = xxhash.xxh3_64_intdigest(b"seed")
    monkeypatch.setattr(row_table, "xxhash", SimpleNamespace(xxh3_64_intdigest=lambda _: salt))
