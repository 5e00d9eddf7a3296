"""Converts a push or set of one table to a bundle.

Such writes come from the `/v1` routes, and from the logs of earlier releases. They give a sparse
table's rows by `keys`, and a dense table's by a range of flat positions.
"""

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.arrays import require_shape
from shardwell.protocol.bundles import COUNT_COLUMNS, Bundle, Floats, PushBundle, SetBundle
from shardwell.protocol.counts import NO_SLOT, no_counts_error
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.layout import DENSE_BLOCK
from shardwell.protocol.plans import plan_of, plan_table
from shardwell.protocol.requests import Pull, Push, RowWrite
from shardwell.protocol.specs import DenseSpec
from shardwell_server.shard.catalog import TableCatalog
from shardwell_server.storage.table import Table


def bundle_of(table: Table, write: RowWrite) -> Bundle:
    """Convert a write to `table`, or raise. The bundle's plan names the table as the write does."""
    values = write.values
    planned = plan_table(table.spec, write.generation)._replace(table=write.table)
    if isinstance(table.spec, DenseSpec):
        stop = None if write.start is None else write.start + values.size
        positions = dense_range(table, table.spec, write, stop)
        if len(positions) != values.size:
            raise InvalidInputError(
                f"this shard holds {len(positions)} values of table {write.table!r}, "
                f"not {values.size}"
            )
        keys, padding = blocks_in(positions), -values.size % DENSE_BLOCK
        values = np.pad(values.reshape(-1), (0, padding)) if padding else values
    else:
        keys = sparse_keys(write)
        require_shape(values, (keys.size, planned.width), write.table)
    bundle = Bundle(
        plan_of((planned,)), np.array([keys.size]), keys, values.size, values.reshape(-1)
    )
    if isinstance(write, Push):
        bundle.rates = None if write.lr is None else np.array([write.lr])
        bundle.counts = None if write.counts is None else _counts(table, write.counts, keys.size)
    return bundle


def as_bundle(catalog: TableCatalog, write: RowWrite) -> Bundle:
    return bundle_of(catalog.find_for_client(write.table, write.generation), write)


def as_record(catalog: TableCatalog, write: RowWrite) -> PushBundle | SetBundle:
    """Convert a write to the record that the commit pipeline applies."""
    bundle = as_bundle(catalog, write)
    return PushBundle(bundle) if isinstance(write, Push) else SetBundle(bundle)


def sparse_keys(request: Pull | RowWrite) -> NDArray[np.uint64]:
    """Return the keys of a request about a sparse table, or raise if it has another form."""
    if request.keys is None or request.keys.ndim != 1 or request.start is not None:
        raise InvalidInputError(
            f"table {request.table!r} is sparse: it takes a flat list of keys, and no range"
        )
    return request.keys


def dense_range(table: Table, spec: DenseSpec, request: Pull | RowWrite, stop: int | None) -> range:
    """Return the flat positions that a request names: by default, all that this shard holds."""
    if request.keys is not None:
        raise dense_has_no_keys(request.table)
    blocks = table.place.blocks_of(spec.blocks)
    first, end = (min(spec.size, edge * DENSE_BLOCK) for edge in (blocks.start, blocks.stop))
    start = first if request.start is None else request.start
    stop = end if stop is None else stop
    if not first <= start <= stop <= end:
        raise InvalidInputError(
            f"this shard holds positions {first}:{end} of table {request.table!r}, "
            f"not {start}:{stop}",
            "wrong_shard",
        )
    if any(edge % DENSE_BLOCK and edge != end for edge in (start, stop)):
        raise InvalidInputError(f"a range must be cut at multiples of {DENSE_BLOCK}")
    return range(start, stop)


def blocks_in(positions: range) -> NDArray[np.uint64]:
    """Return the numbers of the blocks that hold these positions, which are their keys."""
    first, end = (-(-edge // DENSE_BLOCK) for edge in (positions.start, positions.stop))
    return np.arange(first, end, dtype=np.uint64)


def dense_has_no_keys(name: str) -> InvalidInputError:
    return InvalidInputError(f"table {name!r} is dense: it has no keys")


def _counts(table: Table, given: Floats, rows: int) -> Floats:
    """Validate a push's counts, and add the column of slots if it is missing."""
    if not table.spec.count_columns:
        raise no_counts_error(table.spec.name)
    if rows and given.shape not in ((rows, 2), (rows, COUNT_COLUMNS)):
        raise InvalidInputError("counts must be [shows, clicks] for each key, or with a slot")
    counts = np.full((rows, COUNT_COLUMNS), NO_SLOT, np.float32)
    if rows:
        counts[:, : given.shape[1]] = given
    return counts
