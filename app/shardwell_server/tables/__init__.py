"""Tables: rows, optimizer state and the kernels that change them. They know nothing of HTTP."""

from shardwell.protocol.optimizers import Optimizer
from shardwell.protocol.placement import Place
from shardwell.protocol.specs import Spec
from shardwell_server.tables.dense import DenseTable
from shardwell_server.tables.geo import GeoTable
from shardwell_server.tables.row_store import Claim
from shardwell_server.tables.sparse import SparseTable
from shardwell_server.tables.table import Table

_KINDS: dict[str, type[Table]] = {"sparse": SparseTable, "geo": GeoTable, "dense": DenseTable}


def make_table(
    spec: Spec, optimizer: Optimizer, generation: str, place: Place, claim: Claim
) -> Table:
    return _KINDS[spec.kind](spec, optimizer, generation, place, claim)
