"""Finds the table that a client's request is about."""

from shardwell_server.serving.versions import VersionManager
from shardwell_server.shard.catalog import TableCatalog
from shardwell_server.storage.table import IndexedSnapshot, Table


class TableFinder:
    """`versions` is None unless the shard is read-only."""

    def __init__(self, catalog: TableCatalog, versions: VersionManager | None) -> None:
        self._catalog = catalog
        self._versions = versions

    @property
    def current_version(self) -> str | None:
        """The id of the version that a read-only shard serves now."""
        return (self._versions.current.id or None) if self._versions else None

    def find(self, name: str, generation: str | None, version: str | None) -> Table:
        """Return the live table, or on a read-only shard the table of `version`."""
        if self._versions is not None:
            tables = self._versions.find(version).tables
            if name in tables:
                return tables[name]
        return self._catalog.find_for_client(name, generation)

    def preserved_rows(self, name: str, version: str | None) -> IndexedSnapshot | None:
        """Return the rows that a table had in `version`, if it has been written to since."""
        return self._versions.find(version).snapshots.get(name) if self._versions else None
