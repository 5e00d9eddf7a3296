"""The memory budget that the caches of all spilled tables share, and the sizes derived from it."""

import math
from itertools import filterfalse

from shardwell_server.shard.catalog import TableCatalog
from shardwell_server.shard.maintenance.config import SpillConfig
from shardwell_server.shard.memory import MemoryBudget
from shardwell_server.storage.lsm.cache import LsmStore
from shardwell_server.storage.lsm.folder import RunFolder
from shardwell_server.storage.lsm.sizes import StoreSizes
from shardwell_server.storage.spilled import SpilledTable

_EMPTY_CACHE_BYTES = 128 << 10  # resident for a cache that holds a few rows
_CACHE_SHARE_MIN = 1 / 8  # of the memory for rows; with less than this, writes are refused
_STEP_BYTES_MIN = 8 << 20
_SLICE_BYTES_MIN = 32 << 20


class CacheBudget:
    """Measures the caches, and computes how large they may be. It does no eviction itself."""

    def __init__(
        self, catalog: TableCatalog, memory: MemoryBudget, folder: RunFolder, config: SpillConfig
    ) -> None:
        self._catalog = catalog
        self._memory = memory
        self._folder = folder
        self._config = config
        self.dense_bytes = 0  # which changes only with the tables, and in a resize
        self.tables_by_cache: dict[LsmStore, SpilledTable] = {}
        self._spilled_tables: dict[SpilledTable, None] = {}  # an ordered set
        self._sizes = StoreSizes()
        catalog.on_tables_changed = self._follow_catalog

    @property
    def sizes(self) -> StoreSizes:
        """The sizes of all caches and their files, as they are now."""
        while self._folder.changed_stores:  # to which worker threads add
            self._sizes.refresh(self._folder.changed_stores.pop())
        return self._sizes

    @property
    def used_bytes(self) -> int:
        """The memory that eviction can free."""
        return self.sizes.cached_bytes()

    @property
    def limit_bytes(self) -> int:
        if self._config.cache_bytes is not None:
            return self._config.cache_bytes
        available_bytes = self._available_bytes() - _EMPTY_CACHE_BYTES * len(self.tables_by_cache)
        return max(available_bytes, int(_CACHE_SHARE_MIN * self._memory.rows_bytes))

    @property
    def is_starved(self) -> bool:
        """True if data that cannot be evicted leaves the caches less than their minimum share.

        What an empty table takes does not count: the memory limit bounds the number of tables, as
        it does without spilling.
        """
        return self._available_bytes() < _CACHE_SHARE_MIN * self._memory.rows_bytes

    def target_bytes(self, share: float) -> int:
        """Return the size to evict to: `share` of the limit, or less if memory is short."""
        target = int(share * self.limit_bytes)
        excess = self._memory.excess_bytes()
        return min(target, max(0, self.used_bytes - excess)) if excess else target

    @property
    def step_bytes(self) -> int:
        """The most row data that one eviction step flushes."""
        return self._cap_by_disk(max(_STEP_BYTES_MIN, self._nominal_bytes // 512), divisor=64)

    @property
    def slice_bytes_max(self) -> int:
        """The size on disk above which a slice is split before a full compaction."""
        return self._cap_by_disk(max(_SLICE_BYTES_MIN, self._nominal_bytes // 2), divisor=16)

    @property
    def _nominal_bytes(self) -> int:
        return self._config.cache_bytes or self._memory.rows_bytes

    def _cap_by_disk(self, size_bytes: int, divisor: int) -> int:
        """Cap a size at a fraction of --max-disk, so that a small disk has space for rows."""
        return int(min(size_bytes, (self._config.disk_bytes or math.inf) / divisor))

    def _available_bytes(self) -> int:
        """Return the memory for rows, less the dense tables and the indexes of the sorted runs."""
        return self._memory.rows_bytes - self.dense_bytes - self.sizes.run_index_bytes()

    def _follow_catalog(self) -> None:
        tables = self._catalog.all_tables()
        old_tables = self._spilled_tables
        self._spilled_tables = {table: None for table in tables if isinstance(table, SpilledTable)}
        for table in filterfalse(self._spilled_tables.__contains__, old_tables):
            for cache in table.caches:
                self._sizes.remove(cache)
                del self.tables_by_cache[cache]
        for table in filterfalse(old_tables.__contains__, self._spilled_tables):
            for cache in table.caches:
                self._sizes.add(cache)
                self.tables_by_cache[cache] = table
        dense_tables = filterfalse(self._spilled_tables.__contains__, tables)
        self.dense_bytes = sum(table.nbytes for table in dense_tables)
