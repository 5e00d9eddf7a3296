"""Builds the transactions that create, drop or otherwise change one table. No I/O."""

from typing import Any

from shardwell.cluster.state import ClusterState, new_generation
from shardwell.protocol import requests, shard_requests
from shardwell.protocol.counts import no_counts_error
from shardwell.protocol.spec_changes import require_same_table
from shardwell_server.coordinator.transaction import Transaction


def create_transaction(
    request: requests.CreateTable, change_id: str, cluster_state: ClusterState
) -> Transaction | None:
    """Return the transaction that creates a table or changes its spec's rate, if one is needed."""
    if request.table in cluster_state.tables:
        table, spec = cluster_state.healthy_table(request.table), request.spec
        require_same_table(table.spec, spec)
        if table.spec == spec:
            return None
        rate = spec.optimizer.model_dump(include={"lr"})
        command = shard_requests.ConfigurePart(
            spec.name, table.generation, table.optimizer.with_changes(rate), spec
        )
        return Transaction.single_phase(change_id, spec.name, command)
    return Transaction(
        id=change_id,
        subjects=[request.table],
        prepare=shard_requests.AddPart(request.spec, new_generation(change_id, loaded=False)),
        abort=[shard_requests.DropPart(request.table)],
    )


def change_transaction(
    request: requests.TableChange[Any], change_id: str, cluster_state: ClusterState
) -> Transaction:
    """Return the transaction that drops or changes an existing table."""
    command = _command_for(request, change_id, cluster_state)
    return Transaction.single_phase(change_id, request.table, command)


def _command_for(
    request: requests.TableChange[Any], change_id: str, cluster_state: ClusterState
) -> requests.Write[Any]:
    name = request.table
    if isinstance(request, requests.DropTable):
        cluster_state.table(name)  # raises if it is missing; an unhealthy table can be dropped
        return shard_requests.DropPart(name)
    if isinstance(request, requests.AcceptLoss):
        fault = cluster_state.faults.get(name)
        if fault is not None and fault.code == "shards_disagree":
            raise fault  # the shards have parts of different tables, which cannot be joined
        return shard_requests.AcceptPart(name, cluster_state.table(name).generation)
    assert isinstance(request, requests.Configure | requests.Shrink | requests.Clear)
    table = cluster_state.healthy_table(name)
    generation = request.generation or table.generation
    settings = request.model_dump(exclude={"table", "generation"}, exclude_unset=True)
    if isinstance(request, requests.Configure):
        optimizer = table.optimizer.with_changes(settings)
        return shard_requests.ConfigurePart(name, generation, optimizer)
    if isinstance(request, requests.Clear):
        return shard_requests.ClearPart(name, generation, change_id)
    if (counts := getattr(table.spec, "counts", None)) is None:
        raise no_counts_error(name)
    return shard_requests.ShrinkPart(name, generation, counts.with_changes(settings), change_id)
