"""A table set in which some tables keep their cold rows on disk."""

from collections.abc import Sequence

from shardwell.protocol.bundles import Bundle, Floats
from shardwell.protocol.layout import ShardPlace
from shardwell.protocol.plans import Plan
from shardwell.runtime.threads import in_thread, run_by_size
from shardwell_server.storage.lsm.cache import CacheMiss, NotInMemoryError, mark_referenced
from shardwell_server.storage.rows.index import ABSENT
from shardwell_server.storage.spilled import SpilledTable
from shardwell_server.storage.table import Table
from shardwell_server.storage.table_set import Lookup, TableSet


class SpilledTableSet(TableSet):
    """Adds cache-miss handling to `TableSet`, whose batched kernels see only rows in memory."""

    def __init__(self, plan: Plan, tables: Sequence[Table], place: ShardPlace) -> None:
        super().__init__(plan, tables, place)
        self._spilled = {
            number: table for number, table in enumerate(tables) if isinstance(table, SpilledTable)
        }
        self._caches = [cache for table in self._spilled.values() for cache in table.caches]
        self._backing = next(iter(self._spilled.values())).backing

    def read(self, bundle: Bundle, out: Floats | None) -> Floats:
        """Read rows from memory or disk without caching them, blocking on the disk if needed."""
        out = super().read(bundle, out)
        if not self._has_files():
            return out
        for number, (planned, key_span, word_span) in enumerate(bundle.spans()):
            # Tables outside the batched kernels have already read their own cold rows.
            if number in self._spilled and (self.plan.is_full or number not in self._non_plain):
                keys, rows = bundle.keys[key_span], out[word_span].reshape(-1, planned.width)
                self._spilled[number].fill_cold_rows(rows, keys, planned.select, planned.missing)
        return out

    def read_resident(self, bundle: Bundle, out: Floats | None, counts_as_use: bool) -> Floats:
        """Read rows from memory, or raise `NotInMemoryError` with the keys that may be on disk."""
        out, lookup = self._begin_read(bundle, out)
        if self._has_files() and (misses := self._misses(bundle, counts_as_use, lookup)):
            raise NotInMemoryError(misses)
        return self._finish_read(bundle, out, lookup)

    async def load_for_write(self, bundle: Bundle) -> None:
        """Load the bundle's cold rows. The caller holds the tables' write lock."""
        if misses := await self.misses(bundle, counts_as_use=True):
            await in_thread(self._backing.load, misses)

    async def misses(self, bundle: Bundle, *, counts_as_use: bool = False) -> list[CacheMiss]:
        """Return the keys whose rows may be only on disk.

        With `counts_as_use`, also mark the rows that are in memory as referenced, for eviction.
        """
        if not self._has_files():
            return []
        return await run_by_size(self.work_bytes(bundle) // 2, self._misses, bundle, counts_as_use)

    def _has_files(self) -> bool:
        return any(cache.lsm_version.files for cache in self._caches)

    def _misses(
        self, bundle: Bundle, counts_as_use: bool, lookup: Lookup | None = None
    ) -> list[CacheMiss]:
        rows, absent_count = None, 0
        misses: list[CacheMiss] = []
        if self._plain is not None:
            rows, absent_count = lookup or self._plain.find(bundle)
            if counts_as_use:
                mark_referenced(self._plain.descriptors, bundle.sizes, rows)
        if not (absent_count or self._non_plain):
            return misses
        for number, (_, key_span, _) in enumerate(bundle.spans()):
            if (table := self._spilled.get(number)) and number in self._non_plain:
                misses += table.misses(bundle.keys[key_span], counts_as_use=counts_as_use)
            elif table and absent_count and rows is not None:
                absent_keys = bundle.keys[key_span][rows[key_span] == ABSENT]
                if miss := table.caches[0].miss_of(absent_keys):
                    misses.append(miss)
        return misses
