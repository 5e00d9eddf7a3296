"""The one place where the jobs reach past the client's public API.

The public `Reader` infers a schema from its own files. A model also has to read new files with
a stored schema, and trainers have to infer one schema together. Both need the layer below
`Reader`, which is re-exported here. `make lint` allows these imports in no other module.
"""

from shardwell.data.column_stats import ColumnStats
from shardwell.data.dataset import shares_of
from shardwell.data.discovery import Files, find_files
from shardwell.data.files import bad_data, reading, size_of
from shardwell.data.formats import Format
from shardwell.data.reader import as_roles, open_format
from shardwell.data.schema import Column, Roles, Schema
from shardwell.data.streams import batched, between, shuffled

__all__ = [
    "Column",
    "ColumnStats",
    "Files",
    "Format",
    "Roles",
    "Schema",
    "as_roles",
    "bad_data",
    "batched",
    "between",
    "find_files",
    "open_format",
    "reading",
    "shares_of",
    "shuffled",
    "size_of",
]
