"""Each change to a cluster, and a plain model of what it must leave."""

import asyncio
import json
import tempfile
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import shardwell as sw
from simulation.world import BrokenPromiseError

_KEYS = 120
_FIRST_LR = 0.5
_FILE_ROWS = dict.fromkeys(range(20), 9.0)


@dataclass(frozen=True)
class Table:
    lr: float
    rows: dict  # by key, the row's one weight


@dataclass(frozen=True)
class State:
    shards: int
    tables: dict

    def having(self, **tables):
        kept = {name: each for name, each in (self.tables | tables).items() if each is not None}
        return replace(self, tables=kept)


class Operator:
    """It changes the tables `a` and `b`. Each change gives its call, and the state after it."""

    CHANGES = (
        *("create", "drop", "configure", "clear", "load", "merge", "import_", "import_merge"),
        *("grow", "retire"),
    )

    def __init__(self, world, ps):
        self.world, self.ps = world, ps
        self.state = self.saved = None
        self.outcomes = []

    async def begin(self):
        for name in "ab":
            await self.ps.create_table(_spec(name))
            await self.fill(name)
        await self.ps.save("base", tables=["a", "b"])
        self.saved = (await self.look()).tables
        await self.ps.drop_table("b")
        await self.fill("a")
        await (await self.ps.table("a")).configure(lr=0.25)
        self.state = await self.look()

    async def fill(self, name):
        keys = self.world.rng.sample(range(_KEYS), _KEYS // 2)
        table = await self.ps.table(name)
        await table.set(keys, np.full((len(keys), 1), self.world.rng.randrange(10, 1000)))

    async def look(self):
        tables, ps = {}, self.ps
        for name, stats in (await ps.tables()).items():
            if stats.problem is not None:
                raise BrokenPromiseError(f"a change was left half done: {stats.problem}")
            if name in ("a", "b"):
                weights = (await (await ps.table(name)).pull(range(_KEYS)))[:, 0].tolist()
                rows = {key: weight for key, weight in enumerate(weights) if weight}
                if stats.rows != len(rows):
                    raise BrokenPromiseError(f"{name} counts {stats.rows} rows of {len(rows)}")
                tables[name] = Table(stats.optimizer.lr, rows)
        return State(ps.num_shards, tables)

    async def carry_out(self, change, once_answered=lambda: asyncio.sleep(0)):
        """It must end whole: new if it was acknowledged, old if refused, and else either."""
        with tempfile.TemporaryDirectory() as self._folder:
            call, new = getattr(self, change)(self.state)
            self.world.note(f"the operator begins: {change}")
            if new.shards != self.state.shards:
                self.world.hurry()
            try:
                await call
                outcome, allowed = "done", [new]
            except (sw.UnavailableError, sw.PartialWriteError) as error:
                outcome, allowed = repr(error), [self.state, new]
            except sw.InvalidInputError as error:
                raise BrokenPromiseError(f"a valid {change} was refused: {error}") from error
            except sw.ShardwellError as error:
                outcome, allowed = repr(error), [self.state]
        self.world.note(f"the operator's {change}: {outcome}")
        await once_answered()
        await self.world.until_settled()
        await self.require(allowed, f"after {change}: {outcome}")
        self.outcomes.append(outcome)

    async def require(self, allowed, when):
        self.state = await self.look()
        if self.state not in allowed:
            raise BrokenPromiseError(f"{when}, it is {self.state}, and not one of {allowed}")

    def possible(self):
        state = self.state
        barred = {"create"} if "b" in state.tables else set()
        barred |= set() if "a" in state.tables else {"drop", "configure", "clear"}
        barred |= {"grow"} if state.shards == len(self.world.urls) else set()
        barred |= {"retire"} if state.shards == 1 else set()
        barred |= {"cancelled_resize"} if len(self.world.urls) == 1 else set()
        return [each for each in (*self.CHANGES, "cancelled_resize") if each not in barred]

    def create(self, state):
        return self.ps.create_table(_spec("b")), state.having(b=Table(_FIRST_LR, {}))

    def drop(self, state):
        name = max(state.tables)
        return self.ps.drop_table(name), state.having(**{name: None})

    def configure(self, state):
        changed = replace(state.tables["a"], lr=self.world.rng.randrange(1, 1024) / 1024)
        return self._on_a(lambda a: a.configure(lr=changed.lr)), state.having(a=changed)

    def clear(self, state):
        emptied = replace(state.tables["a"], rows={})
        return self._on_a(lambda a: a.clear()), state.having(a=emptied)

    def load(self, state):
        return self.ps.load("base"), state.having(**self.saved)

    def merge(self, state):
        merged = {
            name: saved if live is None else replace(live, rows=live.rows | saved.rows)
            for name, saved in self.saved.items()
            for live in [state.tables.get(name)]
        }
        return self.ps.load("base", merge=True), state.having(**merged)

    def import_(self, state, merge=False):
        path, live = Path(self._folder, "a.safetensors"), state.tables.get("a")
        keys, weights = np.uint64([*_FILE_ROWS]), np.float32([*_FILE_ROWS.values()])[:, None]
        export = {"version": 1, "spec": _spec("a").model_dump(mode="json")}  # for a new table
        save_file({"keys": keys, "weights": weights}, path, {"shardwell": json.dumps(export)})
        rows = (live.rows if live and merge else {}) | _FILE_ROWS
        imported = Table(live.lr if live else _FIRST_LR, rows)
        importing = self.ps.import_table("a", path, merge=merge and live is not None)
        return importing, state.having(a=imported)

    def import_merge(self, state):
        return self.import_(state, merge=True)

    def grow(self, state):
        count = self.world.rng.randint(state.shards + 1, len(self.world.urls))
        return self.ps.resize(count), replace(state, shards=count)

    def retire(self, state):
        count = self.world.rng.randrange(1, state.shards)
        return self.ps.resize(count), replace(state, shards=count)

    def cancelled_resize(self, state):
        async def cancel():
            await asyncio.sleep(self.world.rng.uniform(0, 0.15))
            with suppress(sw.ConflictError):  # it came too early or too late
                await self.ps.cancel_resize()

        async def both():
            cancelling = asyncio.create_task(cancel())
            try:
                await resize
            finally:
                await cancelling

        resize, new = self.retire(state) if state.shards > 1 else self.grow(state)
        return both(), new

    async def _on_a(self, work):
        await work(await self.ps.table("a"))

    async def work(self, keeps_on, is_lazy):
        """Where the last second may be lost, it writes no rows of its own."""
        while keeps_on():
            await asyncio.sleep(self.world.rng.uniform(0, 3))
            await self.carry_out(self.world.rng.choice(self.possible()))
            if "a" in self.state.tables and not is_lazy:
                with suppress(sw.MemoryLimitError, sw.PartialWriteError):
                    await self.fill("a")
                await self.world.until_settled()
                self.state = await self.look()


def _spec(name):
    return sw.SparseSpec(name, 1, sw.SGD(_FIRST_LR), sw.Zeros())
