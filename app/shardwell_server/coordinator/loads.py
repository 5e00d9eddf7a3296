"""Builds the transactions that load a checkpoint, or that put an imported table in service.

Both prepare by staging the new rows beside the live tables. The commit then replaces the live
tables with the staged ones, or merges those in, and the abort discards them.
"""

import secrets

from shardwell.cluster.state import ClusterState, new_generation
from shardwell.protocol import requests, shard_requests
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.model import IMPORT_PREFIX
from shardwell.protocol.replies import TableStats
from shardwell.protocol.spec_changes import (
    describe_dense_resize,
    layout_mismatch,
    require_same_rows,
)
from shardwell.runtime.threads import in_thread
from shardwell_server.checkpoints.manifest import damaged
from shardwell_server.checkpoints.reader import CheckpointReader
from shardwell_server.coordinator.load_plan import plan_load
from shardwell_server.coordinator.origins import OriginRegistry
from shardwell_server.coordinator.transaction import (
    Transaction,
    TransactionOutcome,
)


async def load_transaction(
    request: requests.Load,
    change_id: str,
    cluster_state: ClusterState,
    reader: CheckpointReader,
    origins: OriginRegistry,
) -> Transaction:
    """Check that a checkpoint can be loaded, record its tables' origins, and return the load."""
    manifest, generation = reader.manifest, _new_loaded_generation()
    plans = plan_load(request, manifest, cluster_state)
    await in_thread(_require_pieces, reader, [plan.source for plan in plans])

    new_origins, resized = {}, {}
    for plan in plans:
        name, saved = plan.spec.name, manifest.tables[plan.source]
        # Merging into an empty table gives the saved model, as a plain load does.
        if request.merge and _has_keys(cluster_state.tables.get(name)):
            new_origins[name] = origins.origin_of(name, cluster_state), ""
        else:
            new_origins[name] = manifest.origin_of(plan.source), saved.stamp
        if saved.spec.layout != plan.spec.layout:
            resized[name] = describe_dense_resize(saved.spec, plan.spec)
    await origins.record(generation, new_origins, cluster_state)
    wants_state = not request.weights_only and request.optimizer is None
    reset = [plan.spec.name for plan in plans if wants_state and plan.weights_only]

    return Transaction(
        id=change_id,
        subjects=list(new_origins),
        prepare=shard_requests.StageLoad(
            request.name, manifest.save_id, generation, request.merge, plans
        ),
        commit=shard_requests.CommitLoad(generation, request.merge, request.weights_only),
        abort=[shard_requests.DiscardLoad(list(new_origins))],
        # The client may have given up and resumed training, which a late load would overwrite.
        retries_prepare=False,
        outcome=TransactionOutcome(
            {"tables": list(new_origins), "resized": resized, "reset": reset}
        ),
    )


async def import_transaction(
    request: requests.Adopt, change_id: str, cluster_state: ClusterState, origins: OriginRegistry
) -> Transaction:
    """Return the transaction that moves an import's temporary table into `request.into`."""
    spec = cluster_state.healthy_table(request.table).spec
    live = cluster_state.tables.get(request.into)
    if not request.table.startswith(IMPORT_PREFIX):
        raise InvalidInputError(f"table {request.table!r} was not filled by an import")
    drop_import = shard_requests.DropPart(request.table)
    if isinstance(request, requests.AdoptIfNew) and _has_keys(live):
        return Transaction.single_phase(change_id, request.table, drop_import)
    if live is not None and live.spec.layout != spec.layout:
        raise layout_mismatch(live.spec, spec, "the import")

    generation = _new_loaded_generation()
    if live is not None and request.merge:
        require_same_rows(cluster_state.healthy_table(request.into).spec, spec)
        origin = origins.origin_of(request.into, cluster_state)
        await origins.record(generation, {request.into: (origin, "")}, cluster_state)
    return Transaction(
        id=change_id,
        subjects=[request.into, request.table],
        prepare=shard_requests.StageImport(
            request.table, request.generation, request.into, generation, request.merge
        ),
        commit=shard_requests.CommitLoad(generation, request.merge, request.weights_only),
        # A shard that never staged the temporary table still has it in service, hence the drop.
        abort=[shard_requests.DiscardLoad([request.into]), drop_import],
    )


def _new_loaded_generation() -> str:
    return new_generation(secrets.token_hex(8), loaded=True)


def _has_keys(table: TableStats | None) -> bool:
    """Return whether a table exists, and has rows or keys that wait for admission."""
    return table is not None and bool(table.rows or table.waiting)


def _require_pieces(reader: CheckpointReader, tables: list[str]) -> None:
    for save in reader.saves(tables):
        if piece := reader.first_missing_piece(save.folder, save.pieces):
            raise damaged(reader.name, f"{piece} is missing or has the wrong size")
