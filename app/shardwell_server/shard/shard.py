"""One shard's tables. `pull` reads them. They change only by `apply`, which the journal calls."""

from collections.abc import Iterable
from functools import partial
from operator import methodcaller
from typing import Any

from shardwell.protocol import requests, shard_requests
from shardwell.protocol.chunks import Chunk
from shardwell.protocol.errors import (
    ClusterError,
    ConflictError,
    InvalidInputError,
    NotFoundError,
    PartialWriteError,
    ShardwellError,
)
from shardwell.protocol.layout import Place
from shardwell.protocol.limits import FRAME_BYTES_MAX, TABLES_MAX
from shardwell.protocol.replies import (
    Changed,
    Done,
    Pulled,
    Removed,
    Rows,
    Scanned,
    TablePart,
)
from shardwell.protocol.spec_changes import row_contents
from shardwell.runtime import buffers
from shardwell.runtime.threads import by_size, in_thread
from shardwell_server.shard.guarded_table import LARGE, GuardedTable
from shardwell_server.shard.memory import Memory
from shardwell_server.tables import make_table
from shardwell_server.tables.rows.shelf import Shelf
from shardwell_server.tables.table import Table

_DONE = Done()


class HalfAppliedError(PartialWriteError):
    """`done` is the part of the record that was applied."""

    def __init__(self, detail: str, done: requests.Record[Any]) -> None:
        super().__init__(detail)
        self.done = done


class Shard:
    def __init__(self, place: Place, memory: Memory) -> None:
        self.place = place
        self.memory = memory
        self.keys_pulled = self.keys_pushed = 0
        self.is_copying = False  # records that were accepted before, which may use the reserve
        self.tables: dict[str, GuardedTable] = {}
        self.staged: dict[str, GuardedTable] = {}  # of at most one load

    def describe(self) -> dict[str, TablePart]:
        return {name: guard.table.describe(guard.seconds) for name, guard in self.tables.items()}

    def find(self, name: str, generation: str | None) -> GuardedTable:
        guard = self.tables.get(name)
        if guard is None and generation is None:
            raise NotFoundError(f"there is no table {name!r}", "table_not_found")
        if guard is None:
            raise ClusterError(
                f"table {name!r} is gone: the shard restarted empty, or the table was dropped. "
                "Load it from a checkpoint",
                "table_lost",
            ).about(name)
        if generation not in (None, guard.table.generation):
            raise ClusterError(
                f"table {name!r} was loaded or created anew since this client opened it. "
                f"Open it again with table({name!r})",
                "table_replaced",
            )
        return guard

    def answer_bytes(self, pulls: list[requests.Pull]) -> int:
        size_bytes = sum(
            self.find(each.table, each.generation).table.answer_bytes(each) for each in pulls
        )
        if size_bytes > FRAME_BYTES_MAX:
            detail = f"the answer would be over the limit of {FRAME_BYTES_MAX} bytes: ask for less"
            raise InvalidInputError(detail, "too_large")
        return size_bytes

    async def pull(self, context: requests.Pull, *, patient: bool = False) -> Rows:
        guard = self.find(context.table, context.generation)
        values = await guard.run(
            "pull",
            guard.table.work_bytes(context),
            lambda table: table.pull(context),
            patient=patient,
        )
        self.keys_pulled += 0 if context.keys is None else context.keys.size
        return Rows(values=values)

    async def pull_all(self, pulls: list[requests.Pull], *, patient: bool = False) -> Pulled:
        rows = [(await self.pull(each, patient=patient)).values for each in pulls]
        return Pulled({str(number): each for number, each in enumerate(rows)})

    async def changes(self, context: requests.Changes) -> Changed:
        guard = self.find(context.table, context.generation)
        return await guard.run("changes", LARGE, lambda table: table.changes(context))

    async def scan(self, context: requests.Scan) -> Scanned:
        guard = self.find(context.table, context.generation)
        return await guard.run("scan", LARGE, lambda table: table.scan(context))

    async def apply(self, record: requests.Record[Any]) -> Done | Removed:
        """One at a time. A record that is refused changes nothing, unless the error says so."""
        match record:
            case requests.RowWrite():
                guard = self.find(record.table, record.generation)
                phase, work_bytes = type(record).__name__.lower(), guard.table.work_bytes(record)
                await guard.run(phase, work_bytes, methodcaller("push", record), patient=True)
                self.keys_pushed += 0 if record.keys is None else record.keys.size
            case requests.Pushes():
                await self._push_all(await self.checked(record))
            case requests.Delete():
                return Removed(await self._run(record, "delete", record))
            case requests.Restore():
                await self._run(record, "take_in", record)
            case shard_requests.ShrinkRange():
                return Removed(
                    await self._run(
                        record, "shrink", record.counts, range(record.start, record.stop)
                    )
                )
            case shard_requests.ClearPart():
                return Removed(await self._run(record, "clear"))
            case shard_requests.LoadRows():
                chunk = Chunk(record.keys, record.weights, record.state, record.counts)
                if record.staged and record.table not in self.staged:
                    raise _not_staged()
                guard = (
                    self.staged[record.table] if record.staged else self.find(record.table, None)
                )
                work = methodcaller("restore", chunk, record.shape)
                if record.deleted:
                    work = methodcaller("delete", requests.Delete(record.table, record.keys))
                await guard.run("load", LARGE, work, patient=True)
            case shard_requests.AddPart():
                await self._add(record)
            case shard_requests.ConfigurePart():
                guard = self.find(record.table, record.generation)
                await guard.run("configure", 0, partial(_configure, record), patient=True)
            case shard_requests.DropPart():
                await self._retire([self.tables.pop(record.table, None)])
            case shard_requests.StageImport():
                self._stage_import(record)
            case shard_requests.CommitLoad():
                await self._commit(record)
            case shard_requests.DiscardLoad():
                await self._retire([self.staged.pop(name) for name in list(self.staged)])
        return _DONE

    async def empty(self) -> None:
        await self.apply(shard_requests.DiscardLoad())
        await self._retire([self.tables.pop(name) for name in list(self.tables)])

    def claim_for_merge(self, tables: Iterable[GuardedTable]) -> None:
        """A merge copies them, and must not run out half way."""
        self._claim(sum(each.table.nbytes for each in tables))

    async def checked(self, carrier: requests.CarriesPushes) -> list[requests.Push]:
        def check() -> list[requests.Push]:
            pushes = carrier.unpacked()
            for push in pushes:
                self.find(push.table, push.generation).table.check(push)
            return pushes

        return await by_size(sum(array.nbytes for array in carrier.arrays.values()), check)

    def _claim(self, size_bytes: int) -> None:
        (self.memory.claim_for_load if self.is_copying else self.memory.claim_for_rows)(size_bytes)

    async def _run(self, record: Any, method: str, *arguments: object) -> Any:
        guard = self.find(record.table, record.generation)
        return await guard.run(method, LARGE, methodcaller(method, *arguments), patient=True)

    async def _push_all(self, pushes: list[requests.Push]) -> None:
        for done, push in enumerate(pushes):
            try:
                await self.apply(push)
            except ShardwellError as error:
                if not done:
                    raise
                detail = f"{error}, after {done} of the {len(pushes)} tables were pushed to"
                raise HalfAppliedError(detail, requests.Pushes.of(pushes[:done])) from error

    async def _add(self, record: shard_requests.AddPart) -> None:
        spec, tables = record.spec, self.staged if record.staged else self.tables
        if spec.name in tables and tables[spec.name].table.generation == record.generation:
            return  # a create that was cut off is being finished
        if spec.name in tables:
            raise ConflictError(f"table {spec.name!r} exists already")
        self._require_room(spec.name)

        def make() -> Table:
            claim = self.memory.claim_for_load if record.staged else self._claim
            optimizer = record.optimizer or spec.optimizer
            table = make_table(spec, optimizer, record.generation, self.place, claim, record.salt)
            if record.expected_rows and not table.keys_held:
                table.full.store.expect(record.expected_rows)
            return table

        tables[spec.name] = GuardedTable(await in_thread(make))

    def _stage_import(self, record: shard_requests.StageImport) -> None:
        guard = self.find(record.table, record.generation)
        if record.merge:
            self.claim_for_merge([guard])
        self.staged = {record.into: self.tables.pop(record.table)}
        guard.table.spec = guard.table.spec.changed({"name": record.into})
        guard.table.generation = record.new_generation

    async def _commit(self, record: shard_requests.CommitLoad) -> None:
        if {each.table.generation for each in self.staged.values()} != {record.generation}:
            raise _not_staged()
        merged = [
            (each, self.tables[name])
            for name, each in self.staged.items()
            if record.merge and name in self.tables
        ]
        for pair in merged:
            if len({(each.table.spec.layout, row_contents(each.table.spec)) for each in pair}) > 1:
                raise ConflictError(f"table {pair[0].table.spec.name!r} has another layout")
        replaced: list[GuardedTable | None] = []
        for loaded, live in merged:
            live.table.claim_with(lambda _: None)  # the memory was claimed when it was staged
            await _merge(loaded, live, record.weights_only)
            live.table.claim_with(self._claim)
            replaced.append(self.staged.pop(live.table.spec.name))
        merged.clear()
        for name in list(self.staged):
            replaced.append(self.tables.get(name))
            self.tables[name] = self.staged.pop(name)
            self.tables[name].table.claim_with(self._claim)
        await self._retire(replaced)

    async def _retire(self, tables: list[GuardedTable | None]) -> None:
        await in_thread(tables.clear)  # unmapping gigabytes takes a while
        buffers.release_idle()

    def _require_room(self, name: str) -> None:
        if len({*self.tables, *self.staged, name}) > TABLES_MAX:
            raise InvalidInputError(f"a cluster is limited to {TABLES_MAX} tables", "too_large")


def _not_staged() -> ClusterError:
    return ClusterError("it has not read this load's checkpoint", "load_not_staged")


def _configure(record: shard_requests.ConfigurePart, table: Table) -> None:
    if type(record.optimizer) is not type(table.optimizer):
        raise ConflictError(f"table {record.table!r} has another kind of optimizer")
    table.optimizer = record.optimizer


async def _merge(loaded: GuardedTable, live: GuardedTable, weights_only: bool) -> None:
    generation = loaded.table.generation
    # First, so that a merge that is cut off shows as shards that disagree.
    live.table.generation = f"{generation}-{loaded.table.place.shard}"
    async for chunk in loaded.steps("load", loaded.table.walk(Shelf.read)):
        work = methodcaller("restore_weights" if weights_only else "restore", chunk)
        await live.run("load", LARGE, work, patient=True)
    live.table.generation = generation
