"""One shard's tables. `pull` reads them, and `apply` is the only way in which they change."""

from functools import partial
from operator import methodcaller
from typing import Any

from shardwell.protocol import requests
from shardwell.protocol.errors import (
    ClusterError,
    ConflictError,
    InvalidInputError,
    NotFoundError,
    PartialWriteError,
    ShardwellError,
)
from shardwell.protocol.limits import FRAME_BYTES_MAX, TABLES_MAX
from shardwell.protocol.placement import Place
from shardwell.protocol.replies import (
    Changed,
    Digest,
    Done,
    Pulled,
    Removed,
    Rows,
    Scanned,
    TablePart,
)
from shardwell.protocol.specs import row_contents
from shardwell.runtime import buffers
from shardwell.runtime.threads import by_size, in_thread
from shardwell_server.guarded_table import LARGE, GuardedTable
from shardwell_server.memory import Memory
from shardwell_server.tables import make_table
from shardwell_server.tables.digest import digest_rows
from shardwell_server.tables.table import Table
from shardwell_server.tables.tier import Tier

_DONE = Done()
_SHRINK_ROWS = 1 << 16  # in one turn


class Shard:
    def __init__(self, place: Place, memory: Memory) -> None:
        self.place = place
        self.memory = memory
        self.keys_pulled = self.keys_pushed = 0
        self._tables: dict[str, GuardedTable] = {}
        self._staged: dict[str, list[Table]] = {}  # by generation; at most one load

    def describe(self) -> dict[str, TablePart]:
        return {name: guard.table.describe(guard.seconds) for name, guard in self._tables.items()}

    def find(self, name: str, generation: str | None) -> GuardedTable:
        guard = self._tables.get(name)
        if guard is None and generation is None:
            raise NotFoundError(f"there is no table {name!r}", "table_not_found")
        if guard is None:
            raise ClusterError(
                f"table {name!r} is gone: the shard restarted empty, or the table was dropped. "
                "Load it from a checkpoint",
                "table_lost",
            )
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

    async def digest(self, request: requests.DigestPart) -> Digest:
        guard = self.find(request.table, request.generation)
        total = sum([term async for term in guard.walk("digest", digest_rows)])
        return Digest(f"{total % 2**64:016x}")

    async def apply(self, record: requests.Record[Any], *, patient: bool = False) -> Done | Removed:
        match record:
            case requests.RowWrite():
                guard = self.find(record.table, record.generation)
                work_bytes = guard.table.work_bytes(record)
                phase = type(record).__name__.lower()
                await guard.run(
                    phase, work_bytes, lambda table: table.push(record), patient=patient
                )
                self.keys_pushed += 0 if record.keys is None else record.keys.size
            case requests.Pushes():
                await self._push_all(await self.checked(record), patient)
            case requests.Delete():
                guard = self.find(record.table, record.generation)
                return Removed(await guard.run("delete", LARGE, lambda table: table.delete(record)))
            case requests.Restore():
                guard = self.find(record.table, record.generation)
                await guard.run("restore", LARGE, lambda table: table.take_in(record))
            case requests.ShrinkPart():
                return Removed(await _shrink(self.find(record.table, record.generation), record))
            case requests.ClearPart():
                guard = self.find(record.table, record.generation)
                return Removed(await guard.run("clear", LARGE, methodcaller("clear"), patient=True))
            case requests.AddPart():
                await self._add(record)
            case requests.ConfigurePart():
                guard = self.find(record.table, record.generation)
                await guard.run("configure", 0, partial(_configure, record), patient=True)
            case requests.DropPart():
                await self._retire([self._tables.pop(record.table, None)])
            case requests.StageImport():
                await self._stage_import(record)
            case requests.CommitLoad():
                await self._commit(record)
        return _DONE

    async def checked(self, carrier: requests.CarriesPushes) -> list[requests.Push]:
        def check() -> list[requests.Push]:
            pushes = carrier.unpacked()
            for push in pushes:
                self.find(push.table, push.generation).table.check(push)
            return pushes

        return await by_size(sum(array.nbytes for array in carrier.arrays.values()), check)

    def stage(self, generation: str, tables: list[Table], *, merge: bool) -> None:
        """Hold loaded tables until a CommitLoad of this generation."""
        if merge:  # which copies them, and must not run out half way
            self.memory.claim_for_rows(sum(table.nbytes for table in tables))
        self._require_room([table.spec.name for table in tables])
        self._staged = {generation: tables}

    async def discard_staged(self) -> None:
        staged, self._staged = self._staged, {}
        await in_thread(staged.clear)

    async def _push_all(self, pushes: list[requests.Push], patient: bool) -> None:
        for done, push in enumerate(pushes):
            try:
                await self.apply(push, patient=patient or done > 0)  # a retry would repeat those
            except ShardwellError as error:
                if not done:
                    raise
                detail = f"{error}, after {done} of the {len(pushes)} tables were pushed to"
                raise PartialWriteError(detail) from error

    async def _add(self, record: requests.AddPart) -> None:
        spec = record.spec
        self._require_room([spec.name])
        table = await in_thread(
            make_table,
            spec,
            spec.optimizer,
            record.generation,
            self.place,
            self.memory.claim_for_rows,
        )
        if spec.name in self._tables:
            raise ConflictError(f"table {spec.name!r} exists already")
        self._tables[spec.name] = GuardedTable(table)

    async def _stage_import(self, record: requests.StageImport) -> None:
        guard = self.find(record.table, record.generation)
        del self._tables[record.table]
        table = await guard.run("load", 0, lambda table: table, patient=True)  # after any write
        table.spec, table.generation = (
            table.spec.changed({"name": record.into}),
            record.new_generation,
        )
        self.stage(record.new_generation, [table], merge=record.merge)

    async def _commit(self, record: requests.CommitLoad) -> None:
        if record.generation not in self._staged:
            raise ClusterError("it has not read this load's checkpoint", "load_not_staged")
        staged = self._staged.pop(record.generation)
        replaced = []
        while staged:
            table = staged.pop()
            live = self._tables.get(table.spec.name)
            if record.merge and live is not None:
                await _merge(table, live, record.weights_only)
            else:
                replaced.append(live)
                table.claim_with(self.memory.claim_for_rows)
                self._tables[table.spec.name] = GuardedTable(table)
            del live
        await self._retire(replaced)

    async def _retire(self, tables: list[GuardedTable | None]) -> None:
        await in_thread(tables.clear)  # unmapping gigabytes takes a while
        buffers.release_idle()

    def _require_room(self, names: list[str]) -> None:
        if len(self._tables.keys() | names) > TABLES_MAX:
            raise InvalidInputError(f"a cluster is limited to {TABLES_MAX} tables", "too_large")


def _configure(record: requests.ConfigurePart, table: Table) -> None:
    if type(record.optimizer) is not type(table.optimizer):
        raise ConflictError(f"table {record.table!r} has another kind of optimizer")
    table.optimizer = record.optimizer


async def _shrink(guard: GuardedTable, record: requests.ShrinkPart) -> int:
    evicted = cursor = 0
    while positions := guard.table.page(cursor, _SHRINK_ROWS):
        work = methodcaller("shrink", record.counts, positions)
        evicted += await guard.run("shrink", LARGE, work, patient=True)
        cursor = positions.stop
    return evicted


async def _merge(loaded: Table, live: GuardedTable, weights_only: bool) -> None:
    if len({(each.spec.layout, row_contents(each.spec)) for each in (loaded, live.table)}) > 1:
        raise ConflictError(f"table {loaded.spec.name!r} has another layout")
    # First, so that a merge that is cut off shows as shards that disagree.
    live.table.generation = f"{loaded.generation}-{loaded.place.shard}"
    async for chunk in GuardedTable(loaded).walk("load", Tier.read):
        await live.run(
            "load",
            LARGE,
            methodcaller("restore_weights" if weights_only else "restore", chunk),
            patient=True,
        )
    live.table.generation = loaded.generation
