"""Tables: rows, optimizer state and the kernels that change them. They know nothing of HTTP."""

from shardwell.protocol.layout import Place
from shardwell.protocol.optimizers import Optimizer
from shardwell.protocol.specs import Spec
from shardwell_server.tables.counted import CountedTable, PaddleTable
from shardwell_server.tables.dense import DenseTable
from shardwell_server.tables.geo import GeoTable
from shardwell_server.tables.rows.row_store import Claim
from shardwell_server.tables.sparse import SparseTable
from shardwell_server.tables.table import Table

_KINDS: dict[str, type[Table]] = {
    "sparse": SparseTable,
    "geo": GeoTable,
    "paddle": PaddleTable,
    "dense": DenseTable,
}


def make_table(
    spec: Spec,
    optimizer: Optimizer,
    generation: str,
    place: Place,
    claim: Claim,
    salt: int | None = None,
) -> Table:
    kind = CountedTable if spec.kind == "sparse" and spec.counts else _KINDS[spec.kind]
    return kind(spec, optimizer, generation, place, claim, salt)
