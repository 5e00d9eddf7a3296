import shutil

import pytest

import shardwell as sw
from support.shards import Shards, run


class Deployment:
    """Two shard processes with a store of their own, and a client for each namespace."""

    def __init__(self, shards):
        self.shards = shards
        self.url = shards.url
        self._clients = {}

    def __getitem__(self, namespace):
        if namespace not in self._clients:
            self._clients[namespace] = sw.connect_sync(self.url, namespace=namespace)
        return self._clients[namespace]

    def run(self, *arguments, **options):
        return run(*arguments, "--url", self.url, **options)

    def write(self, value, table="emb", namespace=""):
        self[namespace].create_table(sw.SparseSpec(table, 1)).set([1, 2], [[value]] * 2)

    def values(self):
        """Return the value in every live table, by its name with the namespace."""
        return {name: self["*"].table(name).pull([1]).item() for name in self["*"].tables()}

    def checkpoints(self):
        return sorted(checkpoint.name for checkpoint in self["*"].checkpoints())

    def drop_tables(self):
        for table in self["*"].tables():
            self["*"].drop_table(table)

    def close(self):
        for client in self._clients.values():
            client.close()


@pytest.fixture(scope="module")
def private_shards(tmp_path_factory):
    with Shards(2, tmp_path_factory.mktemp("store")) as shards:
        yield shards


@pytest.fixture
def cluster(private_shards):
    """A cluster that starts each test with no tables, checkpoints or channels."""
    deployment = Deployment(private_shards)
    yield deployment
    deployment.drop_tables()
    deployment.close()
    for folder in private_shards.store.iterdir():
        if folder.is_dir():
            shutil.rmtree(folder)
