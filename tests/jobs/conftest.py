import pytest


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    """Run commands in the test's folder, so that the default checkpoint store is made there."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SHARDWELL_CHECKPOINTS", raising=False)
    monkeypatch.delenv("SHARDWELL_URL", raising=False)
