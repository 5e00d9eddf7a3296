"""After any history of a store, each checkpoint loads and is served with the rows that it saved."""

from contextlib import AsyncExitStack, suppress
from copy import deepcopy

import numpy as np
import pytest

import shardwell as sw
from shardwell_server.checkpoints import purge
from shardwell_server.checkpoints.copying import is_copied, plan_copy
from shardwell_server.checkpoints.reader import CheckpointReader
from shardwell_server.coordinator import saves
from shardwell_server.stores import folder
from shardwell_server.stores.folder import FolderStore
from support.erasure import files_with
from support.readers import reading

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

KEYS, DIM = np.arange(120), 4
NAMES = [f"s{number}" for number in range(7)]
SPECS = [sw.SparseSpec("a", DIM), sw.SparseSpec("b", DIM, counts=sw.Counts(0.5, max_idle=2))]


async def require_rows(ps, tables):
    """`tables` has, by table and key, the rows that were set since the key was last created."""
    for name, rows in tables.items():
        expected = np.zeros((KEYS.size, DIM), np.float32)
        for key, versions in rows.items():
            expected[key] = versions[-1]
        table = await ps.table(name)
        np.testing.assert_equal(await table.pull(KEYS, missing="zeros"), expected)


class History:
    """Random operations on a store, and on dictionaries that say what it should hold."""

    def __init__(self, store, clients, seed):
        self.store, self.clients, self.rng = store, clients, np.random.default_rng(seed)
        self.live, self.written, self.last = {}, set(), None
        self.saved, self.attachments, self.releases = {}, {}, []

    def pick(self, options):
        return list(options)[self.rng.integers(len(options))]

    async def connect(self):
        return await self.clients.enter_async_context(sw.connect("local", checkpoints=self.store))

    async def start(self):
        self.ps, self.loader = await self.connect(), await self.connect()
        for spec in SPECS:
            await self.ps.create_table(spec)
            self.live[spec.name] = {}
            await self.write(spec.name, 100)
        await self.save(), await self.publish()

    async def write(self, name, count):
        table, live = await self.ps.table(name), self.live[name]
        await table.delete(deleted := self.rng.choice(KEYS, self.rng.integers(3)))
        for key in deleted:
            live.pop(key, None)
        keys = self.rng.choice(KEYS, count, replace=False)
        await table.set(keys, rows := self.rng.random((count, DIM), np.float32))
        for key, row in zip(keys, map(tuple, rows.tolist()), strict=True):
            live.setdefault(key, []).append(row)
            self.written.add(row)

    async def save(self):
        for table in SPECS:
            await self.write(table.name, self.rng.integers(4))
        last = self.last if self.last in self.saved else None
        name, base = self.pick(NAMES), self.pick([last] * 4 + [self.pick([None, *self.saved])])
        tables = self.pick(["ab"] * 6 + ["a", "b"])
        attachments = self.pick([{}, {}, {"notes": self.rng.bytes(8)}, {"covers": b"jazz"}])
        if name in self.protected:
            return
        summary = await self.ps.save(name, base=base, tables=list(tables), attachments=attachments)
        if summary.kept_as:
            self.record_copy(name, summary.kept_as)
        self.saved[name] = {table: deepcopy(self.live[table]) for table in tables}
        self.attachments[name], self.last = attachments, name

    async def delete(self):
        if (name := self.pick(self.saved)) not in self.protected:
            await self.ps.delete_checkpoint(name)
            del self.saved[name]

    async def prune(self):
        for name in await self.ps.prune(self.pick(["s*", "kept-*"]), keep=self.pick([1, 2, 3])):
            assert name not in self.protected
            del self.saved[name]

    async def copy(self):
        name, new_name, store = self.pick(self.saved), self.pick(NAMES), FolderStore(self.store)
        if new_name not in self.protected:
            copy = plan_copy(CheckpointReader.of(store, name), store, new_name)
            if not is_copied(copy, may_replace=True):
                copy.run(lambda size_bytes: None)
            self.record_copy(name, new_name)

    async def load(self):
        await self.ps.load(name := self.pick(self.saved))
        self.live |= deepcopy(self.saved[name])
        self.last = name

    async def shrink(self):
        await (table := await self.ps.table("b")).shrink()
        is_found = (await table.pull(KEYS, missing="zeros")).any(axis=1)
        self.live["b"] = {key: rows for key, rows in self.live["b"].items() if is_found[key]}

    async def clear(self):
        await (await self.ps.table(name := self.pick("ab"))).clear()
        self.live[name] = {}
        await self.write(name, 100)

    async def publish(self):
        name = self.pick([*self.saved, *[self.last] * 9 * (self.last in self.saved)])
        await self.ps.publish(name, force=True)
        await self.read_releases()

    async def rollback(self):
        with suppress(sw.ConflictError, sw.NotFoundError):
            await self.ps.rollback()
        await self.read_releases()

    async def read_releases(self):
        self.releases = [release.name for release in await self.ps.releases()]

    async def purge(self):
        await self.ps.purge()
        allowed = {
            row
            for tables in self.saved.values()
            for rows in tables.values()
            for versions in rows.values()
            for row in versions
        }
        assert files_with(self.store, list(self.written - allowed)) == []
        await self.require_loadable()

    async def step(self):
        operations = [self.save] * 9 + [self.publish] * 5 + [self.delete] * 3 + [self.copy] * 2
        operations += [self.prune, self.load, self.shrink, self.clear, self.rollback, self.purge]
        operation = self.pick(operations) if self.saved else self.save
        await operation()

    @property
    def protected(self):
        return self.releases[-2:]

    def record_copy(self, name, new_name):
        self.saved[new_name], self.attachments[new_name] = self.saved[name], self.attachments[name]

    async def require_loadable(self):
        assert {checkpoint.name for checkpoint in await self.ps.checkpoints()} == set(self.saved)
        for name, tables in self.saved.items():
            await self.loader.verify_checkpoint(name)
            await self.loader.load(name)
            await require_rows(self.loader, tables)
            for key, content in self.attachments[name].items():
                assert await self.loader.attachment(name, key) == content


@pytest.mark.parametrize("seed", range(3))
async def test_every_checkpoint_and_release_has_its_rows(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(folder.os, "fsync", lambda _: None)
    monkeypatch.setattr(purge, "_QUIET_S", 0)
    monkeypatch.setattr(saves, "_LAYERS_MAX", 4)
    async with AsyncExitStack() as clients:
        await (history := History(tmp_path, clients, seed)).start()
        served, readers = await clients.enter_async_context(reading(tmp_path, 2))
        for _ in range(120):
            await history.step()
            if history.releases and history.rng.random() < 0.7:
                await readers.catch_up()
                assert readers.versions == history.releases[-1:] * 2
                await require_rows(served, history.saved[history.releases[-1]])
        await history.purge()
