"""Constructors that choose the class of a table, or of a table set, from specs."""

from collections.abc import Sequence

from shardwell.protocol.layout import ShardPlace
from shardwell.protocol.optimizers import Optimizer
from shardwell.protocol.plans import Plan
from shardwell.protocol.specs import Spec
from shardwell_server.storage.counted import CountedTable, PaddleTable
from shardwell_server.storage.dense import DenseBlockTable
from shardwell_server.storage.geo import GeoTable
from shardwell_server.storage.quantized import QuantizedTable
from shardwell_server.storage.row_table import RowTable
from shardwell_server.storage.spilled import SPILLED, DiskBacking, SpilledTable
from shardwell_server.storage.spilled_set import SpilledTableSet
from shardwell_server.storage.table import ReserveMemory, Table
from shardwell_server.storage.table_set import TableSet

_TABLE_CLASSES: dict[str, type[RowTable]] = {
    "sparse": RowTable,
    "geo": GeoTable,
    "paddle": PaddleTable,
    "dense": DenseBlockTable,
}


def make_table(
    spec: Spec,
    optimizer: Optimizer,
    generation: str,
    place: ShardPlace,
    reserve_memory: ReserveMemory,
    *,
    salt: int | None = None,
    expected_rows: int = 0,
    backing: DiskBacking | None = None,
    quantizes: bool = False,
) -> Table:
    """Build a new table. Given a `backing`, any but a dense table keeps its cold rows there.

    With `quantizes`, a plain sparse table keeps int8 rows, and must never get a push.
    """
    table_class = (
        CountedTable if spec.kind == "sparse" and spec.counts else _TABLE_CLASSES[spec.kind]
    )
    if quantizes and table_class is RowTable and QuantizedTable.saves_memory(spec):
        table_class = QuantizedTable
    arguments = spec, optimizer, generation, place, salt
    table: RowTable
    if backing and table_class in SPILLED:
        table = SPILLED[table_class](*arguments, backing)
    else:
        table = table_class(*arguments)
    table.start(expected_rows, reserve_memory)
    return table


def make_table_set(plan: Plan, tables: Sequence[Table], place: ShardPlace) -> TableSet:
    """Build the set that serves a plan's bundles from these tables, which are in its order."""
    is_spilled = any(isinstance(table, SpilledTable) for table in tables)
    return (SpilledTableSet if is_spilled else TableSet)(plan, tables, place)
