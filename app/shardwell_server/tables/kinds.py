"""From a spec to a table of its kind."""

from shardwell.protocol.layout import Place
from shardwell.protocol.optimizers import Optimizer
from shardwell.protocol.specs import Spec
from shardwell_server.tables.counted import CountedTable, PaddleTable
from shardwell_server.tables.dense import DenseTable
from shardwell_server.tables.geo import GeoTable
from shardwell_server.tables.row_table import RowTable
from shardwell_server.tables.spill.cache import Backing
from shardwell_server.tables.spilled import SPILLED
from shardwell_server.tables.table import Claim, Table

_KINDS: dict[str, type[RowTable]] = {
    "sparse": RowTable,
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
    *,
    salt: int | None = None,
    expected_rows: int = 0,
    backing: Backing | None = None,
    is_brief: bool = False,
) -> Table:
    """With a `backing`, any but a dense table keeps its cold rows there.

    One that `is_brief` does without huge pages, since taking each stops the process for a while.
    """
    kind = CountedTable if spec.kind == "sparse" and spec.counts else _KINDS[spec.kind]
    settings = spec, optimizer, generation, place, salt
    table = SPILLED[kind](*settings, backing) if backing and kind in SPILLED else kind(*settings)
    for shelf in table.shelves:
        shelf.store.takes_huge_pages = not is_brief
    table.start(expected_rows, claim)
    return table
