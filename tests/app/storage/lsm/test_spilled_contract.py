"""The table contract, on real shards whose cache holds no row beyond a request."""

import runpy

import pytest

import shardwell as sw
from support.shards import ROOT
from support.spill import SpillingShards

pytestmark = pytest.mark.slow

# These two say how many bytes of memory a row takes.
_OF_MEMORY = ("test_a_waiting_key_pulls_zeros", "test_ever_new_keys_run_in_flat_memory")
for _file in ("test_tables.py", "test_row_lifecycle.py"):
    globals().update(
        (f"{name}_of_{_file[5:-3]}", test)
        for name, test in runpy.run_path(ROOT / "tests/app/storage" / _file).items()
        if name.startswith("test_") and not name.startswith(_OF_MEMORY)
    )


@pytest.fixture(scope="module")
def clusters(store, tmp_path_factory):
    def start(count):
        return SpillingShards(count, tmp_path_factory.mktemp("data"), store, ["--cache-bytes=1"])

    with start(1) as one, start(2) as two, start(3) as three:
        yield {1: one, 2: two, 3: three, "local": one}


@pytest.fixture
def connect(clusters):
    clients = []

    def connect(where, **options):
        clients.append(sw.connect_sync(clusters[where].url, **options))
        return clients[-1]

    yield connect
    for client in clients:
        with client:
            for table in client.tables():
                client.drop_table(table)


@pytest.fixture
def ps(connect):
    return connect(2)
